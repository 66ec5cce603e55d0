"""Compute sets: which tile does what to which block of each operand."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from enum import Flag
from functools import cached_property
from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ipusim.dtypes import Array, DType, Ints, Shape
from ipusim.errors import Error
from ipusim.kernels import _native
from ipusim.kernels.numerics import Launch, Numerics, Position
from ipusim.target import Target
from ipusim.tile.boxes import Boxes
from ipusim.tile.layout import distinct
from ipusim.tile.tensor import Tensor

_MOST_CYCLES = 2**48  # of one vertex, so that sums of them stay within 64 bits


class Access(Flag):
    INPUT = 1
    OUTPUT = 2
    INOUT = 3


@dataclass(frozen=True, slots=True)
class Operand:
    tensor: Tensor
    boxes: Boxes
    access: Access = Access.INPUT

    def __post_init__(self) -> None:
        if Access.OUTPUT in self.access and self.tensor.size and not self.tensor.is_writable:
            raise Error(f"cannot write {self.tensor}: it is constant, or shows an element twice")


@dataclass(frozen=True, slots=True)
class Site:
    """Where the arrays given to a codelet come from. Each tuple has an entry for each operand."""

    numerics: Numerics
    replica: int
    shapes: tuple[Shape, ...] = ()  # of the whole operands
    corners: tuple[Shape, ...] = ()  # the index, in the whole operand, of the block's first element
    sharded: bool = False  # the operands are this replica's parts of larger tensors
    shard: int = 0  # no rounding or random number depends on it, so that what all shards hold stays equal

    @property
    def position(self) -> Position:
        """Of the first operand, which is the one that a kernel rounds."""
        shape = self.shapes[0]
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        start = self.replica * math.prod(shape) if self.sharded else 0
        return Position(start + sum(map(math.prod, zip(self.corners[0], strides, strict=True))), strides)


def in_turn(launches: Sequence[Launch]) -> Launch:
    if len(launches) == 1:
        return launches[0]
    if all(isinstance(launch, _native.Launch) for launch in launches):
        return _native.in_turn(tuple(launches))

    def launch_all(seed: int) -> None:
        for launch in launches:
            launch(seed)

    return launch_all


@dataclass(frozen=True)
class Workload:
    """A family's operands, without their names or contents: all that its cost may depend on."""

    dtypes: tuple[DType, ...]
    boxes: tuple[Boxes, ...]

    @cached_property
    def _grouped(self) -> tuple[Ints, Ints]:
        tiles = distinct(self.boxes[0].tiles)
        return tiles, tiles.searchsorted(self.boxes[0].tiles)

    @property
    def tiles(self) -> Ints:
        """The tiles that have a vertex."""
        return self._grouped[0]

    def total(self, per_vertex: Array | int = 1) -> Array:
        """The sum over the vertices of each of `tiles`."""
        return np.bincount(self._grouped[1], np.broadcast_to(per_vertex, len(self.boxes[0])))


class Banks(NamedTuple):
    """Where a vertex needs its operands, by their index, to load and store them in one cycle."""

    interleaved: tuple[int, ...] = ()  # in the interleaved region
    apart: tuple[tuple[int, int], ...] = ()  # pairs that share no memory element


class Codelet(ABC):
    """The code of a family of vertices, with its cost. Subclasses are frozen dataclasses."""

    separable: ClassVar[bool] = True
    """One launch on the whole operands gives what the launches on all the blocks give."""
    reads_by_address: ClassVar[bool] = False
    """It copies its weights into a buffer of its own anyway, so a function need not copy them for it."""

    @property
    def name(self) -> str:
        return type(self).__name__

    @abstractmethod
    def bind(self, site: Site, *arrays: Array) -> Launch:
        """Prepare to compute on these arrays, one for each operand, which need not be filled yet."""

    def variants(self, *corners: Ints) -> list[Ints]:
        """Columns, with a row for each vertex, of what `bind` takes from `site.corners` for a native kernel.

        Vertices that agree in them, and in their shapes, share one binding. The position needs no column.
        """
        return []

    @abstractmethod
    def cycles(self, target: Target, work: Workload) -> Array:
        """Tile cycles on each of `work.tiles`."""

    def preparation(self, target: Target, work: Workload) -> tuple[Array | int, Array | int]:
        """On each of `work.tiles`, the cycles and bytes to pad or repeat the operands for the vertices."""
        return 0, 0

    def banks(self, target: Target, work: Workload) -> Banks:
        return Banks()

    def flops(self, work: Workload) -> int:
        return 0

    def literals(self) -> list[float]:
        """The numbers that it reads beside its operands."""
        return []

    def code(self, target: Target, work: Workload) -> tuple[Hashable, int]:
        """What identifies its machine code, of which a tile holds one copy, and the bytes of that."""
        return (type(self), work.dtypes), target.vertex_code_bytes

    def describe(self) -> str:
        return self.name


class Vertex(Codelet):
    """A vertex written in Python, which runs on one worker. Class attributes declare its fields.

    class Total(Vertex):
        x = INPUT
        total = OUTPUT

        def compute(self, x, total):
            total[...] = x.sum()

        def estimate(self, target, x, total):
            return 10 + x[0]
    """

    separable = False
    fields: ClassVar[dict[str, Access]] = {}
    compute: Any
    """Takes an array for each field, by name, and writes the outputs in place."""
    estimate: Any
    """Takes the target and the shape of each field, by name, and returns worker cycles.

    The vertices of a tile share its workers.
    """

    def __init_subclass__(cls) -> None:
        cls.fields = cls.fields | {name: x for name, x in vars(cls).items() if isinstance(x, Access)}

    def bind(self, site: Site, *arrays: Array) -> Launch:
        named = {name: array.view() for name, array in zip(self.fields, arrays, strict=True)}
        for name, access in self.fields.items():
            if access is Access.INPUT:
                named[name].flags.writeable = False
        return lambda seed: self.compute(**named)

    def cycles(self, target: Target, work: Workload) -> Array:
        """Vertices of one compute set share the workers, so this gives the worker cycles of each vertex."""
        shapes = zip(*(map(tuple, boxes.extents.tolist()) for boxes in work.boxes), strict=True)
        estimates = [self.estimate(target, **dict(zip(self.fields, s, strict=True))) for s in shapes]
        for each in estimates:
            if not (isinstance(each, Real) and 0 <= float(each) <= _MOST_CYCLES):
                raise Error(f"{self.name}.estimate must return cycles from 0 to 2**48, not {each!r}")
        return np.array(estimates)


@dataclass(frozen=True, slots=True)
class Family:
    """Vertices of one codelet. Every operand has a box for each of them."""

    codelet: Codelet
    operands: tuple[Operand, ...]

    def __len__(self) -> int:
        return len(self.operands[0].boxes)

    def corners(self, vertex: int) -> tuple[Shape, ...]:
        return tuple(tuple(x.boxes.low[vertex].tolist()) for x in self.operands)

    @property
    def workload(self) -> Workload:
        return Workload(tuple(x.tensor.dtype for x in self.operands), tuple(x.boxes for x in self.operands))


@dataclass(eq=False)
class ComputeSet:
    """Vertices that run side by side. None may write what another reads or writes."""

    name: str = ""
    families: list[Family] = field(default_factory=list)

    def add_family(self, codelet: Codelet, *operands: Operand) -> None:
        if len(operands[0].boxes):
            self.families.append(Family(codelet, operands))

    def add_vertex(self, vertex: Vertex, tile: int, /, **tensors: Tensor) -> None:
        """One vertex, with a tensor for each field. What lives on other tiles is exchanged for it."""
        if not isinstance(vertex, Vertex):
            raise Error(f"add_vertex takes an instance of a tile.Vertex, not {vertex!r}")
        if not isinstance(tile, Integral):
            raise Error(f"a vertex runs on a tile given by its number, not on {tile!r}")
        if set(tensors) != set(vertex.fields) or not tensors:
            raise Error(f"{vertex.name} has the fields {list(vertex.fields)}, but got {list(tensors)}")
        for method in ("compute", "estimate"):
            if not hasattr(vertex, method):
                raise Error(f"{vertex.name} needs a method named {method}")
        connected = ((tensors[name], access) for name, access in vertex.fields.items())
        self.add_family(vertex, *(Operand(x, Boxes.whole(x.shape, tile), access) for x, access in connected))
