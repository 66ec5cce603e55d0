import numpy as np
import pytest

import ipusim
from ipusim.compiler.numerics import check_numerics
from tests.support import faults

SMALL = ipusim.Target.load("gc200", tiles=4)
X = {"x": np.array([[1, 2, 300, 4], [0, -1, -2, 0.5]], np.float32)}
AS_WRITTEN = ["Simplify", "Recognize"]


def check(model, inputs=X, **options):
    return check_numerics(model, inputs, **{"target": SMALL} | options)


@pytest.mark.parametrize(
    ("cube", "op", "value"), [("Pow", "gelu/cube", 300**3), ("Mul", "gelu/square", 300**2)]
)
@pytest.mark.parametrize("overflow", ["nan", "saturate", "inf"])
def test_300_cubed_in_a_gelu(cube, op, value, overflow):
    [found] = check(faults.spelt_out_gelu(cube), overflow=overflow).overflows
    assert (found.op, found.type, found.index, found.count, found.expected) == (op, cube, (0, 2), 1, value)
    np.testing.assert_equal(found.got, {"nan": np.nan, "saturate": 65504, "inf": np.inf}[overflow])
    assert found.hidden_by == "GeluTanh 'y'" and f"--keep-float={op} " in found.finding.remedy


def test_keeping_the_named_nodes_in_float_cures_it():
    model = faults.spelt_out_gelu()
    [found] = check(model, disable_passes=["Recognize"]).overflows
    assert (found.op, found.expected, found.hidden_by) == ("gelu/cube", 300**3, None)

    def run(**options):
        return ipusim.compile(
            model, target=SMALL, precision="half", disable_passes=AS_WRITTEN, **options
        ).run(X)["y"]

    assert np.isnan(run()[0, 2])
    for kept in (found.keep_float, ["gelu/*"]):
        assert not check(model, keep_float=kept).overflows
        np.testing.assert_allclose(
            run(keep_float=kept), ipusim.compile(model, target=SMALL).run(X)["y"], 5e-3, 1e-3
        )
    [later] = check(model, keep_float="gelu/cube").overflows
    assert (later.op, later.expected) == ("gelu/scaled", 300**3)
    with pytest.raises(ipusim.Error, match="did you mean 'gelu/cube'"):
        ipusim.compile(model, precision="half", keep_float="gelu/cub", disable_passes=AS_WRITTEN)


def test_the_first_of_several_is_named():
    nodes = [
        ("fine", "Relu", ["x"]),
        ("big", "MatMul", ["fine", "w"]),
        ("turned", "Transpose", ["big"]),
        ("root", "Sqrt", ["turned"]),
        ("later", "Exp", ["root"]),
    ]
    [found] = check(faults.model(nodes, {"x": [2, 4]}, w=np.full((4, 3), 250.0))).overflows
    assert (found.op, found.expected, found.count, found.keep_float) == (
        "big",
        307 * 250,
        3,
        ("big", "turned", "root"),
    )


def test_inputs_out_of_range_and_nans_that_float_has_too():
    model = faults.model([("log", "Log", ["x"])], {"x": [2]})
    [found] = check(model, {"x": [1e6, 1]}).overflows
    assert (found.op, found.type, found.keep_float) == ("x", "Input", ("log",))
    assert not check(model, {"x": [1e6, 1]}, keep_float="log").overflows
    assert check(model, {"x": [-1, 1]}).findings[0].title == "Log 'log' gives NaN in float too"
    assert (
        check(faults.model([("exp", "Exp", ["x"])], {"x": [2]}), {"x": [1, 300]}).findings[0].title
        == "Exp 'exp' is infinite in float too"
    )


def test_a_mask_is_no_overflow():
    nodes = [("masked", "Add", ["x", "mask"]), ("y", "Softmax", ["masked"])]
    report = check(faults.model(nodes, {"x": [2, 4]}, mask=[0, 0, np.finfo(np.float32).min, 0]))
    assert not report.overflows and all(each.error < 1e-2 for each in report.inaccuracies)


def test_lost_accuracy_and_flushes():
    nodes = [("shifted", "Add", ["x", "big"]), ("cancels", "Sub", ["shifted", "also"])]
    x = np.random.default_rng(0).uniform(1, 2, 64).astype(np.float32)
    model = faults.model(nodes, {"x": [64]}, big=np.full(64, 500.0), also=np.full(64, 500.0))
    worst = check(model, {"x": x}).inaccuracies[0]
    exact, rounded = (x + 500) - 500, (x.astype(np.float16) + np.float16(500)) - np.float16(500)
    assert worst.op == "cancels"
    assert worst.error == pytest.approx(np.linalg.norm(rounded - exact) / np.linalg.norm(exact), rel=1e-3)
    model = faults.model([("tiny", "Mul", ["x", "x"]), ("y", "Tanh", ["tiny"])], {"x": [4]})
    flush = check(model, {"x": [1e-4, 1, 0, 2]}).flushes[0]
    assert (flush.op, flush.count, flush.share) == ("tiny", 1, 1 / 3)


def test_fp8():
    model, options = (
        faults.mlp([4, 32, 8], 2),
        {"target": ipusim.Target.load("c600", tiles=4), "precision": "fp8"},
    )
    [found] = check(model, **options).overflows
    assert (found.op, found.dtype, found.expected, found.largest) == ("layer0/fc", "FP8", 300, 240)
    report = check(model, keep_float=found.keep_float, **options)
    assert not report.overflows and report.inaccuracies[0].op == "layer1/fc"
    assert 0.005 < max(each.error for each in report.inaccuracies) < 0.2


def test_a_gradient_that_overflows_in_a_pipeline():
    options = {"loss": ipusim.MeanSquaredError(), "optimizer": ipusim.optim.SGD(lr=0.1), "accumulation": 4}
    options |= {"ipus": 2, "pipeline": True}
    assert not check(faults.mlp([8] * 3, 2), None, **options).overflows
    inputs = {"x": np.ones((4, 2, 8)), "targets": np.full((4, 2, 8), 40)}
    [found] = check(faults.mlp([8] * 3, 2), inputs, loss_scaling=2**15, **options).overflows
    assert abs(found.expected) > 65504 and "--loss-scaling" in found.finding.remedy


def test_float_is_refused():
    with pytest.raises(ipusim.Error, match="compares half or fp8 with float"):
        check(faults.spelt_out_gelu(), precision="float")
