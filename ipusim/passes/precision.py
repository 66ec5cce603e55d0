"""Change the floating-point type that a graph computes in, and keep half constants inside half's range."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Literal

import numpy as np

from ipusim import ops
from ipusim.dtypes import BFLOAT16, BOOL, DOUBLE, FLOAT, HALF, Array, DType
from ipusim.errors import SimulationWarning, unknown
from ipusim.ir import Builder, Data, Graph, Node, Op, Role, Value
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.passes.fold import fold_constants

LARGEST_HALF = 65504.0
MASK = 16384.0  # two of them, a score and a row's maximum still add up to less than the largest half
_SMALLEST_NORMAL_HALF = 2.0**-14

_PRECISIONS = {"float": FLOAT, "half": HALF}
_CONVERTED = (HALF, BFLOAT16, FLOAT, DOUBLE)  # FP8 is a quantisation that the model chose, and stays


def set_precision(
    graph: Graph, precision: Literal["float", "half"], keep: Callable[[Node], bool] = lambda node: False
) -> None:
    """Convert a forward graph. A node that `keep` picks computes as before, between casts.

    Inputs, variables and outputs change type, except those of kept nodes. In half, the few nodes that
    `_needing_float` finds are kept too. Follow it with `clamp_constants`.
    """
    if precision not in _PRECISIONS:
        raise unknown("precision", precision, _PRECISIONS)
    dtype = _PRECISIONS[precision]
    fold_constants(graph)  # in the file's precision: 1e6 * 1e-6 fits half, but its factors do not
    nodes = graph.sorted()
    kept = {node for node in nodes if keep(node) or isinstance(node.op, ops.Bitcast)}
    kept |= _needing_float(nodes) | _rescaling(nodes) if dtype == HALF else set()
    original = {value: value.dtype for value in graph.values.values()}

    for value in original:
        if value.producer is None and value.dtype in _CONVERTED and kept.isdisjoint(value.consumers):
            value.data = _converted(value, dtype)
            value.type = value.type.with_dtype(dtype)
    copies: dict[object, Value] = {}
    for node in nodes:
        for index, x in enumerate(node.inputs):
            wanted = original[x] if node in kept or original[x] not in _CONVERTED else dtype
            if x.dtype != wanted:
                if (key := (x, wanted, node.settings)) not in copies:
                    copies[key] = _copy_as(Builder(graph, added_by="SetPrecision").like(node), x, wanted)
                graph.set_input(node, index, copies[key])
        if node not in kept:
            node.op = _retyped(node.op, dtype)
            for y, type in zip(
                node.outputs, node.op.output_types([x.type for x in node.inputs]), strict=True
            ):
                y.type = type
    for node in nodes:
        if isinstance(node.op, ops.Cast) and node.inputs[0].dtype == node.op.to:
            node.op, node.origin = ops.Identity(), replace(node.origin, type="Identity")


def _converted(value: Value, dtype: DType) -> Data | None:
    if value.data is None or value.dtype == dtype:
        return value.data
    return Data(lambda array: array.astype(dtype), value.data)


def _copy_as(b: Builder, x: Value, dtype: DType) -> Value:
    name = f"{x.name}/{dtype}"
    if x.role is Role.CONSTANT:
        return b.graph.add_value(name, x.type.with_dtype(dtype), Role.CONSTANT, _converted(x, dtype))
    return b(ops.Cast(dtype), x, output=name)


def _retyped(op: Op, dtype: DType) -> Op:
    match op:
        case ops.Cast() | ops.MatMul() | ops.Conv() if op.to is not None and op.to in _CONVERTED:
            return replace(op, to=dtype)
        case ops.Map(body):
            return ops.Map(_retyped_expression(body, dtype))
    return op


def _retyped_expression(body: Expr, dtype: DType) -> Expr:
    """Random numbers are float by definition, so what meets one is brought to float."""
    new: dict[Expr, Expr] = {}
    for node in body.nodes():
        converts = node.dtype in _CONVERTED
        if node.op in ("input", "cast"):
            to = dtype if converts else node.dtype
            new[node] = expr.cast(new[node.args[0]], to) if node.args else expr.placeholder(node.value, to)
        elif node.op == "literal":
            new[node] = expr.literal(node.value, dtype) if converts else node
        else:
            floats = [new[arg].dtype for arg in node.args if arg.dtype in _CONVERTED]
            common = FLOAT if FLOAT in floats or node.op == "uniform" else dtype
            args = tuple(_operand_as(arg, new[arg], common) for arg in node.args)
            new[node] = Expr(node.op, args, common if converts else node.dtype, node.value)
    return expr.cast(new[body], dtype) if body.dtype in _CONVERTED else new[body]


def _operand_as(old: Expr, new: Expr, dtype: DType) -> Expr:
    if old.dtype not in _CONVERTED:
        return new
    return expr.literal(old.value, dtype) if old.op == "literal" else expr.cast(new, dtype)


def _needing_float(nodes: list[Node]) -> set[Node]:
    """The side calculations that half would spoil, up to where they meet the activations.

    They start at a normalisation's statistics, at an epsilon, at an integer (half counts only to 2,048), or
    at constants too large to fold, such as a table of angles.
    """
    exact: set[Value] = set()
    kept: set[Node] = set()
    for node in nodes:
        if isinstance(node.op, ops.LayerNormalization):
            exact.update(node.outputs[1:])
            continue
        floats = [x for x in node.inputs if x.dtype in _CONVERTED]
        updates_statistic = node.overwrites is not None and not exact.isdisjoint(floats)
        continues = (
            isinstance(node.op, ops.Elementwise | ops.View | ops.Reduce)
            and not exact.isdisjoint(floats)
            and all(x in exact or _is_plain_operand(x, node) for x in floats)
        )
        if updates_statistic or continues or _starts_side_calculation(node):
            kept.add(node)
            exact.update(node.outputs)
    return kept


def _rescaling(nodes: list[Node]) -> set[Node]:
    """A quantised product, and what its sums pass through until a scale has brought them into range."""
    sums: set[Value] = set()
    kept: set[Node] = set()
    for node in nodes:
        if isinstance(node.op, ops.MatMul | ops.Conv) and node.op.to == FLOAT:
            kept.add(node)
            sums.add(node.output)
        elif not sums.isdisjoint(node.inputs):
            kept.add(node)
            if isinstance(node.op, ops.Cast | ops.Add | ops.View):
                sums.add(node.output)
            else:  # the scale is a product of two, and too small for half
                kept.update(x.producer for x in node.inputs if x.producer)
    return kept


def _starts_side_calculation(node: Node) -> bool:
    if not isinstance(node.op, ops.Elementwise) or node.output.dtype not in _CONVERTED:
        return False
    steps = node.op.expression([x.dtype for x in node.inputs]).nodes()
    if any(
        each.op == "cast" and each.dtype in _CONVERTED and _is_wide_integer(each.args[0].dtype)
        for each in steps
    ):
        return True
    if isinstance(node.op, ops.Cast):
        return False
    if isinstance(node.op, ops.Add | ops.Max) and any(
        0 < (x.scalar() or 0) < _SMALLEST_NORMAL_HALF for x in node.inputs
    ):
        return True
    return all(x.role is Role.CONSTANT and _is_plain_operand(x, node) for x in node.inputs)


def _is_wide_integer(dtype: DType) -> bool:
    return dtype.kind in "iu" and dtype.itemsize > 1


def _is_plain_operand(x: Value, node: Node) -> bool:
    """A known constant, and not a mask: a mask has to become half, so that it is clamped."""
    if (array := x.known()) is None:
        return False
    stays_in_range = node.output.dtype == BOOL or (isinstance(node.op, ops.Div) and x is node.inputs[1])
    return stays_in_range or bool(np.all(np.abs(array.astype(DOUBLE)) < LARGEST_HALF))


def clamp_constants(graph: Graph) -> None:
    """Pull in half constants at or beyond the end of the range, where the IPU would make NaN of them."""
    for constant in graph.with_role(Role.CONSTANT):
        if constant.dtype == HALF and constant.data and constant.consumers:
            limit = LARGEST_HALF if _is_only_compared(constant) else MASK
            constant.data = Data(_clamper(constant.name, limit), constant.data)
            constant.known()  # warns now, unless the data is deferred


def _is_only_compared(constant: Value) -> bool:
    stack = [constant]
    while stack:
        for node in stack.pop().consumers:
            if node.op.is_view:
                stack.append(node.output)
            elif not isinstance(node.op, ops.Min | ops.Max) and not _is_comparison(node):
                return False
    return True


def _is_comparison(node: Node) -> bool:
    if not isinstance(node.op, ops.Elementwise) or node.output.dtype != BOOL:
        return False
    return all(arg.op == "input" for arg in node.op.expression([x.dtype for x in node.inputs]).args)


def _clamper(name: str, limit: float) -> Callable[[Array], Array]:
    @cache
    def warn_once() -> None:
        warnings.warn(
            f"the constant {name!r} is at or beyond the range of half, so it is clamped to +-{limit:,.0f}",
            SimulationWarning,
            stacklevel=1,
        )

    def clamp(array: Array) -> Array:
        magnitudes = array.view(np.uint16) & 0x7FFF  # ordered as the numbers are, and far quicker to scan
        largest, infinity = np.array([LARGEST_HALF, np.inf], HALF).view(np.uint16)
        first = infinity if limit == LARGEST_HALF else largest
        if magnitudes.max(initial=0) < first or not np.any(
            beyond := (magnitudes >= first) & (magnitudes <= infinity)
        ):
            return array
        warn_once()
        return np.where(beyond, np.copysign(HALF.type(limit), array), array)

    return clamp
