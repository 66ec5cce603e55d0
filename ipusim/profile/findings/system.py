"""Time that goes beyond one chip: on the host, on the links, and waiting for other IPUs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from ipusim.profile.findings.finding import LARGE_INPUT, LATENCY, LITTLE_ROOM, Evidence, Finding, op_names
from ipusim.profile.records import LOADED_WEIGHTS, Step
from ipusim.profile.words import counted, named, percent, quoted, size

_HOST_BOUND = 0.4  # of the run
_UNEVEN = 0.1  # of the run, which an even split would save


def host(e: Evidence) -> Iterator[Finding]:
    streams = [step for step in e.critical_steps if step.cycles.host and step.kind.startswith("stream")]
    if not streams:
        return
    streams.sort(key=lambda step: (-step.critical_executions * step.cycles.host, step.kind != "stream out"))
    dearest, cycles = streams[0], sum(step.critical_executions * step.cycles.host for step in streams)
    sent, returned = (
        sum(s.executions * s.host_bytes_of(e.shards) for s in streams if s.kind == kind)
        for kind in ("stream in", "stream out")
    )
    transfers = sum(step.critical_executions for step in streams)
    starting = e.target.cycles(e.target.host_latency_seconds)
    waiting = (s for s in streams if s.cycles.host >= starting + e.wire_cycles(s) - 1)
    latency = starting * sum(step.critical_executions for step in waiting)
    is_output = dearest.kind == "stream out"
    what = f"{'output' if is_output else 'input'} {quoted(dearest.origin.name)}"
    bound = cycles >= _HOST_BOUND * e.cycles.total
    evidence = (
        f"{e.of_run(cycles)} go on {counted(transfers, 'transfer')}, "
        f"with {size(sent)} in and {size(returned)} out. "
    )
    if mostly_latency := 2 * latency > cycles:
        title = "Starting host transfers " + ("dominates the run" if bound else "is a fixed cost")
        evidence += f"They are small, so {percent(latency, cycles)} of that is latency."
        remedy = "Send more in each, with a larger batch."
    else:
        title = f"The run is host-bound, by the {what}" if bound else f"The {what} is slow to stream"
        evidence += f"The {what} is {size(dearest.host_bytes)} each time."
        remedy = (
            "Return less: reduce or slice it on the device." if is_output else "Send it in a narrower type."
        )
    # Inputs have to come, but an output far larger than them is seldom all needed.
    severity = "fault" if bound and is_output and returned > 2 * sent and not mostly_latency else "cost"
    causes = (LATENCY,) if mostly_latency else () if is_output else (LARGE_INPUT,)
    ops = op_names(step.origin for step in streams)
    yield Finding("host", severity, title, evidence, remedy, cycles, ops=ops, causes=causes)


def streaming_memory(e: Evidence) -> Iterator[Finding]:
    if not (transfers := [step for step in e.critical_steps if step.is_remote]):
        return
    transfers.sort(key=lambda step: -step.host_bytes)
    cycles = sum(step.critical_executions * step.cycles.total for step in transfers)
    moved = sum(s.executions * s.host_bytes_of(e.shards) for s in e.execution.steps if s.is_remote)
    share, target = percent(cycles, e.cycles.total), e.target
    evidence = (
        f"{size(moved)} a replica, in {cycles:,} cycles. The largest part is {quoted(transfers[0].name)}."
    )
    if any(x.category == LOADED_WEIGHTS for x in e.memory.variables):
        title = f"Waiting for weights in streaming memory takes {share} of the run"
        evidence = (
            f"Each micro-batch loads them again: {evidence} One IPU gets "
            f"{target.streaming_ipu_bytes_per_second / 1e9:.3g} GB/s, and a machine's together "
            f"{target.streaming_bytes_per_second / 1e9:.3g}."
        )
        remedy, causes = "Use each load for more work, with a larger batch.", [LOADED_WEIGHTS]
    else:
        title = f"Offloaded optimiser state takes {share} of the run"
        evidence = f"Each update loads it from streaming memory and stores it back: {evidence}"
        remedy, causes = "Update less often.", []
    ops = op_names(step.origin for step in transfers[:10])
    yield Finding("streaming memory", "cost", title, evidence, remedy, cycles, ops=ops, causes=tuple(causes))


def uneven_ipus(e: Evidence) -> Iterator[Finding]:
    ipus = len(e.peak_bytes)
    own = [step for step in e.execution.steps if len(step.ipus) == 1]
    if ipus == 1 or not own:
        return
    pipelined = bool(e.execution.pipeline_cycles)
    if not pipelined and (e.is_model or all(s.executions == s.critical_executions for s in own)):
        cycles = sum(s.critical_executions * s.cycles.total for s in own) - max(_busy(own, ipus))
        yield Finding(
            "serial IPUs",
            "cost",
            f"The {ipus} {'IPUs' if e.shards == 1 else 'groups of IPUs'} take turns",
            f"Each waits for the results of the one before. "
            f"Working side by side would save {e.of_run(cycles)}.",
            "Pipeline the work.",
            cycles,
        )
        return
    own = [step for step in own if step.stage is not None] or own
    busy = _busy(own, ipus)
    slowest, fastest = busy.index(max(busy)), busy.index(min(busy))
    cycles = max(busy) - sum(busy) // ipus
    there = [step for step in own if step.ipus == (slowest,)]
    stages = sorted({step.stage for step in there if step.stage is not None})
    which = f" (stage{'s' * (len(stages) > 1)} {', '.join(map(str, stages))})" if stages else ""
    by_op = Counter({step.origin: 0 for step in there})
    for step in there:
        by_op[step.origin] += step.executions * step.cycles.total
    origins = [origin for origin, _ in by_op.most_common(10)]
    remedy = f"Move work from IPU {e.real(slowest)} towards IPU {e.real(fastest)}."
    if no_room := (held := e.peak_bytes[fastest].max()) > LITTLE_ROOM * e.target.tile_bytes:
        remedy += f" Make room there first: its fullest tile is {percent(held, e.target.tile_bytes)} full."
    yield Finding(
        "pipeline balance",
        "fault" if cycles >= _UNEVEN * e.cycles.total and not no_room else "cost",
        f"The pipeline is unbalanced: IPU {e.real(slowest)} holds the others up",
        f"IPU {e.real(slowest)}{which} works for {percent(busy[slowest], e.cycles.total)} of the run, "
        f"and IPU {e.real(fastest)} for {percent(busy[fastest], e.cycles.total)}. "
        f"An even split would save {e.of_run(cycles)}. The dearest op there is {named(origins[0])}.",
        remedy,
        cycles,
        ops=op_names(origins),
    )


def _busy(steps: list[Step], ipus: int) -> list[int]:
    busy = [0] * ipus
    for step in steps:
        busy[step.ipus[0]] += step.executions * step.cycles.total
    return busy


def fill_and_drain(e: Evidence) -> Iterator[Finding]:
    phases = e.execution.pipeline_cycles
    if not (staged := [step for step in e.execution.steps if step.stage is not None]) or not phases:
        return
    ramps = phases.get("fill", 0) + phases.get("drain", 0)
    shared = sum(s.critical_executions * s.cycles.total for s in e.critical_steps if len(s.ipus) > 1)
    cycles = ramps + phases.get("steady state", 0) - shared - max(_busy(staged, len(e.peak_bytes)))
    yield Finding(
        "pipeline ramp",
        "cost",
        f"The pipeline fills or drains for {percent(ramps, e.cycles.total)} of the run",
        f"Some stages have no micro-batch then, and even the busiest IPU waits {e.of_run(max(cycles, 0))}.",
        "Lengthen the steady state, with more micro-batches.",
        max(cycles, 0),
    )


def links(e: Evidence) -> Iterator[Finding]:
    if copies := [step for step in e.critical_steps if step.links]:
        copies.sort(key=lambda step: -step.critical_executions * step.cycles.link)
        cycles = sum(step.critical_executions * step.cycles.link for step in copies)
        moved = e.shards * sum(step.executions * link.bytes for step in copies for link in step.links)
        largest = max(copies[0].moves, key=lambda move: (move.cause == "link", move.bytes), default=None)
        remedy = "Split the model where its tensors are small, and keep the readers of a tensor on one IPU."
        if any(e.memory.variables[number].category == LOADED_WEIGHTS for number in copies[0].variables):
            remedy = "Divide each layer among the IPUs, so that each uses the weights that it loads."
        yield Finding(
            "links",
            "cost",
            f"Copies between IPUs take {percent(cycles, e.cycles.total)} of the run",
            f"They move {size(moved)} in {cycles:,} cycles. "
            + (f"The largest: {largest.reason}." if largest else ""),
            remedy,
            cycles,
            ops=op_names(step.origin for step in copies),
        )
    if reductions := [step for step in e.critical_steps if step.reduced_bytes and not step.across_shards]:
        cycles = sum(step.critical_executions * step.cycles.total for step in reductions)
        dearest = max(reductions, key=lambda step: step.cycles.total)
        sums = [step for step in reductions if step.kind != "all-gather"]
        moved = e.shards * sum(step.executions * step.reduced_bytes for step in sums)
        yield Finding(
            "all-reduce",
            "cost",
            f"All-reduces take {percent(cycles, e.cycles.total)} of the run",
            f"They add up {size(moved)} on each of {counted(e.replicas, 'replica')}, in {cycles:,} cycles. "
            f"The dearest: {dearest.plan}.",
            "Reduce less often.",
            cycles,
            ops=op_names(step.origin for step in reductions[:10]),
        )


def shard_collectives(e: Evidence) -> Iterator[Finding]:
    if steps := [step for step in e.critical_steps if step.across_shards and step.reduced_bytes]:
        steps.sort(key=lambda step: -step.critical_executions * step.cycles.total)
        by_form: Counter[tuple[int, str]] = Counter()
        for step in steps:
            by_form[step.reduced_bytes, step.plan] += step.critical_executions * step.cycles.total
        [((moved, plan), _)] = by_form.most_common(1)
        count = sum(step.critical_executions for step in steps)
        cycles = sum(step.critical_executions * step.cycles.total for step in steps)
        yield Finding(
            "shard collectives",
            "cost",
            f"The collectives of tensor parallelism take {percent(cycles, e.cycles.total)} of the run",
            f"The {e.shards} shards meet {counted(count, 'time')}, for {cycles:,} cycles. "
            f"Those of {size(moved)} take the most: {plan}.",
            "Share each layer among fewer IPUs, and split the layers over the others.",
            cycles,
            ops=op_names(step.origin for step in steps[:10]),
        )
