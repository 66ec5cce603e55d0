"""`ipusim ir`."""

from typing import Any

import click

from ipusim.cli.flags import keywords_of, on_a_model
from ipusim.compiler.compile import Compilation
from ipusim.compiler.options import Options
from ipusim.errors import Error


@click.command
@click.option("--after", metavar="PASS", help="Stop after this pass.")
@click.option("--lowered", is_flag=True, help="Print the tile program.")
@on_a_model
def command(model: str, after: str | None, lowered: bool, **typed: Any) -> None:
    """Print a model's IR, or its tile program."""
    if after and lowered:
        raise Error("the tile program comes after all passes; give --after or --lowered")
    job = Compilation(model, Options.of(keywords_of(typed)))
    job.run_passes(last=after)
    print(job.lower().program if lowered else job.graph)
