"""`ipusim profile`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from ipusim.cli.flags import Model, with_compile_flags
from ipusim.cli.suggestions import print_suggestions
from ipusim.cli.summary import print_summary
from ipusim.cli.terminal import working
from ipusim.compiler.compile import compile
from ipusim.explore.suggest import suggest
from ipusim.target import Target


@with_compile_flags
def command(
    model: Model,
    target: Target,
    keywords: dict[str, Any],
    output: Annotated[
        Path | None, Option("--output", "-o", help="A folder for profile.json, report.html and trace.json.")
    ] = None,
    csv: Annotated[Path | None, Option(help="A CSV file for the table of ops.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the whole profile as JSON.")] = False,
    suggesting: Annotated[
        bool, Option("--suggest", help="If it does not fit, profile single changes that save memory.")
    ] = False,
) -> None:
    """Predict a model's cycles and memory. The exit status is 1 if it does not fit."""
    with working("profiling"):
        result = compile(model, target=target, **keywords).profile()
        if output:
            result.save(output)
        if csv:
            result.save_csv(csv)
    if not as_json:
        print_summary(result)
    suggestions = []
    if suggesting and not result.fits:
        with working("profiling changes"):
            suggestions = suggest(model, {**keywords, "target": target}, result)
    if as_json:
        more = {"suggestions": list(map(asdict, suggestions))} if suggesting else {}
        print(json.dumps(result.to_dict() | more))
    elif suggesting:
        print_suggestions(suggestions, result)
    raise Exit(0 if result.fits else 1)
