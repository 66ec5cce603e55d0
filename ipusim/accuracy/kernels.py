"""Workloads of one operation, with their operands on the chip already, where the operation wants them."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ipusim import bench, ops, tilelib
from ipusim.accuracy.attention import decode_attention
from ipusim.accuracy.transfers import system_of, tiles_of
from ipusim.accuracy.workload import Outcome, Workload, outcome_of
from ipusim.bench.communication import rows_layout
from ipusim.bench.operands import check_elements, operand
from ipusim.dtypes import DType, Shape
from ipusim.errors import Error, unknown
from ipusim.ir import Builder, Op, Type
from ipusim.ops.windows import Pads
from ipusim.opx import Defaults, Lowering
from ipusim.passes.prune import prune
from ipusim.target import Target
from ipusim.tile import Graph, Tensor

_PASSES = ("fwd", "bwd", "wu")  # the result, the gradient of the input, and the update of the weights
_SQUARE_STEP = 128  # between the sizes of a published sweep
_BINARY = {"add": np.add, "subtract": np.subtract, "multiply": np.multiply, "divide": np.divide}
_REDUCTIONS = {
    "reduce_add": "add",
    "reduce_square_add": "square_add",
    "reduce_max": "maximum",
    "reduce_min": "minimum",
}


def run(w: Workload) -> Outcome:
    if (op := w.get("op", str)) not in _BUILDERS:
        raise unknown("op", op, _BUILDERS)
    outcome = _BUILDERS[op](w)
    readings = {"max_tile_compute_cycles": outcome.profile.cycles.compute, **outcome.readings}
    counter = w.get("counter_overhead_included", int, 0)
    return replace(outcome, cycles=outcome.cycles + counter, readings=readings)


def _per_tile_matmul(w: Workload) -> Outcome:
    """A product for each tile, which the planner leaves whole."""
    loads = w.count("weight_load_bits", round(8 * w.target.amp_load_bytes_per_cycle)) / 8
    chip = Target.load(w.target, tiles=1, amp_load_bytes_per_cycle=loads)
    if "conv_units" in w.keys:
        units = ("amp_units_float", "amp_units_half", "amp_units_half_partials")
        chip = Target.load(chip, **dict.fromkeys(units, w.count("conv_units")))
    result = _product(w, chip, memory_proportion=1)
    flops = w.count("flops", result.flops * w.count("tiles", w.target.tiles))
    return Outcome(result.profile, _arithmetic_cycles(result), {"flops": flops})


def _square(w: Workload) -> Outcome:
    """Without a size, the largest that fits."""
    if "n" in w.keys:
        return _matmul(w)

    def of_size(n: int) -> Outcome:
        return _matmul(replace(w, keys={**w.keys, "n": n}))

    elements = _chip(w).tiles * w.target.tile_bytes // w.dtype().itemsize
    sizes = range(_SQUARE_STEP, math.isqrt(elements // 3) + 1, _SQUARE_STEP)
    if not (fitting := bisect_left(sizes, True, key=lambda n: not of_size(n).profile.fits)):
        raise Error(f"no square of {_SQUARE_STEP} or more fits")
    return replace(of_size(n := sizes[fitting - 1]), readings={"largest_n_that_fits": n})


def _matmul(w: Workload) -> Outcome:
    if w.get("passes", list, ["fwd"]) != ["fwd"]:
        groups, m, k, n = w.count("groups", 1), w.count("m"), w.count("k"), w.count("n")
        return _passes(w, ops.MatMul(), (groups, m, k), (groups, k, n), depth=k)
    result = _product(w, _chip(w), _memory_proportion(w))
    readings = {"max_tile_compute_cycles": float(_arithmetic_cycles(result))}
    flops = 2 * w.count("groups", 1) * w.count("n") * w.count("m", w.count("n")) * w.count("k", w.count("n"))
    return Outcome(result.profile, result.cycles.total, {"flops": flops}, readings)


def _matmul_then_axpby(w: Workload) -> Outcome:
    g, (m, k, n) = Graph(_chip(w)), (w.count(key) for key in "mkn")
    shapes = {"a": (m, k), "b": (k, n), "c": (m, n)}
    a, b, c = (operand(g, name, w.dtype(), (w.count("groups", 1), *shape)) for name, shape in shapes.items())
    partials, proportion = w.dtype("partials", "float"), _memory_proportion(w)
    tilelib.scaled_add_to(
        g, c, tilelib.matmul(g, a, b, partials=partials, memory_proportion=proportion), 2, 2
    )
    return outcome_of(g, flops=2 * c.size * k)


def _product(w: Workload, chip: Target, memory_proportion: float) -> bench.Result:
    n = w.count("n")
    square = n if w.keys["op"] == "gemm_square" else None
    return bench.matmul(
        w.count("m", square),
        w.count("k", square),
        n,
        groups=w.count("groups", 1),
        dtype=w.dtype(),
        partials=w.dtype("partials", "float"),
        memory_proportion=memory_proportion,
        target=chip,
    )


def _arithmetic_cycles(result: bench.Result) -> int:
    return sum(cycles.compute for name, cycles in result.steps if name.startswith("matmul"))


def _conv(w: Workload) -> Outcome:
    field, kernel, strides, dilations, pads = _window(w)
    groups, inputs = w.count("groups", 1), w.count("in_channels")
    if inputs % groups:
        raise Error(f"{groups} groups do not divide {inputs} input channels")
    weights = (w.count("out_channels"), inputs // groups, *kernel)
    op = ops.Conv(strides, dilations, pads, groups)
    return _passes(w, op, (w.count("batch"), inputs, *field), weights, depth=math.prod(weights[1:]))


def _max_pool(w: Workload) -> Outcome:
    field, kernel, strides, dilations, pads = _window(w)
    op = ops.MaxPool(kernel, strides, dilations, pads)
    return _passes(w, op, (w.count("batch"), w.count("channels"), *field), depth=math.prod(kernel))


def _window(w: Workload) -> tuple[Shape, Shape, Shape, Shape, Pads]:
    """The padding is "same" unless it is given."""
    field, kernel = w.counts("field"), w.counts("kernel")
    strides, dilations = (w.counts(key, [1] * len(field)) for key in ("stride", "dilation"))
    spans = [(size - 1) * step for size, step in zip(kernel, dilations, strict=False)]
    if (padding := w.get("padding", str, "same")) not in ("same", "valid"):
        raise unknown("padding", padding, ("same", "valid"))
    spans = [span * (padding == "same") for span in spans]
    lower = w.counts("padding_lower", [span // 2 for span in spans], least=0)
    upper = w.counts("padding_upper", [span - span // 2 for span in spans], least=0)
    if len({len(each) for each in (field, kernel, strides, dilations, lower, upper)}) > 1:
        raise Error("the field, kernel, stride, dilation and padding must be equally long")
    return field, kernel, strides, dilations, tuple(zip(lower, upper, strict=True))


def _passes(w: Workload, op: Op, *shapes: Shape, depth: int) -> Outcome:
    """The op and its gradients, as a model's are derived and lowered."""
    wanted = w.get("passes", list, ["fwd"])
    if not wanted or any(each not in _PASSES[: 1 + len(shapes)] for each in wanted):
        raise Error(f"the passes must be among {list(_PASSES[: 1 + len(shapes)])}, not {wanted}")
    b = Builder()
    node = b.node(op, *(b.input(f"x{index}", Type(w.dtype(), shape)) for index, shape in enumerate(shapes)))
    for value in (*node.inputs, node.output):
        check_elements(value.name, value.shape)
    results = [node.output]
    if wanted != ["fwd"]:
        results += op.grad(b, node, b.input("dy", node.output.type))  # type: ignore[arg-type]
    b.finish(*(y for name, y in zip(_PASSES, results, strict=False) if name in wanted))
    prune(b.graph)
    g = Lowering(_chip(w), 1, 1, Defaults(w.dtype("partials", "float"), _memory_proportion(w)))
    for each in b.graph:
        g.grow(each)
    if "wu" in wanted:
        tilelib.scaled_add_to(g, g.tensor(node.inputs[1]), g.tensor(results[2]), -0.01)
    return outcome_of(g, flops=2 * node.output.type.size * depth * len(wanted))


def _elementwise(w: Workload) -> Outcome:
    g, ipus = system_of(w)
    x, y = (_spread(g, ipus, w, name, w.dtype(), w.count("elements_per_tile")) for name in "xy")
    tilelib.map(g, _BINARY[w.keys["op"]], x, y)
    return outcome_of(g, flops=x.size)


def _cast(w: Workload) -> Outcome:
    """A 2D vertex is what a tile runs when its elements lie in several regions."""
    g, ipus = system_of(w)
    elements = w.count(w.spelling("elements_per_tile", "max_elements_per_tile"))
    regions = 2 if "2D" in w.get("vertex", str, "") else 1
    tiles = np.tile(tiles_of(g, ipus, max(w.count("tiles"), regions)), regions)
    x = operand(g, "x", w.dtype("src"), (len(tiles), -(-elements // regions)))
    g.set_tile_mapping(x, rows_layout(x.shape, tiles))
    tilelib.cast(g, x, w.dtype("dst"))
    return outcome_of(g, bytes=x.size * x.dtype.itemsize)


def _sum_to_scalar(w: Workload) -> Outcome:
    g, ipus = system_of(w)
    x = _spread(g, ipus, w, "x", w.dtype(), w.count("elements_per_tile"))
    tilelib.reduce(g, x.flatten(), [0])
    return outcome_of(g, bytes=x.size * x.dtype.itemsize, tiles=len(x.layout.elements.tiles()))


def _reduce(w: Workload) -> Outcome:
    g = Graph(_chip(w))
    x = operand(g, "x", w.dtype(), w.counts("shape"))
    g.map_linearly(x)
    tilelib.reduce(g, x, w.counts("dims", least=0), _REDUCTIONS[w.keys["op"]])
    return outcome_of(g, bytes=x.size * x.dtype.itemsize)


def _spread(g: Graph, ipus: list[int], w: Workload, name: str, dtype: DType, elements: int) -> Tensor:
    tiles = tiles_of(g, ipus, w.count("tiles"))
    x = operand(g, name, dtype, (len(tiles), elements))
    g.set_tile_mapping(x, rows_layout(x.shape, tiles))
    return x


def _chip(w: Workload) -> Target:
    return Target.load(w.target, tiles=w.count("tiles", w.target.tiles))


def _memory_proportion(w: Workload) -> float:
    return w.get("available_memory_proportion", float, 0.6)


_BUILDERS: dict[str, Callable[[Workload], Outcome]] = {
    "per_tile_matmul": _per_tile_matmul,
    **dict.fromkeys(("matmul", "fully_connected"), _matmul),
    "gemm_square": _square,
    "matmul_then_axpby": _matmul_then_axpby,
    "decode_attention": decode_attention,
    "conv2d": _conv,
    "max_pool": _max_pool,
    **dict.fromkeys(_BINARY, _elementwise),
    "cast": _cast,
    "reduce_add_to_scalar": _sum_to_scalar,
    **dict.fromkeys(_REDUCTIONS, _reduce),
}
