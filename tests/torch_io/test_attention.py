"""Attention in pieces and over a cache, however PyTorch spells it."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ipusim
from ipusim import ops
from tests.torch_io.eager import SMALL_CHIP, Function, assert_close, assert_runs_alike, assert_trains_alike


def fused(q, k, v, shown):
    return F.scaled_dot_product_attention(q, k, v, shown, enable_gqa=True)


def spelt_out(q, k, v, shown):
    k, v = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v))
    return (q @ (k.mT * 8**-0.5)).masked_fill(~shown, -1e9).softmax(-1) @ v


def interleaved(q, k, v, shown):
    k, v = (x.repeat_interleave(2, 1) for x in (k, v))
    scores = torch.einsum("bhqd,bhkd->bhqk", q, k / 8**0.5).masked_fill(~shown, -1e9)
    return torch.einsum("bhqk,bhkd->bhqd", scores.softmax(-1), v)


def operands(queries, keys):
    shown = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    return torch.randn(2, 4, queries, 8), torch.randn(2, 2, keys, 8), torch.randn(2, 2, keys, 8), shown


def assert_only_matmuls_read(compiled, cache):
    large = [node for node in compiled.graph if any(x.type.size >= cache.numel() for x in node.inputs)]
    products = [node for node in large if not node.op.is_view]
    assert [(node.op, max(x.type.size for x in node.inputs)) for node in products] == [
        (ops.MatMul(), cache.numel())
    ] * 2


@pytest.mark.parametrize("attend", [fused, spelt_out, interleaved])
def test_only_two_matmuls_read_a_cache(attend):
    inputs = operands(1, 64)
    assert_only_matmuls_read(assert_runs_alike(Function(lambda _, *xs: attend(*xs)), inputs), inputs[1])


def test_only_two_matmuls_read_the_cache_of_an_export():
    module, inputs = Function(lambda _, *xs: fused(*xs)).eval(), operands(1, 64)
    compiled = ipusim.compile(torch.onnx.export(module, inputs, verbose=False).model_proto, target=SMALL_CHIP)
    [y] = compiled.run({name: x.numpy() for name, x in zip(compiled.inputs, inputs, strict=True)}).values()
    assert_close(y, module(*inputs))
    assert_only_matmuls_read(compiled, inputs[1])


@pytest.mark.parametrize("attend", [fused, spelt_out, interleaved])
def test_training_in_pieces(attend):
    *factors, shown = operands(11, 14)
    parts = {name: nn.Parameter(x) for name, x in zip("qkv", factors, strict=True)}
    module = Function(lambda m, shown: attend(m.q, m.k, m.v, shown).square().sum(), **parts)
    trainer = assert_trains_alike(module, (shown,), lr=0.01, attention_pieces=3)
    assert list(trainer.profile().setup.attention_pieces.values()) == [3]


def test_layers_that_share_a_trained_bias():
    def loss(m, x):
        for _ in range(2):
            x = F.scaled_dot_product_attention(x @ m.w, x, x, m.bias)
        return x.square().mean()

    module = Function(loss, w=nn.Parameter(torch.randn(4, 4)), bias=nn.Parameter(torch.randn(3, 9, 9)))
    trainer = assert_trains_alike(module, (torch.randn(2, 3, 9, 4),), attention_pieces=3)
    assert len(trainer.profile().setup.attention_pieces) == 2
