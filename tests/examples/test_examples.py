import re

import numpy as np
import pytest

from ipusim import Error
from ipusim.examples import NAMES, build_example
from ipusim.examples.layers import Layers
from ipusim.examples.transformers import Config, bert, gpt2
from ipusim.ir import Role, verify
from ipusim.passes.precision import set_precision
from tests.support.interpreter import interpret
from tests.support.onnx_models import cleaned, op_counts

TINY = Config(layers=2, width=16, heads=4, vocabulary=50, positions=20, epsilon=1e-5)


def weights(graph):
    return {x.name: x for x in graph.with_role(Role.CONSTANT) if x.data.deferred}


def run(example):
    return interpret(example.graph, example.sample_inputs(np.random.default_rng(0)))


@pytest.mark.parametrize(
    ("name", "training", "count"),
    [  # those of transformers' and torchvision's models of the same names
        ("mlp", False, 407_050),
        ("bert-base", False, 108_893_186),
        ("bert-base", True, 109_514_298),
        ("bert-large", False, 334_094_338),
        ("gpt2", False, 124_439_808),
        ("llama2-7b", False, 6_738_415_616),
        ("resnet50", True, 25_557_032),
    ],
)
def test_parameter_counts(name, training, count):
    graph = build_example(name, {}, training).graph
    assert (
        sum(x.type.size for n, x in weights(graph).items() if not n.endswith(("mean", "variance"))) == count
    )


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_the_sample_inputs_and_the_loss_suit_the_graph(name, training):
    graph, loss, sample_inputs = build_example(name, {"batch": 2}, training)
    verify(graph)
    sample = sample_inputs(np.random.default_rng(0))
    assert {n: (x.dtype, x.shape) for n, x in sample.items()} == {
        x.name: (x.dtype, x.shape) for x in graph.inputs
    }
    assert graph.outputs[loss].shape == () if training else loss is None


def test_batch_norm_is_folded_for_inference_and_live_in_training():
    counts = op_counts(cleaned(build_example("resnet50", {}).graph))
    assert counts == {"Conv": 53, "Add": 53 + 16 + 1, "Relu": 49, "MaxPool": 1, "ReduceMean": 1, "MatMul": 1}
    assert op_counts(cleaned(build_example("resnet50", {}, True).graph))["BatchNormalization"] == 53


@pytest.mark.parametrize("build", [bert, gpt2])
def test_an_untrained_language_model_guesses_evenly(build):
    assert run(build(Layers(training=True), 2, 20, TINY))["loss"] == pytest.approx(np.log(50), rel=0.02)


def test_weights_are_seeded():
    first, second = (run(build_example("mlp", {}))["logits"] for _ in range(2))
    assert first.std() > 0.1
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize(
    ("name", "dims", "message"),
    [
        ("bert", {}, "did you mean 'bert-base'"),
        ("mlp", {"sequence": 4}, "unknown dimension"),
        ("mlp", {"batch": 0}, "at least 1"),
        ("gpt2", {"sequence": 1025}, "1024 positions"),
        ("llama2-7b", {"hidden": 96}, "an even width"),
        ("llama2-7b", {"kv_heads": 5}, "a multiple of kv_heads"),
    ],
)
def test_bad_requests_are_refused(name, dims, message):
    with pytest.raises(Error, match=message):
        build_example(name, dims)


@pytest.mark.slow
def test_half_stays_close_to_float():
    example = build_example("gpt2", {"sequence": 16})
    expected = run(example)
    set_precision(cleaned(example.graph), "half")
    for output, array in run(example).items():
        assert np.abs(array - expected[output]).max() < 0.02 * np.abs(expected[output]).max()


def peer_output(transposed, peer, arrays, **inputs):
    """Run a PyTorch model whose floating-point state is `arrays`, each transposed if its name matches."""
    import torch

    state = [(name, x) for name, x in peer.state_dict().items() if x.is_floating_point()]
    for (name, tensor), array in zip(state, arrays, strict=True):
        tensor.copy_(torch.from_numpy(array.T if re.search(transposed, name) else array))
    with torch.no_grad():
        return peer.eval()(**{name: torch.from_numpy(x) for name, x in inputs.items()})


def assert_close(actual, expected):
    assert np.abs(actual - expected.numpy()).max() < 1e-4 * expected.abs().max()


@pytest.mark.slow
def test_bert_matches_transformers():
    from transformers import BertConfig, BertForQuestionAnswering

    example = build_example("bert-base", {"batch": 2, "sequence": 9})
    inputs = example.sample_inputs(np.random.default_rng(0))
    inputs["attention_mask"][1, 5:] = 0
    arrays = [x.data.load() for x in weights(example.graph).values()]
    linear = r"(query|key|value|dense|qa_outputs)\.weight"
    peer = BertForQuestionAnswering(BertConfig(hidden_act="gelu_new"))
    expected = peer_output(linear, peer, arrays, **inputs)
    for name, array in interpret(example.graph, inputs).items():
        assert_close(array, expected[name])


@pytest.mark.slow
def test_gpt2_matches_transformers():
    from transformers import GPT2Config, GPT2LMHeadModel

    example = build_example("gpt2", {"batch": 2, "sequence": 9})
    inputs = example.sample_inputs(np.random.default_rng(0))
    ours = {name: x.data.load() for name, x in weights(example.graph).items()}
    arrays = [
        np.concatenate([ours[name.replace("query", part)] for part in ("query", "key", "value")], -1)
        if "/query/" in name
        else array
        for name, array in ours.items()
        if not re.search("/(key|value)/", name)
    ]
    expected = peer_output("^$", GPT2LMHeadModel(GPT2Config()), [*arrays, arrays[0]], **inputs)
    assert_close(interpret(example.graph, inputs)["logits"], expected.logits[:, -1])


@pytest.mark.slow
def test_resnet50_matches_transformers():
    from transformers import ResNetConfig, ResNetForImageClassification

    example = build_example("resnet50", {})
    inputs = example.sample_inputs(np.random.default_rng(0))
    ours = weights(example.graph)
    blocks = list(dict.fromkeys(re.match(r"stage\d/block\d|\w+", name)[0] for name in ours))
    order = sorted(
        ours, key=lambda n: ([n.startswith(each) for each in blocks].index(True), "shortcut" not in n)
    )
    peer = ResNetForImageClassification(ResNetConfig(num_labels=1000))
    arrays = [ours[name].data.load() for name in order]
    expected = peer_output("classifier", peer, arrays, pixel_values=inputs["image"])
    assert_close(interpret(cleaned(example.graph), inputs)["logits"], expected.logits)
