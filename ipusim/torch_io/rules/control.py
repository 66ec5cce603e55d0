"""Branches and loops, as regions."""

from collections.abc import Sequence
from typing import Any

import torch

from ipusim.dtypes import BOOL, INT64
from ipusim.ir import Value
from ipusim.onnx_io.regions import Loop, branch
from ipusim.onnx_io.registry import Subgraph
from ipusim.ops import scopes
from ipusim.torch_io.operators import Body
from ipusim.torch_io.registry import TorchBuilder, aten, translates
from ipusim.torch_io.rules.gradients import detach

_HIGHER = torch.ops.higher_order


@translates(_HIGHER.cond)
def cond(b: TorchBuilder, predicate: Any, then: Body, otherwise: Body, operands: Sequence[Any]) -> Any:
    condition = b.cast(_value(b, predicate), BOOL)
    return branch(b, condition, lambda b: then(b, *operands), lambda b: otherwise(b, *operands))  # type: ignore[arg-type]


@translates(_HIGHER.while_loop)
def while_loop(
    b: TorchBuilder, goes_on: Body, body: Body, initial: Sequence[Any], fixed: Sequence[Any]
) -> Any:
    """As ONNX's Loop, it becomes a scan if constants decide its trips."""

    def trip(b: TorchBuilder, number: Value, going: Value, *carried: Value) -> list[Any]:
        results = [_value(b, y) for y in body(b, *carried, *fixed)]
        return [*goes_on(b, *results, *fixed), *results]

    carried = [_value(b, x) for x in initial]
    subgraph = Subgraph(trip, lambda *types: None, 1 + len(carried), len(body.module.graph.nodes))
    return Loop(b, None, goes_on(b, *carried, *fixed)[0], carried, subgraph).build()


@translates(_HIGHER.scan)
def scan(
    b: TorchBuilder, body: Body, initial: Sequence[Value], rows: Sequence[Value], fixed: Sequence[Any]
) -> list[Value]:
    return scopes.scan(b, lambda b, trip, *operands: body(b, *operands, *fixed), initial, rows)


@translates(_HIGHER.map_impl)
def map_(b: TorchBuilder, body: Body, rows: Sequence[Value], fixed: Sequence[Any]) -> list[Value]:
    return scan(b, body, [], rows, fixed)


@translates(aten._local_scalar_dense, aten.item)
def item(b: TorchBuilder, x: Value) -> Value:
    """The number stays on the device, and has no gradient."""
    return detach(b, b.reshape(x, ()))


def _value(b: TorchBuilder, x: Value | int) -> Value:
    return x if isinstance(x, Value) else b.constant(x, INT64)
