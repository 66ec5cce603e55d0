"""The built-in examples as models to compile, and their checkpoints.

An example's graph is code. Its checkpoint is an ONNX file without nodes, with its name and its tensors.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, TypeAlias

from ipusim.compiler.options import Options
from ipusim.errors import Error
from ipusim.examples import Example, build_example
from ipusim.ir import Data, Graph, Role, Type
from ipusim.passes.training import names

if TYPE_CHECKING:
    import onnx

Model: TypeAlias = "str | os.PathLike[str] | onnx.ModelProto"

_PREFIX = "example:"
_PRODUCER = "ipusim example checkpoint"
_HEAD_BYTES = 64  # protobuf writes the producer's name second, after the IR version


def open_example(model: Model, options: Options) -> Example | None:
    """The example that `model` names or is a checkpoint of. None for any other model."""
    tensors: Mapping[str, tuple[Type, Data]] = {}
    if isinstance(model, str) and model.startswith(_PREFIX):
        name = model
    elif _is_checkpoint(model):
        from ipusim.onnx_io.checkpoint import read_tensors

        name, tensors = read_tensors(model)
    else:
        return None
    if options.shapes:
        raise Error(f"{name} takes dims, and no shapes")
    with_its_loss = options.optimizer is not None and not options.loss
    example = build_example(name.removeprefix(_PREFIX), options.dims, with_its_loss)
    _restore(example.graph, name, tensors)
    return example


def as_onnx(model: Model) -> Model:
    """The model of which a checkpoint is a copy."""
    from ipusim.onnx_io.checkpoint import empty_model

    return empty_model(model, _PRODUCER) if isinstance(model, str) and model.startswith(_PREFIX) else model


def _is_checkpoint(model: Model) -> bool:
    if not isinstance(model, str | os.PathLike):
        return getattr(model, "producer_name", None) == _PRODUCER
    if not os.path.isfile(model) or not os.access(model, os.R_OK):
        return False  # the importer will say what is wrong
    with open(model, "rb") as file:
        return _PRODUCER.encode() in file.read(_HEAD_BYTES)


def _restore(graph: Graph, example: str, tensors: Mapping[str, tuple[Type, Data]]) -> None:
    for name, (type, data) in tensors.items():
        if names.is_state(name):
            graph.add_value(name, type, Role.CONSTANT, data)
        elif (weight := graph.values.get(name)) and weight.initializer and weight.type == type:
            weight.data = data
        else:
            raise Error(
                f"the checkpoint holds {name!r} as {type}, which this form of {example} does not have; "
                "compile it with the optimizer, loss and dims that it was trained with"
            )
