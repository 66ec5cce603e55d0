"""`ipusim run`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ipusim.cli.arrays import load_arrays, print_arrays, save_arrays
from ipusim.cli.flags import Model, with_keywords_and_files
from ipusim.cli.overwriting import File, model_files, refuse_overwriting
from ipusim.cli.summary import print_facts, print_numerics
from ipusim.cli.terminal import working
from ipusim.compiler.compile import compile
from ipusim.compiler.numerics import check_numerics
from ipusim.compiler.sources import open_model
from ipusim.errors import Error


@with_keywords_and_files
def command(
    model: Model,
    keywords: dict[str, Any],
    files: list[File],
    inputs: Annotated[Path | None, Option(help="An .npz file. [default: seeded random inputs]")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="An .npz file for the outputs.")] = None,
    mode: Annotated[
        Any, Option(parser=str, metavar="buffers|tiles", help="tiles simulates each tile's memory.")
    ] = "buffers",
    check: Annotated[
        bool, Option("--check-numerics", help="Run half or FP8 beside float, and compare every op.")
    ] = False,
) -> None:
    """Simulate a model."""
    source = open_model(model)
    refuse_overwriting([*model_files(source), *files, inputs], [output])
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
