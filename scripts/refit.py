"""Refit the constants that gc2.toml marks as fitted, on the published rows that are scored.

python scripts/refit.py                    prints the new values and the errors
python scripts/refit.py --write            also stores them in ipusim/target/chips/gc2.toml
python scripts/refit.py --without alexnet  leaves out the rows whose id matches, and then scores on those
"""

import argparse
import re
from pathlib import Path

import numpy as np

from ipusim import Target
from ipusim.accuracy import Measurement, errors_by_kind, read_measurements, validate
from ipusim.files import replacing

CHIP = Path(__file__).parents[1] / "ipusim/target/chips/gc2.toml"
# Each set of constants is fitted on the kinds of row that isolate it, given those before it.
STAGES = {
    ("exchange",): ["exchange_latency_cycles", "exchange_turnaround_cycles", "copy_setup_cycles"],
    ("reduce",): ["reduce_setup_cycles"],
    ("link", "collective"): ["link_senders_in_flight"],
    ("conv",): [
        "amp_setup_cycles",
        "amp_block_cycles",
        "mac_tap_cycles",
        "padding_cycles",
        "multicast_efficiency",
    ],
}
PROBE = 0.8  # the factor by which a constant is moved to find the slopes; plans change in jumps
OUTLYING = 0.1  # the error beyond which a row counts for less and less


def fit(rows: list[Measurement], values: dict[str, float], names: list[str], rounds: int) -> dict[str, float]:
    """Gauss-Newton on the logarithms, under a Cauchy loss, since some measurements are erratic."""
    errors = residuals(rows, values)
    for _ in range(rounds):
        probes = [moved(values, {name: PROBE}) for name in names]
        slopes = np.column_stack(
            [
                (residuals(rows, probe) - errors) / np.log(probe[name] / values[name])
                for name, probe in zip(names, probes, strict=True)
            ]
        )
        step = np.zeros(len(names))
        for _ in range(20):
            weights = 1 / np.sqrt(1 + ((errors + slopes @ step) / OUTLYING) ** 2)
            step = np.linalg.lstsq(slopes * weights[:, None], -errors * weights)[0]
        step /= max(1, np.abs(step).max())
        for share in (1, 0.5):
            trial = moved(values, dict(zip(names, np.exp(share * step), strict=True)))
            if loss(trial_errors := residuals(rows, trial)) < loss(errors):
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


def residuals(rows: list[Measurement], values: dict[str, float]) -> np.ndarray:
    return np.log1p([each.error for each in validate(rows, values)])


def loss(errors: np.ndarray) -> float:
    return float(np.log1p((errors / OUTLYING) ** 2).sum())


def report(title: str, rows: list[Measurement], values: dict[str, float]) -> None:
    for kind, errors in errors_by_kind(validate(rows, values)).items():
        print(
            f"{title} {kind}: {errors.rows} rows, median {errors.median:.1%}, 90% {errors.percentile90:.1%}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--without", metavar="REGEX")
    parser.add_argument("--kind", help="fit only the constants of this kind of row")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    chip = Target.load("gc2")
    values = {name: getattr(chip, name) for name, basis in chip.basis.items() if basis.startswith("fitted")}
    assert set(values) == {name for names in STAGES.values() for name in names}
    scored = [row for row in read_measurements() if row.target == "gc2" and row.use == "score"]
    unseen = [row for row in scored if options.without and re.search(options.without, row.id)]
    for kinds, names in STAGES.items():
        if options.kind in (None, *kinds) and (
            rows := [r for r in scored if r.kind in kinds and r not in unseen]
        ):
            values = fit(rows, values, names, options.rounds)
            print(*(f"{name} = {values[name]}  # was {getattr(chip, name)}" for name in names), sep="\n")
            report("fitted", rows, values)
    report("left out", unseen, values)
    if options.write:
        text = CHIP.read_text()
        for name, value in values.items():
            text = re.sub(rf"(?m)^{name} = [\d.]+$", f"{name} = {value}", text)
        with replacing(CHIP) as scratch:
            scratch.write_text(text)


if __name__ == "__main__":
    main()
