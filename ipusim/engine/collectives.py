"""The steps that all replicas take together."""

from collections.abc import Callable, Sequence

import numpy as np

from ipusim.dtypes import Array
from ipusim.engine import shards
from ipusim.engine.memory import Memory
from ipusim.engine.traps import check_results
from ipusim.kernels.numerics import Numerics
from ipusim.kernels.reduce import bind_reduce
from ipusim.tile.program import AllGather, AllReduce, Collective, ReduceScatter, accesses


def run_collective(
    step: Collective,
    memories: Sequence[Memory],
    numerics: Numerics,
    next_seed: Callable[[], int],
    traps: bool,
) -> None:
    tensors = [tensor for tensor, _ in accesses(step)]
    source, destination, count = tensors[0], tensors[-1], len(memories)
    held = [memory.read(source) for memory in memories]

    def reduced(mean: bool) -> Array:
        terms = np.stack(held)
        total = np.empty_like(terms[:1])
        bind_reduce("add", total, terms, numerics, scale=1 / count if mean else 1)(next_seed())
        if traps:
            check_results([total], held)
        return total[0, ...]

    match step:
        case AllReduce(op=op):
            results = [reduced(op == "mean")] * count
        case ReduceScatter(op="local"):
            results = [shards.split(whole, count)[replica] for replica, whole in enumerate(held)]
        case ReduceScatter(op=op):
            results = list(shards.split(reduced(op == "mean"), count))
        case AllGather():
            results = [shards.join(held, destination.shape)] * count
    for memory, result in zip(memories, results, strict=True):
        memory.write(destination, result)
