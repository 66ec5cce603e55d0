from collections.abc import Sequence
from typing import TypeAlias

from ipusim.dtypes import Array, DType

_Listing: TypeAlias = Sequence[tuple[str, int, Sequence[int], int]]
_Position: TypeAlias = tuple[int, Sequence[int]]
_Strided: TypeAlias = tuple[Array, Sequence[int]]

LINK_OPS: list[str]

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
        self, dtype: DType, left: Program, right: Program, zero: Program, add: Program, finish: Program, /
    ) -> None: ...

class Padding:
    def __init__(
        self, elements: int, itemsize: int, fill: Program, widen: Program, x: Array, interior: _Position, /
    ) -> None: ...

def isa_names() -> list[str]: ...
def configure(default_threads: int, /) -> None: ...
def suspects(out: Array, inputs: Sequence[Array], in_place: bool, /) -> list[int]: ...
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
