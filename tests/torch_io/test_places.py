"""Each op and each weight is filed under the module that PyTorch says, however the model arrives."""

import ast
import io
from collections import Counter
from functools import cache

import onnx
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import ipusim
import ipusim.extend

SMALL = ipusim.Target.load("gc200", tiles=16)
TRAINING = {"loss": ipusim.MeanSquaredError(), "optimizer": ipusim.optim.Adam()}
WHOLE_OPS = {
    "addmm": "MatMul",
    "bmm": "MatMul",
    "convolution": "Conv",
    "native_layer_norm": "LayerNormalization",
    "_softmax": "Softmax",
}


class Residual(nn.Module):
    """It calls `act` twice, and `conv_1` is not the second call of `conv`."""

    def __init__(self):
        super().__init__()
        self.conv, self.conv_1 = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 1)
        self.act, self.down = nn.Softmax(1), nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU())

    def forward(self, x):
        return self.act(self.conv_1(self.act(self.conv(x))) + self.down(x))


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1, self.qkv = nn.LayerNorm(8), nn.Linear(8, 24)
        self.mlp = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
        for each in self.ln_1.parameters():  # an exporter would merge equal ones
            nn.init.normal_(each)

    def forward(self, x):
        q, k, v = self.qkv(self.ln_1(x)).chunk(3, -1)
        return x + self.mlp((q @ k.transpose(1, 2)).softmax(-1) @ v)


class Stack(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.layer1 = nn.Sequential(block(), block())
        self.h = nn.ModuleList([block(), nn.Sequential(block())])
        self.lm_head = nn.Linear(8, 3)

    def forward(self, x):
        x = self.layer1(x)
        for block in self.h:
            x = block(x)
        return self.lm_head(x)


@cache
def made(block, way):
    torch.manual_seed(0)
    module, x = Stack(block).eval(), torch.randn((2, 4, 8, 8) if block is Residual else (2, 6, 8))
    if way == "module":
        return module, x, ipusim.extend.from_module(module, (x,))
    if way == "dynamo":
        return module, x, torch.onnx.export(module, (x,), verbose=False).model_proto
    torch.onnx.export(module, (x,), file := io.BytesIO(), dynamo=False)
    return module, x, onnx.load_from_string(file.getvalue())


def ops_by_module(module, x):
    """What each module runs itself, as PyTorch's hooks and its dispatcher see it."""
    running, found = [], Counter()

    def leave(*_):
        running.pop()

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            if kind := WHOLE_OPS.get(function.__name__.partition(".")[0]):
                found[running[-1], kind] += 1
            return function(*arguments, **(keywords or {}))

    hooks = []
    for path, each in module.named_modules():
        hooks.append(each.register_forward_pre_hook(lambda *_, path=path: running.append(path)))
        hooks.append(each.register_forward_hook(leave))
    with Watching():
        module(x)
    for hook in hooks:
        hook.remove()
    return found


@pytest.mark.parametrize("options", [{}, TRAINING], ids=["inference", "training"])
@pytest.mark.parametrize("way", ["module", "dynamo", "torchscript"])
@pytest.mark.parametrize("block", [Residual, Attending])
def test_modules_agree_with_pytorch(block, way, options):
    module, x, model = made(block, way)
    profile = ipusim.compile(model, target=SMALL, **options).profile()

    expected = ops_by_module(module, x)
    kinds = {kind for _, kind in expected}
    forward = [op for op in profile.ops if op.type in kinds and op.added_by != "Autodiff"]
    assert Counter((op.module, op.type) for op in forward) == expected

    assert {op.module for op in profile.ops} <= dict(module.named_modules()).keys()
    assert {op.layer for op in profile.ops} == {"", "layer1.0", "layer1.1", "h.0", "h.1", "lm_head"}
    assert all(op.module for op in profile.ops if op.sources)
    if options:
        backward = {op.module for op in profile.ops if op.added_by == "Autodiff"}
        assert backward >= {path for path, _ in expected}

    weights = Counter(x.module for x in profile.variables if x.category == "weights" and "[]" not in x.type)
    assert weights == Counter(name.rpartition(".")[0] for name, _ in module.named_parameters())


def test_an_export_has_the_exporters_record_and_line():
    _, _, model = made(Attending, "dynamo")
    record = {
        node.name: ast.literal_eval(entry.value)[-2]
        for node in model.graph.node
        for entry in node.metadata_props
        if entry.key == "pkg.torch.onnx.name_scopes"
    }
    profile = ipusim.compile(model, target=SMALL, **TRAINING).profile()
    for op in (op for op in profile.ops if op.sources):
        assert op.module in {record.get(name) for name in op.sources}
    product = next(op for op in profile.ops if op.module == "h.0.qkv")
    assert product.line == f"test_places.py:{Attending.forward.__code__.co_firstlineno + 1}"
