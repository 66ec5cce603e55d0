import numpy as np
import pytest

from ipusim import ops
from ipusim.dtypes import FLOAT, HALF
from ipusim.ir import Builder, Data, Type
from tests.support.training import Lowered, add_with_scalars

W, U = np.random.default_rng(0).normal(size=(2, 20, 30))
NEGATE = "map: map negative(_1)"
FACTOR = "map: map add(1, multiply(_1, _2))"
BOTH = [NEGATE, FACTOR, "N/_t_t: aXPlusbY a=tensor b=tensor"]


def lowered(lr, wd, lr_in_updater=False, w=W, u=U, dtypes=(FLOAT, FLOAT), guard=None):
    """A scalar in a list is a tensor."""
    b = Builder(name="N")

    def variable(name, contents, dtype=FLOAT):
        return b.variable(name, Type(dtype, np.shape(contents)), Data.of(np.array(contents, dtype)))

    scalars = {
        name: variable(name, x[0]) if isinstance(x, list) else x for name, x in (("lr", lr), ("wd", wd))
    }
    inputs = variable("w", w, dtypes[0]), variable("u", u, dtypes[1])
    guard = None if guard is None else variable("guard", guard, np.dtype(bool))
    node = add_with_scalars(
        b, ops.ScaledVarUpdate, *inputs, guard=guard, lr_in_updater=lr_in_updater, **scalars
    )
    return Lowered(b.finish(node.output))


@pytest.mark.parametrize("mode", ["buffers", "tiles"])
@pytest.mark.parametrize(
    ("lr_in_updater", "lr", "wd", "steps", "a", "b"),
    [
        (False, 0.5, 0.0, ["N/_c_0: scaledAddTo b=-0.5"], 1, -0.5),
        (False, 0.5, 0.25, ["N/_c_c: aXPlusbY a=0.875 b=-0.5"], 0.875, -0.5),
        (False, [0.5], 0.0, [NEGATE, "N/_t_0: scaledAddTo b=tensor"], 1, -0.5),
        (False, [0.5], 0.25, BOTH, 0.875, -0.5),
        (False, 0.5, [0.25], BOTH, 0.875, -0.5),
        (False, [0.5], [0.25], BOTH, 0.875, -0.5),
        (False, 0.5, [0.0], BOTH, 1, -0.5),
        (True, 0.5, 0.0, ["N/__0: mapInPlace subtract(_1, _2)"], 1, -1),
        (True, 0.5, 0.25, ["N/__c: aXPlusbY a=0.75 b=-1"], 0.75, -1),
        (True, 0.5, [0.25], ["N/__t: mapInPlace subtract(multiply(_1, subtract(1, _3)), _2)"], 0.75, -1),
    ],
)
def test_rows(lr_in_updater, lr, wd, steps, a, b, mode):
    """The second run shows that the weight was written in place, and the scalars were not."""
    program = lowered(lr, wd, lr_in_updater)
    assert program.steps() == steps
    once = a * W + b * U
    np.testing.assert_allclose(program.run(mode=mode)["out"], once, atol=1e-6)
    program.run(mode=mode)
    np.testing.assert_allclose(program.read("w"), a * once + b * U, atol=1e-6)
    assert program.g.tensors[program.graph.value("out")] is program.g.tensors[program.graph.value("w")]


@pytest.mark.parametrize(("made", "partner"), [("wd", "lr"), ("lr", "wd")])
def test_a_constant_is_made_like_its_partner(made, partner):
    b = Builder(name="N")
    scalar = b.variable(partner, Type(FLOAT, ()), Data.of(np.float32(0.5)))
    w, u = (b.variable(name, Type(FLOAT, (4,)), Data.of(np.ones(4, FLOAT))) for name in "wu")
    add_with_scalars(b, ops.ScaledVarUpdate, w, u, **{made: 0.25, partner: scalar})
    program = Lowered(b.graph, mapped=[(scalar, 5)])
    variables = {each.name: each for each in program.g.variables}
    constant, other = variables[made], variables[partner]
    assert constant.constant
    assert (constant.dtype, constant.shape, constant.layout) == (other.dtype, other.shape, other.layout)
    assert constant.layout.tiles.item() == 5
    assert program.steps() == BOTH
    program.run(mode="tiles")
    assert program.read("w").tolist() == [0.875 - (0.5 if partner == "lr" else 0.25)] * 4


@pytest.mark.parametrize("dtypes", [(HALF, FLOAT), (FLOAT, HALF)])
@pytest.mark.parametrize(("lr_in_updater", "name", "w"), [(False, "_t_t", [6, 12]), (True, "__t", [4, 8])])
def test_the_updater_is_cast_to_the_dtype_of_the_weight(lr_in_updater, name, w, dtypes):
    program = lowered(0.5, [0.25], lr_in_updater, [8, 16], [2, 4], dtypes)
    assert program.steps()[0] == "N/_castupdater: cast"
    assert program.steps()[-1].startswith(f"N/{name}: ")
    out = program.run()["out"]
    assert (out.dtype, out.tolist()) == (dtypes[0], w)


def test_a_float_updater_is_rounded_to_half_before_the_rate_scales_it():
    program = lowered(2.0**20, 0.0, w=[1, 1], u=[2.0**-26, 2.0**-22], dtypes=(HALF, FLOAT))
    assert program.steps() == ["N/_castupdater: cast", "N/_c_0: scaledAddTo b=-1.04858e+06"]
    assert program.run()["out"].tolist() == [1, 0.75]


@pytest.mark.parametrize(
    ("lr_in_updater", "wd", "decays"),
    [(True, [2.0**-12], False), (True, 2.0**-12, True), (False, [2.0**-12], True)],
)
def test_only_the_tensor_row_with_lr_in_the_updater_forms_its_decay_in_half(lr_in_updater, wd, decays):
    program = lowered([1.0] if not lr_in_updater else 1.0, wd, lr_in_updater, [1, 1], [1, 1], (HALF, HALF))
    assert program.run()["out"].tolist() == [-(2.0**-12) * decays] * 2


@pytest.mark.parametrize("guard", [False, True])
def test_a_guard(guard):
    np.testing.assert_allclose(lowered(0.5, 0.0, guard=guard).run()["out"], W - 0.5 * U * guard, atol=1e-6)
