"""Which tensors come back from a run, and the host's buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from ipusim.dtypes import Array
from ipusim.errors import Error, unknown
from ipusim.opx.anchors import Returned
from ipusim.popart.enums import AnchorReturnTypeId
from ipusim.popart.tensors import check_stream_hints

_IDS = {each.name.lower(): each for each in AnchorReturnTypeId}


class AnchorReturnType:
    """All, Final, Sum, or EveryN with its period, in any letter case."""

    def __init__(self, artString: str, *rest: Any, returnPeriod: int | None = None, **stream: object) -> None:
        if artString.lower() not in _IDS:
            raise unknown("anchor return type", artString, AnchorReturnTypeId.__members__)
        if rest and isinstance(rest[0], int | np.integer):
            returnPeriod, rest = int(rest[0]), rest[1:]
        check_stream_hints([*rest, *stream.values()])
        self._id, self._period = _IDS[artString.lower()], returnPeriod
        if self._id is not AnchorReturnTypeId.EveryN and returnPeriod is not None:
            raise Error(f"only EveryN takes a period, not {self._id.name}")
        if self._id is AnchorReturnTypeId.EveryN and (returnPeriod or 0) < 1:
            raise Error(f"EveryN needs a period of at least 1, not {returnPeriod}")

    def id(self) -> AnchorReturnTypeId:
        return self._id

    def rp(self) -> int:
        if self._period is None:
            raise Error(f"only EveryN has a period, not {self._id.name}")
        return self._period

    @property
    def returned(self) -> Returned:
        """In the compiler's terms."""
        kinds: dict[str, Returned] = {"All": "all", "Final": "final", "Sum": "sum"}
        return self._period or kinds[self._id.name]


class DataFlow:
    def __init__(
        self,
        batchesPerStep: int,
        anchorTensors: Mapping[str, AnchorReturnType] | Iterable[str] = (),
        anchorReturnType: AnchorReturnType | None = None,
        *,
        anchorIds: Iterable[str] = (),
    ) -> None:
        if batchesPerStep < 1:
            raise Error(f"batchesPerStep must be at least 1, not {batchesPerStep}")
        if isinstance(anchorTensors, str):
            raise TypeError(f"the anchors are a list or a dict of ids, such as [{anchorTensors!r}]")
        if not isinstance(anchorTensors, Mapping):
            anchorTensors = dict.fromkeys(
                [*anchorTensors, *anchorIds], anchorReturnType or AnchorReturnType("All")
            )
        self._batches, self._anchors = int(batchesPerStep), dict(anchorTensors)
        for name, each in self._anchors.items():
            if not isinstance(each, AnchorReturnType):
                raise TypeError(f"the anchor {name!r} needs an AnchorReturnType, not {each!r}")
            if each.id() is AnchorReturnTypeId.EveryN and batchesPerStep % each.rp():
                raise Error(
                    f"the period {each.rp()} of {name!r} must divide batchesPerStep, {batchesPerStep}"
                )

    def batchesPerStep(self) -> int:
        return self._batches

    def anchors(self) -> list[str]:
        return list(self._anchors)

    def nAnchors(self) -> int:
        return len(self._anchors)

    def isAnchored(self, id: str) -> bool:
        return id in self._anchors

    def art(self, id: str) -> AnchorReturnType:
        if id not in self._anchors:
            raise unknown("anchor", id, self._anchors)
        return self._anchors[id]


class PyStepIO:
    """The arrays of a whole step. The outputs are filled in place."""

    def __init__(self, inputs: Mapping[str, Any], outputs: Mapping[str, Array]) -> None:
        self._inputs, self._outputs = dict(inputs), dict(outputs)
        self._checks_sizes = True

    def enableRuntimeAsserts(self, enabled: bool) -> None:
        """Without them, an input of another size is read round and round, or only in part."""
        self._checks_sizes = enabled

    def take(self, name: str, transfers: int, size: int) -> Array:
        if name not in self._inputs:
            raise Error(f"the PyStepIO has no array for the input {name!r}")
        array = np.asarray(self._inputs[name])
        return array if self._checks_sizes or not array.size else np.resize(array, transfers * size)

    def give(self, name: str, transfers: Array) -> None:
        if name not in self._outputs:
            raise Error(f"the PyStepIO has no array for the anchor {name!r}; pass it initAnchorArrays()")
        fill(f"the anchor {name!r}", self._outputs[name], transfers)


class PyStepIOCallback:
    """Functions that supply a buffer for each micro-batch and replica: all inputs first, then all outputs."""

    def __init__(
        self,
        input_callback: Callable[[str, bool], Array | None],
        input_complete_callback: Callable[[str], object],
        output_callback: Callable[[str], Array],
        output_complete_callback: Callable[[str], object],
    ) -> None:
        self._input, self._input_complete = input_callback, input_complete_callback
        self._output, self._output_complete = output_callback, output_complete_callback

    def take(self, name: str, transfers: int, size: int) -> Array:
        parts = []
        for _ in range(transfers):
            if (part := self._input(name, False)) is None:
                raise Error(f"the input callback gave no array for {name!r}")
            parts.append(np.array(part).ravel())
            self._input_complete(name)
        return np.concatenate(parts)

    def give(self, name: str, transfers: Array) -> None:
        for each in transfers:
            fill(f"the anchor {name!r}", self._output(name), np.asarray(each))
            self._output_complete(name)


class PyWeightsIO:
    """Arrays by weight, for `readWeights` to fill or for `writeWeights` to read."""

    def __init__(self, weights: Mapping[str, Array]) -> None:
        self.weights = dict(weights)


def fill(what: str, buffer: Array, contents: Array) -> None:
    if not isinstance(buffer, np.ndarray) or not buffer.flags.writeable:
        raise Error(f"the buffer for {what} must be a writable NumPy array")
    if buffer.size != contents.size or not np.can_cast(contents.dtype, buffer.dtype, "same_kind"):
        raise Error(
            f"{what} has {contents.size:,} elements of {contents.dtype}, "
            f"but its buffer has {buffer.size:,} of {buffer.dtype}"
        )
    buffer[...] = contents.reshape(buffer.shape)
