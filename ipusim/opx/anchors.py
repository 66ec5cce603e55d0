"""Return tensors to the host: every value, the last, their sum, or every Nth."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

from ipusim import tile, tilelib
from ipusim.dtypes import INT32, is_float, wide_dtype
from ipusim.ir import Value
from ipusim.opx.lowering import Lowering
from ipusim.opx.streams import store
from ipusim.origin import Origin
from ipusim.tile import Tensor

Returned: TypeAlias = Literal["all", "final", "sum"] | int


class Anchor:
    """`record` belongs where the value is ready, inside the loops; `start` and `finish` go round them."""

    def __init__(self, g: Lowering, name: str, value: Value, returned: Returned) -> None:
        self.name, self.value, self.returned = name, value, returned
        self._g = g
        # A sum in half would stop growing at 2,048 of its terms.
        self._dtype = wide_dtype(value.dtype) if returned == "sum" and is_float(value.dtype) else value.dtype
        self._stream = g.stream(f"{name}:out", self._dtype, value.shape)
        self._origin = Origin(name, "HostStore")
        self._state: Tensor | None = None  # the sum so far, or the count

    def start(self) -> None:
        g = self._g
        if self.returned in ("all", "final"):
            return
        with g.working_for(self._origin, self.value.ipu or 0):
            dtype, shape = (self._dtype, self.value.shape) if self.returned == "sum" else (INT32, ())
            self._state = g.variable(dtype, shape, f"{self.name}/{self.returned}")
            g.append(tile.Copy(tile.full(shape, 0, dtype), self._state, "an anchor starts from zero"))

    def record(self) -> None:
        g, tensor, period = self._g, self._g.tensor(self.value), self.returned
        with g.working_for(self._origin, self.value.ipu or 0):
            if self.returned == "all":
                store(g, tensor, self._stream)
            elif self._state is not None and self.returned == "sum":
                tilelib.map_in_place(g, _added, self._state, tensor, name=f"{self.name}/sum")
            elif self._state is not None:
                tilelib.map_in_place(g, lambda count: count + 1, self._state, name=f"{self.name}/count")
                due = tilelib.map(g, lambda count: count % period == 0, self._state, name=f"{self.name}/due")
                g.append(tile.If(due, tile.StreamOut(tensor, self._stream)))

    def finish(self) -> None:
        if self.returned in ("final", "sum"):
            with self._g.working_for(self._origin, self.value.ipu or 0):
                self._g.append(tile.StreamOut(self._state or self._g.tensor(self.value), self._stream))


def _added(total: Any, term: Any) -> Any:
    return total + term.astype(total.dtype)
