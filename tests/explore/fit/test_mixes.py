"""`fit(total_ipus=N)` beside every mix of replicas, stages and tensor parallelism, and what limits a plan."""

from itertools import product

import numpy as np
import pytest

import ipusim
from ipusim.compiler.batch import Batch
from ipusim.explore.fit.bounds import Bounds
from ipusim.explore.fit.mixes import jobs_of
from ipusim.optim import SGD
from ipusim.profile.limits import LINKS, RAMP, UNEVEN, limits
from tests.support.uneven import normalised, uneven

SMALL = {"target": ipusim.Target.load("gc200", tiles=4), "memory_proportion": 0.6}
TRAINING = {"loss": ipusim.MeanSquaredError(), "optimizer": SGD(0.1)}
WIDTHS = [64, 256, 128, 256, 64]


@pytest.fixture(autouse=True)
def unverified(monkeypatch):
    monkeypatch.delenv("IPUSIM_VERIFY")


def by_hand(model, total, options):
    """The profile of every mix, with the automatic split."""
    micro_batches = options.get("accumulation")
    for stages, shards, replicas in product(range(1, total + 1), repeat=3):
        if stages * shards * replicas > total or (micro_batches and micro_batches % replicas):
            continue
        mix = {"ipus": stages * shards, "tensor_parallel": shards, "replicas": replicas}
        mix |= {"accumulation": micro_batches // replicas} if micro_batches else {"iterations": 256}
        yield ipusim.compile(model, **options | mix, pipeline=stages > 1).profile()


def mix_of(plan):
    return tuple(plan.options[name] for name in ("replicas", "ipus", "tensor_parallel"))


@pytest.mark.parametrize(
    ("total", "tile_bytes", "options"),
    [
        (3, 600_000, {}),
        pytest.param(4, 100_000, {}, marks=pytest.mark.slow),
        pytest.param(4, 600_000, TRAINING | {"accumulation": 16}, marks=pytest.mark.slow),
        pytest.param(4, 200_000, TRAINING | {"accumulation": 14}, marks=pytest.mark.slow),
    ],
)
def test_within_3_percent_of_every_mix(tmp_path, total, tile_bytes, options):
    model, target = uneven(WIDTHS), ipusim.Target.load(SMALL["target"], tile_bytes=tile_bytes)
    options = SMALL | options | {"target": target}
    plan = ipusim.fit(model, total_ipus=total, **options)
    best = max(each.throughput for each in by_hand(model, total, options) if each.fits)
    assert plan.fits and plan.profile.throughput >= best / 1.03
    assert plan.profile.ipus * plan.profile.replicas <= total
    assert (plan.mixes[0].replicas, plan.mixes[0].ipus, plan.mixes[0].tensor_parallel) == mix_of(plan)
    if "optimizer" in options:
        assert plan.profile.setup.samples == 32 * options["accumulation"]
    plan.save(tmp_path / "plan.toml")
    assert ipusim.compile(model, plan=tmp_path / "plan.toml").profile().cycles == plan.profile.cycles


@pytest.mark.slow
def test_no_mix_beats_the_bound_that_the_others_give_it():
    model, bounds = uneven(WIDTHS, rows=128), Bounds()
    names = {node.name for node in model.graph.node}
    jobs = jobs_of(SMALL | TRAINING | {"accumulation": 8}, 4, decodes=False)
    profiles = [ipusim.compile(model, **job.keywords, pipeline=job.stages > 1).profile() for job in jobs]
    shares = []
    for job, profile in zip(jobs, profiles, strict=True):
        bounds.learn(job, profile, names)
        shares += [
            bounds.least_cycles(other) * other.micro_batches / its.cycles.total
            for other, its in zip(jobs, profiles, strict=True)
        ]
    assert 0.5 < max(shares) <= 1


def test_weights_that_overflow_a_replica_rule_it_out():
    model, bounds = uneven([256] * 4, rows=1), Bounds()  # 786,432 bytes, or 2.5 of these IPUs
    options = {"target": ipusim.Target.load(SMALL["target"], tile_bytes=80_000)}
    jobs = jobs_of(options, 4, decodes=False)
    bounds.learn(jobs[0], ipusim.compile(model, **jobs[0].keywords).profile(), ())
    assert {job.ipus for job in jobs if bounds.is_too_small(job)} == {1, 2}


@pytest.mark.parametrize(
    ("total", "given", "expected"),
    [
        (3, {}, {(3, 1, 1), (1, 2, 1), (1, 3, 1), (1, 2, 2), (1, 3, 3)}),
        (6, {"ipus": 2}, {(3, 2, 1), (3, 2, 2)}),
        (5, {"replicas": 2}, {(2, 1, 1), (2, 2, 1), (2, 2, 2)}),
        (7, {"tensor_parallel": 3}, {(2, 3, 3), (1, 6, 3)}),
        (4, {"split": ["l1"]}, {(2, 2, 1), (1, 4, 2)}),
        (4, {"memory_proportion": [0.2, 0.6], "tensor_parallel": 1}, {(2, 2, 1)}),
        (4, {"pipeline": True, "iterations": 2}, {(2, 2, 1), (1, 4, 2)}),
        (4, TRAINING | {"ipus": 1, "accumulation": 6}, {(1, 1, 1), (2, 1, 1), (3, 1, 1)}),
        (4, TRAINING | {"ipus": 1, "accumulation": 6, "shard_state": True}, {(2, 1, 1), (3, 1, 1)}),
        (4, TRAINING | {"ipus": 1, "accumulation": 12, "norm_replicas": 2}, {(2, 1, 1), (4, 1, 1)}),
    ],
)
def test_what_is_given_stays(total, given, expected):
    jobs = jobs_of(given, total, decodes=False)
    assert {(job.options.replicas, job.ipus, job.shards) for job in jobs} == expected
    kept = {name: x for name, x in given.items() if name != "accumulation"}
    assert all(kept.items() <= job.keywords.items() for job in jobs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"total_ipus": 0}, "whole number from 1"),
        ({"total_ipus": 2.5}, "whole number from 1"),
        ({"ipus": 8}, "need at least 8: 1 replica of 8 IPUs"),
        ({"replicas": 3, "tensor_parallel": 2}, "need at least 6: 3 replicas of 2 IPUs"),
        ({"replicas": 4, "split": ["l1"]}, "need at least 8"),
        ({"ipus": 3, "tensor_parallel": 2}, "no multiple of tensor_parallel"),
        ({"ipus": 3, "split": ["l1"]}, "split makes 2 stages"),
        ({"pipeline": True, "replicas": 4}, "at least 2 IPUs"),
        ({"allow": "ipus"}, "do not allow ipus"),
        ({"replicas": "two"}, "replicas must be"),
        ({"dims": {"rows": 2}}, "rows"),
    ],
)
def test_contradictions_are_refused(options, message):
    with pytest.raises(ipusim.Error, match=message):
        ipusim.fit(uneven([16, 16, 16]), **SMALL | {"total_ipus": 4} | options)


def test_a_plan_that_waits_for_its_links_says_so_and_points_to_the_total():
    target = ipusim.Target.load(SMALL["target"], link_bytes_per_second=1e7)
    options = {"target": target, "ipus": 2, "iterations": 8, "split": ["l1"]}
    plan = ipusim.fit(uneven([16, 16, 16]), **SMALL | options)
    assert plan.limit == LINKS and plan.notes[0].startswith("The plan is limited by links")
    assert "give --total-ipus 2 and leave out --ipus, --split" in plan.notes[2]
    cycles = plan.profile.cycles
    assert plan.limits[LINKS] == pytest.approx(cycles.link / cycles.total, rel=0.02)


def test_a_plan_says_what_fitting_costs():
    model = uneven([64, 128, 64])
    options = SMALL | TRAINING | {"optimizer": ipusim.optim.Adam(), "recompute": False}
    roomy = ipusim.compile(model, **options).profile()
    options["target"] = ipusim.Target.load(SMALL["target"], tile_bytes=int(0.95 * roomy.peak_bytes.max()))
    plan = ipusim.fit(model, **options)
    assert plan.memory_cost == pytest.approx(1 - roomy.seconds / plan.profile.seconds, abs=0.01)
    assert plan.memory_cost > 0.02 and any("To fit, the plan has --" in note for note in plan.notes)


def test_a_pipeline_waits_for_its_ramps_and_for_its_slowest_stage():
    """With stages of a and b cycles, m micro-batches take a + m * b."""
    model, options = uneven([256, 256, 256, 256], rows=128), {"pipeline": True, "iterations": 4}
    profile = ipusim.compile(model, **SMALL, **options, split=["l1"]).profile()
    a, b = (sum(x.cycles.total for x in profile.steps if x.stage == stage) for stage in (0, 1))
    shares = limits(profile)
    expected = np.array([a, 4 * (b - a) / 2]) / profile.cycles.total
    assert [shares[RAMP], shares[UNEVEN]] == pytest.approx(expected, rel=0.02)


def test_replicas_and_pipelines_divide_a_batch_that_has_no_accumulation():
    batch = Batch(48, lambda size: {"dims": {"rows": size}})
    jobs = jobs_of(TRAINING | {"dims": {"rows": 48, "width": 5}, "tensor_parallel": 1}, 4, False, batch)
    ways = {(x.options.replicas, x.stages, x.options.accumulation, x.options.dims["rows"]) for x in jobs}
    assert {(4, 1, 1, 12), (3, 1, 1, 16), (2, 2, 1, 24), (2, 2, 3, 8), (2, 2, 12, 2), (1, 4, 8, 6)} <= ways
    assert {replicas * accumulation * rows for replicas, _, accumulation, rows in ways} == {48}
    assert {(x.micro_batches, x.options.dims["width"]) for x in jobs} == {(1, 5)}


@pytest.mark.parametrize(("rows", "norm_replicas"), [(256, 1), (2, 2)])
def test_a_divided_batch_norm_is_noted_and_never_left_with_one_sample(rows, norm_replicas):
    options = (
        SMALL
        | TRAINING
        | {"dims": {"rows": rows}, "ipus": 1, "optimizer": SGD(0.1, 0.9), "shard_state": True}
    )
    plan = ipusim.fit(normalised(), total_ipus=2, **options)
    assert (plan.options["replicas"], plan.options["dims"]) == (2, {"rows": rows // 2})
    assert plan.options.get("norm_replicas", 1) == norm_replicas and plan.profile.setup.samples == rows
    assert any("over 128 samples in place of 256" in note for note in plan.notes) == (norm_replicas == 1)
