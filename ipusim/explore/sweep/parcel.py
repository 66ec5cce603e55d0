"""A model in a form that a worker can take."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from ipusim.compiler.families import Family, Resumed
from ipusim.compiler.model import Model
from ipusim.compiler.sources import Given, open_model
from ipusim.errors import Error
from ipusim.onnx_io import opened
from ipusim.scripts import Script

_MODEL_FILE = "model.onnx"


@dataclass(frozen=True)
class Parcel:
    name: str
    dims: tuple[str, ...]
    scripts: tuple[Script, ...]  # that must be loaded to compile it
    code: Family | Model | None  # a Model does not travel, but a forked worker inherits it
    files: dict[str, bytes] = field(default_factory=dict)  # an ONNX model, or the checkpoint of a family

    @staticmethod
    def of(model: Given, scripts: tuple[Script, ...] = ()) -> Parcel:
        if isinstance(source := open_model(model), Model):
            return Parcel(source.title, (), scripts, source)
        if isinstance(source, Resumed):
            family, file = source.family, source.checkpoint
        elif isinstance(source, Family):
            return Parcel(source.name, tuple(source.dims), scripts, source)
        else:
            family, file = None, source
        from ipusim.explore.sweep.weightless import DATA_FILE, without_weights
        from ipusim.onnx_io.inputs import dimension_names

        proto, data = without_weights(file)
        dims = family.dims if family else dimension_names(proto.graph.input)
        files = {_MODEL_FILE: proto.SerializeToString(deterministic=True), DATA_FILE: data}
        return Parcel(file.path or proto.graph.name, tuple(dims), scripts, family, files)

    @contextmanager
    def opened(self) -> Iterator[Given]:
        """Yield what `compile` takes."""
        if not self.files:
            yield self.code
            return
        with TemporaryDirectory(prefix="ipusim-") as folder:
            for name, contents in self.files.items():
                Path(folder, name).write_bytes(contents)
            path = os.path.join(folder, _MODEL_FILE)
            try:
                yield Resumed(self.code, opened(path)) if isinstance(self.code, Family) else path
            except Error as error:  # the folder's name is random, and means nothing to the user
                raise Error(str(error).replace(path, self.name).replace(folder + os.sep, "")) from None

    def fingerprints(self) -> dict[str, str]:
        model = hashlib.sha256()
        for part in self.files.values() or _definition(self.code):
            model.update(part)
        loaded = " ".join(script.fingerprint for script in self.scripts)
        return {"model": model.hexdigest()[:16]} | ({"the files of --load": loaded} if loaded else {})


def _definition(code: Family | Model | None) -> Iterator[bytes]:
    """Of a Model, that includes the constants that passes may look at."""
    if isinstance(code, Family):
        yield code.definition.encode()
    elif code:
        graph = code.copy().graph
        for name in code.parameters:  # a script may draw them afresh each time
            graph.values[name].data = None
        yield f"{graph}{sorted(code.parameters)}{sorted(code.buffers)}{code.state}{code.loss}".encode()
        yield from (array.tobytes() for x in graph.values.values() if (array := x.known()) is not None)
