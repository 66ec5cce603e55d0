"""The module and the layer that an op is filed under. They come from the model's own record, or are empty."""

import re
from collections.abc import Mapping

from ipusim.origin import Origin, Place

_NOWHERE = Place("")
_TO_FIRST_INDEX = re.compile(r"(?:[^.]+\.)*?\d+(?![^.])")  # encoder.layer.3, of encoder.layer.3.output
_TO_FIRST_NUMBERED_SCOPE = re.compile(r".*?\d(?=/|$)")  # encoder/layer3, of encoder/layer3/attention


def place_of(origin: Origin, places: Mapping[str, Place]) -> Place:
    """A fused op has that of the node that it is named after, or else of its last."""
    placed = [name for name in origin.sources if name in places or not places]
    if not placed:
        return _NOWHERE
    name = origin.name if origin.name in placed else placed[-1]
    return places[name] if places else scopes_of(name)


def scopes_of(name: str) -> Place:
    """The only record that TensorFlow's exporters, PopART and tile programs keep: "block1/dense/MatMul"."""
    return Place(name.rpartition("/")[0].strip("/"))


def layer_of(module: str) -> str:
    """Without a number in it, a PyTorch module is a layer of its own, and scopes go with their outermost."""
    if "/" in module:
        return numbered[0] if (numbered := _TO_FIRST_NUMBERED_SCOPE.match(module)) else module.split("/")[0]
    return indexed[0] if (indexed := _TO_FIRST_INDEX.match(module)) else module
