// A matrix product whose running sums are halves, as in the AMP: a run of products is added up in float,
// and then to the running sum, which is rounded.
//
// The operands are halves or FP8s, widened. Their products are exact in float, so a fused multiply-add
// gives the same bits as a product and a sum.
#pragma once

#include "formats.hpp"

namespace ipusim {
namespace {

constexpr Index kPanelRows = 6, kPanelVectors = kLanes == 16 ? 4 : 2;  // they nearly fill the registers

INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__FMA__)
    return _mm256_fmadd_ps(a, b, c);
#else
    return a * b + c;
#endif
}

INLINE Index least(Index a, Index b) { return a < b ? a : b; }

template <Index Vectors>
void half_sums_panel(const HalfProduct& p, Index row, Index column) {
    const char* left[kPanelRows];  // past the last row, that row again
    for (Index i = 0; i < kPanelRows; ++i)
        left[i] = reinterpret_cast<char*>(p.left.address + least(row + i, p.rows - 1) * p.left.row_stride);
    const char* right = reinterpret_cast<char*>(p.right.address) + column * sizeof(float);

    Floats sums[kPanelRows][Vectors] = {};
    for (Index term = 0, period_end = 0; term < p.depth;) {
        if (term == period_end) period_end = least(term + p.runs.period, p.depth);
        Floats run[kPanelRows][Vectors] = {};
        for (const Index end = least(term + p.runs.length, period_end); term < end; ++term)
#pragma GCC unroll 6
            for (Index i = 0; i < kPanelRows; ++i) {
                const Floats a = splat(read<float>(left[i] + term * p.left.column_stride));
#pragma GCC unroll 4
                for (Index j = 0; j < Vectors; ++j) {
                    const Floats b = read<Floats>(right + term * p.right.row_stride + j * sizeof(Floats));
                    run[i][j] = multiply_add(a, b, run[i][j]);
                }
            }
#pragma GCC unroll 6
        for (Index i = 0; i < kPanelRows; ++i)
#pragma GCC unroll 4
            for (Index j = 0; j < Vectors; ++j)
                sums[i][j] = Half::widen(Half::narrow(sums[i][j], p.runs.overflow)) + run[i][j];
    }
    for (Index i = 0; i < least(kPanelRows, p.rows - row); ++i)
        memcpy(reinterpret_cast<float*>(p.out.address + (row + i) * p.out.row_stride) + column, sums[i],
               least(Vectors * kLanes, p.columns - column) * sizeof(float));
}

template <Index Vectors = kPanelVectors>
void half_sums_from(const HalfProduct& p, Index column) {
    for (; p.columns - column > (Vectors - 1) * kLanes; column += Vectors * kLanes)
        for (Index row = 0; row < p.rows; row += kPanelRows) half_sums_panel<Vectors>(p, row, column);
    if constexpr (Vectors > 1) half_sums_from<Vectors - 1>(p, column);
}

void half_sums(const HalfProduct& p) { half_sums_from(p, 0); }

}  // namespace
}  // namespace ipusim
