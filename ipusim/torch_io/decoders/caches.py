"""Caches of a fixed length. transformers makes its masks from the sizes and the offset that they report."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, TypeAlias

import torch
import transformers
from torch import Tensor

from ipusim.errors import Error

Entry: TypeAlias = tuple[Tensor, ...]
"""A layer's keys and values, each [batch, heads, positions, width]."""
POSITIONS = 2


class LayerIndex:
    """A layer's index that only the cache can read. Whatever else is done with it raises."""

    def __init__(self, number: int) -> None:
        self.number = number

    def _refuse(self, *others: object) -> Any:
        raise Error("a layer reads its own index")

    __bool__ = __eq__ = __hash__ = __format__ = __str__ = _refuse


class FixedCache(transformers.Cache, ABC):
    """For one call of the model."""

    is_compileable = True

    def __init__(self, length: int, before: int | Tensor, old: Mapping[int, Entry]) -> None:
        """Attention sees `length` positions, and `before` of them precede the new tokens."""
        super().__init__(layers=[])
        self._length, self._before = length, before
        self.old = dict(old)
        self.written: dict[int, Entry] = {}
        """What each layer leaves for the next token."""

    def __bool__(self) -> bool:
        return True

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: Any, *args: Any, **kwargs: Any
    ) -> Any:
        layer = layer_idx.number if isinstance(layer_idx, LayerIndex) else layer_idx
        if layer in self.written:
            raise Error(f"it writes the cache of layer {layer} twice for one token, which is not supported")
        seen, self.written[layer] = self._updated(layer, (key_states, value_states))
        return seen

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._length, 0

    def get_query_offset(self, layer_idx: int = 0) -> Any:
        return self._before

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self._before

    @abstractmethod
    def _updated(self, layer: int, new: Entry) -> tuple[Entry, Entry]:
        """What attention sees, and what is kept."""


class PromptCache(FixedCache):
    """The prompt attends to itself alone, and is kept between zeros."""

    def __init__(self, is_token: Tensor, margins: tuple[int, int]) -> None:
        super().__init__(is_token.shape[1], before=0, old={})
        self._is_token, self._margins = is_token, margins

    def _updated(self, layer: int, new: Entry) -> tuple[Entry, Entry]:
        if len(self._is_token) > 1:  # padding attends to nothing, which can give NaN, and no mask hides that
            new = tuple(torch.where(self._is_token[:, None, :, None], x, 0) for x in new)
        return new, tuple(torch.nn.functional.pad(x, (0, 0, *self._margins)) for x in new)


class InPlaceCache(FixedCache):
    """The new token overwrites one position."""

    def __init__(self, old: Mapping[int, Entry], length: int, slot: Tensor, tracer: Tensor) -> None:
        """`tracer` stands for the cache's length, so the graph shows whether the model counts by that."""
        super().__init__(length, before=slot, old=old)
        self._slot, self._tracer = slot.reshape(1), tracer

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self._tracer

    def _updated(self, layer: int, new: Entry) -> tuple[Entry, Entry]:
        pairs = zip(self.old[layer], new, strict=True)
        entry = tuple(old.index_copy(POSITIONS, self._slot, x) for old, x in pairs)
        return entry, entry


class ShiftingCache(FixedCache):
    """The new token is always the last, as GPT-Neo and MPT need, at the price of a copy for each token."""

    def __init__(self, old: Mapping[int, Entry], length: int) -> None:
        super().__init__(length, before=length - 1, old=old)

    def _updated(self, layer: int, new: Entry) -> tuple[Entry, Entry]:
        pairs = zip(self.old[layer], new, strict=True)
        entry = tuple(torch.cat([old[:, :, 1:], x], POSITIONS) for old, x in pairs)
        return entry, entry
