"""The IPU-Links of a system, wired as a ladder, and the links to the host.

0 --- 2 --- 4 ---     Data follows its own rail, and crosses the rung last. The two directions of a link do
|     |     |         not compete. The rails of a full rack close into loops. Between racks, data goes through
1 --- 3 --- 5 ---     the gateways, from its machine to the one at the same height in the next rack.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Literal, NamedTuple

from ipusim.target.target import Target


class Hop(NamedTuple):
    kind: Literal["rail", "rung", "gateway"]
    start: int  # an IPU; for a gateway, a machine
    end: int


class Load(NamedTuple):
    bytes: float
    senders: int  # tiles


def route(target: Target, system_ipus: int, source: int, destination: int) -> Iterator[Hop]:
    rack = target.rack_ipus or system_ipus
    while source // rack != destination // rack:
        arrival = source + (rack if destination > source else -rack)
        yield Hop("gateway", source // target.machine_ipus, arrival // target.machine_ipus)
        source = arrival
    first = source - source % rack
    rungs = (rack + 1) // 2
    here, there = (source - first) // 2, (destination - first) // 2
    is_loop = target.rack_ipus and first + rack <= system_ipus
    step = 1 if there > here else -1
    if is_loop and 2 * abs(there - here) > rungs:
        step = -step
    side = first + (source - first) % 2
    while here != there:
        yield Hop("rail", side + 2 * here, side + 2 * (here := (here + step) % rungs))
    if side + 2 * here != destination:
        yield Hop("rung", side + 2 * here, destination)


def transfer_seconds(
    target: Target, system_ipus: int, loads: Mapping[tuple[int, int], Load]
) -> tuple[float, float]:
    """Of moving these loads between pairs of IPUs at once: to the last first byte, and from then on.

    Tiles take turns to send. Only so many have packets on their way at once, and each holds its place for
    as long as the hop takes. So many small messages are far slower than their bytes.
    """
    delays = {"rail": target.link_hop_seconds, "rung": target.link_rung_seconds}
    delays["gateway"] = target.gateway_latency_seconds
    rates = {
        "rail": target.link_bytes_per_second,
        "rung": target.link_bytes_per_second * target.rung_links,
        "gateway": target.gateway_bytes_per_second,
    }
    carrying: defaultdict[Hop, float] = defaultdict(float)
    taking_turns: defaultdict[Hop, float] = defaultdict(float)
    latency = slowest_flow = 0.0
    for pair, load in loads.items():
        hops = list(route(target, system_ipus, *pair))
        turns = (load.senders - 1) / target.link_senders_in_flight
        latency = max(latency, sum(delays[hop.kind] for hop in hops))
        slowest_flow = max(slowest_flow, turns * sum(delays[kind] for kind in sorted({h.kind for h in hops})))
        for hop in hops:
            carrying[hop] += load.bytes / rates[hop.kind]
            taking_turns[hop] += turns * delays["rail"] * (hop.kind == "rail")
    return target.link_latency_seconds + latency, max(
        slowest_flow, *carrying.values(), *taking_turns.values()
    )


class Pattern(NamedTuple):
    """Pairs of IPUs that all carry the same load at once."""

    latency_seconds: float
    byte_seconds: float
    sender_seconds: float  # for each tile after the first

    def seconds(self, size: float, senders: int) -> float:
        """After the first byte."""
        return max(size * self.byte_seconds, (senders - 1) * self.sender_seconds)


def pattern(target: Target, system_ipus: int, pairs: Iterable[tuple[int, int]]) -> Pattern:
    """For a collective, which gets only a share of the gateways' rate."""
    reached = target.gateway_bytes_per_second * target.gateway_collective_efficiency
    target = replace(target, gateway_bytes_per_second=reached)
    a_byte = dict.fromkeys(pairs, Load(1, 1))
    _, sender_seconds = transfer_seconds(target, system_ipus, dict.fromkeys(a_byte, Load(0, 2)))
    return Pattern(*transfer_seconds(target, system_ipus, a_byte), sender_seconds)


class Channel(NamedTuple):
    """The way to the host, or to the streaming memory. The IPUs of a machine share it."""

    latency_seconds: float
    ipu_bytes_per_second: float
    machine_bytes_per_second: float


def channel(target: Target, is_remote: bool) -> Channel:
    if is_remote:
        rates = target.streaming_ipu_bytes_per_second, target.streaming_bytes_per_second
        return Channel(target.streaming_latency_seconds, *rates)
    return Channel(target.host_latency_seconds, target.host_bytes_per_second, target.machine_bytes_per_second)


def by_machine(target: Target, loads: Mapping[int, float]) -> dict[int, float]:
    machines: defaultdict[int, float] = defaultdict(float)
    for ipu, size in loads.items():
        machines[ipu // target.machine_ipus] += size
    return machines


def host_seconds(target: Target, loads: Mapping[int, float], is_remote: bool = False) -> float:
    """Of moving these bytes between the host and each IPU at once, after the first byte."""
    way = channel(target, is_remote)
    return max(
        max(loads.values()) / way.ipu_bytes_per_second,
        max(by_machine(target, loads).values()) / way.machine_bytes_per_second,
    )
