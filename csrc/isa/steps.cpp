// Every step that a program can name. This file is compiled once for each instruction set, with
// IPUSIM_ISA naming the table that it defines.
//
// Arithmetic happens in five lane types: f32, f64, i64, u64 and bool. Narrower dtypes are widened to
// their lane and narrowed back by steps of their own, so each operation is written once.
#include "chain.hpp"
#include "codes.hpp"
#include "copy.hpp"
#include "formats.hpp"
#include "half_sums.hpp"
#include "random.hpp"
#include "transcendental.hpp"

namespace ipusim {
namespace {

using Add = void (*)(const char* op, const char* type, StepFn);
using Bool = uint8_t;

template <class T>
constexpr bool kIsFloat = T(0.5) != 0;
template <class T>
constexpr bool kIsSigned = T(-1) < 0;

#define UNARY(op, value) add(op, lane, scalar_step<T, T>([](T x) { return value; }))
#define BINARY(op, value) add(op, lane, scalar_step<T, T, T>([](T x, T y) { return value; }))
#define COMPARISON(op, value) add(op, lane, scalar_step<Bool, T, T>([](T x, T y) { return value; }))
#define LIBM(name, ...) \
    (sizeof(T) == 4 ? T(__builtin_##name##f(__VA_ARGS__)) : T(__builtin_##name(__VA_ARGS__)))

// Reductions ------------------------------------------------------------------------------------

// Fixed, so that every instruction set adds in the same order.
constexpr Index kPartials = 32;

// The lanes of the widest native vector that N values fill.
template <class T, Index N>
constexpr Index kWidth = N * sizeof(T) < sizeof(Floats) ? N : sizeof(Floats) / sizeof(T);

// Combines N values as a tree: the upper half onto the lower, again and again.
template <class T, Index N, class Combine>
INLINE T halve(const void* values, Combine combine) {
    if constexpr (N == 1)
        return read<T>(values);
    else {
        constexpr Index width = kWidth<T, N / 2>;
        using V = Vector<T, width>;
        const T* x = static_cast<const T*>(values);
        V halved[N / 2 / width];
        for (Index i = 0; i < N / 2; i += width)
            halved[i / width] = combine(read<V>(x + i), read<V>(x + i + N / 2));
        return halve<T, N / 2>(halved, combine);
    }
}

// `fold` takes a run of elements into one accumulator; `merge` takes each into its own.
template <class T, class Combine, class Prepare>
void add_reduction(Add add, const char* fold, const char* merge, const char* lane, Combine c, Prepare p) {
    static const Combine combine = c;
    static const Prepare prepare = p;
    add(merge, lane, scalar_step<T, T, T>([](T total, T x) { return combine(total, prepare(x)); }));
    add(fold, lane, [](const Call& call) {
        constexpr Index width = kWidth<T, kPartials>, count = kPartials / width;
        using V = Vector<T, width>;
        const T* x = static_cast<const T*>(call.in[0]);
        const Index n = call.n;
        T total = read<T>(call.out);
        Index i = 0;
        if (n >= kPartials) {
            V partials[count];
            for (Index j = 0; j < count; ++j) partials[j] = prepare(read<V>(x + j * width));
            for (i = kPartials; i + kPartials <= n; i += kPartials)
                for (Index j = 0; j < count; ++j)
                    partials[j] = combine(partials[j], prepare(read<V>(x + i + j * width)));
            total = combine(total, halve<T, kPartials>(partials, combine));
        }
        for (; i < n; ++i) total = combine(total, prepare(x[i]));
        write(call.out, total);
    });
}

template <class T>
void add_reductions(Add add, const char* lane) {
    const auto same = [](auto x) { return x; };
    const auto sum = [](auto x, auto y) { return x + y; };
#define REDUCTION(op, ...) add_reduction<T>(add, "fold_" op, "merge_" op, lane, __VA_ARGS__)
    REDUCTION("maximum", larger, same);
    REDUCTION("minimum", smaller, same);
    if constexpr (sizeof(T) > 1) {
        REDUCTION("add", sum, same);
        REDUCTION("square_add", sum, [](auto x) { return x * x; });
        REDUCTION("multiply", [](auto x, auto y) { return x * y; }, same);
    }
    if constexpr (!kIsSigned<T>) REDUCTION("bitwise_or", [](auto x, auto y) { return x | y; }, same);
}

// Operations ------------------------------------------------------------------------------------

// A float truncates and saturates at the limits of a 64-bit integer, and NaN becomes 0.
template <class To, class From>
INLINE To convert(From x) {
    if constexpr (sizeof(To) == 1)
        return x != 0;
    else if constexpr (kIsFloat<To> || !kIsFloat<From>)
        return To(x);
    else if (x >= From(0x1p63))
        return kIsSigned<To> ? To(INT64_MAX) : x < From(0x1p64) ? To(x) : To(UINT64_MAX);
    else
        return To(x >= From(-0x1p63) ? int64_t(x) : x < 0 ? INT64_MIN : 0);
}

template <class T>
void add_common(Add add, const char* lane) {
    BINARY("maximum", larger(x, y));
    BINARY("minimum", smaller(x, y));
    COMPARISON("equal", x == y);
    COMPARISON("not_equal", x != y);
    COMPARISON("less", x < y);
    COMPARISON("less_equal", x <= y);
    COMPARISON("greater", x > y);
    COMPARISON("greater_equal", x >= y);
    add("where", lane,
        scalar_step<T, Bool, T, T>([](Bool condition, T x, T y) { return condition ? x : y; }));
    add("to_f32", lane, scalar_step<float, T>([](T x) { return convert<float>(x); }));
    add("to_f64", lane, scalar_step<double, T>([](T x) { return convert<double>(x); }));
    add("to_i64", lane, scalar_step<int64_t, T>([](T x) { return convert<int64_t>(x); }));
    add("to_u64", lane, scalar_step<uint64_t, T>([](T x) { return convert<uint64_t>(x); }));
    add("to_bool", lane, scalar_step<Bool, T>([](T x) { return convert<Bool>(x); }));
    add_reductions<T>(add, lane);
}

template <class T>
void add_arithmetic(Add add, const char* lane) {
    add_common<T>(add, lane);
    BINARY("add", x + y);
    BINARY("subtract", x - y);
    BINARY("multiply", x * y);
    UNARY("negative", -x);
    UNARY("square", x * x);
    UNARY("relu", x < 0 ? 0 : x);
    UNARY("sign", x > 0 ? 1 : x < 0 ? T(-1) : x + 0);
}

template <class T>
void add_bitwise(Add add, const char* lane) {
    BINARY("bitwise_and", x & y);
    BINARY("bitwise_or", x | y);
    BINARY("bitwise_xor", x ^ y);
    UNARY("invert", sizeof(T) == 1 ? x ^ 1 : ~x);
}

// Division by zero gives 0, as in NumPy. The lowest value over -1 would trap, so it wraps by negation.
template <class T>
INLINE T quotient(T x, T y) {
    return y == 0 ? 0 : kIsSigned<T> && y == T(-1) ? -x : x / y;
}
template <class T>
INLINE T residue(T x, T y) {
    return y == 0 ? 0 : x - quotient(x, y) * y;
}
template <class T>
INLINE bool needs_flooring(T residue, T y) {
    return residue != 0 && (residue < 0) != (y < 0);
}

template <class T>
T integer_power(T base, T exponent) {
    if (exponent < 0 && base != 1 && base != T(-1)) return 0;
    T result = 1;
    for (uint64_t e = exponent; e != 0; e >>= 1, base *= base) result *= e & 1 ? base : 1;
    return result;
}

template <class T>
void add_integer(Add add, const char* lane) {
    add_arithmetic<T>(add, lane);
    add_bitwise<T>(add, lane);
    UNARY("absolute", x < 0 ? -x : x);
    BINARY("divide", quotient(x, y));
    BINARY("fmod", residue(x, y));
    BINARY("floor_divide", quotient(x, y) - needs_flooring(residue(x, y), y));
    BINARY("remainder", residue(x, y) + (needs_flooring(residue(x, y), y) ? y : 0));
    BINARY("power", integer_power(x, y));
    BINARY("left_shift", uint64_t(y) < 64 ? uint64_t(x) << y : 0);
    BINARY("right_shift", uint64_t(y) < 64 ? x >> y : x >> 63 >> 1);
}

template <class T>
T floored_remainder(T x, T y) {
    const T r = LIBM(fmod, x, y);
    return r == 0 ? LIBM(copysign, 0, y) : needs_flooring(r, y) ? r + y : r;
}

// Goes through the exact remainder, since x / y may round up to a whole number.
template <class T>
T floored_quotient(T x, T y) {
    if (y == 0) return x / y;
    const T r = LIBM(fmod, x, y), q = (x - r) / y - needs_flooring(r, y), whole = LIBM(floor, q);
    return q == 0 ? LIBM(copysign, 0, x / y) : q - whole > T(0.5) ? whole + 1 : whole;
}

template <class T>
void add_float(Add add, const char* lane) {
    add_arithmetic<T>(add, lane);
    BINARY("divide", x / y);
    BINARY("fmod", LIBM(fmod, x, y));
    BINARY("floor_divide", floored_quotient(x, y));
    BINARY("remainder", floored_remainder(x, y));
    BINARY("power", LIBM(pow, x, y));
    BINARY("arctan2", LIBM(atan2, x, y));
    UNARY("absolute", LIBM(fabs, x));
    UNARY("reciprocal", 1 / x);
    UNARY("sqrt", LIBM(sqrt, x));
    UNARY("rsqrt", 1 / LIBM(sqrt, x));
    UNARY("floor", LIBM(floor, x));
    UNARY("ceil", LIBM(ceil, x));
    UNARY("rint", LIBM(rint, x));
    UNARY("trunc", LIBM(trunc, x));
    UNARY("expm1", LIBM(expm1, x));
    UNARY("log1p", LIBM(log1p, x));
    UNARY("sin", LIBM(sin, x));
    UNARY("cos", LIBM(cos, x));
    UNARY("tan", LIBM(tan, x));
    UNARY("arcsin", LIBM(asin, x));
    UNARY("arccos", LIBM(acos, x));
    UNARY("arctan", LIBM(atan, x));
    UNARY("sinh", LIBM(sinh, x));
    UNARY("cosh", LIBM(cosh, x));
    UNARY("arcsinh", LIBM(asinh, x));
    UNARY("arccosh", LIBM(acosh, x));
    UNARY("arctanh", LIBM(atanh, x));
    add("isnan", lane, scalar_step<Bool, T>([](T x) { return x != x; }));
    add("isinf", lane, scalar_step<Bool, T>([](T x) { return LIBM(fabs, x) == kInfinity; }));
}

void add_transcendentals(Add add) {
#define TRANSCENDENTAL(op, in_double)                                                                       \
    add(#op, "f32", vector_step<float, float>([](const Context&, Floats x) { return vectorised::op(x); })); \
    add(#op, "f64", scalar_step<double, double>([](double x) { return in_double; }))
    TRANSCENDENTAL(exp, __builtin_exp(x));
    TRANSCENDENTAL(log, __builtin_log(x));
    TRANSCENDENTAL(tanh, __builtin_tanh(x));
    TRANSCENDENTAL(erf, __builtin_erf(x));
    TRANSCENDENTAL(sigmoid, 1 / (1 + __builtin_exp(-x)));
    TRANSCENDENTAL(gelu, 0.5 * x * __builtin_erfc(-0.7071067811865476 * x));
    TRANSCENDENTAL(gelu_tanh, x / (1 + __builtin_exp(-1.5957691216057308 * (x + 0.044715 * x * x * x))));
}

// Storage ---------------------------------------------------------------------------------------

template <class Format>
void add_format(Add add, const char* dtype) {
    using S = typename Format::Stored;
    add("widen", dtype, vector_step<float, S>([](const Context&, Vector<S> x) { return Format::widen(x); }));
    add("narrow", dtype,
        vector_step<S, float>([](const Context& c, Floats x) { return Format::narrow(x, c.overflow); }));
    add("dither", dtype, vector_step<S, float>([](const Context& c, Floats x) {
            return Format::narrow(Format::dither(x, rounding_noise(c)), c.overflow);
        }));
}

template <class Format>
void add_codes(Add add, const char* dtype) {
    add("dequantize2", dtype, dequantize<2, Format>);
    add("dequantize4", dtype, dequantize<4, Format>);
    add("dequantize8", dtype, dequantize<8, Format>);
}

template <class S, class Lane>
void add_short_integer(Add add, const char* dtype) {
    add("widen", dtype, scalar_step<Lane, S>([](S x) { return x; }));
    add("narrow", dtype, scalar_step<S, Lane>([](Lane x) { return x; }));
}

// An integer in the low `Width` bits of a byte.
template <int Width, class Lane>
void add_tiny_integer(Add add, const char* dtype) {
    constexpr int kSpare = 64 - Width;
    add("widen", dtype,
        scalar_step<Lane, uint8_t>([](uint8_t x) { return Lane(uint64_t(x) << kSpare) >> kSpare; }));
    add("narrow", dtype, scalar_step<uint8_t, Lane>([](Lane x) { return x & ((1 << Width) - 1); }));
}

template <class S>
void fill(const Call& c) {
    const S bits = S(c.immediate);
    copy({Index(c.out), 0, sizeof bits}, {Index(&bits), 0, 0}, 1, c.n, sizeof bits);
}

// Scaled add ------------------------------------------------------------------------------------

// a*x + b*y from storage to storage. It is one step so that loads and stores overlap.
template <class X, class Y>
StepFn scaled_add() {
    using S = typename X::Stored;
    using T = typename Y::Stored;
    return [](const Call& call) {
        static const StepFn loop = vector_step<S, S, T>([](const Context& c, Vector<S> x, Vector<T> y) {
            const float a = bit_cast<float>(c.key_low), b = bit_cast<float>(c.key_high);
            return X::narrow(a * X::widen(x) + b * Y::widen(y), c.overflow);
        });
        Call scaled = call;  // the scales travel in the key, which stays in a register
        scaled.key = read<uint32_t>(call.in[2]) | uint64_t(read<uint32_t>(call.in[3])) << 32;
        loop(scaled);
    };
}

// The scale `a` as the IPU applies it to half data: rounded to half if that hardly changes it or `b`.
INLINE Floats effective_scale(Floats a, Floats b) {
    const auto rounded = [](Floats s) { return Half::widen(Half::narrow(s, kInfinity)); };
    const auto safe = [&](Floats s) { return magnitude(rounded(s) - s) < 1e-6f * magnitude(s); };
    return safe(a) & safe(b) ? rounded(a) : a;
}

void list_steps(Add add) {
    add_float<float>(add, "f32");
    add_float<double>(add, "f64");
    add_transcendentals(add);
    add_integer<int64_t>(add, "i64");
    add_integer<uint64_t>(add, "u64");
    add_common<Bool>(add, "bool");
    add_bitwise<Bool>(add, "bool");

    add_format<Half>(add, "f16");
    add_format<Bfloat16>(add, "bf16");
    add_format<F143>(add, "f143");
    add_format<F152>(add, "f152");
    add_format<E4M3>(add, "float8_e4m3fn");
    add_format<E5M2>(add, "float8_e5m2");
    add_format<E2M1>(add, "float4_e2m1fn");
    add_codes<Single>(add, "f32");
    add_codes<Half>(add, "f16");
    add_codes<Bfloat16>(add, "bf16");
    add_tiny_integer<2, int64_t>(add, "int2");
    add_tiny_integer<4, int64_t>(add, "int4");
    add_tiny_integer<2, uint64_t>(add, "uint2");
    add_tiny_integer<4, uint64_t>(add, "uint4");
    add_short_integer<int8_t, int64_t>(add, "i8");
    add_short_integer<int16_t, int64_t>(add, "i16");
    add_short_integer<int32_t, int64_t>(add, "i32");
    add_short_integer<uint8_t, uint64_t>(add, "u8");
    add_short_integer<uint16_t, uint64_t>(add, "u16");
    add_short_integer<uint32_t, uint64_t>(add, "u32");
    add("to_odd_f32", "f64", scalar_step<float, double>([](double x) { return round_to_odd(x); }));
    add("fill", "1", fill<uint8_t>);
    add("fill", "2", fill<uint16_t>);
    add("fill", "4", fill<uint32_t>);
    add("fill", "8", fill<uint64_t>);

    add("uniform", "u32",
        vector_step<float, uint32_t>([](const Context& c, Bits key) { return uniform(key, c.index); }));
    add("effective_scale", "f32", vector_step<float, float, float>([](const Context&, Floats a, Floats b) {
            return effective_scale(a, b);
        }));
    add("scaled_add_f32", "f32", scaled_add<Single, Single>());
    add("scaled_add_f16", "f32", scaled_add<Single, Half>());
    add("scaled_add_f32", "f16", scaled_add<Half, Single>());
    add("scaled_add_f16", "f16", scaled_add<Half, Half>());
}

}  // namespace

extern const Isa IPUSIM_ISA = {list_steps, copy, chain, half_sums};

}  // namespace ipusim
