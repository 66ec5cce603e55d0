"""Jobs whose peaks are hard to find, and a check of a tile's peak by brute force."""

import random
from functools import cache

import numpy as np

import ipusim
from tests.support import faults

TILES = 4


@cache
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
        "fewer bytes than elsewhere": bool(totals[moment] < max(totals)),
        "several steps": len(reaching) > 1,
        "interleaved": any(x.interleaved for x in held.top_variables),
        "banks": bool(for_banks[moment]),
    }


def peaking_job(special):
    """One whose fullest tile overflows, and is special in one of the ways that `check` names."""
    overflowing = (x for x in map(job, range(100)) if not x.fits)
    return next(x for x in overflowing if check(x, 0, x.worst_tile.tile)[special])
