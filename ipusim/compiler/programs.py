"""Join several models into one, whose programs share their weights and their state."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence

from ipusim import ops
from ipusim.compiler.model import Model
from ipusim.compiler.options import Options
from ipusim.errors import Error
from ipusim.ir import Graph, Node, Role, Value
from ipusim.passes.multi.placement import streamed_nodes
from ipusim.passes.prune import prune
from ipusim.passes.state.declare import keep_as_state


def joined(models: Mapping[str, Model]) -> Model:
    """Each model becomes the program of that name. The first decides the layouts of what they share.

    Initialisers with one name, type and contents are one tensor, and so is state with one name. The inputs
    and outputs of the program p are named `p/NAME`.
    """
    if not models:
        raise Error("there is no model to join")
    first = next(iter(models.values()))
    graph = Graph(first.graph.name)
    graph.programs = tuple(models)
    stored: dict[str, Value] = {}
    leading, *others = (_add(graph, name, _with_assigns(model), stored) for name, model in models.items())
    weights = _weights_read(graph)
    for nodes in others:
        _align(nodes, leading, weights)
    return Model(graph, name=first.title)


def check_programs(graph: Graph, options: Options) -> None:
    for name in ("optimizer", "loss", "pipeline", "state"):
        if getattr(options, name):
            raise Error(f"a model of several programs does not take {name}")
    if drawing := [node for node in graph if isinstance(node.op, ops.RandomKey)]:
        raise Error(f"{drawing[0].name!r} is random, which a model of several programs cannot be")


def _with_assigns(model: Model) -> Graph:
    graph = model.copy().graph
    for name, output in model.state.items():
        keep_as_state(graph, graph.values[name], graph.outputs[output])
    graph.outputs = {name: y for name, y in graph.outputs.items() if name not in model.state.values()}
    prune(graph)
    return graph


def _add(graph: Graph, program: str, own: Graph, stored: dict[str, Value]) -> list[Node]:
    values: dict[Value, Value] = {}
    for x in own.values.values():
        is_shared = x.initializer or x.is_state
        if is_shared and x.name in stored and _are_one(x, stored[x.name]):
            y = values[x] = stored[x.name]
            if x.is_state:  # the earlier programs may only read it
                y.role, y.is_state = x.role, True
            continue
        name = x.name if x.data else f"{program}/{x.name}"
        y = values[x] = graph.add_value(name, x.type, x.role, x.data)
        y.initializer, y.stored_as, y.is_state = x.initializer, x.stored_as, x.is_state
        if is_shared:
            stored.setdefault(x.name, y)
    graph.places = own.places | graph.places
    graph.outputs |= {f"{program}/{name}": values[y] for name, y in own.outputs.items()}
    return [
        graph.add_node(
            node.op,
            [values[x] for x in node.inputs],
            [values[y] for y in node.outputs],
            node.origin,
            node.settings.but(program=program),
        )
        for node in own.sorted()
    ]


def _are_one(x: Value, other: Value) -> bool:
    if x.is_state or other.is_state:
        if x.type != other.type:
            raise Error(f"the state {x.name!r} is {other.type} in one program, and {x.type} in another")
        return True
    own, theirs = x.known(), other.known()
    return x.type == other.type and (own is None or theirs is None or own.tobytes() == theirs.tobytes())


def _weights_read(graph: Graph) -> dict[Node, Hashable]:
    """For each node that applies weights to data: which ones, and how many nodes have done so before."""
    streamed = set(streamed_nodes(graph))
    behind = {x: frozenset([x]) for x in graph.with_role(Role.CONSTANT) if x.initializer}
    uses: Counter[Hashable] = Counter()
    read: dict[Node, Hashable] = {}
    for node in graph:
        if not (weights := frozenset[Value]().union(*(behind.get(x, ()) for x in node.inputs))):
            continue
        if node in streamed:
            read[node] = weights, uses[weights, node.settings.program]
            uses[weights, node.settings.program] += 1
        else:
            behind |= dict.fromkeys(node.outputs, weights)
    return read


def _align(nodes: Sequence[Node], leading: Sequence[Node], weights: Mapping[Node, Hashable]) -> None:
    """Give each node the position of its counterpart in the first program, so that one split serves both.

    The readers of a weight pair up for certain. Between them, nodes pair up by name.
    """
    by_weights = {weights[node]: node.position for node in leading if node in weights}
    certain = {node: by_weights[weights[node]] for node in nodes if weights.get(node) in by_weights}
    by_name: dict[str, list[int]] = {}
    for node in leading:
        by_name.setdefault(node.name, []).append(node.position)
    bounds, bound = {}, len(leading)
    for node in reversed(nodes):
        bounds[node] = bound = certain.get(node, bound)
    position = 0
    for node in nodes:
        namesakes = (each for each in by_name.get(node.name, ()) if position <= each <= bounds[node])
        node.position = position = certain[node] if node in certain else next(namesakes, position)
