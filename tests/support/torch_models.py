"""Small PyTorch models with random weights. Import this only inside a slow test."""

import torch
from torch import nn
from torch.nn import functional
from transformers import AutoConfig, AutoModel

SIZES = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 1, "intermediate_size": 48}


class Wrapped(nn.Module):
    """A function of some modules and the inputs."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, *inputs):
        return self.function(*self.parts, *inputs)


def block(inputs, outputs):
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, padding_mode="reflect")
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(), nn.GroupNorm(2, outputs))


def unet(top, middle, bottom, merge, up, last, x):
    a = top(x)
    b = middle(functional.max_pool2d(a, 2))
    c = functional.interpolate(bottom(functional.avg_pool2d(b, 2)), scale_factor=2, mode="bilinear")
    return functional.interpolate(last(torch.cat([a, up(merge(torch.cat([b, c], 1)))], 1)), scale_factor=2)


def indexing(x):
    x = x.clone()
    x[:, 1:3] = 2 * x[:, :2]
    values, places = x.topk(3)
    y = torch.zeros_like(x).scatter_add(2, places, values) + x.flip(1).cumsum(1) + x.roll(2, 1).tril()
    return torch.einsum("bij,bkj->bik", *y.chunk(2, 1))


def text(batch):
    mask = torch.ones(batch, 12, dtype=torch.int64)
    mask[1, 9:] = 0
    return torch.randint(100, (batch, 12)), mask


def normal(*shape):
    return lambda batch: (torch.randn(batch, *shape),)


def transformer(name, **sizes):
    return AutoModel.from_config(AutoConfig.for_model(name, **SIZES, **sizes))


def build(name):
    """The model, and a function from a batch size to its inputs."""
    torch.manual_seed(0)
    match name:
        case "vit":
            body = transformer(name, image_size=16, patch_size=4)
            model, sample = Wrapped(lambda body, x: body(x)[0], body), normal(3, 16, 16)
        case "unet":
            parts = block(3, 4), block(4, 8), block(8, 8), block(16, 8), nn.ConvTranspose2d(8, 4, 2, 2)
            model, sample = Wrapped(unet, *parts, block(8, 2)), normal(3, 16, 16)
        case "recurrent":
            layers = nn.LSTM(4, 8, batch_first=True, bidirectional=True), nn.GRU(16, 4, batch_first=True)
            model, sample = Wrapped(lambda lstm, gru, x: gru(lstm(x)[0])[0], *layers), normal(5, 4)
        case "indexing":
            model, sample = Wrapped(indexing), normal(6, 8)
        case _:
            body = transformer(name, vocab_size=100, use_cache=False, num_key_value_heads=2)
            model, sample = Wrapped(lambda body, ids, mask: body(ids, attention_mask=mask)[0], body), text
    return model.eval(), sample
