"""A training step of BERT-base beside PyTorch's eager mode."""

import warnings

import numpy as np
import pytest

import ipusim

TOKENS = 128


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    """The encoder and its export. Time does not depend on the weights, so they are left random."""
    import torch
    from transformers import BertConfig, BertModel

    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bert = BertModel(BertConfig(), add_pooling_layer=False)

        def forward(self, input_ids, attention_mask):
            return self.bert(input_ids, attention_mask).last_hidden_state

    torch.manual_seed(0)
    model, path = Encoder().eval(), tmp_path_factory.mktemp("bert") / "bert.onnx"  # no dropout on either side
    inputs = {
        "input_ids": torch.randint(30_000, (1, TOKENS)),
        "attention_mask": torch.ones(1, TOKENS, dtype=torch.int64),
    }
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model, tuple(inputs.values()), path, input_names=list(inputs), output_names=["y"], verbose=False
        )
    return model, path, inputs


@pytest.mark.filterwarnings("ignore:the model would not fit")
def test_bert_base_with_adamw(bert, race, threads):
    import torch

    model, path, inputs = bert
    torch.set_num_threads(threads)
    targets = torch.randn(1, TOKENS, 768)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    trainer = ipusim.compile(path, loss=ipusim.MeanSquaredError("y"), optimizer=ipusim.optim.AdamW(lr=1e-5))
    feeds = {name: x.numpy() for name, x in (inputs | {"targets": targets}).items()}

    def eager():
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(**inputs), targets).backward()
        optimizer.step()

    first = trainer.run(feeds)["loss"]
    race("BERT-base, AdamW step", lambda: trainer.run(feeds), {"torch": eager}, calls=2, at_most=1.25)
    assert np.less(trainer.run(feeds)["loss"], first)
