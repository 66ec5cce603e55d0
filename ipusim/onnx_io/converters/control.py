"""Branches, loops and scans."""

from collections.abc import Sequence

from ipusim.errors import Error
from ipusim.ir import Value
from ipusim.onnx_io.regions import Loop, branch
from ipusim.onnx_io.registry import Item, OnnxBuilder, Subgraph, as_tensor, converts
from ipusim.ops import scopes


@converts("If")
def if_(b: OnnxBuilder, condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> Sequence[Item]:
    return branch(b, condition, then_branch.inline, else_branch.inline)


@converts("Loop", containers=True)
def loop(
    b: OnnxBuilder, trips: Item | None = None, condition: Item | None = None, *initial: Item, body: Subgraph
) -> Sequence[Item]:
    count, first = (as_tensor(x) if x else None for x in (trips, condition))
    return Loop(b, count, first, initial, body).build()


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
    if len({x.shape[0] for x in inputs}) > 1:
        raise Error("the inputs that it scans differ in length")

    def step(inside: OnnxBuilder, trip: Value, *arguments: Value) -> list[Value]:
        return list(map(as_tensor, body.inline(inside, *arguments)))

    results = scopes.scan(b, step, state, inputs)
    state, stacks = results[:carried], results[carried:]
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

    def scan_row(inside: OnnxBuilder, trip: Value, *row: Value) -> list[Value]:
        return scan(
            inside, *row, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions
        )

    return scopes.scan(b, scan_row, [], operands)
