"""What real exporters write becomes a lean graph that agrees with onnxruntime."""

import numpy as np
import pytest

import ipusim
from ipusim.passes.fuse import fuse_elementwise
from ipusim.passes.precision import set_precision
from tests.support.interpreter import interpret
from tests.support.onnx_models import assert_same, cleaned, load, op_counts, random_inputs, run_onnxruntime

pytestmark = pytest.mark.slow


def test_minilm_in_float_and_in_half():
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    graph = cleaned(load(path, dims={"batch_size": 2, "sequence_length": 16}))
    counts = op_counts(graph)
    assert (counts["LayerNormalization"], counts["Gelu"], counts["Softmax"]) == (13, 6, 6)

    inputs = random_inputs(graph) | {"input_ids": np.random.default_rng(0).integers(30_000, size=(2, 16))}
    expected = run_onnxruntime(path, inputs)
    assert_same(interpret(graph, inputs), expected, 1e-4)

    set_precision(graph, "half")
    [half], [full] = interpret(graph, inputs).values(), expected.values()
    assert np.corrcoef(half.ravel(), full.ravel())[0, 1] > 0.9999


@pytest.mark.parametrize(
    ("architecture", "fused"),
    [
        ("bert", {"LayerNormalization": 3, "Gelu": 1}),
        ("gpt2", {"LayerNormalization": 3, "GeluTanh": 1}),
        ("llama", {"RMSNormalization": 3}),
    ],
)
def test_what_an_old_opset_spells_out_is_recognised(tmp_path, architecture, fused):
    import torch
    from transformers import AutoConfig, AutoModel

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            sizes = {
                "hidden_size": 32,
                "num_attention_heads": 4,
                "num_hidden_layers": 1,
                "intermediate_size": 48,
            }
            self.body = AutoModel.from_config(AutoConfig.for_model(architecture, use_cache=False, **sizes))

        def forward(self, ids, mask):
            return self.body(input_ids=ids, attention_mask=mask)[0]

    torch.manual_seed(0)
    ids, mask = torch.randint(1000, (2, 40)), torch.ones(2, 40, dtype=torch.int64)
    mask[1, 30:] = 0
    path, inputs = tmp_path / "model.onnx", {"ids": ids.numpy(), "mask": mask.numpy()}
    torch.onnx.export(
        Model().eval(), (ids, mask), path, input_names=list(inputs), dynamo=False, opset_version=14
    )

    graph = cleaned(load(path))
    assert op_counts(graph).items() >= {"Softmax": 1, **fused}.items()
    fuse_elementwise(graph)
    assert_same(interpret(graph, inputs), run_onnxruntime(path, inputs), 1e-4)


def test_quantised_minilm():
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    model = ipusim.compile(path, dims={"batch_size": 1, "sequence_length": 32})
    inputs = model.sample_inputs()
    [ours], [theirs] = model.run(inputs).values(), run_onnxruntime(path, inputs).values()
    assert np.vdot(ours, theirs) / np.linalg.norm(ours) / np.linalg.norm(theirs) > 0.99


EXPORTS = [
    *(
        (name, dynamo, symbolic)
        for name in ("vit", "bert", "gpt2", "llama", "unet")
        for dynamo, symbolic in [(False, False), (False, True), (True, True)]
    ),
    ("indexing", False, True),
    ("indexing", True, True),
    ("recurrent", False, True),
]


@pytest.mark.parametrize(("name", "dynamo", "symbolic"), EXPORTS)
def test_an_architecture(tmp_path, name, dynamo, symbolic):
    """With a symbolic batch, it runs at another size than it was exported with."""
    import torch

    from tests.support.torch_models import build

    module, sample = build(name)
    names, path = [f"in{index}" for index in range(len(sample(2)))], tmp_path / "model.onnx"
    options = {}
    if symbolic and dynamo:
        options = {"dynamic_shapes": (tuple({0: "batch"} for _ in names),)}
    elif symbolic:
        options = {"dynamic_axes": {each: {0: "batch"} for each in names}}
    program = torch.onnx.export(module, sample(2), path, input_names=names, dynamo=dynamo, **options)

    inputs = {each: x.numpy() for each, x in zip(names, sample(2 + symbolic), strict=True)}
    source = program if name == "vit" and dynamo else path
    model = ipusim.compile(source, dims={"batch": 3} if symbolic else {})
    assert_same(model.run(inputs), run_onnxruntime(path, inputs), 1e-4)
