// Counter-based random bits: a hash of a key and an element's logical index. Having no state, they do
// not depend on how an array is cut into blocks, vectors or threads.
#pragma once

#include "simd.hpp"

namespace ipusim {
namespace {

// For rounding, where the hash must cost less than the memory traffic. Only the high bits are good.
INLINE Bits rounding_noise(const Context& c) {
    const Bits y = c.index ^ c.index >> 15 ^ c.key_low;
    return y * (y + c.key_high);  // one multiplication by a constant would leave elements correlated
}

// MurmurHash3's finaliser.
INLINE Bits mix(Bits x) {
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
}

// Users' keys may be consecutive numbers, so they are hashed first.
INLINE Floats uniform(Bits key, Bits index) {
    return __builtin_convertvector(Ints(mix(index + mix(key + 1)) >> 8), Floats) * 0x1p-24f;
}

}  // namespace
}  // namespace ipusim
