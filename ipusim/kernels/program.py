"""Compile an expression to the steps of csrc/isa/steps.cpp.

A value has two forms: as stored in its dtype, and widened to the lane type in which steps compute. A node
widens its operands, computes and narrows, and so rounds to its own dtype.
"""

from functools import lru_cache

import ml_dtypes
import numpy as np

from ipusim.dtypes import BFLOAT16, BOOL, DOUBLE, F143, F152, FLOAT, HALF, INT64, DType, short_name
from ipusim.errors import Error
from ipusim.kernels import _native
from ipusim.kernels.expr import Expr, cast, literal, placeholder
from ipusim.kernels.numerics import Numerics
from ipusim.kernels.steps import FIRST_INPUT, INDEX, Steps

UINT64: DType = np.dtype(np.uint64)
_OPEN_FLOATS = map(np.dtype, (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float4_e2m1fn))
NARROW_FLOATS = (HALF, BFLOAT16, F143, F152, *_OPEN_FLOATS)
_LANES: dict[DType, DType] = {
    **dict.fromkeys((FLOAT, *NARROW_FLOATS), FLOAT),
    **{np.dtype(f"i{size}"): INT64 for size in (1, 2, 4, 8)},
    **{np.dtype(f"u{size}"): UINT64 for size in (1, 2, 4, 8)},
    **dict.fromkeys(map(np.dtype, (ml_dtypes.int2, ml_dtypes.int4)), INT64),
    **dict.fromkeys(map(np.dtype, (ml_dtypes.uint2, ml_dtypes.uint4)), UINT64),
    DOUBLE: DOUBLE,
    BOOL: BOOL,
}
DTYPES = frozenset(_LANES)
_LARGEST = {x: float(ml_dtypes.finfo(x).max) for x in NARROW_FLOATS if x != BFLOAT16}  # type: ignore[no-untyped-call]


def lane(dtype: DType) -> DType:
    """The type in which values of `dtype` are computed."""
    if dtype not in _LANES:
        raise Error(f"the kernels do not compute with {dtype}; convert the array with astype first")
    return _LANES[dtype]


def step_name(op: str, dtype: DType) -> str:
    return f"{op}.{short_name(dtype)}"


@lru_cache(maxsize=4096)
def compile_program(expr: Expr, numerics: Numerics, varying: tuple[bool, ...]) -> _native.Program:
    """`varying` says of each input whether it has several elements. What does not vary is computed once."""
    compiler = _Compiler(numerics, varying)
    nodes = expr.nodes()
    for number, node in enumerate(nodes, 1):
        compiler.add(node, salt=len(nodes) - number)
    return compiler.link(compiler.overflow(HALF))


def conversion(source: DType, target: DType) -> _native.Program:
    return compile_program(cast(placeholder(0, source), target), Numerics(), (True,))


def filler(value: float, dtype: DType) -> _native.Program:
    return compile_program(literal(value, dtype), Numerics(), ())


class _Compiler(Steps):
    def __init__(self, numerics: Numerics, varying: tuple[bool, ...]) -> None:
        super().__init__(varying)
        self.numerics = numerics
        self.stored: dict[Expr, int] = {}
        self.widened: dict[Expr, int] = {}

    def add(self, node: Expr, salt: int) -> None:
        dtype = node.dtype
        match node.op:
            case "input":
                value = FIRST_INPUT + node.value
            case "literal":
                value = self.emit(f"fill.{dtype.itemsize}", immediate=_bits(node.value, dtype))
            case "uniform":
                value = self.emit("uniform.u32", self.stored[node.args[0]], INDEX)
            case "scaled_add":  # reads and writes the stored forms
                name = step_name(f"scaled_add_{short_name(node.args[1].dtype)}", dtype)
                value = self.emit(
                    name, *(self.stored[x] for x in node.args), immediate=_bits(self.overflow(dtype), FLOAT)
                )
            case _:
                value = self.narrow(self.compute(node), dtype, salt)
        self.stored[node] = value

    def compute(self, node: Expr) -> int:
        operands = [self.widen(x) for x in node.args]
        source, target = lane(node.args[-1].dtype), lane(node.dtype)
        if node.op == "cast":
            if source == target:
                return operands[0]
            odd = "odd_" if source == DOUBLE and node.dtype in NARROW_FLOATS else ""
            return self.emit(step_name(f"to_{odd}{short_name(target)}", source), *operands)
        if node.op == "power" and source == FLOAT and node.args[1].op == "literal":
            base, exponent = operands[0], node.args[1].value
            if exponent in (2, 3):  # common in exported models, and far cheaper than the general case
                square = self.emit("square.f32", base)
                return square if exponent == 2 else self.emit("multiply.f32", square, base)
        return self.emit(step_name(node.op, source), *operands)

    def widen(self, node: Expr) -> int:
        if lane(node.dtype) == node.dtype:
            return self.stored[node]
        if node not in self.widened:
            self.widened[node] = self.emit(step_name("widen", node.dtype), self.stored[node])
        return self.widened[node]

    def narrow(self, value: int, dtype: DType, salt: int) -> int:
        if lane(dtype) == dtype:
            return value
        immediate = salt << 32 | _bits(self.overflow(dtype), FLOAT)
        if self.numerics.stochastic and dtype in NARROW_FLOATS:
            return self.emit(step_name("dither", dtype), value, INDEX, immediate=immediate)
        return self.emit(step_name("narrow", dtype), value, immediate=immediate)

    def overflow(self, dtype: DType) -> float:
        """The magnitude that stands for a result out of range."""
        return {"nan": np.nan, "inf": np.inf, "saturate": _LARGEST.get(dtype, np.inf)}[self.numerics.overflow]


def _bits(value: float, dtype: DType) -> int:
    return int(np.array(value, dtype).view(f"u{dtype.itemsize}"))
