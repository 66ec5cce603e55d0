"""Built-in models: the true architectures, with seeded weights that are made only when a run needs them."""

from collections.abc import Callable, Mapping
from functools import partial
from numbers import Integral

from ipusim.errors import Error, unknown
from ipusim.examples.layers import Example, Layers
from ipusim.examples.transformers import BERT_BASE, BERT_LARGE, GPT2, bert, gpt2
from ipusim.examples.vision import mlp, resnet50

__all__ = ["NAMES", "Example", "bound_dims", "build_example", "default_dims"]

_IMAGES, _TEXT = {"batch": 1}, {"batch": 1, "sequence": 128}
_EXAMPLES: dict[str, tuple[Callable[..., Example], dict[str, int]]] = {
    "mlp": (mlp, _IMAGES),
    "bert-base": (partial(bert, config=BERT_BASE), _TEXT),
    "bert-large": (partial(bert, config=BERT_LARGE), _TEXT),
    "gpt2": (partial(gpt2, config=GPT2), _TEXT),
    "resnet50": (resnet50, _IMAGES),
}
NAMES = tuple(_EXAMPLES)


def default_dims(name: str) -> dict[str, int]:
    if name not in _EXAMPLES:
        raise unknown("example", name, NAMES)
    return dict(_EXAMPLES[name][1])


def build_example(name: str, dims: Mapping[str, int], training: bool = False) -> Example:
    """With `training`, the graph has the inputs that its loss needs, and that loss as its output."""
    extents = bound_dims(default_dims(name), dims)
    build, _ = _EXAMPLES[name]
    return build(Layers(training), **extents)


def bound_dims(defaults: Mapping[str, int], dims: Mapping[str, int]) -> dict[str, int]:
    for dim, extent in dims.items():
        if dim not in defaults:
            raise unknown("dimension", dim, defaults)
        if not isinstance(extent, Integral) or extent < 1:
            raise Error(f"dimension {dim!r} must be a whole number of at least 1, not {extent!r}")
    return {dim: int(dims.get(dim, defaults[dim])) for dim in defaults}
