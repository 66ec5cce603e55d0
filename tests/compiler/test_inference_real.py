"""Published models, with their own weights and at full width, against onnxruntime."""

import shutil

import numpy as np
import onnx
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


def assert_close_in_half(path, inputs, expected, **options):
    """At half's cost: nothing of an activation's size stays in float."""
    model = ipusim.compile(path, precision="half", **options)
    results = model.run(inputs)
    for name, full in expected.items():
        assert np.linalg.norm(results[name] - full) < 0.01 * np.linalg.norm(full), name
    assert (
        max((y.type.size for node in model.graph for y in node.outputs if y.dtype == "f4"), default=0) <= 128
    )


def test_minilm_in_half_with_padding():
    dims, inputs = {"batch_size": 2, "sequence_length": 16}, padded_batch()
    assert_close_in_half(minilm(), inputs, run_onnxruntime(minilm(), inputs), dims=dims)


def inline_indices(path, folder):
    """The exporter puts them in the weight file, and they tell a gather that is only a reshape."""
    proto = onnx.load(path, load_external_data=False)
    for tensor in proto.graph.initializer:
        if tensor.data_type == onnx.TensorProto.INT64 and tensor.external_data:
            tensor.CopyFrom(
                onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor, folder), tensor.name)
            )
    onnx.save(proto, path)


@pytest.mark.parametrize("name", ["BERT-base", "distilgpt2", "ResNet-50", "SmolLM2-135M"])
def test_pytorch_export(name, tmp_path):
    """Exporting all 30 layers of SmolLM2 takes a minute. The tests of decoders run them all."""
    path, inputs = exported(name, tmp_path, **{"num_hidden_layers": 4} if name == "SmolLM2-135M" else {})
    model = ipusim.compile(path)
    if "attention_mask" in inputs:
        inputs["attention_mask"][0, 100:] = 0
    expected = run_onnxruntime(path, inputs)
    assert_close(model.run(inputs), expected)
    assert_close_in_half(path, inputs, expected)

    (tmp_path / "alone").mkdir()
    alone, profile = shutil.copy(path, tmp_path / "alone"), model.profile()
    assert ipusim.compile(alone).profile().cycles.total == pytest.approx(profile.cycles.total, rel=0.002)
    inline_indices(alone, str(tmp_path))
    assert ipusim.compile(alone).profile().to_dict() == profile.to_dict()
