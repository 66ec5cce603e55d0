import numpy as np
import pytest

from ipusim import ops
from ipusim.dtypes import FLOAT, HALF
from ipusim.ir import Builder, Data, Type
from ipusim.ops.optimizer import AdamMode
from tests.support.training import Lowered

W, G = np.random.default_rng(0).normal(size=(2, 300))
CONST_DECAY = "N/constWeightDecay: mapInPlace multiply(_1, 0.5)"
TENSOR_DECAY = "N/nonConstWeightDecay: mapInPlace multiply(_1, _2)"
CONST_STEP = ["N/scaledSubtract: scaledAddTo b=-0.25"]
TENSOR_STEP = ["N/neg: map negative(_1)", "N/nonConstScaledSubtract: scaledAddTo b=tensor"]


def variable(b, name, contents, dtype=FLOAT):
    return b.variable(name, Type(dtype, np.shape(contents)), Data.of(np.array(contents, dtype)))


@pytest.mark.parametrize("mode", ["buffers", "tiles"])
@pytest.mark.parametrize("dtype", [FLOAT, HALF])
@pytest.mark.parametrize(("rate_is_tensor", "step"), [(False, CONST_STEP), (True, TENSOR_STEP)])
@pytest.mark.parametrize(
    ("factor", "is_tensor", "decay"),
    [(1.0, False, []), (0.5, False, [CONST_DECAY]), (0.5, True, [TENSOR_DECAY]), (1.0, True, [TENSOR_DECAY])],
)
def test_sgd0_var_update(factor, is_tensor, decay, rate_is_tensor, step, dtype, mode):
    b = Builder(name="N")
    wdsf0 = variable(b, "wdsf0", factor, dtype) if is_tensor else factor
    slr0 = variable(b, "slr0", 0.25) if rate_is_tensor else 0.25
    ops.SGD0VarUpdate.add_to(
        b, variable(b, "w", W, dtype), variable(b, "g", G), output="out", slr0=slr0, wdsf0=wdsf0
    )
    program = Lowered(b.graph)
    assert program.steps() == decay + step
    program.run(mode=mode)
    expected = (W.astype(dtype) * factor).astype(FLOAT) - 0.25 * G.astype(FLOAT)
    assert np.array_equal(program.read("w"), expected.astype(dtype))


def test_bias_corrections_are_not_computed_for_each_element():
    b = Builder(name="N")
    inputs = variable(b, "m", W), variable(b, "v", G * G), variable(b, "step", 2)
    node = ops.AdamUpdater.add_to(
        b, *inputs, output="u", mode=AdamMode.ADAM, b1=variable(b, "b1", 0.5), b2=0.75, eps=0.1
    )
    program = Lowered(b.finish(node.output))
    assert [step.split(":")[0] for step in program.steps() if "expm1" in step] == ["N/scalar"] * 2
    np.testing.assert_allclose(
        program.run()["u"], W / 0.75 / (abs(G) / np.sqrt(1 - 0.75**2) + 0.1), rtol=1e-5
    )
