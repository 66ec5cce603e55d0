"""The commands, and what every one of them does with a refusal or a warning."""

import importlib
import io
import pkgutil
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from functools import partial
from typing import Any, TextIO

import typer

from ipusim.cli import commands
from ipusim.cli.terminal import plain
from ipusim.errors import Error, within_memory


def run(when_ready: Callable[[], None] = lambda: None) -> None:
    """`when_ready` is called once the command has been imported."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every terminal has µ
    warnings.showwarning = lambda message, *details: _tell("warning", message)
    try:
        with within_memory(), _checked_stdout():
            app = application(*sys.argv[1:2])
            when_ready()
            app(prog_name="ipusim")
    except Error as error:
        _tell("error", error)
        sys.exit(2)


def application(asked: str | None = None) -> typer.Typer:
    """With only the command that is asked for, if one is, since importing the others takes time."""
    app = typer.Typer(
        help="Compile a neural network for Graphcore IPUs, then simulate and profile it on a CPU.",
        callback=lambda: None,  # or Typer would run a lone command without its name
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    for name in [asked] if asked in names else names:
        command = importlib.import_module(f"{commands.__name__}.{name}").command
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


class _Checked:
    """A stream whose failures are refusals. Typer and Rich would exit with 1, which means "does not fit"."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._stream, name)
        if name in ("write", "flush"):
            return partial(self._call, found)
        return _Checked(found) if name == "buffer" else found

    def _call(self, method: Callable[..., object], *arguments: object) -> object:
        try:
            return method(*arguments)
        except OSError as error:
            raise Error(f"cannot write to standard output: {error.strerror}") from None


@contextmanager
def _checked_stdout() -> Iterator[None]:
    if (stream := sys.stdout) is None:
        raise Error("cannot write to standard output: it is closed")
    with redirect_stdout(checked := _Checked(stream)):
        try:
            yield
        finally:
            try:
                checked.flush()
            except Error:
                _abandon(stream)
                raise


def _abandon(stream: TextIO) -> None:
    """Or Python would try to flush it again as it exits, and change the status."""
    with suppress(OSError):
        stream.close()


def _tell(kind: str, message: object) -> None:
    """It may quote names from the file."""
    lines = (plain(line).plain for line in f"{kind}: {message}".split("\n"))
    try:
        print(*lines, sep="\n", file=sys.stderr)
    except (OSError, ValueError):  # the exit status still tells
        _abandon(sys.stderr)
