"""Read a model's structure, and leave its weights on disk until a run asks for them."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import onnx
from google.protobuf.message import DecodeError, Message  # type: ignore[import-untyped, unused-ignore]

from ipusim.errors import Error, concerning
from ipusim.onnx_io.nodes import stored_tensors
from ipusim.onnx_io.storage import MODEL_FILE, Storage, WeightFile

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


class OnnxModel:
    """A proto that nobody else will change, and the files of its tensors as they are now."""

    def __init__(
        self, proto: onnx.ModelProto, path: str | None = None, file: WeightFile | None = None
    ) -> None:
        self.proto, self.path, self.storage = proto, path, Storage(file)
        for tensor in stored_tensors(proto):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                with suppress(Error):  # the importer will say what is wrong
                    self.storage.file(tensor.name, external_entries(tensor).get("location", ""))


def external_entries(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def point_to(tensor: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    """Say where the bytes of a tensor without contents are."""
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, "offset": offset, "length": length}.items():
        tensor.external_data.add(key=key, value=str(value))


class _Wire(NamedTuple):
    """A file in protobuf's encoding."""

    descriptor: int

    def read(self, start: int, end: int) -> bytes:
        return os.pread(self.descriptor, end - start, start)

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


def read_model(path: str | os.PathLike[str]) -> OnnxModel:
    try:
        file = WeightFile(Path(path).absolute())
        with concerning(os.fspath(path)), file.opened() as descriptor:
            model = _read_model(_Wire(descriptor), file.size)
    except OSError as error:
        raise Error(f"{os.fspath(path)}: cannot read the model: {error.strerror}") from None
    return OnnxModel(model, os.fspath(path), file)


def _read_model(file: _Wire, size: int) -> onnx.ModelProto:
    model, beginning = onnx.ModelProto(), file.read(0, 64)
    try:
        for part in file.fields(0, size):
            if part.number == _GRAPH:
                _read_graph(file, part, model.graph)
            else:
                if part.end - part.start >= _MOST_BYTES:
                    raise DecodeError
                model.MergeFromString(file.read(part.start, part.end))
        check_text(model)
    except DecodeError:
        raise Error(_diagnosis(beginning)) from None
    if not model.HasField("graph"):
        raise Error(_diagnosis(beginning))
    return model


def parse_model(contents: bytes) -> onnx.ModelProto:
    model = onnx.ModelProto()
    try:
        model.ParseFromString(contents)
    except DecodeError:
        model.Clear()
    if not model.HasField("graph"):
        raise Error(_diagnosis(contents[:64]))
    check_text(model)
    return model


def _read_graph(file: _Wire, whole: _Field, graph: onnx.GraphProto) -> None:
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
            if tensor.data_location != onnx.TensorProto.EXTERNAL:
                point_to(tensor, MODEL_FILE, raw.payload, raw.end - raw.payload)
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
        return "this looks like a PyTorch checkpoint or an archive; give the module to ipusim.compile"
    return "this is not an ONNX model, or it is cut short"
