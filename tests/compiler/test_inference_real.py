"""Published models, unedited and at full size, against onnxruntime."""

import shutil

import numpy as np
import pytest

import ipusim
from tests.support.onnx_models import run_onnxruntime
from tests.support.published import exported, minilm
from tests.support.tiles import assert_bytes_charged

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:the model would not fit")]


def assert_close(results, expected):
    for name, array in expected.items():
        np.testing.assert_allclose(results[name], array, 0, 1e-4 * np.abs(array).max(), strict=True)


def padded_batch():
    ids = np.random.default_rng(0).integers(1000, 30_000, size=(2, 16))
    mask = (np.arange(16) < np.array([[16], [9]])).astype(np.int64)
    return {"input_ids": ids * mask, "attention_mask": mask, "token_type_ids": 0 * mask}


def test_minilm_in_both_modes():
    model, inputs = ipusim.compile(minilm(), dims={"batch_size": 2, "sequence_length": 16}), padded_batch()
    expected = run_onnxruntime(minilm(), inputs)
    assert_close(model.run(inputs), expected)
    assert_close(model.run(inputs, mode="tiles"), expected)
    assert_bytes_charged(model._engine, model.profile())


def test_minilm_in_half_with_padding():
    with pytest.warns(ipusim.SimulationWarning, match="clamped"):
        model = ipusim.compile(minilm(), dims={"batch_size": 2, "sequence_length": 16}, precision="half")
    [half], [full] = model.run(padded_batch()).values(), run_onnxruntime(minilm(), padded_batch()).values()
    cosines = (half * full).sum(-1) / np.linalg.norm(half, axis=-1) / np.linalg.norm(full, axis=-1)
    assert cosines.min() >= 0.999


@pytest.mark.parametrize("name", ["BERT-base", "distilgpt2", "ResNet-50"])
def test_pytorch_export(name, tmp_path):
    path, inputs = exported(name, tmp_path)
    model = ipusim.compile(path)
    assert_close(model.run(inputs), run_onnxruntime(path, inputs))

    (tmp_path / "alone").mkdir()
    without_weights = shutil.copy(path, tmp_path / "alone")
    assert ipusim.compile(without_weights).profile().to_dict() == model.profile().to_dict()
