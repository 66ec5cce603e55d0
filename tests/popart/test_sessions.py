import json
import sys
import warnings

import numpy as np
import onnx
import pytest

import ipusim.popart as popart
from tests.support.popart import device, floats, linear, options, ready, step, weight

W = floats(3, seed=1)
SGD = popart.ConstSGD(0.5)
BATCHING = {
    "batches": 4,
    "ipus": 2,
    "enableGradientAccumulation": True,
    "accumulationFactor": 3,
    "enableReplicatedGraphs": True,
    "replicatedGraphCount": 2,
}


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (["All"], lambda x: x),
        (["FINAL"], lambda x: x[-1, -1]),
        (["sum"], lambda x: x.sum((0, 1))),
        (["EveryN", 2], lambda x: x.reshape(12, 2, 3)[1::2].reshape(2, 3, 2, 3)),
    ],
)
def test_anchors(kind, expected):
    b, _, loss = linear(W)
    x, name = floats(4, 3, 2, 3), popart.reservedGradientPrefix() + "w"
    result = step(ready(b, {name: popart.AnchorReturnType(*kind)}, loss, SGD, **BATCHING), {"x": x.ravel()})
    assert list(result) == [name] and result[name].shape == expected(x).shape
    np.testing.assert_allclose(result[name], expected(x), atol=1e-5)


@pytest.mark.parametrize(("reduction", "terms"), [("Sum", 1), ("Mean", 6)])
@pytest.mark.parametrize("strategy", popart.MeanReductionStrategy)
def test_gradients_are_summed_unless_a_mean_is_asked_for(reduction, terms, strategy):
    b, _, loss = linear(W)
    fields = {
        "accumulationAndReplicationReductionType": popart.ReductionType[reduction],
        "meanAccumulationAndReplicationReductionStrategy": strategy,
    }
    session, x = ready(b, [], loss, SGD, **BATCHING, **fields), floats(24, 3)
    step(session, {"x": x})
    np.testing.assert_allclose(weight(session, "w"), W - 0.5 * x.sum(0) / terms, atol=1e-5)


def test_a_pipeline_trains_as_one_ipu_does():
    b, _, loss = linear(W, ipus=(0, 1))
    fields = BATCHING | {
        "ipus": 4,
        "enablePipelining": True,
        "virtualGraphMode": popart.VirtualGraphMode.Manual,
    }
    session, x = ready(b, [], loss, SGD, **fields), floats(24, 3)
    step(session, {"x": x})
    np.testing.assert_allclose(weight(session, "w"), W - 0.5 * x.sum(0), atol=1e-5)
    assert session.profile().ipus == 2 and session.profile().pipeline_cycles


def test_placement_counts_only_in_manual_mode():
    b, _, loss = linear(W, ipus=(0, 2))
    assert ready(b, [loss]).profile().ipus == 1
    assert ready(b, [loss], ipus=2, virtualGraphMode=popart.VirtualGraphMode.Auto).profile().ipus == 2
    with pytest.raises(popart.popart_exception, match="needs 3 IPUs, but the device has 2"):
        ready(b, [loss], ipus=2, virtualGraphMode=popart.VirtualGraphMode.Manual)


def test_a_single_number_is_a_weight():
    b, _, loss = linear(np.float32([2]))
    session = ready(b, [], loss, SGD)
    step(session, {"x": np.float32([3])})
    assert weight(session, "w") == 0.5


def test_gradients_without_weights():
    b = popart.Builder()
    x, c = b.addInputTensor("FLOAT", [3]), b.aiOnnx.constant(W)
    loss = b.aiGraphcore.identityloss([b.aiOnnx.mul([x, c])], popart.ReductionType.Sum)
    names = [popart.reservedGradientPrefix() + each for each in (x, c)]
    results = step(ready(b, names, loss, SGD), {x: floats(3)})
    np.testing.assert_array_equal(list(results.values()), [W, floats(3)])


def test_a_label_out_of_range_matches_no_class():
    b = popart.Builder()
    p, labels = b.addInputTensor("FLOAT", [2, 2]), b.addInputTensor("INT32", [2])
    loss = b.aiGraphcore.nllloss([p, labels], popart.ReductionType.NoReduction)
    result = step(ready(b, [loss]), {p: np.full((2, 2), 0.5), labels: np.int32([1, 2])})[loss]
    np.testing.assert_allclose(result, -np.log([0.5, 1e-7]), rtol=1e-5)


def test_weights_move_only_when_told_to():
    b, y, _ = linear(W)
    session, ones = ready(b, [y], constantWeights=False), {"x": np.ones(3)}
    session.writeWeights(popart.PyWeightsIO({"w": 2 * W}))
    np.testing.assert_array_equal(step(session, ones)[y], W)
    session.weightsFromHost()
    np.testing.assert_array_equal(step(session, ones)[y], 2 * W)
    session.resetHostWeights(linear(3 * W)[0].getModelProto())
    session.weightsFromHost()
    np.testing.assert_array_equal(step(session, ones)[y], 3 * W)
    with pytest.raises(popart.popart_exception, match="turn constantWeights off"):
        ready(b, [y]).writeWeights(popart.PyWeightsIO({"w": W}))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_saved_model_resumes(tmp_path, dtype):
    b, _, loss = linear(W.astype(dtype))
    first, inputs = ready(b, [], loss, popart.Adam()), {"x": floats(3).astype(dtype)}
    step(first, inputs)
    first.modelToHost(tmp_path / "saved.onnx")
    saved = {each.name: each for each in onnx.load(tmp_path / "saved.onnx").graph.initializer}
    assert set(saved) == {"w", "Accl1___w", "Accl2___w", "Step___w"}
    assert list(saved["Step___w"].float_data) == [1]
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(saved["w"]), weight(first, "w"))
    second = ready(popart.Builder(tmp_path / "saved.onnx"), [], loss, popart.Adam())
    for session in (first, second):
        step(session, {"x": -3 * inputs["x"]})
    np.testing.assert_array_equal(weight(second, "w"), weight(first, "w"))


def test_a_seed_repeats_dropout():
    b = popart.Builder()
    x = b.addInputTensor("FLOAT", [64])
    [y] = b.aiOnnx.dropout([x], 1, 0.5)
    session = ready(b, [y], b.aiGraphcore.identityloss([y]), SGD)

    def mask(seed):
        session.setRandomSeed(seed)
        return step(session, {x: np.ones(64)})[y].tolist()

    assert mask(1) == mask(1) != mask(2)


def test_stochastic_rounding_keeps_small_updates():
    b, _, loss = linear(np.ones(1000, np.float16))
    means = []
    for stochastic in (False, True):
        session = ready(b, [], loss, SGD, enableStochasticRounding=stochastic)
        step(session, {"x": np.full(1000, 2**-12, np.float16)})
        means.append(1 - weight(session, "w").mean(dtype=float))
    assert means == [0, pytest.approx(2**-13, rel=0.2)]


def test_broadcast_inputs_and_callbacks():
    b = popart.Builder()
    settings = popart.InputSettings(popart.ReplicatedStreamMode.Broadcast)
    y = b.aiOnnx.add([b.addInputTensor("FLOAT", [1], settings, "all"), b.addInputTensor("FLOAT", [1], "own")])
    session = ready(b, [y], batches=2, ipus=2, enableReplicatedGraphs=True, replicatedGraphCount=2)
    queues = {"all": iter(np.float32([[10], [20]])), "own": iter(np.float32([[1], [2], [3], [4]]))}
    result = np.zeros((4, 1), np.float32)
    rows = iter(result)
    session.run(popart.PyStepIOCallback(lambda name, _: next(queues[name]), id, lambda _: next(rows), id))
    assert result.ravel().tolist() == [11, 12, 23, 24]


def test_the_ir_has_poparts_names_and_follows_the_patterns():
    b = popart.Builder()
    x, y = (b.aiOnnx.exp([b.addInputTensor("FLOAT", [2, 2])]) for _ in range(2))
    difference = b.aiOnnx.sub([x, y])
    b.setInplacePreferences(difference, {"SubRhsInplace": 100})
    z = b.aiOnnx.transpose([b.aiGraphcore.scale([difference], 3)])

    def types(patterns):
        text = ready(b, [z], patterns=patterns)._serializeIr(popart.IrSerializationFormat.JSON)
        return [op["type"] for op in json.loads(text)["maingraph"]]

    assert types(popart.Patterns(popart.PatternsLevel.Minimal)) == [
        "Exp",
        "Exp",
        "Subtract",
        "Scale",
        "Transpose",
    ]
    assert types(None)[2:] == ["SubtractRhsInplace", "ScaleInplace", "TransposeInplace"]
    b.removeNodeAttribute("__inplace_op_names", difference)
    b.removeNodeAttribute("__inplace_op_priorities", difference)
    assert len(types(popart.Patterns(["FuseElementwise"]))) == 2


def test_only_a_whole_chip_runs_out_of_memory():
    b = popart.Builder()
    y = b.aiOnnx.relu([b.addInputTensor("FLOAT", [2**29])])
    arguments = b.getModelProto(), popart.DataFlow(1, [y])
    popart.InferenceSession(*arguments, device()).prepareDevice()
    session = popart.InferenceSession(*arguments, popart.DeviceManager().acquireAvailableDevice())
    with pytest.raises(popart.OutOfMemoryException, match="of 638,976 bytes") as caught:
        session.prepareDevice()
    assert not session.profile().fits and "Relu" in caught.value.getSummaryReport()


def test_the_cycle_count_is_the_profiles():
    b, y, _ = linear(W)
    session = ready(b, [y], instrumentWithHardwareCycleCounter=True)
    assert session.getCycleCount() == session.profile().cycles.total > 0


def test_calls_out_of_turn_and_wrong_buffers():
    b, y, loss = linear(W)
    checked = options(enableFloatingPointChecks=True)
    arguments = b.getModelProto(), popart.DataFlow(2, [y]), loss, SGD, device()
    session = popart.TrainingSession(*arguments, userOptions=checked)

    def refused(message, inputs, outputs=None):
        with pytest.raises(popart.popart_exception, match=message):
            session.run(popart.PyStepIO(inputs, outputs or session.initAnchorArrays()))

    refused("prepareDevice", {})
    session.prepareDevice()
    refused("weightsFromHost", {})
    session.weightsFromHost()
    refused("no array for the input 'x'", {})
    refused("needs 6 elements, not 3", {"x": W})
    refused("its buffer has 3", {"x": floats(6)}, {y: np.zeros(3)})
    refused("NaN or infinity", {"x": np.full(6, np.nan)})


def test_a_saved_model_keeps_its_automatic_loss_scale(tmp_path):
    b, _, loss = linear(W)
    settings = popart.AutomaticLossScalingSettings(enabled=True, updatePeriod=2)
    optimizer, name = popart.SGD({"lossScaling": (4, False)}), popart.reservedLossScalingPrefix() + "FLOAT"
    scales = []
    for _ in range(4):
        session = ready(b, [], loss, optimizer, automaticLossScalingSettings=settings)
        step(session, {"x": floats(3)})
        session.modelToHost(tmp_path / "saved.onnx")
        b = popart.Builder(tmp_path / "saved.onnx")
        scales.append(weight(session, name))
    assert scales == [4, 8, 8, 16]


def test_halves_are_saved_as_standard_onnx_except_for_an_unchanged_script(tmp_path, monkeypatch):
    b, y, loss = linear(w := floats(4).astype(np.float16))
    b.addOutputTensor(y)
    session, path = ready(b, [], loss, popart.Adam()), tmp_path / "saved.onnx"
    session.modelToHost(path)
    onnx.checker.check_model(path, full_check=True)
    monkeypatch.setitem(sys.modules, "popart", popart)
    session.modelToHost(path)
    saved = onnx.load(path).graph.initializer[0]
    np.testing.assert_array_equal(np.array(saved.int32_data, np.int32).view(np.float16), w)
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(saved), w)


@pytest.mark.parametrize(
    ("mode", "mean", "deviation"), [("Zeros", 0, 0), ("RandomNormal", 0, 1), ("RandomUniform", 0.5, 0.289)]
)
def test_synthetic_inputs_stay_on_the_tiles(mode, mean, deviation):
    b, _, loss = linear(w := floats(5000), ipus=(0, 1))
    fields = BATCHING | {
        "ipus": 4,
        "enablePipelining": True,
        "virtualGraphMode": popart.VirtualGraphMode.Manual,
    }
    session = ready(b, [loss], loss, SGD, syntheticDataMode=popart.SyntheticDataMode[mode], **fields)
    step(session, {})
    x = (w - weight(session, "w")) / (0.5 * 24)
    assert [x.mean(), x.std()] == pytest.approx([mean, deviation], abs=0.03)
    assert session.profile().cycles.host < ready(b, [loss], loss, SGD, **fields).profile().cycles.host


def test_the_automatic_scale_can_be_watched_and_follows_the_optimizers():
    b, _, loss = linear(W)
    first, second = (popart.SGD({"lossScaling": (scale, False)}) for scale in (4, 1))
    settings, inputs = popart.AutomaticLossScalingSettings(enabled=True), {"x": floats(2, 3)}
    session = ready(b, ["finalLossScale"], loss, first, batches=2, automaticLossScalingSettings=settings)
    assert step(session, inputs)["finalLossScale"].tolist() == [4, 8]
    session.updateOptimizerFromHost(second)
    assert step(session, inputs)["finalLossScale"].tolist() == [4, 8]


def test_a_builder_does_not_warn_of_attributes_that_a_session_takes():
    b = popart.Builder()
    x = b.addInputTensor("FLOAT", [4, 4])
    with b.executionPhase(0):
        y = b.aiOnnx.matmul([x, x])
    b.setSerializeMatMul({y}, "input_channels", 2)
    with warnings.catch_warnings(action="error"):
        assert b.getTensorShape(y) == [4, 4]
