"""Generation with the cache on the device, against the model of a whole sequence."""

import numpy as np
import pytest

import ipusim
from ipusim.profile import records
from tests.support.decoders import (
    LENGTH,
    LLAMA,
    PROMPTS,
    TINY,
    assert_continues,
    tiny_decoder,
    uncached_logits,
)


@pytest.fixture(scope="module")
def llm():
    return tiny_decoder()


@pytest.mark.parametrize("mode", ["buffers", "tiles"])
@pytest.mark.parametrize(
    "options",
    [{}, {"ipus": 3}, {"split": ["decoder/layer1/attention/norm"]}, {"disable_passes": ["Outline"]}],
    ids=str,
)
def test_greedy_tokens_are_those_of_the_whole_sequence(options, mode):
    tokens, logits = tiny_decoder(**options).generate(PROMPTS, LENGTH - 5, return_logits=True, mode=mode)
    assert_continues(PROMPTS, tokens, logits)
    assert np.array_equal(tokens, logits.argmax(-1))


def test_half_is_close():
    assert_continues(PROMPTS, *tiny_decoder(precision="half").generate(PROMPTS, 4, return_logits=True), 2e-2)


def test_a_generation_forgets_the_one_before(llm):
    first = llm.generate(PROMPTS, 8)
    llm.generate(np.full((2, 6), 7), 10)
    assert first.shape == (2, 8)
    assert np.array_equal(llm.generate(PROMPTS, 8), first)


def test_each_replica_takes_its_own_prompts(llm):
    doubled, prompts = tiny_decoder(replicas=2), [*PROMPTS, [1], [4, 4, 8]]
    assert_continues(prompts, *doubled.generate(prompts, 4, return_logits=True))
    assert doubled.profile().tokens_per_second == pytest.approx(4 / doubled.profile().decode.seconds)


def test_a_row_repeats_its_stop_token_until_all_have_one(llm):
    free = llm.generate(PROMPTS, 10)
    stops = {int(free[0, 1]), int(free[1, 4])}
    ends = np.isin(free, list(stops)).argmax(1)
    expected = [
        [row[min(column, end)] for column in range(ends.max() + 1)]
        for row, end in zip(free, ends, strict=True)
    ]
    assert llm.generate(PROMPTS, 10, stop=stops).tolist() == expected
    assert llm.generate(PROMPTS, 10, stop=np.array(list(stops))).tolist() == expected


@pytest.mark.parametrize(("top_k", "precision"), [(None, None), (3, None), (None, "half")])
def test_samples_follow_the_softmax(top_k, precision):
    sampling = tiny_decoder(batch=100, max_length=4, prompt_length=2, precision=precision)
    logits = uncached_logits([9, 2]).astype(float)
    temperature = logits.std() / 2
    weights = np.exp((logits - logits.max()) / temperature) * (logits >= np.sort(logits)[-(top_k or 0)])
    draws = [
        sampling.generate([[9, 2]] * 100, 1, temperature=temperature, top_k=top_k, seed=n) for n in range(20)
    ]
    counts, expected = np.bincount(np.ravel(draws), minlength=len(logits)), 2000 * weights / weights.sum()
    assert not counts[expected == 0].any()
    assert (abs(counts - expected) <= 4 * np.sqrt(expected) + 2).all()


def test_a_seed_decides_the_sample_and_each_step_draws_afresh(llm):
    hot = {"max_new_tokens": 10, "temperature": 1e4}
    sample = llm.generate(PROMPTS, seed=1, **hot)
    assert np.array_equal(llm.generate(PROMPTS, seed=1, **hot), sample)
    assert not np.array_equal(llm.generate(PROMPTS, seed=2, **hot), sample)
    assert len(np.unique(sample)) > 12
    assert np.array_equal(llm.generate(PROMPTS, 5, top_k=1), llm.generate(PROMPTS, 5, temperature=0))


@pytest.mark.parametrize("options", [{}, {"ipus": 3}, {"precision": "half"}], ids=str)
def test_both_programs_share_one_copy_of_the_weights_and_the_cache(options):
    dims = TINY | {"hidden": 128, "intermediate": 192}
    compiled = tiny_decoder(dims=dims, **options).executable()
    plain = ipusim.compile(LLAMA, dims=dims | {"sequence": 4}, precision=options.get("precision"))

    def weight_bytes(graph):
        return sum(
            x.type.bytes for x in graph.values.values() if x.data and not x.is_state and x.type.size > 4096
        )

    assert weight_bytes(compiled.graph) == weight_bytes(plain.graph)
    copied = [x for node in compiled.graph if node.type == "IpuCopy" for x in node.inputs]
    assert not [x for x in copied if x.data and x.type.size > (2 if x.is_state else 200)]
    assert not [node for node in compiled.graph if node.type == "Snapshot"]
    assigned = [
        node for node in compiled.graph if node.type == "Assign" and node.settings.program == "decode"
    ]
    assert all(node.output.type.size <= 2 for node in assigned)


def test_only_tokens_cross_the_host_link(llm):
    profile = llm.profile()
    assert sum(step.host_bytes * step.executions for step in profile.decode.steps) == 2 * 4
    assert sum(step.host_bytes * step.executions for step in profile.prefill.steps) == (2 * 6 + 2 + 2) * 4
    assert np.array_equal(profile.prefill.peak_bytes, profile.decode.peak_bytes)
    assert records.MODEL_STATE in profile.decode.worst_tile.categories
    assert profile.first_token_seconds == profile.prefill.seconds
    assert profile.tokens_per_second == pytest.approx(2 / profile.decode.seconds)


@pytest.mark.parametrize(
    ("ids", "arguments", "message"),
    [
        ([[1] * 7, [1]], {}, "prompt 0 has 7 tokens, but prompt_length is 6"),
        (PROMPTS, {"max_new_tokens": 12}, "need 17 positions, but max_length is 16; ask for at most 11"),
        ([[1]], {}, "1 prompts, but the decoder was compiled for 2"),
        ([[1], []], {}, "prompt 1 is empty"),
        ([[1], [80]], {}, "prompt 1 has the token 80"),
        ([[-1], [1]], {}, "prompt 0 has the token -1"),
        ([1, 2], {}, "no row of token ids"),
        ([[1.5], [2]], {}, "no row of token ids"),
        ([[1, [2]], [3]], {}, "no row of token ids"),
        ([[1], [2**70]], {}, "prompt 1 has the token"),
        ("text", {}, "as token ids"),
        (np.array(1), {}, "as token ids"),
        ({"input_ids": PROMPTS}, {}, "its input_ids"),
        (PROMPTS, {"max_new_tokens": 0}, "max_new_tokens must be"),
        (PROMPTS, {"temperature": -1}, "temperature must be"),
        (PROMPTS, {"temperature": float("nan")}, "temperature must be"),
        (PROMPTS, {"top_k": 0}, "top_k must be"),
        (PROMPTS, {"stop": "."}, "stop must be"),
    ],
)
def test_a_bad_request_is_refused(llm, ids, arguments, message):
    with pytest.raises(ipusim.Error, match=message):
        llm.generate(ids, **{"max_new_tokens": 2, **arguments})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ipus": 2, "pipeline": True}, "does not take pipeline"),
        ({"optimizer": ipusim.optim.SGD()}, "does not take optimizer"),
        ({"iterations": 2}, "does not take iterations"),
        ({"prompt_length": 17}, "max_length counts the prompt too"),
        ({"batch": 0}, "batch must be"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ipusim.Error, match=message):
        tiny_decoder(**options)


def test_a_short_cache_takes_any_prompt_that_leaves_room_for_a_token():
    assert tiny_decoder(max_length=8, prompt_length=None).sizes.prompt_length == 7


def test_a_table_of_positions_limits_the_length():
    with pytest.raises(ipusim.Error, match="max_length is 2048, but example:gpt2 has only 1024 positions"):
        ipusim.compile_decoder("example:gpt2", max_length=2048)
