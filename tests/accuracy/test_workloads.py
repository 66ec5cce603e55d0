"""Rows build what their sources ran."""

from dataclasses import replace

import numpy as np
import pytest

import ipusim
from ipusim.accuracy import read_measurements, validate
from ipusim.accuracy.compare import outcome_of_row
from ipusim.accuracy.packed_bert import Packing, Stage, packed_bert
from ipusim.examples.transformers import BERT_BASE
from ipusim.extend import Model

PUBLISHED = {row.id: row for row in read_measurements()}
TINY = BERT_BASE._replace(layers=2, width=16, heads=2, vocabulary=50, dropout=0, attention_dropout=0)
SMALL = {
    "hidden_size": 64,
    "attention_heads": 2,
    "vocab_length": 256,
    "sequence_length": 32,
    "mask_tokens": 4,
}


def changed(id, config=None, without=(), **keys):
    workload = PUBLISHED[id].workload | keys
    if config is not None:
        workload["config"] = {k: v for k, v in (workload["config"] | config).items() if k not in without}
    return replace(PUBLISHED[id], workload=workload)


def small_bert(without=(), **config):
    """Three layers, on replicas of 4 IPUs."""
    config = SMALL | {"num_layers": 3, "layers_per_ipu": [0, 1, 1, 1]} | config
    return changed("mlperf/v1.0/bert/pod16", config, without)


def ipus_of(profile, prefix):
    return {
        ipu for op in profile.ops if op.name.startswith(prefix) and op.type == "MatMul" for ipu in op.ipus
    }


def test_streamed_attention_loads_the_whole_cache_once():
    row = PUBLISHED["sparq/remote/b4/s2048"]
    profile = outcome_of_row(row).profile
    loads = [step for step in profile.steps if step.kind == "remote load"]
    assert {step.host_bytes for step in loads} == {row.workload["chunk_bytes"]}
    assert sum(step.executions for step in loads) * row.workload["chunk_bytes"] == row.workload["kv_bytes"]


def test_a_cache_that_is_mapped_linearly_costs_more_than_one_that_the_matmuls_lay_out():
    linear, planned = validate([PUBLISHED[id := "sparq/local/b1/s4096"], changed(id, kv="tile memory")])
    assert linear.predicted > 1.2 * planned.predicted


@pytest.mark.parametrize(("sequence", "verdict"), [(1024, 1), (65536, 0)])  # 16 MiB and 1 GiB
def test_the_metric_fits_is_a_verdict_and_no_error(sequence, verdict):
    row = replace(changed("sparq/local/b1/s1024", sequence=sequence), metric="fits", unit="bool", value=1)
    [comparison] = validate([row])
    assert (comparison.predicted, comparison.error, row.is_scored) == (verdict, None, False)


def test_the_largest_square_fits_and_the_next_does_not():
    row = changed("jia/gemm/float/max_n", tiles=64)
    [largest] = validate([row])
    sizes = [replace(row, workload=row.workload | {"n": largest.predicted + more}) for more in (0, 128)]
    assert [outcome_of_row(each).profile.fits for each in sizes] == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, [(1, 1), (2, 2), (3, 3)]),
        ({"layers_per_ipu": [1, 1, 1], "encoder_start_ipu": 1}, [(1, 1), (2, 2), (3, 3)]),
        ({"layers_per_ipu": [1, 1, 0, 1]}, [(0, 0), (1, 1), (3, 3)]),
        (
            {"att_ffn_placement": [[1, [2, 1]], [2, [0, 1]], [3, [1, 0]], [0, [0, 1]]]},
            [(1, 1), (1, 2), (3, 0)],
        ),
    ],
)
def test_berts_layers_are_where_the_config_puts_them(config, expected):
    profile = outcome_of_row(small_bert(**config)).profile
    for layer, (attention, feed_forward) in enumerate(expected):
        assert ipus_of(profile, f"encoder/layer{layer}/attention/") == {attention}
        assert ipus_of(profile, f"encoder/layer{layer}/feed_forward/") == {feed_forward}
    assert ipus_of(profile, "prediction/") == {0}


@pytest.mark.slow
def test_each_ipu_has_its_own_memory_proportion():
    profile = outcome_of_row(small_bert(without=["layers_per_ipu"])).profile
    assert profile.setup.options["memory_proportion"].count("0.25") == 2


@pytest.mark.slow
def test_a_block_is_its_updates_and_one_checkpoint():
    row = small_bert()
    outcome, keys = outcome_of_row(row), row.workload
    block, step = (x.predicted for x in validate([row, replace(row, metric="step_time")]))
    saving = (
        2 * sum(outcome.profile.setup.trained.values()) / outcome.profile.target.checkpoint_bytes_per_second
    )
    assert block == pytest.approx(keys["samples_per_block"] / keys["global_batch"] * step + saving)


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (small_bert(layers_per_ipu=[1, 1, 1, 1]), "the placement has 4 layers, and the model 3"),
        (small_bert(att_ffn_placement=[[1, 3]]), "an entry of att_ffn_placement"),
        (small_bert(available_memory_proportion=[0.1, 0.2, 0.3]), "as many for each of 4 IPUs"),
        (small_bert(replication_factor=3), "3 replicas cannot share 16 IPUs"),
        (small_bert(num_layers=10**6), "at most 1,000 layers"),
        (small_bert(optimizer="LAMP"), "did you mean 'lamb'"),
        (changed("mlperf/v2.0/resnet/pod16", {"pipeline_splits": ["middle"]}), "a block's end"),
        (changed("sparq/local/b1/s1024", kv="disk"), "'kv' must start with"),
        (changed("sparq/remote/b1/s1024", chunk_positions=100), "do not divide"),
        (replace(PUBLISHED["sparq/remote/b1/s1024"], target="c600"), "streaming memory"),
    ],
)
def test_a_job_that_cannot_be_built_says_why(row, reason):
    [comparison] = validate([row])
    assert comparison.predicted is None and reason in comparison.reason


def compiled_bert(stages=(), **options):
    graph, loss, sampler = packed_bert(TINY._replace(joins_projections=True), Packing(1, 8, 2, 2), stages)
    weights = [x.name for x in graph.values.values() if x.initializer]
    model = Model(graph, parameters=weights, loss=loss, sampler=sampler)
    return ipusim.compile(model, optimizer=ipusim.optim.SGD(lr=0.1), **options)


def test_the_placed_bert_trains_as_on_one_ipu():
    plain = compiled_bert(accumulation=8)
    placed = compiled_bert([Stage(0, 1), Stage(1, 2), Stage(0, 1)], accumulation=8, pipeline=True)
    inputs = plain.sample_inputs()
    plain.run(inputs), placed.run(inputs)
    for name, weight in plain.weights().items():
        np.testing.assert_allclose(placed.weights()[name], weight, atol=1e-5)


def test_the_sequences_of_a_packed_row_do_not_see_each_other():
    def encoded(last_token):
        model = compiled_bert(anchors=[name := "encoder/layer1/feed_forward/norm"])
        inputs = model.sample_inputs() | {"sequence_ids": np.array([[0] * 4 + [1] * 4], np.int32)}
        inputs["input_ids"][0, -1] = last_token
        return model.run(inputs)[name][0]

    differs = (encoded(1) != encoded(2)).any(axis=1)
    assert differs.tolist() == [False] * 4 + [True] * 4
