#include "reduce.hpp"

namespace ipusim {
namespace {

constexpr Index kRun = 2048;  // elements taken at a time
constexpr Index kTaskElements = 1 << 15;

}  // namespace

Reduction::Reduction(Reducer reducer, Space operands) : reducer_(std::move(reducer)) {
    operands.follow(kFirstInput);
    Dims kept, reduced;
    for (Index axis = 0; axis < operands.rank(); ++axis)
        (operands.views[kOut].strides[axis] ? kept : reduced).push_back(axis);

    Space results = operands;
    results.select(kept);
    results.views[kFirstInput] = row_major(results.shape, reducer_.itemsize);
    const View totals = results.views[kFirstInput];
    start_.emplace(reducer_.start, Space{results.shape, {totals, totals}});
    finish_.emplace(reducer_.finish, std::move(results));

    const View& x = operands.views[kFirstInput];
    kept_ = reduced_ = {operands.shape, {x}};
    kept_.select(kept);
    reduced_.select(reduced);
    reduced_.views[0].address = 0;
    for (Space* space : {&kept_, &reduced_}) {
        space->coalesce();
        space->raise_to(1);
    }

    // Follow memory, unless that leaves runs too short to pay for a call.
    const auto merit = [&](const Space& s) {
        return std::pair(std::min<Index>(s.shape.back(), 8), -std::abs(s.views[0].strides.back()));
    };
    across_ = merit(kept_) > merit(reduced_);
    in_place_ = x.aligned() && (across_ ? kept_ : reduced_).views[0].strides.back() == x.itemsize;
}

void Reduction::run(uint64_t seed, const Index* shifts) const {
    const Index outputs = product(kept_.shape), depth = product(reduced_.shape);
    const Index totals = scratch(Use::Totals, outputs * reducer_.itemsize);
    const Index start_shifts[] = {totals, 0}, finish_shifts[] = {shifts[kOut], shifts[kIndex], totals};
    start_->run(0, start_shifts);
    if (depth != 0) {
        const Index grain = std::max(ceil_div(kTaskElements, depth), across_ ? kRun / 4 : 1);
        share_out(outputs, grain, [&](const Claim& claim) {
            for (Index begin, end; claim(begin, end);) reduce(begin, end, totals, shifts[kFirstInput]);
        });
    }
    finish_->run(seed, finish_shifts);
}

void Reduction::reduce(Index begin, Index end, Index totals, Index input_shift) const {
    const View &outer = kept_.views[0], &inner = reduced_.views[0];
    const Index size = outer.itemsize, stride = (across_ ? outer : inner).strides.back();
    const Index gathered = scratch(Use::Registers, 2 * kRun * 8), widened = gathered + kRun * 8;
    const StepFn widen = reducer_.widen ? reducer_.widen->function() : nullptr;
    const StepFn fold = reducer_.fold.function(), merge = reducer_.merge.function();
    const auto copy = isa().copy;
    const auto load = [&](Index address, Index n) {
        if (!in_place_) copy({gathered, 0, size}, {address, 0, stride}, 1, n, size), address = gathered;
        if (widen) widen({pointer(widened), {pointer(address)}, n}), address = widened;
        return pointer(address);
    };

    Dims runs = reduced_.shape;  // where each run of elements starts
    if (!across_) runs.back() = 1;
    const Index length = reduced_.shape.back();
    Dims output = unravel(begin, kept_.shape), run(runs.size());
    for (Index i = begin; i < end; advance(output, kept_.shape)) {
        const Index n = across_ ? std::min({kRun, end - i, kept_.shape.back() - output.back()}) : 1;
        const Index first = outer.at(output) + input_shift;
        void* const total = pointer(totals + i * reducer_.itemsize);
        do {
            const Index address = first + inner.at(run);
            if (across_)
                merge({total, {total, load(address, n)}, n});
            else
                for (Index done = 0; done < length; done += kRun) {
                    const Index count = std::min(kRun, length - done);
                    fold({total, {load(address + done * stride, count)}, count});
                }
        } while (advance(run, runs));
        i += n;
        output.back() += n - 1;
    }
}

}  // namespace ipusim
