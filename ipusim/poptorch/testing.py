"""Comparisons for scripts' own checks."""

from typing import Any

import torch

from ipusim.poptorch.structures import parts


def allclose(ref: Any, other: Any) -> bool:
    """For tensors, or tuples, lists and dicts of them."""
    expected, found = parts(ref), parts(other)
    if expected is None or found is None:
        return expected is found and ref.shape == other.shape and torch.allclose(other.to(ref.dtype), ref)
    return expected.keys() == found.keys() and all(allclose(x, found[key]) for key, x in expected.items())
