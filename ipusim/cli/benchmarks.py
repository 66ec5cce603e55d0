"""Benchmark results in the terminal."""

from collections.abc import Mapping, Sequence

from ipusim.bench import Result
from ipusim.cli.summary import print_guessed
from ipusim.cli.terminal import print_table
from ipusim.profile.phases import Cycles


def print_results(
    cases: Sequence[Mapping[str, object]], varied: Sequence[str], results: Sequence[Result]
) -> None:
    """One result step by step, or several with a row each."""
    phases = [name for number, name in enumerate(Cycles._fields) if any(x.cycles[number] for x in results)]
    print()
    if "rank" in varied:
        _print_rows(cases, varied, results, [])
        print("\nThe planner ranks by its estimate. The other figures are simulated.")
    elif len(results) > 1:
        _print_rows(cases, varied, results, phases)
    else:
        _print_steps(results[0], phases)
    print()
    print_guessed([result.profile for result in results])


def _print_steps(result: Result, phases: Sequence[str]) -> None:
    steps = [(name, _counts(cycles, phases)) for name, cycles in [*result.steps, ("total", result.cycles)]]
    print_table(
        ["step", *(f">{x}" for x in steps[0][1])], ([name, *row.values()] for name, row in steps), fold=False
    )
    print()
    for name, figure in _figures(result).items():
        print(f"{name:<20}{figure}")


def _print_rows(
    cases: Sequence[Mapping[str, object]],
    varied: Sequence[str],
    results: Sequence[Result],
    phases: Sequence[str],
) -> None:
    rows = []
    for case, x in zip(cases, results, strict=True):
        row = {name: str(case[name]) for name in varied if name != "plan"}
        if "rank" in case:
            row |= {
                "rank": "chosen" if case["chosen"] else row["rank"],
                "estimate": f"{x.estimated_cycles:,}",
            }
        rows.append(row | _counts(x.cycles, phases) | _figures(x))
    names = list(dict.fromkeys(name for row in rows for name in row))
    plans = ["; ".join(dict.fromkeys(step.plan for step in x.profile.steps if step.plan)) for x in results]
    print_table(
        [*(f">{name}" for name in names), "plan" * any(plans)],
        ([*(row.get(name, "") for name in names), plan] for row, plan in zip(rows, plans, strict=True)),
        fold=False,
    )


def _counts(cycles: Cycles, phases: Sequence[str]) -> dict[str, str]:
    return {"cycles": f"{cycles.total:,}"} | {phase: f"{getattr(cycles, phase):,}" for phase in phases}


def _figures(x: Result) -> dict[str, str]:
    figures = {
        "time, us": f"{x.seconds * 1e6:,.2f}",
        **_rates(x),
        "share of peak": f"{x.share_of_peak:.1%}",
        "tile balance": f"{x.tile_balance:.1%}",
        "peak tile KiB": f"{x.peak_bytes / 1024:,.1f}",
        "fits": "yes" if x.fits else "no",
    }
    if x.agrees is not None:
        figures["NumPy"] = f"{'agrees' if x.agrees else 'DIFFERS'}, {x.error:.1e}"
    return figures


def _rates(x: Result) -> dict[str, str]:
    rates = {"TFLOP/s": f"{x.flops / x.seconds / 1e12:.3g}"} if x.flops else {}
    return rates | (
        {"GB/s": f"{x.tensor_bytes / x.seconds / 1e9:,.1f}"} if x.tensor_bytes and x.seconds else {}
    )
