"""Read a model's structure, and leave its weights on disk until a run asks for them."""

import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message  # type: ignore[import-untyped, unused-ignore]

from ipusim.dtypes import Array
from ipusim.errors import Error

LARGE_BYTES = 16 * 1024  # a tensor beyond this is a weight: the compiler does not look at it
_MOST_BYTES = 2**30  # of a field outside the graph; a longer one is some other format's data

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5  # protobuf's wire types
_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER


class _Field(NamedTuple):
    """A protobuf field, as offsets into the file."""

    number: int
    start: int
    payload: int
    end: int


class ModelFile:
    """Stays open, so that the weights outlive the file's name."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self.size, self._modified = self._stamp()

    def read(self, start: int, end: int) -> bytes:
        return os.pread(self._descriptor, end - start, start)

    def weights(self, start: int, end: int) -> Array:
        if self._stamp() != (self.size, self._modified):
            raise Error(f"{self._path} has been overwritten since it was compiled; compile it again")
        return np.frombuffer(self.read(start, end), np.uint8)

    def fields(self, start: int, end: int) -> Iterator[_Field]:
        while start < end:
            head = self.read(start, min(start + 20, end))  # a tag and a length, of 10 bytes at most each
            tag, used = _varint(head, 0)
            if tag & 7 == _DELIMITED:
                length, used = _varint(head, used)
            elif tag & 7 == _VARINT:
                length = _varint(head, used)[1] - used
            elif tag & 7 in (_FIXED64, _FIXED32):
                length = 8 if tag & 7 == _FIXED64 else 4
            else:
                raise DecodeError
            if tag < 8 or start + used + length > end:
                raise DecodeError
            yield _Field(tag >> 3, start, start + used, start + used + length)
            start += used + length

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class Storage:
    """Where the contents of a model's tensors are, when its proto does not hold them."""

    folder: str
    file: ModelFile | None = None
    left_in_file: dict[str, tuple[int, int]] = field(default_factory=dict)  # byte ranges, by initialiser


def read_model(path: str | os.PathLike[str]) -> tuple[onnx.ModelProto, Storage]:
    path = Path(path).absolute()
    try:
        file = ModelFile(path)
        beginning = file.read(0, 64)
    except OSError as error:
        raise Error(f"cannot read the model: {error.strerror}") from None
    model, storage = onnx.ModelProto(), Storage(str(path.parent), file)
    try:
        for part in file.fields(0, file.size):
            if part.number == _GRAPH:
                _read_graph(file, part, model.graph, storage)
            else:
                if part.end - part.start >= _MOST_BYTES:
                    raise DecodeError
                model.MergeFromString(file.read(part.start, part.end))
        check_text(model)
    except DecodeError:
        raise Error(_diagnosis(beginning)) from None
    if not model.HasField("graph"):
        raise Error(_diagnosis(beginning))
    return model, storage


def parse_model(contents: bytes) -> onnx.ModelProto:
    model = onnx.ModelProto()
    try:
        model.ParseFromString(contents)
    except DecodeError:
        model.Clear()
    if not model.HasField("graph"):
        raise Error(_diagnosis(contents[:64]))
    return model


def _read_graph(file: ModelFile, whole: _Field, graph: onnx.GraphProto, storage: Storage) -> None:
    """Parse all but the bytes of large initialisers, which would take seconds and twice their size."""
    parsed = whole.payload
    for part in file.fields(whole.payload, whole.end):
        if part.number != _INITIALIZER or part.end - part.payload <= LARGE_BYTES:
            continue
        raw = next((each for each in file.fields(part.payload, part.end) if each.number == _RAW_DATA), None)
        if raw and raw.end - raw.payload > LARGE_BYTES:
            graph.MergeFromString(file.read(parsed, part.start))
            tensor = graph.initializer.add()
            tensor.MergeFromString(file.read(part.payload, raw.start) + file.read(raw.end, part.end))
            storage.left_in_file[tensor.name] = raw.payload, raw.end
            parsed = part.end
    graph.MergeFromString(file.read(parsed, whole.end))


def check_text(model: onnx.ModelProto) -> None:
    """Protobuf hands over a name that is not UTF-8 as bytes, where all else expects a string."""
    stack = [model]
    while stack:
        for kind, contents in stack.pop().ListFields():
            if kind.type == kind.TYPE_MESSAGE:
                stack += [contents] if isinstance(contents, Message) else contents
            elif kind.type == kind.TYPE_STRING and kind.name != "doc_string":
                texts = [contents] if isinstance(contents, str | bytes) else contents
                if any(isinstance(text, bytes) for text in texts):
                    raise Error(f"the file is damaged: a {kind.full_name} is not UTF-8 text")


def _varint(data: bytes, start: int) -> tuple[int, int]:
    """The number, and the offset just past it."""
    number = 0
    for index, byte in enumerate(data[start:]):
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, start + index + 1
    raise DecodeError


def _diagnosis(beginning: bytes) -> str:
    if not beginning:
        return "the file is empty"
    if beginning.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the model; fetch the model with `git lfs pull`"
    if beginning.startswith((b"PK\x03\x04", b"\x80")):
        return "this looks like a PyTorch checkpoint or an archive; export the model with torch.onnx.export"
    return "this is not an ONNX model, or it is cut short"
