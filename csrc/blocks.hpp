// Copy descriptors: which tiles hold the elements of each vertex's block, as strided pieces.
//
// They are found by looking at every element, once. They hold no addresses, only each element's rank among
// those that its tile holds of its variable, so they serve every tensor that is laid out and viewed alike.
#pragma once

#include <optional>

#include "view.hpp"

namespace ipusim {

// The compiler has made an impossible program. Reaches Python as AssertionError.
struct Fault : std::logic_error {
    using std::logic_error::logic_error;
};

// The place of an element is (source * tile count + tile) << kRankBits | rank. A negative one is a hole.
constexpr int kRankBits = 32;

// Turns each element's tile into its place in source 0.
void rank_on_tiles(Index* elements, Index count);

// Numbers the distinct rows of a row-major table, in the order in which they first appear.
Dims number_rows(const Index* table, Index rows, Index columns);

constexpr int32_t kFill = -1;  // the tile of a fill's elements, which any tile makes for itself

// Elements of one source on one tile. An offset counts elements of the block, in row-major order.
struct Piece {
    struct Axis {
        int32_t count = 1, rank_step = 0, offset_step = 0;
    };
    int32_t source, tile, rank, offset;
    Axis along, across;

    Index size() const { return Index(along.count) * across.count; }

    // Calls visit(rank, offset) for each element.
    template <class Visit>
    void for_each(Visit visit) const {
        for (Index i = 0; i < across.count; ++i)
            for (Index j = 0; j < along.count; ++j)
                visit(rank + i * across.rank_step + j * along.rank_step,
                      offset + i * across.offset_step + j * along.offset_step);
    }
};

struct Block {
    Dims shape;
    Index size;
    std::vector<Piece> pieces;
    std::optional<View> ranks;  // if one tile holds it all, as an array that strides describe
};

// A tile that needs a block.
struct Demand {
    Index block, tile;
    Index lacking;  // elements that other tiles hold
};

// The boxes of some vertices in one tensor. Boxes that coincide are one block.
struct Blocks {
    // `places` is the tensor's. `corners` has a row for each box: its low indices, then its high ones.
    Blocks(const Space& places, const std::vector<bool>& is_fill, Index tile_count, const Dims& tiles,
           const Index* corners);

    const Demand& demand(Index box) const { return demands[demand_of[box]]; }
    const Block& block(Index box) const { return blocks[demand(box).block]; }

    std::vector<Block> blocks;
    std::vector<Demand> demands;  // distinct, and in the order of their blocks
    Dims demand_of;               // each box
};

// An operand of a family. Its vertices have consecutive numbers, and consecutive boxes.
struct Touch {
    const Blocks* blocks;
    Index first_box, first_vertex, vertices;
    bool writes;
    std::vector<const Index*>
        firsts;  // by source, the number of each tile's first element; null if unwritten
};

// Whether any of the numbered elements is written twice, or is read by another vertex than its writer.
bool races(const std::vector<Touch>& touches, Index elements);

}  // namespace ipusim
