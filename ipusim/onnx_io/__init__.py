"""ONNX files in. The `onnx` package is imported only once a model is loaded."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Protocol, TypeAlias

from ipusim.errors import Error
from ipusim.ir import Graph

if TYPE_CHECKING:
    import onnx

__all__ = ["Source", "load_model", "unwrapped"]


class Exported(Protocol):
    """What `torch.onnx.export` returns."""

    @property
    def model_proto(self) -> onnx.ModelProto: ...


Source: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto | Exported"


def unwrapped(model: Source) -> str | os.PathLike[str] | onnx.ModelProto:
    """A path or a proto."""
    if isinstance(model, str | os.PathLike):
        return model
    import onnx

    from ipusim.onnx_io.reader import parse_model

    proto = parse_model(model) if isinstance(model, bytes) else getattr(model, "model_proto", model)
    if not isinstance(proto, onnx.ModelProto):
        raise Error(
            "a model is a path, an onnx.ModelProto, its bytes, or what torch.onnx.export(..., dynamo=True) "
            f"returns; not a {type(model).__name__}"
        )
    return proto


def load_model(
    model: Source, *, dims: Mapping[str, int], shapes: Mapping[str, Sequence[int]], training: bool = False
) -> Graph:
    """The model as a graph of static shapes, in which each initialiser is a constant of the same name.

    `dims` binds symbolic dimensions and `shapes` whole inputs. With `training`, batch normalisation updates
    its running statistics. An external file is opened now only for a tensor that decides a shape.
    """
    from ipusim.onnx_io.importer import import_model
    from ipusim.onnx_io.reader import Storage, check_text, read_model

    if not isinstance(source := unwrapped(model), str | os.PathLike):
        check_text(source)
        return import_model(source, Storage(os.getcwd()), dims, shapes, training)
    try:
        return import_model(*read_model(source), dims, shapes, training)
    except Error as error:
        error.args = (f"{os.fspath(source)}: {error}",)
        raise
