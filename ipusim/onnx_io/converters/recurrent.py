"""RNN, GRU and LSTM. The inputs of all steps are projected at once, and the recurrence is a scan."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from ipusim import ops
from ipusim.dtypes import INT64
from ipusim.errors import Error
from ipusim.ir import Value
from ipusim.onnx_io.converters import activations
from ipusim.onnx_io.converters.arithmetic import clip
from ipusim.onnx_io.registry import OnnxBuilder, check_choice, check_rank, check_shape, converts
from ipusim.ops.scopes import scan, time_inside

Activation: TypeAlias = Callable[[OnnxBuilder, Value], Value]


def _affine(b: OnnxBuilder, x: Value, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return b.map(lambda x: alpha * x + beta, x)


def _scaled_tanh(b: OnnxBuilder, x: Value, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return b.map(lambda x: alpha * np.tanh(beta * x), x)


_ACTIVATIONS: dict[str, Callable[..., Value]] = {
    "relu": lambda b, x: b(ops.Relu(), x),
    "tanh": lambda b, x: b(ops.Tanh(), x),
    "sigmoid": lambda b, x: b(ops.Sigmoid(), x),
    "affine": _affine,
    "scaledtanh": _scaled_tanh,
    "leakyrelu": activations.leaky_relu,
    "thresholdedrelu": activations.thresholded_relu,
    "hardsigmoid": activations.hard_sigmoid,
    "elu": activations.elu,
    "softsign": activations.softsign,
    "softplus": activations.softplus,
}


@dataclass(frozen=True)
class Direction:
    """What the steps of one direction share."""

    b: OnnxBuilder
    index: int
    hidden: int
    weights: Value  # [outputs, gates * hidden]
    bias: Value | None  # of the recurrent product, where that has to be kept apart from the input's
    functions: Sequence[Activation]
    limit: float | None = None
    order: Sequence[int] = range(4)  # where each of ONNX's gates lies

    def gates(self, x: Value, first: int, count: int = 1) -> Value:
        start = min(self.order[first : first + count]) * self.hidden
        return self.b.slice(x, x.type.rank - 1, range(start, start + count * self.hidden))

    def activate(self, function: int, x: Value) -> Value:
        clipped = x if self.limit is None else clip(self.b, x, -self.limit, self.limit)
        return self.functions[function](self.b, clipped)


def rnn_step(d: Direction, x: Value, h: Value) -> list[Value]:
    return [d.activate(0, d.b(ops.Add(), x, d.b(ops.MatMul(), h, d.weights)))]


def gru_step(d: Direction, x: Value, h: Value, *, linear_before_reset: int) -> list[Value]:
    b = d.b
    recurrent = b(ops.MatMul(), h, d.weights if linear_before_reset else d.gates(d.weights, 0, 2))
    recurrent = b(ops.Add(), recurrent, d.bias) if d.bias else recurrent
    both = d.activate(0, b(ops.Add(), d.gates(x, 0, 2), d.gates(recurrent, 0, 2)))
    update, reset = d.gates(both, 0), d.gates(both, 1)
    if linear_before_reset:
        remembered = b(ops.Mul(), reset, d.gates(recurrent, 2))
    else:
        remembered = b(ops.MatMul(), b(ops.Mul(), reset, h), d.gates(d.weights, 2))
    candidate = d.activate(1, b(ops.Add(), d.gates(x, 2), remembered))
    return [b.map(lambda z, new, old: (1 - z) * new + z * old, update, candidate, h)]


def lstm_step(
    d: Direction, x: Value, h: Value, c: Value, *, peepholes: Value | None, input_forget: int
) -> list[Value]:
    b = d.b
    sums = b(ops.Add(), x, b(ops.MatMul(), h, d.weights))

    def gate(index: int, cell: Value) -> Value:
        total = d.gates(sums, index)
        if peepholes:
            total = b(ops.Add(), total, b(ops.Mul(), cell, d.gates(b.pick(peepholes, 0, d.index), index)))
        return d.activate(0, total)

    admit = gate(0, c)
    keep = b(ops.Sub(), 1, admit) if input_forget else gate(2, c)
    c = b(ops.Add(), b(ops.Mul(), keep, c), b(ops.Mul(), admit, d.activate(1, d.gates(sums, 3))))
    return [b(ops.Mul(), gate(1, c), d.functions[2](b, c)), c]


def functions_named(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> Iterator[Activation]:
    """Those that take an alpha or a beta draw them from the lists in turn."""
    queues = {"alpha": list(alphas), "beta": list(betas)}
    for name in map(str.lower, names):
        check_choice("activation", name, _ACTIVATIONS)
        takes = inspect.signature(_ACTIVATIONS[name]).parameters
        numbers = {key: queue.pop(0) for key, queue in queues.items() if key in takes and queue}
        yield partial(_ACTIVATIONS[name], **numbers)


def _recur(
    b: OnnxBuilder,
    step: Callable[..., list[Value]],
    gates: int,
    defaults: list[str],
    operands: tuple[Value, Value, Value, Value | None, Value | None],
    initial: Sequence[Value | None],
    *,
    separate_bias: bool = False,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    output_sequence: int = 0,  # in opset 6, a promise that the first output is wanted
) -> list[Value]:
    x, w, r, bias, lengths = operands
    check_choice("direction", direction, ("forward", "reverse", "bidirectional"))
    for each in (x, r):
        check_rank(each, 3)
    x = b.move_axis(x, bool(layout), 0)
    count, batch, width = x.shape
    hidden, ways = hidden_size or r.shape[2], 2 if direction == "bidirectional" else 1
    check_shape(w, (ways, gates * hidden, width))
    check_shape(r, (ways, gates * hidden, hidden))
    functions = list(functions_named(activations or defaults * ways, activation_alpha, activation_beta))
    if not count or len(functions) < len(defaults) * ways:
        raise Error(f"it needs at least one step, and {len(defaults) * ways} activations")
    for state in filter(None, initial):
        check_shape(state, (batch, ways, hidden) if layout else (ways, batch, hidden))
    if lengths:
        lengths = b.reshape(b(ops.CheckIndices(count + 1), lengths), (batch, 1))

    results = []
    for way in range(ways):
        inputs, own = b(ops.MatMul(), time_inside(b, x), b.transpose(b.pick(w, 0, way), (1, 0))), None
        if bias:
            both = b.pick(b.reshape(bias, (ways, 2, gates * hidden)), 0, way)
            first, second = b.pick(both, 0, 0), b.pick(both, 0, 1)
            first, own = (first, second) if separate_bias else (b(ops.Add(), first, second), None)
            inputs = b(ops.Add(), inputs, first)
        weights = b.transpose(b.pick(r, 0, way), (1, 0))
        d = Direction(b, way, hidden, weights, own, functions[way * len(defaults) :], clip)
        states = [b.pick(s, bool(layout), way) if s else b.full((batch, hidden), 0, x.dtype) for s in initial]
        backwards = way == 1 or direction == "reverse"
        results.append(sweep(d, step, time_inside(b, inputs), states, lengths, backwards))
    y, *finals = (b.stack(each) for each in zip(*results, strict=True))  # [ways, count, batch, hidden]
    return [
        b.transpose(y, (2, 1, 0, 3) if layout else (1, 0, 2, 3)),
        *(b.move_axis(s, 0, bool(layout)) for s in finals),
    ]


def sweep(
    d: Direction,
    step: Callable[..., list[Value]],
    inputs: Value,
    initial: list[Value],
    lengths: Value | None,
    backwards: bool,
) -> list[Value]:
    """Every step's output, and the last states. Past its length, a row keeps its state and gives zeros."""

    def trip(b: OnnxBuilder, time: Value, *operands: Value) -> list[Value]:
        *states, x = operands
        new = step(replace(d, b=b), x, *states)
        if not lengths:
            return [*new, new[0]]
        running = b(ops.Less(), b.cast(time, INT64), lengths)
        kept = [b(ops.Where(), running, *pair) for pair in zip(new, states, strict=True)]
        return [*kept, b(ops.Where(), running, new[0], 0)]

    *finals, outputs = scan(d.b, trip, initial, [inputs], backwards)
    return [outputs, *finals]


@converts("RNN")
def rnn(
    b: OnnxBuilder,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    **common: Any,
) -> list[Value]:
    return _recur(b, rnn_step, 1, ["tanh"], (x, w, r, bias, sequence_lens), [initial_h], **common)


@converts("GRU")
def gru(
    b: OnnxBuilder,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    *,
    linear_before_reset: int = 0,
    **common: Any,
) -> list[Value]:
    step = partial(gru_step, linear_before_reset=linear_before_reset)
    operands = x, w, r, bias, sequence_lens
    apart = bool(linear_before_reset)
    return _recur(b, step, 3, ["sigmoid", "tanh"], operands, [initial_h], separate_bias=apart, **common)


@converts("LSTM")
def lstm(
    b: OnnxBuilder,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    *,
    input_forget: int = 0,
    **common: Any,
) -> list[Value]:
    if peepholes and r.type.rank == 3:
        check_shape(peepholes, (r.shape[0], 3 * r.shape[2]))
    step = partial(lstm_step, peepholes=peepholes, input_forget=input_forget)
    operands = x, w, r, bias, sequence_lens
    return _recur(b, step, 4, ["sigmoid", "tanh", "tanh"], operands, [initial_h, initial_c], **common)
