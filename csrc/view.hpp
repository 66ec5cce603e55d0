// Strided arrays, and what can be done to several of one shape at once.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <utility>
#include <vector>

#include "runtime.hpp"

namespace ipusim {

using Dims = std::vector<Index>;

inline Index product(const Dims& dims) {
    return std::accumulate(dims.begin(), dims.end(), Index{1}, std::multiplies{});
}

// Element i is at address + i . strides. The logical indices of an array are a view too, with an
// itemsize of 1: the "address" of an element is its index. So they are sliced and permuted along with it.
struct View {
    Index address, itemsize;
    Dims strides;

    bool aligned() const {
        return (std::accumulate(strides.begin(), strides.end(), address, std::bit_or{}) & (itemsize - 1)) ==
               0;
    }
    Index at(const Dims& point) const {
        return std::inner_product(point.begin(), point.end(), strides.begin(), address);
    }
};

inline View row_major(const Dims& shape, Index itemsize, Index address = 0) {
    View view{address, itemsize, Dims(shape.size())};
    for (Index axis = shape.size(), stride = itemsize; axis-- > 0; stride *= shape[axis])
        view.strides[axis] = stride;
    return view;
}

// Views that are walked together.
struct Space {
    Dims shape;
    std::vector<View> views;

    Index rank() const { return shape.size(); }

    // Keeps these axes, in this order.
    void select(const Dims& axes) {
        Dims picked;
        const auto pick = [&](Dims& dims) {
            picked.clear();
            for (Index axis : axes) picked.push_back(dims[axis]);
            dims.swap(picked);
        };
        pick(shape);
        for (View& view : views) pick(view.strides);
    }

    // Puts the axes in the order in which one view has them in memory.
    void follow(size_t leader) {
        const Dims& strides = views[leader].strides;
        const auto outer = [&](Index a, Index b) { return std::abs(strides[a]) > std::abs(strides[b]); };
        if (rank() < 2) return;
        Dims axes(rank());
        std::iota(axes.begin(), axes.end(), 0);
        std::stable_sort(axes.begin(), axes.end(), outer);
        select(axes);
    }

    // Drops axes of extent 1, and joins neighbours that every view steps through evenly.
    void coalesce() {
        Dims kept;
        for (Index axis = 0; axis < rank(); ++axis) {
            if (shape[axis] == 1) continue;
            const auto even = [&](const View& v) {
                return v.strides[kept.back()] == shape[axis] * v.strides[axis];
            };
            if (!kept.empty() && std::all_of(views.begin(), views.end(), even)) {
                shape[axis] *= shape[kept.back()];
                kept.pop_back();
            }
            kept.push_back(axis);
        }
        if (Index(kept.size()) < rank()) select(kept);
    }

    // Adds leading axes of extent 1.
    void raise_to(Index least_rank) {
        const Index missing = std::max<Index>(0, least_rank - rank());
        shape.insert(shape.begin(), missing, 1);
        for (View& view : views) view.strides.insert(view.strides.begin(), missing, 0);
    }
};

// The point that comes `number`-th in row-major order.
inline Dims unravel(Index number, const Dims& shape) {
    Dims point(shape.size());
    for (Index axis = shape.size(); axis-- > 0 && number != 0; number /= shape[axis])
        point[axis] = number % shape[axis];
    return point;
}

// Steps to the next point in row-major order. After the last it returns false, and is back at the first.
inline bool advance(Dims& point, const Dims& shape) {
    for (Index axis = shape.size(); axis-- > 0; point[axis] = 0)
        if (++point[axis] < shape[axis]) return true;
    return false;
}

// Calls visit(a, b) with the addresses that two views have for each element, in row-major order.
// There must be at least one element.
template <class Visit>
void walk(Space space, Visit visit) {
    space.coalesce();
    space.raise_to(1);
    const View &a = space.views[0], &b = space.views[1];
    const Index length = std::exchange(space.shape.back(), 1), a_step = a.strides.back(),
                b_step = b.strides.back();
    Dims row(space.rank());
    do {
        const Index a_first = a.at(row), b_first = b.at(row);
        for (Index i = 0; i < length; ++i) visit(a_first + i * a_step, b_first + i * b_step);
    } while (advance(row, space.shape));
}

// False only if each axis steps over all that the finer ones span.
inline bool overlaps_itself(const Dims& shape, const View& view) {
    Space memory{shape, {view}};
    memory.follow(0);
    for (Index axis = memory.rank(), span = view.itemsize; axis-- > 0;) {
        const Index extent = memory.shape[axis], stride = std::abs(memory.views[0].strides[axis]);
        if (extent > 1 && stride < span) return true;
        span += (extent - 1) * stride;
    }
    return false;
}

}  // namespace ipusim
