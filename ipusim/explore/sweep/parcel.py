"""A model in a form that a worker can take."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeAlias

from ipusim.compiler.families import Family, Resumed
from ipusim.compiler.model import Model
from ipusim.compiler.options import DECODER_SIZES, Options
from ipusim.compiler.sources import Given
from ipusim.decoder import Decoder
from ipusim.decoder.either import Subject, open_subject
from ipusim.decoder.source import DecoderSource
from ipusim.errors import Error
from ipusim.onnx_io import opened
from ipusim.scripts import Script

Code: TypeAlias = Family | DecoderSource | Model | None

_MODEL_FILE = "model.onnx"


@dataclass(frozen=True)
class Parcel:
    name: str
    dims: tuple[str, ...]
    scripts: tuple[Script, ...]  # that must be loaded to compile it
    code: Code  # a Model does not travel, but a forked worker inherits it
    files: dict[str, bytes] = field(default_factory=dict)  # an ONNX model, or the checkpoint of a family
    decodes: bool = False

    @staticmethod
    def of(model: Given | DecoderSource, scripts: tuple[Script, ...] = ()) -> Parcel:
        source, family = open_subject(model, decodes=False), None
        if isinstance(source, Model):
            return Parcel(source.title, (), scripts, source)
        if isinstance(source, DecoderSource):
            if source.file is None:
                return Parcel(source.name, tuple(source.dims), scripts, source, decodes=True)
            file = source.file
        elif isinstance(source, Resumed):
            family, file = source.family, source.checkpoint
        elif isinstance(source, Family):
            return Parcel(source.name, tuple(source.dims), scripts, source)
        else:
            file = source
        from ipusim.explore.sweep.weightless import DATA_FILE, without_weights
        from ipusim.onnx_io.inputs import dimension_names

        proto, data = without_weights(file, decodes := isinstance(source, DecoderSource))
        dims = family.dims if family else dimension_names(proto.graph.input)
        files = {_MODEL_FILE: proto.SerializeToString(deterministic=True), DATA_FILE: data}
        names = tuple(dim for dim in dims if not (decodes and dim in DECODER_SIZES))
        return Parcel(file.path or proto.graph.name, names, scripts, family, files, decodes)

    def prepare(self, options: Options) -> None:
        """Do now the slow work that forked workers can share."""
        if isinstance(self.code, Family):
            self.code.prepare(options)
        elif isinstance(self.code, DecoderSource):
            Decoder(self.code, options)

    @contextmanager
    def opened(self) -> Iterator[Subject]:
        if not self.files:
            assert self.code
            yield self.code
            return
        with TemporaryDirectory(prefix="ipusim-") as folder:
            for name, contents in self.files.items():
                Path(folder, name).write_bytes(contents)
            path = os.path.join(folder, _MODEL_FILE)
            try:
                yield (
                    Resumed(self.code, opened(path))
                    if isinstance(self.code, Family)
                    else open_subject(path, self.decodes)
                )
            except Error as error:  # the folder's name is random, and means nothing to the user
                raise Error(str(error).replace(path, self.name).replace(folder + os.sep, "")) from None

    def fingerprints(self) -> dict[str, str]:
        model = hashlib.sha256()
        for part in self.files.values() or _definition(self.code):
            model.update(part)
        loaded = " ".join(script.fingerprint for script in self.scripts)
        return {"model": model.hexdigest()[:16]} | ({"the files of --load": loaded} if loaded else {})


def _definition(code: Code) -> Iterator[bytes]:
    """Of a Model, that includes the constants that passes may look at."""
    if isinstance(code, Family | DecoderSource):
        yield code.definition.encode()
    elif code:
        graph = code.copy().graph
        for name in code.parameters:  # a script may draw them afresh each time
            graph.values[name].data = None
        yield f"{graph}{sorted(code.parameters)}{sorted(code.buffers)}{code.state}{code.loss}".encode()
        yield from (array.tobytes() for x in graph.values.values() if (array := x.known()) is not None)
