// The storage formats of floats. Each widens exactly to float32, and narrows to nearest, ties to even.
#pragma once

#include "simd.hpp"

namespace ipusim {
namespace {

template <class T>
INLINE Bits extend(Vector<T> x) {
#if defined(__AVX512F__)  // GCC would convert by halves
    if constexpr (sizeof(T) == 2)
        return Bits(_mm512_cvtepu16_epi32(__m256i(x)));
    else
        return Bits(_mm512_cvtepu8_epi32(__m128i(x)));
#elif defined(__AVX2__)
    if constexpr (sizeof(T) == 2)
        return Bits(_mm256_cvtepu16_epi32(__m128i(x)));
    else
        return Bits(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bit_cast<int64_t>(x))));
#else
    return __builtin_convertvector(x, Bits);
#endif
}

template <class T>
INLINE Vector<T> shorten(Bits x) {
    const auto halves =
        __builtin_convertvector(x, Vector<uint16_t>);  // straight to bytes, GCC goes lane by lane
    return __builtin_convertvector(halves, Vector<T>);
}

constexpr float power_of_two(int e) {
    return e == 0 ? 1 : e > 0 ? 2 * power_of_two(e - 1) : power_of_two(e + 1) / 2;
}

// The magnitudes of a format with `Mantissa` stored bits and exponent bias `Bias`.
template <int Mantissa, int Bias>
struct Grid {
    static constexpr int kDropped = 23 - Mantissa;
    static constexpr uint32_t kRebias = uint32_t(127 - Bias) << 23;
    static constexpr float kNormal = power_of_two(1 - Bias), kSmallest = power_of_two(1 - Bias - Mantissa);

    static INLINE Floats value(Bits code) {
        const Floats subnormal = __builtin_convertvector(Ints(code), Floats) * kSmallest;
        return Ints(code) < (1 << Mantissa) ? subnormal : Floats((code << kDropped) + kRebias);
    }

    // Past the largest value, the codes go on rising.
    static INLINE Ints nearest_code(Floats a) {
        const Floats aligner = splat(kSmallest * 0x1p23f);  // its last place is the subnormals' spacing
        const Bits subnormal = Bits(a + aligner) - Bits(aligner);
        const Bits normal =
            (Bits(a) + ((1u << (kDropped - 1)) - 1 - kRebias) + (Bits(a) >> kDropped & 1)) >> kDropped;
        return Ints(a < kNormal ? subnormal : normal);
    }

    // One of x's two neighbours on the grid: the farther from zero as often as x is near to it.
    static INLINE Floats dither(Floats x, Bits random) {
        const Floats a = magnitude(x);
        const Bits noise = random >> (32 - kDropped);
        if (all_at_least(a, kNormal)) return Floats((Bits(x) + noise) & (~0u << kDropped));
        // Subnormals are lifted into the first normal binade, which has the same spacing.
        const Floats lift = kRebias != 0 ? (a < kNormal ? splat(kNormal) : Floats{}) : Floats{};
        const Bits chosen = (Bits(a + lift) + noise) & (~0u << kDropped);
        return x == x ? with_sign(Floats(chosen) - lift, x) : x;
    }
};

// `narrow` takes the magnitude that an overflow becomes: infinity, NaN or the largest value.
struct Single {
    using Stored = float;
    static INLINE Floats widen(Floats x) { return x; }
    static INLINE Floats narrow(Floats x, float) { return x; }
};

struct Half : Grid<10, 15> {
    using Stored = uint16_t;

    static INLINE Floats widen(Vector<Stored> x) {
#if defined(__AVX512F__)
        return _mm512_cvtph_ps(__m256i(x));
#elif defined(__AVX2__)
        return _mm256_cvtph_ps(__m128i(x));
#elif defined(__aarch64__)
        return __builtin_convertvector(Vector<__fp16>(x), Floats);
#else
        const Bits bits = extend<Stored>(x), code = bits & 0x7fff;
        const Bits special =
            code << kDropped | (Ints(code) > 0x7c00 ? Bits{} + 0x7fc00000 : Bits{} + 0x7f800000);
        return with_sign(Ints(code) < 0x7c00 ? value(code) : Floats(special), Floats(bits << 16));
#endif
    }

    static INLINE Vector<Stored> narrow(Floats x, float overflow) {
        if (overflow != kInfinity) x = magnitude(x) >= 65520.0f ? with_sign(splat(overflow), x) : x;
#if defined(__AVX512F__)
        return Vector<Stored>(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
        return Vector<Stored>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
        return Vector<Stored>(__builtin_convertvector(x, Vector<__fp16>));
#else
        const Bits code = Bits(nearest_code(at_most(magnitude(x), 65536.0f)));
        const Bits nan = (Bits(x) >> kDropped & 0x3ff) | 0x7e00;
        return shorten<Stored>((x == x ? code : nan) | (Bits(x) >> 16 & 0x8000));
#endif
    }
};

// It has float32's range, so it overflows to infinity as float32 does.
struct Bfloat16 : Grid<7, 127> {
    using Stored = uint16_t;

    static INLINE Floats widen(Vector<Stored> x) { return Floats(extend<Stored>(x) << 16); }

    static INLINE Vector<Stored> narrow(Floats x, float) {
        const Bits top = Bits(x) >> 16;
        return shorten<Stored>(x == x ? (Bits(x) + 0x7fff + (top & 1)) >> 16 : top | 0x40);
    }
};

// No infinity and no negative zero: 0x80 is the only NaN, and an infinite input always becomes it.
template <int Mantissa, int Bias>
struct Quarter : Grid<Mantissa, Bias> {
    using Stored = uint8_t;

    static INLINE Floats widen(Vector<Stored> x) {
        const Bits bits = extend<Stored>(x);
        return bits == 0x80 ? splat(__builtin_nanf(""))
                            : with_sign(Quarter::value(bits & 0x7f), Floats(bits << 24));
    }

    static INLINE Vector<Stored> narrow(Floats x, float overflow) {
        Floats a = magnitude(x);
        if (overflow < kInfinity) a = a < kInfinity ? at_most(a, overflow) : a;
        const Ints code = Quarter::nearest_code(a);
        const Ints nonzero = code > 0x7f ? Ints{} + 0x80 : code | Ints(Bits(x) >> 24 & 0x80);
        return shorten<Stored>(Bits(code == 0 ? code : nonzero));
    }
};
using F143 = Quarter<3, 8>;
using F152 = Quarter<2, 16>;

// The formats of the Open Compute Project, which ONNX files use. `Sign` is the sign's bit and `Largest` the
// code of the largest number. Any codes above that are infinity, if there are two or more, and then NaN.
template <int Mantissa, int Bias, int Sign, int Largest>
struct Open : Grid<Mantissa, Bias> {
    using Stored = uint8_t;
    static constexpr int kLast = (1 << Sign) - 1;
    static constexpr bool kHasInfinity = kLast > Largest + 1, kHasNan = kLast > Largest;

    static INLINE Floats widen(Vector<Stored> x) {
        const Bits bits = extend<Stored>(x);
        const Ints code = Ints(bits & kLast);
        const Floats beyond = code == Largest + 1 ? splat(kHasInfinity ? kInfinity : __builtin_nanf(""))
                                                  : splat(__builtin_nanf(""));
        return with_sign(code > Largest ? beyond : Open::value(Bits(code)), Floats(bits << (31 - Sign)));
    }

    static INLINE Vector<Stored> narrow(Floats x, float overflow) {
        const bool saturates = overflow < kInfinity || !kHasNan;
        const int beyond = saturates ? Largest : overflow == kInfinity ? Largest + 1 : kLast;
        const Ints nearest = Open::nearest_code(at_most(magnitude(x), 0x1p17f));
        const Ints code = (nearest > Largest ? Ints{} + beyond : nearest) | Ints(Bits(x) >> 31 << Sign);
        return shorten<Stored>(Bits(x == x ? code : Ints{} + (kHasNan ? kLast : 1 << Sign)));
    }
};
using E4M3 = Open<3, 7, 7, 0x7e>;
using E5M2 = Open<2, 15, 7, 0x7b>;
using E2M1 = Open<1, 1, 3, 7>;

// A double as a float whose last bit records any inexactness, so that narrowing it further rounds only once.
INLINE float round_to_odd(double x) {
    const float nearest = float(x);
    const uint32_t truncated = bit_cast<uint32_t>(nearest) - (__builtin_fabs(nearest) > __builtin_fabs(x));
    return bit_cast<float>(truncated | (nearest != x));
}

}  // namespace
}  // namespace ipusim
