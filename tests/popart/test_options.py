import re
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest

import ipusim.popart as popart
from tests.support.popart import floats, linear, ready, step, weight

PAGE = (Path(__file__).parents[2] / "docs/guides/popart.md").read_text("utf-8")
HEADINGS = {"translated": "Options that act", "idle": "Options without effect"}


def treated(treatment):
    return [
        x.name
        for x in fields(popart.SessionOptions)
        if x.metadata.get("treatment", "translated") == treatment
    ]


@pytest.mark.parametrize("treatment", HEADINGS)
def test_the_docs_list_every_field_where_it_belongs(treatment):
    section = PAGE.partition(f"### {HEADINGS[treatment]}\n")[2].partition("\n#")[0]
    assert set(treated(treatment)) <= set(re.findall(r"`(\w+)", section))


@pytest.mark.parametrize("name", treated("refused"))
def test_a_refused_option_is_named(name):
    b, y, _ = linear(floats(3))
    value = popart.TensorLocationSettings(popart.TensorStorage.OffChip) if "Location" in name else 2
    with pytest.raises(popart.popart_exception, match=f"not supported.*{name}"):
        ready(b, [y], **{name: value})


def test_refusals_inside_other_options():
    b, y, _ = linear(floats(3))
    serialized = popart.SessionOptions().batchSerializationSettings
    serialized.factor = 2
    for given, message in [
        ({"batchSerializationSettings": serialized}, "batchSerializationSettings.factor"),
        ({"convolutionOptions": {"pass": "NONE"}}, "convolutionOptions .* not 'pass'"),
        ({"virtualGraphMode": popart.VirtualGraphMode.ExecutionPhases}, "ExecutionPhases"),
        ({"accumulationFactor": 2}, "enableGradientAccumulation"),
    ]:
        with pytest.raises(popart.popart_exception, match=message):
            ready(b, [y], **given)


def test_a_misspelt_option_is_not_swallowed():
    with pytest.raises(AttributeError):
        popart.SessionOptions().enablePipeline = True


def product(rows=2):
    b = popart.Builder()
    x = b.addInputTensor("FLOAT16", [rows, 512], "x")
    return b, b.aiOnnx.matmul([x, b.addInitializedInputTensor(floats(512, 16).astype(np.float16))])


def test_half_partials_are_faster_unless_a_node_says_otherwise():
    b, y = product(256)

    def cycles(**given):
        return ready(b, [y], **given).profile().cycles.compute

    wide = cycles()
    assert cycles(partialsTypeMatMuls="half") == cycles(matmulOptions={"partialsType": "half"}) < wide
    b.setPartialsType(y, "FLOAT")
    assert cycles(partialsTypeMatMuls="half") == wide


def test_a_product_can_be_serialised():
    b, y = product(1024)
    b.setSerializeMatMul({y}, "input_channels", 4)
    assert "SerialMatMul" in ready(b, [y])._serializeIr(popart.IrSerializationFormat.JSON)


def test_offloaded_state_takes_time_to_fetch():
    b, _, loss = linear(floats(20000))
    on_chip, off_chip = (
        ready(b, [], loss, popart.Adam(), optimizerStateTensorLocationSettings=settings).profile()
        for settings in map(popart.TensorLocationSettings, popart.TensorStorage)
    )
    assert off_chip.cycles.total > on_chip.cycles.total


def test_options_for_merging_and_caching_exist():
    b, _, loss = linear(floats(3))
    collectives = popart.SessionOptions().replicatedCollectivesSettings
    collectives.mergeAllReduceCollectives = True
    session = ready(
        b, [], loss, popart.ConstSGD(1), ipus=2, enableReplicatedGraphs=True, replicatedGraphCount=2,
        mergeVarUpdate=popart.MergeVarUpdateType.AutoTight, enableMergeExchange=False,
        enableVariablesCaching=False, replicatedCollectivesSettings=collectives,
    )  # fmt: skip
    assert (session.replicationFactor, session.accumulationFactor) == (2, 1)
    step(session, {"x": np.ones((2, 3), np.float32)})
    np.testing.assert_allclose(weight(session, "w"), floats(3) - 2)


def checked(write, x, **fields):
    b = popart.Builder()
    y = write(b.aiOnnx, b.addInputTensor(popart.TensorInfo(x), "x"))
    return step(ready(b, [y], **{"enableFloatingPointChecks": True} | fields), {"x": x})[y]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("operator", "x"),
    [
        ("exp", np.float16([20])),
        ("exp", np.float32([100])),
        ("reciprocal", np.float32([0])),
        ("sqrt", np.float32([-1])),
        ("reducesum", np.float16([60000, 60000])),
    ],
)
def test_floating_point_checks_trap_where_no_anchor_shows_it(operator, x, fused):
    def write(onnx, x):
        return onnx.greater([getattr(onnx, operator)([x]), x])

    patterns = popart.Patterns().enablePattern("FuseElementwise", fused)
    assert checked(write, x, enableFloatingPointChecks=False, patterns=patterns).dtype == bool
    with pytest.raises(popart.popart_exception, match=f"(?i){operator}.*floating-point exception"):
        checked(write, x, patterns=patterns)


@pytest.mark.parametrize("mask", [np.float32(-np.inf), np.float32([0, 0, -np.inf])])
def test_floating_point_checks_let_a_mask_pass(mask):
    def write(onnx, x):
        kept = onnx.constant(np.array([True, True, False]))
        return onnx.softmax([onnx.where([kept, x, onnx.constant(mask)])], 0)

    assert checked(write, np.float32([1, 1, 5])).tolist() == [0.5, 0.5, 0]
