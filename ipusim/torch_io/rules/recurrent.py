"""Recurrent layers as scans. The decompositions unroll them, and the translation has no projections."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from ipusim import ops
from ipusim.ir import Value
from ipusim.onnx_io.converters import recurrent
from ipusim.onnx_io.converters.recurrent import Direction
from ipusim.ops.scopes import time_inside
from ipusim.torch_io.registry import TorchBuilder, aten, translates
from ipusim.torch_io.rules.layers import dropout


@dataclass(frozen=True)
class _Cell:
    step: Callable[..., list[Value]]
    activations: Sequence[str]
    order: Sequence[int] = (0,)
    """Where each of ONNX's gates lies among PyTorch's."""
    keeps_biases_apart: bool = False

    def sweep(
        self,
        b: TorchBuilder,
        x: Value,
        states: list[Value],
        parameters: Iterator[Value],
        has_biases: bool,
        way: int,
    ) -> list[Value]:
        """One direction of one layer, which takes as many of the parameters as it needs."""
        of_input, of_state = (b.transpose(next(parameters), (1, 0)) for _ in range(2))
        inputs, own_bias, step = b(ops.MatMul(), time_inside(b, x), of_input), None, self.step
        if has_biases:
            first, second = next(parameters), next(parameters)
            bias, own_bias = (
                (first, second) if self.keeps_biases_apart else (b(ops.Add(), first, second), None)
            )
            inputs = b(ops.Add(), inputs, bias)
        if (hidden := states[-1].shape[-1]) != states[0].shape[-1]:
            step = partial(_projected, step, b.transpose(next(parameters), (1, 0)))
        functions = list(recurrent.functions_named(self.activations, (), ()))
        d = Direction(b, way, hidden, of_state, own_bias, functions, order=self.order)
        return recurrent.sweep(d, step, time_inside(b, inputs), states, None, backwards=way == 1)


def _projected(step: Callable[..., list[Value]], weights: Value, d: Direction, *rest: Value) -> list[Value]:
    h, c = step(d, *rest)
    return [d.b(ops.MatMul(), h, weights), c]


def _layers(
    cell: _Cell,
    b: TorchBuilder,
    x: Value,
    initial: Value | Sequence[Value],
    parameters: Sequence[Value],
    has_biases: bool,
    layers: int,
    ratio: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Value]:
    x, rest, ways, finals = b.move_axis(x, batch_first, 0), iter(parameters), 1 + bidirectional, []
    for layer in range(layers):
        x, outputs = dropout(b, x, ratio, train)[0] if layer else x, []
        for way in range(ways):
            given = [initial] if isinstance(initial, Value) else initial
            states = [b.pick(each, 0, layer * ways + way) for each in given]
            y, *last = cell.sweep(b, x, states, rest, has_biases, way)
            outputs.append(y)
            finals.append(last)
        x = b(ops.Concat(2), *outputs)
    return [b.move_axis(x, 0, batch_first), *(b.stack(each) for each in zip(*finals, strict=True))]


_LSTM_STEP = partial(recurrent.lstm_step, peepholes=None, input_forget=0)
_GRU_STEP = partial(recurrent.gru_step, linear_before_reset=1)
_CELLS = {
    aten.rnn_tanh.input: _Cell(recurrent.rnn_step, ["tanh"]),
    aten.rnn_relu.input: _Cell(recurrent.rnn_step, ["relu"]),
    aten.gru.input: _Cell(_GRU_STEP, ["sigmoid", "tanh"], (1, 0, 2), keeps_biases_apart=True),
    aten.lstm.input: _Cell(_LSTM_STEP, ["sigmoid", "tanh", "tanh"], (0, 3, 1, 2)),
}
for _operator, _cell in _CELLS.items():
    translates(_operator)(partial(_layers, _cell))
