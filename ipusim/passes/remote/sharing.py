"""Let a machine's idle IPUs load parts of the weights for the one that is at work.

IPU 0   load 1/4 --+--> MatMul
IPU 1   load 1/4 --|              Without a pipeline the IPUs take turns, and one alone gets only a part of
IPU 2   load 1/4 --|              the streaming memory's rate. The links between them are much faster.
IPU 3   load 1/4 --'
"""

from dataclasses import replace
from functools import cache

from ipusim.ir import Context, Graph
from ipusim.ops.remote import RemoteLoad
from ipusim.target import Target
from ipusim.target.links import Load, host_seconds, transfer_seconds
from ipusim.tile.system import System

_WORTHWHILE = 0.8  # of the time alone; sharing also takes code, and memory on the other IPUs


def share_loads(graph: Graph, target: Target, system: System) -> None:
    """Give helpers to the loads that gain by them. An update gets none, since all the IPUs are busy."""

    @cache
    def helpers(ipu: int, size: int) -> tuple[int, ...]:
        near = _in_same_machine(target, system, ipu)
        shared, alone = (_seconds(target, system, ipu, others, size) for others in (near, ()))
        return near if shared < _WORTHWHILE * alone else ()

    for node in graph:
        if isinstance(op := node.op, RemoteLoad) and node.settings.context is Context.NORMAL:
            others = helpers(node.settings.ipu or 0, node.output.type.bytes)
            if not op.for_update and len(others) < max(node.output.shape, default=0):
                node.op = replace(op, helpers=others)


def _in_same_machine(target: Target, system: System, ipu: int) -> tuple[int, ...]:
    """The other IPUs that share a machine with this one, in every replica and shard."""

    def machines(each: int) -> list[int]:
        return [real // target.machine_ipus for real in system.all_real(each)]

    return tuple(other for other in range(system.ipus) if other != ipu and machines(other) == machines(ipu))


def _seconds(target: Target, system: System, ipu: int, helpers: tuple[int, ...], size: int) -> float:
    count = 1 + len(helpers)
    loads = {real: size / count for each in (ipu, *helpers) for real in system.all_real(each)}
    seconds = target.streaming_latency_seconds + host_seconds(target, loads, is_remote=True)
    if not helpers:
        return seconds
    pairs = (
        (system.real(each, 0, i), system.real(ipu, 0, i)) for each in helpers for i in range(system.shards)
    )
    sent = dict.fromkeys(pairs, Load(size / count, max(target.tiles // count, 1)))
    return (
        seconds
        + target.external_sync_cycles / target.clock_hz
        + sum(transfer_seconds(target, system.size, sent))
    )
