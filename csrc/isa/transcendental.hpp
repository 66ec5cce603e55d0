// float32 functions on vectors. The polynomials are minimax fits for relative error on the stated
// ranges. Nothing is fused or reassociated, so every instruction set gives the same bits.
//
// The errors are at most, in units in the last place and with t = max(-x, 0):
//   exp, log, rsqrt  1.5      sigmoid  3            gelu, tanh form  4 + 4t + t^3 / 4
//   tanh, erf        2        gelu     8 + t^2
// Narrower dtypes round the float32 result. Other functions, and all those of doubles, are the C library's.
#pragma once

#include "simd.hpp"

namespace ipusim {
namespace {
namespace vectorised {

// Coefficients from the highest power down.
template <class... Rest>
INLINE Floats polynomial(Floats x, float first, Rest... rest) {
    Floats sum = splat(first);
    ((sum = sum * x + rest), ...);
    return sum;
}

// The high part has so few bits that its product with an exponent is exact.
constexpr float kLn2High = 0x1.63p-1f, kLn2Low = float(0.6931471805599453 - kLn2High);

INLINE Floats exp(Floats x) {
    // Masked attention scores land here. Multiplying their way down to zero is very slow on some CPUs.
    const Ints vanishes = x < -104.0f;
    x = vanishes ? Floats{} : at_most(x, 89.0f);
    const Floats rounder = splat(0x1.8p23f), shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    const Floats r = x - n * kLn2High - n * kLn2Low;  // |r| <= ln(2)/2
    const Floats y =
        r * r * polynomial(r, 0.0013814558f, 0.00836873613f, 0.041668389f, 0.166665211f, 0.49999994f) + r + 1;
#ifdef __AVX512F__
    const Floats scaled = _mm512_scalef_ps(y, n);
#else
    const Bits whole = Bits(shifted) - Bits(rounder),
               part = Bits(Ints(whole) >> 1);  // 2^n itself may not be a float
    const Floats scaled = y * Floats((part + 127) << 23) * Floats((whole - part + 127) << 23);
#endif
    return vanishes ? Floats{} : scaled;
}

INLINE Floats log(Floats x) {
    const Ints subnormal = x < 0x1p-126f;
    const Bits bits = Bits(subnormal ? x * 0x1p23f : x);
    const Ints exponent = Ints(bits - Bits(splat(0.70710678f))) >> 23;
    const Floats r = Floats(bits - (Bits(exponent) << 23)) - 1;  // 1 + r is in [sqrt(1/2), sqrt(2))
    const Floats n = __builtin_convertvector(exponent - (subnormal & 23), Floats);
    const Floats curve = polynomial(r, -0.0762306079f, 0.129055023f, -0.132429808f, 0.141816348f,
                                    -0.166090563f, 0.200019851f, -0.250015855f, 0.333333254f, -0.499999881f);
    const Floats y = r * r * curve + n * kLn2Low + r + n * kLn2High;
    return x > 0 ? (x < kInfinity ? y : x) : x == 0 ? splat(-kInfinity) : splat(__builtin_nanf(""));
}

INLINE Floats sigmoid(Floats x) {
    const Floats e = exp(-magnitude(x));
    return (x < 0 ? e : splat(1)) / (1 + e);
}

INLINE Floats tanh(Floats x) {
    const Floats a = magnitude(x), s = a * a;
    const Floats near =
        a +
        a * s * polynomial(s, -0.00570499059f, 0.0206390899f, -0.0537397154f, 0.133314416f, -0.333332807f);
    return with_sign(a < 0.625f ? near : 1 - 2 / (exp(a + a) + 1), x);
}

// erfc(z) for 0 <= z <= 10.5, past which it is zero. The caller has the more exact square.
INLINE Floats erfc(Floats z, Floats z_squared) {
    const Floats t = 1 / (1 + 0.375f * z);
    return exp(-z_squared) *
           (t * polynomial(t, 0.0609968491f, -0.284775198f, 0.427277088f, -0.223726362f, 0.269907355f,
                           0.123087607f, 0.204918489f, 0.21070382f, 0.211610347f));
}

INLINE Floats erf(Floats x) {
    const Floats a = magnitude(x), s = a * a;
    const Floats near = a + a * polynomial(s, 7.85400844e-05f, -0.000801024202f, 0.0051883338f,
                                           -0.0268538147f, 0.112835854f, -0.37612626f, 0.128379166f);
    return with_sign(a < 1 ? near : 1 - erfc(a, s), x);
}

// Neither form adds 1 to something near -1, so the negative tail keeps its relative accuracy.
INLINE Floats gelu(Floats x) {
    const Floats tail = 0.5f * erfc(magnitude(x) * 0.70710678f, 0.5f * x * x);
    return x * (x < 0 ? tail : 1 - tail);
}

INLINE Floats gelu_tanh(Floats x) {
    constexpr double slope = 1.5957691216057308;  // 2 sqrt(2/pi)
    return x * sigmoid(x * (float(slope * 0.044715) * x * x + float(slope)));
}

}  // namespace vectorised
}  // namespace
}  // namespace ipusim
