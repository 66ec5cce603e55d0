"""The peak of a tile, against brute force over its addresses and lifetimes."""

import html
from collections import Counter
from pathlib import Path

import numpy as np

import ipusim
from ipusim import tile, tilelib
from ipusim.cli.summary import print_summary
from tests.support.peaks import TILES, check, job, peaking_job
from tests.support.shards import two_stages


def test_the_peak_is_the_step_that_reaches_the_highest_address():
    seen = Counter()
    for seed in range(12):
        profile = job(seed)
        for number in (0, TILES - 1):
            seen.update(check(profile, 0, number))
    assert all(seen.values()), seen


def test_shards_and_later_ipus():
    profile = two_stages(2)
    for ipu in range(profile.ipus):
        check(profile, ipu, 1)


def test_a_released_profile_gets_the_same_peak():
    profile = ipusim.Profile.load(Path(__file__).parents[1] / "released/profile_training.json")
    for ipu, number in np.ndindex(profile.ipus, 2):
        check(profile, ipu, number)


def test_partial_sums_too_large_for_their_region_are_the_peak():
    g = tile.Graph(ipusim.Target.load("gc2", tiles=1))
    a, b = (g.constant(np.ones(shape, np.float32)) for shape in ((272, 16), (16, 64)))
    halves = [tilelib.matmul(g, a, b, memory_proportion=1, name=name) for name in ("one", "other")]
    tilelib.map_in_place(g, np.add, *halves)
    profile = ipusim.Profile.of(g)
    assert check(profile, 0, 0)["banks"] and profile.worst_tile.peak_step == "other"


def test_no_step_is_blamed_for_what_is_always_live():
    g = tile.Graph(ipusim.Target.load("gc200", tiles=2))
    x = g.variable(np.float32, [200_000], "x", initial=0)
    g.set_tile_mapping(x, 0)
    tilelib.map_in_place(g, np.exp, x)
    profile = ipusim.Profile.of(g)
    for number, top in enumerate([["x"], []]):
        check(profile, 0, number)
        held = profile.tile(0, number)
        assert [x.name for x in held.top_variables] == top and "every step" in held.peak_reason


def test_every_view_names_the_same_peak(capsys, tmp_path):
    profile = peaking_job("fewer bytes than elsewhere")
    worst = profile.worst_tile
    assert f"'{worst.peak_step}'" in worst.peak_reason
    assert worst.peak_reason in profile.findings[0].evidence
    for each in (profile, profile.with_findings([])):
        print_summary(each)
        for text in (capsys.readouterr().out, html.unescape(each._repr_html_())):
            assert text.count(worst.peak_reason) == 1
    stored = profile.to_dict()["worst_tile"]
    assert stored["peak_step"] == worst.peak_step
    assert stored["top_variables"] == [x.name for x in worst.top_variables]
    profile.save(tmp_path)
    loaded = ipusim.Profile.load(tmp_path).worst_tile
    np.testing.assert_array_equal(loaded.highest_addresses, worst.highest_addresses)
