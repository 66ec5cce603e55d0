// Runs plain float and half arithmetic on an accumulator that stays in vector registers.
//
// Steps would pass each value through the cache, and would touch one array at a time. A chain takes a
// few vectors through the whole program, so that loads, divisions and stores overlap as in a compiled loop.
#pragma once

#include "formats.hpp"

namespace ipusim {
namespace {

// Both propagate NaN, on scalars and on vectors.
constexpr auto larger = [](auto x, auto y) { return x != x ? x : x > y ? x : y; };
constexpr auto smaller = [](auto x, auto y) { return x != x ? x : x < y ? x : y; };

INLINE Floats square_root(Floats x) {
#if defined(__AVX512F__)
    return _mm512_sqrt_ps(x);
#elif defined(__AVX2__)
    return _mm256_sqrt_ps(x);
#else
    return Floats{__builtin_sqrtf(x[0]), __builtin_sqrtf(x[1]), __builtin_sqrtf(x[2]), __builtin_sqrtf(x[3])};
#endif
}

__attribute__((flatten)) void chain(const Link* first, const Link* last, const Index* registers, Index begin,
                                    Index end, float overflow) {
    constexpr Index kVectors = 8;
    static_assert(kChainStride % (kVectors * kLanes) == 0);
    Floats sums[kVectors] = {};
    for (Index i = begin; i < end; i += kVectors * kLanes)
        for (const Link* link = first; link != last; ++link) {
            char* const operand = reinterpret_cast<char*>(registers[link->operand] + i * link->stride);
#define LOOP(statement)                                                 \
    _Pragma("GCC unroll 8") for (Index j = 0; j < kVectors; ++j) {      \
        [[maybe_unused]] char* const floats = operand + j * kLanes * 4; \
        [[maybe_unused]] char* const halves = operand + j * kLanes * 2; \
        Floats& x = sums[j];                                            \
        statement;                                                      \
    }
#define EACH(name, statement) \
    case LinkOp::name: LOOP(statement) break
#define WITH_OPERAND(name, statement)                                                                   \
    case LinkOp::name:                                                                                  \
        if (link->factor) {                                                                             \
            const Floats factor = splat(read<float>(reinterpret_cast<char*>(registers[link->factor]))); \
            LOOP(const Floats y = factor * read<Floats>(floats); statement)                             \
        } else                                                                                          \
            LOOP(const Floats y = read<Floats>(floats); statement)                                      \
        break
#define BOTH_WAYS(name, value)                                             \
    WITH_OPERAND(name, const Floats a = x; const Floats b = y; x = value); \
    WITH_OPERAND(name##_reversed, const Floats a = y; const Floats b = x; x = value)
            switch (link->op) {
                WITH_OPERAND(load, x = y);
                EACH(store, write(floats, x));
                EACH(load_half, x = Half::widen(read<Vector<uint16_t>>(halves)));
                EACH(store_half, write(halves, Half::narrow(x, overflow)));
                EACH(round_half, x = Half::widen(Half::narrow(x, overflow)));
                EACH(negative, x = -x);
                EACH(absolute, x = magnitude(x));
                EACH(square, x = x * x);
                EACH(relu, x = x < 0 ? Floats{} : x);
                EACH(sqrt, x = square_root(x));
                BOTH_WAYS(add, a + b);
                BOTH_WAYS(subtract, a - b);
                BOTH_WAYS(multiply, a * b);
                BOTH_WAYS(divide, a / b);
                BOTH_WAYS(maximum, larger(a, b));
                BOTH_WAYS(minimum, smaller(a, b));
                default: __builtin_unreachable();
            }
        }
}

}  // namespace
}  // namespace ipusim
