"""The operators of `ai.graphcore` that rearrange their operands for one of ONNX's own."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ipusim import ops
from ipusim.dtypes import INT32, is_float, resized
from ipusim.errors import Error
from ipusim.ir import Value
from ipusim.kernels.reduce import identity
from ipusim.onnx_io.attributes import PARTIALS
from ipusim.onnx_io.converters import indexing, normalization, recurrent, scatters, windows
from ipusim.onnx_io.converters.graphcore import graphcore
from ipusim.onnx_io.registry import OnnxBuilder, check_choice, check_rank, check_shape

_SCATTERS = {"sum": "add", "mul": "mul", "max": "max", "min": "min", "none": "none"}
_ONNX_GATES = (1, 3, 0, 2)  # input, output, forget and cell, among PopART's forget, input, cell and output


@graphcore("BatchNormalization")
def batch_normalization(
    b: OnnxBuilder, x: Value, *statistics: Value, epsilon: float = 1e-5, momentum: float = 0.9
) -> list[Value]:
    """The running variance is unbiased, as it is anyway in a model that trains."""
    if len(statistics) != 4:
        raise Error(f"it takes 5 inputs, not {len(statistics) + 1}")
    results = list(normalization.batch_normalization(b, x, *statistics, epsilon=epsilon, momentum=momentum))
    if b.wants(2) and not b.training:
        correction = (1 - momentum) / max(x.type.size // max(results[2].type.size, 1) - 1, 1)
        results[2] = b.map(lambda running, seen: running + seen * correction, results[2], results[4])
    return results


@graphcore("IncrementMod")
def increment_mod(b: OnnxBuilder, x: Value, *, increment: float, modulus: float) -> Value:
    step, period = (b.constant(np.array(each).astype(x.dtype)) for each in (increment, modulus))
    return b.apply("fmod", b(ops.Add(), x, step), period)


@graphcore("Sort")
def sort(b: OnnxBuilder, x: Value, *, axis: int = -1, descending: int = 0, stable: int = 0) -> list[Value]:
    """Equal elements always keep their order."""
    values, indices = indexing.top_k(b, x, x.shape[b.axis(axis, x)], axis=axis, largest=descending)
    return [values, b.cast(indices, INT32)]


@graphcore("ReduceMedian")
def reduce_median(b: OnnxBuilder, x: Value, *, axes: Sequence[int] = (), keepdims: int = 1) -> list[Value]:
    """The lower of the middle elements, and its index among the reduced ones."""
    reduced = sorted(b.axes(axes, x.type.rank) or range(x.type.rank))
    kept = [axis for axis in range(x.type.rank) if axis not in reduced]
    count = math.prod(x.shape[axis] for axis in reduced)
    rows = b.reshape(b.transpose(x, [*kept, *reduced]), [*(x.shape[axis] for axis in kept), count])
    shape = [1 if axis in reduced else n for axis, n in enumerate(x.shape) if keepdims or axis in kept]
    return [b.reshape(b.pick(y, len(kept), (count - 1) // 2), shape) for y in sort(b, rows)]


@graphcore("Bucketize")
def bucketize(b: OnnxBuilder, x: Value, boundaries: Value, *, right: int = 0) -> Value:
    """The number of boundaries below each element, or with `right` not above it."""
    check_rank(boundaries, 1)
    ahead = b.apply("greater" if right else "greater_equal", boundaries, b.reshape(x, (*x.shape, 1)))
    passed = b.map(lambda ahead: ~ahead, ahead)  # NaN passes them all
    return b.reshape(b(ops.ReduceSum((x.type.rank,)), b.cast(passed, INT32)), x.shape)


@graphcore("GroupedGather")
def grouped_gather(
    b: OnnxBuilder, table: Value, indices: Value, *, axis: int = 0, group_size: int = 1
) -> Value:
    """With several groups, the first axis of both inputs counts them."""
    if group_size == 1:
        return indexing.gather(b, table, indices, axis=axis)
    if table.shape[:1] != (group_size,) or indices.shape[:1] != (group_size,) or not b.axis(axis, table):
        raise Error(f"{table.type} and {indices.type} must start with {group_size} groups, before the axis")
    pairs = ([b.pick(x, 0, group) for x in (table, indices)] for group in range(group_size))
    return b.stack([indexing.gather(b, *pair, axis=b.axis(axis, table) - 1) for pair in pairs])


@graphcore("ScatterReduce")
def scatter_reduce(
    b: OnnxBuilder,
    updates: Value,
    indices: Value,
    initial: Value | None = None,
    *,
    axis_size: int,
    axis: int = -1,
    reduction: str = "sum",
) -> Value:
    """Without initial values, an element that no index names is 0, or 1 in a product."""
    check_choice("reduction", reduction, _SCATTERS)
    axis = b.axis(axis, updates)
    if indices.type.rank == 1:
        indices = b.reshape(
            indices, [indices.type.size if i == axis else 1 for i in range(updates.type.rank)]
        )
    indices = b.broadcast(indices, updates.shape)
    shape = resized(updates.shape, axis, axis_size)

    def into(table: Value, updates: Value, reduction: str) -> Value:
        return scatters.scatter_elements(b, table, indices, updates, axis=axis, reduction=reduction)

    if initial or reduction not in ("max", "min"):
        return into(
            initial or b.full(shape, reduction == "mul", updates.dtype), updates, _SCATTERS[reduction]
        )
    extreme = b.full(shape, identity(f"{reduction}imum", updates.dtype), updates.dtype)
    named = into(b.full(shape, 0, INT32), b.full(updates.shape, 1, INT32), "max")
    return b(ops.Where(), b(ops.Equal(), named, 0), 0, into(extreme, updates, reduction))


@graphcore("LSTM")
def lstm(
    b: OnnxBuilder,
    x: Value,
    weights: Value,
    biases: Value | None = None,
    state: Value | None = None,
    *,
    outputFullSequence: int = 1,
) -> list[Value]:
    """The weights are [4, inputs + hidden, hidden], and the state is the output and then the cell."""
    check_rank(x, 3)
    check_rank(weights, 3)
    (steps, batch, width), hidden = x.shape, weights.shape[2]
    check_shape(weights, (4, width + hidden, hidden))
    if not is_float(x.dtype):
        raise Error(f"it takes floats, not {x.dtype}")

    def by_gate(x: Value) -> Value:
        return b.stack([b.pick(x, 0, gate) for gate in _ONNX_GATES])

    rows = b.reshape(b.transpose(by_gate(weights), (0, 2, 1)), (1, 4 * hidden, width + hidden))
    w, r = b.slice(rows, 2, range(width)), b.slice(rows, 2, range(width, width + hidden))
    if biases:
        check_shape(biases, (4, hidden))
        biases = b(
            ops.Concat(1), b.reshape(by_gate(biases), (1, 4 * hidden)), b.full(w.shape[:2], 0, x.dtype)
        )
    if state:
        check_shape(state, (2, batch, hidden))
    h, c = (state and b.slice(state, 0, range(index, index + 1)) for index in (0, 1))
    every, last, cell = recurrent.lstm(replace(b, wanted=(True,) * 3), x, w, r, biases, None, h, c)
    y = b.reshape(every, (steps, batch, hidden)) if outputFullSequence else b.pick(last, 0, 0)
    return [y, b.pick(cell, 0, 0)]


@graphcore("MultiConv")
def multi_conv(
    b: OnnxBuilder,
    *operands: Value,
    numConvs: int,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    availableMemoryProportions: Sequence[float] = (),
    partialsTypes: Sequence[str] = (),
) -> list[Value]:
    """They run one after another. Each has data, weights and perhaps a bias; the lists run end to end."""
    convolutions: list[list[Value]] = []
    for x in operands:
        if not convolutions or (len(convolutions[-1]) > 1 and x.type.rank > 1):
            convolutions.append([])
        convolutions[-1].append(x)
    if len(convolutions) != numConvs or any(len(each) not in (2, 3) for each in convolutions):
        raise Error(f"its inputs do not make {numConvs} convolutions")
    ends = np.cumsum([0, *(x.type.rank - 2 for x, *_ in convolutions)]).tolist()
    lists = {"dilations": (dilations, 1), "pads": (pads, 2), "strides": (strides, 1)}
    lengths = [(each, n * ends[-1]) for each, n in lists.values()]
    for given, wanted in (*lengths, (availableMemoryProportions, numConvs), (partialsTypes, numConvs)):
        if len(given) not in (0, wanted):
            raise Error(f"{list(given)} should have {wanted} entries")
    results = []
    for index, (x, w, *bias) in enumerate(convolutions):
        own = b
        if availableMemoryProportions:
            if not 0 < (proportion := availableMemoryProportions[index]) <= 1:
                raise Error(f"its available memory must be above 0 and at most 1, not {proportion:g}")
            own = own.with_settings(memory_proportion=proportion)
        if partialsTypes:
            check_choice("partials type", partials := partialsTypes[index].lower(), PARTIALS)
            own = own.with_settings(partials=PARTIALS[partials])
        window = {name: each[n * ends[index] : n * ends[index + 1]] for name, (each, n) in lists.items()}
        check_rank(w, x.type.rank)
        groups = x.shape[1] // max(w.shape[1], 1)
        results.append(windows.conv(own, x, w, bias[0] if bias else None, group=groups, **window))
    return results
