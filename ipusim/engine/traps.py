"""Floating-point exceptions. An infinity or a NaN that a step only passes on, as of a mask, raises none."""

from collections.abc import Callable, Iterable

import numpy as np

from ipusim.dtypes import Array, is_float
from ipusim.errors import Error
from ipusim.tile.compute import Access
from ipusim.tile.program import Execute, accesses
from ipusim.tile.tensor import Tensor


def launch_checked(step: Execute, launch: Callable[[], None], read: Callable[[Tensor], Array]) -> None:
    floats = [(x, access) for x, access in accesses(step) if is_float(x.dtype)]
    operands = [read(x) for x, access in floats if Access.INPUT in access]
    operands += [np.array(family.codelet.literals(), float) for family in step.compute_set.families]
    launch()
    check_results([read(x) for x, access in floats if Access.OUTPUT in access], operands)


def check_results(results: Iterable[Array], operands: list[Array]) -> None:
    for y in results:
        if np.isnan(y).any() and not any(np.isnan(x).any() for x in operands):
            raise Error(f"floating-point exception: an overflow or an invalid operation made a {y.dtype} NaN")
        if np.isinf(y).any() and all(np.isfinite(x).all() for x in operands):
            raise Error(
                f"floating-point exception: an overflow or a division by zero made a {y.dtype} infinite"
            )
