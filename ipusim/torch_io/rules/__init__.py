"""Our own accounts of operators, where PyTorch's are missing, unfaithful, or break up an IPU's routine."""

from ipusim.torch_io.rules import (
    arithmetic,
    control,
    factories,
    gradients,
    indexing,
    layers,
    linear_algebra,
    norms,
    ordering,
    random,
    reductions,
    special,
    views,
)

__all__ = [
    "arithmetic",
    "control",
    "factories",
    "gradients",
    "indexing",
    "layers",
    "linear_algebra",
    "norms",
    "ordering",
    "random",
    "reductions",
    "special",
    "views",
]
