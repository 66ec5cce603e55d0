"""The commands, and what every one of them does with a refusal or a warning."""

import importlib
import io
import pkgutil
import sys
import warnings

import typer

from ipusim.cli import commands
from ipusim.cli.terminal import plain
from ipusim.errors import Error, within_memory

app = typer.Typer(
    help="Compile a neural network for Graphcore IPUs, then simulate and profile it on a CPU.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in pkgutil.iter_modules(commands.__path__):
    command = importlib.import_module(f"{commands.__name__}.{module.name}").command
    if isinstance(command, typer.Typer):
        app.add_typer(command, name=module.name)
    else:
        app.command(module.name)(command)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every terminal has µ
    warnings.showwarning = lambda message, *details: _tell("warning", message)
    try:
        with within_memory():
            app(prog_name="ipusim")
    except Error as error:
        _tell("error", error)
        sys.exit(2)


def _tell(kind: str, message: object) -> None:
    """It may quote names from the file."""
    print(f"{kind}: ", end="", file=sys.stderr)
    print(*(plain(line).plain for line in str(message).split("\n")), sep="\n", file=sys.stderr)
