"""Every move of data in a run: on a chip, between chips, and to and from the host and streaming memory.

All of a run's cycles are here, except for the ops' own compute and for barriers that stand alone.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ipusim.origin import Origin
from ipusim.profile.collector import collector_paused
from ipusim.profile.counts import Counts
from ipusim.profile.figures import Figures
from ipusim.profile.limits import COLLECTIVES, EXCHANGE, HOST, LINKS
from ipusim.profile.phases import STREAMING, Cycles, apportioned
from ipusim.profile.records import IO_BUFFERS, Move, Step
from ipusim.profile.words import named, quoted

ON_TILES = "within tiles"

_ONLY_TRANSFERS = ("RemoteLoad", "RemotePrefetch", "RemoteStore")  # the types of ops that do nothing else


@dataclass(frozen=True)
class Transfer:
    """One tensor that one step moves. The figures are for one run of one replica."""

    kind: str
    """Which way it goes, such as `host` or `collectives`.

    The others are `streaming memory`, `links`, `exchange` (between the tiles of an IPU) and `within tiles`.
    """
    cause: str
    """A move's cause, or else the kind of its step."""
    tensor: str
    """The name of what moves."""
    reason: str
    """Why it moves, in words."""
    op: str
    """The name of the op for which it moves."""
    step: int
    """The number of its step in `steps`."""
    ipus: tuple[int, ...]
    """The IPUs that take part in that step."""
    executions: int
    """How often it moves."""
    bytes: int
    """The bytes that move; for a collective, the tensor's size.

    They are 0 for a fill, and for the packing and padding of operands, of which only the cycles are known.
    """
    received_bytes: int
    """What tiles receive for it over the exchange and links."""
    cycles: Cycles
    """Its cycles on the critical path, by phase.

    They include the barrier before it and a collective's additions, but not what hides behind other work.
    """
    busy_cycles: int
    """Its cycles on the critical path or off it."""

    def to_dict(self) -> dict[str, Any]:
        """What profile.json holds of it."""
        lists = {"ipus": list(self.ipus)}
        return {**vars(self), **lists, "cycles": self.cycles.total, "phases": self.cycles._asdict()}


class _Part(NamedTuple):
    """Of one execution of a step."""

    kind: str
    cause: str
    tensor: str
    reason: str
    bytes: int
    weight: int = 1  # by which the parts share the step's cycles


@collector_paused()
def traffic_of(profile: Figures, counts: Counts) -> list[Transfer]:
    """In the order of the steps, whose rows are in `counts`."""
    transfers = []
    for number, (step, client) in enumerate(zip(profile.steps, clients(profile.steps), strict=True)):
        parts = [_moved(step, move) for move in step.moves] or list(_unexplained(step, client, profile))
        travelling = [part.bytes * (part.kind != ON_TILES) for part in parts]
        received = apportioned(profile.shards * counts.totals[step.received_row], travelling)
        for part, size, cycles in zip(parts, received, _shares(step, parts), strict=True):
            transfers.append(
                Transfer(
                    part.kind,
                    part.cause,
                    part.tensor,
                    part.reason,
                    client.name,
                    number,
                    step.ipus,
                    step.executions,
                    bytes=step.executions * part.bytes,
                    received_bytes=step.executions * size,
                    cycles=Cycles(*(step.critical_executions * phase for phase in cycles)),
                    busy_cycles=step.executions * cycles.total,
                )
            )
    return transfers


def clients(steps: Sequence[Step]) -> list[Origin]:
    """The op for which each step works.

    That is its own, except that a load from streaming memory works for the first op to read what it brings,
    and a store for the last op to touch what it takes away.
    """
    readers, writers = _nearest_users(steps[::-1])[::-1], _nearest_users(steps)
    return [
        (writer if step.kind == "remote store" else reader) or step.origin
        for step, reader, writer in zip(steps, readers, writers, strict=True)
    ]


def _nearest_users(steps: Sequence[Step]) -> list[Origin | None]:
    """For each step that only transfers, the last op before it to use its data, even through copies."""
    users: dict[int, Origin] = {}
    nearest = []
    for step in steps:
        if only_transfers := step.origin.type in _ONLY_TRANSFERS:
            user = next((users[x] for x in step.variables if x in users), None)
        else:
            user = step.origin
        if user:
            users.update(dict.fromkeys(step.variables, user))
        nearest.append(user if only_transfers else None)
    return nearest


def _moved(step: Step, move: Move) -> _Part:
    if move.on_tile or move.cause in ("copy", "preparation"):  # version 0.1.0 stored only the cause
        kind = ON_TILES
    else:
        kind = {"link": LINKS, "collective": COLLECTIVES}.get(move.cause, EXCHANGE)
    cause = step.kind if move.cause == "collective" else move.cause
    return _Part(kind, cause, move.tensor, move.reason, move.bytes, move.cycles)


def _unexplained(step: Step, client: Origin, profile: Figures) -> Iterator[_Part]:
    """A step that lists no moves has one tensor at most, of which its own record says enough."""
    variables = [profile.variables[number] for number in step.variables]
    name = step.origin.name if step.origin.type in ("HostLoad", "HostStore") else step.name
    by_io_tiles = ", by way of the I/O tiles" * any(x.category == IO_BUFFERS for x in variables)
    if step.host_bytes:
        ahead = " ahead to streaming memory, where the IPU reads it" * ("prefetch" in profile.setup.options)
        reason = {
            "stream in": f"the host sends the input {quoted(name)}{ahead}",
            "stream out": f"the output {quoted(name)} goes to the host",
            "remote load": f"{named(client)} needs {quoted(name)} from streaming memory",
            "remote store": f"{quoted(name)} goes back to streaming memory after {named(client)}",
        }.get(step.kind, step.kind)
        yield _Part(
            STREAMING if step.is_remote else HOST, step.kind, name, reason + by_io_tiles, step.host_bytes
        )
    elif step.reduced_bytes:  # version 0.1.0 gave a collective no moves
        reason = f"{profile.replicas} replicas take part in the {step.kind} of {quoted(name)}"
        yield _Part(COLLECTIVES, step.kind, name, reason, step.reduced_bytes)
    elif step.kind == "branch":
        yield _Part(EXCHANGE, step.kind, name, f"every tile learns the condition {quoted(name)}", 0)
    elif step.kind == "copy" and step.cycles.total:
        name = ", ".join(x.name for x in variables)
        yield _Part(ON_TILES, step.kind, name, f"the tiles fill {quoted(name)} with a constant", 0)
    elif step.cycles.exchange:
        yield _Part(ON_TILES, "preparation", name, f"on each tile, {named(client)} takes its own part", 0)


def _shares(step: Step, parts: list[_Part]) -> list[Cycles]:
    """Each phase goes to the parts that take its way, or to all if none does."""
    weights = [part.weight for part in parts]

    def among(*kinds: str) -> list[int]:
        some = [part.weight * (part.kind in kinds) for part in parts]
        return some if any(some) else weights

    if not parts:
        return []
    compute, exchange, sync, link, host = step.cycles
    phases = (
        apportioned(0 if step.kind == "compute" else compute, weights),
        apportioned(exchange, among(EXCHANGE, ON_TILES)),
        apportioned(sync, among(EXCHANGE, LINKS)),
        apportioned(link, among(LINKS)),
        apportioned(host, weights),
    )
    return list(map(Cycles._make, zip(*phases, strict=True)))
