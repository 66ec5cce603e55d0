import numpy as np
import onnx
import pytest

import ipusim
import ipusim.popart as popart
from tests.support.onnx_models import run_onnxruntime
from tests.support.popart import floats, linear, ready, step


def test_default_ids():
    b = popart.Builder()
    ids = [b.addInputTensor("FLOAT", [2]), b.addInputTensor(popart.TensorInfo(floats(2)))]
    ids += [b.addInitializedInputTensor(floats(2)), b.aiOnnx.exp(ids[:1], "named"), b.aiOnnx.exp(ids[:1])]
    with b.nameScope("a"), b.nameScope("b"):
        ids += b.aiOnnx.split(ids[:1], 2)
    assert ids == ["input", "input/1", "init_input", "Exp:0", "Exp:0/1", "a/b/Split:0", "a/b/Split:1"]


@pytest.mark.parametrize("opset", range(7, 12))
def test_the_model_is_real_onnx_and_means_what_onnxruntime_says(opset):
    b = popart.Builder(opsets={"ai.onnx": opset})
    x, w = b.addInputTensor("FLOAT", [1, 2, 6, 6]), b.addInitializedInputTensor(floats(4, 2, 3, 3))
    y = b.aiOnnx.conv([x, w], [1, 1], 1, [3, 3], [1, 1, 1, 1], [1, 1])
    y = b.aiOnnx.averagepool([b.aiOnnx.leakyrelu([y], 0.3)], [2, 2], strides=[2, 2])
    y = b.aiOnnx.transpose([b.reshape_const(b.aiOnnx, [y], [4, -1])], [])
    others = [b.addInitializedInputTensor(floats(*shape)) for shape in ((5, 4), (5,))]
    y = b.aiOnnx.reducesum([b.aiOnnx.gemm([y, *others], 0.5, 2.0, 0, 1)], [0], False)
    b.addOutputTensor(y)
    assert (b.getTensorShape(y), b.getTensorDtypeString(y)) == ([5], "float32")
    model, inputs = onnx.load_from_string(b.getModelProto()), {x: floats(1, 2, 6, 6)}
    onnx.checker.check_model(model, full_check=opset > 8)  # earlier, a Constant was meant to be float
    np.testing.assert_allclose(step(ready(b, [y]), inputs)[y], run_onnxruntime(model, inputs)[y], rtol=1e-4)


def test_shapes_follow_each_constant():
    b = popart.Builder()
    x = b.addInputTensor("FLOAT16", [2, 6])
    shapes = [[3, 4], [12], [2, 2, 3]]
    assert [b.getTensorShape(b.reshape_const(b.aiOnnx, [x], shape)) for shape in shapes] == shapes


def test_an_empty_list_of_axes_reduces_nothing():
    b, array = popart.Builder(), floats(2, 3)
    x = b.addInputTensor(popart.TensorInfo(array))
    none, every = b.aiOnnx.reducel1([x], axes=[]), b.aiOnnx.reducel1([x], keepdims=0)
    results = step(ready(b, [none, every]), {x: array})
    np.testing.assert_array_equal(results[none], abs(array), strict=True)
    assert results[every] == pytest.approx(abs(array).sum())


def test_the_first_opset_used_decides():
    b = popart.Builder()
    x = b.aiOnnxOpset11.round([b.addInputTensor("FLOAT", [2])])
    assert b.aiOnnx.version == 11
    with pytest.raises(popart.popart_exception, match="of opset 11"):
        b.aiOnnxOpset9.relu([x])


def test_scopes_and_later_marks_reach_the_file(tmp_path):
    b, y, loss = linear(floats(3), ipus=(1, 0))
    b.virtualGraph(y, 0)
    b.virtualGraph({loss}, 1)
    b.addOutputTensor(loss)
    assert (b.getVirtualGraph(y), b.hasVirtualGraph()) == (0, False)
    b.saveModelProto(tmp_path / "model.onnx")
    model = ipusim.compile(tmp_path / "model.onnx")
    assert model.profile().ipus == 2
    assert model.run({"x": np.ones(3)})[loss] == pytest.approx(floats(3).sum())


def test_a_saved_model_can_be_extended(tmp_path):
    first, y, _ = linear(floats(5000))
    first.saveModelProto(tmp_path / "model.onnx")
    b = popart.Builder(str(tmp_path / "model.onnx"))
    z = b.aiOnnx.mul([y, "w"])
    assert (z, b.getTensorShape(z)) == ("Mul:0/1", [5000])
    np.testing.assert_allclose(step(ready(b, [z]), {"x": np.ones(5000)})[z], floats(5000) ** 2)


@pytest.mark.parametrize("condition", [True, False])
def test_subgraphs(condition):
    b = popart.Builder()
    x, flag = b.addInputTensor("FLOAT", [3]), b.addInputTensor("BOOL", [])
    then, otherwise, callee = (b.createSubgraphBuilder() for _ in range(3))
    for branch, operator in ((then, "exp"), (otherwise, "neg")):
        branch.addInputTensorFromParentGraph(x)
        branch.addOutputTensor(getattr(branch.aiOnnx, operator)([x]))
    callee.addOutputTensor(callee.aiGraphcore.scale([callee.addUntypedInputTensor()], 2))
    [y] = b.aiGraphcore.call(b.aiOnnx.logical_if([flag], 1, otherwise, then), 1, callee)
    result = step(ready(b, [y]), {x: floats(3), flag: np.array(condition)})[y]
    np.testing.assert_allclose(result, 2 * (np.exp if condition else np.negative)(floats(3)), rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b, x: b.aiOnnx.add([x]), "Add takes 2 inputs, not 1"),
        (lambda b, x: b.aiOnnx.relu(["inptu"]), "did you mean 'input'"),
        (lambda b, x: b.getTensorShape(b.aiOnnx.relu([b.aiOnnx.matmul([x, x])])), "MatMul"),
        (lambda b, x: b.virtualGraph(x, 0), "no node of this builder makes 'input'"),
        (lambda b, x: b.excludePatterns(b.aiOnnx.relu([x]), ["InPlaec"]), "did you mean 'InPlace'"),
        (lambda b, x: b.setPartialsType(b.aiOnnx.relu([x]), "HALF"), "this node is a Relu"),
        (lambda b, x: b.addInputTensor("REAL", [2]), "unknown data type"),
        (lambda b, x: popart.Builder(opsets={"ai.onnx": 13}), "6 to 11, not 13"),
        (lambda b, x: popart.Builder(b"not a model"), "not an ONNX model"),
    ],
)
def test_refusals(call, message):
    b = popart.Builder()
    with pytest.raises(popart.popart_exception, match=message):
        call(b, b.addInputTensor("FLOAT", [2, 3]))


@pytest.mark.parametrize("keywords", [{}, {"axes": 0}, {"axis": "first"}])
def test_wrong_arguments_are_type_errors(keywords):
    b = popart.Builder()
    with pytest.raises(TypeError, match="axis"):
        b.aiOnnx.concat([b.addInputTensor("FLOAT", [2])], **keywords)
