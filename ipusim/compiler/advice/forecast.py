"""What a tile would need after a change, from what it holds now. Nothing is compiled."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable

import numpy as np

from ipusim.compiler.remedies import PLANNED, Remedy, Scale
from ipusim.dtypes import FLOAT, Array, short_name
from ipusim.origin import Origin
from ipusim.profile import Variable
from ipusim.profile.figures import Figures
from ipusim.profile.records import (
    EXCHANGE_BUFFERS,
    GAPS,
    MODEL_STATE,
    OPTIMIZER_STATE,
    STASHES,
    TEMPORARIES,
    WEIGHTS,
)
from ipusim.tile.allocator import Regions

# An op that takes _OVER times the memory that it is allowed has no smaller plan. Slices cut only channels, so
# for an op with fewer than _FEW_WEIGHTS elements in its weights, _NARROW_OVER times is enough to tell.
_OVER, _NARROW_OVER, _FEW_WEIGHTS = 2, 1.1, 2**13
_THINNEST = 0.25  # of what an op has now; there may be no plan with much less
# Most variables take less than this share of the peak, for fewer than this many steps. Those are left out.
_NEGLIGIBLE, _BRIEF = 0.01, 8
_EXTENTS = re.compile(r"(?<=[\[,])\d+")


class Tile:
    """The fullest tile of one IPU."""

    def __init__(self, profile: Figures, ipu: int) -> None:
        self.memory = memory = profile.tile(ipu, int(profile.peak_bytes[ipu].argmax()))
        sizes, least = memory.variable_bytes, _NEGLIGIBLE * memory.peak_bytes
        is_brief = np.array(
            [x.last - x.first < _BRIEF and not x.always_live for x in profile.variables], bool
        )
        numbers = np.flatnonzero(sizes > least * is_brief)
        self.variables = [profile.variables[n] for n in numbers.tolist()]
        self.at_peak = [x for x in self.variables if x.first <= memory.peak_moment <= x.last]
        self._sizes, self._moments = sizes[numbers], len(profile.moments)
        spans = np.array([(x.always_live, x.first, x.last) for x in self.variables], np.int64).reshape(-1, 3)
        self._stays, self._first, self._last = spans[:, 0] == 1, spans[:, 1], spans[:, 2]

        weights = (x for x in self.variables if x.category == WEIGHTS and x.name in profile.setup.trained)
        self._trained = {(name, _elements(x)) for x in weights for name in x.origin.sources}
        self._sliced = {step.origin for step in profile.steps if "serial" in step.plan}
        self._interleaved = np.array([x.interleaved for x in self.variables], bool)
        self._regions = Regions.of(profile.target)
        self._backward_start = min(
            (x.first for x in profile.variables if x.origin.added_by == "Autodiff"), default=0
        )
        self._known: dict[Scale, Array] = {}

    def held(self) -> zip[tuple[Variable, int]]:
        """Each variable, with its bytes here."""
        return zip(self.variables, self._sizes.tolist(), strict=True)

    def peak(self, *remedies: Remedy) -> float:
        """The tile's peak with these remedies. It may come at another step. Gaps keep their share of it."""
        factors = (self._factors(each.scale) for each in remedies if each.scale)
        sizes = math.prod(factors, start=self._sizes)
        share = 0.5 if len(remedies) > 1 else 1  # together, they compete for the same bytes
        saved = sum(x.saved_bytes * (share if x.saved_bytes > 0 else 1) for x in remedies)
        before, after = self._most_live(self._sizes), self._most_live(sizes)
        passing = sum(self.memory.categories.get(x, 0) for x in (TEMPORARIES, EXCHANGE_BUFFERS, GAPS))
        growth = max(passing, before) * (after / before - 1) if before else 0
        peak = self.memory.peak_bytes + (sizes - self._sizes)[self._stays].sum() + growth - saved
        # A variable that outgrows the interleaved region uses up the tile, however little else there is.
        excess = sizes[self._interleaved].max(initial=0) - (self._regions.interleaved_bytes or math.inf)
        return float(max(peak, self._regions.tile_bytes + excess) if excess > 0 else peak)

    def waits(self, x: Variable) -> bool:
        """A result of the forward pass that is kept for the backward pass."""
        return (
            x.category == TEMPORARIES
            and x.first < self._backward_start < x.last
            and not self.is_weight_sized(x)
        )

    def is_weight_sized(self, x: Variable) -> bool:
        """A weight's gradient, or a term of its update."""
        if x.category != TEMPORARIES or not x.origin.added_by:
            return False
        return any((name, _elements(x)) in self._trained for name in x.origin.sources)

    def is_for_an_update(self, x: Variable) -> bool:
        """A temporary or an exchange buffer whose size follows a weight's, whatever the batch."""
        return self.is_weight_sized(x) or (is_passing(x) and is_update(x.origin))

    def for_batch(self, factor: float, has_cache: bool) -> Scale:
        """For a batch that is this many times as large."""

        def scale(x: Variable) -> float:
            if is_planned(x) and factor < 1:  # weights fill a part, and fewer slices would take up the room
                return 1 if x.origin in self._sliced else math.sqrt(factor)
            if is_passing(x):
                return 1 if self.is_for_an_update(x) else factor
            return factor if x.category == STASHES or (has_cache and x.category == MODEL_STATE) else 1

        return scale

    def for_proportion(self, allowed_bytes: float, factor: float) -> Scale:
        """The planner keeps an op's exchange buffer and partial sums within what is allowed, if it can."""
        weights = [x for x in self.variables if x.category == WEIGHTS and len(extents(x)) > 1]
        narrow = {name for x in weights if _elements(x) < _FEW_WEIGHTS for name in x.origin.sources}
        largest: Counter[tuple[Origin, str]] = Counter()
        for x, size in self.held():
            if is_planned(x):
                largest[x.origin, x.category] = max(largest[x.origin, x.category], size)

        def scale(x: Variable) -> float:
            if not is_planned(x):
                return 1
            planned = largest[x.origin, EXCHANGE_BUFFERS] + largest[x.origin, TEMPORARIES]
            over = _OVER if narrow.isdisjoint(x.origin.sources) else _NARROW_OVER
            is_at_its_least = planned > over * allowed_bytes
            return 1 if is_at_its_least else min(max(factor * allowed_bytes / planned, _THINNEST), 1)

        return scale

    def for_recomputation(self, pipelined: bool) -> Scale:
        """Of n results that wait for the backward pass, about twice the root of n stay or are made again."""

        def waits(x: Variable) -> bool:
            return x.category == STASHES if pipelined else self.waits(x)

        sizes = np.array([size for x, size in self.held() if waits(x)], float)
        count = sizes.sum() / sizes.max() if sizes.size else 1
        return scaling(waits, min(1 / count + 1 / 3 if pipelined else 2 / math.sqrt(count), 1))

    def _factors(self, scale: Scale) -> Array:
        if scale not in self._known:
            self._known[scale] = np.fromiter(map(scale, self.variables), float, len(self.variables))
        return self._known[scale]

    def _most_live(self, sizes: Array) -> float:
        passing = np.where(self._stays, 0, sizes)
        born, gone = (np.bincount(at, passing, self._moments + 1) for at in (self._first, self._last + 1))
        return float((born - gone).cumsum().max())


def scaling(is_affected: Callable[[Variable], bool], factor: float) -> Scale:
    return lambda x: factor if is_affected(x) else 1


def in_half(x: Variable) -> float:
    """The scale for half precision with half partials. The optimiser's state stays in float."""
    return 0.55 if x.category == EXCHANGE_BUFFERS or (is_in_float(x) and x.category != OPTIMIZER_STATE) else 1


def in_half_with_float_partials(x: Variable) -> float:
    """A product that sums in its own result, which is interleaved, then needs as much for partial sums."""
    return 1 if is_partials(x) or (x.interleaved and x.origin.type.startswith(PLANNED)) else in_half(x)


def is_in_float(x: Variable) -> bool:
    return x.type.startswith(short_name(FLOAT))


def is_floating(x: Variable) -> bool:
    return x.type.startswith(("f", "bf"))


def is_passing(x: Variable) -> bool:
    return x.category in (TEMPORARIES, EXCHANGE_BUFFERS)


def is_partials(x: Variable) -> bool:
    return x.category == TEMPORARIES and x.name.endswith("/partials")


def is_planned(x: Variable) -> bool:
    """Whether the memory proportion limits it."""
    return (x.category == EXCHANGE_BUFFERS or is_partials(x)) and x.origin.type.startswith(PLANNED)


def is_update(origin: Origin) -> bool:
    return (origin.added_by or "").endswith("Decompose")


def extents(x: Variable) -> list[int]:
    return list(map(int, _EXTENTS.findall(x.type)))


def _elements(x: Variable) -> int:
    return math.prod(extents(x))
