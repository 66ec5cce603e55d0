"""How a script describes a tensor."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np
import onnx

from ipusim.dtypes import Array, DType
from ipusim.errors import Error, unknown
from ipusim.ir import Type
from ipusim.onnx_io.tensors import element_type
from ipusim.popart.enums import DataType, ExchangeStrategy, ReplicatedStreamMode, TileSet


def data_type(given: str | DataType | DType | type) -> DataType:
    if isinstance(given, np.dtype | type):
        if found := [each for each in DataType if each and element_type(each) == np.dtype(given)]:
            return found[0]
        raise Error(f"PopART has no data type for {given}")
    if isinstance(given, str):
        if (name := "FLOAT" if given == "FLOAT32" else given) not in DataType.__members__:
            raise unknown("data type", given, DataType.__members__)
        return DataType[name]
    return DataType(given)


class TensorInfo:
    """`TensorInfo("FLOAT", shape)` or `TensorInfo(array)`."""

    def __init__(self, dataType: str | DataType | DType | Array, shape: Sequence[int] | None = None) -> None:
        if isinstance(dataType, np.ndarray | np.generic):
            dataType, shape = dataType.dtype, dataType.shape
        if shape is None:
            raise TypeError("TensorInfo takes an array, or a data type and a shape")
        self._type, self._shape = data_type(dataType), tuple(map(int, shape))

    @staticmethod
    def of(type: Type) -> TensorInfo:
        return TensorInfo(type.dtype, type.shape)

    def shape(self) -> list[int]:
        return list(self._shape)

    def rank(self) -> int:
        return len(self._shape)

    def nelms(self) -> int:
        return math.prod(self._shape)

    def dataType(self) -> DataType:
        return self._type

    def data_type(self) -> str:
        return self._type.name

    def data_type_lcase(self) -> str:
        """NumPy's name for it."""
        return element_type(self._type).name

    def value_info(self, name: str) -> onnx.ValueInfoProto:
        return onnx.helper.make_tensor_value_info(name, int(self._type), self._shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorInfo) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"TensorInfo({self.data_type()!r}, {self.shape()})"


class InputShapeInfo:
    """The types of the inputs that a file leaves open."""

    def __init__(self) -> None:
        self.infos: dict[str, TensorInfo] = {}

    def add(self, name: str, info: TensorInfo) -> None:
        self.infos[name] = info

    def has(self, name: str) -> bool:
        return name in self.infos

    def get(self, name: str) -> TensorInfo:
        if name not in self.infos:
            raise unknown("input", name, self.infos)
        return self.infos[name]


class InputSettings:
    """Takes a `TileSet`, an `ExchangeStrategy` and a `ReplicatedStreamMode`, in any order."""

    def __init__(self, *settings: object, **named: object) -> None:
        given = [*settings, *named.values()]
        check_stream_hints(each for each in given if not isinstance(each, ReplicatedStreamMode))
        modes = (each for each in given if isinstance(each, ReplicatedStreamMode))
        self._mode = next(modes, ReplicatedStreamMode.Replicate)

    def replicatedStreamMode(self) -> ReplicatedStreamMode:
        return self._mode


def check_stream_hints(hints: Iterable[object]) -> None:
    """They have no effect, because `numIOTiles` overlaps every stream or none."""
    for hint in hints:
        if not isinstance(hint, TileSet | ExchangeStrategy):
            raise TypeError(f"expected a TileSet or an ExchangeStrategy, not {hint!r}")
