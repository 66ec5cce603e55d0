// What the two halves of the Python module share.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "launch.hpp"

namespace py = pybind11;

namespace ipusim {

// A kernel bound to its arrays, which it keeps alive.
struct Launch {
    Kernel run;
    py::object arrays;
};

inline Dims shape_of(const py::array& x) { return Dims(x.shape(), x.shape() + x.ndim()); }

void define_tiles(py::module_& m);

}  // namespace ipusim
