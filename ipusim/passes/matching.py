"""How a pattern looks upstream: for the node that makes a value, or for an element-wise function."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, product
from typing import Any, TypeAlias

import numpy as np

from ipusim import ops
from ipusim.dtypes import BOOL, FLOAT, INT32, DType
from ipusim.errors import Error
from ipusim.ir import Graph, Node, Op, Value
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.kernels.trace import trace
from ipusim.ops.rules import broadcast
from ipusim.passes.fold import is_pure

_MOST_SOURCES = 256  # each merge copies the list, so merging a chain without end would take quadratic time
_MOST_NODES = 32  # over which a function is looked for
_COMMUTATIVE = {"add", "multiply", "maximum", "minimum", "equal", "not_equal"}
_COMMUTATIVE |= {"bitwise_and", "bitwise_or", "bitwise_xor"}

Bindings: TypeAlias = dict[int, Value]
"""By the index of the function's argument."""


def maker(x: Value, kind: type[Op], reader: Node) -> Node | None:
    """The node that makes x, if it is of this kind and `reader` may look through it."""
    node = x.producer
    if not node or not isinstance(node.op, kind) or x is not node.output or node.settings != reader.settings:
        return None
    return node if len(node.origin.sources) < _MOST_SOURCES and is_pure(node) else None


def sole_maker(graph: Graph, x: Value, kind: type[Op], reader: Node) -> Node | None:
    """As `maker`, if x has one reader, with which the node would go."""
    return maker(x, kind, reader) if len(x.consumers) == 1 and not graph.is_output(x) else None


def both_orders(node: Node) -> Iterator[tuple[Value, Value]]:
    first, second = node.inputs
    yield first, second
    yield second, first


def operands_of(function: Callable[..., Any], y: Value) -> list[Value] | None:
    """The values of which y is this function, or None. The function is written as for `mapped`.

    It may be spread over several nodes, each a primitive op or a `Map`, with the operands of sums and
    products in either order.
    """
    if not (node := y.producer) or not isinstance(node.op, ops.Elementwise):
        return None
    count = function.nin if isinstance(function, np.ufunc) else len(inspect.signature(function).parameters)
    templates = list(_traces(function, count, _dtypes_upstream(node)))
    if not templates and not any(_traces(function, count, [FLOAT, BOOL, INT32])):
        trace(function, [y.dtype] * count)  # the function itself is at fault, so raise its error
    for template in templates:
        for found in _matches(template, expression_of(node), node, {}):
            if len(found) < count:
                raise Error("a function to match must use each of its arguments")
            if broadcast(*(x.shape for x in found.values())) == y.shape:  # or a number has added axes
                return [found[index] for index in range(count)]
    return None


def _traces(function: Callable[..., Any], count: int, dtypes: Iterable[DType]) -> Iterator[Expr]:
    """For each way to give its arguments these dtypes, if the function is defined then."""
    for chosen in product(dtypes, repeat=count):
        with suppress(Error):
            yield trace(function, chosen)


def _dtypes_upstream(root: Node) -> dict[DType, None]:
    """Those that an argument could have."""
    nodes = [root]
    for node in islice(nodes, _MOST_NODES):
        nodes += filter(None, (maker(x, ops.Elementwise, root) for x in node.inputs))
    return {x.dtype: None for node in nodes for x in node.inputs}


def expression_of(node: Node) -> Expr:
    """What an element-wise node computes."""
    assert isinstance(node.op, ops.Elementwise)
    return node.op.expression([x.dtype for x in node.inputs])


def _matches(wanted: Expr, found: Expr, node: Node, bound: Bindings) -> Iterator[Bindings]:
    """Each way in which `found`, a part of the node's expression, is `wanted`."""
    if wanted.dtype != found.dtype:
        return
    x = node.inputs[found.value] if found.op == "input" else None
    if wanted.op == "input":
        if x and bound.get(wanted.value, x) is x:
            yield bound | {wanted.value: x}
    elif wanted.op == "literal":
        if wanted.value == (x.scalar() if x else found.value):
            yield bound
    elif x:
        if inner := maker(x, ops.Elementwise, node):
            yield from _matches(wanted, expression_of(inner), inner, bound)
    elif (wanted := _spelt_out(wanted)).op == (found := _spelt_out(found)).op:
        yield from _all_match(wanted.args, found.args, node, bound)
        if found.op in _COMMUTATIVE:
            yield from _all_match(wanted.args, found.args[::-1], node, bound)


def _all_match(
    wanted: Sequence[Expr], found: Sequence[Expr], node: Node, bound: Bindings
) -> Iterator[Bindings]:
    if not wanted:
        yield bound
        return
    for so_far in _matches(wanted[0], found[0], node, bound):
        yield from _all_match(wanted[1:], found[1:], node, so_far)


def _spelt_out(e: Expr) -> Expr:
    """One form for what has a primitive of its own, and can also be written with others."""
    match e:
        case Expr(op="square", args=(x,)) | Expr(op="power", args=(x, Expr(op="literal", value=2))):
            return expr.apply("multiply", x, x)
        case Expr(op="relu", args=(x,)):
            return expr.apply("maximum", x, 0)
        case Expr(op="reciprocal", args=(x,)):
            return expr.apply("divide", 1, x)
        case Expr(op="rsqrt", args=(x,)):
            return expr.apply("divide", 1, expr.apply("sqrt", x))
    return e


def same_place(a: Node, b: Node) -> bool:
    """Whether they are on one IPU, and in one stage."""
    return (a.settings.ipu, a.settings.stage) == (b.settings.ipu, b.settings.stage)
