"""The gradients of loops and branches.

Each region is differentiated by itself, and then parted again. Its forward half also returns the residuals:
the values that its backward half reads.

    If      the same If, whose branches are the backward halves
    Scan    a scan the other way, over the stacked residuals
    While   a while loop that counts the trips back down. Where nothing bounds the stacks, it works out each
            trip's residuals afresh from the start, which takes time in the square of the trips
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from ipusim import ops
from ipusim.dtypes import FLOAT, INT32, is_float
from ipusim.ir import Builder, Graph, Node, Role, Value
from ipusim.ir.walks import ancestors
from ipusim.ops.elementwise import mapped
from ipusim.ops.scopes import OpenIf, OpenLoop, time_inside
from ipusim.ops.views import zeros
from ipusim.passes.regions.copying import Copier
from ipusim.passes.training.sums import add_part

Choice: TypeAlias = Callable[[Node], bool]

_LONGEST_STACK = 4096  # a while loop's limit beyond this is taken for a mere safeguard


class Method(NamedTuple):
    differentiate: Callable[
        [Graph, Mapping[Value, Value], Collection[Value], Choice | None], dict[Value, Value]
    ]
    """Autodiff itself, for the inside of a region."""
    is_recomputed: Choice | None
    """The nodes that the options have run again in the backward half, beside those that the model marks."""


def region_gradients(
    b: Builder,
    node: Node,
    dys: Sequence[Value | None],
    needed: Collection[Value],
    method: Method,
) -> Sequence[Value | None]:
    """As `Op.grad`. It also replaces the node, and leaves both halves open."""
    if isinstance(node.op, ops.Loop):
        return _LoopGradient(b, node, node.op, dys, needed, method).build()
    return _if_gradients(b, node, dys, needed, method)


class _Joint:
    """A copy of a region, with the gradients of `wanted` parameters from those of `seeded` results."""

    def __init__(
        self,
        b: Builder,
        region: Graph,
        seeded: Collection[int],
        wanted: Collection[int],
        method: Method,
    ) -> None:
        own = Builder(Graph(region.name))
        self.parameters = [own.input(x.name, x.type) for x in region.inputs]
        self.results = Copier(own, zip(region.inputs, self.parameters, strict=True)).copy(
            region.outputs.values()
        )
        self.seeds = {index: own.input("seed", self.results[index].type) for index in seeded}
        adder = replace(b, graph=own.graph).with_settings(stage=None)
        totals: dict[Value, Value] = {}
        for index, seed in self.seeds.items():  # one value may be several results
            y = self.results[index]
            totals[y] = adder(ops.Add(), totals[y], seed) if y in totals else seed
        found = method.differentiate(
            own.graph, totals, [self.parameters[index] for index in wanted], method.is_recomputed
        )
        self.gradients = {index: found[x] for index in wanted if (x := self.parameters[index]) in found}
        self._graph, chosen = own.graph, method.is_recomputed
        self.recomputed = {
            node
            for node in own.graph
            if node.settings.recompute or (node.settings.recompute is None and chosen and chosen(node))
        }

    def residuals(self, changing: Collection[Value] = (), invariant: Collection[Value] = ()) -> list[Value]:
        """What the gradients read of the forward half, but for what is as well made again.

        `changing` parameters are gone by then, and the others are not.
        """
        constants = self._graph.with_role(Role.CONSTANT)
        invariant, at_hand = {*invariant, *constants}, {*self._graph.inputs, *constants} - {*changing}
        for node in self._graph.sorted():
            if invariant.issuperset(node.inputs):
                invariant.update(node.outputs)
                at_hand.update(node.outputs)
            elif node.op.is_view and at_hand.issuperset(node.inputs):
                at_hand.add(node.output)

        def is_kept(x: Value) -> bool:
            if x in at_hand or not (node := x.producer):
                return x not in at_hand
            is_whole_view = node.op.is_view and not isinstance(node.op, ops.Slice)
            return not (node.settings.backward or node in self.recomputed or is_whole_view)

        wanted = list(self.gradients.values())
        read = (*wanted, *(x for node in ancestors(wanted, is_kept) for x in node.inputs))
        return list(filter(is_kept, dict.fromkeys(read)))


def _if_gradients(
    b: Builder,
    node: Node,
    dys: Sequence[Value | None],
    needed: Collection[Value],
    method: Method,
) -> list[Value | None]:
    predicate, *captured = node.inputs
    seeds = {index: dy for index, dy in enumerate(dys) if dy}
    wanted = [index for index, x in enumerate(captured) if x in needed]
    joints = [_Joint(b, region, seeds, wanted, method) for region in node.op.regions()]
    if not (found := [index for index in wanted if any(index in each.gradients for each in joints)]):
        return [None] * len(node.inputs)

    # Each branch fills its own residuals, and leaves zeros in the other's.
    extra = [(joint, x) for joint in joints for x in joint.residuals() if x not in joint.results]
    forward, results = OpenIf(_in_place_of(b, node), predicate), []
    for inside, joint in zip(forward.branches, joints, strict=True):
        copier = Copier(inside, zip(joint.parameters, captured, strict=True))
        results.append(copier.copy(joint.results))
        results[-1] += (
            copier.copy([x])[0] if owner is joint else zeros(inside, x.type) for owner, x in extra
        )
    outputs = forward.end(results[0], results[1], node.outputs)
    b.graph.erase(node)

    backward, results = OpenIf(b, predicate), []
    saved = [(x, y) for (_, x), y in zip(extra, outputs[len(node.outputs) :], strict=True)]
    for inside, joint in zip(backward.branches, joints, strict=True):
        given = [
            *zip(joint.results, outputs, strict=False),
            *saved,
            *zip(joint.parameters, captured, strict=True),
        ]
        copier = Copier(inside, [*given, *((joint.seeds[index], dy) for index, dy in seeds.items())])
        own = dict(zip(joint.gradients, copier.copy(joint.gradients.values()), strict=True))
        results.append([own.get(index) or zeros(inside, captured[index].type) for index in found])
    gradients = dict(zip(found, backward.end(results[0], results[1]), strict=True))
    return [None, *map(gradients.get, range(len(captured)))]


class _LoopGradient:
    """Indices count the operands, so the body's parameter for operand i is i + 1."""

    def __init__(
        self,
        b: Builder,
        node: Node,
        op: ops.Loop,
        dys: Sequence[Value | None],
        needed: Collection[Value],
        method: Method,
    ) -> None:
        self._b, self._node, self._op, self._dys = b, node, op, dys
        self._first_captured = op.carried + op.scanned
        wanted, seeded = _on_the_way(op, [x in needed for x in node.inputs], [dy is not None for dy in dys])
        self._carried = [index for index in wanted if index < op.carried]
        self._joint = _Joint(b, op.body, seeded, [index + 1 for index in wanted], method)
        self._gradients = {index - 1: gradient for index, gradient in self._joint.gradients.items()}
        self._trip, *self._parameters = self._joint.parameters
        self._captured = list(zip(self._parameters, node.inputs, strict=True))[self._first_captured :]

    def build(self) -> list[Value | None]:
        if not self._gradients:
            return [None] * len(self._node.inputs)
        gradients = self._of_scan(self._op) if isinstance(self._op, ops.Scan) else self._of_while()
        self._b.graph.erase(self._node)
        return list(map(gradients.get, range(len(self._node.inputs))))

    def _of_scan(self, op: ops.Scan) -> dict[int, Value]:
        stacks, _ = self._forward(self._residuals())
        loop = OpenLoop(self._b)
        given = [(self._trip, loop.trip), *((x, loop.scan(rows)) for x, rows in stacks.items())]
        given += ((seed, loop.scan(dy)) for seed, dy in self._stacked_seeds())

        # A weight's gradient is a sum of one product for each trip, which is one product of the stacks.
        # That is faster, but stacks the factors, which is what recomputation is meant to spare.
        products = {
            i: found
            for i, x in self._gradients.items()
            if i >= self._first_captured and not self._joint.recomputed and (found := _product(x))
        }
        scanned = {i: x for i, x in self._gradients.items() if op.carried <= i < self._first_captured}
        factors = (x for _, *pair in products.values() for x in pair)
        rows = [x for x in dict.fromkeys([*scanned.values(), *factors]) if x not in stacks]
        summed = [i for i in self._gradients if i >= self._first_captured and i not in products]
        copier, nexts = self._backward_trip(loop, given, summed)
        outputs = loop.end_scan([*nexts, *copier.copy(rows)], op.length, not op.reverse)

        stacks |= zip(rows, outputs[len(nexts) :], strict=True)
        gradients = self._totals(outputs, summed) | {index: stacks[x] for index, x in scanned.items()}
        for index, (product, *pair) in products.items():
            b = replace(self._b.like(product), position=None).with_settings(stage=self._b.settings.stage)
            left, right = (
                b(ops.Reshape((op.length * x.shape[0], x.shape[1])), time_inside(b, stacks[x])) for x in pair
            )
            whole = b(product.op, b(ops.Transpose((1, 0)), left), right)
            [gradients[index]] = Copier(b, [(product.output, whole)]).copy([self._gradients[index]])
        return gradients

    def _of_while(self) -> dict[int, Value]:
        op, b = self._op, self._b
        assert isinstance(op, ops.While)
        is_bounded = op.length is not None and op.length <= _LONGEST_STACK
        stacks, (*_, count) = self._forward(self._residuals() if is_bounded else [])
        loop = OpenLoop(b)
        trip = mapped(loop.b, lambda count, done: count - 1 - done, count, loop.trip)
        if is_bounded:
            given = [(x, loop.b(ops.Row(), rows, trip)) for x, rows in stacks.items()]
        else:
            given = list(zip(self._parameters, self._state_before(loop.b, trip, op.trips // 2), strict=False))
        given += ((seed, loop.b(ops.Row(), dy, trip)) for seed, dy in self._stacked_seeds())
        summed = [index for index in self._gradients if index >= self._first_captured]
        _, nexts = self._backward_trip(loop, [(self._trip, trip), *given], summed)
        first, again = b(ops.Greater(), count, 0), loop.b(ops.Greater(), trip, 0)
        return self._totals(loop.end_while(first, again, nexts, op.length, op.trips), summed)

    def _stacked_seeds(self) -> list[tuple[Value, Value]]:
        """The seed of each row that has one, with the gradient of its whole stack."""
        seeds = self._joint.seeds.items()
        return [(seed, dy) for index, seed in seeds if index >= self._op.carried and (dy := self._dys[index])]

    def _residuals(self) -> list[Value]:
        return self._joint.residuals(self._parameters[: self._op.carried], [x for x, _ in self._captured])

    def _forward(self, residuals: list[Value]) -> tuple[dict[Value, Value], list[Value]]:
        """Build the node again. Returns the stacks, by their values in the body, and what it carries.

        A while loop also carries the number of its trips, last.
        """
        op, node, joint = self._op, self._node, self._joint
        outside = _in_place_of(self._b, node)
        loop = OpenLoop(outside)
        inputs = node.inputs[op.carried : self._first_captured]
        own = [loop.trip, *map(loop.carry, node.inputs[: op.carried]), *map(loop.scan, inputs)]
        copier = Copier(loop.b, [*zip(joint.parameters, own, strict=False), *self._captured])
        rows = joint.results[op.carried :]
        rows += [x for x in residuals if x not in rows]
        nexts, taken = copier.copy(joint.results[: op.carried]), list[str | Value](node.outputs)
        if isinstance(op, ops.While):
            nexts.append(loop.b(ops.Add(), loop.carry(outside.constant(0, INT32)), 1))
            taken.insert(op.carried, f"{node.name}/trips")
        outputs = loop.end_like(op, [*nexts, *copier.copy(rows)], taken)
        stacks = dict(zip(rows, outputs[len(nexts) :], strict=True))
        stacks |= zip(self._parameters[op.carried :], inputs, strict=False)
        return stacks, outputs[: len(nexts)]

    def _state_before(self, b: Builder, trip: Value, charged: int) -> list[Value]:
        """The carried values as that trip found them, by running the trips before it again."""
        loop = OpenLoop(b)
        own = [loop.trip, *map(loop.carry, self._node.inputs[: self._op.carried])]
        copier = Copier(loop.b, [*zip(self._joint.parameters, own, strict=False), *self._captured])
        again = mapped(loop.b, lambda done, trips: done + 1 < trips, loop.trip, trip)
        return loop.end_while(
            b(ops.Greater(), trip, 0), again, copier.copy(self._joint.results), None, charged
        )

    def _backward_trip(
        self, loop: OpenLoop[Builder], given: list[tuple[Value, Value]], summed: list[int]
    ) -> tuple[Copier, list[Value]]:
        """The loop carries the gradients of the carried values, and then the sums for the captured ones."""
        b, inputs = self._b, self._node.inputs
        for index in self._carried:
            last = self._dys[index] or zeros(b, inputs[index].type)
            given = [*given, (self._joint.seeds[index], loop.carry(last))]
        copier = Copier(loop.b, [*given, *self._captured])
        nexts = []
        for index in self._carried:
            gradient = self._gradients.get(index)
            nexts += copier.copy([gradient]) if gradient else [zeros(loop.b, inputs[index].type)]
        for index, part in zip(summed, copier.copy(self._gradients[index] for index in summed), strict=True):
            there = loop.b.with_settings(ipu=self._node.input_ipu(index))
            if part.dtype.itemsize < FLOAT.itemsize:  # a sum of many trips in half would stop growing
                part = there(ops.Cast(FLOAT), part)
            nexts.append(add_part(there, loop.carry(zeros(b, part.type)), part))
        return copier, nexts

    def _totals(self, outputs: Sequence[Value], summed: list[int]) -> dict[int, Value]:
        gradients = dict(zip([*self._carried, *summed], outputs, strict=False))
        for index in summed:
            if gradients[index].dtype != (dtype := self._node.inputs[index].dtype):
                there = self._b.with_settings(ipu=self._node.input_ipu(index))
                gradients[index] = there(ops.Cast(dtype), gradients[index])
        return gradients


def _in_place_of(b: Builder, node: Node) -> Builder:
    return Builder(b.graph, added_by=node.origin.added_by).like(node)


def _on_the_way(op: ops.Loop, is_needed: list[bool], is_seeded: list[bool]) -> tuple[list[int], list[int]]:
    """The operands and the results that lie between a weight and the loss, over any number of trips."""
    sources = [_sources(op, y) for y in op.body.outputs.values()]
    varying = {index for index, flag in enumerate(is_needed) if flag}
    while more := {i for i in range(op.carried) if i not in varying and not varying.isdisjoint(sources[i])}:
        varying |= more
    seeded = {index for index, flag in enumerate(is_seeded) if flag}
    while more := {i for index in seeded for i in sources[index] if i < op.carried} - seeded:
        seeded |= more
    wanted = [index for index in sorted(varying) if index >= op.carried or index in seeded]
    return wanted, [index for index in sorted(seeded) if index >= op.carried or index in varying]


def _sources(op: ops.Loop, result: Value) -> set[int]:
    """The operands from whose parameters a gradient can come to this result within one trip."""

    def stops(x: Value) -> bool:
        return not is_float(x.dtype) or (x.producer is not None and isinstance(x.producer.op, ops.Detach))

    reached = {result, *(x for node in ancestors([result], stops) for x in node.inputs)}
    return {index for index, x in enumerate(op.parameters) if x in reached and is_float(x.dtype)}


def _product(gradient: Value) -> tuple[Node, Value, Value] | None:
    """The node, x and y, if the gradient is some arrangement of the product of x's transpose and y."""
    node = gradient.producer
    while node and isinstance(node.op, ops.Reshape | ops.Transpose):
        node = node.inputs[0].producer
    match node:
        case Node(op=ops.MatMul(), inputs=[Value(producer=Node(op=ops.Transpose((1, 0)), inputs=[x])), y]):
            return (node, x, y) if y.type.rank == 2 else None
    return None
