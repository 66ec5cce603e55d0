"""The built-in examples as models to compile, and their checkpoints.

An example's graph is code. Its checkpoint is an ONNX file without nodes, with its name and its tensors.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, TypeAlias

from ipusim.compiler.checkpoints import is_state
from ipusim.compiler.options import Options
from ipusim.errors import Error
from ipusim.examples import Example, build_example
from ipusim.ir import Data, Graph, Role, Type
from ipusim.onnx_io import Source, opened
from ipusim.passes.fixed_inputs import fix_inputs

if TYPE_CHECKING:
    from ipusim.onnx_io.reader import OnnxModel

Model: TypeAlias = "str | OnnxModel"
"""The name of an example, or a model that is open."""

_PREFIX = "example:"
_PRODUCER = "ipusim example checkpoint"


def open_model(model: Source) -> Model:
    return model if isinstance(model, str) and model.startswith(_PREFIX) else opened(model)


def open_example(model: Model, options: Options) -> Example | None:
    """The example that `model` names or is a checkpoint of. None for any other model."""
    tensors: Mapping[str, tuple[Type, Data]] = {}
    if isinstance(model, str):
        name = model
    elif model.proto.producer_name == _PRODUCER:
        from ipusim.onnx_io.checkpoint import read_tensors

        name, tensors = read_tensors(model)
    else:
        return None
    if options.shapes:
        raise Error(f"{name} takes dims, and no shapes")
    with_its_loss = options.optimizer is not None and not options.loss
    example = build_example(name.removeprefix(_PREFIX), options.dims, with_its_loss)
    _restore(example.graph, name, tensors)
    fix_inputs(example.graph, options.fixed)
    return example


def as_onnx(model: Model) -> Source:
    """The model of which a checkpoint is a copy."""
    from ipusim.onnx_io.checkpoint import empty_model

    return empty_model(model, _PRODUCER) if isinstance(model, str) else model


def _restore(graph: Graph, example: str, tensors: Mapping[str, tuple[Type, Data]]) -> None:
    for name, (type, data) in tensors.items():
        if is_state(name, tensors):
            graph.add_value(name, type, Role.CONSTANT, data)
        elif (weight := graph.values.get(name)) and weight.initializer and weight.type == type:
            weight.data = data
        else:
            raise Error(
                f"the checkpoint holds {name!r} as {type}, which this form of {example} does not have; "
                "compile it with the optimizer, loss and dims that it was trained with"
            )
