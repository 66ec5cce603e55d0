#include "tiles.hpp"

#include <cstring>

namespace ipusim {
namespace {

constexpr Index kWord = 4;

// Fills a row-major array from one whose axes have the same extents, or 1.
void repeat(Index to, const Dims& shape, Index from, const Dims& stored, Index itemsize) {
    Space space{shape, {row_major(shape, itemsize, to), row_major(stored, itemsize, from)}};
    for (Index axis = 0; axis < space.rank(); ++axis) space.views[1].strides[axis] *= stored[axis] != 1;
    walk(space, [&](Index a, Index b) { std::memcpy(pointer(a), pointer(b), itemsize); });
}

}  // namespace

Placed::Placed(const Store& store, std::shared_ptr<const Blocks> blocks, Dims sources, Index itemsize)
    : store_(store),
      blocks_(std::move(blocks)),
      sources_(std::move(sources)),
      itemsize_(itemsize),
      word_(std::min(itemsize, kWord)) {
    for (const Block& block : blocks_->blocks)
        for (const Piece& piece : block.pieces) {
            if (piece.tile == kFill) continue;
            Index low = address(piece), high = low + word_;
            for (const Piece::Axis& axis : {piece.along, piece.across})
                (axis.rank_step < 0 ? low : high) += word_ * axis.rank_step * (axis.count - 1);
            if (low < store_.bounds[piece.tile] || high > store_.bounds[piece.tile + 1])
                throw Fault("a variable lies outside the memory of tile " + std::to_string(piece.tile));
        }
}

Index Placed::address(const Piece& piece) const {
    return piece.tile == kFill ? 0 : pointer<Index>(sources_[piece.source])[piece.tile] + piece.rank * word_;
}

void Placed::move(Way way, const Piece& piece, Index address, Index array) const {
    const auto& [columns, column_rank, column_offset] = piece.along;
    const auto& [rows, row_rank, row_offset] = piece.across;
    const Patch host{array + piece.offset * itemsize_, row_offset * itemsize_, column_offset * itemsize_};
    if (piece.tile == kFill) {
        if (way == kFromTile) isa().copy(host, {sources_[piece.source], 0, 0}, rows, columns, itemsize_);
    } else if (itemsize_ == word_) {
        const Patch tile{store_.low_plane + address, row_rank * word_, column_rank * word_};
        isa().copy(way == kToTile ? tile : host, way == kToTile ? host : tile, rows, columns, word_);
    } else {
        piece.for_each([&](Index rank, Index offset) {
            uint32_t& low = pointer<uint32_t>(store_.low_plane + address)[rank - piece.rank];
            uint32_t& high = pointer<uint32_t>(store_.high_plane + address)[rank - piece.rank];
            uint64_t& whole = pointer<uint64_t>(array)[offset];
            if (way == kToTile)
                low = whole, high = ~whole >> 32;
            else
                whole = uint64_t(~high) << 32 | low;
        });
    }
}

void Placed::move_reserved(Way way, size_t demand, Index array) const {
    const int32_t size = blocks_->blocks[blocks_->demands[demand].block].size;
    move(way, {0, 0, 0, 0, {size, 1, 1}}, reserved_[demand], array);
}

void Placed::read(Index box, Index array, bool counted) const {
    for (const Piece& piece : blocks_->block(box).pieces) {
        move(kFromTile, piece, address(piece), array);
        if (counted && piece.tile != kFill) store_.sent[piece.tile] += piece.size() * word_;
    }
}

void Placed::write(Index box, Index array, bool counted) const {
    for (const Piece& piece : blocks_->block(box).pieces) {
        move(kToTile, piece, address(piece), array);
        if (counted && piece.tile != kFill) store_.received[piece.tile] += piece.size() * word_;
    }
}

void Placed::reserve(Index* next, Index alignment) {
    for (const Demand& demand : blocks_->demands) {
        reserved_.push_back(next[demand.tile]);
        if (demand.lacking)
            next[demand.tile] += round_up(blocks_->blocks[demand.block].size * word_, alignment);
    }
}

size_t Placed::send(size_t first, Index array) const {
    const std::vector<Demand>& demands = blocks_->demands;
    size_t end = first;
    for (; end < demands.size() && demands[end].block == demands[first].block; ++end)
        store_.received[demands[end].tile] += demands[end].lacking * word_;
    for (const Piece& piece : blocks_->blocks[demands[first].block].pieces) {
        move(kFromTile, piece, address(piece), array);
        const bool leaves = end - first > 1 || piece.tile != demands[first].tile;
        if (leaves && piece.tile != kFill) store_.sent[piece.tile] += piece.size() * word_;
    }
    return end;
}

void Placed::fetch() const {
    const std::vector<Demand>& demands = blocks_->demands;
    for (size_t k = 0; k < demands.size();) {
        if (!demands[k].lacking) {
            ++k;
            continue;
        }
        const Index wire = scratch(Use::Wire, blocks_->blocks[demands[k].block].size * itemsize_);
        for (const size_t end = send(k, wire); k < end; ++k)
            if (demands[k].lacking) move_reserved(kToTile, k, wire);
    }
}

void Placed::deliver(Index box) const {
    const Demand& demand = blocks_->demand(box);
    if (!demand.lacking) return;
    const Index wire = scratch(Use::Wire, blocks_->block(box).size * itemsize_);
    load(box, wire);
    for (const Piece& piece : blocks_->block(box).pieces) {
        move(kToTile, piece, address(piece), wire);
        if (piece.tile == demand.tile) continue;
        store_.sent[demand.tile] += piece.size() * word_;
        store_.received[piece.tile] += piece.size() * word_;
    }
}

std::optional<View> Placed::in_place(Index box) const {
    const Block& block = blocks_->block(box);
    if (itemsize_ != word_) return std::nullopt;
    if (blocks_->demand(box).lacking)
        return row_major(block.shape, word_, store_.low_plane + reserved_[blocks_->demand_of[box]]);
    if (!block.ranks) return std::nullopt;
    const Piece& piece = block.pieces[0];
    View view{store_.low_plane + address(piece) + (block.ranks->address - piece.rank) * word_, word_,
              block.ranks->strides};
    for (Index& stride : view.strides) stride *= word_;
    return view;
}

void Placed::load(Index box, Index array) const {
    blocks_->demand(box).lacking ? move_reserved(kFromTile, blocks_->demand_of[box], array)
                                 : read(box, array);
}

void Placed::save(Index box, Index array) const {
    blocks_->demand(box).lacking ? move_reserved(kToTile, blocks_->demand_of[box], array) : write(box, array);
}

void copy(const std::vector<SharedPlaced>& sources, const std::vector<Transfer>& transfers) {
    std::vector<Dims> in_flight;  // where each block of each source is on the wire
    Index bytes = 0;
    for (const SharedPlaced& x : sources) {
        Dims& starts = in_flight.emplace_back();
        for (const Block& block : x->blocks().blocks)
            starts.push_back(
                std::exchange(bytes, bytes + round_up(block.size * x->itemsize(), sizeof(Index))));
    }
    const Index wire = scratch(Use::Wire, bytes);
    for (size_t k = 0; k < sources.size(); ++k) {
        const std::vector<Demand>& demands = sources[k]->blocks().demands;
        for (size_t first = 0; first < demands.size();)
            first = sources[k]->send(first, wire + in_flight[k][demands[first].block]);
    }
    for (const auto& [k, first_box, y] : transfers)
        for (size_t box = 0; box < y->blocks().demand_of.size(); ++box) {
            const Blocks& sent = sources[k]->blocks();
            const Block &from = sent.block(first_box + box), &to = y->blocks().block(box);
            Index array = wire + in_flight[k][sent.demand(first_box + box).block];
            if (from.size < to.size) {
                const Index repeated = scratch(Use::Padded, to.size * y->itemsize());
                repeat(repeated, to.shape, std::exchange(array, repeated), from.shape, y->itemsize());
            }
            y->write(box, array);
        }
}

Kernel vertices(std::vector<Kernel> kernels, std::vector<Field> fields, Dims index_shifts) {
    Relocation unshifted;
    std::vector<Dims> shifts;  // by move, then by vertex
    for (const Field& x : fields) {
        if (x.staged) continue;
        unshifted.moves.push_back({x.stand_in, x.stand_in + x.bytes, 0});
        Dims& each = shifts.emplace_back();
        for (Index box : x.boxes) each.push_back(x.tensor->in_place(box).value().address - x.stand_in);
    }
    return [=](uint64_t seed, const Relocation&) {
        Relocation relocation = unshifted;
        for (size_t vertex = 0; vertex < index_shifts.size(); ++vertex) {
            for (const Field& x : fields)
                if (x.staged) x.tensor->load(x.boxes[vertex], x.stand_in);
            for (size_t k = 0; k < shifts.size(); ++k) relocation.moves[k].shift = shifts[k][vertex];
            relocation.index = index_shifts[vertex];
            kernels[kernels.size() > 1 ? vertex : 0](seed, relocation);
            for (const Field& x : fields)
                if (x.staged && x.written) x.tensor->save(x.boxes[vertex], x.stand_in);
        }
    };
}

}  // namespace ipusim
