from collections.abc import Callable, Sequence
from typing import TypeAlias

from ipusim.dtypes import Array, DType, Ints

_Listing: TypeAlias = Sequence[tuple[str, int, Sequence[int], int]]
_Position: TypeAlias = tuple[int, Sequence[int]]
_Strided: TypeAlias = tuple[Array, Sequence[int]]

LINK_OPS: list[str]
RANK_BITS: int

class Launch:
    def __call__(self, seed: int, /) -> None: ...

class Program:
    def __init__(
        self,
        prologue: _Listing,
        body: _Listing,
        chain: Sequence[tuple[int, int, int, int]],
        overflow: float,
        registers: int,
        varying: Sequence[bool],
        indexed: bool,
        streaming: bool,
        /,
    ) -> None: ...

class Reducer:
    def __init__(
        self, widen: str | None, fold: str, merge: str, itemsize: int, start: Program, finish: Program, /
    ) -> None: ...

class Multiplier:
    def __init__(
        self,
        dtype: DType,
        left: Program,
        right: Program,
        zero: Program,
        add: Program,
        finish: Program,
        run: int,
        period: int,
        overflow: float,
        /,
    ) -> None: ...

class Padding:
    def __init__(
        self, elements: int, itemsize: int, fill: Program, widen: Program, x: Array, interior: _Position, /
    ) -> None: ...

def isa_names() -> list[str]: ...
def configure(default_threads: int, /) -> None: ...
def suspects(out: Array, inputs: Sequence[Array], in_place: bool, /) -> list[int]: ...
def in_turn(launches: tuple[Callable[[int], None], ...], /) -> Launch: ...
def bind_slot(launch: Callable[[int], None], ring: Array, count: Array, /) -> Launch: ...
def bind_panels(
    product: Callable[[int], None],
    outs: Array,
    index_stride: int,
    panel: Array,
    dequantize: str,
    stored: Sequence[Array],
    readers: Sequence[Program],
    /,
) -> Launch: ...
def bind_map(
    program: Program, out: Array, position: _Position | None, inputs: Sequence[Array], /
) -> Launch: ...
def bind_scatter(program: Program, table: Array, rows: Array, updates: Array, /) -> Launch: ...
def bind_reduction(
    reducer: Reducer,
    out: Array,
    position: _Position | None,
    summed: Sequence[int],
    inputs: Sequence[_Strided],
    padding: Padding | None,
    /,
) -> Launch: ...
def bind_contraction(
    multiplier: Multiplier,
    out: Array,
    position: _Position | None,
    summed: Sequence[int],
    inputs: Sequence[_Strided],
    padding: Padding | None,
    /,
) -> Launch: ...

# Per-tile mode: csrc/module_tiles.cpp

class Blocks:
    def __init__(
        self, places: Ints, fills: Sequence[bool], tile_count: int, tiles: Ints, corners: Ints, /
    ) -> None: ...
    @property
    def pieces(self) -> int: ...

class Placed:
    def __init__(
        self,
        planes: tuple[Array, Array],
        bounds: Ints,
        counts: Ints,
        blocks: Blocks,
        sources: tuple[Array, ...],
        itemsize: int,
        /,
    ) -> None: ...
    def read(self, to: Array, counted: bool = False) -> None: ...
    def write(self, contents: Array, counted: bool = False) -> None: ...
    @property
    def blocks(self) -> Blocks: ...
    def reserve(self, free: Ints, alignment: int, /) -> None: ...
    def in_place(self, first_box: int, boxes: int, /) -> Ints: ...

def rank_on_tiles(tiles: Ints, /) -> None: ...
def number_rows(table: Ints, /) -> Ints: ...
def races(
    touches: Sequence[tuple[Blocks, int, int, int, bool, Sequence[int | None]]],
    firsts: Ints,
    elements: int,
    /,
) -> bool: ...
def bind_fetch(tensor: Placed, /) -> Launch: ...
def bind_delivery(tensor: Placed, first_box: int, boxes: int, /) -> Launch: ...
def bind_copy(sources: list[Placed], transfers: list[tuple[int, int, Placed]], /) -> Launch: ...
def bind_vertices(
    launches: tuple[Callable[[int], None], ...],
    fields: tuple[tuple[Placed, Ints, Array, bool, bool], ...],
    index_shifts: Ints,
    /,
) -> Launch: ...
