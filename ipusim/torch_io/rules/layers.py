"""Layers that have a routine on the IPU, or a gradient of their own."""

from typing import Any

import torch
from torch import Tensor

from ipusim.ir import Value
from ipusim.ops import training_forms
from ipusim.torch_io.registry import TorchBuilder, aten, decomposes, keep_whole, translates

keep_whole(aten.linear.default, aten.matmul.default, aten.softmax.int, aten.log_softmax.int)
keep_whole(aten.layer_norm, aten.scaled_dot_product_attention, aten.lstm.input, aten.gru.input)


@translates(aten.native_dropout.default)
def dropout(b: TorchBuilder, x: Value, ratio: float, train: bool | None) -> tuple[Value, Value]:
    return training_forms.dropout(b, x, 0 if train is False else ratio)


@decomposes(aten.embedding.default)
def embedding(table: Tensor, indices: Tensor, padding: int, by_frequency: bool, sparse: bool) -> Any:
    if padding < 0:
        return NotImplemented
    rows = aten.embedding(table, indices)
    return torch.where((indices == padding).unsqueeze(-1), rows.detach(), rows)
