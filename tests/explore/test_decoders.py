import re

import numpy as np
import pytest
from onnx.numpy_helper import from_array

import ipusim
from ipusim.compiler.plan import overridden
from ipusim.profile.limits import COLLECTIVES, STREAMING, WAITING
from tests.support.onnx_models import parse

LLAMA = "example:llama2-7b"
DIMS = {"layers": 2, "hidden": 256, "heads": 2, "intermediate": 256, "vocabulary": 64}


def sized(tiles=8, **options):
    target = ipusim.Target.load("bow", tiles=tiles)
    return {"dims": DIMS, "target": target, "max_length": 16, "prompt_length": 4} | options


def profile(**options):
    return ipusim.compile_decoder(LLAMA, **options).profile()


def test_the_limits_follow_the_options():
    split, shared, streamed = (
        profile(**sized(**each)) for each in ({"ipus": 2}, {"tensor_parallel": 2}, {"offload_weights": True})
    )
    limits = split.decoding.decode_limits
    assert sum(limits.values()) == pytest.approx(1)
    assert limits[WAITING] == pytest.approx(limits["compute"] + limits["exchange"], rel=0.02)
    assert limits["compute"] == pytest.approx(split.decode.cycles.compute / split.decode.cycles.total / 2)
    assert COLLECTIVES in shared.decoding.prefill_limits and WAITING not in shared.decoding.prefill_limits
    assert streamed.decoding.decode_limit == STREAMING


def fit(**options):
    """With little left to search."""
    return ipusim.fit(LLAMA, **sized(**options), memory_proportion=0.2)


@pytest.mark.slow
def test_fit_shares_the_layers_and_its_plan_compiles(tmp_path):
    plan = fit(ipus=2, batch=2)
    plan.save(tmp_path / "plan.toml")
    assert plan.fits and plan.options["tensor_parallel"] == 2
    assert plan.profile.tokens_per_second > profile(**sized(ipus=2, batch=2)).tokens_per_second
    assert profile(plan=tmp_path / "plan.toml").decoding == plan.profile.decoding


@pytest.mark.slow
def test_fit_weighs_replicas_of_a_decoder_too():
    plan = fit(total_ipus=3)
    mixes = [{"replicas": 3}, {"ipus": 2}, {"ipus": 3}, {"tensor_parallel": 2}, {"tensor_parallel": 3}]
    by_hand = [profile(**sized(**mix), memory_proportion=0.2) for mix in mixes]
    assert plan.fits and plan.profile.tokens_per_second >= max(x.tokens_per_second for x in by_hand if x.fits)
    assert "iterations" not in plan.options


@pytest.mark.slow
def test_fit_streams_weights_only_as_a_last_resort():
    plan = fit(tiles=4)
    assert plan.fits and plan.options["offload_weights"] and "IPUs would do" in plan.notes[-1]
    assert not fit(tiles=4, offload_weights=False).fits


@pytest.mark.slow
@pytest.mark.parametrize(
    ("freedom", "options"),
    [
        ("precision", {"tiles": 4}),
        ("batch", {"tiles": 16, "max_length": 256, "batch": 8}),
    ],
)
def test_fit_changes_what_it_is_allowed(freedom, options):
    plan = fit(allow=[freedom], **options)
    assert (
        plan.fits and plan.options[freedom] != options.get(freedom) and "offload_weights" not in plan.options
    )


def test_fit_keeps_the_shards_of_any_model():
    chip = ipusim.Target.load("gc200", tiles=1)
    options = {"tensor_parallel": 3, "optimizer": ipusim.optim.Adam(), "offload_state": False}
    plan = ipusim.fit("example:mlp", target=chip, allow=["ipus"], **options)
    assert plan.profile.ipus == plan.options["ipus"] and plan.profile.ipus % 3 == 0
    assert ipusim.compile("example:mlp", plan=plan).profile().cycles == plan.profile.cycles


def test_a_split_lasts_while_the_stages_do():
    plan = {"ipus": 2, "split": ["b"], "memory_proportion": [0.2, 0.6]}
    assert overridden(plan, {"ipus": 4, "tensor_parallel": 2})["split"] == ["b"]
    assert overridden(plan, {"ipus": 4, "tensor_parallel": 2})["memory_proportion"] == 0.2
    assert "split" not in overridden(plan, {"tensor_parallel": 2})


def test_a_sweep_varies_the_batch_and_the_new_options():
    [row] = ipusim.sweep(LLAMA, {"batch": [2], "weight_bits": [8], "tensor_parallel": [2]}, jobs=1, **sized())
    expected = profile(**sized(batch=2, weight_bits=8, tensor_parallel=2)).decoding
    for column in ("first_token_seconds", "tokens_per_second", "prefill_limit", "decode_limit"):
        assert row[column] == getattr(expected, column)


@pytest.mark.parametrize(
    "options", [{"ipus": 2, "replicas": 2}, {"tensor_parallel": 2, "offload_weights": True}]
)
def test_advice_names_no_option_that_a_decoder_refuses(options):
    both = profile(**sized(tiles=1, **options))
    remedies = " ".join(x.remedy for x in both.prefill.findings + both.decode.findings)
    assert not re.search("pipeline|iterations|accumulation|prefetch|uint8|--dim|update", remedies, re.I)
    assert ("--tensor-parallel 2" if "ipus" in options else "--batch 4") in remedies


def test_a_sweep_of_a_merged_file_shares_only_the_weights_that_are_equal():
    branch = """b () => (l, p) {
        x = Gather(table, input_ids)
        y = MatMul(x, first)
        l = MatMul(y, second)
        row = Unsqueeze(x, one)
        p = Concat<axis = 2>("past_key_values.0.key", row)
    }"""
    model = parse(
        f"""(int64[1, n] input_ids, float[1, 1, past, 80] "past_key_values.0.key", bool[1] use_cache_branch)
            => (float[1, n, 80] logits, float[1, 1, all, 80] "present.0.key") {{
            logits, "present.0.key" = If(use_cache_branch) <then_branch = {branch}, else_branch = {branch}>
        }}""",
        one=[1],
    )
    for each in model.graph.node[0].attribute:
        for number, name in enumerate(["table", "first", "second"]):
            each.g.initializer.append(from_array(np.full((80, 80), number + 1, np.float32), name))
    options = sized(dims={})
    [row] = ipusim.sweep(model, {"batch": [1]}, jobs=1, **options)
    expected = ipusim.compile_decoder(model, **options).profile()
    assert row["peak_tile_bytes"] == expected.decode.peak_bytes.max()
    assert row["tokens_per_second"] == expected.tokens_per_second


def test_attention_that_still_overflows_is_offered_more_pieces():
    dims = {"layers": 1, "hidden": 16, "heads": 4, "intermediate": 16, "vocabulary": 16, "sequence": 512}
    options = {"dims": dims, "target": ipusim.Target.load("bow", tiles=2), "attention_pieces": 2}
    assert "--attention-pieces 4" in ipusim.compile(LLAMA, **options).profile().findings[0].remedy


def test_fewer_bits_are_offered_only_for_matmuls():
    def remedy(model):
        return ipusim.compile(model, target=ipusim.Target.load("bow", tiles=1)).profile().findings[0].remedy

    table = np.ones((500, 500), np.float32)
    assert "--weight-bits 8" in remedy(parse("(float[1, 500] x) => (y) { y = MatMul(x, w) }", w=table))
    looked_up = remedy(parse("(int32[1] x) => (y) { y = Gather(w, x) }", w=table))
    assert "--offload-weights" in looked_up and "--weight-bits" not in looked_up
