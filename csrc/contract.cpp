#include "contract.hpp"

#include <tuple>
#include <utility>

namespace ipusim {
namespace {

// BLAS packs both operands again for each block, which costs a few percent at this side.
constexpr Index kSide = 384;
constexpr Index kLongestSide = 1024, kShortestSide = 32;
constexpr Index kEnoughTasks = 16;
constexpr Index kTaskProducts = 1 << 19;    // about ten microseconds
constexpr Index kProductsPerLoad = 16;      // in the time that an operand's element comes from memory
constexpr Index kPackedElements = 1 << 18;  // so that BLAS finds a packed block in the cache

Patch transposed(Patch p) { return {p.address, p.column_stride, p.row_stride}; }

// The tails of GELU and softmax are subnormal, and some CPUs multiply those a hundred times more slowly.
class SubnormalsAsZero {
public:
    explicit SubnormalsAsZero(bool wanted) : before_(mode()) { set_mode(before_ | (wanted ? kFlush : 0)); }
    ~SubnormalsAsZero() { set_mode(before_); }

private:
#ifdef __x86_64__
    static constexpr uint64_t kFlush = 0x8040;  // MXCSR's FTZ and DAZ
    static uint64_t mode() { return __builtin_ia32_stmxcsr(); }
    static void set_mode(uint64_t bits) { __builtin_ia32_ldmxcsr(bits); }
#elif defined(__aarch64__)
    static constexpr uint64_t kFlush = 1 << 24;  // FPCR's FZ
    static uint64_t mode() {
        uint64_t bits;
        asm volatile("mrs %0, fpcr" : "=r"(bits));
        return bits;
    }
    static void set_mode(uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits) : "memory"); }
#else
    static constexpr uint64_t kFlush = 0;
    static uint64_t mode() { return 0; }
    static void set_mode(uint64_t) {}
#endif
    uint64_t before_;
};

}  // namespace

Contraction::Contraction(Multiplier multiplier, Space operands)
    : multiplier_(std::move(multiplier)), space_(std::move(operands)) {
    if (!multiplier_.finish->indexed) space_.views[kIndex].strides.assign(space_.rank(), 0);
    space_.coalesce();
    for (Index axis = 0; axis < space_.rank(); ++axis) {
        const auto moves = [&](int k) { return space_.views[k].strides[axis] != 0; };
        roles_.push_back(!moves(kOut) ? kDepth : !moves(kRight) ? kRow : !moves(kLeft) ? kColumn : kBatch);
        block_.push_back(roles_[axis] == kBatch ? 1 : std::max<Index>(space_.shape[axis], 1));
    }
    choose_block();
}

void Contraction::choose_block() {
    const auto count_blocks = [&] {
        tasks_ = passes_ = Dims(space_.rank(), 1);
        for (Index axis = 0; axis < space_.rank(); ++axis)
            (roles_[axis] == kDepth ? passes_ : tasks_)[axis] = ceil_div(space_.shape[axis], block_[axis]);
        return product(tasks_);
    };
    const auto halve = [&](Role role) {
        Index axis = 0;
        while (roles_[axis] != role || block_[axis] == 1) ++axis;
        const Index half = ceil_div(block_[axis], 2);
        block_[axis] = half > 64 ? round_up(half, 16) : half;
    };

    for (;;) {
        const Index rows = volume(block_, kRow), columns = volume(block_, kColumn), tasks = count_blocks();
        const Index side = std::max(rows, columns);
        const bool wanted = tasks < 2              ? side >= 2 * kShortestSide
                            : tasks < kEnoughTasks ? side > kSide
                                                   : side > kLongestSide;
        if (!wanted || block_work() < 2 * kTaskProducts) break;
        halve(rows > columns ? kRow : kColumn);
    }
    for (const auto& [k, free, widen] :
         {std::tuple(kLeft, kRow, multiplier_.left), {kRight, kColumn, multiplier_.right}}) {
        Patch unused;
        if (widen->body.empty() && as_matrix(block_, space_.views[k], free, kDepth, unused)) continue;
        const bool whole_sums = multiplier_.runs.length > 0;  // a cut would move the roundings
        while (volume(block_, free) * volume(block_, kDepth) > kPackedElements &&
               !(whole_sums && volume(block_, free) <= kShortestSide))
            halve(!whole_sums && volume(block_, kDepth) > volume(block_, free) ? kDepth : free);
    }
    count_blocks();
}

// In products. A block with few rows or columns waits for its operands, and not for arithmetic.
Index Contraction::block_work() const {
    const Index rows = volume(block_, kRow), columns = volume(block_, kColumn);
    return volume(block_, kDepth) * std::max(rows * columns, kProductsPerLoad * std::max(rows, columns));
}

Index Contraction::volume(const Dims& shape, Role role) const {
    Index total = 1;
    for (size_t axis = 0; axis < shape.size(); ++axis) total *= roles_[axis] == role ? shape[axis] : 1;
    return total;
}

Dims Contraction::only(const Dims& shape, Role a, Role b) const {
    Dims result = shape;
    for (size_t axis = 0; axis < shape.size(); ++axis)
        if (roles_[axis] != a && roles_[axis] != b) result[axis] = 1;
    return result;
}

// Whether the axes of two roles form a matrix that BLAS accepts, by rows or by columns.
bool Contraction::as_matrix(const Dims& shape, const View& view, Role rows, Role columns,
                            Patch& matrix) const {
    const Index size = view.itemsize;
    Index extents[2] = {1, 1}, strides[2] = {0, 0};
    for (Index axis = shape.size(); axis-- > 0;) {
        if (shape[axis] == 1 || (roles_[axis] != rows && roles_[axis] != columns)) continue;
        const int side = roles_[axis] == columns;
        if (extents[side] == 1) strides[side] = view.strides[axis];
        if (view.strides[axis] != strides[side] * extents[side]) return false;
        extents[side] *= shape[axis];
    }
    for (int inner : {1, 0}) {
        const int outer = 1 - inner;
        const Index line = extents[inner] * size;
        if ((extents[inner] > 1 && strides[inner] != size) || (extents[outer] > 1 && strides[outer] < line))
            continue;
        strides[inner] = size;
        strides[outer] = std::max(strides[outer], line);
        matrix = {view.address, strides[0], strides[1]};
        return view.aligned();
    }
    return false;
}

View Contraction::packed(const Dims& shape, Role outer, Role inner, Index address) const {
    View view{address, multiplier_.itemsize, Dims(shape.size())};
    Index stride = view.itemsize;
    for (Role role : {inner, outer})
        for (Index axis = shape.size(); axis-- > 0;)
            if (roles_[axis] == role) view.strides[axis] = std::exchange(stride, stride * shape[axis]);
    return view;
}

// A block of an operand as a matrix of its free axes by the summed ones.
Patch Contraction::operand(const Dims& shape, const View& view, Role free, const SharedProgram& widen,
                           Use use) const {
    Patch matrix;
    if (widen->body.empty() && as_matrix(shape, view, free, kDepth, matrix)) return matrix;

    // Pack along whichever role reads the source in longer, closer runs.
    const auto merit = [&](Role role) {
        for (Index axis = shape.size(); axis-- > 0;)
            if (roles_[axis] == role && shape[axis] > 1)
                return std::pair(std::min<Index>(shape[axis], 8), -std::abs(view.strides[axis]));
        return std::pair<Index, Index>(0, 0);
    };
    const Index address = scratch(use, volume(shape, free) * volume(shape, kDepth) * multiplier_.itemsize);
    const View copy = merit(kDepth) > merit(free) ? packed(shape, free, kDepth, address)
                                                  : packed(shape, kDepth, free, address);
    convert(widen, only(shape, free, kDepth), copy, view);
    as_matrix(shape, copy, free, kDepth, matrix);
    return matrix;
}

void Contraction::run(uint64_t seed, const Index* shifts) const {
    const Index grain = ceil_div(kTaskProducts, block_work() + kTaskProducts / 16);  // a task has overheads
    share_out(product(tasks_), grain, [&](const Claim& claim) {
        for (Index task, end; claim(task, end);)
            for (; task < end; ++task) multiply(task, seed, shifts);
    });
}

void Contraction::multiply_in_half(const Space& block, const View& sum) const {
    const Dims& shape = block.shape;
    const Index rows = volume(shape, kRow), depth = volume(shape, kDepth), columns = volume(shape, kColumn),
                row_bytes = columns * sizeof(float);
    const Patch left = operand(shape, block.views[kLeft], kRow, multiplier_.left, Use::Left);
    const View right = packed(shape, kDepth, kColumn, scratch(Use::Right, depth * row_bytes + kWidestVector));
    convert(multiplier_.right, only(shape, kDepth, kColumn), right, block.views[kRight]);
    isa().half_sums({{sum.address, row_bytes, sizeof(float)},
                     left,
                     {right.address, row_bytes, sizeof(float)},
                     rows,
                     depth,
                     columns,
                     multiplier_.runs});
}

void Contraction::multiply(Index task, uint64_t seed, const Index* shifts) const {
    const Dims place = unravel(task, tasks_);
    Dims pass(space_.rank()), corner(space_.rank());
    Space block = space_;
    const auto locate = [&] {
        for (Index axis = 0; axis < space_.rank(); ++axis) {
            corner[axis] = (place[axis] + pass[axis]) * block_[axis];
            block.shape[axis] = std::min(block_[axis], space_.shape[axis] - corner[axis]);
        }
        for (size_t k = 0; k < block.views.size(); ++k)
            block.views[k].address = space_.views[k].at(corner) + shifts[k];
    };
    locate();

    const Dims shape = only(block.shape, kRow, kColumn);
    const Index rows = volume(shape, kRow), columns = volume(shape, kColumn),
                bytes = rows * columns * multiplier_.itemsize;
    const View& out = block.views[kOut];
    Patch matrix;
    const bool direct = multiplier_.finish->body.empty() && as_matrix(shape, out, kRow, kColumn, matrix);
    const Index spare = direct && product(passes_) == 1 ? 0 : scratch(Use::Product, 2 * bytes);
    const View sum = direct ? out : packed(shape, kRow, kColumn, spare),
               part = packed(shape, kRow, kColumn, spare + bytes);

    const auto multiply_into = [&](const View& result) {
        const Patch a = operand(block.shape, block.views[kLeft], kRow, multiplier_.left, Use::Left);
        const Patch b =
            transposed(operand(block.shape, block.views[kRight], kColumn, multiplier_.right, Use::Right));
        Patch c;
        as_matrix(shape, result, kRow, kColumn, c);
        char* operands[] = {pointer<char>(a.address), pointer<char>(b.address), pointer<char>(c.address)};
        const Index extents[] = {1, rows, volume(block.shape, kDepth), columns};
        const Index strides[] = {0,
                                 0,
                                 0,
                                 a.row_stride,
                                 a.column_stride,
                                 b.row_stride,
                                 b.column_stride,
                                 c.row_stride,
                                 c.column_stride};
        const SubnormalsAsZero guard(multiplier_.itemsize == sizeof(float));
        multiplier_.loop(operands, extents, strides, nullptr);
    };
    if (product(passes_) == 0)
        Map(multiplier_.zero, {shape, {sum, sum}}).run(0);
    else if (multiplier_.runs.length > 0)
        multiply_in_half(block, sum);
    else
        for (multiply_into(sum); advance(pass, passes_);) {
            locate();
            multiply_into(part);
            Map(multiplier_.add, {shape, {sum, sum, sum, part}}).run(0);
        }
    if (!direct) Map(multiplier_.finish, {shape, {out, block.views[kIndex], sum}}).run(seed);
}

}  // namespace ipusim
