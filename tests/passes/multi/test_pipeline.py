"""Stages, hops and stashes, and the cycles of a pipeline."""

import re

import numpy as np
import pytest

import ipusim
from ipusim import Error
from ipusim.optim import SGD, Adam
from ipusim.profile.timeline import timeline
from ipusim.tile.memory import MemoryMap
from tests.support.networks import TINY, Net, assert_same_run, chain, lines, tied, trainer
from tests.support.tiles import assert_bytes_charged

THREE = {"split": ["l1", "l2"], "pipeline": True}


def stashes(compiled):
    return {
        name: int(slots) for name, slots in re.findall(r"Stash\(%(\S+), slots=(\d+)", str(compiled.graph))
    }


def test_gradients_run_in_the_mirrored_stage_and_stashes_span_the_wait():
    compiled = trainer(chain(), accumulation=5, **THREE)
    places = {(n.name, n.settings.ipu, n.settings.stage) for n in compiled.graph if n.op.type == "MatMul"}
    assert places == {(f"l{s}{end}", s, at) for s in range(3) for end, at in (("", s), ("_grad", 4 - s))}
    assert stashes(compiled) == {"x": 5, "l0_out": 5, "l0_out_c1": 3, "l1_out": 3}
    assert lines(compiled, "Restore")[-1].startswith(
        ("%Restored___x: f32[2,4]", "%Restored___l0_out: f32[2,4]")
    )
    assert_same_run(compiled, trainer(chain(), accumulation=5))


def test_the_program_is_fill_steady_state_drain_and_update():
    program = str(trainer(chain(2), split=["l1"], pipeline=True, accumulation=7).program)
    calls = re.sub(r"\s+", " ", program[program.index("fill:") : program.index("update:")])
    assert calls.replace("call stage ", "") == (
        "fill: 0 copies 0 1 copies steady state: repeat 5: 0 1 2 copies drain: 1 2 copies 2 copies "
    )


def skipping():
    """l0_out is read two and three stages later."""
    net = Net()
    first = net.layer("l0", net.input())
    second = net("Add", "sum2", net.layer("l2", net.layer("l1", first)), first)
    return net.model(net("Mul", "y", net.layer("l3", second), first))


def test_copies_go_stage_by_stage_in_one_chain():
    options = {"target": TINY, "iterations": 5}
    compiled = ipusim.compile(skipping(), split=["l1", "l2", "l3"], pipeline=True, **options)
    hops = re.findall(r"%(l0_out\w*): \S+ = IpuCopy\(%(\w+),.*stage=(\d)", str(compiled.graph))
    assert hops == [
        ("l0_out_c1", "l0_out", "0"),
        ("l0_out_c2", "l0_out_c1", "1"),
        ("l0_out_c3", "l0_out_c2", "2"),
    ]
    assert_same_run(compiled, ipusim.compile(skipping(), **options))


def test_a_hop_through_a_stage_that_does_not_read_it_has_a_temporary_name():
    options = {"target": TINY, "iterations": 3}
    compiled = ipusim.compile(
        skipping(), split=["sum2", "l3"], stage_ipus=[1, 2, 0], pipeline=True, **options
    )
    assert not stashes(compiled)
    compiled = ipusim.compile(skipping(), split=["l3", "y"], pipeline=True, **options)
    assert re.search(
        r"%(l0_out__t\d+): \S+ = IpuCopy\(%l0_out,[^$]*%l0_out_c2: \S+ = IpuCopy\(%\1,", str(compiled.graph)
    )
    assert_same_run(compiled, ipusim.compile(skipping(), **options))


def test_each_later_stage_has_a_restore_of_its_own():
    options = {"accumulation": 5, "anchors": ["l0_out"]}
    restored = ["Restored___l0_out", "Restored___l0_out_1"]
    placed = {"split": ["l1", "sum2"], "stage_ipus": [0, 1, 0], "pipeline": True}
    compiled = trainer(skipping(), **placed, **options | {"anchors": ["l0_out", *restored]})
    assert stashes(compiled)["l0_out"] == 5
    results = compiled.run(compiled.sample_inputs())
    for name in restored:
        np.testing.assert_array_equal(results[name], results["l0_out"])
    assert_same_run(trainer(skipping(), **placed, **options), trainer(skipping(), **options))


def test_consecutive_stages_on_one_ipu_are_merged():
    compiled = trainer(chain(), stage_ipus=[0, 0, 1], accumulation=3, **THREE)
    assert {node.settings.stage for node in compiled.graph} == {0, 1, 2}
    assert_same_run(compiled, trainer(chain(), accumulation=3))


def test_a_frozen_first_stage_has_no_backward_stage():
    options = {"accumulation": 4, "frozen": "l0_w"}
    assert_same_run(trainer(chain(), **THREE, **options), trainer(chain(), **options))


def test_stages_may_follow_the_loss():
    net = Net()
    h = net.layer("l1", net.layer("l0", net.input()))
    net("ReduceMean", "cost", h, keepdims=0)
    model, options = net.model("cost", net.layer("l2", h)), {"loss": "cost", "accumulation": 5}
    assert_same_run(trainer(model, **THREE, **options), trainer(model, **options))


@pytest.mark.parametrize("disabled", [[], ["AccumulateTiedGradients"]])
def test_a_tied_weight_and_its_gradient_need_no_stash(disabled):
    compiled = trainer(tied(), stage_ipus=[0, 1, 0], accumulation=5, disable_passes=disabled, **THREE)
    weight_sized = [line for line in lines(compiled, "Stash") if ",4,4]" in line]
    assert len(weight_sized) == len(disabled)
    assert_same_run(compiled, trainer(tied(), accumulation=5))


def test_a_tied_embedding_is_accumulated_in_two_stages():
    net = Net()
    ids = net("ArgMax", "ids", net.input(), axis=1, keepdims=0)
    h = net.layer("l1", net("Gather", "l0", net.weight("w"), ids))
    model = net.model(net.layer("l2", h, net("Transpose", "wt", "w")))
    compiled = trainer(model, stage_ipus=[0, 1, 0], accumulation=5, **THREE)
    assert re.findall(r"# w_accumulate ipu=0 stage=(\d)", str(compiled.graph)) == ["2", "4"]
    assert_same_run(compiled, trainer(model, accumulation=5))


def test_a_trained_weight_cannot_be_copied_but_a_constant_can():
    with pytest.raises(
        Error, match=r"'w' is used by 'l0' on IPU 0 and by 'wt' on IPU 2.*stage_ipus=\[0, 1, 0\]"
    ):
        trainer(tied(), accumulation=5, **THREE)
    options = {"accumulation": 5, "frozen": "w", "disable_passes": "Simplify"}
    assert_same_run(trainer(tied(), **THREE, **options), trainer(tied(), **options))


@pytest.mark.parametrize("kind", ["all", "final", "sum", 2])
def test_anchors_of_every_kind_on_every_kind_of_tensor(kind):
    names = ["x", "targets", "l0", "l1_out", "l0_w", "Gradient___l1", "Gradient___l0_w", "UpdatedVar___l1_w"]
    options = {"accumulation": 5, "iterations": 2, "replicas": 2, "anchors": dict.fromkeys(names, kind)}
    assert_same_run(trainer(chain(), **THREE, **options), trainer(chain(), **options), ["buffers"])


@pytest.mark.parametrize("kind", ["all", "final", "sum"])
def test_an_anchor_on_a_copy(kind):
    compiled = trainer(chain(), accumulation=6, anchors=dict.fromkeys(["l0_out", "l0_out_c1"], kind), **THREE)
    results = compiled.run(compiled.sample_inputs(), mode="tiles")
    np.testing.assert_array_equal(results["l0_out_c1"], results["l0_out"])


def test_without_accumulation_weights_change_while_batches_are_in_flight():
    """Stage 0 reads its weight at cycle c for micro-batch c, and updates it at cycle c + 2."""
    compiled = trainer(
        chain(2), split=["l1"], pipeline=True, iterations=5, stale_weights=True, optimizer=SGD(0.5)
    )
    first, inputs = compiled.weights(), compiled.sample_inputs()
    w0, w1 = (first[name].astype(float) for name in ("l0_w", "l1_w"))
    waiting = []
    for cycle in range(7):
        if cycle < 5:
            h = np.tanh(inputs["x"][cycle] @ w0)
            y = np.tanh(h @ w1)
            dy = 2 * (y - inputs["targets"][cycle]) / y.size * (1 - y**2)
            waiting.append(inputs["x"][cycle].T @ (dy @ w1.T * (1 - h**2)))
            w1 = w1 - 0.5 * h.T @ dy
        if cycle >= 2:
            w0 = w0 - 0.5 * waiting.pop(0)
    compiled.run(inputs)
    np.testing.assert_allclose([*compiled.weights().values()], [w0, w1], atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"accumulation": 4},
            r"5 stages \(3 forward, 2 more backward\).* accumulation is 4; give accumulation=5",
        ),
        ({}, "accumulation is 1; give accumulation=5"),
        ({"accumulation": 2, "iterations": 8}, "accumulation is 2; give accumulation=5"),
        ({"iterations": 8}, "accumulation is 1; give accumulation=5 or more, or .* stale_weights"),
        ({"iterations": 4, "stale_weights": True}, "stale_weights and iterations=5 or more"),
        (
            {"accumulation": 2, "iterations": 8, "stale_weights": True},
            "accumulation is 2; give accumulation=5",
        ),
        ({"iterations": 8, "clip_norm": 1, "stale_weights": True}, "accumulation=5 or more, or use fewer"),
        ({"iterations": 2, "optimizer": None, "loss": None}, "iterations is 2; give iterations=3"),
    ],
)
def test_too_few_micro_batches(options, message):
    with pytest.raises(Error, match=message):
        trainer(chain(), **THREE, **options)


def test_the_profile_shows_the_ramps_the_idle_time_and_the_stashes():
    short, long = (trainer(chain(), accumulation=count, **THREE).profile() for count in (5, 5 + 10**6))
    ramps = {phase: short.pipeline_cycles[phase] for phase in ("fill", "drain", "update")}
    assert min(ramps.values()) > 0
    assert long.pipeline_cycles == ramps | {
        "steady state": (1 + 10**6) * short.pipeline_cycles["steady state"]
    }
    assert sum(long.pipeline_cycles.values()) == pytest.approx(long.cycles.total, abs=1000)
    assert 0 < long.idle_cycles.min() == short.idle_cycles.min()  # the slowest IPU waits only in the ramps
    assert long.idle_cycles.max() > 10**6
    assert (short.stash_bytes >= [2 * 5 * 32, 2 * 3 * 32, 0]).all() and short.stash_bytes[2] == 0


def test_the_bytes_charged_are_the_bytes_moved():
    compiled = trainer(skipping(), split=["l1", "l2", "l3"], pipeline=True, accumulation=8, iterations=2)
    compiled.run(compiled.sample_inputs(), mode="tiles")
    assert_bytes_charged(compiled._engine, compiled.profile())


def test_a_checkpoint_resumes_under_another_placement(tmp_path):
    options = {"optimizer": Adam(0.01), "accumulation": 5}
    compiled = trainer(chain(), **THREE, **options)
    compiled.run(compiled.sample_inputs(9))
    compiled.save(tmp_path / "saved.onnx")
    assert_same_run(compiled, trainer(tmp_path / "saved.onnx", ipus=2, **options), ["buffers"])


def test_ipus_overlap():
    model, options = chain(3, rows=64, width=64), {"split": ["l1", "l2"], "target": TINY, "iterations": 300}
    pipelined, in_turn = (ipusim.compile(model, pipeline=each, **options).profile() for each in (True, False))
    assert 2.2 < in_turn.cycles.total / pipelined.cycles.total <= 3


def test_the_work_of_a_profile_does_not_grow_with_the_loops():
    def size(**options):
        memory = MemoryMap(trainer(chain(), **THREE, **options)._lowered)
        return len(memory.liveness.steps), len(timeline(memory).executions)

    assert size(accumulation=6, iterations=2, replicas=2) == size(
        accumulation=10**6, iterations=999, replicas=64
    )
