"""`ipusim ir`."""

from typing import Annotated, Any

from typer import Option

from ipusim.cli.flags import Model, with_compile_flags
from ipusim.compiler.compile import Compilation
from ipusim.compiler.options import Options
from ipusim.errors import Error
from ipusim.target import Target


@with_compile_flags
def command(
    model: Model,
    target: Target,
    keywords: dict[str, Any],
    after: Annotated[str | None, Option(metavar="PASS", help="Stop after this pass.")] = None,
    lowered: Annotated[bool, Option("--lowered", help="Print the tile program.")] = False,
) -> None:
    """Print a model's IR, or its tile program."""
    if after and lowered:
        raise Error("the tile program comes after all passes; give --after or --lowered")
    job = Compilation(model, Options.of({"target": target, **keywords}))
    job.run_passes(last=after)
    print(job.lower().program if lowered else job.graph)
