"""Change the floating-point types that a forward graph computes in."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np

from ipusim import ops
from ipusim.dtypes import FLOAT, HALF, Array, DType
from ipusim.errors import Error, unknown
from ipusim.ir import Builder, Data, Graph, Node, Op, Role, Settings, Value
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.ops.scopes import End
from ipusim.passes.fold import fold_constants
from ipusim.passes.inspection import is_inspected
from ipusim.passes.precision.causes import Cause, FloatNeeds
from ipusim.passes.precision.masks import narrow_masks
from ipusim.passes.precision.steps import CONVERTED, is_quantised

_PRECISIONS = {"float": FLOAT, "half": HALF}
_INFINITE_HALF = 0x7C00  # its bits


def set_precision(graph: Graph, precision: Literal["float", "half"], kept: Collection[Node] = ()) -> None:
    """The `kept` nodes compute as before, and those that half would spoil in float, between casts.

    Inputs, variables and outputs change type, except those of such nodes.
    """
    if precision not in _PRECISIONS:
        raise unknown("precision", precision, _PRECISIONS)
    dtype = _PRECISIONS[precision]
    fold_constants(graph)  # in the file's precision: 1e6 * 1e-6 fits half, but its factors do not
    widened: dict[Node, Cause] = {}
    if dtype == HALF:
        needs = FloatNeeds(graph)
        widened = (FloatNeeds(graph) if narrow_masks(graph, needs, kept, is_half=True) else needs).nodes
    free = [node for node in graph if node not in kept and not _has_own_types(node)]
    dtypes = {node: FLOAT if node in widened else dtype for node in free}
    for value in graph.values.values():
        if value.producer is None and all(dtypes.get(node) == dtype for node in _users(value)):
            _retype_source(value, dtype)
    _record(graph, {node: widened[node].reason for node in free if node in widened})
    _record(graph, {node: "keep_float names it" for node in graph if node in kept})
    _retype(graph, dtypes)


def protect_half(graph: Graph, has_infinity: bool) -> None:
    """For a model that is half in its file. Its constants are as their author rounded them.

    What remains are the faults of the arithmetic: sums of squares, and masks unless a result may be infinite.
    """
    if not any(value.dtype == HALF for value in graph.values.values()):
        return
    considered = Cause.SQUARES | Cause.INVERSE | (Cause.NONE if has_infinity else Cause.MASK)
    needs = FloatNeeds(graph, considered)
    if not has_infinity and narrow_masks(graph, needs, (), is_half=False):
        needs = FloatNeeds(graph, considered)
    widened = {
        node: cause.reason
        for node, cause in needs.nodes.items()
        if not _has_own_types(node) and any(x.dtype == HALF for x in (*node.inputs, *node.outputs))
    }
    _record(graph, widened)
    _retype(graph, dict.fromkeys(widened, FLOAT))


def _has_own_types(node: Node) -> bool:
    return is_quantised(node) or isinstance(node.op, ops.Bitcast | ops.Call | ops.Assign)


def _users(x: Value) -> list[Node]:
    """Its readers. In place of an assignment, those that have a say in the type of the other operand."""
    users = []
    for node in x.consumers:
        if not isinstance(node.op, ops.Assign):
            users.append(node)
        elif maker := node.inputs[1].producer:
            users.append(maker)
    return users


def _record(graph: Graph, reasons: Mapping[Node, str]) -> None:
    """A node of the file may have become several. The first gives the reason."""
    for node, reason in reasons.items():
        if not (node.op.is_view or isinstance(node.op, End)):
            graph.kept_in_float.setdefault(node.name, reason)


def _retype(graph: Graph, dtypes: Mapping[Node, DType]) -> None:
    """A node without a dtype goes on reading and making what it did. A region passes on whatever it gets."""
    original = {node: [x.dtype for x in node.inputs] for node in graph}
    copies: dict[tuple[Value, DType, Settings], Value] = {}
    for node in graph.sorted():
        dtype = dtypes.get(node)
        for index, (x, before) in enumerate(zip(node.inputs, original[node], strict=True)):
            wanted = dtype if dtype and before in CONVERTED else before
            if isinstance(node.op, ops.Assign):
                wanted = node.inputs[0].dtype
            if x.dtype != wanted and not isinstance(node.op, End):
                if (key := (x, wanted, node.settings)) not in copies:
                    copies[key] = _copy_as(Builder(graph, added_by="SetPrecision").like(node), x, wanted)
                graph.set_input(node, index, copies[key])
        if dtype:
            node.op = _retyped(node.op, dtype)
        if dtype or isinstance(node.op, End | ops.Assign):
            types = node.op.output_types([x.type for x in node.inputs])
            for y, type in zip(node.outputs, types, strict=True):
                y.type = type
        if isinstance(node.op, ops.Cast) and node.inputs[0].dtype == node.op.to:
            node.op, node.origin = ops.Identity(), replace(node.origin, type="Identity")
    for constant in {x for x, *_ in copies if x.role is Role.CONSTANT}:
        if not constant.consumers and not graph.is_output(constant):
            del graph.values[constant.name]


def _retype_source(value: Value, dtype: DType) -> None:
    """One that is only returned stays as it is."""
    if value.dtype in CONVERTED and (value.consumers or value.role is not Role.CONSTANT):
        value.data, value.type = _converted(value, dtype), value.type.with_dtype(dtype)


def _converted(value: Value, dtype: DType) -> Data | None:
    if value.data is None or value.dtype == dtype:
        return value.data
    if dtype == HALF and not is_inspected(value):
        reader = next(iter(value.consumers), None)
        return Data(partial(_as_half_weights, value.name, reader.name if reader else "*"), value.data)
    return Data(lambda array: array.astype(dtype), value.data)


def _as_half_weights(name: str, reader: str, array: Array) -> Array:
    """The compiler took these for ordinary, without reading them."""
    halves = array.astype(HALF)
    is_finite = (halves.view(np.uint16) & 0x7FFF).max(initial=0) < _INFINITE_HALF  # far quicker than isinf
    if not is_finite and (beyond := array[np.isinf(halves) & np.isfinite(array)]).size:
        raise Error(
            f"the weight {name!r} holds {float(beyond[0]):g}, which half cannot; compile with "
            f"keep_float={reader!r}, and the nodes after it until the values are back in range"
        )
    return halves


def _copy_as(b: Builder, x: Value, dtype: DType) -> Value:
    name = f"{x.name}/{dtype}"
    if x.role is Role.CONSTANT:
        return b.graph.add_value(name, x.type.with_dtype(dtype), Role.CONSTANT, _converted(x, dtype))
    return b(ops.Cast(dtype), x, output=name)


def _retyped(op: Op, dtype: DType) -> Op:
    match op:
        case ops.Cast() | ops.MatMul() | ops.Conv() if op.to is not None and op.to in CONVERTED:
            return replace(op, to=dtype)
        case ops.Map(body):
            return ops.Map(_retyped_expression(body, dtype))
    return op


def _retyped_expression(body: Expr, dtype: DType) -> Expr:
    """Random numbers are float by definition, so what meets one is brought to float."""
    new: dict[Expr, Expr] = {}
    for node in body.nodes():
        converts = node.dtype in CONVERTED
        if node.op in ("input", "cast"):
            to = dtype if converts else node.dtype
            new[node] = expr.cast(new[node.args[0]], to) if node.args else expr.placeholder(node.value, to)
        elif node.op == "literal":
            new[node] = expr.literal(node.value, dtype) if converts else node
        else:
            floats = [new[arg].dtype for arg in node.args if arg.dtype in CONVERTED]
            common = FLOAT if FLOAT in floats or node.op == "uniform" else dtype
            args = tuple(_operand_as(arg, new[arg], common) for arg in node.args)
            new[node] = Expr(node.op, args, common if converts else node.dtype, node.value)
    return expr.cast(new[body], dtype) if body.dtype in CONVERTED else new[body]


def _operand_as(old: Expr, new: Expr, dtype: DType) -> Expr:
    if old.dtype not in CONVERTED:
        return new
    return expr.literal(old.value, dtype) if old.op == "literal" else expr.cast(new, dtype)
