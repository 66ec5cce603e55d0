"""Why a step moves data: which tensor, who left it where it was, and what that costs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from ipusim.dtypes import device_bytes
from ipusim.origin import Origin
from ipusim.profile.notes import Notes
from ipusim.profile.phases import Cycles, apportioned, step_cycles
from ipusim.profile.records import Cause, Move
from ipusim.profile.shards import ipus_named
from ipusim.profile.words import named, quoted
from ipusim.target import Target
from ipusim.tile.compute import Access, Operand
from ipusim.tile.frame import Frame
from ipusim.tile.groups import Group, Replicas, Shards
from ipusim.tile.pertile import NOTHING, PerTile
from ipusim.tile.program import Collective, Copy, CopyArguments, Execute, Step, Test, accesses
from ipusim.tile.system import ONE_IPU, System
from ipusim.tile.tensor import Tensor, Variable
from ipusim.tile.traffic import Traffic
from ipusim.tile.work import Work, traffic_of, work_of

_MULTICAST = 1.5  # bytes received for each byte sent, from which a move is a spreading and not a shuffle
_COLLECTIVES = {
    ("all-reduce", "add"): "add up {}",
    ("all-reduce", "mean"): "average {}",
    ("all-reduce", "max"): "find the maximum of {}",
    ("reduce-scatter", "add"): "add up {}, and each keeps its own part",
    ("reduce-scatter", "mean"): "average {}, and each keeps its own part",
    ("reduce-scatter", "local"): "each copy their own part of {}",
    ("all-gather", ""): "join their parts of {}",
}


class _Load(NamedTuple):
    """What one operand adds to an exchange."""

    operand: int
    received_bytes: int
    fan_out: float
    cycles: int
    reordered_bytes: int
    reordering_cycles: int
    is_transposed: bool  # otherwise it is only regrouped, for which no view is to blame
    crosses_ipus: bool


class Explainer:
    """Give it the steps in program order, since it remembers who wrote each variable last."""

    def __init__(self, target: Target, notes: Notes, system: System) -> None:
        self._target, self._notes, self._system = target, notes, system
        self._writers: dict[Variable, Origin] = {}
        self._weights: dict[Variable, Variable] = {}  # that each function's local is a copy of
        self._loads: dict[Execute, list[_Load]] = {}
        self._written: dict[Step | Test, list[Variable]] = {}

    def moves(
        self, step: Step | Test, frame: Frame, origin: Origin, work: Work, cycles: Cycles
    ) -> tuple[Move, ...]:
        moves: tuple[Move, ...] = ()
        if isinstance(step, CopyArguments):
            return tuple(self._arguments(step, frame, origin, cycles))
        if isinstance(step, Copy):
            moves = tuple(self._copy(step, frame, cycles))
        elif isinstance(step, Collective):
            moves = tuple(self._collective(step, frame, work, cycles))
        elif isinstance(step, Execute) and cycles.exchange + cycles.link:
            moves = (*self._execute(step, frame, origin, work), *self._preparation(origin, work, cycles))
        if step not in self._written:
            written = (x for x, access in accesses(step) if access is not Access.INPUT)
            self._written[step] = [variable for x in written for variable in x.variables()]
        for variable in self._written[step]:
            self._writers[frame.variable(variable)] = origin
        return moves

    def touched(self, step: Step | Test) -> list[Variable]:
        """The variables of a step that has been explained. A weight that it reads through a copy is one."""
        direct = [variable for x, _ in accesses(step) for variable in x.variables()]
        return list({each: None for x in direct for each in (self._weights.get(x, x), x)})

    def _arguments(self, step: CopyArguments, frame: Frame, origin: Origin, cycles: Cycles) -> Iterator[Move]:
        reason = f"on each tile, {named(origin)} copies weights to code that it shares with other layers"
        sizes = [_bytes(local) for _, local in step.pairs]
        for (weight, local), size, share in zip(
            step.pairs, sizes, apportioned(cycles.total, sizes), strict=True
        ):
            self._weights.update(zip(local.variables(), weight.variables(), strict=True))
            yield Move(frame.name(weight.name), "preparation", reason, size, share, on_tile=True)

    def _collective(self, step: Collective, frame: Frame, work: Work, cycles: Cycles) -> Iterator[Move]:
        """The tensors of a bucket share its cycles by their sizes."""
        members, crosses = _members(step.group, self._system), bool(work.reduced_bytes)
        sizes = list(map(_bytes, step.wholes if crosses else step.shards or step.wholes))
        for whole, size, share in zip(step.wholes, sizes, apportioned(cycles.total, sizes), strict=True):
            known = (self._notes.operand(frame.variable(x)) for x in whole.variables())
            name = next(filter(None, known), frame.name(whole.name))
            if size:
                reason = f"{members} {_COLLECTIVES[step.kind, step.op].format(quoted(name))}"
                yield Move(name, "collective", reason, size, share, on_tile=not crosses)

    def _copy(self, step: Copy, frame: Frame, cycles: Cycles) -> Iterator[Move]:
        """A merged copy lists its reasons, one for each pair, with semicolons between."""
        reasons = frame.name(step.reason).split("; ")
        reasons = reasons if len(reasons) == len(step.pairs) else ["; ".join(reasons)] * len(step.pairs)
        sizes = [_bytes(y) for _, y in step.pairs]
        for (source, destination), reason, size in zip(step.pairs, reasons, sizes, strict=True):
            if not (size and any(source.variables())):
                continue  # a fill
            name, to = frame.name(source.name), quoted(frame.name(destination.name))
            traffic = work_of(Copy(source, destination), self._target).traffic
            if routes := sorted({pair for each in traffic for pair in each.links}):
                cause: Cause = "link"
                ends = ([ipus_named(ipu, self._system.shards) for ipu in route] for route in routes)
                how = "from " + ", ".join(map(" to ".join, ends))
            elif any(each.received.bytes or each.reordered_bytes for each in traffic):
                cause, how = "layout", f"to {to}, which has another layout"
            else:
                cause, how = "copy", f"to {to}, on the same tiles"
            reason = reason or f"the program copies {quoted(name)} {how}"
            on_tile = not any(each.received.bytes for each in traffic)
            yield Move(name, cause, reason, size, cycles.total * size // sum(sizes), on_tile)

    def _execute(self, step: Execute, frame: Frame, origin: Origin, work: Work) -> Iterator[Move]:
        operands = [x for family in step.compute_set.families for x in family.operands]
        if step not in self._loads:
            self._loads[step] = list(_loads(operands, _between_tiles(work, self._target), self._target))
        planned = any(hasattr(family.codelet, "plan") for family in step.compute_set.families)
        reader = named(origin)
        for load in self._loads[step]:
            operand = operands[load.operand]
            tensor = operand.tensor.rebound(lambda x: frame.variable(self._weights.get(x, x)))
            name = tensor.name
            if load.crosses_ipus:
                cause: Cause = "link"
                reason = f"{reader} runs on another IPU than the one that holds {quoted(name)}"
            elif operand.access is Access.OUTPUT:
                cause, reason = "layout", f"{reader} computes {quoted(name)} on other tiles than hold it"
            elif self._is_own(tensor, origin):
                cause, reason = "partials", f"{reader} passes its partial results between tiles"
                if load.fan_out >= _MULTICAST:
                    reason = f"{reader} shares an intermediate result with the tiles that need it"
            elif load.fan_out >= _MULTICAST:
                cause = "operand"
                reason = f"{reader} needs each part of {quoted(name)} on {load.fan_out:.0f} tiles"
            elif planned:
                cause, reason = "operand", f"the plan of {reader} needs {quoted(name)} on other tiles"
            else:
                cause, reason = self._mismatch(tensor, origin)
            # The operand would travel anyway, so only its reordering is to be blamed on the layout.
            apart = cause == "operand" and load.reordered_bytes > 0
            if load.received_bytes or not apart:
                moved = load.received_bytes or load.reordered_bytes
                cycles = load.cycles - apart * load.reordering_cycles
                yield Move(name, cause, reason, moved, cycles, on_tile=not load.received_bytes)
            if apart:
                blame = self._mismatch(tensor, origin, blames_views=load.is_transposed)
                yield Move(name, *blame, load.reordered_bytes, load.reordering_cycles, on_tile=True)

    def _preparation(self, origin: Origin, work: Work, cycles: Cycles) -> Iterator[Move]:
        """The rest of the exchange phase, in which each tile copies for itself."""
        if (rest := cycles.exchange + cycles.link - _between_tiles(work, self._target)) > 0:
            copied = work.copied_bytes.total()
            jobs = {
                "packs, pads or slices its operands for the vertices": bool(work.preparing_cycles),
                "joins the parts of operands that it holds to those that arrive": copied > 0,
            }
            what = "; ".join(job for job, done in jobs.items() if done) or "prepares its operands"
            yield Move("", "preparation", f"on each tile, {named(origin)} {what}", copied, rest, on_tile=True)

    def _is_own(self, tensor: Tensor, origin: Origin) -> bool:
        """Made by an earlier step of the same op. Hand-built ops may share a name, so theirs has a scope."""
        compiled = bool(origin.sources or origin.added_by)
        return all(self._writers.get(x) == origin and (compiled or "/" in x.name) for x in tensor.variables())

    def _mismatch(self, tensor: Tensor, origin: Origin, blames_views: bool = True) -> tuple[Cause, str]:
        start = f"{named(origin)} reads {quoted(tensor.name)} in another layout than"
        for variable in tensor.variables():
            if blames_views and (view := self._notes.view(origin, variable)):
                return "layout" if view.added_by else "view", f"{start} {named(view)} left it in"
        variable = next(tensor.variables())
        if variable in self._writers:
            return "layout", f"{start} {named(self._writers[variable])} left it in"
        if variable.origin.name and variable.origin != origin:
            return "layout", f"{start} it was given for {named(variable.origin)}"
        return "layout", f"{start} it is mapped in"


def _bytes(tensor: Tensor) -> int:
    return tensor.size * device_bytes(tensor.dtype)


def _members(group: Group, system: System) -> str:
    if isinstance(group, Replicas):
        return f"{len(group.groups(system.replicas)[0])} replicas"
    return f"{system.shards} shards" if isinstance(group, Shards) else str(group)


def _loads(operands: list[Operand], cycles: int, target: Target) -> Iterator[_Load]:
    """The operands share one exchange. Each is charged in proportion to what it would take alone."""
    groups: dict[object, list[int]] = {}
    for index, x in enumerate(operands):
        groups.setdefault((x.tensor.source, x.access), []).append(index)
    traffic = {each[0]: traffic_of([operands[index] for index in each], target) for each in groups.values()}
    alone = {index: _moving_cycles(each, target) for index, each in traffic.items()}
    scale = cycles / (sum(alone.values()) or 1)
    for index, each in traffic.items():
        received, sent = sum(x.received.bytes.total() for x in each), sum(x.sent.bytes.total() for x in each)
        reordered = PerTile.sum(x.reordered_bytes for x in each).total()
        if received or reordered:
            in_order = _moving_cycles([replace(x, reordering_cycles=NOTHING) for x in each], target)
            yield _Load(
                index,
                received,
                received / (sent or 1),
                int(alone[index] * scale),
                reordered,
                int((alone[index] - in_order) * scale),
                any(x.is_transposed for x in each),
                any(x.links for x in each),
            )


@lru_cache(4096)
def _between_tiles(work: Work, target: Target) -> int:
    return sum(_moving_cycles(list(each), target) for each in (work.inbound, work.outbound))


def _moving_cycles(traffic: list[Traffic], target: Target) -> int:
    cycles = step_cycles(Work(tuple(traffic)), target, ONE_IPU)
    return cycles.exchange + cycles.link
