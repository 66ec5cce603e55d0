"""The partitioner beside brute force, on made-up costs, and on loops and branches."""

from itertools import combinations, pairwise

import numpy as np
import onnx.parser
import pytest

import ipusim
from ipusim import Target, ops
from ipusim.dtypes import BOOL, FLOAT
from ipusim.ir import Builder, Graph, Type
from ipusim.ops.scopes import OpenIf, OpenLoop
from ipusim.passes.multi import candidates
from ipusim.passes.multi.balance import balanced_splits
from ipusim.passes.multi.chain import Chain
from ipusim.passes.multi.costs import Costs, PieceCosts, Regime
from ipusim.passes.multi.estimate import Estimator
from ipusim.passes.multi.placement import node_positions

TARGET = Target.load(tiles=8)


class Model:
    """Each node has its own name and position, as an imported one has."""

    def __init__(self):
        self.graph, self._count = Graph(), 0
        self.x = Builder(self.graph).input("x", Type(FLOAT, (64,)))

    def at(self, name, inside=None):
        self._count += 1
        b = Builder(self.graph, name).but(position=self._count)
        return b.with_settings(scope=inside.settings.scope) if inside else b

    def layers(self, prefix, count, x, inside=None):
        for number in range(count):
            x = self.at(f"{prefix}{number}", inside)(ops.Exp(), x)
        return x

    def chain(self):
        return Chain(self.graph, node_positions(self.graph))


def random_costs(seed, pieces, regime):
    model, random = Model(), np.random.default_rng(seed)
    model.layers("l", pieces, model.x)
    costs = PieceCosts(*random.uniform(1, 10, (7, pieces)) ** 2 * 1000)
    return Costs(model.chain(), TARGET, regime, costs, costs.stored.sum() * random.uniform(0.7, 3), 0.01)


def every_cut(pieces, stages):
    return np.array([(0, *inner, pieces) for inner in combinations(range(1, pieces), stages - 1)])


@pytest.mark.parametrize("seed", range(5))
def test_the_slowest_stage_is_nearly_as_fast_as_can_be(seed):
    costs = random_costs(seed, 14, Regime(False, True, False, micro_batches=10**6))
    work = costs.pieces.forward + costs.pieces.backward

    def slowest(cuts):
        return max(work[first:last].sum() for first, last in pairwise(cuts))

    costs.pieces.again[:] = 0
    [split] = balanced_splits(costs, [(0, 1, 2, 3)], saved=np.inf)
    assert slowest(split.cuts) <= 1.05 * min(map(slowest, every_cut(14, 4)))


@pytest.mark.parametrize("pipelined", [False, True])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 1, 2, 0)])
@pytest.mark.parametrize("seed", range(5))
def test_a_descent_comes_within_3_percent_of_trying_every_split(seed, order, pipelined, monkeypatch):
    costs = random_costs(seed, 40, Regime(True, pipelined, False, micro_batches=16))
    cycles, peak_bytes = costs.predict(order, every_cut(40, 4))
    overflows = np.maximum(peak_bytes.max(axis=1) / costs.room - 1, 0)
    monkeypatch.setattr(candidates, "_FEW", 0)
    best = candidates.Candidates([costs], balanced_splits(costs, [order])).best()
    if overflows.min():
        assert best.overflow <= overflows.min() + 0.03
    else:
        assert not best.overflow and best.cycles <= 1.03 * cycles[overflows == 0].min()


def test_a_loop_is_one_piece_that_costs_its_trips_and_only_the_dearer_branch_costs():
    model = Model()
    flag = model.at("flag")(ops.Cast(BOOL), Builder(model.graph).input("on", Type(FLOAT, ())))
    x = model.layers("first", 2, model.x)
    loop = OpenLoop(model.at("loop"))
    body = model.layers("body", 2, loop.carry(x), loop.b)
    [x] = loop.end_scan([body], length=5)
    branch = OpenIf(model.at("branch"), flag)
    then, otherwise = (model.layers(f"way{n}", n, x, b) for n, b in zip((1, 3), branch.branches, strict=True))
    model.layers("last", 2, branch.end([then], [otherwise])[0])

    chain = model.chain()
    assert chain.names == ["first0", "first1", "loop", "way10", "way30", "way31", "way32", "last0", "last1"]
    forward = Estimator(TARGET).costs(chain, pipelined=False).pieces.forward
    assert (forward / forward[-1])[2:].round(6).tolist() == [1, 10, 0, 1, 1, 1, 1, 1]


@pytest.mark.parametrize("pipeline", [False, True])
def test_a_model_that_is_wholly_under_a_conditional_splits(pipeline):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        merged (bool flag, float[4, 4] x, float[4, 4] w) => (float[4, 4] y) {
            y = If(flag) <
                then_branch = left () => (float[4, 4] b) { [l0] a = MatMul(x, w)  [l1] b = MatMul(a, w) },
                else_branch = right () => (float[4, 4] d) { [r0] c = MatMul(w, x)  [r1] d = MatMul(c, x) }>
        }""")
    compiled = ipusim.compile(model, target=TARGET, ipus=2, pipeline=pipeline, iterations=4)
    assert compiled.placement.split == ("If_0:then_branch/l1",)
    flag = np.array([True, False, False, True])
    x, w = np.random.default_rng(0).integers(-3, 4, (2, 4, 4, 4)).astype(np.float32)
    expected = np.where(flag[:, None, None], x @ w @ w, w @ x @ x)
    np.testing.assert_array_equal(compiled.run({"flag": flag, "x": x, "w": w})["y"], expected)
