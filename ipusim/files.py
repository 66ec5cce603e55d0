"""Write a file whole or not at all, and tables that are safe to open in a spreadsheet."""

import csv
import errno
import io
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from ipusim.errors import Error

_STREAM_FOLDERS = (Path("/dev"), Path("/dev/fd"))  # a redirected /dev/stdout looks like a plain file


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path, whose contents become those of `path` if the block ends well."""
    path = Path(path)
    try:
        streams = path.parent in _STREAM_FOLDERS or path.is_fifo() or path.is_char_device()
        target = Path(os.path.realpath(path))  # a link stays, and leads to the new contents
        if target.is_symlink():
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
        if not streams:
            for folder in (path.parent, target.parent):
                folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".ipusim-", dir=None if streams else target.parent) as private:
            yield (scratch := Path(private, path.name))
            if streams:  # renaming would put a file in place of the pipe or the device
                with scratch.open("rb") as source, path.open("wb") as stream:
                    shutil.copyfileobj(source, stream)
            else:
                if path.is_file():
                    shutil.copymode(path, scratch)
                os.replace(scratch, target)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None


def write_all(files: Mapping[Path, bytes]) -> None:
    """Write several files. If one cannot be written, none is replaced."""
    with ExitStack() as stack:
        for path, contents in files.items():
            stack.enter_context(replacing(path)).write_bytes(contents)


def write_csv(
    path: str | os.PathLike[str], headings: Sequence[str], rows: Iterable[Iterable[object]]
) -> None:
    with replacing(path) as scratch:
        scratch.write_text(csv_text(headings, rows), encoding="utf-8", newline="")


def csv_text(headings: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    """Give numbers as numbers: text that a spreadsheet would take for a formula gets a ' in front."""
    text = io.StringIO()
    csv.writer(text).writerows(map(_inert, row) for row in (headings, *rows))
    return text.getvalue()


def _inert(cell: object) -> object:
    is_formula = isinstance(cell, str) and (
        cell.lstrip().startswith(tuple("=+-@")) or cell[:1] in tuple("\t\r")
    )
    return f"'{cell}" if is_formula else cell
