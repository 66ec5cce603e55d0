"""A mixture of experts in static shapes: every expert takes every token, and the router picks the results.

transformers' own ways have shapes that depend on the routing, or copy an expert's weights for each token.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

EVERY_EXPERT = "ipusim_every_expert"


def _every_expert(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The arguments have the names that transformers gives them."""
    tokens, experts = len(hidden_states), torch.arange(len(self.down_proj))

    def projected(x: Tensor, name: str) -> Tensor:
        """To a row for each expert and token."""
        weight = getattr(self, name)
        y: Tensor = x @ (weight if self.is_transposed else weight.mT)
        return (y + getattr(self, f"{name}_bias")[:, None] if self.has_bias else y).flatten(0, 1)

    shared = hidden_states.expand(len(experts), -1, -1)
    if self.has_gate:
        inner = self._apply_gate(projected(shared, "gate_up_proj"))
    else:
        inner = self.act_fn(projected(shared, "up_proj"))
    results = projected(inner.unflatten(0, (-1, tokens)), "down_proj")
    if self.has_post_expert_norm:
        results = self._apply_post_expert_norm(results, experts.repeat_interleave(tokens))
    shares = torch.where(top_k_index == experts[:, None, None], top_k_weights, 0).sum(-1, keepdim=True)
    # An expert may overflow on a token that is not its own.
    chosen = torch.where(shares != 0, shares * results.unflatten(0, (-1, tokens)), 0)
    return chosen.sum(0).to(hidden_states.dtype)


ALL_EXPERTS_FUNCTIONS.register(EVERY_EXPERT, _every_expert)
