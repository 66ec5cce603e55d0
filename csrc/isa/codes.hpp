// Quantised weights: codes of a few bits, end to end from the low bits of each byte.
#pragma once

#include "formats.hpp"

namespace ipusim {
namespace {

template <int Width>
INLINE Ints read_codes(const uint8_t* from) {
    if constexpr (Width == 8)
        return Ints(extend<uint8_t>(read<Vector<uint8_t>>(from)));
    else {
        uint32_t words[2] = {};
        memcpy(words, from, kLanes * Width / 8);
        const Bits offsets = lane_numbers(CountTo<kLanes>{}) * Width;
        const Bits own =
            kLanes * Width > 32 ? (offsets < 32 ? Bits{} + words[0] : Bits{} + words[1]) : Bits{} + words[0];
        return Ints(own >> (offsets & 31) & ((1u << Width) - 1));
    }
}

// (code - zero) * scale, for `n` groups of `immediate` codes. The inputs are the codes, and a float scale
// and zero point for each group.
template <int Width, class Format>
void dequantize(const Call& call) {
    using S = typename Format::Stored;
    const Index groups = call.n, size = call.immediate, whole = size / kLanes * kLanes;
    const auto* codes = static_cast<const uint8_t*>(call.in[0]);
    const auto *scales = static_cast<const float*>(call.in[1]),
               *zeros = static_cast<const float*>(call.in[2]);
    S* out = static_cast<S*>(call.out);
    for (Index group = 0; group < groups; ++group, codes += size * Width / 8, out += size) {
        const auto widened = [scale = scales[group], zero = zeros[group]](const uint8_t* from) {
            const Floats steps = __builtin_convertvector(read_codes<Width>(from), Floats) - zero;
            return Format::narrow(steps * scale, kInfinity);
        };
        for (Index i = 0; i < whole; i += kLanes) write(out + i, widened(codes + size_t(i) / (8 / Width)));
        if (whole < size) {
            uint8_t rest[kLanes] = {};
            memcpy(rest, codes + whole * Width / 8, (size - whole) * Width / 8);
            const Vector<S> last = widened(rest);
            memcpy(out + whole, &last, (size - whole) * sizeof(S));
        }
    }
}

}  // namespace
}  // namespace ipusim
