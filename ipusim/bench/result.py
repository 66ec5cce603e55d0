"""Profile a kernel, and check its values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ipusim.bench.operands import HIGHEST, LOWEST
from ipusim.dtypes import Array, DType, is_float
from ipusim.engine import Engine
from ipusim.errors import Error, within_memory
from ipusim.profile import Profile, Step
from ipusim.profile.phases import Cycles
from ipusim.profile.words import counted
from ipusim.tile import Graph, StreamOut, Tensor
from ipusim.tile.collective_traffic import collective_traffic
from ipusim.tile.program import Collective, leaves

_ROUNDINGS = 8  # of the narrowest type, by which a result may differ from NumPy's
_LEAST_TOLERANCE = 1e-4  # long sums in float gather more than a few roundings


class Kernel(NamedTuple):
    graph: Graph
    result: Tensor
    reference: Callable[[], Array]
    ideal_cycles: float
    """If the resource that bounds this kernel never rested."""
    tensor_bytes: int = 0
    narrowest: DType | None = None
    """What it rounds to on the way, if that is not the result's dtype."""


@dataclass(frozen=True)
class Result:
    steps: list[tuple[str, Cycles]]
    """What each step does, with its plan in brackets, and the cycles of all its executions."""
    cycles: Cycles
    seconds: float
    flops: int
    """Of all the steps, the reduction of partial sums included."""
    share_of_peak: float
    """The cycles that the kernel would take at its peak, over those that it takes."""
    tile_balance: float
    """The mean tile's compute cycles over the busiest tile's; bytes, if the kernel only moves data."""
    peak_bytes: int
    """On the fullest tile, operands and code included."""
    mean_bytes: float
    fits: bool
    error: float | None
    """With `check`, the largest difference from NumPy, over the largest element."""
    agrees: bool | None
    """With `check`, whether that is within eight roundings of the narrowest type (one for FP8), or 1e-4.

    Integers must be equal. Where NumPy's result is NaN or overflows, the kernel's must not be finite either.
    """
    tensor_bytes: int
    """Of the tensor that it works through or delivers. 0 for products, whose measure is `flops`."""
    profile: Profile = field(repr=False)
    estimated_cycles: int | None = None
    """What the planner expects of a matmul's or a convolution's plan."""
    runners_up: list[Result] = field(default_factory=list, repr=False)
    """With `plans`, the planner's next choices in its order. A small problem may have fewer."""

    @property
    def plan(self) -> str:
        return "; ".join(dict.fromkeys(name for name, _ in self.steps))

    def to_dict(self) -> dict[str, Any]:
        """A row of `--json`."""
        figures = {
            name: x for name, x in vars(self).items() if name not in ("steps", "profile", "runners_up")
        }
        return {"plan": self.plan, **figures, "cycles": self.cycles.to_dict()}


@within_memory()
def measure(build: Callable[[], Kernel], check: bool) -> Result:
    g, _, _, ideal_cycles, size, _ = build()
    g.complete_mappings()
    profile = Profile.of(g)
    tiles, held = profile.tiles, profile.variable_tiles(profile.variables[0])
    load = next((x for x in (tiles.compute_cycles, tiles.received_bytes) if x.any()), held)
    error, agrees = _checked(build()) if check else (None, None)
    return Result(
        steps=_phases(g, profile) or [_executed(profile, step) for step in profile.steps],
        cycles=profile.cycles,
        seconds=profile.seconds,
        flops=sum(step.executions * step.flops for step in profile.steps),
        share_of_peak=ideal_cycles / max(profile.cycles.total, 1),
        tile_balance=float(load.mean() / max(load.max(), 1)),
        peak_bytes=int(tiles.peak_bytes.max()),
        mean_bytes=float(tiles.peak_bytes.mean()),
        fits=profile.fits,
        error=error,
        agrees=agrees,
        tensor_bytes=size,
        profile=profile,
    )


def _phases(g: Graph, profile: Profile) -> list[tuple[str, Cycles]]:
    """Of a kernel that is a collective."""
    if not isinstance(step := next(leaves(g.program), None), Collective):
        return []
    traffic, copying = collective_traffic(step, g.target, g.system), profile.cycles.exchange
    return [("each member copies its own shard", Cycles(exchange=copying))] * bool(copying) + [
        (str(x), Cycles(x.adding_cycles.max(), sync=x.sync_cycles, link=x.link_cycles))
        for x in traffic.phases
    ]


def _executed(profile: Profile, step: Step) -> tuple[str, Cycles]:
    times = f", {step.executions:,} times" * (step.executions > 1)
    return _described(profile, step) + times, Cycles(*(step.executions * phase for phase in step.cycles))


def _described(profile: Profile, step: Step) -> str:
    if step.kind == "copy":
        return step.moves[0].reason if step.moves else step.name
    busy = int(np.count_nonzero(profile.step_tiles(step).compute_cycles))
    return f"{step.vertices} on {counted(busy, 'tile')}"


def _checked(kernel: Kernel) -> tuple[float, bool]:
    """On a graph of its own, so that fetching the result is not part of the profile."""
    g, result = kernel.graph, kernel.result
    g.append(StreamOut(result, g.stream("result", result.dtype, result.shape)))
    g.complete_mappings()
    found = Engine(g).run()["result"].astype(np.float64)
    with np.errstate(all="ignore"):
        expected = np.asarray(kernel.reference(), np.float64)
        expected = np.broadcast_to(expected, found.shape)
        held = np.isfinite(expected.astype(result.dtype).astype(np.float64))
        if not held.any():
            raise Error(
                f"nothing is left to check: on operands from {LOWEST:g} to {HIGHEST:g}, every element of the "
                f"result is NaN or overflows {result.dtype}"
            )
        # An element is wholly wrong if it is a number on one side alone.
        relative = np.abs(found - expected) / (np.abs(expected[held]).max() or 1)
        error = float(np.where(held & np.isfinite(found), relative, held != np.isfinite(found)).max())
    rounded = [x for x in (result.dtype, kernel.narrowest) if x is not None and is_float(x)]
    spacings = {x: float(np.nextafter(np.ones((), x), np.full((), 2, x))) - 1 for x in rounded}
    steps = [spacing * (_ROUNDINGS if x.itemsize > 1 else 1) for x, spacing in spacings.items()]
    return error, error <= (max(_LEAST_TOLERANCE, *steps) if steps else 0)
