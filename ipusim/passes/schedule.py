"""Put the nodes in the order in which they run.

Programs are listed one after another. Contexts run so, and so do the stages of a pipeline, each with its
copies last. Within those, the next of the nodes that are ready is chosen by three rules, each breaking the
ties of the one before:

1. The highest `Settings.priority`.
2. One that frees at least as many bytes as it takes, since waiting can gain nothing.
3. The one that is due first. That is its place in the model, except that a node whose result is no smaller
   than its operands is due only when its first reader is.
"""

import heapq
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import chain

from ipusim import ops
from ipusim.ir import RUN_ORDER, Context, Graph, Node, Value, aliases
from ipusim.passes.state.update import update_state


def schedule(graph: Graph) -> None:
    update_state(graph)
    nodes = graph.sorted()
    memory = _Memory(graph, nodes)
    successors = {node: node.successors() for node in nodes}
    due = _due_places(nodes, successors, memory)
    place = {node: index for index, node in enumerate(nodes)}
    programs = {name: number for number, name in enumerate(graph.programs)}
    waiting = Counter(chain.from_iterable(successors.values()))
    ready: list[tuple[int, int, int, bool, float, bool, int, int]] = []
    order: dict[Node, None] = {}

    def offer(candidates: Iterable[Node]) -> None:
        for node in candidates:
            if not waiting.get(node):
                terms = -node.settings.priority, not memory.shrinks(node), due[node], place[node]
                heapq.heappush(ready, (programs.get(node.settings.program, 0), *_section(node), *terms))

    offer(nodes)
    while ready:
        if (node := nodes[heapq.heappop(ready)[-1]]) in order:
            continue  # it was offered again, on better terms
        order[node] = None
        offer(memory.run(node))
        for successor in successors[node]:
            waiting[successor] -= 1
        offer(successors[node])
    graph.arrange(list(order))


def _section(node: Node) -> tuple[int, int, bool]:
    context, stage = node.settings.context, node.settings.stage
    if stage is None or context is not Context.NORMAL:
        return RUN_ORDER.index(context), -1, False
    return RUN_ORDER.index(context), stage, isinstance(node.op, ops.IpuCopy)


class _Memory:
    """Which temporaries each node takes and frees. A view or an overwrite shares its operand's storage."""

    def __init__(self, graph: Graph, nodes: list[Node]) -> None:
        self._reads: dict[Node, dict[Value, int]] = {}  # the temporaries, with their bytes
        self._readers: dict[Value, dict[Node, None]] = {}  # those that have yet to run
        self.taken = dict.fromkeys(nodes, 0)
        temporaries: dict[Value, tuple[Value, int]] = {}  # the owner of each that is one, and its bytes
        for node in nodes:
            self._reads[node] = dict([temporaries[x] for x in node.inputs if x in temporaries])
            for x in self._reads[node]:
                self._readers[x][node] = None
            for y in node.outputs:
                if (owner := aliases.owner(y)) in temporaries:
                    temporaries[y] = temporaries[owner]
                elif owner is y and not isinstance(node.op, ops.Stash):
                    temporaries[y], self._readers[y] = (y, size := y.type.bytes), {}
                    self.taken[node] += size
        remote = [x for x in graph.values.values() if x.is_remote]
        self._loading = {node for x in remote for node in aliases.writers(x)}
        self._returned = {aliases.owner(y) for y in graph.outputs.values()}
        self._freed = dict.fromkeys(nodes, 0)  # the bytes that a node would free if it ran now
        for x in self._readers:
            self._credit_last_reader(x)

    def read_bytes(self, node: Node) -> int:
        return sum(self._reads[node].values())

    def shrinks(self, node: Node) -> bool:
        """A view of a weight takes nothing, but gains nothing either, so it waits for its reader."""
        if node in self._loading:  # it updates a remote tensor, so waits for others that share the load
            return self._freed[node] > self.taken[node]
        return (
            bool(self._reads[node] or node.overwrites is not None) and self._freed[node] >= self.taken[node]
        )

    def run(self, node: Node) -> list[Node]:
        """Returns the nodes that are now the last to read something."""
        last_readers = []
        for x in self._reads[node]:
            del self._readers[x][node]
            if last := self._credit_last_reader(x):
                last_readers.append(last)
        return last_readers

    def _credit_last_reader(self, x: Value) -> Node | None:
        if len(self._readers[x]) != 1 or x in self._returned:
            return None
        [last] = self._readers[x]
        self._freed[last] += self._reads[last][x]
        return last


def _due_places(
    nodes: list[Node], successors: Mapping[Node, Iterable[Node]], memory: _Memory
) -> dict[Node, int]:
    due: dict[Node, int] = {}
    for place, node in reversed(list(enumerate(nodes))):
        can_wait = node.op.is_view or memory.taken[node] >= memory.read_bytes(node)
        due[node] = min(map(due.__getitem__, successors[node]), default=place) if can_wait else place
    return due
