"""From the records of one shard to the figures of a replica's real IPUs.

All shards run the same program, so a profile records it once, in the graph's numbers of IPUs.
"""

from collections.abc import Iterable
from dataclasses import replace

from ipusim.profile.ops import OpCost
from ipusim.profile.records import Block, Link, Step


def real_ipus(ipus: Iterable[int], shards: int) -> tuple[int, ...]:
    return tuple(real for ipu in ipus for real in range(ipu * shards, (ipu + 1) * shards))


def ipu_numbers(ipu: int, shards: int) -> str:
    return str(ipu) if shards == 1 else f"{ipu * shards}-{(ipu + 1) * shards - 1}"


def ipus_named(ipu: int, shards: int) -> str:
    """Such as "IPU 3", or "IPUs 8-15"."""
    return f"IPU{'s' * (shards > 1)} {ipu_numbers(ipu, shards)}"


def real_step(step: Step, shards: int) -> Step:
    links = (
        Link(source * shards + shard, destination * shards + shard, size)
        for source, destination, size in step.links
        for shard in range(shards)
    )
    return replace(
        step,
        ipus=real_ipus(step.ipus, shards),
        flops=step.flops * shards,
        cycles_at_peak=step.cycles_at_peak * shards,
        moves=tuple(replace(move, bytes=move.bytes * shards) for move in step.moves),
        links=tuple(links),
        host_bytes=step.host_bytes_of(shards),
        reduced_bytes=step.reduced_bytes * shards,
    )


def real_block(block: Block, shards: int) -> Block:
    return replace(block, ipus=real_ipus(block.ipus, shards))


def real_op(op: OpCost, shards: int) -> OpCost:
    return replace(
        op,
        ipus=real_ipus(op.ipus, shards),
        flops=op.flops * shards,
        received_bytes=op.received_bytes * shards,
        memory_bytes=op.memory_bytes * shards,
        always_live_bytes=op.always_live_bytes * shards,
    )
