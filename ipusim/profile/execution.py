"""Record the timeline: the steps, with their per-tile counts and reasons, and the blocks that they run in."""

from __future__ import annotations

from collections import Counter
from itertools import accumulate
from typing import Any

import numpy as np

from ipusim.dtypes import FLOAT, HALF, DType
from ipusim.origin import Origin
from ipusim.profile import blocks
from ipusim.profile.collector import collector_paused
from ipusim.profile.counts import Counts
from ipusim.profile.notes import Notes
from ipusim.profile.reasons import Explainer
from ipusim.profile.records import Block, Event, Execution, Link, Step
from ipusim.target import Target
from ipusim.tile import program
from ipusim.tile.compute import Family
from ipusim.tile.graph import NO_ORIGIN
from ipusim.tile.groups import Shards
from ipusim.tile.memory import MemoryMap
from ipusim.tile.pertile import NOTHING, PerTile
from ipusim.tile.system import System
from ipusim.tile.tensor import Variable
from ipusim.tile.work import Work
from ipusim.tilelib.conv_cycles import Arithmetic

_KINDS = {
    program.Execute: "compute",
    program.Copy: "copy",
    program.CopyArguments: "copy",
    program.CopyPrefetched: "copy",
    program.StreamIn: "stream in",
    program.StreamOut: "stream out",
    program.AllReduce: "all-reduce",
    program.ReduceScatter: "reduce-scatter",
    program.AllGather: "all-gather",
    program.RemoteLoad: "remote load",
    program.RemoteStore: "remote store",
    program.Sync: "sync",
    program.If: "branch",
    program.While: "branch",
}


@collector_paused()
def record_execution(memory: MemoryMap, main: blocks.Block, notes: Notes) -> Execution:
    recorder = _Recorder(memory, main, notes)
    recorder.block(main, None)
    sources = (name for step in recorder.steps for name in step.origin.sources)
    places = {name: place for name in sources if (place := notes.place(name))}
    shard_bytes = _shard_bytes(main, memory.graph.system)
    return Execution(recorder.steps, recorder.blocks, main.phases, recorder.counts, places, shard_bytes)


def _shard_bytes(main: blocks.Block, system: System) -> list[list[list[int]]]:
    sent = np.zeros((system.ipus, system.shards, system.shards), np.int64)
    for timed, count in main.executions.items():
        if _is_across_shards(timed.step) and timed.work.collective:
            sent[timed.ipus] += count * timed.work.collective.member_bytes
    return sent.tolist() if system.shards > 1 else []


def _is_across_shards(step: program.Step | program.Test) -> bool:
    return isinstance(step, program.Collective) and isinstance(step.group, Shards)


def step_name(step: program.Step | program.Test | program.Call) -> str:
    match step:
        case program.Execute(compute_set):
            return compute_set.name or "compute set"
        case program.Copy(pairs=[(_, destination)]):
            return f"copy to {destination.name}"
        case program.Copy(pairs=pairs):
            return f"copy of {len(pairs)} tensors"
        case program.StreamIn(stream) | program.StreamOut(stream=stream):
            return stream.name
        case program.If(tensor) | program.While(tensor):
            return tensor.name
        case program.Collective(wholes=[first, *others]):
            return first.name + f" and {len(others)} more" * bool(others)
        case program.RemoteLoad(remote) | program.RemoteStore(remote=remote):
            return remote.name
        case program.Call(function):
            return f"call {function.name}"
    return _KINDS[type(step)]


def unnamed_origins(memory: MemoryMap) -> dict[object, Origin]:
    """Ops for the steps of a hand-built program that have none. The step `a/b` works for `a`."""
    steps = [step for step, _, origin in memory.liveness.steps if origin == NO_ORIGIN]
    ops: dict[str, Origin] = {}
    for step in steps:
        families = step.compute_set.families if isinstance(step, program.Execute) else []
        kind = families[0].codelet.describe().partition(" ")[0] if families else type(step).__name__
        ops.setdefault(step_name(step), Origin(step_name(step), kind))
    scopes = {step: accumulate(step_name(step).split("/"), "{}/{}".format) for step in steps}
    return {step: next(ops[name] for name in names if name in ops) for step, names in scopes.items()}


class _Recorder:
    def __init__(self, memory: MemoryMap, main: blocks.Block, notes: Notes) -> None:
        self.steps: list[Step] = []
        self.blocks: list[Block] = []
        self.counts = Counts()
        self._main, self._target = main, memory.graph.target
        self._explainer = Explainer(self._target, notes, memory.graph.system)
        self._variables = {x.holds: number for number, x in enumerate(memory.always + memory.temporaries)}
        self._origins = unnamed_origins(memory)
        self._numbers: dict[blocks.Block | blocks.TimedStep, int] = {}
        self._code: dict[object, tuple[str, list[Variable]]] = {}
        self._shared: dict[tuple[Work, int], dict[str, Any]] = {}

    def block(self, block: blocks.Block, stage: int | None) -> int:
        if block not in self._numbers:
            stage = stage if block.stage is None else block.stage
            events = [
                Event(None, self.block(each.what, stage), each.count, each.start)
                if isinstance(each.what, blocks.Block)
                else Event(self._step(each.what, stage), None, each.count, each.start)
                for each in block.events
            ]
            self._numbers[block] = len(self.blocks)
            self.blocks.append(Block(block.name, block.kind, tuple(block.ipus), block.duration, events))
        return self._numbers[block]

    def _step(self, timed: blocks.TimedStep, stage: int | None) -> int:
        if timed not in self._numbers:
            step, frame, origin = timed.step, timed.frame, self._origins.get(timed.step, timed.origin)
            if (key := (timed.work, frame.shift)) not in self._shared:
                self._shared[key] = self._work_fields(step, timed.work, frame.shift)
            moves = self._explainer.moves(step, frame, origin, timed.work, timed.cycles)
            if step not in self._code:
                self._code[step] = step_name(step), self._explainer.touched(step)
            name, touched = self._code[step]
            self._numbers[timed] = len(self.steps)
            self.steps.append(
                Step(
                    name=frame.name(name),
                    kind=_KINDS[type(step)],
                    origin=origin,
                    stage=stage,
                    ipus=tuple(timed.ipus),
                    executions=self._main.executions[timed],
                    critical_executions=self._main.critical_executions[timed],
                    cycles=timed.cycles,
                    variables=tuple([self._variables[frame.variable(x)] for x in touched]),
                    moves=moves,
                    across_shards=_is_across_shards(step),
                    **self._shared[key],
                )
            )
        return self._numbers[timed]

    def _work_fields(self, step: program.Step | program.Test, work: Work, shift: int) -> dict[str, Any]:
        families = step.compute_set.families if isinstance(step, program.Execute) else []
        sent, received = (x.sent_bytes, x.received_bytes) if (x := work.collective) else (NOTHING, NOTHING)
        links: Counter[tuple[int, int]] = Counter()
        for each in work.traffic:
            links.update({pair: load[0] for pair, load in each.links.items()})
        plans = (str(plan) for each in families if (plan := getattr(each.codelet, "plan", None)))
        peak = peak_flops(self._target, *_precision(families[0])) if work.flops else 1
        rows = {
            "compute_row": work.compute_cycles,
            "external_row": work.host_bytes,
            "sent_row": PerTile.sum(each.sent.bytes for each in work.traffic) + sent,
            "received_row": PerTile.sum(each.received.bytes for each in work.traffic) + received,
        }
        return {
            "flops": work.flops,
            "cycles_at_peak": work.flops / peak,
            "vertices": "; ".join(dict.fromkeys(each.codelet.describe() for each in families)),
            "plan": next(plans, str(work.collective or "")),
            "links": tuple(Link(*pair, size) for pair, size in sorted(links.items())),
            "host_bytes": work.host_bytes.total(),
            "reduced_bytes": work.reduced_bytes.total(),
            **{name: self.counts.add(row.shifted(shift)) for name, row in rows.items()},
        }


def peak_flops(target: Target, operands: DType, partials: DType) -> float:
    """In a cycle of one IPU: what its AMP units can do in this precision."""
    return 2 * Arithmetic(target, operands, partials).peak_macs * target.tiles


def _precision(family: Family) -> tuple[DType, DType]:
    """Of its operands and its partial sums. Work without a plan is held against a matmul of its width."""
    dtypes = [x.tensor.dtype for x in family.operands]
    if hasattr(family.codelet, "plan"):
        return dtypes[1], dtypes[0]
    return HALF if dtypes[0].itemsize < 4 else FLOAT, FLOAT
