import re

import numpy as np
import pytest

from ipusim import ops
from ipusim.dtypes import FLOAT, HALF
from ipusim.ir import Builder, Data, Type
from ipusim.optim import Adam, Tunable
from tests.support.optimizers import driven
from tests.support.training import Lowered, add_with_scalars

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
    add_with_scalars(
        b, ops.SGD0VarUpdate, variable(b, "w", W, dtype), variable(b, "g", G), slr0=slr0, wdsf0=wdsf0
    )
    program = Lowered(b.graph)
    assert program.steps() == decay + step
    program.run(mode=mode)
    expected = (W.astype(dtype) * factor).astype(FLOAT) - 0.25 * G.astype(FLOAT)
    assert np.array_equal(program.read("w"), expected.astype(dtype))


def test_bias_corrections_are_not_computed_for_each_element():
    steps = re.findall(r"execute (.*?): .*expm1", str(driven(Adam(betas=(Tunable(0.5), 0.75)), W).program))
    assert steps == ["w_adamupdater/scalar"] * 2
