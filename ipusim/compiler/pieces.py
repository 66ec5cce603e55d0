"""A forward graph's chain of pieces, and which piece each step and variable of its profile works for."""

from __future__ import annotations

from collections.abc import Collection

from ipusim import ops
from ipusim.ir import Node, Role
from ipusim.origin import Origin
from ipusim.passes.multi.chain import Chain


class Pieces:
    """It keeps names and numbers, so it still holds once later passes have changed the graph."""

    def __init__(self, chain: Chain) -> None:
        self.chain, graph = chain, chain.graph
        self.forward_names = {node.name for node in graph}
        nodes = graph.sorted()
        self._numbers = {name: chain.piece[x] for x in nodes for name in (x.name, *x.origin.sources)}
        self._streams = {x.name: chain.first_piece(x) for x in graph.inputs}
        self._streams |= {name: chain.first_piece(y) for name, y in graph.outputs.items() if y.producer}

        sharers = (readers for x, readers in chain.readers.items() if x.role is Role.VARIABLE)
        groups = [*(_serializable([node]) for node in chain.streamed), *map(_serializable, sharers)]
        self.serializable = {name: group for group in groups for name in group}
        """Each matmul and gather, with all that read the same weight."""

    def of(self, origin: Origin) -> int | None:
        """The piece that a step or a variable works for."""
        numbers = [self._numbers[name] for name in origin.sources if name in self._numbers]
        return max(numbers) if numbers else self._streams.get(origin.name, self._numbers.get(origin.name))


def _serializable(nodes: Collection[Node]) -> list[str]:
    chosen = (node for node in nodes if isinstance(node.op, ops.MatMul | ops.QuantizedMatMul | ops.Gather))
    return [
        each.name if each.name in each.origin.sources else each.origin.sources[-1]
        for each in chosen
        if each.origin.sources
    ]
