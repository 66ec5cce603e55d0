"""The front end for PyTorch modules. It imports torch only when it is given one."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ipusim.compiler.model import Model
from ipusim.dtypes import Array

if TYPE_CHECKING:
    from ipusim.torch_io.capture import Capture

Module: TypeAlias = Any
"""A `torch.nn.Module` or a `torch.export.ExportedProgram`."""


def is_module(source: object) -> bool:
    """If torch has not been imported, nothing is a module, so this need not import it."""
    torch = sys.modules.get("torch")
    return bool(torch and isinstance(source, torch.nn.Module | torch.export.ExportedProgram))


def from_module(
    module: Module | Capture, inputs: object = None, weights: Callable[[str], Array] | None = None
) -> Model:
    """A module as a `Model`, which can be compiled many times, with any options.

    `weights` gives the tensors on the meta device by name, if a run needs them.
    """
    from ipusim.torch_io.capture import Capture, capture
    from ipusim.torch_io.program import translated
    from ipusim.torch_io.tensors import known_integers

    captured = module if isinstance(module, Capture) else capture(module, inputs)
    integers = known_integers(captured.arguments.tensors)
    sampler = partial(_examples, integers) if integers else None
    return Model(**vars(translated(captured, weights)), name=type(captured.source).__name__, sampler=sampler)


def _examples(integers: dict[str, Array], random: np.random.Generator) -> dict[str, Array]:
    """Sample inputs reuse the given integers, since random indices, labels or masks may make no sense."""
    return integers
