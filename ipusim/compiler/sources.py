"""The front ends for ONNX files and for the built-in examples.

A model without a file is code. Its checkpoint is an ONNX file without nodes, with its name and its tensors.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from ipusim.compiler.model import Model
from ipusim.compiler.options import Options
from ipusim.errors import Error
from ipusim.examples import build_example
from ipusim.onnx_io import Source, load_model, opened
from ipusim.passes.fixed_inputs import fix_inputs

if TYPE_CHECKING:
    from ipusim.onnx_io.reader import OnnxModel

Opened: TypeAlias = "str | OnnxModel"
"""The name of an example, or a file that is open."""

_PREFIX = "example:"
_PRODUCER = "ipusim example checkpoint"


def open_model(source: Source) -> Opened:
    return source if isinstance(source, str) and source.startswith(_PREFIX) else opened(source)


def load(source: Source | Model, options: Options) -> Model:
    """With the options `dims`, `shapes` and `fixed` applied. The graph is the caller's to change."""
    if isinstance(source, Model):
        if options.dims or options.shapes:
            raise Error(f"the shapes of {source.title} are fixed, so it takes no dims and no shapes")
        model = source.copy()
    elif isinstance(file := open_model(source), str):
        model = _example(file, options)
    elif file.proto.producer_name == _PRODUCER:
        if not (name := file.proto.graph.name).startswith(_PREFIX):
            raise Error(
                f"this checkpoint has only the tensors of {name!r}; give it to that Model's restored()"
            )
        model = _example(name, options).restored(file)
    else:
        return _imported(file, options)
    fix_inputs(model.graph, options.fixed)
    return model


def as_onnx(model: Model) -> Source:
    """The file of which a checkpoint is a copy."""
    from ipusim.onnx_io.checkpoint import empty_model

    return model.file or empty_model(model.title, _PRODUCER)


def _imported(file: OnnxModel, options: Options) -> Model:
    training = options.optimizer is not None
    graph = load_model(file, dims=options.dims, shapes=options.shapes, fixed=options.fixed, training=training)
    return (Model.as_marked if training else Model)(graph, name=Path(file.path or "").name, file=file)


def _example(name: str, options: Options) -> Model:
    if options.shapes:
        raise Error(f"{name} takes dims, and no shapes")
    training = options.optimizer is not None
    graph, loss, sampler = build_example(
        name.removeprefix(_PREFIX), options.dims, training and not options.loss
    )
    weights = [x.name for x in graph.values.values() if x.initializer]
    return Model(graph, parameters=weights, loss=loss, name=name, sampler=sampler)
