"""The models that are named with a prefix. Each is code, which builds a graph for any values of its dims."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ipusim.compiler.model import Model
from ipusim.compiler.modules import from_module
from ipusim.compiler.options import Options
from ipusim.errors import Error, concerning
from ipusim.examples import bound_dims, build_example, default_dims

if TYPE_CHECKING:
    from ipusim.onnx_io.reader import OnnxModel
    from ipusim.torch_io.hugging_face import Pretrained

EXAMPLE, HUGGING_FACE = "example:", "hf:"
_OWN_LOSS = "loss"  # the key in a Hugging Face model's output


class Family(ABC):
    name: str
    dims: Mapping[str, int]
    """With their defaults."""
    definition: str
    """All that decides its graphs."""
    files: Sequence[Path] = ()
    """Those that it may read."""

    def model(self, options: Options) -> Model:
        """The graph is the caller's to change."""
        if options.shapes:
            raise Error(f"{self.name} takes dims, and no shapes")
        return replace(self._model(options), dims={**self.dims, **options.dims})

    def prepare(self, options: Options) -> None:  # noqa: B027
        """Do now the slow work that later calls of `model` can share."""

    @abstractmethod
    def _model(self, options: Options) -> Model: ...


def family_named(name: str) -> Family | None:
    if name.startswith(EXAMPLE):
        return _Example(name)
    return _HuggingFace(pretrained_named(name)) if name.startswith(HUGGING_FACE) else None


class Resumed(Family):
    """With the tensors that `save` wrote."""

    def __init__(self, family: Family, checkpoint: OnnxModel) -> None:
        self.family, self.checkpoint = family, checkpoint
        self.name, self.dims, self.definition = family.name, family.dims, family.definition
        self.files = [*family.files, *(file.path for file in checkpoint.storage.files)]

    def _model(self, options: Options) -> Model:
        return self.family.model(options).restored(self.checkpoint)


class _Example(Family):
    def __init__(self, name: str) -> None:
        self.name = self.definition = name
        self.dims = default_dims(name.removeprefix(EXAMPLE))

    def _model(self, options: Options) -> Model:
        with_loss = options.optimizer is not None and not options.loss
        graph, loss, sampler = build_example(self.name.removeprefix(EXAMPLE), options.dims, with_loss)
        weights = [x.name for x in graph.values.values() if x.initializer]
        return Model(graph, parameters=weights, loss=loss, name=self.name, sampler=sampler)


class _HuggingFace(Family):
    """Capturing takes longer than compiling, so it keeps what it has captured."""

    def __init__(self, pretrained: Pretrained) -> None:
        from ipusim.torch_io.hugging_face_inputs import Inputs

        self.name, self.files = HUGGING_FACE + pretrained.location, pretrained.files
        self.definition = pretrained.config.to_json_string()
        with concerning(self.name):
            self._pretrained, self._module = pretrained, pretrained.skeleton()
            self._inputs = Inputs(self._module)
        self.dims = self._inputs.dims
        self._captured: dict[tuple[object, ...], Model] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return _HuggingFace, (self._pretrained,)

    def prepare(self, options: Options) -> None:
        self._shared(options)

    def _model(self, options: Options) -> Model:
        return self._shared(options).copy()

    def _shared(self, options: Options) -> Model:
        training = options.optimizer is not None
        labelled = options.loss == _OWN_LOSS or (training and not options.loss)
        with concerning(self.name):
            dims = bound_dims(self._inputs.defaults_beside(options.dims), options.dims)
            if (key := (*dims.values(), training, labelled)) not in self._captured:
                self._captured[key] = self._capture(dims, training, labelled)
        return self._captured[key]

    def _capture(self, dims: Mapping[str, int], training: bool, labelled: bool) -> Model:
        from ipusim.torch_io.hugging_face import silenced

        sampler = partial(self._inputs.sample, dims, labelled)
        inputs = sampler(np.random.default_rng(0)) | self._inputs.constants
        with silenced():
            model = from_module(self._module.train(training), inputs, self._pretrained.weight)
        return replace(model, name=self.name, loss=_OWN_LOSS if labelled else None, sampler=sampler)


def require_transformers() -> None:
    try:
        import_module("ipusim.torch_io.hugging_face")
    except (ImportError, Error) as error:  # the package refuses to load without torch
        raise Error("Hugging Face models need the extra `hf`: pip install 'ipusim[hf]'") from error


def pretrained_named(name: str) -> Pretrained:
    require_transformers()
    from ipusim.torch_io.hugging_face import Pretrained

    with concerning(name):
        return Pretrained(name.removeprefix(HUGGING_FACE))
