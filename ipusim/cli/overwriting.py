"""No command writes over a file that it reads, or writes two results to one file."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

from ipusim.compiler.families import Family
from ipusim.compiler.model import Model
from ipusim.decoder.either import Subject
from ipusim.decoder.source import DecoderSource
from ipusim.errors import Error
from ipusim.target import builtin_names

File: TypeAlias = str | os.PathLike[str] | None


def refuse_overwriting(reads: Iterable[File], writes: Iterable[File]) -> None:
    """None is a flag that was not given. Pipes and devices hold nothing to lose, so they may be shared."""
    inputs = {_identity(path): path for path in reads if path}
    outputs: dict[object, File] = {}
    for path in filter(None, writes):
        if (identity := _identity(path)) is None:
            continue
        if identity in inputs:
            what = "is" if Path(path) == Path(inputs[identity]) else f"is also {inputs[identity]},"
            raise Error(f"{path} {what} an input of this command; write to another file")
        if identity in outputs:
            raise Error(f"two outputs would be one file, {outputs[identity]} and {path}; give each its own")
        outputs[identity] = path


def model_files(model: Subject) -> Sequence[Path]:
    """With those of its external data."""
    if isinstance(model, Family | DecoderSource):
        return model.files
    return () if isinstance(model, Model) else [file.path for file in model.storage.files]


def target_files(targets: Iterable[File]) -> Iterator[File]:
    return (each for each in targets if each not in builtin_names())


def _identity(path: str | os.PathLike[str]) -> object:
    """The same for every name of a file, whether it exists yet or not. None for a pipe or a device."""
    try:
        real = Path(path if os.path.exists(path) else os.path.realpath(path))
        if not real.exists():
            return real
        status = real.stat()
        return (status.st_dev, status.st_ino) if real.is_file() or real.is_dir() else None
    except (OSError, ValueError):  # reading or writing it will say what is wrong
        return None
