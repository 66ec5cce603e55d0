"""The errors on the published rows meet their goals, and are what the docs and the profiles say."""

import re
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from ipusim.accuracy import errors_by_kind, read_measurements, validate, validate_left_out
from ipusim.profile.measured_error import MEASURED

PUBLISHED = {row.id: row for row in read_measurements()}
PAGE = (Path(__file__).parents[2] / "docs/reference/accuracy.md").read_text("utf-8")
# The median and the 90th percentile, just above what the page reports for the stored constants.
CEILINGS = {
    "matmul": (0.01, 0.03),
    "elementwise": (0.01, 0.02),
    "exchange": (0.025, 0.17),
    "link": (0.02, 0.22),
    "host": (0.01, 0.03),
    "collective": (0.06, 0.18),
    "reduce": (0.025, 0.04),
    "conv": (0.07, 0.3),
    "attention": (0.09, 0.12),
    "streaming": (0.01, 0.01),
    "model": (0.05, 0.09),
}
SLOW = ("conv", "model")
SWEEP = "poprt/resnet50_sweep/"


def rows_of(prefix):
    return [row for row in PUBLISHED.values() if row.id.startswith(prefix)]


def scored(kind):
    return [row for row in PUBLISHED.values() if row.kind == kind and row.is_scored]


@cache
def fitted(id):
    return validate([PUBLISHED[id]])[0]


@cache
def left_out(id):
    return validate_left_out([PUBLISHED[id]])[0]


def documented(name):
    """The numbers in the cells that follow `name` in a table of the page."""
    [cells] = re.findall(rf"(?m)^\|.*`{re.escape(name)}`[^|]*\|(.*)$", PAGE)
    return [float(x.replace(",", "")) for x in re.findall(r"(?:^|\|) ([+-]?[\d,.]+)", cells)]


def test_every_scored_kind_has_a_ceiling():
    assert {row.kind for row in PUBLISHED.values() if row.is_scored} == set(CEILINGS)


@pytest.mark.parametrize("kind", [pytest.param(x, marks=[pytest.mark.slow] * (x in SLOW)) for x in CEILINGS])
def test_the_error_of_each_kind_is_as_documented_and_gets_no_worse(kind):
    seen, unseen = (errors_by_kind(check(scored(kind)))[kind] for check in (validate, validate_left_out))
    assert not seen.unpredicted and not unseen.unpredicted
    assert seen.median <= CEILINGS[kind][0] and seen.percentile90 <= CEILINGS[kind][1]
    assert seen.worst < 0.15 or kind not in ("attention", "streaming", "model")
    rows, *figures = documented(kind)
    shares = [unseen.median, unseen.percentile90, seen.median, seen.percentile90]
    assert rows == seen.rows and figures == pytest.approx(100 * np.array(shares), rel=0.05, abs=0.1)


def test_the_error_on_a_third_of_the_convolutions_gets_no_worse():
    errors = errors_by_kind(validate(scored("conv")[::3]))["conv"]
    assert not errors.unpredicted and errors.median <= 0.07 and errors.percentile90 <= 0.38


@pytest.mark.slow
@pytest.mark.parametrize("id", [row.id for row in rows_of("mlperf/")])
def test_an_mlperf_job_fits_and_is_within_15_percent(id):
    assert fitted(id).fits and abs(fitted(id).error) < 0.15


@pytest.mark.slow
@pytest.mark.parametrize("id", [row.id for row in rows_of(SWEEP)])
def test_the_resnet_sweep_is_within_12_percent_and_ends_where_it_did(id):
    if PUBLISHED[id].metric == "fits":
        assert not fitted(id).fits
    else:
        assert fitted(id).fits and abs(fitted(id).error) < 0.12


@pytest.mark.slow
@pytest.mark.parametrize("id", [id for id in PUBLISHED if f"`{id}`" in PAGE])
def test_a_whole_job_is_as_documented(id):
    measured, *errors = documented(id)
    assert measured == pytest.approx(PUBLISHED[id].value, rel=0.005)
    assert errors == pytest.approx([100 * left_out(id).error, 100 * fitted(id).error], abs=0.7)


def kind_of_job(row):
    if row.workload.get("mode") == "training":
        return "training on several Mk2 IPUs"
    return f"{'FP8 ' * (row.workload.get('precision') == 'fp8')}inference on one Mk2 IPU"


@pytest.mark.slow
@pytest.mark.parametrize("stated", MEASURED, ids=lambda x: x.kind)
def test_a_profile_states_the_error_in_time_over_all_jobs_of_its_kind(stated):
    metrics = ("throughput", "run_duration", "epoch_time", "block_time")
    rows = [x for x in PUBLISHED.values() if x.kind == "model" and x.metric in metrics]
    found = [left_out(row.id) for row in rows if kind_of_job(row) == stated.kind]
    ratios = [(1 + x.error) ** (-1 if x.row.metric == "throughput" else 1) for x in found if x.predicted]
    errors = abs(np.array(ratios) - 1)
    assert [stated.rows, stated.median, stated.worst] == pytest.approx(
        [len(errors), np.median(errors), errors.max()], abs=0.01
    )
    assert f"{stated.kind[1:]} | {stated.rows} | {stated.median:.0%} | {stated.worst:.0%} |" in PAGE
