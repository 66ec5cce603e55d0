// Vectors of the widest native size, and the two loops that turn a function into a step.
#pragma once

#include <string.h>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "../isa.hpp"

#define INLINE inline __attribute__((always_inline))

// Steps may run in place, which carries no dependence from one iteration to the next.
#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace ipusim {
namespace {

#if defined(__AVX512F__)
constexpr Index kLanes = 16;
#elif defined(__AVX2__)
constexpr Index kLanes = 8;
#else
constexpr Index kLanes = 4;
#endif

template <class T, Index N = kLanes>
struct VectorOf {
    typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, Index N = kLanes>
using Vector = typename VectorOf<T, N>::type;
using Floats = Vector<float>;
using Ints = Vector<int32_t>;
using Bits = Vector<uint32_t>;

constexpr uint32_t kSign = 0x80000000u;
constexpr float kInfinity = __builtin_inff();

template <class T>
INLINE T read(const void* from) {
    T value;
    memcpy(&value, from, sizeof value);
    return value;
}

template <class T>
INLINE void write(void* to, T value) {
    memcpy(to, &value, sizeof value);
}

template <class To, class From>
INLINE To bit_cast(From x) {
    static_assert(sizeof(To) == sizeof(From));
    return read<To>(&x);
}

INLINE Floats splat(float x) { return x - Floats{}; }  // unlike a sum, this keeps the sign of zero
INLINE Floats magnitude(Floats x) { return Floats(Bits(x) & ~kSign); }
INLINE Floats with_sign(Floats positive, Floats of) { return Floats(Bits(positive) | (Bits(of) & kSign)); }
INLINE Floats at_most(Floats x, float limit) { return splat(limit) < x ? splat(limit) : x; }   // keeps NaN
INLINE Floats at_least(Floats x, float limit) { return splat(limit) > x ? splat(limit) : x; }  // keeps NaN

INLINE bool all_at_least(Floats x, float limit) {
#if defined(__AVX512F__)
    return _mm512_cmp_ps_mask(x, splat(limit), _CMP_NGE_UQ) == 0;
#elif defined(__AVX2__)
    return _mm256_movemask_ps(_mm256_cmp_ps(x, splat(limit), _CMP_NGE_UQ)) == 0;
#else
    const auto pairs = Vector<int64_t, 2>(x >= limit);
    return (pairs[0] & pairs[1]) == -1;
#endif
}

template <int... I>
struct Positions {};
template <int N, int... I>
struct CountTo : CountTo<N - 1, N - 1, I...> {};
template <int... I>
struct CountTo<0, I...> : Positions<I...> {};

template <class Out, class... In, class F, int... I>
INLINE void scalar_loop(const Call c, F f, Positions<I...>) {
    INDEPENDENT
    for (Index i = 0; i < c.n; ++i)
        static_cast<Out*>(c.out)[i] = Out(f(static_cast<const In*>(c.in[I])[i]...));
}

// The step out[i] = f(in[0][i], ...) on scalars, which the compiler vectorises where it can.
template <class Out, class... In, class F>
StepFn scalar_step(F function) {
    static const F f = function;
    return [](const Call& c) { scalar_loop<Out, In...>(c, f, CountTo<sizeof...(In)>{}); };
}

template <int... I>
INLINE Bits lane_numbers(Positions<I...>) {
    return Bits{I...};
}

// What a vector function knows besides its operands.
struct Context {
    float overflow;
    uint32_t key_low, key_high;
    Bits index;  // the logical indices times a large odd number: the first stage of their hash
};

template <class Out, class... In, class F, int... I>
INLINE void vector_loop(const Call c, F f, Positions<I...>) {
    constexpr uint32_t kGolden = 0x9e3779b9u;
    const uint32_t stride = c.index_stride * kGolden;
    Context context{bit_cast<float>(uint32_t(c.immediate)), uint32_t(c.key), uint32_t(c.key >> 32),
                    c.index * kGolden + lane_numbers(CountTo<kLanes>{}) * stride};
    Out* const out = static_cast<Out*>(c.out);
    const auto at = [&](Index i) {
        return f(context, read<Vector<In>>(static_cast<const In*>(c.in[I]) + i)...);
    };
    const Index last = c.n - kLanes;
    // The loop's stores are aligned. The vectors at either end overlap their neighbours, so they are
    // read before those are written.
    const Vector<Out> head = at(0);
    Index i = last < kLanes ? 0 : kLanes - uintptr_t(out) / sizeof(Out) % kLanes;
    context.index += uint32_t(i) * stride;
#pragma GCC unroll 4
    for (; i + kLanes < last; i += kLanes) {
        write(out + i, at(i));
        context.index += uint32_t(kLanes) * stride;
    }
    const Vector<Out> before_last = at(i);
    context.index += uint32_t(last - i) * stride;
    write(out + last, at(last));
    write(out + i, before_last);
    write(out, head);
}

// Runs a step on fewer elements than a vector holds.
__attribute__((noinline)) void run_padded(StepFn step, const Call& c, const Index* itemsizes, int inputs) {
    Floats buffers[5] = {};
    Call whole = c;
    whole.n = kLanes;
    whole.out = buffers;
    for (int k = 0; k < inputs; ++k) whole.in[k] = memcpy(buffers + k + 1, c.in[k], c.n * itemsizes[k + 1]);
    step(whole);
    memcpy(c.out, buffers, c.n * itemsizes[0]);
}

// The step out[i] = f(context, in[0][i], ...) on whole vectors of elements of at most four bytes.
template <class Out, class... In, class F>
StepFn vector_step(F function) {
    static const F f = function;
    struct Step {
        __attribute__((flatten)) static void run(const Call& c) {
            static constexpr Index itemsizes[] = {sizeof(Out), sizeof(In)...};
            if (c.n < kLanes) return run_padded(run, c, itemsizes, sizeof...(In));
            vector_loop<Out, In...>(c, f, CountTo<sizeof...(In)>{});
        }
    };
    return Step::run;
}

}  // namespace
}  // namespace ipusim
