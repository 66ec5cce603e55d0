"""Whole-buffer mode: each variable is one array, and each step one kernel launch.

Exchanges are skipped, and so are the copies of a call's weights: its steps read the weights themselves.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import replace

import numpy as np

from ipusim.dtypes import Array, DType, Shape
from ipusim.kernels import expr
from ipusim.kernels.elementwise import bind_map
from ipusim.kernels.numerics import Launch, Numerics
from ipusim.tile.allocator import allocate
from ipusim.tile.compute import Access, Family, Site, in_turn
from ipusim.tile.liveness import Liveness
from ipusim.tile.moves import move_array
from ipusim.tile.pertile import PerTile
from ipusim.tile.program import Copy, CopyArguments, Execute
from ipusim.tile.tensor import Concatenation, Fill, Tensor, Variable

_CACHE_LINE = 64


class Buffers:
    def __init__(self, live: Liveness, loaded: Mapping[Variable, Array]) -> None:
        self._scratch, self._scratch_used = _aligned_bytes(0), 0
        weights = _copied_weights(live)
        self._arrays = _arena(live, weights)
        for variable in live.always:
            if variable.initial is None:
                self._arrays[variable] = np.zeros(_host_shape(variable), variable.dtype)
            else:
                contents = loaded[variable] if variable in loaded else variable.initial()
                self._arrays[variable] = contents if variable.constant else np.array(contents, order="C")
        self._arrays |= {local: self._arrays[weight] for local, weight in weights.items()}

    def bind(self, step: Execute | Copy, site: Site) -> Launch:
        if isinstance(step, CopyArguments):
            return in_turn([])
        self._scratch_used = 0
        before: list[Launch] = []
        after: list[Launch] = []
        if isinstance(step, Execute):
            families = step.compute_set.families
            launches = [x for each in families for x in self._family(each, site, before, after)]
            return in_turn(before + launches + after)
        written = {variable for _, y in step.pairs for variable in y.variables()}
        for x, y in step.pairs:
            source = self._view(x, before)
            if not written.isdisjoint(x.variables()):  # an exchange reads everything before it writes
                source = self._staged(source, before)
            after.append(self._store(y, source))
        return in_turn(before + after)

    def read(self, tensor: Tensor) -> Array:
        return np.array(tensor.gather(self._source), order="C")

    def write(self, tensor: Tensor, contents: Array) -> None:
        self._scratch_used = 0
        self._store(tensor, contents)(0)

    def _family(self, family: Family, site: Site, before: list[Launch], after: list[Launch]) -> list[Launch]:
        arrays = []
        for x in family.operands:
            loads: list[Launch] = []
            arrays.append(self._view(x.tensor, loads))
            before += loads
            if loads and Access.OUTPUT in x.access:
                after.append(self._store(x.tensor, arrays[-1]))
        shapes = tuple(x.tensor.shape for x in family.operands)
        site = replace(site, shapes=shapes, corners=tuple((0,) * len(x) for x in shapes))
        if family.codelet.separable:
            return [family.codelet.bind(site, *arrays)]
        return [
            family.codelet.bind(
                replace(site, corners=family.corners(vertex)),
                *(x.boxes.block(vertex, array) for x, array in zip(family.operands, arrays, strict=True)),
            )
            for vertex in range(len(family))
        ]

    def _source(self, source: Variable | Fill) -> Array:
        if isinstance(source, Fill):
            return np.broadcast_to(np.array(source.value).astype(source.dtype), source.shape)
        return self._arrays[source]

    def _view(self, tensor: Tensor, loads: list[Launch], stores: list[Launch] | None = None) -> Array:
        """Where strides cannot express it, a stand-in, which `loads` fill and `stores` put back."""
        if isinstance(tensor.source, Concatenation):
            parts, axis = tensor.source.parts, tensor.source.axis
            array = self._borrow(tensor.source.shape, tensor.dtype)
            pieces = np.split(array, np.cumsum([part.shape[axis] for part in parts[:-1]]), axis)
            for part, piece in zip(parts, pieces, strict=True):
                loads.append(_copy(piece, self._view(part, loads)))
                if stores is not None:
                    stores.insert(0, self._store(part, piece))
        else:
            array = self._source(tensor.source)
        for move in tensor.moves:
            try:
                array = move_array(move, array, copy=False)
            except ValueError:
                contiguous = self._staged(array, loads)
                if stores is not None:
                    stores.insert(0, _copy(array, contiguous))
                array = move_array(move, contiguous, copy=False)
        return array

    def _store(self, tensor: Tensor, contents: Array) -> Launch:
        """Stand-ins are loaded afresh, so that other writes to what the view leaves out survive."""
        loads: list[Launch] = []
        stores: list[Launch] = []
        view = self._view(tensor, loads, stores)
        return in_turn([*loads, _copy(view, contents), *stores])

    def _staged(self, array: Array, loads: list[Launch]) -> Array:
        contiguous = self._borrow(array.shape, array.dtype)
        loads.append(_copy(contiguous, array))
        return contiguous

    def _borrow(self, shape: Shape, dtype: DType) -> Array:
        """Scratch for one step. Steps bound before it grew keep the smaller one."""
        start = self._scratch_used
        self._scratch_used += _host_bytes(shape, dtype)
        if self._scratch_used > len(self._scratch):
            self._scratch = _aligned_bytes(max(self._scratch_used, 2 * len(self._scratch)))
        return np.ndarray(shape, dtype, self._scratch[start:])


def _copy(to: Array, source: Array) -> Launch:
    return bind_map(expr.placeholder(0, to.dtype), to, [source], Numerics())


def _copied_weights(live: Liveness) -> dict[Variable, Variable]:
    """The weight that each call's local would be a copy of."""
    copies = (frame.own(code) for code, frame, _ in live.steps if isinstance(code, CopyArguments))
    pairs = (pair for copy in copies for pair in copy.pairs)
    return {local: weight for x, y in pairs for weight in x.variables() for local in y.variables()}


def _arena(live: Liveness, without: Container[Variable]) -> dict[Variable, Array]:
    """The temporaries share one block of memory, as they do on a tile."""
    host_bytes = (0 if v in without else _host_bytes(_host_shape(v), v.dtype) for v in live.temporaries)
    sizes = [PerTile(0, np.array([each])) for each in host_bytes]
    [(addresses, span)] = allocate(sizes, live.first, live.last, range(1))
    memory = _aligned_bytes(span)
    placed = zip(live.temporaries, addresses.tolist(), strict=True)
    return {
        v: np.ndarray(_host_shape(v), v.dtype, memory[address:]) for v, address in placed if v not in without
    }


def _host_shape(variable: Variable) -> Shape:
    return tuple(1 if axis in variable.partial_axes else n for axis, n in enumerate(variable.shape))


def _host_bytes(shape: Shape, dtype: DType) -> int:
    return -(-int(np.prod(shape)) * dtype.itemsize // _CACHE_LINE) * _CACHE_LINE


def _aligned_bytes(size: int) -> Array:
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % _CACHE_LINE :][:size]
