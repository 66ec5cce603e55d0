#include "blocks.hpp"

#include <string_view>
#include <tuple>
#include <unordered_map>

namespace ipusim {
namespace {

constexpr Index kRankMask = (Index{1} << kRankBits) - 1;

// Whether an element or a run continues a piece along one axis. The second one sets the steps.
inline bool extend(const Piece& piece, Piece::Axis& axis, Index rank, Index offset) {
    if (axis.count == 1) {
        axis.rank_step = rank - piece.rank;
        axis.offset_step = offset - piece.offset;
    } else if (rank != piece.rank + Index(axis.count) * axis.rank_step ||
               offset != piece.offset + Index(axis.count) * axis.offset_step) {
        return false;
    }
    ++axis.count;
    return true;
}

// Joins each holder's elements into evenly spaced runs, and its runs into pieces.
class PieceMaker {
public:
    PieceMaker(const std::vector<bool>& is_fill, Index tile_count)
        : is_fill_(is_fill), tile_count_(tile_count), slots_(is_fill.size() * tile_count, -1) {}

    void add(Index place, int32_t offset) {
        const Index holder = place >> kRankBits;
        const int32_t rank = place & kRankMask;
        int32_t& slot = slots_.at(holder);
        if (slot < 0) {
            const int32_t source = holder / tile_count_,
                          tile = is_fill_[source] ? kFill : holder % tile_count_;
            slot = open_.size();
            open_.push_back({holder, {source, tile, rank, offset}});
        } else if (Open& open = open_[slot]; !extend(open.run, open.run.along, rank, offset)) {
            end_run(open);
            open.run = {open.run.source, open.run.tile, rank, offset};
        }
    }

    std::vector<Piece> finish() {
        for (Open& open : open_) {
            end_run(open);
            done_.push_back(*open.piece);
            slots_[open.holder] = -1;
        }
        std::vector<Piece> pieces = done_;  // a copy has no spare capacity
        open_.clear();
        done_.clear();
        return pieces;
    }

private:
    struct Open {
        Index holder;
        Piece run;
        std::optional<Piece> piece;
    };

    void end_run(Open& open) {
        const auto form = [](const Piece& x) {
            return std::tie(x.along.count, x.along.rank_step, x.along.offset_step);
        };
        if (std::optional<Piece>& piece = open.piece) {
            if (form(*piece) == form(open.run) &&
                extend(*piece, piece->across, open.run.rank, open.run.offset))
                return;
            done_.push_back(*piece);
        }
        open.piece = open.run;
    }

    const std::vector<bool>& is_fill_;
    Index tile_count_;
    std::vector<int32_t> slots_;  // where each holder is in `open_`
    std::vector<Open> open_;
    std::vector<Piece> done_;
};

// The places that a block would have if each axis went on as it starts.
View extrapolated(const Dims& shape, const View& places) {
    View even{*pointer<Index>(places.address), 1, Dims(shape.size())};
    for (size_t axis = 0; axis < shape.size(); ++axis)
        if (shape[axis] > 1)
            even.strides[axis] = *pointer<Index>(places.address + places.strides[axis]) - even.address;
    return even;
}

Block describe(const Space& places, const Index* low, const Index* high, PieceMaker& maker) {
    Block block{Dims(places.rank())};
    for (Index axis = 0; axis < places.rank(); ++axis) block.shape[axis] = high[axis] - low[axis];
    if ((block.size = product(block.shape)) == 0) return block;
    for (Index axis = 0; axis < places.rank(); ++axis)
        if (low[axis] < 0 || high[axis] < low[axis] || high[axis] > places.shape[axis])
            throw Fault("a vertex's block lies outside its operand");

    View view = places.views[0];
    view.address = view.at(Dims(low, high));
    const View even = extrapolated(block.shape, view);
    bool is_even = true;
    int32_t offset = 0;
    walk({block.shape, {view, even}}, [&](Index at, Index expected) {
        const Index place = *pointer<Index>(at);
        is_even &= place == expected;
        if (place >= 0) maker.add(place, offset);
        ++offset;
    });
    block.pieces = maker.finish();
    const auto with_first = [&](const Piece& x) {
        return x.source == block.pieces[0].source && x.tile == block.pieces[0].tile && x.tile != kFill;
    };
    if (is_even && !block.pieces.empty() &&
        std::all_of(block.pieces.begin(), block.pieces.end(), with_first) &&
        std::all_of(even.strides.begin(), even.strides.end(), [](Index step) { return step >= 0; }) &&
        !overlaps_itself(block.shape, even))
        block.ranks = {even.address & kRankMask, 1, even.strides};
    return block;
}

}  // namespace

void rank_on_tiles(Index* elements, Index count) {
    Dims seen;
    for (Index* element = elements; element < elements + count; ++element) {
        if (*element < 0) continue;
        if (*element >= Index(seen.size())) seen.resize(*element + 1);
        *element = *element << kRankBits | seen[*element]++;
    }
}

Dims number_rows(const Index* table, Index rows, Index columns) {
    std::unordered_map<std::string_view, Index> known;
    Dims numbers(rows);
    for (Index row = 0; row < rows; ++row) {
        const std::string_view bytes(pointer<char>(Index(table + row * columns)), columns * sizeof(Index));
        numbers[row] = known.try_emplace(bytes, known.size()).first->second;
    }
    return numbers;
}

Blocks::Blocks(const Space& places, const std::vector<bool>& is_fill, Index tile_count, const Dims& tiles,
               const Index* corners)
    : demand_of(tiles.size()) {
    if (product(places.shape) > INT32_MAX)
        throw Refusal("mode 'tiles' takes tensors of under 2**31 elements");
    const Index rank = places.rank();
    const Dims block_of = number_rows(corners, tiles.size(), 2 * rank);
    Dims boxes(tiles.size());
    std::iota(boxes.begin(), boxes.end(), 0);
    const auto key = [&](Index box) { return std::pair(block_of[box], tiles[box]); };
    std::sort(boxes.begin(), boxes.end(), [&](Index a, Index b) { return key(a) < key(b); });

    PieceMaker maker(is_fill, tile_count);
    Dims held(tile_count);  // of the last block, on each tile
    Index all_held = 0;
    const auto tally = [&](Index sign) {
        for (const Piece& piece : blocks.back().pieces)
            if (piece.tile != kFill) held[piece.tile] += sign * piece.size(), all_held += sign * piece.size();
    };
    for (Index box : boxes) {
        if (block_of[box] == Index(blocks.size())) {
            if (!blocks.empty()) tally(-1);
            const Index* low = corners + box * 2 * rank;
            blocks.push_back(describe(places, low, low + rank, maker));
            tally(1);
        }
        if (demands.empty() || key(box) != std::pair(demands.back().block, demands.back().tile))
            demands.push_back({block_of[box], tiles[box], all_held - held.at(tiles[box])});
        demand_of[box] = demands.size() - 1;
    }
}

bool races(const std::vector<Touch>& touches, Index elements) {
    constexpr int32_t kNobody = -1;
    int32_t* const writers = pointer<int32_t>(scratch(Use::Wire, elements * sizeof(int32_t)));
    std::fill_n(writers, elements, kNobody);
    bool clash = false;
    for (bool writes : {true, false})
        for (const Touch& touch : touches)
            for (Index i = 0; i < touch.vertices && touch.writes == writes; ++i)
                for (const Piece& piece : touch.blocks->block(touch.first_box + i).pieces) {
                    if (!touch.firsts[piece.source]) continue;
                    int32_t* const on_tile = writers + touch.firsts[piece.source][piece.tile];
                    const int32_t vertex = touch.first_vertex + i;
                    piece.for_each([&](Index rank, Index) {
                        clash |= on_tile[rank] != kNobody && (writes || on_tile[rank] != vertex);
                        if (writes) on_tile[rank] = vertex;
                    });
                }
    return clash;
}

}  // namespace ipusim
