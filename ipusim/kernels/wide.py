"""Watch the 64-bit values inside an element-wise kernel. A real IPU would hold them in 32 bits."""

import warnings
from collections.abc import Sequence
from functools import lru_cache, partial, reduce

import numpy as np

from ipusim.dtypes import BOOL, FLOAT, Array, DType, Shape
from ipusim.errors import SimulationWarning
from ipusim.kernels.elementwise import bind_map
from ipusim.kernels.expr import Expr, apply, integer_range
from ipusim.kernels.numerics import Launch, Numerics


def narrow_range(dtype: DType) -> tuple[float, float]:
    """Of the 32-bit type that stands for a 64-bit one."""
    largest = float(np.finfo(FLOAT).max)
    return (-largest, largest) if dtype.kind == "f" else integer_range(np.dtype(f"{dtype.kind}4"))


def watched(launch: Launch, expression: Expr, shape: Shape, inputs: Sequence[Array]) -> Launch:
    """The launch of `expression`, after a warning if an input or a term of it would not fit."""
    if (too_wide := _too_wide(expression)) is None:
        return launch

    def check_and_launch(seed: int) -> None:
        found = np.empty(shape, BOOL)
        bind_map(too_wide, found, inputs, Numerics())(seed)
        if found.any():
            message = "an intermediate value does not fit the 32 bits of a real IPU; it is computed in 64"
            warnings.warn(message, SimulationWarning, stacklevel=1)
        launch(seed)

    return check_and_launch


@lru_cache(1024)
def _too_wide(root: Expr) -> Expr | None:
    """The result is left to whatever reads it."""
    terms = [x for x in root.nodes() if x.dtype.itemsize == 8 and x is not root and x.op != "literal"]
    return reduce(partial(apply, "bitwise_or"), map(_beyond, terms)) if terms else None


def _beyond(x: Expr) -> Expr:
    low, high = narrow_range(x.dtype)
    beyond = apply("bitwise_or", apply("less", x, low), apply("greater", x, high))
    if x.dtype.kind != "f":
        return beyond
    return apply("bitwise_and", beyond, apply("less", apply("absolute", x), np.inf))
