"""Stream images as bytes, and cast them on the device."""

from collections.abc import Callable, Collection

import numpy as np

from ipusim import ops
from ipusim.dtypes import Array, is_float
from ipusim.errors import Error, unknown
from ipusim.ir import Builder, Graph

Sampler = Callable[[np.random.Generator], dict[str, Array]]


def take_as_uint8(graph: Graph, names: Collection[str]) -> None:
    inputs = {x.name: x for x in graph.inputs}
    for name in dict.fromkeys(names):
        if name not in inputs:
            raise unknown("input for uint8_inputs", name, inputs)
        if not is_float((x := inputs[name]).dtype) or graph.is_output(x):
            raise Error(f"uint8_inputs is for floating-point inputs that are not returned, unlike {x}")
        readers, dtype = list(x.consumers), x.dtype
        x.type = x.type.with_dtype(np.dtype(np.uint8))
        if readers:
            b = (
                Builder(graph, added_by="Uint8Inputs")
                .like(readers[0], f"{name}/cast")
                .with_settings(scope=None)
            )
            graph.redirect(readers, x, b(ops.Cast(dtype), x))


def with_random_bytes(sampler: Sampler | None, graph: Graph, names: Collection[str]) -> Sampler:
    def sample(random: np.random.Generator) -> dict[str, Array]:
        pixels = {name: random.integers(256, size=graph.value(name).shape, dtype=np.uint8) for name in names}
        return (sampler(random) if sampler else {}) | pixels

    return sample
