"""More tiles, a faster exchange or a narrower type cost at most 5% more.

One more sample costs at most 25% more a sample.

Real hardware has these exceptions, which the random jobs avoid, and the last tests show:

- Some vertices are dearer in half than in float, since they convert, or work an element at a time.
- Float partials of half operands take a cast at the end. The jobs in half have half partials.
- A reduction over a batch of one is no work at all.

The mappers are heuristics, so wider searches than these find breaks that hardware would not have. With the
host's time left out, about 1% of the changes to one op break a rule, by up to 21%. On chips of under 50
tiles, so do 1 to 2% of the changes to a matmul or convolution.
"""

import sys
from functools import cache

import numpy as np
import pytest

from ipusim import Target, bench
from tests.support import smoothness
from tests.support.smoothness import MODELS, OPS, Job, changes

ONE_TILE = Target.load(tiles=1)


@cache
def cycles(job):
    return job.profile().cycles


def on_chip(job):
    """The host's link would hide most cliffs of one op."""
    return cycles(job).total - cycles(job).host


def cliffs(kind, trains, seeds, cost):
    return [
        f"{x.name}: {cost(x.before):,} -> {cost(x.after):,} cycles, from {x.before} to {x.after!r}"
        for seed in seeds
        for x in changes(kind, seed, trains)
        if cost(x.after) > x.most * cost(x.before) and cycles(x.before).compute
    ]


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("kind", OPS + MODELS)
@pytest.mark.parametrize("seeds", [range(1), pytest.param(range(1, 6), marks=pytest.mark.slow)], ids=str)
def test_a_job_has_no_cliffs(kind, trains, seeds):
    assert not cliffs(kind, trains, seeds, lambda job: cycles(job).total)


@pytest.mark.parametrize("kind", [smoothness.elementwise, smoothness.reduction, smoothness.pool])
@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(10, 70), marks=pytest.mark.slow)], ids=str)
def test_an_op_has_no_cliffs_on_the_chip_alone(kind, seeds):
    assert not cliffs(kind, False, seeds, on_chip)


def test_the_search_finds_the_cliffs_of_a_mapper_that_ignores_cost(monkeypatch):
    def even(g, cost, shape, dtype, *others):
        return g.balanced(shape, dtype)

    monkeypatch.setattr(sys.modules["ipusim.tilelib.reduce"], "cheapest_layout", even)
    cycles.cache_clear()
    found = cliffs(smoothness.reduction, False, range(10), on_chip)
    cycles.cache_clear()
    assert found


@pytest.mark.parametrize("function", [np.divide, np.reciprocal, np.sqrt])
def test_division_and_roots_are_dearer_in_half(function):
    wide, narrow = (bench.map(function, 2400, dtype=x, target=ONE_TILE).cycles for x in ("float", "half"))
    assert narrow.compute > wide.compute


def test_float_partials_of_halves_take_a_cast():
    wide, narrow = (bench.matmul(6, 16, 16, partials=x, target=ONE_TILE) for x in ("float", "half"))
    assert len(wide.profile.steps) == len(narrow.profile.steps) + 1


def test_a_reduction_over_a_batch_of_one_is_no_work():
    def total(net):
        return net("ReduceSum", net.input(64), net.constant(np.array([0])))

    one, two = (cycles(Job(total, 0, False, batch, 64, "float")) for batch in (1, 2))
    assert one.compute == 0 < two.compute
