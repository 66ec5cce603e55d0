// The Python module. It trusts ipusim.kernels for programs, dtypes and any strides that it is given.
#include "module.hpp"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NO_IMPORT_ARRAY
#define NO_IMPORT_UFUNC
#include <numpy/ndarraytypes.h>
#include <numpy/ufuncobject.h>

#include <cstring>

#include "blocks.hpp"
#include "contract.hpp"
#include "reduce.hpp"

namespace ipusim {
namespace {

// Where `array` starts, with other strides.
using Strided = std::pair<py::array, Dims>;
using Position = std::pair<Index, Dims>;

View view_of(const Strided& x) { return {Index(x.first.data()), x.first.itemsize(), x.second}; }

Dims addresses_of(const Space& space) {
    Dims addresses;
    for (const View& view : space.views) addresses.push_back(view.address);
    return addresses;
}

Index read_integer(Index address, Index itemsize) {
    const auto read = [&](auto value) -> Index {
        std::memcpy(&value, pointer(address), sizeof value);
        return value;
    };
    return itemsize == 4 ? read(int32_t{}) : read(int64_t{});
}

View broadcast(const py::array& x, const Dims& shape) {
    View view{Index(x.data()), x.itemsize(), Dims(shape.size())};
    for (Index axis = 0, first = shape.size() - x.ndim(); axis < x.ndim(); ++axis)
        if (x.shape(axis) != 1) {
            if (first + axis < 0 || x.shape(axis) != shape[first + axis])
                throw Refusal(py::str("shape {} does not broadcast to {}")
                                  .format(x.attr("shape"), py::tuple(py::cast(shape))));
            view.strides[first + axis] = x.strides(axis);
        }
    return view;
}

// The numbers of the inputs whose bounds overlap those of `out`. In place, its very elements are exempt.
Dims suspects(const py::array& out, const std::vector<py::array>& inputs, bool in_place) {
    const auto bounds = [](const py::array& x) {
        Index low = Index(x.data()), high = low + x.itemsize();
        for (Index axis = 0; axis < x.ndim(); ++axis)
            (x.strides(axis) < 0 ? low : high) += (x.shape(axis) - 1) * x.strides(axis);
        return std::pair(low, high);
    };
    const auto same_elements = [&](const py::array& x) {
        const Dims shape = shape_of(out);
        return x.data() == out.data() && x.itemsize() == out.itemsize() && shape_of(x) == shape &&
               broadcast(x, shape).strides == broadcast(out, shape).strides;
    };
    Dims found;
    const auto written = bounds(out);
    for (size_t k = 0; k < inputs.size(); ++k) {
        const auto read = bounds(inputs[k]);
        if (read.first >= written.second || written.first >= read.second) continue;
        if (!(in_place && (inputs[k].is(out) || same_elements(inputs[k])))) found.push_back(k);
    }
    return found;
}

// The views of `out` and of its logical index, over its own axes and then `summed` more.
Space results(const py::array& out, const std::optional<Position>& position, const Dims& summed = {}) {
    if (!out.writeable()) throw Refusal("the output array is read-only");
    const Dims shape = shape_of(out);
    Space space{
        shape,
        {broadcast(out, shape), position ? View{position->first, 1, position->second} : row_major(shape, 1)}};
    if (space.views[kIndex].strides.size() != shape.size())
        throw Refusal("a position needs one stride for each axis");

    if (out.size() != 0 && overlaps_itself(shape, space.views[kOut]))
        throw Refusal("the output array may overlap itself; pass a copy");

    space.shape.insert(space.shape.end(), summed.begin(), summed.end());
    for (View& view : space.views) view.strides.resize(space.rank());
    return space;
}

// The padded and dilated copy of a windowed kernel's input. It is made in scratch memory at each launch.
struct Padding {
    Index bytes;
    Map fill, copy;

    Padding(Index elements, Index itemsize, SharedProgram filler, SharedProgram widen, const py::array& x,
            const Position& interior)
        : bytes(elements * itemsize),
          fill(filler, {{elements}, {row_major({elements}, itemsize), row_major({elements}, 1)}}),
          copy(widen, {shape_of(x),
                       {{interior.first, itemsize, interior.second},
                        row_major(shape_of(x), 1),
                        broadcast(x, shape_of(x))}}) {}

    Index stage(Index input_shift) const {
        const Index shifts[] = {scratch(Use::Padded, bytes), 0, input_shift};
        fill.run(0, shifts);
        copy.run(0, shifts);
        return shifts[kOut];
    }
};

// A kernel's last operand is read from its array or, given a padding, from the padded copy of that.
template <class Method, class Recipe>
Launch bind(const Recipe& recipe, const py::array& out, const std::optional<Position>& position,
            const Dims& summed, const std::vector<Strided>& inputs, const std::optional<Padding>& padding) {
    Space space = results(out, position, summed);
    if (out.size() == 0) return {[](uint64_t, const Relocation&) {}, py::none()};
    for (const Strided& x : inputs) space.views.push_back(view_of(x));
    const Dims addresses = addresses_of(space);
    if (padding) space.views.back().address = 0, space.views.back().itemsize = recipe.itemsize;
    return {[=, method = Method(recipe, std::move(space))](uint64_t seed, const Relocation& relocation) {
                Dims shifts = relocation.shifts(addresses);
                if (padding) shifts.back() = padding->stage(shifts.back());
                method.run(seed, shifts.data());
            },
            py::make_tuple(out, inputs)};
}

Launch bind_map(SharedProgram program, const py::array& out, const std::optional<Position>& position,
                const std::vector<py::array>& inputs) {
    Space space = results(out, position);
    for (const py::array& x : inputs) space.views.push_back(broadcast(x, space.shape));
    Dims addresses = addresses_of(space);
    return {[addresses = std::move(addresses), map = Map(program, std::move(space))](
                uint64_t seed, const Relocation& relocation) {
                const bool moved = !relocation.moves.empty() || relocation.index != 0;
                moved ? map.run(seed, relocation.shifts(addresses).data()) : map.run(seed);
            },
            py::make_tuple(out, inputs)};
}

// Runs table[:, row] = program(table[:, row], updates[:, i]) for each row = rows[i] in turn.
Launch bind_scatter(SharedProgram program, const py::array& table, const py::array& rows,
                    const py::array& updates) {
    const View target = results(table, std::nullopt).views[kOut], numbers = broadcast(rows, shape_of(rows));
    const Dims shape = shape_of(updates);
    Space space{shape, {target, row_major(shape, 1), target, broadcast(updates, shape)}};
    Dims steps;
    for (const View& view : space.views) steps.push_back(view.strides[1]);
    space.select({0, 2});
    const auto run = [=, map = Map(program, space), addresses = addresses_of(space), height = table.shape(1)](
                         uint64_t seed, const Relocation& relocation) {
        const Dims moved = relocation.shifts(addresses);
        const Index first = numbers.address + relocation.shift(numbers.address);
        for (Index i = 0; i < shape[1]; ++i) {
            const Index row = read_integer(first + i * numbers.strides[0], numbers.itemsize);
            if (row < 0 || row >= height) continue;
            const Index shifts[] = {moved[0] + row * steps[0], i * steps[1], moved[2] + row * steps[2],
                                    moved[3] + i * steps[3]};
            map.run(seed, shifts);
        }
    };
    return {run, py::make_tuple(table, rows, updates)};
}

// Runs a kernel that is bound to ring[0] on ring[count mod len(ring)] instead.
Launch bind_slot(const Launch& launch, const py::array& ring, const py::array& count) {
    const Index first = Index(ring.data()), slots = ring.shape(0), stride = ring.strides(0);
    const auto run = [=, kernel = launch.run, counter = view_of({count, {}}),
                      is_signed = count.dtype().kind() == 'i'](uint64_t seed, const Relocation& relocation) {
        const Index value =
            read_integer(counter.address + relocation.shift(counter.address), counter.itemsize);
        const Index slot = is_signed ? (value % slots + slots) % slots
                                     : (counter.itemsize == 4 ? uint32_t(value) : uint64_t(value)) % slots;
        Relocation chosen{{{first, first + 1, relocation.shift(first) + slot * stride}}, relocation.index};
        chosen.moves.insert(chosen.moves.end(), relocation.moves.begin(), relocation.moves.end());
        kernel(seed, chosen);
    };
    return {run, py::make_tuple(launch.arrays, ring, count)};
}

// Runs a product that is bound to outs[0] and to `panel` for each of `outs`, with that panel's weights
// widened into scratch memory. `stored` has the codes, scales and zeros, each with a first axis of panels,
// and `readers` make them bytes, floats and floats.
Launch bind_panels(const Launch& product, const py::array& outs, Index index_stride, const py::array& panel,
                   const std::string& dequantize, const std::array<py::array, 3>& stored,
                   const std::array<SharedProgram, 3>& readers) {
    std::array<Space, 3> firsts;
    for (int k = 0; k < 3; ++k) {
        Dims shape = shape_of(stored[k]);
        const View view = broadcast(stored[k], shape);
        shape[0] = 1;
        firsts[k] = {shape, {row_major(shape, k == 0 ? 1 : sizeof(float)), view}};
    }
    const Index groups = ipusim::product(firsts[1].shape), group_size = panel.size() / groups,
                part_bytes = round_up(panel.nbytes() + groups * sizeof(float), kWidestVector);
    const auto multiply = [=, kernel = product.run, step = Step(dequantize), out = Index(outs.data()),
                           out_stride = outs.strides(0), stand_in = Index(panel.data())](
                              Index number, uint64_t seed, const Relocation& relocation) {
        const Index widened = scratch(Use::Padded, 4 * part_bytes);
        Call call{pointer(widened), {}, groups, uint64_t(group_size)};
        for (int k = 0; k < 3; ++k) {
            View to = firsts[k].views[0], from = firsts[k].views[1];
            to.address = widened + (k + 1) * part_bytes;
            from.address += relocation.shift(from.address) + number * from.strides[0];
            convert(readers[k], firsts[k].shape, to, from);
            call.in[k] = pointer(to.address);
        }
        step.function()(call);
        Relocation moved{{{out, out + 1, relocation.shift(out) + number * out_stride},
                          {stand_in, stand_in + 1, widened - stand_in}},
                         relocation.index + number * index_stride};
        moved.moves.insert(moved.moves.end(), relocation.moves.begin(), relocation.moves.end());
        kernel(seed, moved);
    };
    return {[multiply, panels = outs.shape(0)](uint64_t seed, const Relocation& relocation) {
                share_out(panels, 1, [&](const Claim& claim) {
                    for (Index number, end; claim(number, end);)
                        for (; number < end; ++number) multiply(number, seed, relocation);
                });
            },
            py::make_tuple(product.arrays, outs, stored)};
}

Launch in_turn(const py::tuple& launches) {
    std::vector<const Kernel*> kernels;
    for (const py::handle& each : launches) kernels.push_back(&each.cast<const Launch&>().run);
    return {[kernels](uint64_t seed, const Relocation& relocation) {
                for (const Kernel* kernel : kernels) (*kernel)(seed, relocation);
            },
            launches};
}

MatmulLoop matmul_loop(const py::dtype& dtype) {
    const py::object matmul = py::module_::import("numpy").attr("matmul");
    const auto* ufunc = reinterpret_cast<const PyUFuncObject*>(matmul.ptr());
    for (int k = 0; k < ufunc->ntypes; ++k)
        if (ufunc->types[k * ufunc->nargs] == dtype.num()) return ufunc->functions[k];
    throw Refusal("NumPy has no matmul for this dtype");
}

using Listing = std::vector<std::tuple<std::string, int, std::vector<int>, uint64_t>>;

std::vector<Instruction> assemble(const Listing& listing) {
    std::vector<Instruction> instructions;
    for (const auto& [name, out, in, immediate] : listing)
        instructions.push_back({Step(name), out, in, immediate});
    return instructions;
}

}  // namespace

PYBIND11_MODULE(_native, m) {
    py::register_local_exception_translator([](std::exception_ptr thrown) {
        try {
            std::rethrow_exception(thrown);
        } catch (const Refusal& refusal) {
            py::set_error(py::module_::import("ipusim.errors").attr("Error"), refusal.what());
        } catch (const Fault& fault) {
            py::set_error(PyExc_AssertionError, fault.what());
        }
    });

    m.def("isa_names", isa_names);
    m.def("configure", configure);
    m.def("suspects", suspects);
#define IPUSIM_NAME(name) #name,
    m.attr("LINK_OPS") = std::vector<std::string>{IPUSIM_LINK_OPS(IPUSIM_NAME)};

    py::class_<Launch>(m, "Launch").def("__call__", [](const Launch& launch, const py::object& seed) {
        const uint64_t bits = PyLong_AsUnsignedLongLongMask(seed.ptr());
        if (PyErr_Occurred()) throw py::error_already_set();
        py::gil_scoped_release unlocked;
        launch.run(bits, {});
    });
    py::class_<Program, SharedProgram>(m, "Program")
        .def(py::init([](const Listing& prologue, const Listing& body,
                         const std::vector<std::array<int, 4>>& links, float overflow, int registers,
                         const std::vector<bool>& varying, bool indexed, bool streaming) {
            std::vector<Link> chain;
            for (const auto& [op, operand, stride, factor] : links)
                chain.push_back({LinkOp(op), operand, stride, factor});
            return Program{assemble(prologue), assemble(body), chain,   overflow,
                           registers,          varying,        indexed, streaming};
        }));
    py::class_<Reducer>(m, "Reducer")
        .def(
            py::init([](const std::optional<std::string>& widen, const std::string& fold,
                        const std::string& merge, Index itemsize, SharedProgram start, SharedProgram finish) {
                return Reducer{widen ? std::optional(Step(*widen)) : std::nullopt,
                               Step(fold),
                               Step(merge),
                               itemsize,
                               start,
                               finish};
            }));
    py::class_<Multiplier>(m, "Multiplier")
        .def(py::init([](const py::dtype& dtype, SharedProgram left, SharedProgram right, SharedProgram zero,
                         SharedProgram add, SharedProgram finish, Index run, Index period, float overflow) {
            return Multiplier{matmul_loop(dtype),     dtype.itemsize(), left, right, zero, add, finish,
                              {run, period, overflow}};
        }));
    py::class_<Padding>(m, "Padding")
        .def(py::init<Index, Index, SharedProgram, SharedProgram, const py::array&, const Position&>());

    m.def("in_turn", in_turn);
    m.def("bind_slot", bind_slot);
    m.def("bind_panels", bind_panels);
    m.def("bind_map", bind_map);
    m.def("bind_scatter", bind_scatter);
    m.def("bind_reduction", bind<Reduction, Reducer>);
    m.def("bind_contraction", bind<Contraction, Multiplier>);
    define_tiles(m);
}

}  // namespace ipusim
