"""Inputs that become constants."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from ipusim.dtypes import Array
from ipusim.engine.arrays import as_dtype
from ipusim.errors import Error, unknown
from ipusim.ir import Data, Graph, Role


def fix_inputs(graph: Graph, fixed: Mapping[str, Array]) -> None:
    """A single number fills its input. None of them is an initialiser, so none is trained or saved."""
    inputs = {x.name: x for x in graph.inputs}
    for name, given in fixed.items():
        if name not in inputs:
            raise unknown("input to fix", name, inputs)
        x = inputs[name]
        contents = as_dtype(f"the fixed input {name!r}", given, x.dtype)
        if contents.shape != x.shape:
            if contents.size != 1:
                raise Error(
                    f"the input {name!r} has the shape {list(x.shape)}, so it cannot be fixed to "
                    f"{list(contents.shape)} values; give that shape, or one number for every element"
                )
            contents = contents.reshape(())
        x.role, x.data = Role.CONSTANT, Data(partial(np.full, x.shape, contents, x.dtype))
