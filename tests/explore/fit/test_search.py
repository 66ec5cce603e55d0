"""`ipusim.fit` beside exhaustive search, the even split and a plain run."""

import numpy as np
import pytest

import ipusim
from ipusim.optim import SGD, Adam
from tests.support.networks import assert_same_run
from tests.support.uneven import fewest_cycles, random_case, uneven

SMALL = ipusim.Target.load("gc200", tiles=8)
TRAINING = {"loss": ipusim.MeanSquaredError(), "optimizer": SGD(0.1)}


@pytest.fixture(autouse=True)
def unverified(monkeypatch):
    monkeypatch.delenv("IPUSIM_VERIFY")


@pytest.mark.parametrize(
    ("seed", "choices"),
    [
        (6, {"memory_proportion": [0.1, 0.6]}),
        pytest.param(8, {"recompute": [False, True], "offload_state": [False, True]}, marks=pytest.mark.slow),
    ],
)
def test_within_3_percent_of_exhaustive_search(seed, choices):
    model, options = random_case(seed)
    least = fewest_cycles(model, options | {"pipeline": True}, **choices)
    plan = ipusim.fit(model, **options)
    assert plan.fits and plan.profile.cycles.total <= 1.03 * least


def test_uneven_layers_beat_the_even_split_by_a_tenth():
    model = uneven([256, 256, 256, 16, 16, 16, 16])
    options = {**TRAINING, "target": SMALL, "ipus": 2, "accumulation": 16, "memory_proportion": 0.6}
    even = ipusim.compile(model, **options, split=["l3"], pipeline=True).profile()
    plan = ipusim.fit(model, **options)
    assert even.fits and plan.fits and plan.profile.throughput >= 1.1 * even.throughput


@pytest.mark.slow
def test_a_plan_that_saves_memory_trains_the_same_weights():
    model = uneven([64, 128, 64], rows=4, tied=True)
    options = {**TRAINING, "optimizer": Adam(eps=1e-3), "accumulation": 6}
    plain = ipusim.compile(model, **options, target=SMALL)
    spread = ipusim.compile(model, **options, target=SMALL, ipus=2, pipeline=True).profile()
    tight = ipusim.Target.load(SMALL, tile_bytes=int(0.65 * spread.peak_bytes.max()))
    plan = ipusim.fit(model, **options, target=tight, ipus=2, memory_proportion=0.6, pipeline=True)
    assert plan.fits and plan.options.keys() & {"recompute", "offload_state", "serialize"}
    assert_same_run(ipusim.compile(model, plan=plan), plain)


def test_given_options_stay_and_precision_waits_for_permission():
    model = uneven([64, 128, 64])
    options = {"target": SMALL, "ipus": 2, "iterations": 8, "pipeline": False, "memory_proportion": 0.3}
    plan = ipusim.fit(model, **options)
    assert options.items() <= plan.options.items() and not plan.options.keys() & {"precision", "partials"}
    narrow = ipusim.fit(model, **options, allow="precision")
    assert narrow.options["precision"] == "half" and narrow.profile.seconds < plan.profile.seconds


def test_another_micro_batch_keeps_the_samples_of_an_update():
    options = {"optimizer": SGD(), "dims": {"batch": 1}, "accumulation": 4, "memory_proportion": 0.6}
    options["target"] = ipusim.Target.load("gc200", tiles=16)
    plan = ipusim.fit("example:mlp", **options, allow=["batch"])
    assert plan.options["dims"]["batch"] > 1
    assert plan.options["dims"]["batch"] * plan.options["accumulation"] == 4
    assert plan.profile.seconds < ipusim.compile("example:mlp", **options).profile().seconds


def test_when_nothing_fits_it_says_how_many_ipus_would_do():
    model, target = uneven([64] * 5, rows=2), ipusim.Target.load("gc200", tiles=1, tile_bytes=36_000)
    options = {"target": target, "memory_proportion": 0.6}
    plan = ipusim.fit(model, **options)
    assert not plan.fits and "4 IPUs would do" in plan.notes[1]
    assert not ipusim.fit(model, **options, ipus=2).fits
    allowed = ipusim.fit(model, **options, allow=["ipus"])
    assert allowed.fits and allowed.options["ipus"] == 4


def test_when_nothing_fits_it_names_what_cannot_be_split():
    target = ipusim.Target.load("gc200", tiles=8, tile_bytes=100_000)
    plan = ipusim.fit(uneven([16, 512, 512], rows=2), target=target, ipus=2, memory_proportion=0.6)
    assert not plan.fits and "cannot be split is the node 'l1'" in plan.notes[0]
    assert "No number of IPUs would do" in plan.notes[1]


def test_a_budget_ends_the_search_after_the_first_profile():
    model, options = random_case(0)
    seen = []
    plan = ipusim.fit(
        model, **options, budget=1e-6, progress=lambda trials, best: seen.append((trials, best))
    )
    assert seen == [(1, plan.profile)] and plan.notes[-1] == "The budget ran out after 1 profile."


def test_too_few_micro_batches_for_a_pipeline_are_pointed_out():
    plan = ipusim.fit(uneven([16, 16, 16]), **TRAINING, target=SMALL, ipus=2, memory_proportion=0.6)
    assert not plan.options.get("pipeline") and "needs accumulation of 3 or more" in plan.notes[-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"allow": ["bacth"]}, "did you mean 'batch'"),
        ({"allow": ["batch"]}, "'batch' has none"),
        ({"allow": ["ipus"], "split": ["l1"]}, "fix the number of IPUs"),
        ({"batch_dim": "rows"}, "allow batch too"),
        ({"budget": 0}, "positive number of seconds"),
        ({"budget": np.nan}, "positive number of seconds"),
        ({"ipsu": 2}, "did you mean 'ipus'"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ipusim.Error, match=message):
        ipusim.fit(uneven([16, 16, 16]), **options)
