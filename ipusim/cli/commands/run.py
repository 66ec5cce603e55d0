"""`ipusim run`."""

from pathlib import Path
from typing import Any

import click

from ipusim.cli.arrays import load_arrays, print_arrays, save_arrays
from ipusim.cli.flags import ModelCommand, files_of, keywords_of, on_a_model
from ipusim.cli.overwriting import model_files, refuse_overwriting
from ipusim.cli.summary import print_facts, print_numerics
from ipusim.cli.terminal import working
from ipusim.compiler.compile import compile
from ipusim.compiler.numerics import check_numerics
from ipusim.compiler.sources import open_model
from ipusim.errors import Error


@click.command(cls=ModelCommand)
@click.option("--inputs", type=Path, help="An .npz file. [default: seeded random inputs]")
@click.option("--output", "-o", type=Path, help="An .npz file for the outputs.")
@click.option(
    "--mode", default="buffers", metavar="buffers|tiles", help="tiles simulates each tile's memory."
)
@click.option(
    "--check-numerics", "check", is_flag=True, help="Run half or FP8 beside float, and compare every op."
)
@on_a_model
def command(
    model: str, inputs: Path | None, output: Path | None, mode: Any, check: bool, **typed: Any
) -> None:
    """Compute a model's outputs in the IPU's arithmetic."""
    keywords, source = keywords_of(typed), open_model(model)
    refuse_overwriting([*model_files(source), *files_of(typed), inputs], [output])
    arrays = load_arrays(inputs) if inputs else None
    if check:
        keywords["precision"] = keywords["precision"] or "half"
        with working("comparing with float"):
            report = check_numerics(source, arrays, **keywords)
    with working("compiling"):
        executable = compile(source, **keywords)
    with working("running"):
        feeds = executable.sample_inputs(keywords["seed"] or 0) if arrays is None else arrays
        try:
            results = executable.run(feeds, mode=mode)
        except Error as error:
            raise Error(f"running {model} on {inputs or 'random inputs'}: {error}") from None
    if output:
        save_arrays(output, results)
    if check:
        print_numerics(report)
    print_facts(executable.profile().setup)
    print_arrays(results)
