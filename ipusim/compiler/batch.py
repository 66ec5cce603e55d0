"""The option that sets a model's batch, if there is one. Advice and `fit` change the batch through it."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from ipusim import ops
from ipusim.compiler.model import Model
from ipusim.compiler.options import Options
from ipusim.compiler.sources import load
from ipusim.errors import Error
from ipusim.ir import Graph

if TYPE_CHECKING:
    from ipusim.onnx_io.reader import OnnxModel

_FEW_NODES = 500  # importing these again adds little to a profile's time
_OF_A_SEQUENCE = re.compile("seq|len|time|step", re.IGNORECASE)  # a recurrent model's first dimension


class Batch(NamedTuple):
    size: int
    changed_to: Callable[[int], dict[str, Any]]
    """Gives the options for another size. Of `dims`, they hold only the entry that changes."""
    is_normalised: bool = False
    """Whether the results depend on its size, through a batch norm."""


def batch_of(model: Model, options: Options) -> Batch | None:
    if options.batch:
        return Batch(options.batch, lambda size: {"batch": size})
    if not model.file:
        return dim_as_batch(model, "batch")
    name = named_batch(options) or _leading_dim(model.file)
    batch = _shapes(model, options) if options.shapes else dim_as_batch(model, name)
    return batch if batch and _can_change(model.file, options, batch) else None


def named_batch(options: Options) -> str | None:
    """The dimension "batch", or else one with a name such as "batch_size"."""
    return min((name for name in options.dims if "batch" in name.lower()), key=len, default=None)


def normalises_batches(graph: Graph) -> bool:
    """Whether a batch norm is in training mode, and so takes its statistics from the micro-batch."""
    return any(isinstance(node.op, ops.BatchNormalization) for node in graph.all_nodes())


def dim_as_batch(model: Model, name: str) -> Batch | None:
    if name not in model.dims:
        return None
    return Batch(model.dims[name], lambda size: {"dims": {name: size}}, normalises_batches(model.graph))


def _leading_dim(file: OnnxModel) -> str:
    """The name of the first input's first dimension, which a profile counts as samples."""
    shapes = (x.type.tensor_type.shape.dim for x in file.proto.graph.input)
    name = next((x[0].dim_param for x in shapes if len(x) > 1), "")
    return "" if _OF_A_SEQUENCE.search(name) else name


def _shapes(model: Model, options: Options) -> Batch | None:
    """The first extent of the given shapes, if they all have the same."""
    shapes = {name: list(shape) for name, shape in options.shapes.items()}
    if (
        options.dims
        or min(map(len, shapes.values())) < 2
        or len(sizes := {x[0] for x in shapes.values()}) > 1
    ):
        return None

    def changed_to(size: int) -> dict[str, Any]:
        return {"shapes": {name: [size, *x[1:]] for name, x in shapes.items()}}

    return Batch(min(sizes), changed_to, normalises_batches(model.graph))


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
