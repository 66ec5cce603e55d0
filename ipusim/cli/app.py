"""The commands, and what every one of them does with a refusal or a warning."""

import gc
import importlib
import io
import pkgutil
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from functools import partial
from typing import Any, TextIO

import click

from ipusim.cli import commands
from ipusim.cli.terminal import plain
from ipusim.errors import Error, unknown, within_memory

_INTERRUPTED = 130  # the shell's status for Ctrl-C


class _Commands(click.Group):
    """A module each, imported only when it is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [module.name for module in pkgutil.iter_modules(commands.__path__)]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in (names := self.list_commands(ctx)):
            ctx.fail(str(unknown("command", cmd_name, names)))
        command: click.Command = importlib.import_module(f"{commands.__name__}.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:  # Click would exit with 1, which means "does not fit"
            ctx.exit(_INTERRUPTED)


@click.group(cls=_Commands, context_settings={"show_default": True, "max_content_width": 110})
@click.version_option(package_name="ipusim", message="%(prog)s %(version)s")
def app() -> None:
    """Compile a neural network for Graphcore IPUs, then simulate and profile it on a CPU."""
    if not gc.isenabled():  # the imports are done
        gc.freeze()
        gc.enable()


def run() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every terminal has µ
    warnings.showwarning = lambda message, *details: _tell("warning", message)
    try:
        with within_memory(), _checked_stdout():
            app(prog_name="ipusim")
    except Error as error:
        if not isinstance(error, _ReaderLeft):
            _tell("error", error)
        sys.exit(2)


class _ReaderLeft(Error):
    """As `head` does when it has read enough, which needs no message."""


class _Checked:
    """A stream whose failures are refusals. Click and Rich would exit with 1, which means "does not fit"."""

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
        except BrokenPipeError:
            raise _ReaderLeft from None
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
