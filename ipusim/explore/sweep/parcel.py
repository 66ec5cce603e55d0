"""A model in a form that can travel to a worker."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from ipusim.compiler.sources import open_model
from ipusim.errors import Error
from ipusim.examples import default_dims
from ipusim.onnx_io import Source
from ipusim.scripts import Script

_EXAMPLE = "example:"
_MODEL_FILE = "model.onnx"


@dataclass(frozen=True)
class Parcel:
    name: str
    dims: tuple[str, ...]
    files: dict[str, bytes]  # none for a built-in example
    scripts: tuple[Script, ...]  # that must be loaded to compile it

    @staticmethod
    def of(model: Source, scripts: tuple[Script, ...] = ()) -> Parcel:
        if isinstance(source := open_model(model), str):
            return Parcel(source, _example_dims(source), {}, scripts)
        from ipusim.explore.sweep.weightless import DATA_FILE, without_weights
        from ipusim.onnx_io.inputs import dimension_names

        proto, data = without_weights(source)
        graph = proto.graph
        name = source.path or graph.name
        if not graph.node and graph.name.startswith(_EXAMPLE):  # a checkpoint of one
            dims = _example_dims(graph.name)
        else:
            dims = tuple(dimension_names(graph.input))
        files = {_MODEL_FILE: proto.SerializeToString(deterministic=True), DATA_FILE: data}
        return Parcel(name, dims, files, scripts)

    @contextmanager
    def opened(self) -> Iterator[str]:
        """Yield what `compile` takes."""
        if not self.files:
            yield self.name
            return
        with TemporaryDirectory(prefix="ipusim-") as folder:
            for name, contents in self.files.items():
                Path(folder, name).write_bytes(contents)
            path = os.path.join(folder, _MODEL_FILE)
            try:
                yield path
            except Error as error:  # the folder's name is random, and means nothing to the user
                raise Error(str(error).replace(path, self.name).replace(folder + os.sep, "")) from None

    def fingerprints(self) -> dict[str, str]:
        model = hashlib.sha256(b"".join(self.files.values()) or self.name.encode()).hexdigest()[:16]
        loaded = " ".join(script.fingerprint for script in self.scripts)
        return {"model": model} | ({"the files of --load": loaded} if loaded else {})


def _example_dims(model: str) -> tuple[str, ...]:
    return tuple(default_dims(model.removeprefix(_EXAMPLE)))
