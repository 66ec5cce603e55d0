"""A user's Python file, which `--load` imports for the ops, passes and optimisers that it registers."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from ipusim.errors import Error


@dataclass(frozen=True)
class Script:
    """It holds the file's text, so that it means the same on any machine."""

    path: str
    source: bytes
    module: str

    @staticmethod
    def read(path: str) -> Script:
        """Its module is named after the file, unless that would hide another module."""
        try:
            source = Path(path).read_bytes()
        except OSError as error:
            raise Error(f"cannot load {path}: {error.strerror}") from None
        stem = Path(path).stem
        return Script(path, source, stem if _is_free(stem, path) else f"_loaded_{_digest(source)}")

    @property
    def fingerprint(self) -> str:
        return _digest(self.source)

    def load(self) -> None:
        """Run the file, unless this process has done so already."""
        if self.module in sys.modules:
            return
        module = sys.modules[self.module] = ModuleType(self.module)
        module.__file__ = os.path.abspath(self.path)
        try:
            exec(compile(self.source, module.__file__, "exec", dont_inherit=True), vars(module))
        except (Exception, SystemExit) as error:
            del sys.modules[self.module]
            frames = traceback.extract_tb(error.__traceback__)
            where = [f"line {x.lineno}: " for x in frames if x.filename == module.__file__][-1:]
            cause = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
            raise Error(f"cannot load {self.path}: {''.join(where)}{cause}") from None


def _is_free(name: str, path: str) -> bool:
    """Whether importing this name would find this file, or nothing."""
    if not name.isidentifier():
        return False
    if name in sys.modules:
        owner = getattr(sys.modules[name], "__file__", None)
    elif spec := importlib.util.find_spec(name):
        owner = spec.origin
    else:
        return True
    return owner is not None and os.path.realpath(owner) == os.path.realpath(path)


def _digest(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()[:16]
