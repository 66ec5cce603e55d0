"""Benchmark results in the terminal."""

from collections.abc import Mapping, Sequence

from ipusim.bench import Result
from ipusim.cli.terminal import print_table
from ipusim.profile.phases import Cycles


def print_results(
    cases: Sequence[Mapping[str, object]], varied: Sequence[str], results: Sequence[Result]
) -> None:
    """One result step by step, or several with a row each."""
    phases = [name for number, name in enumerate(Cycles._fields) if any(x.cycles[number] for x in results)]
    headings = [">cycles", *(f">{phase}" for phase in phases)]

    def counts(cycles: Cycles) -> list[str]:
        return [f"{cycles.total:,}", *(f"{getattr(cycles, phase):,}" for phase in phases)]

    if len(results) == 1:
        steps = [*results[0].steps, ("total", results[0].cycles)]
        print()
        print_table(["step", *headings], ([name, *counts(cycles)] for name, cycles in steps))
        print()
        for name, figure in _figures(results[0]).items():
            print(f"{name:<20}{figure}")
    else:
        names = max(map(_figures, results), key=len)
        plans = [x.profile.steps[0].plan for x in results]
        print()
        print_table(
            [
                *(f">{name}" for name in varied),
                *headings,
                *(f">{name}" for name in names),
                "plan" * any(plans),
            ],
            (
                [
                    *(str(case[name]) for name in varied),
                    *counts(x.cycles),
                    *(_figures(x).get(name, "") for name in names),
                    plan,
                ]
                for case, x, plan in zip(cases, results, plans, strict=True)
            ),
        )
    if guessed := {name for result in results for name in result.profile.guessed}:
        print(f"\nThis rests on {len(guessed)} guessed constants; `ipusim targets NAME` marks them.")


def _figures(x: Result) -> dict[str, str]:
    figures = {
        "time, us": f"{x.seconds * 1e6:,.2f}",
        **({"TFLOP/s": f"{x.flops / x.seconds / 1e12:.3g}"} if x.flops else {}),
        "share of peak": f"{x.share_of_peak:.1%}",
        "tile balance": f"{x.tile_balance:.1%}",
        "peak tile KiB": f"{x.peak_bytes / 1024:,.1f}",
        "fits": "yes" if x.fits else "no",
    }
    if x.agrees is not None:
        figures["NumPy"] = f"{'agrees' if x.agrees else 'DIFFERS'}, {x.error:.1e}"
    return figures
