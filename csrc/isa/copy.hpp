// Strided copies of two-dimensional regions: all the gathering, broadcasting and transposing there is.
#pragma once

#include "simd.hpp"

namespace ipusim {
namespace {

INLINE char* element(Patch p, Index row, Index column) {
    return reinterpret_cast<char*>(p.address + row * p.row_stride + column * p.column_stride);
}
INLINE Patch from_corner(Patch p, Index row, Index column) {
    return {Index(element(p, row, column)), p.row_stride, p.column_stride};
}
INLINE Patch transposed(Patch p) { return {p.address, p.column_stride, p.row_stride}; }

template <class T>
INLINE void copy_elements(Patch to, Patch from, Index rows, Index columns) {
    for (Index r = 0; r < rows; ++r) {
        char* const out = element(to, r, 0);
        const char* const in = element(from, r, 0);
        for (Index c = 0; c < columns; ++c)
            write(out + c * to.column_stride, read<T>(in + c * from.column_stride));
    }
}

// Copies rows of at least Width bytes in pieces of that size, of which the last may overlap.
template <Index Width>
INLINE void copy_rows(Patch to, Patch from, Index rows, Index bytes) {
    if constexpr (Width > 1)
        if (bytes < Width) return copy_rows<Width / 2>(to, from, rows, bytes);
    using Piece = Vector<char, Width>;
    for (Index r = 0; r < rows; ++r) {
        char* const out = element(to, r, 0);
        const char* const in = element(from, r, 0);
        for (Index i = 0; i < bytes - Width; i += Width) write(out + i, read<Piece>(in + i));
        write(out + bytes - Width, read<Piece>(in + bytes - Width));
    }
}

template <class T>
INLINE void fill_rows(Patch to, Patch from, Index rows, Index columns) {
    constexpr Index n = sizeof(Floats) / sizeof(T);
    if (columns < n) return copy_elements<T>(to, from, rows, columns);
    for (Index r = 0; r < rows; ++r) {
        const Vector<T, n> value = Vector<T, n>{} + read<T>(element(from, r, 0));
        for (Index c = 0; c < columns - n; c += n) write(element(to, r, c), value);
        write(element(to, r, columns - n), value);
    }
}

template <class V, int... I>
INLINE V evens_then_odds(V a, V b, Positions<I...>) {
    constexpr int n = sizeof...(I);
    return V{(2 * I < n ? a : b)[2 * I < n ? 2 * I : 2 * I - n + 1]...};
}

// Copies every second element, as most strided convolutions and pools ask, N at a time.
template <class T, int N>
INLINE void copy_alternate(Patch to, Patch from, Index rows, Index columns) {
    if constexpr (N * sizeof(T) < 16)
        copy_elements<T>(to, from, rows, columns);
    else if (columns < N)
        copy_alternate<T, N / 2>(to, from, rows, columns);
    else
        for (Index r = 0; r < rows; ++r)
            for (Index start = 0; start < columns; start += N) {
                using V = Vector<T, N>;
                const Index c = start + N < columns ? start : columns - N;
                // The second load begins one element early, so that it ends on the last one wanted.
                const char* const in = element(from, r, c);
                write(element(to, r, c),
                      evens_then_odds(read<V>(in), read<V>(in + (N - 1) * sizeof(T)), CountTo<N>{}));
            }
}

template <int First, class V, int... I>
INLINE V interleave(V a, V b, Positions<I...>) {
    return V{(I % 2 ? b : a)[First + I / 2]...};
}

// `to` is contiguous along rows and `from` along columns. Squares are turned in registers.
template <class T>
void transpose(Patch to, Patch from, Index rows, Index columns) {
    constexpr int n = 16 / sizeof(T);
    using Line = Vector<T, n>;
    const Index whole_rows = rows / n * n, whole_columns = columns / n * n;
    for (Index r = 0; r < whole_rows; r += n)
        for (Index c = 0; c < whole_columns; c += n) {
            Line lines[n], next[n];
            for (int i = 0; i < n; ++i) lines[i] = read<Line>(element(from, r, c + i));
#pragma GCC unroll 4
            for (int round = 1; round < n; round *= 2) {
                for (int i = 0; i < n / 2; ++i) {
                    next[2 * i] = interleave<0>(lines[i], lines[i + n / 2], CountTo<n>{});
                    next[2 * i + 1] = interleave<n / 2>(lines[i], lines[i + n / 2], CountTo<n>{});
                }
                for (int i = 0; i < n; ++i) lines[i] = next[i];
            }
            for (int i = 0; i < n; ++i) write(element(to, r + i, c), lines[i]);
        }
    copy_elements<T>(from_corner(to, 0, whole_columns), from_corner(from, 0, whole_columns), whole_rows,
                     columns - whole_columns);
    copy_elements<T>(from_corner(to, whole_rows, 0), from_corner(from, whole_rows, 0), rows - whole_rows,
                     columns);
}

template <class T>
void copy_patch(Patch to, Patch from, Index rows, Index columns) {
    constexpr Index size = sizeof(T);
    if (to.column_stride == size) {
        if (from.column_stride == size) return copy_rows<sizeof(Floats)>(to, from, rows, columns * size);
        if (from.column_stride == 0) return fill_rows<T>(to, from, rows, columns);
        if (from.column_stride == 2 * size)
            return copy_alternate<T, sizeof(Floats) / size>(to, from, rows, columns);
        if constexpr (size > 1)
            if (from.row_stride == size) return transpose<T>(to, from, rows, columns);
    }
    if (rows > columns) return copy_elements<T>(transposed(to), transposed(from), columns, rows);
    copy_elements<T>(to, from, rows, columns);
}

void copy(Patch to, Patch from, Index rows, Index columns, Index itemsize) {
    switch (itemsize) {
        case 1: return copy_patch<uint8_t>(to, from, rows, columns);
        case 2: return copy_patch<uint16_t>(to, from, rows, columns);
        case 4: return copy_patch<uint32_t>(to, from, rows, columns);
        default: return copy_patch<uint64_t>(to, from, rows, columns);
    }
}

}  // namespace
}  // namespace ipusim
