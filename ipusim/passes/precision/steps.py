"""What each value is. A graph is taken apart into primitive steps, each with an estimate of its result.

An element-wise node gives a step for each operation of its expression, so a user's function is understood as
well as a built-in op. Any other node is one step.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from ipusim import ops
from ipusim.dtypes import (
    BFLOAT16,
    DOUBLE,
    FLOAT,
    HALF,
    LARGEST_HALF,
    SMALLEST_NORMAL_HALF,
    Array,
    DType,
    wide_dtype,
)
from ipusim.ir import Graph, Node, Role, Value
from ipusim.ir.walks import downstream
from ipusim.kernels.expr import Expr
from ipusim.ops.scopes import EndIf, EndLoop, Entry, Scope, enclosing, scope_of
from ipusim.passes.inspection import contents
from ipusim.passes.precision.spans import Span, exponent_of, function_span

CONVERTED = (HALF, BFLOAT16, FLOAT, DOUBLE)  # FP8 is a quantisation that the model chose, and stays
PERIODIC = ("sin", "cos", "tan")
SUMS = ("add", "subtract")
SCALINGS = ("multiply", "divide")
CHOICES = ("move", "cast", "where", "maximum", "minimum", "largest", "smallest")  # each result is an operand
ARITHMETIC = (*SUMS, *SCALINGS, *CHOICES, "negative", "absolute", "relu", "sum", "mean")

_FAINTEST = 2.0**-18  # half rounds a smaller number by up to 1% or more
_NEAR_ONE = 2.0**-9  # half rounds a smaller distance from 1 by up to an eighth or more
_BEYOND_USE = 1e38  # a product of such a number would overflow in float too

_KINDS = (
    (Entry | ops.View | ops.Gather | ops.GatherInRows | ops.Scatter, "move"),
    (ops.ScatterAdd | ops.ReduceMean | ops.AveragePool, "mean"),
    (ops.ReduceSum, "sum"),
    (ops.ReduceMax | ops.MaxPool | ops.TopK, "largest"),
    (ops.ReduceMin, "smallest"),
    (ops.PRODUCTS, "product"),
    (ops.LayerNormalization, "normalize"),
    (ops.Softmax, "softmax"),
)


@dataclass(eq=False, slots=True)
class Step:
    kind: str
    """An element-wise primitive; one of `_KINDS`; `statistic`; `opaque`; or for a leaf, `stored` or `fed`."""
    dtype: DType
    elements: int
    operands: tuple[Step, ...] = ()
    node: Node | None = None
    span: Span = field(default_factory=Span)
    constant: bool = False
    """It derives from constants and weights alone."""
    given: bool = True
    """It derives from inputs and constants with no layer between, so it is as exact as they are."""
    counted: bool = False
    """It derives from wide integers and constants alone, so its digits may all matter."""
    extreme: bool = False
    """A constant has put it outside the ordinary range, and nothing has brought it back yet."""
    least: float | None = None
    """Of a stored tensor that was inspected: its smallest magnitude but zero."""
    faint: bool = False
    """Of a stored tensor: some of its elements are too small for half."""

    @property
    def is_float(self) -> bool:
        return self.dtype in CONVERTED

    @property
    def floats(self) -> list[Step]:
        return [x for x in self.operands if x.is_float]

    @property
    def exponent(self) -> float | None:
        """If it raises its first operand to a fixed power."""
        match self.kind, self.operands:
            case "power", (_, Step(constant=True, span=(low, high))) if low == high:
                return high
            case "multiply", (a, b) if a is b:
                return 2.0
        return exponent_of(self.kind)

    @property
    def is_clipped(self) -> bool:
        """By a bound that half holds."""
        bounds = (x for x in self.operands if x.constant and x.span.size < LARGEST_HALF)
        return self.kind in ("maximum", "minimum") and any(bounds)

    @property
    def is_near_one(self) -> bool:
        """A stored number such as 1 - 1e-6, which is an epsilon by another name."""
        size, is_number = self.span.size, self.kind == "stored" and self.span.low == self.span.high
        return is_number and abs(size - 1) < _NEAR_ONE and float(np.float16(size)) != size

    @property
    def unmoved(self) -> Step:
        x = self
        while x.kind == "move" and len(x.floats) == 1:
            [x] = x.floats
        return x

    def partner(self, index: int) -> Step:
        return self.operands[1 - index]


class Steps:
    """In topological order."""

    def __init__(self, graph: Graph) -> None:
        self.order: list[Step] = []
        self.of: dict[Value, Step] = {}
        assigns = [
            node for node in graph if isinstance(node.op, ops.Assign) and node.output.dtype in CONVERTED
        ]
        self._add_nodes(graph.sorted())
        if assigns:
            self._go_on(graph, assigns)

    def _go_on(self, graph: Graph, assigns: list[Node]) -> None:
        """A second micro-batch, in which state may also hold what the first has left."""
        steps = {node.inputs[0]: tuple(map(self._of, node.inputs)) for node in assigns}
        for x, both in steps.items():
            self._carry(x, both)
        affected = downstream(node for x in steps for node in x.consumers)
        self._add_nodes([node for node in graph.sorted() if node in affected])

    def _add_nodes(self, nodes: list[Node]) -> None:
        inside: dict[Scope, list[Node]] = {}
        for node in nodes:
            has_floats = any(x.dtype in CONVERTED for x in (*node.inputs, *node.outputs))
            if has_floats and not isinstance(node.op, ops.Assign):
                if isinstance(node.op, EndLoop):
                    self._go_round(node, node.op, inside.get(node.op.scopes[0], []))
                self._add_node(node)
                for scope in enclosing(scope_of(node)):
                    inside.setdefault(scope, []).append(node)

    def _go_round(self, end: Node, op: EndLoop, body: list[Node]) -> None:
        """A second trip, on which the carried values are what the first has left."""
        parameters, results = op.split(end.inputs)
        for x, step in list(zip(parameters[1 : 1 + op.carried], map(self._of, results), strict=False)):
            self._carry(x, (step,))
        for node in body:
            self._add_node(node)

    def _carry(self, x: Value, steps: tuple[Step, ...]) -> None:
        self.of[x] = again = self._add(Step("move", x.dtype, x.type.size, steps, x.producer))
        if again.constant:  # a count or a schedule, whose rounding errors would pile up
            again.constant, again.counted = False, True

    def _add_end(self, node: Node, op: EndLoop | EndIf) -> None:
        one, other = op.split(node.inputs)
        for y, *results in zip(
            node.outputs, *([other] if isinstance(op, EndLoop) else [one, other]), strict=True
        ):
            self.of[y] = self._add(Step("move", y.dtype, y.type.size, tuple(map(self._of, results)), node))

    def _of(self, x: Value) -> Step:
        return self.of.get(x) or self._leaf(x)

    def _add_node(self, node: Node) -> None:
        if isinstance(node.op, EndLoop | EndIf):
            self._add_end(node, node.op)
            return
        operands = tuple(map(self._of, node.inputs))
        if isinstance(node.op, ops.Elementwise):
            self.of[node.output] = self._add_expression(node, node.op, operands)
            return
        other = "log_softmax" if is_softmax(node) else "opaque"
        kind = next((kind for family, kind in _KINDS if isinstance(node.op, family)), other)
        for index, y in enumerate(node.outputs):
            own = "statistic" if kind == "normalize" and index else kind
            self.of[y] = self._add(Step(own, y.dtype, y.type.size, operands, node))

    def _add_expression(self, node: Node, op: ops.Elementwise, operands: tuple[Step, ...]) -> Step:
        steps: dict[Expr, Step] = {}
        root = op.expression([x.dtype for x in operands])
        for each in root.nodes():
            if each.op == "input":
                steps[each] = operands[each.value]
            elif each.op == "literal":
                steps[each] = self._stored(each.dtype, 1, np.array(each.value))
            else:
                args = tuple(steps[arg] for arg in each.args)
                steps[each] = self._add(Step(each.op, each.dtype, max(x.elements for x in args), args, node))
        if root.args:
            return steps[root]
        return self._add(Step("move", root.dtype, node.output.type.size, (steps[root],), node))

    def _leaf(self, x: Value) -> Step:
        if x.data is None:  # a mask is in range once the host has narrowed it
            is_fed = x.role is Role.INPUT and not x.host_formula
            self.of[x] = self._add(Step("fed" if is_fed else "opaque", x.dtype, x.type.size))
        else:
            step = self.of[x] = self._stored(
                x.dtype, x.type.size, contents(x) if x.dtype in CONVERTED else None
            )
            if x.role is Role.VARIABLE and not step.extreme:
                step.span, step.least, step.faint = Span(), None, False
            if x.is_state and x.type.size > 1:  # it may hold anything, while a single number may be a count
                step.kind, step.constant = "fed", False
        return self.of[x]

    def _stored(self, dtype: DType, elements: int, array: Array | None) -> Step:
        step = Step("stored", dtype, elements, constant=True)
        if array is not None and step.is_float:
            numbers = array.astype(wide_dtype(dtype)).ravel()
            if (numbers := numbers[~np.isnan(numbers)]).size:
                step.span = Span(float(numbers.min()), float(numbers.max()))
                magnitudes = np.abs(numbers[numbers != 0])
                step.least = float(magnitudes.min(initial=math.inf))
                tiny = magnitudes[magnitudes < SMALLEST_NORMAL_HALF]
                rounded = tiny[tiny.astype(HALF) != tiny]
                is_tiny = bool(rounded.size) and tiny.size == magnitudes.size
                step.extreme = is_tiny or step.span.size > LARGEST_HALF
                step.faint = is_tiny or bool((rounded < _FAINTEST).any())
        self.order.append(step)
        return step

    def _add(self, step: Step) -> Step:
        self.order.append(step)
        if step.is_float and step.operands:
            step.constant = all(x.constant for x in step.operands)
            step.given = all(x.given for x in step.floats) and not _is_layer(step)
            step.counted = _is_counted(step)
            _estimate(step)
        return step


def is_softmax(node: Node) -> bool:
    return isinstance(node.op, ops.Softmax | ops.LogSoftmax) or (
        isinstance(node.op, ops.Nll) and node.op.logits
    )


def is_quantised(node: Node) -> bool:
    """A product of integers, which is exact with half operands and float sums."""
    return isinstance(node.op, ops.MatMul | ops.Conv) and node.op.to == FLOAT


def is_cast_integer(step: Step) -> bool:
    return step.kind == "cast" and step.operands[0].dtype.kind in "iub"


def _is_layer(step: Step) -> bool:
    """An outer product only spreads its operands out, as that of positions and frequencies does."""
    if step.node and isinstance(step.node.op, ops.MatMul):
        return step.node.inputs[0].shape[-1] > 1
    return step.kind in ("product", "normalize", "statistic", "softmax", "log_softmax", "opaque")


def _is_counted(step: Step) -> bool:
    if is_cast_integer(step):
        return step.operands[0].dtype.itemsize > 1
    if step.kind == "sum" and is_cast_integer(step.operands[0].unmoved):
        return True
    if step.node and is_quantised(step.node):
        return True
    if step.kind in ("product", "normalize", "softmax", *PERIODIC):
        return False
    return any(x.counted for x in step.floats) and all(x.counted or x.constant for x in step.floats)


def _estimate(step: Step) -> None:
    span, floats = _span(step), step.floats
    scales_by_constant = step.kind in SCALINGS and any(x.constant for x in floats)
    if step.kind in SCALINGS and span.is_small and any(is_large_count(x, step) for x in floats):
        step.span = span.signs()
    elif scales_by_constant and _standardises(step):
        step.span = Span()
    elif any(x.extreme and _bears_on(x, step, span) for x in floats):
        step.span, step.extreme = span, not span.is_ordinary
    elif scales_by_constant or step.kind == "product":
        step.span = span
        step.extreme = scales_by_constant and (span.underflows or span.size > LARGEST_HALF)
    else:  # an activation like any other, unless it is made of what constants have scaled
        step.span = span if step.constant or step.kind in (*SUMS, *CHOICES, "negative") else span.signs()


def _standardises(step: Step) -> bool:
    """Whether it is (input - means) / deviations, which is about 1 however large each feature is."""
    centred, scale = step.operands if step.operands[1].constant else step.operands[::-1]
    if centred.kind not in SUMS or not centred.given or scale.elements == 1:
        return False
    shrinks = scale.span.size > 1 if step.kind == "divide" else (scale.least or 1) < 1
    return shrinks and any(x.constant and x.extreme and x.elements > 1 for x in centred.operands)


def is_large_count(x: Step, reader: Step) -> bool:
    """Whether x may be of any size, as the sums of a quantised product are, and `reader` rescales it."""
    return x.counted and x is reader.operands[0] and x.elements == reader.elements


def _bears_on(x: Step, step: Step, span: Span) -> bool:
    """Whether an extreme operand can be the reason for the size of the result."""
    if step.kind == "product":
        return spoils_product(x)
    if step.is_clipped and span.is_large:
        return span.size > LARGEST_HALF
    return x.span.size >= span.size / 2 or span.is_small if step.kind in (*SUMS, *CHOICES) else True


def spoils_product(x: Step) -> bool:
    """Products are dear in float, so one takes a small operand in half as long as it can.

    Most such operands are not small at all: a 16-bit image that was divided by 65,535 is about 1.
    The largest float stands in for infinity, as after `nan_to_num`, and no product can use it.
    """
    return (
        x.extreme
        and x.span.high < _BEYOND_USE
        and (x.span.is_large or x.span.underflows or x.kind == "stored")
    )


def _span(step: Step) -> Span:
    spans = [x.span for x in step.floats]
    if not spans:
        return Span()
    if (exponent := step.exponent) is not None:
        return spans[0].power(exponent)
    match step.kind, spans:
        case "add", [a, b]:
            return a.plus(b)
        case "subtract", [a, b]:
            return a.plus(b.negated())
        case "multiply", [a, b]:
            return a.times(b)
        case "divide", [a, b]:
            least = step.operands[1].least or b.size or 1
            return a.times(b.signs().times(Span(1 / least, 1 / least)))
        case "maximum" | "minimum", [a, b]:
            return Span(*map(max if step.kind == "maximum" else min, a, b))
        case "remainder" | "fmod", [a, b]:
            return Span.around(min(a.size, b.size))
        case "floor_divide", [a, b]:
            return Span.around(max(a.size / (b.size or 1), 1))
        case "largest", [x]:
            return x.largest()
        case "smallest", [x]:
            return x.negated().largest().negated()
        case "sum", [x]:
            terms = step.operands[0].elements / max(step.elements, 1)
            return x.times(Span(terms, terms))
        case "product", _:
            return Span.around(math.prod(1 if x.is_ordinary else x.size for x in spans))
        case "normalize", [_, scale, bias]:
            return Span.around(scale.size).plus(bias)
        case "log_softmax", [x] if x.is_large:
            return Span.around(x.size)
        case "softmax" | "log_softmax" | "statistic" | "arctan2", _:
            return Span()
        case "move" | "cast" | "where" | "mean" | "opaque" | "power", _:
            return Span.hull(*spans)
    return function_span(step.kind, spans[0])
