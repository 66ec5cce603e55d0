"""Element-wise expressions: what the kernels evaluate, the cost model prices and fusion composes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import ml_dtypes
import numpy as np

from ipusim.dtypes import BOOL, FLOAT, UINT32, DType, is_float, short_name
from ipusim.errors import Error, unknown


class Primitive(NamedTuple):
    arity: int
    kinds: str  # of its operands: f(loat), i(nteger), b(ool)
    predicate: bool = False


def _family(names: str, primitive: Primitive) -> dict[str, Primitive]:
    return dict.fromkeys(names.split(), primitive)


# A name that NumPy has means what NumPy's ufunc means, except that `divide` truncates on integers.
PRIMITIVES: dict[str, Primitive] = {
    **_family("add subtract multiply divide floor_divide remainder fmod power", Primitive(2, "fi")),
    **_family("maximum minimum", Primitive(2, "fib")),
    **_family("arctan2", Primitive(2, "f")),
    **_family("negative absolute square sign relu", Primitive(1, "fi")),
    **_family("reciprocal sqrt rsqrt exp expm1 log log1p floor ceil rint trunc", Primitive(1, "f")),
    **_family("erf sigmoid gelu gelu_tanh", Primitive(1, "f")),
    **_family("sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arccosh arctanh", Primitive(1, "f")),
    **_family("bitwise_and bitwise_or bitwise_xor", Primitive(2, "ib")),
    **_family("invert", Primitive(1, "ib")),
    **_family("left_shift right_shift", Primitive(2, "i")),
    **_family("equal not_equal less less_equal greater greater_equal", Primitive(2, "fib", predicate=True)),
    **_family("isnan isinf", Primitive(1, "f", predicate=True)),
}


class Expr:
    """A typed node. Nodes are interned, so equal expressions are one object and hash at no cost.

    `op` is a primitive, or one of `input` (`value` is its index), `literal`, `cast`, `where` and `uniform`.
    Nothing is promoted, and every node rounds to its own `dtype`, as in PopLibs.
    """

    __slots__ = ("__weakref__", "_below", "args", "dtype", "op", "value")
    op: str
    args: tuple[Expr, ...]
    dtype: DType
    value: Any
    _below: list[Expr] | None  # `nodes` less this one, which would keep itself alive

    def __new__(cls, op: str, args: tuple[Expr, ...], dtype: DType, value: Any = None) -> Expr:
        key = (op, args, dtype, repr(value))  # repr tells -0.0 from 0.0, and makes NaN equal to itself
        if (node := _INTERNED.get(key)) is None:
            node = _INTERNED[key] = super().__new__(cls)
            node.op, node.args, node.dtype, node.value, node._below = op, args, dtype, value, None
        return node

    def __reduce__(self) -> tuple[Any, ...]:
        return Expr, (self.op, self.args, self.dtype, self.value)

    def nodes(self) -> list[Expr]:
        """Each distinct node once, operands first."""
        if self._below is None:
            done: dict[Expr, None] = {}
            stack = list(reversed(self.args))
            while stack:
                if waiting := [arg for arg in reversed(stack[-1].args) if arg not in done]:
                    stack += waiting
                else:
                    done[stack.pop()] = None
            self._below = list(done)
        return [*self._below, self]

    def random_keys(self) -> set[int] | None:
        """The inputs that it draws with. None if it computes a key, or uses one for anything else."""
        keys = {each.args[0] for each in self.nodes() if each.op == "uniform"}
        others = {arg for each in self.nodes() if each.op != "uniform" for arg in each.args}
        is_plain = all(key.op == "input" for key in keys) and keys.isdisjoint(others)
        return {key.value for key in keys} if is_plain else None

    def substitute(self, inputs: Sequence[Expr]) -> Expr:
        """This expression with input i replaced by `inputs[i]`, which has the same dtype."""
        return _substituted(self, tuple(inputs))

    def __repr__(self) -> str:
        match self.op:
            case "input":
                return f"_{self.value + 1}"
            case "literal":
                return f"{self.value:.6g}" if isinstance(self.value, float) else str(self.value)
            case "cast":
                return f"{short_name(self.dtype)}({self.args[0]})"
        return f"{self.op}({', '.join(map(repr, self.args))})"


_INTERNED: WeakValueDictionary[object, Expr] = WeakValueDictionary()


@lru_cache(4096)
def _substituted(expression: Expr, inputs: tuple[Expr, ...]) -> Expr:
    new: dict[Expr, Expr] = {}
    for node in expression.nodes():
        if node.op == "input":
            new[node] = inputs[node.value]
        else:
            new[node] = Expr(node.op, tuple(new[arg] for arg in node.args), node.dtype, node.value)
    return new[expression]


@lru_cache(1024)
def placeholder(index: int, dtype: DType) -> Expr:
    return Expr("input", (), dtype, index)


def literal(value: float, dtype: DType) -> Expr:
    """A number, rounded to `dtype`."""
    if is_float(dtype):
        with np.errstate(over="ignore"):
            return Expr("literal", (), dtype, float(np.array(value, np.float64).astype(dtype)))
    low, high = (0, 1) if dtype == BOOL else integer_range(dtype)
    if not low <= value <= high or value != int(value):
        raise Error(f"{value} is not a value of {dtype}; cast the other operand first")
    return Expr("literal", (), dtype, int(value))


def integer_range(dtype: DType) -> tuple[int, int]:
    limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    return int(limits.min), int(limits.max)


def cast(x: Expr, dtype: DType) -> Expr:
    return x if x.dtype == dtype else Expr("cast", (x,), dtype)


def apply(name: str, *operands: Expr | float) -> Expr:
    """A primitive. A bare number takes the dtype of the other operand."""
    if name not in PRIMITIVES:
        raise unknown("element-wise operation", name, PRIMITIVES)
    primitive = PRIMITIVES[name]
    if len(operands) != primitive.arity:
        raise Error(f"{name} takes {primitive.arity} operands, not {len(operands)}")
    args = _of_one_dtype(name, operands)
    dtype = args[0].dtype
    if ("f" if is_float(dtype) else "b" if dtype == BOOL else "i") not in primitive.kinds:
        raise Error(f"{name} is not defined on {dtype}")
    return Expr(name, args, BOOL if primitive.predicate else dtype)


def where(condition: Expr, if_true: Expr | float, if_false: Expr | float) -> Expr:
    if condition.dtype != BOOL:
        raise Error(f"the condition of where must be bool, not {condition.dtype}")
    args = _of_one_dtype("where", (if_true, if_false))
    return Expr("where", (condition, *args), args[0].dtype)


def uniform(key: Expr) -> Expr:
    """A float in [0, 1) that depends only on the uint32 `key` and the element's row-major index."""
    if key.dtype != UINT32:
        raise Error(f"a random key must be uint32, not {key.dtype}")
    return Expr("uniform", (key,), FLOAT)


def _of_one_dtype(name: str, operands: Sequence[Expr | float]) -> tuple[Expr, ...]:
    dtypes = [x.dtype for x in operands if isinstance(x, Expr)] or [FLOAT]
    if any(dtype != dtypes[0] for dtype in dtypes):
        raise Error(f"{name} got {' and '.join(map(str, dtypes))}; cast one, since nothing is promoted")
    return tuple(x if isinstance(x, Expr) else literal(x, dtypes[0]) for x in operands)
