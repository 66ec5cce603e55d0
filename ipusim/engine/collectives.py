"""The steps that a group of replicas takes together."""

from collections.abc import Callable, Sequence

import numpy as np

from ipusim.dtypes import Array
from ipusim.engine import shards
from ipusim.engine.memory import Memory
from ipusim.engine.shares import Shares
from ipusim.engine.tiles import TileMemory
from ipusim.engine.traps import check_results
from ipusim.kernels.numerics import Numerics
from ipusim.kernels.reduce import bind_reduce
from ipusim.tile.program import AllGather, AllReduce, Collective, ReduceScatter, accesses


class BoundCollective:
    """Both modes add the terms in the order of the replicas and round once, so their bits are equal."""

    def __init__(self, step: Collective, group: Sequence[Memory], numerics: Numerics) -> None:
        self._step, self._group, self._numerics = step, group, numerics
        tensors = [tensor for tensor, _ in accesses(step)]
        self._source, self._destination = tensors[0], tensors[-1]
        tiled = [memory for memory in group if isinstance(memory, TileMemory)]
        self._shares = Shares(step, tiled) if tiled and self._source.size else None

    def run(self, next_seed: Callable[[], int], traps: bool) -> None:
        def reduced(terms: Array, op: str) -> Array:
            total, scale = np.empty_like(terms[:1]), 1 / len(terms) if op == "mean" else 1
            bind_reduce("add", total, terms, self._numerics, scale=scale)(next_seed())
            if traps:
                check_results([total], [terms])
            return total[0, ...]

        if self._shares:
            self._by_shares(self._shares, reduced)
        else:
            self._whole(reduced)

    def _by_shares(self, shares: Shares, reduced: Callable[[Array, str], Array]) -> None:
        match self._step:
            case AllReduce(op=op):
                shares.keep(reduced(shares.scatter(), op))
                shares.gather()
            case ReduceScatter(op="local"):
                shares.keep_own()
            case ReduceScatter(op=op):
                shares.keep(reduced(shares.scatter(), op))
            case AllGather():
                shares.gather()

    def _whole(self, reduced: Callable[[Array, str], Array]) -> None:
        held, count = [memory.read(self._source) for memory in self._group], len(self._group)
        match self._step:
            case AllReduce(op=op):
                results = [reduced(np.stack(held), op)] * count
            case ReduceScatter(op="local"):
                results = [shards.split(whole, count)[replica] for replica, whole in enumerate(held)]
            case ReduceScatter(op=op):
                results = list(shards.split(reduced(np.stack(held), op), count))
            case AllGather():
                results = [shards.join(held, self._destination.shape)] * count
        for memory, result in zip(self._group, results, strict=True):
            memory.write(self._destination, result)
