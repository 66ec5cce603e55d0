"""A finding, and what findings are drawn from."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from ipusim.dtypes import Ints
from ipusim.origin import Origin
from ipusim.profile.findings.advice import Advice
from ipusim.profile.phases import Cycles
from ipusim.profile.records import Execution, Memory, Setup, Step
from ipusim.profile.tile_memory import TileMemory
from ipusim.profile.words import counted, named, percent
from ipusim.target import Target
from ipusim.target.links import channel

LITTLE_ROOM = 0.8  # of a tile; beyond it, a remedy that takes memory may not fit
SERIAL_SLICES, PARTIAL_SUMS, LAYOUTS, LARGE_INPUT = "serial slices", "partial sums", "layouts", "large input"
LATENCY, SHORT_STEPS = "latency", "short steps"
_NO_ADVICE = "No single change of options is likely to help with this."
_NOTICEABLE = 0.005  # of the time on the chip
_DWARFED = 20  # times its cycles, spent on host transfers
_FEW_OPS = 16


@dataclass(frozen=True)
class Finding:
    """Something that is worth acting on, with its evidence and what to do about it."""

    kind: str
    """What it is about, such as `memory`, `host` or `pipeline balance`."""
    severity: str
    """`blocker` (does not fit), `fault` (avoidable) or `cost`."""
    title: str
    """The finding in one line."""
    evidence: str
    """The figures that show it."""
    remedy: str
    """What to do, as text: `advice` and `by_hand` together."""
    cycles: int = 0
    """The cycles at stake in one run."""
    bytes: int = 0
    """The bytes at stake on one tile."""
    ops: tuple[str, ...] = ()
    """The names of the ops concerned, most affected first."""
    causes: tuple[str, ...] = ()
    """Categories of memory at fault, or a finer cause. The chief one is first."""
    ipu: int | None = None
    """The IPU whose memory it concerns."""
    advice: tuple[Advice, ...] = ()
    """Changes of options that should help, best first."""
    by_hand: str = ""
    """What would help, but no option can do."""

    def with_advice(self, advice: Iterable[Advice], by_hand: str) -> Finding:
        """A copy that has this advice, and says so in `remedy`."""
        advice, sentences = tuple(advice), []
        if advice:
            sentences += [f"Try {', or '.join(each.flags for each in advice)}."]
            sentences += [f"Simulated, {x.flags} gives: {x.outcome}." for x in advice if x.outcome]
            if untried := [each.flags for each in advice if not each.outcome]:
                is_all = len(untried) == len(advice)
                sentences += [
                    "This was not simulated." if is_all else f"Not simulated: {', or '.join(untried)}."
                ]
        remedy = " ".join(filter(None, [*sentences, by_hand])) or _NO_ADVICE
        return replace(self, remedy=remedy, advice=advice, by_hand=by_hand)

    def __str__(self) -> str:
        return f"{self.title}. {self.evidence} {self.remedy}"


@dataclass(frozen=True)
class Evidence:
    """Of one shard, so its IPUs are the graph's. A finding names real ones."""

    target: Target
    replicas: int
    shards: int
    setup: Setup
    cycles: Cycles
    peak_bytes: Ints
    execution: Execution
    memory: Memory
    tile: Callable[[int, int], TileMemory]

    @cached_property
    def critical_steps(self) -> list[Step]:
        return [step for step in self.execution.steps if step.critical_executions]

    @property
    def is_model(self) -> bool:
        """Compiled from a model, and not built by hand."""
        return self.setup.samples is not None

    @property
    def chip_cycles(self) -> int:
        return self.cycles.total - self.cycles.host

    @cached_property
    def streaming_cycles(self) -> int:
        return sum(
            step.critical_executions * step.cycles.host for step in self.critical_steps if step.is_remote
        )

    @property
    def is_host_bound(self) -> bool:
        """By the host, or by streaming memory."""
        return self.cycles.host > self.chip_cycles

    @cached_property
    def is_excerpt(self) -> bool:
        """A few ops, tried out on their own. The run is then mostly transfers, which say nothing of them."""
        return len({step.origin for step in self.execution.steps if step.kind == "compute"}) <= _FEW_OPS

    def real(self, ipu: int) -> int:
        """The first shard's."""
        return ipu * self.shards

    def severity(self, avoidable_cycles: int) -> str:
        """A fault is weighed against the time on the chip, unless transfers dwarf that."""
        host_comes_first = self.is_host_bound and not self.is_excerpt
        least = self.cycles.host / _DWARFED if host_comes_first else _NOTICEABLE * self.chip_cycles
        return "fault" if avoidable_cycles >= max(least, 1) else "cost"

    def wire_cycles(self, step: Step) -> int:
        """What its bytes take on the link to the host, or to streaming memory."""
        rate = channel(self.target, step.is_remote).ipu_bytes_per_second
        return self.target.cycles(step.host_bytes / rate)

    def of_run(self, cycles: float) -> str:
        return f"{cycles:,.0f} cycles ({percent(cycles, self.cycles.total)} of the run)"


def several(origins: Iterable[Origin]) -> str:
    first, *others = dict.fromkeys(origins)
    return named(first) + (f" and {counted(len(others), 'other op')}" if others else "")


def op_names(origins: Iterable[Origin]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(origin.name for origin in origins))
