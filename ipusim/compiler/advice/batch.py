"""The option that sets a model's batch, if there is one."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from ipusim.compiler.model import Model
from ipusim.compiler.options import Options
from ipusim.compiler.sources import load
from ipusim.errors import Error

if TYPE_CHECKING:
    from ipusim.onnx_io.reader import OnnxModel

_FEW_NODES = 500  # importing these again adds little to a profile's time


class Batch(NamedTuple):
    size: int
    changed_to: Callable[[int], dict[str, Any]]


def batch_of(model: Model, options: Options) -> Batch | None:
    if options.batch:
        return Batch(options.batch, lambda size: {"batch": size})
    if not model.file:
        return _dim(model, "batch")
    batch = _shapes(options) if options.shapes else _dim(model, _leading_dim(model.file, options))
    return batch if batch and _can_change(model.file, options, batch) else None


def _dim(model: Model, name: str) -> Batch | None:
    return Batch(model.dims[name], lambda size: {"dims": {name: size}}) if name in model.dims else None


def _leading_dim(file: OnnxModel, options: Options) -> str:
    """The one that a profile counts as samples."""
    shapes = (x.type.tensor_type.shape.dim for x in file.proto.graph.input)
    return "batch" if "batch" in options.dims else next((x[0].dim_param for x in shapes if len(x) > 1), "")


def _shapes(options: Options) -> Batch | None:
    """If they all start with the same extent."""
    shapes = {name: list(shape) for name, shape in options.shapes.items()}
    if (
        options.dims
        or min(map(len, shapes.values())) < 2
        or len(sizes := {x[0] for x in shapes.values()}) > 1
    ):
        return None
    return Batch(min(sizes), lambda size: {"shapes": {name: [size, *x[1:]] for name, x in shapes.items()}})


def _can_change(file: OnnxModel, options: Options, batch: Batch) -> bool:
    """A file may name its batch, and yet spell the size out in a Reshape. Importing it again tells."""
    if len(file.proto.graph.node) > _FEW_NODES and not options.fixed and not options.shapes:
        return True
    [(name, entries)] = batch.changed_to(2 * batch.size).items()
    changes: dict[str, Any] = {name: {**getattr(options, name), **entries}}
    try:
        with warnings.catch_warnings(action="ignore"):
            load(file, replace(options, **changes))
    except Error:
        return False
    return True
