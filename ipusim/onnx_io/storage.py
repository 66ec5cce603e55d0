"""The files that hold a model's weights. Each gives the bytes that it had when it was opened, or refuses."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from ipusim.dtypes import Array
from ipusim.errors import Error

MODEL_FILE = "/"  # the location of a tensor that was left in the model's own file; no real one can be this
_MOST_OPEN = 128  # a model may have a file for each tensor, and a process only so many descriptors
_OPEN: weakref.WeakSet[WeightFile] = weakref.WeakSet()


class WeightFile:
    """Stays open, so that the weights outlive the file's name.

    They are read and never mapped, since a mapping would change along with the file.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._held: Array | None = None
        self._in_use: weakref.WeakValueDictionary[tuple[int, int], Array] = weakref.WeakValueDictionary()
        self._descriptor: int | None = None
        with self.opened() as descriptor:
            self._status = os.fstat(descriptor)
            if len(_OPEN) < _MOST_OPEN:
                self._descriptor = os.dup(descriptor)
                weakref.finalize(self, os.close, self._descriptor)
                _OPEN.add(self)
        self.size = self._status.st_size

    @contextmanager
    def opened(self) -> Iterator[int]:
        """Yield a file descriptor."""
        if self._descriptor is not None:
            yield self._descriptor
            return
        descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe would wait for a writer
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def read(self, start: int, end: int) -> Array:
        """Bytes that the caller must not change."""
        if self._held is not None:
            return self._held[start:end]
        if (contents := self._in_use.get((start, end))) is None:
            contents = self._in_use[start, end] = self._read(start, end)
        return contents

    def hold(self) -> None:
        """Take the contents into memory, after which nothing that befalls the file matters."""
        if self._held is None:
            self._held = self._read(0, self.size)

    def _read(self, start: int, end: int) -> Array:
        contents, done = np.empty(end - start, np.uint8), 0
        with self.opened() as descriptor:
            while count := os.preadv(descriptor, [contents[done:].data], start + done):  # 2 GB at a time
                done += count
            if done < contents.size or self._is_changed(os.fstat(descriptor)):
                raise Error(f"{self.path} has been overwritten since it was compiled; compile it again")
        contents.flags.writeable = False
        return contents

    def _is_changed(self, now: os.stat_result) -> bool:
        then = self._status
        if (now.st_ino, now.st_size, now.st_mtime_ns) != (then.st_ino, then.st_size, then.st_mtime_ns):
            return True
        # `cp -p` can put the modification time back, but not the time of the last change of status.
        # That also moves when a file is deleted, renamed, linked or given other permissions.
        return (
            now.st_ctime_ns != then.st_ctime_ns and _standing(now) == _standing(then) and self._is_in_place()
        )

    def _is_in_place(self) -> bool:
        return self.path.exists() and os.path.samestat(self.path.stat(), self._status)


def _standing(status: os.stat_result) -> tuple[int, ...]:
    return status.st_nlink, status.st_mode, status.st_uid, status.st_gid


class Storage:
    """Where the contents of a model's tensors are, when its proto does not hold them."""

    def __init__(self, model_file: WeightFile | None = None) -> None:
        self._files: dict[Path, WeightFile | str] = {}  # or why it cannot be opened
        self._model_file = model_file

    @property
    def files(self) -> list[WeightFile]:
        return [each for each in (self._model_file, *self._files.values()) if isinstance(each, WeightFile)]

    def file(self, tensor: str, location: str) -> WeightFile | Error:
        """The file that holds a tensor, opened once. An error is returned, since a profile needs no file."""
        if location == MODEL_FILE and self._model_file:
            return self._model_file
        # Judged by name, without following links: model caches link each file to a blob elsewhere.
        path = Path(os.path.normpath(self._folder / location))
        if "\0" in location or self._folder not in path.parents:
            raise Error(f"tensor {tensor!r} is stored in {location!r}, which is outside the model's folder")
        if path not in self._files:
            try:
                self._files[path] = WeightFile(path)
            except OSError as error:
                self._files[path] = f"{path}: {error.strerror}"
        found = self._files[path]
        return Error(f"cannot read tensor {tensor!r} from {found}") if isinstance(found, str) else found

    @cached_property
    def _folder(self) -> Path:
        return self._model_file.path.parent.resolve() if self._model_file else Path.cwd()

    def hold(self) -> None:
        for file in self.files:
            with suppress(Error, OSError):  # whoever needs a tensor of it will be told
                file.hold()
