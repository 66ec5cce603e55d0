"""The operators of the domain `ai.graphcore`, which PopART's builder writes."""

import warnings
from collections.abc import Sequence
from functools import partial

import numpy as np

from ipusim import ops
from ipusim.dtypes import INT64
from ipusim.errors import Error, SimulationWarning
from ipusim.ir import Op, Value
from ipusim.onnx_io.converters import activations, arithmetic, normalization, random, views
from ipusim.onnx_io.converters.indexing import gather_at
from ipusim.onnx_io.converters.losses import total
from ipusim.onnx_io.converters.scatters import scatter_at
from ipusim.onnx_io.registry import Item, OnnxBuilder, Subgraph, check_choice, check_shape, converts
from ipusim.onnx_io.tensors import element_type
from ipusim.ops.training_forms import checked_ratio

graphcore = partial(converts, domain="ai.graphcore")

_UNARY: dict[str, Op | str] = {
    "BitwiseNot": "invert",
    "Detach": ops.Detach(),
    "Expm1": "expm1",
    "Gelu": ops.GeluTanh(),
    "GeluErf": ops.Gelu(),
    "Log1p": "log1p",
    "NearbyInt": "rint",
    "Nop": ops.Identity(),
}
_BINARY = {
    "Atan2": "arctan2",
    "BitwiseAnd": "bitwise_and",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
    "Fmod": "fmod",
    "Remainder": "remainder",
}
for _name, _meaning in _UNARY.items():
    graphcore(_name)(partial(arithmetic.unary, _meaning))
for _name, _primitive in _BINARY.items():
    graphcore(_name)(partial(arithmetic.binary, _primitive))
graphcore("Swish")(activations.swish)
graphcore("DepthToSpace")(views.depth_to_space)


@graphcore("BitwiseXnor")
def bitwise_xnor(b: OnnxBuilder, x: Value, y: Value) -> Value:
    return b.map(lambda x, y: ~(x ^ y), x, y)


@graphcore("Round")
def round_(b: OnnxBuilder, x: Value) -> Value:
    """Ties go away from zero. Adding a half first would also round up the number just below one."""
    return b.map(lambda x: np.where(abs(x - np.trunc(x)) == 0.5, np.trunc(x) + np.sign(x), np.rint(x)), x)


@graphcore("Scale")
def scale_(b: OnnxBuilder, x: Value, *, scale: float) -> Value:
    return b.map(lambda x: x * scale, x)


@graphcore("ScaledAdd")
def scaled_add(
    b: OnnxBuilder, x: Value, y: Value, scale0: Value | float = 1.0, scale1: Value | float = 1.0
) -> Value:
    scales = (b.cast(each, x.dtype) if isinstance(each, Value) else each for each in (scale0, scale1))
    return b(ops.Add(), *map(partial(b, ops.Mul()), (x, y), scales))


def _reduction(name: str) -> ops.Reduction:
    check_choice("reduction", name, [each.value for each in ops.Reduction])
    return ops.Reduction(name)


@graphcore("Nll")
def nll(
    b: OnnxBuilder,
    p: Value,
    labels: Value,
    *,
    reduction: str = "Mean",
    ignoreIndex: int | None = None,
    inputIsLogProbability: int = 0,
) -> Value:
    return b(ops.Nll(_reduction(reduction), ignoreIndex, bool(inputIsLogProbability)), p, labels)


@graphcore("L1")
def l1(b: OnnxBuilder, x: Value, *, lambda_: float, reduction: str = "Mean") -> Value:
    return b(ops.Mul(), total(b, b(ops.Abs(), x), _reduction(reduction)), lambda_)


@graphcore("IdentityLoss")
def identity_loss(b: OnnxBuilder, x: Value, *, reduction: str = "Mean") -> Value:
    return total(b, x, _reduction(reduction))


@graphcore("GroupNormalization")
def group_normalization(
    b: OnnxBuilder, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5
) -> list[Value]:
    """The result, and each group's mean and inverse standard deviation, flattened."""
    y, *statistics = normalization.normalize_groups(b, x, scale, bias, num_groups, epsilon)
    return [y, *(b.reshape(b.cast(each, x.dtype), (each.type.size,)) for each in statistics)]


@graphcore("Reshape")
def reshape(b: OnnxBuilder, x: Value, *, shape: Sequence[int]) -> Value:
    return views.reshape(b, x, shape)


@graphcore("Slice")
def slice_(
    b: OnnxBuilder, x: Value, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] = ()
) -> Value:
    return views.slice_(b, x, starts, ends, axes or None)


@graphcore("Subsample")
def subsample(b: OnnxBuilder, x: Value, *, strides: Sequence[int]) -> Value:
    if len(strides) > x.type.rank or min(strides, default=1) < 1:
        raise Error(f"{list(strides)} are not positive strides for the axes of {x.type}")
    steps = [*strides, *[1] * (x.type.rank - len(strides))]
    return b(ops.Slice(tuple(range(0, n, step) for n, step in zip(x.shape, steps, strict=True))), x)


@graphcore("Reverse")
def reverse(b: OnnxBuilder, x: Value, *, dimensions: Sequence[int]) -> Value:
    flipped = b.axes(dimensions, x.type.rank)
    return b(ops.Slice(tuple(range(n)[:: -1 if axis in flipped else 1] for axis, n in enumerate(x.shape))), x)


@graphcore("PrintTensor")
def print_tensor(b: OnnxBuilder, x: Value, **format: object) -> Value:
    warnings.warn("PrintTensor prints nothing; make the tensor an anchor to see it", SimulationWarning, 1)
    return x


@graphcore("Init")
def init(
    b: OnnxBuilder,
    *,
    shape: Sequence[int],
    data_type: int,
    init_type: int = 1,  # the other kind leaves the contents open, which zeros satisfy
    tensor_type: int = 0,
    batch_axis: int = -1,
) -> Value:
    return b.full(shape, 0, element_type(data_type))


@graphcore("ShapedDropout")
def shaped_dropout(b: OnnxBuilder, x: Value, *, shape: Sequence[int], ratio: float = 0.5) -> Value:
    """One mask of this shape is broadcast against x."""
    if not (b.training and checked_ratio(ratio)):
        return x
    return b(ops.ShapedDropout(ratio), x, b.broadcast(random.uniform(b, shape, None), x.shape))


@graphcore("Call")
def call(b: OnnxBuilder, *arguments: Value, callee: Subgraph) -> Sequence[Item]:
    """A callee that reads tensors from outside, or holds weights, is written out in line."""
    graph = callee.apart(*(x.type for x in arguments))
    return b.node(ops.Call(graph), *arguments).outputs if graph else callee.inline(b, *arguments)


def _window(
    b: OnnxBuilder, x: Value, offsets: Value, axes: Sequence[int], sizes: Sequence[int]
) -> tuple[list[int], list[Value]]:
    """A permutation that puts the sliced axes first, and the coordinates along them. They wrap round."""
    along = b.axes(axes, x.type.rank)
    if not 0 < len(along) == len(sizes) or not all(
        0 < n <= x.shape[a] for a, n in zip(along, sizes, strict=True)
    ):
        raise Error(f"sizes {list(sizes)} do not fit the axes {list(axes)} of {x.type}")
    offsets, coordinates = b.reshape(b.cast(offsets, INT64), (len(along),)), []
    for index, axis in enumerate(along):
        at = b(ops.Add(), b.pick(offsets, 0, index), b.positions(tuple(sizes), index))
        coordinates.append(b.apply("remainder", at, b.constant(x.shape[axis], INT64)))
    return [*along, *(axis for axis in range(x.type.rank) if axis not in along)], coordinates


@graphcore("DynamicSlice")
def dynamic_slice(
    b: OnnxBuilder,
    x: Value,
    offsets: Value,
    like: Value | None = None,
    *,
    axes: Sequence[int],
    sizes: Sequence[int],
    noOverlap: int = 0,
) -> Value:
    """`noOverlap` permits a cheaper gradient; ours is right either way."""
    perm, coordinates = _window(b, x, offsets, axes, sizes)
    y = b.transpose(gather_at(b, b.transpose(x, perm), coordinates), map(perm.index, range(len(perm))))
    return b.reshape(y, like.shape) if like else y


def _dynamic_write(
    reduction: str,
    b: OnnxBuilder,
    x: Value,
    offsets: Value,
    part: Value | None = None,
    *,
    axes: Sequence[int],
    sizes: Sequence[int],
    noOverlap: int = 0,
) -> Value:
    """Without a part, it writes zeros."""
    perm, coordinates = _window(b, x, offsets, axes, sizes)
    table, back = b.transpose(x, perm), [perm.index(axis) for axis in range(len(perm))]
    shape = (*sizes, *table.shape[len(sizes) :])
    if part:
        wanted = tuple(shape[axis] for axis in back)
        part = b.reshape(part, wanted) if (1, *part.shape) == wanted else part
        check_shape(part, wanted)
    part = b.transpose(part, perm) if part else b.full(shape, 0, x.dtype)
    return b.transpose(scatter_at(b, table, coordinates, part, reduction), back)


graphcore("DynamicUpdate", "DynamicZero")(partial(_dynamic_write, "none"))
graphcore("DynamicAdd")(partial(_dynamic_write, "add"))
