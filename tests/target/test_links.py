from itertools import pairwise, product

import pytest

from ipusim import Target
from ipusim.target.links import Load, host_seconds, route, transfer_seconds

C2, POD = Target.load("gc2"), Target.load("gc200")


def kinds(target, ipus, source, destination):
    return [hop.kind for hop in route(target, ipus, source, destination)]


@pytest.mark.parametrize(
    ("target", "ipus"), [(C2, 16), (POD, 16), (POD, 64), (Target.load(POD, rack_ipus=8), 8)]
)
def test_every_route_is_a_shortest_chain_of_real_links(target, ipus):
    rungs = ipus // 2
    for source, destination in product(range(ipus), repeat=2):
        hops = list(route(target, ipus, source, destination))
        stops = [source, *(hop.end for hop in hops)]
        assert stops[-1] == destination and [(hop.start, hop.end) for hop in hops] == list(pairwise(stops))
        apart = abs(source // 2 - destination // 2)
        along = min(apart, rungs - apart) if ipus == target.rack_ipus else apart
        assert len(hops) == along + (source - destination) % 2


def test_only_a_full_rack_is_a_loop_and_racks_meet_at_gateways():
    assert kinds(POD, 64, 0, 62) == ["rail"]
    assert kinds(POD, 32, 0, 30) == ["rail"] * 15
    assert kinds(POD, 128, 0, 67) == ["gateway", "rail", "rung"]


def flowing(target, *pairs, load=(1e6, 1)):
    return transfer_seconds(target, 16, dict.fromkeys(pairs, Load(*load)))[1]


def test_flows_compete_only_for_one_direction_of_one_link():
    alone = flowing(C2, (0, 2))
    assert alone == pytest.approx(1e6 / 27.7e9)
    assert flowing(C2, (0, 2), (2, 0), (1, 3)) == alone
    assert flowing(C2, (0, 4), (2, 4)) == 2 * alone
    assert flowing(C2, (0, 1)) == alone / 2


def test_small_messages_from_many_tiles_are_slower_than_their_bytes():
    assert flowing(C2, (0, 2), load=(4864, 1216)) > 8 * flowing(C2, (0, 2), load=(4864, 1))


def test_the_ipus_of_a_machine_share_its_host_link():
    assert host_seconds(C2, {0: 1e9, 4: 1e9}) == pytest.approx(1 / 5.86)
    assert host_seconds(C2, dict.fromkeys(range(4), 1e9)) == pytest.approx(4 / 13.8)
