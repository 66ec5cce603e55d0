// Reductions of a strided array along any of its axes.
//
// Floats accumulate in float32, in an order that depends only on the shape and the strides.
#pragma once

#include <optional>

#include "map.hpp"

namespace ipusim {

struct Reducer {
    std::optional<Step> widen;  // from the input's dtype to the totals'
    Step fold, merge;
    Index itemsize;        // of the totals
    SharedProgram start;   // fills the totals with the identity
    SharedProgram finish;  // scales them and rounds them to the output's dtype
};

class Reduction {
public:
    // The views are out, its index and the input. Reduced axes are those along which out does not move.
    Reduction(Reducer reducer, Space operands);

    // `shifts` moves each view by so many bytes for this run.
    void run(uint64_t seed, const Index* shifts) const;

private:
    void reduce(Index begin, Index end, Index totals, Index input_shift) const;

    Reducer reducer_;
    Space kept_, reduced_;  // of the input alone; the totals are row-major over the kept axes
    bool across_;           // whether vectors run across totals, or along the elements of one total
    bool in_place_;         // whether the input's runs can be read where they are
    std::optional<Map> start_, finish_;
};

}  // namespace ipusim
