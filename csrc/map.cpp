#include "map.hpp"

#include <array>

namespace ipusim {
namespace {

// In elements. The registers in use must share the L1 cache. Without any, tiles only divide the work.
constexpr Index kTile = 512, kStreamingTile = 2048, kDirectTile = 32768;
constexpr Index kTransposedSide = 32;
constexpr Index kWidestItem = 8;
constexpr Index kMostTasks = 128;
constexpr Index kTaskWork =
    1 << 15;  // elements times steps: a few microseconds, so worth handing to a thread

// SplitMix64's output function.
uint64_t hash(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
    x = (x ^ x >> 27) * 0x94d049bb133111ebu;
    return x ^ x >> 31;
}

// Cuts an extent into pieces of at most about `limit`, nearly equal and of whole vectors and chain strides.
Index even_piece(Index extent, Index limit) {
    return std::min(extent, round_up(ceil_div(extent, ceil_div(extent, limit)), kChainStride));
}

Patch patch(const View& view, Index address) {
    return {address, view.strides.end()[-2], view.strides.back()};
}

}  // namespace

Map::Map(SharedProgram program, Space operands) : program_(std::move(program)), space_(std::move(operands)) {
    if (!program_->indexed) space_.views[kIndex].strides.assign(space_.rank(), 0);
    space_.follow(kOut);
    space_.coalesce();
    space_.raise_to(2);
    if (product(space_.shape) != 0) choose_tile();

    tiles_ = space_;
    const auto cut = [&](Index axis, Index side) {
        tiles_.shape[axis] = ceil_div(tiles_.shape[axis], side);
        for (View& view : tiles_.views) view.strides[axis] *= side;
    };
    cut(space_.rank() - 2, rows_);
    cut(space_.rank() - 1, columns_);
}

void Map::choose_tile() {
    const Index last = space_.rank() - 1, steps = program_->body.size();
    const bool indexed = program_->indexed;

    // An input that is contiguous along another axis is read in squares, which use whole cache lines.
    for (size_t k = kFirstInput; k < space_.views.size() && !indexed; ++k)
        for (Index axis = 0; axis < last; ++axis) {
            const View& view = space_.views[k];
            if (view.strides[axis] != view.itemsize || space_.shape[axis] < 8) continue;
            if (std::abs(view.strides[last]) < 8 * view.itemsize) continue;
            Dims axes(space_.rank());
            std::iota(axes.begin(), axes.end(), 0);
            std::rotate(axes.begin() + axis, axes.begin() + axis + 1, axes.end() - 1);
            space_.select(axes);
            columns_ = std::min(space_.shape[last], kTransposedSide);
            rows_ = std::min(space_.shape[last - 1], kTransposedSide * (steps == 0 ? 4 : 1));
            return;
        }

    bool direct = true;  // whether every operand's rows can be read where they are
    for (size_t k = 0; k < space_.views.size(); ++k) {
        const View& view = space_.views[k];
        direct &= k == kIndex || (k != kOut && !program_->varying[k - kFirstInput]) ||
                  (view.aligned() && view.strides[last] == view.itemsize);
    }
    const Index extent = space_.shape[last];
    const Index limit = steps == 0 ? kDirectTile : program_->streaming ? kStreamingTile : kTile;
    columns_ = even_piece(extent, program_->streaming && direct ? kDirectTile : limit);

    // Short rows are taken several at a time, unless reading them in place is better or their indices jump.
    const Dims& index = space_.views[kIndex].strides;
    const bool alone = columns_ < extent || (steps != 0 && direct && extent >= kTile) ||
                       index[last - 1] != extent * index[last];
    rows_ = alone ? 1 : std::clamp<Index>(limit / columns_, 1, space_.shape[last - 1]);
}

void Map::run(uint64_t seed, const Index* shifts) const {
    const Index steps = program_->body.size();
    const Index grain = ceil_div(kTaskWork, rows_ * columns_ * std::clamp<Index>(steps, 1, 4));
    share_out(product(tiles_.shape), std::max(grain, product(tiles_.shape) / kMostTasks),
              [&](const Claim& claim) {
                  steps == 0 ? copy_tiles(claim, shifts) : compute_tiles(claim, shifts, seed);
              });
}

// Calls visit(tile, rows, columns) for each tile that this thread claims.
template <class Visit>
void Map::for_tiles(const Claim& claim, Visit visit) const {
    for (Index number, end; claim(number, end);)
        for (Dims tile = unravel(number, tiles_.shape); number < end; ++number, advance(tile, tiles_.shape))
            visit(tile, std::min(rows_, space_.shape.end()[-2] - tile.end()[-2] * rows_),
                  std::min(columns_, space_.shape.back() - tile.back() * columns_));
}

void Map::copy_tiles(const Claim& claim, const Index* shifts) const {
    const auto copy = isa().copy;
    for_tiles(claim, [&](const Dims& tile, Index rows, Index columns) {
        const auto place = [&](int k) {
            return patch(space_.views[k], tiles_.views[k].at(tile) + (shifts ? shifts[k] : 0));
        };
        copy(place(kOut), place(kFirstInput), rows, columns, space_.views[kOut].itemsize);
    });
}

void Map::compute_tiles(const Claim& claim, const Index* shifts, uint64_t seed) const {
    const Isa& kernels = isa();
    const Program& program = *program_;
    const Index constants = program.streaming ? std::min(kChainStride, rows_ * columns_) : rows_ * columns_;
    const auto pitch = [](Index n) {
        return round_up(n * kWidestItem, 64) + 64;
    };  // the extra line spreads cache sets
    const Index operands = space_.views.size(), wide = pitch(rows_ * columns_), narrow = pitch(constants);
    const Index file = scratch(Use::Registers, operands * wide + (program.registers - operands) * narrow);
    Dims registers(program.registers);
    for (Index r = 0; r < program.registers; ++r)
        registers[r] = file + std::min(r, operands) * (wide - narrow) + r * narrow;

    Call call{};
    call.index_stride = space_.views[kIndex].strides.back();
    const auto execute = [&, salt = hash(seed)](const std::vector<Instruction>& instructions, Index n) {
        call.n = n;
        for (const Instruction& instruction : instructions) {
            call.out = pointer(registers[instruction.out]);
            for (size_t k = 0; k < instruction.in.size(); ++k)
                call.in[k] = pointer(registers[instruction.in[k]]);
            call.immediate = instruction.immediate;
            if (program.indexed) call.key = hash(salt + (instruction.immediate >> 32));
            instruction.step.function()(call);
        }
    };

    struct Stream {
        Index number;
        Patch patch;
        Index itemsize, shift;
        bool in_place;  // whether its rows can be read where they are
        std::array<Index, 3>
            held{};  // the address and shape of what its register has, so a broadcast is gathered once
    };
    std::vector<Stream> streams;
    streams.reserve(operands);
    for (Index k = 0; k < operands; ++k) {
        const View& view = space_.views[k];
        const Index size = view.itemsize, shift = shifts ? shifts[k] : 0;
        if (k >= kFirstInput && !program.varying[k - kFirstInput])
            kernels.copy({registers[k], 0, size}, {view.address + shift, 0, 0}, 1, constants, size);
        else if (k != kIndex)
            streams.push_back({k, patch(view, 0), size, shift,
                               view.aligned() && shift % size == 0 && view.strides.back() == size});
    }
    execute(program.prologue, constants);

    for_tiles(claim, [&](const Dims& tile, Index rows, Index columns) {
        for (Stream& s : streams) {
            const Index address = s.patch.address = tiles_.views[s.number].at(tile) + s.shift;
            const Index own = file + s.number * wide, row_bytes = columns * s.itemsize;
            const bool direct = s.in_place && (rows == 1 || s.patch.row_stride == row_bytes);
            registers[s.number] = direct ? address : own;
            if (direct || s.number == kOut || s.held == std::array{address, rows, columns}) continue;
            kernels.copy({own, row_bytes, s.itemsize}, s.patch, rows, columns, s.itemsize);
            s.held = {address, rows, columns};
        }
        if (program.indexed) call.index = tiles_.views[kIndex].at(tile) + (shifts ? shifts[kIndex] : 0);

        const Index n = rows * columns, head = program.chain.empty() ? n : n % kChainStride;
        if (head > 0) execute(program.body, head);
        if (head < n)
            kernels.chain(&program.chain.front(), &program.chain.back() + 1, registers.data(), head, n,
                          program.overflow);

        const Stream& out = streams[kOut];
        if (registers[kOut] == file)
            kernels.copy(out.patch, {file, columns * out.itemsize, out.itemsize}, rows, columns,
                         out.itemsize);
    });
}

void convert(const SharedProgram& program, const Dims& shape, const View& to, const View& from) {
    Map(program, {shape, {to, to, from}}).run(0);
}

}  // namespace ipusim
