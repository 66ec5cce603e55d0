"""Refit the constants that the chips mark as fitted, on all published rows and without each family of them.

python scripts/refit.py                    prints the new values and the errors
python scripts/refit.py --only jia/conv    only the fits that use such rows
python scripts/refit.py --write            stores them in the chips and in ipusim/accuracy/left_out.toml

All the fits take about half an hour. Each starts from the stored values.
"""

import argparse
import re
import tomllib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ipusim import Target
from ipusim.accuracy import Measurement, read_measurements, validate
from ipusim.accuracy.left_out import LEFT_OUT
from ipusim.files import replacing

CHIPS = Path(__file__).parents[1] / "ipusim/target/chips"
PROBE = 0.8  # the factor by which a constant is moved to find the slopes; plans change in jumps
OUTLYING = 0.1  # the error beyond which a row counts for less and less
RESTRAINT = 0.01  # the error that a constant counts as, for each factor of e from its guess


class Fit(NamedTuple):
    chip: str
    guesses: dict[str, float]
    """What each constant would be without measurements. One that no row exercises returns to it."""
    families: list[str]
    """Globs of the ids of the rows that isolate these constants, given those before."""
    other_kind: str = ""
    """Of rows in those families that do not."""


SUMS = ["jia/reduce/latency/*", "jia/reduce/input_bandwidth*"]  # on one IPU, and over several
FITS = [
    Fit(
        "gc2",
        {"exchange_latency_cycles": 59, "exchange_turnaround_cycles": 59, "copy_setup_cycles": 122},
        [f"jia/exchange/{each}/*" for each in ("p2p_random", "broadcast", "gather", "scatter", "all_to_all")],
    ),
    Fit("gc2", {"reduce_setup_cycles": 198}, SUMS, other_kind="collective"),
    Fit(
        "gc2",
        {"link_senders_in_flight": 1216},
        ["jia/link/*", "jia/collective/*", *SUMS],
        other_kind="reduce",
    ),
    Fit(
        "gc2",
        {
            "amp_setup_cycles": 115,
            "amp_block_cycles": 25,
            "amp_tap_cycles": 30,
            "mac_tap_cycles": 7,
            "multicast_gap_cycles": 1,
            "padding_cycles": 20,
            "multicast_efficiency": 1,
        },
        [f"jia/conv/{network}/*" for network in ("alexnet", "resnet50", "resnext")],
    ),
    # The rows hardly tell values of rearrange_cycles from 2,500 to 3,200 apart. The stored 2,700 favours
    # whole models over attention.
    Fit(
        "gc200",
        {"copy_run_cycles": 21, "rearrange_cycles": 650},
        ["sparq/local/*", "poprt/resnet50_sweep/*", "poprt/resnet50/*", "bytemlperf/*", "poprt/bert_base/*"],
    ),
    Fit(
        "gc200",
        {"streaming_ipu_bytes_per_second": 11.7e9, "streaming_latency_seconds": 8.75e-6},
        ["sparq/remote/b1/*", "sparq/remote/b4/*"],
    ),
    Fit(
        "gc200",
        {"gateway_collective_efficiency": 1, "checkpoint_bytes_per_second": 11.7e9},
        ["mlperf/*/resnet/*", "mlperf/*/bert/*"],
    ),
]


def fitted(
    rows: list[Measurement], start: dict[str, float], guesses: dict[str, float], rounds: int
) -> dict[str, float]:
    """Gauss-Newton on the logarithms, under a Cauchy loss, since some measurements are erratic."""

    def residuals(values: dict[str, float]) -> np.ndarray:
        strays = [RESTRAINT * np.log(values[name] / guess) for name, guess in guesses.items()]
        return np.array([*np.log1p(errors_of(rows, values)), *strays])

    values, errors = start, residuals(start)
    for _ in range(rounds):
        probes = {name: moved(values, {name: PROBE}) for name in guesses}
        slopes = np.column_stack(
            [
                (residuals(probe) - errors) / np.log(probe[name] / values[name])
                for name, probe in probes.items()
            ]
        )
        step = np.zeros(len(guesses))
        for _ in range(20):
            weights = 1 / np.sqrt(1 + ((errors + slopes @ step) / OUTLYING) ** 2)
            step = np.linalg.lstsq(slopes * weights[:, None], -errors * weights)[0]
        step /= max(1, np.abs(step).max())
        for share in (1, 0.5, 0.2):
            trial = moved(values, dict(zip(guesses, np.exp(share * step), strict=True)))
            if trial != values and loss(trial_errors := residuals(trial)) < loss(errors):
                values, errors = trial, trial_errors
                break
        else:
            break
    return values


def moved(values: dict[str, float], factors: dict[str, float]) -> dict[str, float]:
    """Whole numbers stay whole, the rest keep three digits, and a share stays at most 1."""
    new = {name: values[name] * factor for name, factor in factors.items()}
    return values | {
        name: round(x)
        if isinstance(values[name], int)
        else float(f"{min(x, 1) if 'efficiency' in name else x:.3g}")
        for name, x in new.items()
    }


def errors_of(rows: list[Measurement], values: dict[str, float]) -> np.ndarray:
    return np.array([each.error for each in validate(rows, values)], float)


def loss(errors: np.ndarray) -> float:
    return float(np.log1p((errors / OUTLYING) ** 2).sum())


def report(title: str, rows: list[Measurement], values: dict[str, float]) -> None:
    median, worst = np.percentile(abs(errors_of(rows, values)), [50, 100])
    print(f"{title}: {len(rows)} rows, median {median:.1%}, worst {worst:.1%}, with {values}", flush=True)


def store(chips: dict[str, dict[str, float]], left_out: dict[str, dict[str, float]]) -> None:
    for chip, values in chips.items():
        text = (path := CHIPS / f"{chip}.toml").read_text()
        for name, value in values.items():
            text = re.sub(rf"(?m)^{name} = [\d.e+-]+$", f"{name} = {value:g}", text)
        with replacing(path) as scratch:
            scratch.write_text(text)
    lines = ["# Written by scripts/refit.py: for each family of rows, the constants as fitted without it."]
    for family, values in left_out.items():
        lines += ["", f'["{family}"]', *(f"{name} = {value:g}" for name, value in values.items())]
    with replacing(LEFT_OUT) as scratch:
        scratch.write_text("\n".join(lines) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--only", metavar="PREFIX", default="")
    parser.add_argument("--rounds", type=int, default=8)
    options = parser.parse_args()

    published = [row for row in read_measurements() if row.is_scored or row.id.startswith("mlperf/")]
    chips: dict[str, dict[str, float]] = {fit.chip: {} for fit in FITS}
    left_out = tomllib.loads(LEFT_OUT.read_text()) if options.only else {}
    for chip, guesses, families, other_kind in FITS:
        if not any(family.startswith(options.only) for family in families):
            continue
        members = {
            family: [row for row in published if row.is_of(family) and row.kind != other_kind]
            for family in families
        }
        rows = [row for each in members.values() for row in each]
        stored = {name: getattr(Target.load(chip), name) for name in guesses}
        values = fitted(rows, chips[chip] | stored, guesses, options.rounds)
        report("fitted", rows, values)
        for family, unseen in members.items():
            without = fitted([row for row in rows if row not in unseen], values, guesses, options.rounds)
            report(f"  without {family}", unseen, without)
            left_out[family] = left_out.get(family, {}) | {name: without[name] for name in guesses}
        chips[chip] = values
    if options.write:
        store(chips, left_out)


if __name__ == "__main__":
    main()
