"""Branches and loops. Loops are unrolled, and a branch that depends on data runs both ways."""

from collections.abc import Sequence

from ipusim import ops
from ipusim.dtypes import BOOL, INT64
from ipusim.errors import Error
from ipusim.ir import Value
from ipusim.onnx_io.evaluate import NotConstant
from ipusim.onnx_io.limits import check_nodes
from ipusim.onnx_io.registry import Item, OnnxBuilder, Subgraph, as_tensor, converts

_MOST_OPEN_ITERATIONS = 4096  # after these, a condition is no longer expected to end the loop early
_NO_LIMIT = 2**31 - 1  # exporters write a while loop with the largest integer for its trip count


@converts("If")
def if_(b: OnnxBuilder, condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Item]:
    try:
        taken = then_branch if b.decision(condition) else else_branch
    except NotConstant as error:
        return _select(b, condition, then_branch.inline(), else_branch.inline(), error)
    return taken.inline()


def _select(
    b: OnnxBuilder, condition: Value, then: list[Item], otherwise: list[Item], error: Error
) -> list[Item]:
    """`error` says why the condition is not known, which matters if the two sides differ in form."""
    if len(then) != len(otherwise):
        raise Error(f"one way gives {len(then)} results, and the other {len(otherwise)}")
    results: list[Item] = []
    for x, y in zip(then, otherwise, strict=True):
        if not (isinstance(x, Value) and isinstance(y, Value) and x.type == y.type):
            raise error
        results.append(b(ops.Where(), b.reshape(condition, ()), x, y))
    return results


@converts("Loop", containers=True)
def loop(
    b: OnnxBuilder, trips: Item | None = None, condition: Item | None = None, *initial: Item, body: Subgraph
) -> list[Item]:
    """Once the condition depends on data, every remaining trip runs, and a finished one changes nothing."""
    limit = b.number(as_tensor(trips)) if trips else _NO_LIMIT
    if body.outputs <= len(initial) or not (condition or limit < _NO_LIMIT):
        raise Error("its body must return a condition and each carried value, and it must have an end")
    going = as_tensor(condition) if condition else b.constant(True)
    state, steps = list(initial), list[list[Item]]()
    while len(steps) < limit:
        unknown = None
        try:
            if condition and not b.decision(going):
                break
        except NotConstant as error:
            if limit >= _NO_LIMIT or body.outputs > 1 + len(state):
                raise
            unknown = error
        if unknown or not condition or len(steps) == _MOST_OPEN_ITERATIONS:
            check_nodes(limit * (1 + body.nodes))
        results = body.inline(b.constant(len(steps), INT64), going, *state)
        again, *carried = results[: 1 + len(state)]
        steps.append(results[1 + len(state) :])
        if unknown:
            again = b.apply("bitwise_and", b.reshape(going, ()), b.reshape(as_tensor(again), ()))
            carried = _select(b, going, carried, state, unknown)
        going, state = as_tensor(again), carried
    count = len(steps)
    if not count and body.outputs > 1 + len(state):  # only the body knows the shapes of its results
        steps = [body.inline(b.constant(0, INT64), b.constant(True, BOOL), *state)[1 + len(state) :]]
    return [*state, *(_stacked(b, each, count) for each in zip(*steps, strict=True))]


def _stacked(b: OnnxBuilder, parts: Sequence[Item], count: int) -> Value:
    return b.slice(b.stack([as_tensor(each) for each in parts]), 0, range(count))


@converts("Scan", since=9)
def scan(
    b: OnnxBuilder,
    *operands: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    if not 0 <= (carried := len(operands) - num_scan_inputs) <= min(body.outputs, len(operands) - 1):
        raise Error(f"it cannot scan {num_scan_inputs} of its {len(operands)} inputs")
    state, inputs = list(operands[:carried]), []
    for x, axis, backwards in _with_options(operands[carried:], scan_input_axes, scan_input_directions):
        inputs.append(_flipped(b, b.move_axis(x, b.axis(axis, x), 0), backwards))
    if any(x.shape[0] != (count := inputs[0].shape[0]) for x in inputs):
        raise Error("the inputs that it scans differ in length")
    check_nodes(count * (1 + body.nodes))
    steps = []
    for index in range(count):
        results = body.inline(*state, *(b.pick(x, 0, index) for x in inputs))
        state = [as_tensor(each) for each in results[:carried]]
        steps.append(results[carried:])
    if not count:
        steps = [body.inline(*state, *(b.full(x.shape[1:], 0, x.dtype) for x in inputs))[carried:]]
    stacks = [_stacked(b, each, count) for each in zip(*steps, strict=True)]
    outputs = _with_options(stacks, scan_output_axes, scan_output_directions)
    return state + [
        b.move_axis(_flipped(b, y, backwards), 0, b.axis(axis, y)) for y, axis, backwards in outputs
    ]


def _with_options(
    values: Sequence[Value], axes: Sequence[int], directions: Sequence[int]
) -> list[tuple[Value, int, int]]:
    if not {len(axes), len(directions)} <= {0, len(values)}:
        raise Error(f"it needs an axis and a direction for each of {len(values)} tensors, or for none")
    return list(zip(values, axes or [0] * len(values), directions or [0] * len(values), strict=True))


def _flipped(b: OnnxBuilder, x: Value, backwards: int) -> Value:
    return b.slice(x, 0, range(x.shape[0])[::-1]) if backwards else x


@converts("Scan", since=8)
def batched_scan(
    b: OnnxBuilder,
    sequence_lens: Value | None = None,
    *operands: Value,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> list[Value]:
    """Opset 8 scans each row of a batch by itself."""
    if sequence_lens:
        raise Error("sequence_lens is not supported; export the model with opset 9 or later")
    if len(batches := {x.shape[:1] for x in operands}) != 1 or batches & {(), (0,)}:
        raise Error("its inputs must share a batch axis that is not empty")
    check_nodes(operands[0].shape[0] * (1 + body.nodes))
    rows = [
        scan(
            b,
            *(b.pick(x, 0, row) for x in operands),
            body=body,
            num_scan_inputs=num_scan_inputs,
            scan_input_directions=directions,
        )
        for row in range(operands[0].shape[0])
    ]
    return [b.stack(each) for each in zip(*rows, strict=True)]
