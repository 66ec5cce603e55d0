"""Several programs in one model, against NumPy."""

from dataclasses import replace

import numpy as np
import pytest

import ipusim
from ipusim.dtypes import FLOAT, HALF
from ipusim.extend import Builder, Model, Type, joined, ops

CHIP = replace(ipusim.Target.load("bow"), tiles=16)
WIDTH = 72  # so that a weight is no small constant
WEIGHTS = np.random.default_rng(0).standard_normal((3, WIDTH, WIDTH), np.float32) / 8


def layers(rows, writes=True):
    """Each weight is stored transposed, in half, and is scaled, so that folding has work."""
    b = Builder()
    x, total = b.input("x", Type(FLOAT, (rows, WIDTH))), b.initializer("total", np.ones((1, WIDTH), FLOAT))
    x = b.named("start")(ops.Add(), x, total)
    for number, contents in enumerate(WEIGHTS):
        w = b(ops.Cast(FLOAT), b(ops.Transpose((1, 0)), b.initializer(f"w{number}", contents.astype(HALF))))
        x = b.named(f"tanh{number}")(
            ops.Tanh(), b.named(f"layer{number}")(ops.MatMul(), x, b(ops.Mul(), w, 0.5))
        )
    y = b(ops.Identity(), x, output="y")
    graph = b.finish(y, *[b(ops.Add(), total, b(ops.ReduceSum((0,)), y), output="next")] * writes)
    return Model(graph, buffers=["total"], state={"total": "next"} if writes else {})


def expected(x, total):
    x = x + total
    for w in WEIGHTS:
        x = np.tanh(x @ (w.astype(HALF).astype(FLOAT).T / 2))
    return x


@pytest.mark.parametrize("mode", ["buffers", "tiles"])
@pytest.mark.parametrize("options", [{}, {"ipus": 3}, {"split": ["layer1"], "stage_ipus": [1, 0]}], ids=str)
def test_programs_take_turns_with_their_state(options, mode):
    rows = {"look": 2, "one": 1, "many": 5}
    model = joined({name: layers(count, writes=name != "look") for name, count in rows.items()})
    compiled, random = ipusim.compile(model, target=CHIP, **options), np.random.default_rng(1)
    total = np.ones((1, WIDTH), FLOAT)
    for name in ["many", "look", "one", "one", "look", "many"]:
        x = random.standard_normal((rows[name], WIDTH), np.float32)
        outputs = compiled.run({f"{name}/x": x}, program=name, mode=mode)
        assert list(outputs) == [f"{name}/y"]
        np.testing.assert_allclose(outputs[f"{name}/y"], y := expected(x, total), atol=1e-4)
        total = total if name == "look" else total + y.sum(0)


@pytest.mark.parametrize("options", [{}, {"precision": "half"}, {"ipus": 3}], ids=str)
def test_what_the_programs_derive_from_a_weight_is_stored_once(options):
    graph = ipusim.compile(joined({"one": layers(1), "many": layers(5)}), target=CHIP, **options).graph
    stored = [x for x in graph.values.values() if x.data and x.type.size == WIDTH**2]
    assert len(stored) == len(WEIGHTS)
    assert all(len({node.settings.ipu for node in x.consumers}) == 1 for x in stored)


def test_each_program_has_its_own_time_and_they_share_the_memory():
    compiled = ipusim.compile(joined({"one": layers(1), "many": layers(64)}), target=CHIP)
    one, many = compiled.profile("one"), compiled.profile("many")
    assert compiled.profile() is one and one.cycles.total < many.cycles.total
    assert np.array_equal(one.peak_bytes, many.peak_bytes)
    with pytest.raises(ipusim.Error, match="program 'few'"):
        compiled.profile("few")


def test_initialisers_that_only_share_a_name_stay_apart():
    def constant(number):
        b = Builder()
        return Model(
            b.finish(
                b(
                    ops.Add(),
                    b.input("x", Type(FLOAT, ())),
                    b.initializer("c", np.float32(number)),
                    output="y",
                )
            )
        )

    compiled = ipusim.compile(joined({"a": constant(1), "b": constant(2)}), target=CHIP)
    assert [compiled.run({f"{name}/x": 10}, program=name)[f"{name}/y"] for name in "ab"] == [11, 12]


def test_training_is_refused():
    with pytest.raises(ipusim.Error, match="several programs does not take optimizer"):
        ipusim.compile(joined({"a": layers(1), "b": layers(2)}), optimizer=ipusim.optim.SGD())
