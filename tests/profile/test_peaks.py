"""The peak of a tile, against brute force over its addresses and lifetimes."""

import random
from collections import Counter
from pathlib import Path

import numpy as np

import ipusim
from ipusim import tile, tilelib
from ipusim.cli.summary import print_summary
from tests.support import faults
from tests.support.shards import two_stages

TILES = 4


def job(seed):
    """A small network, on tiles with banks, at a size that may overflow them."""
    chance = random.Random(seed)
    widths = [chance.choice([16, 48, 128, 320]) for _ in range(chance.randint(3, 5))]
    model = faults.mlp(widths, chance.choice([64, 256, 640, 1024]))
    target = ipusim.Target.load("gc200", tiles=TILES, amp_load_bytes_per_cycle=chance.choice([8, 16]))
    options = {"target": target, "memory_proportion": chance.choice([0.3, 0.6, 1])}
    if chance.random() < 0.5:
        options |= {"loss": ipusim.MeanSquaredError(), "optimizer": ipusim.optim.SGD()}
    return ipusim.compile(model, **options).profile()


def check(profile, ipu, number):
    """Returns what was special about the tile."""
    held, starts = profile.tile(ipu, number), profile.addresses(ipu, number).tolist()
    peak, moment = profile.peak_bytes[ipu, number], held.peak_moment
    sizes = [profile.variable_tiles(x)[ipu, number] for x in profile.variables]
    placed = [
        (start, start + n, x) for start, n, x in zip(starts, sizes, profile.variables, strict=True) if n
    ]
    reserved = sum(profile.reserved_tiles(x)[ipu, number] for x in profile._memory.reserved_rows)
    heights, totals, tops = [], [], []
    for now in range(len(profile.moments)):
        live = sorted(each for each in placed if each[2].first <= now <= each[2].last)
        low, high = ([each for each in live if each[2].interleaved == kind] for kind in (False, True))
        heights.append((low[-1][1] if low else reserved) + (peak - high[0][0] if high else 0))
        totals.append(reserved + sum(end - start for start, end, _ in live))
        tops.append([x for _, _, x in low[-1:] + high])

    for_banks = held.highest_addresses > heights
    assert (held.highest_addresses >= heights).all()
    assert (held.highest_addresses[for_banks] > profile.target.tile_bytes).all()
    assert held.live_bytes.tolist() == totals
    reaching = np.flatnonzero(held.highest_addresses == peak)
    assert held.highest_addresses.max() == peak and moment == max(reaching, key=totals.__getitem__)
    assert moment == profile.peak_moments[ipu, number] and held.peak_step == profile.moments[moment]
    assert held.top_variables == tops[moment]
    assert sum(held.categories.values()) == peak and held.categories["gaps"] == peak - totals[moment]
    return {
        "fewer bytes than elsewhere": totals[moment] < max(totals),
        "several steps": len(reaching) > 1,
        "interleaved": any(x.interleaved for x in held.top_variables),
        "banks": bool(for_banks[moment]),
    }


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
    overflowing = (x for x in map(job, range(12)) if not x.fits)
    profile = next(x for x in overflowing if x.worst_tile.peak_moment != x.worst_tile.live_bytes.argmax())
    worst = profile.worst_tile
    assert f"'{worst.peak_step}'" in worst.peak_reason
    print_summary(profile)
    assert worst.peak_reason in capsys.readouterr().out.splitlines()
    assert worst.peak_reason in profile.findings[0].evidence
    stored = profile.to_dict()["worst_tile"]
    assert stored["peak_step"] == worst.peak_step
    assert stored["top_variables"] == [x.name for x in worst.top_variables]
    profile.save(tmp_path)
    loaded = ipusim.Profile.load(tmp_path).worst_tile
    np.testing.assert_array_equal(loaded.highest_addresses, worst.highest_addresses)
