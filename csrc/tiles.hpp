// Per-tile mode: moves blocks between the tiles' memories, counts their bytes, and runs vertices.
#pragma once

#include "blocks.hpp"
#include "launch.hpp"

namespace ipusim {

// One replica's tiles. Their memories lie end to end, and an address counts bytes from the first.
//
// A 64-bit element has room for 32 bits, so its high half is in a second plane. It is inverted there,
// so that pages of zeros, which cost nothing until they are used, read as poison.
struct Store {
    Index low_plane, high_plane;
    const Index* bounds;  // where each tile's memory starts, and the last one's ends
    Index *sent, *received;
};

// The blocks of a tensor, at its variables' addresses. In a host array, a block is row-major.
class Placed {
public:
    // A source points to a fill's value, or to a variable's address on each tile.
    Placed(const Store& store, std::shared_ptr<const Blocks> blocks, Dims sources, Index itemsize);

    // Between a box's holders and an array. If `counted`, the holders have sent or received it.
    void read(Index box, Index array, bool counted = false) const;
    void write(Index box, Index array, bool counted = false) const;

    // Takes room on each tile, from `next[tile]` on, for the blocks of which it lacks a part.
    void reserve(Index* next, Index alignment);
    // Brings each block to the tiles that lack it, in one multicast.
    void fetch() const;
    // Sends what a box's vertex has written in its reserved room to the holders.
    void deliver(Index box) const;

    // The box on its vertex's own tile, unless strides cannot describe it there.
    std::optional<View> in_place(Index box) const;
    // Between the box on its vertex's own tile and an array.
    void load(Index box, Index array) const;
    void save(Index box, Index array) const;

    // Multicasts a block, to an array, for its demands from `first` on. Returns the next block's first.
    size_t send(size_t first, Index array) const;

    const Blocks& blocks() const { return *blocks_; }
    Index itemsize() const { return itemsize_; }

private:
    enum Way { kFromTile, kToTile };

    Index address(const Piece& piece) const;
    void move(Way way, const Piece& piece, Index address, Index array) const;
    void move_reserved(Way way, size_t demand, Index array) const;

    Store store_;
    std::shared_ptr<const Blocks> blocks_;
    Dims sources_;
    Index itemsize_, word_;  // the bytes of an element on the host, and on a tile
    Dims reserved_;          // the address for each demand that lacks something
};
using SharedPlaced = std::shared_ptr<Placed>;

// Each box of a destination takes a box of a source, which is broadcast to it.
struct Transfer {
    size_t source;
    Index first_box;  // of that source
    SharedPlaced destination;
};

// Reads every source before it writes.
void copy(const std::vector<SharedPlaced>& sources, const std::vector<Transfer>& transfers);

// An operand of vertices whose blocks are alike.
struct Field {
    SharedPlaced tensor;
    Dims boxes;
    Index stand_in, bytes;  // the array to which the kernel was bound
    bool staged;            // blocks are copied through the stand-in, where otherwise the kernel goes to them
    bool written;
};

// One kernel is relocated to each vertex, or each has a kernel of its own that stays where it was bound.
Kernel vertices(std::vector<Kernel> kernels, std::vector<Field> fields, Dims index_shifts);

}  // namespace ipusim
