"""The module and the line of source that a captured operator, or an error, comes from."""

import os
import re
import traceback
from collections.abc import Container, Iterable
from pathlib import Path

import torch
from torch import fx

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_PACKAGES = Path(torch.__file__).parent, Path(__file__).parents[1]
_LIBRARIES = (*(f"{folder}{os.sep}" for folder in _PACKAGES), "<eval_with_key>")  # the last is a graph's code


def module_of(node: fx.Node) -> str:
    path: str = [("",), *node.meta.get("nn_module_stack", {}).values()][-1][0]
    return path


def module_in_region(node: fx.Node, outer: str, paths: Container[str]) -> str:
    """The module of a node in a loop or a branch that lies in the module `outer`.

    PyTorch's path for it starts at the body's closure, so this finds the longest tail that is a real path.
    """
    steps = module_of(node).split(".")
    candidates = (".".join([outer, *steps[start:]]).lstrip(".") for start in range(len(steps)))
    return next((path for path in candidates if path in paths), outer)


def frames_of(node: fx.Node) -> list[tuple[str, int]]:
    """The files and lines of the `forward`s that it was called in, outermost first."""
    return [(file, int(line)) for file, line in _FRAME.findall(node.meta.get("stack_trace") or "")]


def line_of(node: fx.Node) -> str:
    frames = frames_of(node)
    return _innermost(frames) or "".join(_text(*frame) for frame in frames[-1:])


def line_of_error(error: BaseException) -> str:
    """Such as "model.py:12: ", to start a message with. It is empty if the model's code is not to blame."""
    frames = traceback.extract_tb(error.__traceback__)
    line = _innermost((x.filename, x.lineno) for x in frames if x.line and "contextlib" not in x.filename)
    return f"{line}: " if line else ""


def _innermost(frames: Iterable[tuple[str, object]]) -> str:
    """Of the model's own code."""
    own = [frame for frame in frames if not frame[0].startswith(_LIBRARIES)]
    return _text(*own[-1]) if own else ""


def _text(file: str, line: object) -> str:
    return f"{os.path.basename(file)}:{line}"
