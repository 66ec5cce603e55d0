// The Python face of per-tile mode. It trusts ipusim.engine for the shapes and dtypes of the arrays.
#include "module.hpp"
#include "tiles.hpp"

namespace ipusim {
namespace {

using Ints = py::array_t<Index, py::array::c_style>;

Dims dims_of(const Ints& x) { return Dims(x.data(), x.data() + x.size()); }

// In bytes, of an array without negative strides.
Index span_of(const py::array& x) {
    Index span = x.itemsize();
    for (Index axis = 0; axis < x.ndim(); ++axis) span += (x.shape(axis) - 1) * x.strides(axis);
    return span;
}

std::shared_ptr<Blocks> make_blocks(const py::array_t<Index>& places, const std::vector<bool>& is_fill,
                                    Index tile_count, const Ints& tiles, const Ints& corners) {
    const View view{Index(places.data()), sizeof(Index),
                    Dims(places.strides(), places.strides() + places.ndim())};
    return std::make_shared<Blocks>(Space{shape_of(places), {view}}, is_fill, tile_count, dims_of(tiles),
                                    corners.data());
}

// `counts` has a row for the bytes sent, and one for those received.
SharedPlaced make_placed(const std::pair<py::array, py::array>& planes, const Ints& bounds, Ints counts,
                         std::shared_ptr<Blocks> blocks, const py::tuple& sources, Index itemsize) {
    Index* const sent = counts.mutable_data();
    Dims addresses;
    for (const py::handle& x : sources) addresses.push_back(Index(x.cast<py::array>().data()));
    return std::make_shared<Placed>(Store{Index(planes.first.data()), Index(planes.second.data()),
                                          bounds.data(), sent, sent + counts.shape(1)},
                                    blocks, addresses, itemsize);
}

// These two take the first box, and a row-major array.
void read(const Placed& x, py::array to, bool counted) { x.read(0, Index(to.mutable_data()), counted); }
void write(const Placed& x, const py::array& from, bool counted) { x.write(0, Index(from.data()), counted); }

// A row for each box: its address in this process and its strides, or zeros if it is not in place.
Ints in_place(const Placed& x, Index first_box, Index boxes) {
    const Index rank = x.blocks().block(first_box).shape.size();
    Ints table({boxes, rank + 1});
    Index* row = table.mutable_data();
    for (Index box = 0; box < boxes; ++box, row += rank + 1) {
        const std::optional<View> view = x.in_place(first_box + box);
        row[0] = view ? view->address : 0;
        for (Index axis = 0; axis < rank; ++axis) row[1 + axis] = view ? view->strides[axis] : 0;
    }
    return table;
}

using TouchFields = std::tuple<const Blocks*, Index, Index, Index, bool, std::vector<std::optional<Index>>>;

// `firsts` has a row for each written variable, and a touch gives the row of each of its sources.
bool any_race(const std::vector<TouchFields>& given, const Ints& firsts, Index elements) {
    std::vector<Touch> touches;
    for (const auto& [blocks, first_box, first_vertex, vertices, writes, rows] : given) {
        touches.push_back({blocks, first_box, first_vertex, vertices, writes});
        for (const std::optional<Index>& row : rows)
            touches.back().firsts.push_back(row ? firsts.data(*row) : nullptr);
    }
    return races(touches, elements);
}

Launch bind_fetch(const py::object& tensor) {
    return {[x = tensor.cast<SharedPlaced>()](uint64_t, const Relocation&) { x->fetch(); }, tensor};
}

Launch bind_delivery(const py::object& tensor, Index first_box, Index boxes) {
    return {[=, x = tensor.cast<SharedPlaced>()](uint64_t, const Relocation&) {
                for (Index box = first_box; box < first_box + boxes; ++box) x->deliver(box);
            },
            tensor};
}

Launch bind_copy(const py::list& sources, const py::list& pairs) {
    std::vector<Transfer> transfers;
    for (const auto& [source, first_box, y] :
         pairs.cast<std::vector<std::tuple<size_t, Index, SharedPlaced>>>())
        transfers.push_back({source, first_box, y});
    return {[transfers, xs = sources.cast<std::vector<SharedPlaced>>()](uint64_t, const Relocation&) {
                copy(xs, transfers);
            },
            py::make_tuple(py::tuple(sources), py::tuple(pairs))};
}

// Whatever is not a native kernel is called with the GIL, and stays where it was bound.
Kernel kernel_of(const py::handle launch) {
    if (py::isinstance<Launch>(launch)) return launch.cast<const Launch&>().run;
    return [launch](uint64_t seed, const Relocation&) {
        py::gil_scoped_acquire locked;
        launch(seed);
    };
}

Launch bind_vertices(const py::tuple& launches, const py::tuple& operands, const Ints& index_shifts) {
    std::vector<Kernel> kernels;
    for (const py::handle& launch : launches) kernels.push_back(kernel_of(launch));
    std::vector<Field> fields;
    for (const py::handle& operand : operands) {
        const auto [x, boxes, stand_in, staged, written] =
            operand.cast<std::tuple<SharedPlaced, Ints, py::array, bool, bool>>();
        fields.push_back({x, dims_of(boxes), Index(stand_in.data()), span_of(stand_in), staged, written});
    }
    return {vertices(std::move(kernels), std::move(fields), dims_of(index_shifts)),
            py::make_tuple(launches, operands)};
}

}  // namespace

void define_tiles(py::module_& m) {
    m.attr("RANK_BITS") = kRankBits;
    m.def("rank_on_tiles", [](Ints x) { rank_on_tiles(x.mutable_data(), x.size()); }, py::arg().noconvert());
    m.def("number_rows", [](const Ints& table) {
        const Dims numbers = number_rows(table.data(), table.shape(0), table.shape(1));
        return Ints(numbers.size(), numbers.data());
    });
    py::class_<Blocks, std::shared_ptr<Blocks>>(m, "Blocks")
        .def(py::init(&make_blocks))
        .def_property_readonly("pieces", [](const Blocks& x) {
            Index count = 0;
            for (const Block& block : x.blocks) count += block.pieces.size();
            return count;
        });
    py::class_<Placed, SharedPlaced>(m, "Placed")
        .def(py::init(&make_placed), py::keep_alive<1, 2>(), py::keep_alive<1, 3>(), py::keep_alive<1, 4>(),
             py::keep_alive<1, 5>(), py::keep_alive<1, 6>())
        .def("read", read, py::arg("to"), py::arg("counted") = false)
        .def("write", write, py::arg("contents"), py::arg("counted") = false)
        .def("reserve",
             [](Placed& x, Ints next, Index alignment) { x.reserve(next.mutable_data(), alignment); })
        .def_property_readonly("blocks", &Placed::blocks, py::return_value_policy::reference)
        .def("in_place", in_place);
    m.def("races", any_race);
    m.def("bind_fetch", bind_fetch);
    m.def("bind_delivery", bind_delivery);
    m.def("bind_copy", bind_copy);
    m.def("bind_vertices", bind_vertices);
}

}  // namespace ipusim
