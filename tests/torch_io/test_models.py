"""Three steps of training give eager PyTorch's parameters and buffers."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from tests.torch_io.eager import Function, assert_runs_alike, assert_trains_alike


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def test_distilbert():
    sizes = {"n_layers": 2, "dim": 32, "hidden_dim": 48, "n_heads": 4, "vocab_size": 60}
    config = transformers.DistilBertConfig(**sizes, dropout=0, attention_dropout=0, seq_classif_dropout=0)
    module = transformers.DistilBertForSequenceClassification(config).train()
    mask = (torch.arange(10) < torch.tensor([[10], [6], [3]])).long()
    inputs = {"input_ids": torch.randint(1, 60, (3, 10)) * mask, "attention_mask": mask}
    assert_trains_alike(module, inputs | {"labels": torch.tensor([0, 1, 1])}, "loss")


def test_gpt2_keeps_its_embedding_tied():
    config = transformers.GPT2Config(n_layer=2, n_embd=32, n_head=4, vocab_size=60, n_positions=16)
    config.update({"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0})
    module, ids = transformers.GPT2LMHeadModel(config).train(), torch.randint(60, (2, 12))
    trainer = assert_trains_alike(module, {"input_ids": ids, "labels": ids}, "loss")
    assert "lm_head.weight" in trainer.weights() and "lm_head.weight" not in trainer.profile().setup.trained


def test_resnet_with_batch_norm():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 1], num_labels=5)
    module = transformers.ResNetForImageClassification(config).train()
    inputs = {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.tensor([0, 4, 2, 2])}
    assert_trains_alike(module, inputs, "loss", lr=0.01)
    assert_runs_alike(module.eval(), inputs)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.middle, self.bottom = self.block(3, 4), self.block(4, 8), self.block(8, 8)
        self.up, self.joined, self.last = nn.ConvTranspose2d(8, 4, 2, 2), self.block(16, 8), self.block(8, 4)
        self.head = nn.Conv2d(4, 3, 1)

    @staticmethod
    def block(before, after):
        return nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(True))

    def forward(self, image, classes):
        fine = self.down(image)
        coarse = self.middle(F.max_pool2d(fine, 2))
        bottom = F.interpolate(self.bottom(F.max_pool2d(coarse, 2)), scale_factor=2, mode="bilinear")
        coarse = self.joined(torch.cat([coarse, bottom], 1))
        return F.cross_entropy(self.head(self.last(torch.cat([fine, self.up(coarse)], 1))), classes)


def test_unet():
    assert_trains_alike(
        UNet(), {"image": torch.randn(2, 3, 16, 16), "classes": torch.randint(3, (2, 16, 16))}
    )


def test_lstm():
    def forward(m, words, tags):
        states, (last, _) = m.lstm(m.embed(words))
        return F.cross_entropy(m.head(states).transpose(1, 2), tags) + last.square().mean()

    lstm = nn.LSTM(6, 5, num_layers=2, bidirectional=True, batch_first=True)
    module = Function(forward, embed=nn.Embedding(20, 6), lstm=lstm, head=nn.Linear(10, 4))
    trainer = assert_trains_alike(module, (torch.randint(20, (3, 7)), torch.randint(4, (3, 7))))
    assert "Scan" in str(trainer.graph)


def test_message_passing_with_sum_mean_and_max():
    def forward(m, x, edges, wanted):
        for layer, reduction in zip(m.layers, ("sum", "mean", "amax"), strict=True):
            messages = layer(torch.cat([x[edges[0]], x[edges[1]]], 1)).relu()  # zeros tie
            index = edges[1, :, None].expand_as(messages)
            x = x + x.new_zeros(x.shape).scatter_reduce(0, index, messages, reduction, include_self=False)
        return F.mse_loss(x, wanted)

    module = Function(forward, layers=nn.ModuleList(nn.Linear(8, 4) for _ in range(3)))
    edges = torch.randint(7, (2, 20))  # the last nodes have none
    assert_trains_alike(module, (torch.randn(9, 4), edges, torch.randn(9, 4)), lr=0.01)
