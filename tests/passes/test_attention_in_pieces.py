from dataclasses import replace

import numpy as np
import pytest

import ipusim
from ipusim import ops, optim
from ipusim.dtypes import BOOL, FLOAT
from ipusim.extend import Model
from ipusim.ir import Builder, Type
from ipusim.ops.attention import attention, causal_mask
from tests.support.decoders import LLAMA, PROMPTS, TINY, assert_continues, tiny_decoder
from tests.support.onnx_models import parse

CHIP = replace(ipusim.Target.load("bow"), tiles=8)
WHOLE = {"disable_passes": ["AttentionInPieces"]}
MODES = ("buffers", "tiles")


def causal(queries, heads=4, depth=8):
    b = Builder()
    q, k, v = (
        b.input(x, Type(FLOAT, (1, n, queries, depth))) for x, n in zip("qkv", (heads, 2, 2), strict=True)
    )
    shown = b.input("shown", Type(BOOL, (1, 1, 1, queries)))
    y = attention(b, q, k, v, [causal_mask(b, queries, queries), shown], zero_empty_rows=True)
    b.graph.outputs["y"] = y
    return Model(b.graph)


def assert_causal_attention(compiled, mode):
    rng = np.random.default_rng(0)
    fed = {x.name: rng.normal(size=x.shape) for x in compiled.graph.inputs}
    fed["shown"] = fed["shown"] > -1
    fed["shown"][..., 0] = False  # so the first query sees nothing
    q, (k, v) = fed["q"], (fed[x].repeat(fed["q"].shape[1] // 2, 1) for x in "kv")
    powers = np.exp(q @ k.swapaxes(2, 3) / np.sqrt(q.shape[3])) * np.tri(q.shape[2]) * fed["shown"]
    expected = powers / np.maximum(powers.sum(3, keepdims=True), 1e-300) @ v
    np.testing.assert_allclose(compiled.run(fed, mode=mode)["y"], expected, atol=1e-5)


def largest(compiled):
    return max(y.type.size for node in compiled.graph for y in node.outputs)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("queries", "pieces"), [(72, 4), (71, 5)])
def test_against_numpy(queries, pieces, mode):
    compiled = ipusim.compile(causal(queries), target=CHIP, attention_pieces=pieces)
    assert largest(compiled) < queries**2  # not even the mask exists whole
    assert_causal_attention(compiled, mode)


def test_a_model_that_fits_only_in_pieces():
    plain, compiled = (ipusim.compile(causal(640), target=CHIP, **each) for each in (WHOLE, {}))
    assert compiled.profile().fits and not plain.profile().fits
    [count] = compiled.profile().setup.attention_pieces.values()
    assert f"Attention runs in {count} pieces" in compiled.profile().setup.facts[0]
    assert_causal_attention(compiled, "tiles")


def test_a_model_that_fits_whole_is_left_alone():
    profile = ipusim.compile(causal(192), target=CHIP).profile()
    assert profile.fits and not profile.setup.attention_pieces


def test_one_body_serves_all_pieces_and_all_layers():
    def program(pieces):
        dims = TINY | {"layers": 4, "sequence": 64}
        return str(ipusim.compile(LLAMA, dims=dims, target=CHIP, attention_pieces=pieces).program)

    assert program(4).count("repeat 4") == program(16).count("repeat 16") <= 2


def trained(model, mode, runs=2, **options):
    trainer = ipusim.compile(model, target=CHIP, optimizer=optim.SGD(lr=0.5), **options)
    for seed in range(runs):
        trainer.run(trainer.sample_inputs(seed), mode=mode)
    return trainer


def assert_trains_alike(model, mode="buffers", tolerance=1e-5, **options):
    plain = trained(model, "buffers", **options)
    divided = trained(model, mode, attention_pieces=3, **options)
    assert not [node for node in divided.graph if isinstance(node.op, ops.Softmax | ops.SoftmaxGrad)]
    for name, expected in plain.weights().items():
        np.testing.assert_allclose(divided.weights()[name], expected, atol=tolerance, err_msg=name)


def spelt_out(bias="4, 10, 10"):
    """With a trained bias, a temperature, a soft cap, dropout, and keys that all heads share."""
    rng = np.random.default_rng(0)
    shapes = {
        "wq": (4, 6, 6),
        "wk": (6, 6),
        "wv": (6, 6),
        "bias": tuple(map(int, bias.split(","))),
        "heat": (1, 1),
    }
    text = """(float[2, 1, 10, 6] x) => (y) <float ratio = {0.3}, bool yes = {1}> {
        q = MatMul(x, wq)
        k = MatMul(x, wk)
        v = MatMul(x, wv)
        keys = Transpose<perm = [0, 1, 3, 2]>(k)
        product = MatMul(q, keys)
        scaled = Mul(product, heat)
        capped = Tanh(scaled)
        scores = Add(capped, bias)
        weights = Softmax(scores)
        kept = Dropout(weights, ratio, yes)
        y = MatMul(kept, v)
    }"""
    return parse(text, **{name: rng.normal(size=shape).astype(FLOAT) for name, shape in shapes.items()})


@pytest.mark.parametrize(
    ("mode", "bias"), [("tiles", "4, 10, 10"), ("buffers", "2, 4, 10, 10"), ("buffers", "4, 1, 10")]
)
def test_training_repeats_the_plain_dropout(mode, bias):
    assert_trains_alike(spelt_out(bias), mode, loss=ipusim.MeanSquaredError())


def test_shards_draw_their_dropout_piece_by_piece():
    assert_trains_alike(spelt_out("4, 1, 10"), "tiles", loss=ipusim.MeanSquaredError(), tensor_parallel=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"recompute": True, "offload_weights": True},
        {"ipus": 2, "pipeline": True, "accumulation": 3},
        {"tensor_parallel": 4},
        {"precision": "half", "tolerance": 4e-3},
    ],
)
def test_training_with_other_options(options):
    assert_trains_alike(LLAMA, dims=TINY | {"layers": 2, "sequence": 8}, **options)


def test_a_decoders_prefill():
    decoder = tiny_decoder(attention_pieces=2, ipus=4, tensor_parallel=2)
    assert len(decoder.profile().prefill.setup.attention_pieces) == TINY["layers"]
    assert_continues(PROMPTS, *decoder.generate(PROMPTS, 3, return_logits=True))


def test_weights_that_are_returned_stay_whole():
    with pytest.raises(ipusim.Error, match="attention_pieces has nothing to work on"):
        ipusim.compile(spelt_out(), anchors=["weights"], attention_pieces=2)
