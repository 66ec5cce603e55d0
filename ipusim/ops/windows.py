"""Ops that slide a window over the spatial axes of [batch, channels, ...]: convolution and pooling."""

import math
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from ipusim.dtypes import Array, DType, Shape, is_float
from ipusim.ir import Builder, Node, Op, ShapeError, Type, Value, op
from ipusim.kernels.window import Window
from ipusim.ops.linear import as_operand
from ipusim.ops.rules import check_one_dtype, widened
from ipusim.ops.views import Slice, Transpose, reshaped

Pads: TypeAlias = tuple[tuple[int, int], ...]  # (low, high) for each spatial axis; negative crops


@op
class Conv(Op):
    """x [N, groups * Ci, ...] with w [groups * Co, Ci, ...]. `input_dilations` spread x out with zeros."""

    strides: Shape
    dilations: Shape
    pads: Pads
    groups: int = 1
    input_dilations: Shape | None = None
    to: DType | None = None  # as for MatMul

    def window(self, kernel: Shape) -> Window:
        lows = tuple(low for low, _ in self.pads)
        return Window(kernel, self.strides, self.dilations, lows, self.input_dilations or (1,) * len(kernel))

    def infer(self, x: Type, w: Type) -> Type:
        check_one_dtype(x, w)
        if not 3 <= x.rank == w.rank or x.shape[1] != w.shape[1] * self.groups or w.shape[0] % self.groups:
            raise ShapeError(f"cannot convolve {x} with {w} in {self.groups} groups")
        field = _output_field(x.shape, self.window(w.shape[2:]), self.pads)
        return Type(self.to or x.dtype, (x.shape[0], w.shape[0], *field))

    def reference(self, x: Array, w: Array) -> Array:
        result = self.infer(Type(x.dtype, x.shape), Type(w.dtype, w.shape))
        x, w = widened(x.astype(result.dtype)), widened(w.astype(result.dtype))
        grouped = w.reshape(self.groups, w.shape[0] // self.groups, *w.shape[1:])
        kernels = np.moveaxis(grouped, (0, 1, 2), (-3, -2, -1))
        total = 0
        for tap, seen in _taps(x, self.window(w.shape[2:]), self.pads, 0):
            seen = seen.reshape(len(x), self.groups, w.shape[1], *seen.shape[2:])
            total += np.einsum("goc,ngc...->ngo...", kernels[tap], seen)
        return np.asarray(total, result.dtype).reshape(result.shape)

    def grad(self, b: Builder, node: Node, dy: Value) -> list[Value]:
        """Both are convolutions: of dy with the mirrored kernel, and of x with dy over the batch."""
        x, w = node.inputs
        dy = as_operand(b, node, dy)
        spreads = self.window(w.shape[2:]).input_dilations
        x_pads, w_pads = [], []
        for axis, (low, _) in enumerate(self.pads):
            x_span = (x.shape[2 + axis] - 1) * spreads[axis]
            w_span = (w.shape[2 + axis] - 1) * self.dilations[axis]
            y_span = (dy.shape[2 + axis] - 1) * self.strides[axis]
            x_pads.append((w_span - low, x_span + low - y_span))
            w_pads.append((low, w_span + y_span - x_span - low))
        mirrored = w
        if max(w.shape[2:]) > 1:
            mirrored = b(Slice((*map(range, w.shape[:2]), *(range(k)[::-1] for k in w.shape[2:]))), w)
        of_x = Conv(spreads, self.dilations, tuple(x_pads), self.groups, self.strides)
        of_w = Conv(self.dilations, self.strides, tuple(w_pads), self.groups, self.input_dilations)
        swap = Transpose((1, 0, *range(2, x.type.rank)))
        groups, batch, outputs, inputs = self.groups, x.shape[0], w.shape[0] // self.groups, w.shape[1]
        if groups == 1:
            mirrored, x = b(swap, mirrored), b(swap, x)
        else:
            mirrored = _regrouped(
                b, mirrored, (groups, outputs, inputs), (0, 2, 1), (groups * inputs, outputs)
            )
            x = _regrouped(b, x, (batch, groups, inputs), (2, 1, 0), (inputs, groups * batch))
        return [b(of_x, dy, mirrored), b(swap, b(of_w, x, b(swap, dy)))]


def _regrouped(b: Builder, x: Value, split: Shape, perm: Shape, joined: Shape) -> Value:
    """Split the two leading axes into three, permute those, and join them into two again."""
    field = x.shape[2:]
    x = b(Transpose((*perm, *range(3, 3 + len(field)))), reshaped(b, x, (*split, *field)))
    return reshaped(b, x, (*joined, *field))


class Pool(Op):
    kernel: Shape
    strides: Shape
    dilations: Shape
    pads: Pads

    def window(self) -> Window:
        lows = tuple(low for low, _ in self.pads)
        return Window(self.kernel, self.strides, self.dilations, lows, (1,) * len(self.kernel))

    def infer(self, x: Type) -> Type:
        return x.with_shape((*x.shape[:2], *_output_field(x.shape, self.window(), self.pads)))


@op
class MaxPool(Pool):
    kernel: Shape
    strides: Shape
    dilations: Shape
    pads: Pads

    def reference(self, x: Array) -> Array:
        lowest = -np.inf if is_float(x.dtype) else np.iinfo(x.dtype).min
        taps = [seen for _, seen in _taps(widened(x), self.window(), self.pads, lowest)]
        return np.asarray(np.max(taps, axis=0), x.dtype)

    def grad(self, b: Builder, node: Node, dy: Value) -> list[Value]:
        return [b(MaxPoolGrad(self), node.inputs[0], dy)]


@op
class AveragePool(Pool):
    """The window's sum over its full size: padding counts, as zeros."""

    kernel: Shape
    strides: Shape
    dilations: Shape
    pads: Pads

    def reference(self, x: Array) -> Array:
        taps = [seen for _, seen in _taps(widened(x), self.window(), self.pads, 0)]
        return np.asarray(np.mean(taps, axis=0), x.dtype)

    def grad(self, b: Builder, node: Node, dy: Value) -> list[Value]:
        return [b(AveragePoolGrad(self, node.inputs[0].shape), dy)]


@op
class MaxPoolGrad(Op):
    """Of x and dy. A window's gradient goes to the first of its largest elements."""

    pool: MaxPool

    def infer(self, x: Type, dy: Type) -> Type:
        return _check_pool_gradient(self.pool, x, dy)

    def reference(self, x: Array, dy: Array) -> Array:
        taps = [seen for _, seen in _taps(widened(x), self.pool.window(), self.pool.pads, -np.inf)]
        winners = np.argmax(taps, axis=0)
        shares = [widened(dy) * (winners == tap) for tap in range(len(taps))]
        return _handed_back(self.pool, x.shape, shares).astype(dy.dtype)


@op
class AveragePoolGrad(Op):
    """Of dy alone. `shape` is that of x."""

    pool: AveragePool
    shape: Shape

    def infer(self, dy: Type) -> Type:
        return _check_pool_gradient(self.pool, dy.with_shape(self.shape), dy)

    def reference(self, dy: Array) -> Array:
        taps = math.prod(self.pool.kernel)
        return _handed_back(self.pool, self.shape, [widened(dy) / taps] * taps).astype(dy.dtype)


def _check_pool_gradient(pool: Pool, x: Type, dy: Type) -> Type:
    if pool.infer(x) != dy:
        raise ShapeError(f"the gradient of {pool.infer(x)} cannot be {dy}")
    return x


def _handed_back(pool: Pool, shape: Shape, shares: list[Array]) -> Array:
    """Add each tap's share to the elements that the tap saw."""
    size = math.prod(shape)
    seen = [index for _, index in _taps(np.arange(size).reshape(shape), pool.window(), pool.pads, size)]
    return np.bincount(np.ravel(seen), np.ravel(shares), size + 1)[:size].reshape(shape)


def _output_field(shape: Shape, window: Window, pads: Pads) -> Shape:
    steps = (window.kernel, window.strides, window.dilations, window.input_dilations)
    if not 1 <= len(pads) <= 3 or any(len(each) != len(shape) - 2 for each in (*steps, pads)):
        raise ShapeError(f"the window must cover the 1 to 3 spatial axes of {list(shape)}")
    if min(map(min, steps)) < 1:
        raise ShapeError("kernel sizes, strides and dilations must be at least 1")
    field = tuple(
        ((extent - 1) * spread + low + high - (kernel - 1) * dilation) // stride + 1
        for extent, (low, high), kernel, stride, dilation, spread in zip(shape[2:], pads, *steps, strict=True)
    )
    if min(field) < 0:
        raise ShapeError(f"a window of {list(window.kernel)} is larger than the padded {list(shape[2:])}")
    return field


def _taps(x: Array, window: Window, pads: Pads, padding: float) -> Iterator[tuple[Shape, Array]]:
    """Each kernel position, with what it sees of x at every output position."""
    field = _output_field(x.shape, window, pads)
    padded = np.pad(x, [(0, 0), (0, 0), *[(0, 1)] * len(field)], constant_values=padding)
    for tap in np.ndindex(window.kernel):
        indices = []
        for axis, extent in enumerate(x.shape[2:]):
            at = np.arange(field[axis]) * window.strides[axis] + tap[axis] * window.dilations[axis]
            index, between = np.divmod(at - window.pads[axis], window.input_dilations[axis])
            indices.append(np.where((between == 0) & (index >= 0) & (index < extent), index, extent))
        yield tap, padded[:, :, *np.ix_(*indices)]
