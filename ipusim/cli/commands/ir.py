"""`ipusim ir`."""

from typing import Any

import click

from ipusim.cli.flags import ModelCommand, keywords_of, on_a_model
from ipusim.compiler.options import Options
from ipusim.decoder.either import compilation_of, has_lengths, open_subject
from ipusim.errors import Error


@click.command(cls=ModelCommand)
@click.option("--after", metavar="PASS", help="Stop after this pass.")
@click.option("--lowered", is_flag=True, help="Print the tile program.")
@on_a_model
def command(model: str, after: str | None, lowered: bool, **typed: Any) -> None:
    """Print a model's IR, or its tile program."""
    if after and lowered:
        raise Error("the tile program comes after all passes; give --after or --lowered")
    options = Options.of(keywords := keywords_of(typed))
    job = compilation_of(open_subject(model, has_lengths(keywords)), options)
    job.run_passes(last=after)
    if not lowered:
        print(job.graph)
        return
    programs = job.lower().programs
    for name, program in programs.items():
        print(f"program {name}\n" * (len(programs) > 1) + str(program))
