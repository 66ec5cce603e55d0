// A kernel that is bound to arrays can be launched on others that have the same shapes and strides.
// So one binding serves all the vertices whose blocks are alike.
#pragma once

#include "map.hpp"

namespace ipusim {

struct Relocation {
    struct Move {
        Index begin, end, shift;
    };
    std::vector<Move> moves;  // of the arrays that lie between these addresses
    Index index = 0;          // added to the logical index of every result

    Index shift(Index address) const {
        for (const Move& move : moves)
            if (move.begin <= address && address < move.end) return move.shift;
        return 0;
    }

    // For the views of a kernel, which start at these addresses.
    Dims shifts(Dims addresses) const {
        for (Index& address : addresses) address = shift(address);
        addresses[kIndex] = index;
        return addresses;
    }
};

using Kernel = std::function<void(uint64_t seed, const Relocation&)>;

}  // namespace ipusim
