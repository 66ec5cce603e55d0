"""The contents of constants and variables, read or computed only when somebody needs them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ipusim.dtypes import Array
from ipusim.ir.types import Type


class Data:
    """An array that `make` produces from the arrays of `sources`.

    Deferred data (large weights, and all that derives from them) is for runs alone.
    Passes leave it alone, so a profile needs no weights. passes/inspection.py makes the one exception,
    though not for remote data, which is deferred data that would have to be downloaded.
    """

    __slots__ = ("_array", "_make", "_sources", "deferred", "remote", "stored")

    def __init__(
        self, make: Callable[..., Array], *sources: Data, deferred: bool = False, remote: bool = False
    ) -> None:
        self._make = make
        self._sources = sources
        self._array: Array | None = None
        self.deferred: bool = deferred or any(source.deferred for source in sources)
        self.remote: bool = remote or any(source.remote for source in sources)
        self.stored = deferred and not sources  # as opposed to computed from a formula or from other data

    @staticmethod
    def of(array: Array) -> Data:
        data = Data(lambda: array)
        data.stored = True
        return data

    @staticmethod
    def zeros(type: Type) -> Data:
        """The first contents of state. They take no memory on the host until a run copies them."""
        return Data(lambda: np.broadcast_to(np.zeros((), type.dtype), type.shape), deferred=True)

    def origins(self) -> set[Data]:
        """Itself, and all that it is computed from."""
        found, stack = {self}, [self]
        while stack:
            new = set(stack.pop()._sources) - found
            found |= new
            stack += new
        return found

    def peek(self) -> Array | None:
        """The array, if the compiler may look at it."""
        return None if self.deferred else self.load()

    def load(self) -> Array:
        """The array, which the caller must not change. Deferred data is not kept, since weights are large."""
        loaded: dict[Data, Array] = {}
        stack = [self]
        while stack:
            data = stack[-1]
            if data._array is not None:
                loaded[stack.pop()] = data._array
            elif waiting := [source for source in data._sources if source not in loaded]:
                stack += waiting
            elif stack.pop() not in loaded:
                with np.errstate(all="ignore"):
                    loaded[data] = np.asarray(data._make(*(loaded[source] for source in data._sources)))
                if not data.deferred:
                    data._array = loaded[data]
        return loaded[self]
