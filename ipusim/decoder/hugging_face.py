"""The decoders of transformers, by name or as modules. It imports torch only when it is given one."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ipusim.compiler.families import HUGGING_FACE, pretrained_named, require_transformers
from ipusim.compiler.model import Model
from ipusim.compiler.modules import Module
from ipusim.compiler.options import Options
from ipusim.decoder.source import LOGITS, DecoderSource, Sizes
from ipusim.errors import Error, concerning
from ipusim.ir import Data, Role, Stored

if TYPE_CHECKING:
    from ipusim.torch_io.decoders.text import Tokenizer
    from ipusim.torch_io.hugging_face import Pretrained
    from ipusim.torch_io.program import Translated


class HuggingFaceDecoder(DecoderSource):
    """Capturing takes longer than compiling, so it keeps what it has captured."""

    def __init__(self, model: str | Module, pretrained: Pretrained | None = None) -> None:
        """`model` is "hf:NAME", or a module, which is left as it is. A sweep sends a name with its config."""
        pretrained = pretrained or (pretrained_named(model) if isinstance(model, str) else None)
        from ipusim.torch_io.decoders.language_model import LanguageModel

        self.name = HUGGING_FACE + pretrained.location if pretrained else type(model).__name__
        self.files = pretrained.files if pretrained else ()
        with concerning(self.name):
            self._model = (
                LanguageModel.of_pretrained(pretrained) if pretrained else LanguageModel.of_module(model)
            )
        self.definition = type(self._model.module).__name__ + self._model.module.config.to_json_string()
        self.most_positions = self._model.most_positions
        self._given = (self.name if pretrained else model), pretrained
        self._prefills: dict[Sizes, Model] = {}
        self._decodes: dict[tuple[int, int], Model] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return HuggingFaceDecoder, self._given

    def prefill(self, sizes: Sizes, options: Options) -> Model:
        self._check(options)
        return self._prefill(sizes).copy()

    def decode(self, sizes: Sizes, options: Options) -> Model:
        from ipusim.torch_io.decoders.steps import decode

        self._check(options)
        if (key := (sizes.batch, sizes.max_length)) not in self._decodes:
            first = self._prefill(sizes)
            cache = {name: first.graph.values[name].type for name in first.state}
            with concerning(self.name):
                self._decodes[key] = self._with_state(decode(self._model, *key, cache))
        return self._decodes[key].copy()

    def _prefill(self, sizes: Sizes) -> Model:
        from ipusim.torch_io.decoders.steps import prefill

        if sizes not in self._prefills:
            with concerning(self.name):
                program = prefill(self._model, sizes.batch, sizes.prompt_length, sizes.max_length)
                self._prefills[sizes] = self._with_state(program)
        return self._prefills[sizes]

    def _with_state(self, program: Translated) -> Model:
        """Each part of the cache is an output, and in decode also an input. It becomes a buffer."""
        if program.state:
            raise Error(f"it changes its buffer {min(program.state)!r} as it runs, which is not supported")
        graph = program.graph
        state = {name: f"{name}/next" for name in graph.outputs if name != LOGITS}
        for name, output in state.items():
            new = graph.outputs[output] = graph.outputs.pop(name)
            old = graph.values.get(name) or graph.add_value(name, new.type, Role.CONSTANT)
            old.data = Data.zeros(new.type)
            old.role, old.initializer, old.stored_as = Role.CONSTANT, True, Stored.BUFFER
        return Model(
            graph,
            parameters=program.parameters,
            buffers=[*program.buffers, *state],
            state=state,
            name=self.name,
        )

    def _check(self, options: Options) -> None:
        for option in ("dims", "shapes", "fixed"):
            if getattr(options, option):
                raise Error(f"{self.name} takes no {option}; give max_length, prompt_length and batch")


def tokenizer_of(name: str) -> Tokenizer:
    """Of "hf:NAME", or the name or the folder alone."""
    require_transformers()
    from ipusim.torch_io.decoders.text import Tokenizer

    with concerning(name):
        return Tokenizer(name.removeprefix(HUGGING_FACE))
