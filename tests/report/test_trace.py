"""The rules are those of Perfetto's docs/getting-started/other-formats.md: slices on a track must nest."""

import json
from collections import Counter

import pytest

import ipusim
from ipusim.profile.report import trace
from tests.support import faults


def slices(accumulation):
    target = ipusim.Target.load("gc200", tiles=8)
    profile = faults.pipelined(faults.mlp([16] * 5, 4), target=target, accumulation=accumulation).profile()
    events = json.loads(trace(profile))["traceEvents"]
    assert [x["args"]["name"] for x in events if x["name"] == "process_name"] == ["IPU 0", "IPU 1"]
    return profile, [x for x in events if x["ph"] != "M"]


@pytest.mark.parametrize("accumulation", [5, 1_000_000])
def test_slices_nest_and_span_the_run(accumulation):
    profile, events = slices(accumulation)
    assert {x["ph"] for x in events} == {"X"} and len(events) < 200_000
    assert max(x["ts"] + x["dur"] for x in events) == pytest.approx(profile.seconds * 1e6, abs=1e-3)
    for ipu in (1, 2):
        spans = [(round(x["ts"] * 1000), round(x["dur"] * 1000)) for x in events if x["pid"] == ipu]
        open_ends = []
        for start, length in sorted(spans, key=lambda span: span[0]):  # stable, so parents must come first
            while open_ends and open_ends[-1] <= start:
                open_ends.pop()
            assert length >= 0 and (not open_ends or start + length <= open_ends[-1])
            open_ends.append(start + length)


def test_the_phases_fill_each_ipus_busy_time():
    profile, events = slices(5)
    busy = Counter()
    for x in events:
        if x["cat"] in profile.cycles._fields:
            busy[x["pid"] - 1] += x["args"]["cycles"]
    assert [profile.cycles.total - busy[ipu] for ipu in (0, 1)] == profile.idle_cycles.tolist()
    assert Counter(x["name"] for x in events if x["cat"] == "call")["stage 1"] == 5
