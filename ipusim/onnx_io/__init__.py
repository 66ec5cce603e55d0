"""ONNX files in. The `onnx` package is imported only once a model is loaded."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import TYPE_CHECKING, Protocol, TypeAlias

from ipusim.dtypes import Array
from ipusim.errors import Error, concerning
from ipusim.ir import Graph

if TYPE_CHECKING:
    import onnx

    from ipusim.onnx_io.reader import OnnxModel

__all__ = ["Source", "load_model", "opened"]


class Exported(Protocol):
    """What `torch.onnx.export` returns."""

    @property
    def model_proto(self) -> onnx.ModelProto: ...


Source: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto | Exported | OnnxModel"


def opened(model: Source) -> OnnxModel:
    """The model as it is now, whatever its owner does with it later."""
    import onnx

    from ipusim.onnx_io.reader import OnnxModel, check_text, parse_model, read_model

    if isinstance(model, OnnxModel):
        return model
    if isinstance(model, str | os.PathLike):
        return read_model(model)
    if isinstance(model, bytes):
        return OnnxModel(parse_model(model))
    if not isinstance(proto := getattr(model, "model_proto", model), onnx.ModelProto):
        raise Error(
            "a model is a path, an onnx.ModelProto, its bytes, or what torch.onnx.export(..., dynamo=True) "
            f"returns; not a {type(model).__name__}"
        )
    check_text(proto)
    return OnnxModel(deepcopy(proto))


def load_model(
    model: Source,
    *,
    dims: Mapping[str, int],
    shapes: Mapping[str, Sequence[int]],
    fixed: Mapping[str, Array] | None = None,
    state: Mapping[str, str] | None = None,
    training: bool = False,
) -> Graph:
    """The model as a graph of static shapes, in which each initialiser is a constant of the same name.

    `dims` binds symbolic dimensions, `shapes` gives whole shapes, and `fixed` makes inputs constants. `state`
    names the outputs that keep an input's shape. With `training`, batch normalisation updates its running
    statistics. A large tensor is read now only if it decides a shape.
    """
    from ipusim.onnx_io.importer import import_model

    source = opened(model)
    with concerning(source.path):
        return import_model(source.proto, source.storage, dims, shapes, fixed or {}, state or {}, training)
