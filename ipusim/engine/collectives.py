"""The steps that a group takes together."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ipusim.dtypes import FLOAT, Array
from ipusim.engine import shards
from ipusim.engine.memory import Memory
from ipusim.engine.rounds import Member, Reducer, Rounds
from ipusim.engine.tiles import TileMemory
from ipusim.engine.traps import check_results
from ipusim.kernels.numerics import Numerics
from ipusim.kernels.reduce import bind_reduce
from ipusim.tile.collective_traffic import collective_traffic
from ipusim.tile.graph import Graph
from ipusim.tile.program import Collective


class BoundCollective:
    """For one group. Whole-buffer mode rounds a sum once, and per-tile mode wherever it is added to."""

    def __init__(
        self, step: Collective, memories: Sequence[Memory], graph: Graph, numerics: Numerics
    ) -> None:
        """`memories` are those of the group's replicas or shards, or that of the one whose IPUs it is."""
        self._step, self._numerics = step, numerics
        self._members = [(memory, wholes, own) for memory in memories for wholes, own in step.by_member()]
        tiled = [Member(x, *tensors) for x, *tensors in self._members if isinstance(x, TileMemory)]
        self._rounds = None
        if tiled and any(x.size for x in step.wholes):
            phases = collective_traffic(step, graph.target, graph.system).phases
            self._rounds = Rounds(step, tiled, phases, graph.target.tiles)

    def run(self, seed: int, traps: bool) -> None:
        reduced = partial(self._reduced, seed, traps)
        if self._rounds:
            self._rounds.run(reduced)
        else:
            for index in range(len(self._members[0][1])):
                self._whole(index, reduced)

    def _reduced(self, seed: int, traps: bool, terms: Sequence[Array], weights: Sequence[int]) -> Array:
        """A mean stays one all the way, so that it cannot overflow."""
        stacked, scale = np.stack(terms), 1.0
        total = np.empty_like(stacked[:1])
        if self._step.op == "mean":
            scale = 1 / sum(weights)
            if max(weights) > 1:
                stacked = stacked * np.array(weights, np.promote_types(total.dtype, FLOAT))[:, None]
        bind_reduce(
            "maximum" if self._step.op == "max" else "add", total, stacked, self._numerics, scale=scale
        )(seed)
        if traps:
            check_results([total], [stacked])
        return total[0, ...]

    def _whole(self, index: int, reduced: Reducer) -> None:
        step, count = self._step, len(self._members)
        wholes = [(memory, tensors[index]) for memory, tensors, _ in self._members]
        parts = [(memory, tensors[index]) for memory, _, tensors in self._members if tensors]
        held = [memory.read(x) for memory, x in (parts if step.kind == "all-gather" else wholes)]
        if step.kind == "all-gather":
            results = [shards.join(held, wholes[0][1].shape)] * count
        elif step.op == "local":
            results = [shards.split(whole, count)[member] for member, whole in enumerate(held)]
        else:
            total = reduced(held, [1] * count)
            results = list(shards.split(total, count)) if parts else [total] * count
        for (memory, y), result in zip(
            parts if step.kind == "reduce-scatter" else wholes, results, strict=True
        ):
            memory.write(y, result.reshape(y.shape))
