"""The module and the layer that an op is filed under. They come from the model's own record, or are empty."""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile

from ipusim.origin import Origin, Place

_NOWHERE = Place("")
_INTO_SUBGRAPH = re.compile(r":(?:body|then_branch|else_branch)/")  # as the importer names inner nodes
_TO_FIRST_INDEX = re.compile(r"(?:[^.]+\.)*?\d+(?![^.])")  # encoder.layer.3, of encoder.layer.3.output
_TO_FIRST_NUMBERED_SCOPE = re.compile(r".*?\d(?=/|$)")  # encoder/layer3, of encoder/layer3/attention


def place_of(origin: Origin, places: Mapping[str, Place]) -> Place:
    """A fused op has that of the node that it is named after, or else of its last.

    One collective may carry the gradients of many layers, so it has the module that holds them all, if any.
    """
    placed = {
        name: places[name] if places else scopes_of(name)
        for name in origin.sources
        if name in places or not places
    }
    if not placed:
        return _NOWHERE
    if origin.added_by == "MergeCollectives" and len(set(placed.values())) > 1:
        return Place(_enclosing([place.module for place in placed.values()]))
    return placed[origin.name if origin.name in placed else next(reversed(placed))]


def scopes_of(name: str) -> Place:
    """The only record that TensorFlow's exporters, PopART and tile programs keep: "block1/dense/MatMul".

    A node in a loop's body or in a branch has its own scopes, or else those of the Loop or the If.
    """
    scopes = (part.rpartition("/")[0].strip("/") for part in reversed(_INTO_SUBGRAPH.split(name)))
    return Place(next(filter(None, scopes), ""))


def layer_of(module: str) -> str:
    """Without a number in it, a PyTorch module is a layer of its own, and scopes go with their outermost."""
    if "/" in module:
        return numbered[0] if (numbered := _TO_FIRST_NUMBERED_SCOPE.match(module)) else module.split("/")[0]
    return indexed[0] if (indexed := _TO_FIRST_INDEX.match(module)) else module


def _enclosing(modules: Sequence[str]) -> str:
    """The innermost module that is or holds each of these."""
    separator = "/" if any("/" in module for module in modules) else "."
    paths = (module.split(separator) for module in modules)
    shared = takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
    return separator.join(parts[0] for parts in shared)
