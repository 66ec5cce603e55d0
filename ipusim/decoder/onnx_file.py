"""A decoder's ONNX file, whose past grows with every token.

The file is imported for one prompt, with its true lengths as numbers that a run works out (onnx_io/varying/),
and that graph is then spread over the batch. So each row gets just what the file gives for its prompt alone.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ipusim import ops
from ipusim.compiler.model import Model
from ipusim.compiler.options import Options
from ipusim.compiler.sources import open_model
from ipusim.decoder import onnx_file_signature as names
from ipusim.decoder.onnx_file_rows import only_at, run_on_batch
from ipusim.decoder.source import GENERATED, LOGITS, PROMPT_LENGTHS, TOKENS, DecoderSource, Sizes
from ipusim.dtypes import INT32, INT64, Array, resized
from ipusim.engine.arrays import as_dtype
from ipusim.errors import Error, concerning
from ipusim.ir import Data, Graph, Role, Type, Value
from ipusim.onnx_io.fills import store_filled_weights
from ipusim.onnx_io.inputs import input_dtype
from ipusim.onnx_io.reader import OnnxModel
from ipusim.onnx_io.registry import OnnxBuilder, as_tensor
from ipusim.onnx_io.varying.builder import VaryingBuilder
from ipusim.onnx_io.varying.importer import VaryingImporter
from ipusim.onnx_io.varying.lengths import Lengths
from ipusim.passes.prune import prune


class _Cache(NamedTuple):
    """One row's part of a past."""

    type: Type
    axis: int
    """That of the positions."""

    def of_length(self, length: int) -> Type:
        return self.type.with_shape(resized(self.type.shape, self.axis, length))


class OnnxDecoder(DecoderSource):
    file: OnnxModel

    def __init__(self, model: Any) -> None:
        if not isinstance(file := open_model(model), OnnxModel):
            raise Error('a decoder is "hf:NAME", a Hugging Face module, an ONNX file or "example:llama2-7b"')
        self.file, self.name = file, Path(file.path or "").name or file.proto.graph.name
        self.files = [each.path for each in file.storage.files]
        with concerning(self.file.path):
            self._signature = names.signature_of(file.proto.graph)
        self._weight_names: dict[bytes, str] = {}
        self._caches: dict[str, _Cache] = {}
        """As prefill finds them, since a file may leave their widths open."""

    def prefill(self, sizes: Sizes, options: Options) -> Model:
        with concerning(self.file.path):
            step = self._step(options, sizes.prompt_length)
            room = _room(sizes.prompt_length)
            b = step.start(step.prompt_length, range(1, room + 1), past=False)
            tokens = b.marked(b.widened_to(step.tokens, 1, room), {1: b.lengths.choices})
            logits, presents = step.run(tokens, {name: step.empty(name) for name in self._signature.presents})
            self._caches = {name: _Cache(x.type, step.growing_axis(name, x)) for name, x in presents.items()}
            for name, x in presents.items():
                beside = step.beside(x)
                presents[name] = beside.widened_to(
                    beside.filled(x), self._caches[name].axis, _room(sizes.max_length)
                )
            return self._model(step, logits, presents, [], sizes)

    def decode(self, sizes: Sizes, options: Options) -> Model:
        if not self._caches:
            self.prefill(sizes, options)
        with concerning(self.file.path):
            step = self._step(options, 1)
            plain = OnnxBuilder(step.graph, "position")
            held = plain(ops.Add(), step.prompt_length, plain.input(GENERATED, Type(INT32, ())))
            b = step.start(held, range(1, _room(sizes.max_length)), past=True)
            buffers, pasts = [], {}
            for name, cache in self._caches.items():
                buffers.append(b.input(name, cache.of_length(_room(sizes.max_length))))
                pasts[name] = b.mark(buffers[-1], {cache.axis: b.lengths.choices}, [cache.axis])
            logits, presents = step.run(step.tokens, pasts)
            for name, x in presents.items():
                step.check_growth(name, x, self._caches[name].axis)
                presents[name] = step.beside(x).filled(x)
            return self._model(step, logits, presents, buffers, sizes)

    def _step(self, options: Options, tokens: int) -> "_Step":
        if options.dims or options.shapes:
            raise Error(
                "a decoder's file takes no dims and no shapes; give max_length, prompt_length and batch"
            )
        self._signature.check_fixed(options.fixed)
        return _Step(self.file, self._signature, self._weight_names, options.fixed, tokens)

    def _model(
        self, step: "_Step", logits: Value, presents: Mapping[str, Value], buffers: list[Value], sizes: Sizes
    ) -> Model:
        graph, state = step.graph, self._signature.presents
        graph.outputs = {LOGITS: logits} | {state[name]: x for name, x in presents.items()}
        prune(graph)
        if sizes.batch > 1:
            run_on_batch(graph, [step.tokens, step.prompt_lengths, *buffers], sizes.batch)
        store_filled_weights(graph)
        for name, output in state.items():
            x = graph.values.get(name) or graph.add_value(name, graph.outputs[output].type, Role.INPUT)
            x.role, x.data, x.initializer = Role.CONSTANT, Data.zeros(x.type), True
        return Model(graph, buffers=list(state), state=state, name=self.name)


class _Step:
    """One run of the file, on one row."""

    b: VaryingBuilder
    _has_past: bool

    def __init__(
        self,
        file: OnnxModel,
        signature: names.Signature,
        weight_names: dict[bytes, str],
        fixed: Mapping[str, Array],
        tokens: int,
    ) -> None:
        self._file, self._signature, self._weight_names, self._fixed = file, signature, weight_names, fixed
        self.graph = Graph()
        plain = OnnxBuilder(self.graph, "position")
        self.tokens = plain.input(TOKENS, Type(INT32, (1, tokens)))
        self.prompt_lengths = plain.input(PROMPT_LENGTHS, Type(INT32, (1,)))
        self.prompt_length = plain.reshape(self.prompt_lengths, ())

    def start(self, number: Value, choices: range, past: bool) -> VaryingBuilder:
        """The number that varies is the length of the past, if there is one, and else that of the prompt."""
        number = OnnxBuilder(self.graph, "position").cast(number, INT64)
        lengths = Lengths(number, choices, range(choices.start + past, choices.stop + past))
        self.b, self._has_past = VaryingBuilder(self.graph, "position", lengths=lengths), past
        return self.b

    def beside(self, x: Value) -> VaryingBuilder:
        """A builder whose work is charged to the node that makes x."""
        if not (node := x.producer):
            return self.b
        return self.b.but(
            name=node.name, sources=node.origin.sources, settings=node.settings, position=node.position
        )

    def empty(self, name: str) -> Value:
        return self.b.constant(
            np.empty(self._signature.empty[name]), input_dtype(self._signature.inputs[name])
        )

    def growing_axis(self, name: str, present: Value) -> int:
        axis = min(self.b.extents(present), default=0)
        self.check_growth(name, present, axis)
        return axis

    def check_growth(self, name: str, present: Value, axis: int) -> None:
        lengths, is_alone = self.b.lengths, self.b.extents(present).keys() <= {axis}
        grows = (lengths.shape(present)[:, axis : axis + 1].sum(axis=1) == lengths.positions) & is_alone
        lengths.check(
            grows,
            f"{self._signature.presents[name]!r} is not {name!r} with the new tokens added along one axis; "
            "for a state of fixed size, use ipusim.compile with the option state",
        )

    def run(self, tokens: Value, pasts: Mapping[str, Value]) -> tuple[Value, dict[str, Value]]:
        """The logits after the last token, and the present for each past."""
        stored = {tensor.name for tensor in self._file.proto.graph.initializer}
        defaults = {name for name in stored if name not in self._fixed and not self._signature.is_fed(name)}
        needed = (name for name in self._signature.inputs if name not in pasts and name not in defaults)
        inputs = {name: self._input(name, tokens) for name in needed}
        importer = VaryingImporter(self._file, self.graph, self.b.lengths, self._weight_names)
        outputs = {name: as_tensor(y) for name, y in importer.outputs(inputs | dict(pasts)).items() if y}
        presents = {name: outputs[output] for name, output in self._signature.presents.items()}
        return self._last(outputs[names.LOGITS]), presents

    def _input(self, name: str, tokens: Value) -> Value:
        b, declared = self.b, self._signature.inputs[name]
        dtype, rank = input_dtype(declared), len(names.dimensions(declared))
        total, new = np.array(b.lengths.positions), b.lengths.shape(tokens)[:, 1]
        if name == names.IDS:
            return b.cast(tokens, dtype)
        if name == names.MASK:
            return b.marked(b.full((1, int(total.max())), 1, dtype), {1: total})
        if name in names.POSITIONS:
            places = b.lengths.number if self._has_past else b.marked(b.positions(tokens.shape, 1), {1: new})
            return b.reshape(b.cast(places, dtype), tokens.shape[1:] if rank == 1 else tokens.shape)
        if name in self._fixed:
            return self._constant(name, tokens)
        if name in names.LAST_PLACE or name in names.TOTAL:
            number = b.from_table(total - (name in names.LAST_PLACE))
        elif name == names.HAS_PAST or name in names.KEPT_LOGITS:
            number = b.constant(int(self._has_past or name != names.HAS_PAST))
        else:
            raise Error(
                f"a decoder has no value for the input {name!r}; make it a constant with --fix {name}=VALUE "
                "(in Python, fixed=)"
            )
        return b.reshape(b.cast(number, dtype), [1] * rank)

    def _constant(self, name: str, tokens: Value) -> Value:
        """One number fills the input, which may have the shape of the tokens."""
        b, inputs = self.b, self._signature.inputs
        array = as_dtype(f"the fixed input {name!r}", self._fixed[name], input_dtype(inputs[name]))
        declared = names.dimensions(inputs[name])
        if array.size != 1:
            return b.constant(array)
        if declared == names.dimensions(inputs[names.IDS]):
            return b.marked(b.full(tokens.shape, array.item(), array.dtype), b.extents(tokens))
        return b.full([n if isinstance(n, int) else 1 for n in declared], array.item(), array.dtype)

    def _last(self, logits: Value) -> Value:
        b, extents = self.beside(logits), self.b.extents(logits)
        if len(extents) == 1 and (axis := min(extents)) < logits.type.rank - 1:
            logits = only_at(self.graph, logits, axis, b.reshape(self.b.from_table(extents[axis] - 1), (1,)))
        if not logits.shape or logits.type.size != logits.shape[-1] or b.extents(logits):
            raise Error(f"{names.LOGITS!r} must be [batch, sequence, vocabulary], or just the last token's")
        return b.reshape(logits, (1, logits.type.size))


def _room(length: int) -> int:
    """At least two, so that the axis of the positions shows itself by varying."""
    return max(length, 2)
