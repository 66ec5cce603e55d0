"""Random graphs under random placements compute what one IPU does."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx.helper import make_attribute

import ipusim
from ipusim.optim import SGD, Adam, Lamb, RMSprop, Tunable
from tests.support.networks import TINY, assert_only_copies_cross, assert_same_run, random_net

OPTIMIZERS = [
    SGD(0.05),
    SGD(Tunable(0.05), weight_decay=0.1),
    SGD(Tunable(0.05), momentum=0.9),
    Adam(Tunable(0.01), eps=1e-2),
    Lamb(0.01, eps=1e-2, weight_decay=0.1),  # without decay, it would blow up a gradient of mere rounding
    RMSprop(0.01, eps=1e-2, momentum=0.5),
]


def draw_case(random):
    """A model, the options that decide its results, and those that must not."""

    def chance(probability):
        return bool(random.random() < probability)

    training, pipeline = chance(0.8), chance(0.6)
    net, output, firsts = random_net(random, random.integers(2, 6), training)
    stages = min(int(random.integers(2, 5)), len(firsts))
    split = [firsts[index] for index in sorted(random.permutation(range(1, len(firsts)))[: stages - 1])]
    stage_ipus = [int(ipu) for ipu in random.integers(3, size=stages)]
    stage_ipus[1] = (stage_ipus[0] + 1) % 3
    placed = {"pipeline": pipeline, "disable_passes": ["InPlace"] * chance(0.3)}
    if chance(0.15):
        placed |= {"ipus": 2}
    elif chance(0.75):
        placed |= {"split": split, "stage_ipus": stage_ipus}
    else:
        stage = 0
        for node in net.nodes:
            stage += node.name.removesuffix("_wt") in split[stage : stage + 1]
            ipu = stage_ipus[stage] if pipeline else random.integers(3)
            node.attribute.extend(
                [make_attribute("__ipu_number", int(ipu)), make_attribute("__pipeline_stage", stage)]
            )

    depth = 2 * max(stages, 3) - 1 + int(random.integers(2)) if pipeline else int(random.integers(1, 3))
    shared = {"target": TINY, "replicas": int(random.choice([1, 1, 2])), "iterations": depth}
    anchored = [*firsts, "x"]
    if training:
        shared |= {"accumulation": depth, "iterations": int(random.choice([1, 1, 2]))}
        shared |= {"loss": ipusim.MeanSquaredError(output), "optimizer": random.choice(OPTIMIZERS)}
        shared |= {"clip_norm": 0.1} if chance(0.2) else {}
        shared |= {"loss_scaling": random.choice([1, 1, 4, Tunable(4), "auto"])}
        shared |= {"frozen": "w0"} if chance(0.2) and any(x.name == "w1" for x in net.stored) else {}
        placed |= {
            "recompute": random.choice(np.array([False, False, True, True, "all", "standard"], object))
        }
        anchored += ["w0", *(f"Gradient___{name}" for name in firsts)]
    kinds = ["all", "final", "sum", shared["iterations"]]
    shared["anchors"] = {str(random.choice(anchored)): kinds[random.integers(4)] for _ in range(2)}
    return net.model(output), shared, placed


def check(seed):
    model, shared, placed = draw_case(np.random.default_rng(seed))
    try:
        spread = ipusim.compile(model, **shared, **placed)
    except ipusim.Error as error:
        if not (placed["pipeline"] and "optimizer" in shared and "on one IPU" in str(error)):
            raise
        spread = ipusim.compile(model, **shared, **placed | {"pipeline": False})
    assert "IpuCopy" in str(spread.graph)
    assert_only_copies_cross(spread._lowered)
    assert_same_run(spread, ipusim.compile(model, ipus=1, disable_passes="InPlace", **shared))


@settings(max_examples=6, derandomize=True, deadline=None)
@given(st.integers(0, 2**32))
def test_any_placement_agrees_with_one_ipu(seed):
    check(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_more_placements(seed):
    check(seed)
