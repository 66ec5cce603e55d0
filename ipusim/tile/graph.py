"""The tile graph: variables, their mapping to tiles, and the programs that work on them."""

from __future__ import annotations

import copy
import math
import operator
import os
from collections import Counter, abc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from numbers import Integral
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ipusim.dtypes import Array, DType, Shape, device_bytes
from ipusim.errors import Error
from ipusim.origin import Origin
from ipusim.sharding import Sharding
from ipusim.target import Target
from ipusim.tile import mapping
from ipusim.tile.compute import Codelet, ComputeSet, Operand
from ipusim.tile.frame import Frame
from ipusim.tile.layout import EVERYWHERE, UNMAPPED, Layout
from ipusim.tile.program import Execute, Program, Sequence, Stream
from ipusim.tile.system import System
from ipusim.tile.tensor import Tensor, Variable, view_of

MOST_IPUS = 4096  # in all replicas together
NO_ORIGIN = Origin("", "Program")  # of whatever is outside every named sequence


class Graph:
    """One replica's variables and programs. Tiles are numbered on through its IPUs, as in Poplar.

    With `shards`, each of its IPUs stands for so many real ones, which all run its code: see `tile.system`.

    `append`, and every function of the tile library, adds to the innermost open `sequence`, or else to
    `program`, which is what a run executes.
    """

    def __init__(
        self,
        target: Target | str | os.PathLike[str] = "gc200",
        *,
        ipus: int = 1,
        replicas: int = 1,
        shards: int = 1,
        io_tiles: int = 0,
        prefetch: bool = False,
    ) -> None:
        counts = ipus, replicas, shards, io_tiles
        if not all(isinstance(count, Integral) for count in counts):
            raise Error(f"ipus, replicas, shards and io_tiles are whole numbers, unlike {counts}")
        self.system = System(ipus, replicas, shards)
        if min(self.system) < 1 or self.system.size > MOST_IPUS:
            each = f"{ipus} IPUs" + f" times {shards} shards" * (shards != 1)
            raise Error(f"{replicas} replicas of {each}: each must be 1 or more, and {MOST_IPUS} in all")
        self.target = Target.load(target)
        self.ipus, self.replicas, self.shards = self.system
        if not 0 <= io_tiles < self.target.tiles:
            raise Error(
                f"io_tiles must leave some of the {self.target.tiles} tiles to compute, unlike {io_tiles}"
            )
        self.io_tiles = io_tiles
        """The last tiles of each IPU get no automatic work, and their host transfers overlap the others'."""
        if prefetch and not self.target.streaming_bytes:
            raise Error(f"prefetch needs streaming memory, but {self.target.name} has none; use io_tiles")
        self.prefetch = prefetch
        """Its streams are `prefetched`."""
        self.variables: list[Variable] = []
        self.remote: dict[Variable, frozenset[int]] = {}
        """The variables in streaming memory, which are on no tile, each with the IPUs that it serves."""
        self.sharded: dict[Variable, Shape] = {}
        """The variables of which each replica has its own shard, each with the shape of the whole."""
        self.divided_like: dict[Variable, Tensor] = {}
        """For those of them that persist, the tensor whose tiles say which elements are in which shard."""
        self.shardings: dict[Variable, Sharding] = {}
        """The variables that are one tensor-parallel shard's part of a whole: see `shard`."""
        self.state: set[Variable] = set()
        """The variables that a model hands on to its next micro-batch. No call copies them."""
        self.streams: dict[str, Stream] = {}
        self.program = Sequence()
        self.programs = {"main": self.program}
        """Further entry points may be added here. They share the variables. A profile times one of them."""
        self.tiles = range(self.target.tiles - io_tiles)
        """Where new work and automatic mappings go: the first IPU, unless inside `on_tiles` or `on_ipu`."""
        self.frame = Frame()
        """That of the programs themselves. The frames of all calls descend from it."""
        self.origin = NO_ORIGIN
        self._open = self.program
        self._next_tile: dict[range, int] = {}

    @property
    def tile_count(self) -> int:
        return self.ipus * self.target.tiles

    def for_function(self) -> Self:
        """An empty graph on the same tiles, whose `program` and `variables` are to be a function's."""
        inner = copy.copy(self)
        inner.variables, inner.sharded, inner.origin = [], {}, NO_ORIGIN
        inner.program = inner._open = Sequence()
        return inner

    def variable(
        self,
        dtype: DTypeLike,
        shape: abc.Sequence[int],
        name: str = "variable",
        *,
        layout: Layout | None = None,
        initial: ArrayLike | Callable[[], Array] | None = None,
        constant: bool = False,
        partial_axes: tuple[int, ...] = (),
    ) -> Tensor:
        """It stays unmapped until it is mapped, by hand or by the first library function to use it."""
        dtype, shape = _checked_type(f"the variable {name!r}", dtype, shape)
        if initial is not None and not callable(initial):
            initial = _contents(initial, dtype, shape, name).view
        layout = layout or mapping.unmapped(shape)
        self.variables.append(
            Variable(name, dtype, shape, layout, self.origin, self.tiles, initial, constant, partial_axes)
        )
        return view_of(self.variables[-1])

    def remote_variable(
        self,
        dtype: DType,
        shape: Shape,
        name: str,
        initial: Callable[[], Array],
        layout: Layout | None = None,
        ipus: abc.Collection[int] = (),
    ) -> Tensor:
        """In streaming memory, where only `RemoteLoad` and `RemoteStore` reach it.

        It takes no tile's memory: `layout` is for the copies that are loaded to be updated. It serves `ipus`,
        or else the current one.
        """
        layout = layout or mapping.unmapped(shape)
        variable = Variable(name, dtype, shape, layout, self.origin, self.tiles, initial)
        self.remote[variable] = frozenset(ipus or [self.tiles.start // self.target.tiles])
        return view_of(variable)

    def shard(self, tensor: Tensor, sharding: Sharding) -> None:
        """Make a variable one shard's part. Its initial contents are the whole, as is what the host sees."""
        if not isinstance(variable := tensor.source, Variable) or tensor.moves:
            raise Error(f"only a whole variable can be sharded, and {tensor} is a view")
        if sharding.shards != self.shards or sharding.shape != self.sharded.get(variable, tensor.shape):
            raise Error(f"{tensor}, in a graph of {self.shards} shards, is no part of {sharding}")
        self.shardings[variable] = sharding

    def constant(self, contents: ArrayLike, dtype: DTypeLike | None = None, name: str = "constant") -> Tensor:
        """A variable with these contents, which no step may write."""
        array = np.asarray(contents, dtype)
        return self.variable(array.dtype, array.shape, name, initial=array, constant=True)

    def clone(self, tensor: Tensor, name: str = "clone", dtype: DTypeLike | None = None) -> Tensor:
        """A new variable laid out like `tensor`; evenly, if that shows an element more than once."""
        dtype = tensor.dtype if dtype is None else np.dtype(dtype)
        layout = self.balanced(tensor.shape, dtype) if tensor.has_repeats else self.layout(tensor)
        return self.variable(dtype, tensor.shape, name, layout=layout)

    def stream(self, name: str, dtype: DTypeLike, shape: abc.Sequence[int]) -> Stream:
        if name in self.streams:
            raise Error(f"there is a stream named {name!r} already")
        self.streams[name] = Stream(name, *_checked_type(f"the stream {name!r}", dtype, shape), self.prefetch)
        return self.streams[name]

    def set_tile_mapping(self, tensor: Tensor, to: int | Layout | abc.Sequence[abc.Sequence[range]]) -> None:
        """Map a view to one tile, to a layout, or as `tile_mapping` returns it."""
        if isinstance(to, int | np.integer):
            self._check_tiles(to, to)
            to = Layout.uniform(tensor.shape, to)
        elif not isinstance(to, Layout):
            to = mapping.from_intervals(tensor.shape, to)
        if to.shape != tensor.shape:
            raise Error(f"a layout of {list(to.shape)} does not suit {tensor}")
        given = to.tiles[(to.tiles != UNMAPPED) & (to.tiles != EVERYWHERE)]
        self._check_tiles(given.min(initial=0), given.max(initial=0))
        for variable, layout in tensor.unwind(to):
            variable.layout = layout.over(variable.layout)

    def tile_mapping(self, tensor: Tensor) -> list[list[range]]:
        """For each tile, the runs of the flattened view that it holds."""
        return mapping.to_intervals(tensor.layout, self.tile_count)

    def map_linearly(self, tensor: Tensor, *, grain: int | None = None, least: int | None = None) -> None:
        """In runs of whole grains (a vector), with at least `least` elements (128 bytes) on a tile."""
        grain = self.grain(tensor.dtype) if grain is None else grain
        least = mapping.LEAST_BYTES // device_bytes(tensor.dtype) if least is None else least
        if grain < 1:
            raise Error(f"a grain is 1 element or more, not {grain}")
        self.set_tile_mapping(tensor, mapping.linear(tensor.shape, self.tiles, grain, least))

    def suggest(self, tensor: Tensor, layout: Callable[[], Layout]) -> None:
        """Map whatever of the view is still unmapped. So a weight gets the layout that its reader wants."""
        if not all(variable.layout.is_complete for variable in tensor.variables()):
            for variable, wanted in tensor.unwind(layout()):
                variable.layout = mapping.filled_in(variable.layout, wanted)

    def layout(self, tensor: Tensor) -> Layout:
        """The view's layout, after mapping evenly whatever of its variables is still unmapped."""
        if not tensor.layout.is_complete:
            for variable in tensor.variables():
                self._complete(variable)
        return tensor.layout

    def complete_mappings(self) -> None:
        """Map evenly whatever is still unmapped."""
        for variable in self.variables:
            self._complete(variable)

    def check_streaming_memory(self) -> None:
        """Each replica and shard has its own copy of a variable, in every machine whose IPUs load it."""
        sizes: Counter[frozenset[int]] = Counter()
        for variable, ipus in self.remote.items():
            sizes[ipus] += math.prod(variable.shape) * device_bytes(variable.dtype)
        held: Counter[int] = Counter()
        for ipus, size in sizes.items():
            for alike in zip(*map(self.system.all_real, ipus), strict=True):
                held.update(dict.fromkeys({ipu // self.target.machine_ipus for ipu in alike}, size))
        if (needed := max(held.values(), default=0)) > (room := self.target.streaming_bytes):
            raise Error(
                f"what is offloaded needs {needed:,} bytes of streaming memory in one machine, but "
                f"{self.target.name} has {f'{room:,}' if room else 'none'} (streaming_bytes); spread it over "
                "more machines, store it in a narrower type, or offload less"
            )

    def balanced(self, shape: Shape, dtype: DType, offset: int = 0) -> Layout:
        least = mapping.LEAST_BYTES // device_bytes(dtype)
        return mapping.balanced(shape, self.tiles, self.grain(dtype), least, offset)

    def grain(self, dtype: DType) -> int:
        """Elements in a vector."""
        return self.target.vector_bytes // device_bytes(dtype)

    def append(self, *programs: Program) -> None:
        self._open.programs += programs

    def execute(self, name: str, codelet: Codelet, *operands: Operand) -> None:
        """Append a compute set of one family, if it has any vertices."""
        compute_set = ComputeSet(name)
        compute_set.add_family(codelet, *operands)
        if compute_set.families:
            for operand in operands:
                self.layout(operand.tensor)
            self.append(Execute(compute_set))

    @contextmanager
    def sequence(self, origin: Origin | None = None) -> Iterator[Sequence]:
        """Collect what is appended inside into a new sequence, for use as a body or a branch."""
        outer = self._open, self.origin
        self._open, self.origin = Sequence(origin=origin), origin or self.origin
        try:
            yield self._open
        finally:
            self._open, self.origin = outer

    @contextmanager
    def on_tiles(self, tiles: range) -> Iterator[None]:
        """Inside this block, new mappings and the library's work use only these tiles."""
        if not tiles or tiles.step != 1:
            raise Error(f"{tiles} is not a run of tiles")
        self._check_tiles(tiles[0], tiles[-1])
        outer, self.tiles = self.tiles, tiles
        try:
            yield
        finally:
            self.tiles = outer

    def on_ipu(self, ipu: int) -> AbstractContextManager[None]:
        """As `on_tiles`, with all of one IPU's tiles but its I/O tiles."""
        if not 0 <= ipu < self.ipus:
            raise Error(f"there is no IPU {ipu} in a graph of {self.ipus}")
        return self.on_tiles(range(ipu * self.target.tiles, (ipu + 1) * self.target.tiles - self.io_tiles))

    def on_io_tiles(self) -> AbstractContextManager[None]:
        """As `on_tiles`, with the I/O tiles of the current IPU."""
        return self.on_tiles(range(self.tiles.stop, self.tiles.stop + self.io_tiles))

    def _complete(self, variable: Variable) -> None:
        if not variable.layout.is_complete:
            # Each starts where the last ended, so that small variables do not pile up on the first tiles.
            offset = self._next_tile.get(variable.home, 0)
            with self.on_tiles(variable.home):
                layout = self.balanced(variable.shape, variable.dtype, offset)
            self._next_tile[variable.home] = (offset + layout.tiles.size) % len(variable.home)
            variable.layout = variable.layout.over(layout)

    def _check_tiles(self, lowest: int, highest: int) -> None:
        if lowest < 0 or highest >= self.tile_count:
            missing = lowest if lowest < 0 else highest
            raise Error(f"there is no tile {missing}; they go from 0 to {self.tile_count - 1}")


def _checked_type(what: str, dtype: DTypeLike, shape: abc.Sequence[int]) -> tuple[DType, Shape]:
    try:
        dtype, shape = np.dtype(dtype), tuple(map(operator.index, shape))
    except TypeError as error:
        raise Error(f"{what} needs a dtype and then a list of extents: {error}") from None
    if min(shape, default=0) < 0:
        raise Error(f"{what} cannot have the shape {list(shape)}")
    return dtype, shape


def _contents(initial: ArrayLike, dtype: DType, shape: Shape, name: str) -> Array:
    try:
        return np.broadcast_to(np.array(initial, dtype), shape)
    except ValueError:
        raise Error(
            f"{list(np.shape(initial))} values do not fill {name!r}, of shape {list(shape)}"
        ) from None
