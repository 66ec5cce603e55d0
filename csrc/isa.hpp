// The boundary between the code compiled once and the code compiled for each instruction set.
// Only raw pointers cross it: an inline function or library template used on both sides could be
// emitted with AVX-512 instructions and then be given by the linker to a portable caller.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace ipusim {

using Index = ptrdiff_t;

// One step applied to `n` contiguous, aligned elements. `out` is one of `in` or overlaps none of them.
struct Call {
    void* out;
    const void* in[4];
    Index n;
    uint64_t immediate = 0;  // a literal's bits, or the bits of the float that an overflow becomes
    uint64_t key = 0;        // of the random bits: a hash of the seed and the step
    uint32_t index = 0, index_stride = 0;  // element i has the logical index `index + i * index_stride`
};
using StepFn = void (*)(const Call&);

// A two-dimensional strided region. Strides are in bytes.
struct Patch {
    Index address, row_stride, column_stride;
};

// One operation of a chain: on the accumulator, and on an operand if it takes one.
#define IPUSIM_LINK_OPS(X)                                                                            \
    X(load)                                                                                           \
    X(store)                                                                                          \
    X(load_half) X(store_half) X(round_half) X(negative) X(absolute) X(square) X(relu) X(sqrt) X(add) \
        X(add_reversed) X(subtract) X(subtract_reversed) X(multiply) X(multiply_reversed) X(divide)   \
            X(divide_reversed) X(maximum) X(maximum_reversed) X(minimum) X(minimum_reversed)
#define IPUSIM_ENUMERATOR(name) name,
enum class LinkOp { IPUSIM_LINK_OPS(IPUSIM_ENUMERATOR) };

struct Link {
    LinkOp op;
    int operand;   // a register
    Index stride;  // bytes an element, or 0 for a constant or a temporary, of which only the start is used
    int factor;    // unless 0, the register of a constant by which a loaded or second operand is multiplied
};
constexpr Index kChainStride = 128;  // a chain takes a multiple of this many elements

// Where a sum of products is rounded to half: after each run of terms. A period ends the run that it cuts.
struct Runs {
    Index length, period;
    float overflow;  // what a sum out of range becomes
};

// Of floats. The last sum is left for the caller to round. `out` and `right` have contiguous rows, and
// kWidestVector bytes after the last row of `right` may be read.
struct HalfProduct {
    Patch out, left, right;
    Index rows, depth, columns;
    Runs runs;
};
constexpr Index kWidestVector = 64;

struct Isa {
    // Calls `add` for each step, in the same order for every instruction set.
    void (*list_steps)(void (*add)(const char* op, const char* type, StepFn));
    void (*copy)(Patch to, Patch from, Index rows, Index columns, Index itemsize);
    void (*chain)(const Link* first, const Link* last, const Index* registers, Index begin, Index end,
                  float overflow);
    void (*half_sums)(const HalfProduct&);
};

extern const Isa portable, avx2, avx512;

}  // namespace ipusim
