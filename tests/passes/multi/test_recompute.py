"""Recomputation changes memory and time, and no result."""

import re

import numpy as np
import pytest
from onnx import helper

from ipusim import Error
from tests.support.networks import Net, assert_same_run, chain, trainer


def recomputed(compiled):
    return set(re.findall(r"# (\S+)_recomputed", str(compiled.graph)))


def noisy(layers=4):
    net = Net()
    x, ratio, on = net.input(), net.constant("ratio", np.float32(0.5)), net.constant("on", True)
    for index in range(layers):
        x = net("LayerNormalization", f"norm{index}", x, net.weight(f"g{index}", 4), epsilon=0.1)
        x = net.layer(f"l{index}", net("Dropout", f"drop{index}", x, ratio, on))
    return net.model(x)


def marked(model, **marks):
    for node in model.graph.node:
        if node.name in marks:
            node.attribute.append(
                helper.make_attribute("__recompute_output_in_backward_pass", marks[node.name])
            )
    return model


@pytest.fixture(scope="module")
def plain():
    compiled = trainer(noisy(), accumulation=3)
    compiled.run(compiled.sample_inputs())
    return compiled


PIPELINED = {"split": ["norm2"], "pipeline": True}


@pytest.mark.parametrize(
    ("mode", "placed"),
    [
        *((mode, {}) for mode in (True, "norms")),
        *((mode, {"split": ["norm2"]}) for mode in ("standard", "all")),
        *((mode, PIPELINED) for mode in (True, "standard", "norms", "all")),
    ],
)
def test_results_and_dropout_masks_are_the_same_bit_for_bit(plain, mode, placed):
    compiled = trainer(noisy(), recompute=mode, accumulation=3, **placed)
    assert recomputed(compiled)
    compiled.run(plain.sample_inputs())
    np.testing.assert_equal(compiled.weights(), plain.weights())


def test_without_accumulation_a_clone_reads_the_weight_before_its_update():
    assert_same_run(trainer(noisy(2), recompute="all"), trainer(noisy(2)))


def test_norms_alone():
    assert recomputed(trainer(noisy(), recompute="norms")) == {f"norm{index}" for index in range(4)}


def test_all_stops_at_checkpoints_and_leaves_what_follows_the_last():
    compiled = trainer(marked(chain(4), l0_out=1, l2=1), recompute="all", disable_passes="FuseElementwise")
    assert recomputed(compiled) == {"l1", "l1_out"}
    assert_same_run(compiled, trainer(chain(4)))


def test_a_pipeline_stashes_only_what_enters_a_stage_and_its_checkpoints():
    options = {"split": ["l2", "l4"], "pipeline": True, "recompute": True, "accumulation": 5}
    for marks, stashed in (({}, []), ({"l0_out": 1}, ["l0_out"])):
        compiled = trainer(marked(chain(6), **marks), **options)
        assert sorted(re.findall(r"Stash\(%(\w+)", str(compiled.graph))) == [*stashed, "l1_out_c1", "x"]
        assert not recomputed(compiled) & {"l4", "l5"}
    assert_same_run(compiled, trainer(chain(6), accumulation=5))


def test_the_files_own_marks():
    compiled = trainer(marked(chain(), l1=2, l1_out=2), disable_passes="FuseElementwise")
    assert recomputed(compiled) == {"l1", "l1_out"}
    assert_same_run(compiled, trainer(chain()))


@pytest.mark.parametrize("options", [{"recompute": True}, {"pipeline": True, "ipus": 2, "accumulation": 3}])
def test_marks_exclude_the_automatic_modes_and_pipelines(options):
    with pytest.raises(Error, match="marks MatMul 'l1' for recomputation, which cannot be combined with"):
        trainer(marked(chain(), l1=2), **options)


def test_it_trades_cycles_for_memory():
    model = chain(24, rows=256, width=16)
    plain, saving = (trainer(model, recompute=each).profile() for each in (False, True))
    assert saving.worst_tile.peak_bytes < 0.7 * plain.worst_tile.peak_bytes
    assert 1.1 < saving.cycles.total / plain.cycles.total < 1.5
