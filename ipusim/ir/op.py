"""Tensor types, and what every op must say about itself."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, TypeVar, dataclass_transform

import numpy as np

from ipusim.dtypes import Array, DType, Shape, describe
from ipusim.errors import Error

if TYPE_CHECKING:
    from ipusim.ir.graph import Value


class ShapeError(Error):
    """An op's operands do not suit it. The builder adds the node's name."""


@dataclass(frozen=True, slots=True)
class Type:
    dtype: DType
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def with_shape(self, shape: Sequence[int]) -> Type:
        return Type(self.dtype, tuple(shape))

    def with_dtype(self, dtype: DType) -> Type:
        return Type(dtype, self.shape)

    def __repr__(self) -> str:
        return describe(self.dtype, self.shape)


class Op:
    """What a node computes. Subclasses are decorated with `@op`, and their fields are the attributes."""

    is_view: ClassVar[bool] = False
    """Its output is the same storage as its inputs, seen differently."""
    updates: ClassVar[int | None] = None
    """The input that it always writes, and that its first output is."""
    needs_float: ClassVar[bool] = False
    """Half would spoil it, so it computes in float whatever the model's precision."""

    infer: Callable[..., Type | Sequence[Type]]
    """The output types, from one `Type` for each input. Raises `ShapeError`."""
    reference: Callable[..., Array | Sequence[Array]]
    """The outputs in plain NumPy. Constants fold through it, and tests hold the lowering to it."""
    grad: Callable[..., Sequence[Value | None]]
    """`grad(b, node, *dys)`: the gradient of each input from those of the outputs, built of ordinary ops.

    None means zero, both ways; at least one `dy` is given. A gradient may keep the axes along which its input
    was broadcast, and autodiff sums them. What no trained weight needs is pruned.
    """

    @property
    def type(self) -> str:
        return type(self).__name__

    def input_ipu(self, index: int) -> int | None:
        """For an op that spans IPUs. None stands for the node's own."""
        return None

    def output_ipu(self, index: int) -> int | None:
        return None

    def output_types(self, inputs: Sequence[Type]) -> list[Type]:
        types = self.infer(*inputs)
        return [types] if isinstance(types, Type) else list(types)

    def output_arrays(self, inputs: Sequence[Array]) -> list[Array]:
        arrays = self.reference(*inputs)
        return [np.asarray(y) for y in (arrays if isinstance(arrays, Sequence) else [arrays])]


OpT = TypeVar("OpT", bound=Op)
_REGISTRY: list[type[Op]] = []


@dataclass_transform(frozen_default=True)
def op(cls: type[OpT]) -> type[OpT]:
    """Make an `Op` subclass a frozen dataclass, and register it."""
    _REGISTRY.append(dataclass(frozen=True)(cls))
    return cls


def registered_ops() -> list[type[Op]]:
    return list(_REGISTRY)
