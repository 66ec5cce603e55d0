"""The static type of a tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ipusim.dtypes import DType, Shape, describe, device_bytes
from ipusim.errors import Error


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

    @property
    def bytes(self) -> int:
        """On a tile, which has no 64-bit types."""
        return self.size * device_bytes(self.dtype)

    def with_shape(self, shape: Sequence[int]) -> Type:
        return Type(self.dtype, tuple(shape))

    def with_dtype(self, dtype: DType) -> Type:
        return Type(dtype, self.shape)

    def __repr__(self) -> str:
        return describe(self.dtype, self.shape)
