import numpy as np
import pytest

import ipusim
from ipusim.compiler.options import Options
from ipusim.decoder.example import ExampleDecoder
from ipusim.decoder.source import Sizes
from ipusim.examples import build_example
from tests.support.interpreter import interpret

LLAMA = "example:llama2-7b"
TINY = {"layers": 2, "hidden": 32, "heads": 4, "kv_heads": 2, "intermediate": 48, "vocabulary": 64}


def whole_sequence(name, dims, ids):
    graph = build_example(name.removeprefix("example:"), dims | {"sequence": len(ids)}).graph
    return interpret(graph, {"input_ids": np.array([ids], np.int32)})["logits"][0]


@pytest.mark.parametrize(
    ("name", "dims", "steps"), [(LLAMA, TINY, 3), pytest.param("example:gpt2", {}, 1, marks=pytest.mark.slow)]
)
def test_a_cache_gives_the_logits_of_the_whole_sequence(name, dims, steps):
    source, sizes, options = ExampleDecoder(name), Sizes(8, 6, batch=2), Options(dims=dims)
    first = source.prefill(sizes, options)
    prefill, decode = ipusim.compile(first), ipusim.compile(source.decode(sizes, options))
    texts, lengths = [[5, 9, 33], [7, 1, 60, 2, 18]], [3, 5]
    tokens = [text + [0] * (6 - len(text)) for text in texts]
    logits = prefill.run({"tokens": tokens, "prompt_lengths": lengths})["logits"]
    for cache in first.state:
        decode.write(cache, prefill.read(cache))
    for step in range(steps):
        if step == 0 and name == LLAMA:
            np.testing.assert_allclose(logits, [whole_sequence(name, dims, x) for x in texts], atol=1e-4)
        new = logits.argmax(-1)
        texts = [[*text, token] for text, token in zip(texts, new, strict=True)]
        logits = decode.run({"tokens": new[:, None], "prompt_lengths": lengths, "generated": step})["logits"]
        np.testing.assert_allclose(logits[0], whole_sequence(name, dims, texts[0]), atol=1e-4)
    np.testing.assert_allclose(logits[1], whole_sequence(name, dims, texts[1]), atol=1e-4)


def test_a_token_writes_into_the_cache_without_a_copy():
    graph = ipusim.compile(ExampleDecoder(LLAMA).decode(Sizes(16, 4), Options(dims=TINY))).graph
    kinds = [node.op.type for node in graph]
    assert kinds.count("WriteIntoState") == 4
    assert not {"Assign", "Snapshot"}.intersection(kinds)


def test_llama_trains():
    trainer = ipusim.compile(LLAMA, dims=TINY | {"sequence": 8}, optimizer=ipusim.optim.SGD(lr=0.1))
    losses = [trainer.run({"input_ids": [range(8)]})["loss"] for _ in range(10)]
    assert losses[-1] < losses[0] / 4
    assert len(trainer.weights()) == 2 * 9 + 3


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("example:bert-base", {}, "no decoder; example:gpt2 and example:llama2-7b are"),
        ("example:llama2", {}, "did you mean 'llama2-7b'"),
        (LLAMA, {"dims": {"sequence": 4}}, "prompt_length and max_length"),
        (LLAMA, {"dims": {"layer": 4}}, "did you mean 'layers'"),
        (LLAMA, {"shapes": {"tokens": [1, 4]}}, "no shapes"),
    ],
)
def test_bad_requests_are_refused(name, options, message):
    with pytest.raises(ipusim.Error, match=message):
        ExampleDecoder(name).decode(Sizes(8, 4), Options(**options))


@pytest.mark.slow
def test_llama_matches_transformers():
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        num_hidden_layers=2,
        hidden_size=32,
        num_attention_heads=4,
        num_key_value_heads=2,
        intermediate_size=48,
        vocab_size=64,
        rms_norm_eps=1e-5,
    )
    ours, peer = build_example("llama2-7b", TINY).graph.values, LlamaForCausalLM(config)
    names = {"model.embed_tokens": "embedding/weight", "model.norm": "prediction/norm/scale"}
    names["lm_head"] = "prediction/logits/weight"
    in_layer = {
        "input_layernorm": "attention/norm/scale",
        "post_attention_layernorm": "feed_forward/norm/scale",
        "mlp.gate_proj": "feed_forward/gate/weight",
        "mlp.up_proj": "feed_forward/expand/weight",
        "mlp.down_proj": "feed_forward/output/weight",
        **{f"self_attn.{x[0]}_proj": f"attention/{x}/weight" for x in ("query", "key", "value", "output")},
    }
    names |= {f"model.layers.{i}.{a}": f"decoder/layer{i}/{b}" for i in range(2) for a, b in in_layer.items()}
    arrays = {theirs: torch.from_numpy(ours[name].data.load()) for theirs, name in names.items()}
    peer.load_state_dict({f"{n}.weight": x if "embed" in n else x.t() for n, x in arrays.items()})
    ids = [7, 1, 60, 2, 18, 40, 3]
    expected = peer(torch.tensor([ids])).logits[0, -1].detach()
    np.testing.assert_allclose(whole_sequence(LLAMA, TINY, ids), expected, atol=1e-4)


@pytest.mark.slow
def test_a_split_leaves_the_embeddings_ipu_no_fuller_than_the_others():
    dims = {"vocabulary": 50400, "layers": 28}
    llm = ipusim.compile_decoder(
        "example:llama2-7b", dims=dims, target="bow", precision="half", weight_bits=4, ipus=8
    )
    peaks = llm.profile().decode.peak_bytes.max(axis=1)
    assert peaks.max() < 1.05 * peaks.mean()
