"""Variables, and tensors, which are views of them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from types import EllipsisType
from typing import SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from ipusim.dtypes import Array, DType, Shape, describe
from ipusim.errors import Error
from ipusim.origin import Origin
from ipusim.tile.layout import EVERYWHERE, Layout, reshape_groups
from ipusim.tile.moves import (
    Broadcast,
    Move,
    Reshape,
    Slice,
    Transpose,
    move_array,
    move_layout,
    unmove_layout,
)

Index: TypeAlias = SupportsIndex | slice | EllipsisType | None


@dataclass(eq=False, slots=True)
class Variable:
    name: str
    dtype: DType
    shape: Shape
    layout: Layout
    origin: Origin
    home: range
    """The tiles over which it is spread if nothing else maps it."""
    initial: Callable[[], Array] | None = None
    """Its contents before the first run. Called only if there is a run."""
    constant: bool = False
    partial_axes: tuple[int, ...] = ()
    """Axes that only list the partial results of different tiles. Whole-buffer mode needs just one."""


@dataclass(frozen=True, slots=True)
class Fill:
    """One number, at every index. It takes no memory and no exchange."""

    dtype: DType
    shape: Shape
    value: float


@dataclass(frozen=True, eq=False, slots=True)
class Concatenation:
    parts: tuple[Tensor, ...]
    axis: int
    shape: Shape
    nested: int  # concatenations inside it, at any depth, each as often as it appears


Source: TypeAlias = Variable | Fill | Concatenation


class Tensor:
    """A source, or another tensor seen through one move. Indexing and the other views follow NumPy."""

    __slots__ = ("_base", "_move", "dtype", "moves", "shape", "source")

    def __init__(self, source: Source, dtype: DType, shape: Shape) -> None:
        self.source, self.dtype, self.shape = source, dtype, shape
        self.moves: tuple[Move, ...] = ()
        """From the source to this view."""
        self._base: Tensor  # set along with the move
        self._move: Move | None = None

    def __repr__(self) -> str:
        return f"{self.name}: {describe(self.dtype, self.shape)}"

    @property
    def name(self) -> str:
        match self.source:
            case Variable(name=name):
                return name
            case Fill(value=value):
                return f"{value:g}"
            case Concatenation(parts):
                return f"concat({', '.join(part.name for part in parts)})"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def key(self) -> Hashable:
        """Equal for tensors that were made alike."""
        return self.source, self.moves

    def variables(self) -> Iterator[Variable]:
        if isinstance(self.source, Variable):
            yield self.source
        elif isinstance(self.source, Concatenation):
            for part in self.source.parts:
                yield from part.variables()

    def rebound(self, lookup: Callable[[Variable], Variable]) -> Tensor:
        """The same view of other variables, which have the same types."""
        if isinstance(source := self.source, Fill):
            return self
        if isinstance(source, Variable):
            source = lookup(source)
        else:
            source = replace(source, parts=tuple(part.rebound(lookup) for part in source.parts))
        view = Tensor(source, self.dtype, source.shape)
        for old in reversed(self._views()):
            view = view._then(old.moves[-1], old.shape)
        return view

    @property
    def has_repeats(self) -> bool:
        """Whether a fill or a broadcast is among its elements."""
        if isinstance(self.source, Fill) or any(isinstance(move, Broadcast) for move in self.moves):
            return True
        return isinstance(self.source, Concatenation) and any(part.has_repeats for part in self.source.parts)

    @property
    def is_sliced(self) -> bool:
        return any(isinstance(move, Slice) for move in self.moves)

    @property
    def is_writable(self) -> bool:
        return not self.has_repeats and not any(variable.constant for variable in self.variables())

    def before_broadcast(self) -> Tensor:
        return self._base if isinstance(self._move, Broadcast) else self

    def reshape(self, shape: int | Sequence[int]) -> Tensor:
        shape = (int(shape),) if isinstance(shape, (int, np.integer)) else tuple(map(int, shape))
        if shape == self.shape or (shape := _resolved(shape, self)) == self.shape:
            return self
        if isinstance(self._move, Reshape):
            return self._base.reshape(shape)
        if isinstance(self._move, Broadcast) and (
            inner := _reshape_inside(self._base.shape, self.shape, shape)
        ):
            return self._base.reshape(inner).broadcast(shape)
        return self._then(Reshape(shape), shape)

    def flatten(self) -> Tensor:
        return self.reshape([self.size])

    def transpose(self, perm: Sequence[int] | None = None) -> Tensor:
        given = list(reversed(range(self.rank)) if perm is None else map(int, perm))
        perm = tuple(axis + self.rank if axis < 0 else axis for axis in given)
        if sorted(perm) != list(range(self.rank)):
            raise Error(f"{given} is no permutation of the axes of {self}")
        shape = tuple(self.shape[axis] for axis in perm)
        if list(perm) == sorted(perm):
            return self
        if isinstance(self._move, Transpose):
            return self._base.transpose([self._move.perm[axis] for axis in perm])
        if isinstance(self._move, Broadcast):
            return self._base.transpose(perm).broadcast(shape)
        return self._then(Transpose(perm), shape)

    def broadcast(self, shape: Sequence[int]) -> Tensor:
        shape = tuple(map(int, shape))
        if shape == self.shape and 0 not in shape:
            return self
        padded = (1,) * (len(shape) - self.rank) + self.shape
        if len(padded) != len(shape) or any(n not in (1, m) for n, m in zip(padded, shape, strict=True)):
            raise Error(f"cannot broadcast {self} to {list(shape)}")
        if 0 in shape:
            return full(shape, 0, self.dtype)
        base = self.reshape(padded).before_broadcast()
        return base if base.shape == shape else base._then(Broadcast(shape), shape)

    def slice(self, ranges: Sequence[range]) -> Tensor:
        """Keep, along each axis, the indices in its range, which must lie inside the axis."""
        ranges = tuple(map(_normal, ranges))
        shape = tuple(map(len, ranges))
        if ranges == tuple(map(range, self.shape)):
            return self
        if isinstance(self._move, Slice):
            return self._base.slice(list(map(_composed, self._move.ranges, ranges)))
        if isinstance(self._move, Broadcast):
            inside = [range(1) if n == 1 else r for n, r in zip(self._base.shape, ranges, strict=True)]
            return self._base.slice(inside).broadcast(shape)
        return self._then(Slice(ranges), shape)

    def along(self, axis: int, start: int, stop: int) -> Tensor:
        return self.slice([range(start, stop) if i == axis else range(n) for i, n in enumerate(self.shape)])

    def __getitem__(self, index: Index | tuple[Index, ...]) -> Tensor:
        items = list(index) if isinstance(index, tuple) else [index]
        if others := [item for item in items if not _is_basic(item)]:
            raise Error(f"cannot index {self} with {others[0]!r}: a view takes whole numbers and slices")
        unnamed = self.rank - sum(item is not None and item is not ... for item in items)
        if unnamed < 0 or items.count(...) > 1:
            raise Error(f"too many indices for {self}")
        at = items.index(...) if ... in items else len(items)
        items[at : at + 1] = [np.s_[:]] * unnamed
        ranges: list[range] = []
        shape = []
        for item in items:
            if item is None:
                shape.append(1)
                continue
            axis = range(self.shape[len(ranges)])
            if isinstance(item, (int, np.integer)):
                if not -len(axis) <= (position := operator.index(item)) < len(axis):
                    raise Error(f"index {position} is outside axis {len(ranges)} of {self}")
                ranges.append(range(axis[position], axis[position] + 1))
            elif isinstance(item, slice):
                ranges.append(axis[item])
                shape.append(len(ranges[-1]))
        return self.slice(ranges).reshape(shape)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(self.shape[0]))

    @property
    def layout(self) -> Layout:
        if isinstance(source := self.source, Variable):
            layout = source.layout
        elif isinstance(source, Fill):
            layout = Layout.uniform(source.shape, EVERYWHERE)
        else:
            layout = _concatenated(tuple(part.layout for part in source.parts), source.axis)
        for move in self.moves:
            layout = move_layout(move, layout)
        return layout

    def unwind(self, layout: Layout) -> Iterator[tuple[Variable, Layout]]:
        """The layouts that its variables need for this view to have `layout`, unmapped outside the view."""
        for view in self._views():
            layout = unmove_layout(view.moves[-1], layout, view._base.shape)
        if isinstance(self.source, Variable):
            yield self.source, layout
        elif isinstance(self.source, Concatenation):
            ranges, start = list(map(range, layout.shape)), 0
            for part in self.source.parts:
                ranges[self.source.axis] = range(start, start := start + part.shape[self.source.axis])
                yield from part.unwind(move_layout(Slice(tuple(ranges)), layout))

    def gather(self, lookup: Callable[[Variable | Fill], Array]) -> Array:
        """This view of the arrays that `lookup` gives for its sources."""
        if isinstance(self.source, Concatenation):
            array = np.concatenate([part.gather(lookup) for part in self.source.parts], self.source.axis)
        else:
            array = lookup(self.source)
        for move in self.moves:
            array = move_array(move, array)
        return array

    def _then(self, move: Move, shape: Shape) -> Tensor:
        if isinstance(self.source, Fill):
            return full(shape, self.source.value, self.dtype)
        view = Tensor(self.source, self.dtype, shape)
        view._base, view._move, view.moves = self, move, (*self.moves, move)
        return view

    def _views(self) -> list[Tensor]:
        """The result of each move, last first."""
        views, tensor = [], self
        while tensor.moves:
            views.append(tensor)
            tensor = tensor._base
        return views


def view_of(variable: Variable) -> Tensor:
    return Tensor(variable, variable.dtype, variable.shape)


def full(shape: Sequence[int], value: float, dtype: DTypeLike) -> Tensor:
    """A tensor of one repeated value. It takes no memory."""
    fill = Fill(np.dtype(dtype), tuple(shape), value)
    return Tensor(fill, fill.dtype, fill.shape)


def concat(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    if not parts or not -parts[0].rank <= axis < parts[0].rank:
        raise Error(f"cannot join {list(parts)} along axis {axis}")
    first, axis = parts[0], axis % parts[0].rank
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    flat: list[Tensor] = []
    for part in parts:
        if (part.dtype, part.rank, part.shape[:axis], part.shape[axis + 1 :]) != (
            first.dtype,
            first.rank,
            before,
            after,
        ):
            raise Error(f"cannot join {first} and {part} along axis {axis}")
        if isinstance(part.source, Concatenation) and part.source.axis == axis and not part.moves:
            flat += part.source.parts
        elif part.shape[axis]:
            flat.append(part)
    if len(flat) < 2:
        return flat[0] if flat else first
    shape = (*before, sum(part.shape[axis] for part in flat), *after)
    nested = sum(1 + part.source.nested for part in flat if isinstance(part.source, Concatenation))
    return Tensor(Concatenation(tuple(flat), axis, shape, nested), first.dtype, shape)


_concatenated = lru_cache(4096)(Layout.concat)


def _is_basic(index: object) -> bool:
    """Whether NumPy would give a view for it. A bool would be a mask."""
    if isinstance(index, slice):
        return bool(index.step != 0)
    return (
        index is None or index is ... or (isinstance(index, int | np.integer) and not isinstance(index, bool))
    )


def _resolved(shape: Shape, tensor: Tensor) -> Shape:
    """With the extent that -1 stands for."""
    if shape.count(-1) == 1 and (rest := -math.prod(shape)) > 0:
        shape = tuple(tensor.size // rest if extent == -1 else extent for extent in shape)
    if math.prod(shape) != tensor.size or min(shape, default=0) < 0:
        raise Error(f"cannot reshape {tensor} to {list(shape)}")
    return shape


def _reshape_inside(stored: Shape, old: Shape, new: Shape) -> Shape | None:
    """What to reshape to before broadcasting, unless the reshape mixes repeated axes with others.

    Keeping a broadcast outermost is what lets the exchange send a repeated element once.
    """
    inside: list[int] = []
    for before, after in reshape_groups(old, new):
        if all(stored[axis] == 1 for axis in before):
            inside += [1] * len(after)
        elif all(stored[axis] == old[axis] for axis in before):
            inside += new[after.start : after.stop]
        else:
            return None
    return tuple(inside)


def _normal(indices: range) -> range:
    """One spelling for each sequence of indices."""
    if len(indices) > 1:
        return indices
    return range(indices[0], indices[0] + 1) if indices else range(0)


def _composed(outer: range, inner: range) -> range:
    step = outer.step * inner.step
    start = outer.start + inner.start * outer.step
    return range(start, start + len(inner) * step, step)
