"""From whatever a user gives as a model to a `Model`, and the front end for ONNX files.

A model without a file is code. Its checkpoint is an ONNX file without nodes, with its name and its tensors.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from ipusim.compiler.families import Family, Resumed, family_named
from ipusim.compiler.model import Model
from ipusim.compiler.modules import Module, from_module, is_module
from ipusim.compiler.options import Options
from ipusim.errors import Error
from ipusim.onnx_io import Source, load_model, opened
from ipusim.passes.fixed_inputs import fix_inputs

if TYPE_CHECKING:
    from ipusim.onnx_io.reader import OnnxModel

Opened: TypeAlias = "OnnxModel | Family | Model"
"""Read or captured, so that compiling it again does not repeat that."""
Given: TypeAlias = "Source | Module | Opened"

_PRODUCER = "ipusim example checkpoint"


def open_model(source: Given, inputs: object = None) -> Opened:
    if is_module(source):
        return from_module(source, inputs)
    if inputs is not None:
        remedy = "wrap a function in one" if callable(source) else "give any other model dims or shapes"
        raise Error(f"inputs is for a PyTorch module, an instance of torch.nn.Module; {remedy}")
    if isinstance(source, Model | Family):
        return source
    if isinstance(source, str) and (family := family_named(source)):
        return family
    if isinstance(source, str | os.PathLike) and os.path.isfile(os.path.join(source, "config.json")):
        raise Error(f"{source} is the folder of a Hugging Face model; write hf:{source}")
    if (file := opened(source)).proto.producer_name != _PRODUCER:
        return file
    if not (family := family_named(name := file.proto.graph.name)):
        raise Error(f"this checkpoint has only the tensors of {name!r}; give it to that Model's restored()")
    return Resumed(family, file)


def load(source: Given, options: Options) -> Model:
    """With the options `dims`, `shapes` and `fixed` applied. The graph is the caller's to change."""
    source = open_model(source)
    if options.decoder_sizes:
        return _decoder(source, options)
    if isinstance(source, Model):
        check_fixed_shapes(source, options)
        model = source.copy()
    elif isinstance(source, Family):
        model = source.model(options)
    else:
        return _imported(source, options)
    fix_inputs(model.graph, options.fixed)
    return model


def _decoder(source: Opened, options: Options) -> Model:
    """A decoder arrives with its programs joined and its options applied. Any other model is refused."""
    if isinstance(source, Model) and len(source.graph.programs) > 1:
        return source.copy()
    if (name := next(iter(options.decoder_sizes))) == "batch":
        raise Error(
            "batch is for a decoder, which also takes max_length; the batch of any other model is one of its "
            "dims (--dim batch=N)"
        )
    raise Error(f"{name} is for a decoder; use ipusim.compile_decoder, or the command generate")


def check_fixed_shapes(model: Model, options: Options) -> None:
    if options.dims or options.shapes:
        raise Error(f"the shapes of {model.title} are fixed, so it takes no dims and no shapes")


def as_onnx(model: Model) -> Source:
    """The file of which a checkpoint is a copy."""
    from ipusim.onnx_io.checkpoint import empty_model

    return model.file or empty_model(model.title, _PRODUCER)


def _imported(file: OnnxModel, options: Options) -> Model:
    training = options.optimizer is not None
    graph = load_model(
        file,
        dims=options.dims,
        shapes=options.shapes,
        fixed=options.fixed,
        state=options.state,
        training=training,
    )
    return (Model.as_marked if training else Model)(
        graph, name=Path(file.path or "").name, dims=options.dims, file=file
    )
