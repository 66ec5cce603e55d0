"""Built-in models: the true architectures, with seeded weights that are made only when a run needs them."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from numbers import Integral
from typing import NamedTuple

from ipusim.errors import Error, unknown
from ipusim.examples.layers import Example, Layers
from ipusim.examples.llama import LlamaSizes, llama, llama_logits
from ipusim.examples.text import LanguageModel
from ipusim.examples.transformers import BERT_BASE, BERT_LARGE, GPT2, bert, gpt2, gpt2_logits
from ipusim.examples.vision import mlp, resnet50

__all__ = ["NAMES", "Example", "bound_dims", "build_example", "default_dims", "language_model"]

_IMAGES, _TEXT = {"batch": 1}, {"batch": 1, "sequence": 128}
_LLAMA = asdict(LlamaSizes())
_EXAMPLES: dict[str, tuple[Callable[..., Example], dict[str, int]]] = {
    "mlp": (mlp, _IMAGES),
    "bert-base": (partial(bert, config=BERT_BASE), _TEXT),
    "bert-large": (partial(bert, config=BERT_LARGE), _TEXT),
    "gpt2": (partial(gpt2, config=GPT2), _TEXT),
    "llama2-7b": (llama, _TEXT | _LLAMA),
    "resnet50": (resnet50, _IMAGES),
}
NAMES = tuple(_EXAMPLES)


class Causal(NamedTuple):
    """An example that predicts the next token."""

    build: Callable[..., LanguageModel]
    dims: Mapping[str, int]
    positions: int | None = None

    def sized(self, dims: Mapping[str, int]) -> LanguageModel:
        return self.build(**_extents(self.dims, dims))


_CAUSAL = {
    "gpt2": Causal(lambda: partial(gpt2_logits, config=GPT2), {}, GPT2.positions),
    "llama2-7b": Causal(lambda **dims: partial(llama_logits, sizes=LlamaSizes(**dims)), _LLAMA),
}


def language_model(name: str) -> Causal:
    if name in _CAUSAL:
        return _CAUSAL[name]
    if name not in _EXAMPLES:
        raise unknown("example", name, NAMES)
    those = " and ".join(f"example:{each}" for each in _CAUSAL)
    raise Error(f"example:{name} predicts no next token, so it is no decoder; {those} are")


def default_dims(name: str) -> dict[str, int]:
    if name not in _EXAMPLES:
        raise unknown("example", name, NAMES)
    return dict(_EXAMPLES[name][1])


def build_example(name: str, dims: Mapping[str, int], training: bool = False) -> Example:
    """With `training`, the graph has the inputs that its loss needs, and that loss as its output."""
    extents = _extents(default_dims(name), dims)
    build, _ = _EXAMPLES[name]
    return build(Layers(training), **extents)


def _extents(defaults: Mapping[str, int], dims: Mapping[str, int]) -> dict[str, int]:
    """Heads are not grouped unless `kv_heads` says so."""
    extents = bound_dims(defaults, dims)
    if "kv_heads" in extents and "kv_heads" not in dims:
        extents["kv_heads"] = extents["heads"]
    return extents


def bound_dims(defaults: Mapping[str, int], dims: Mapping[str, int]) -> dict[str, int]:
    for dim, extent in dims.items():
        if dim not in defaults:
            raise unknown("dimension", dim, defaults)
        if not isinstance(extent, Integral) or extent < 1:
            raise Error(f"dimension {dim!r} must be a whole number of at least 1, not {extent!r}")
    return {dim: int(dims.get(dim, defaults[dim])) for dim in defaults}
