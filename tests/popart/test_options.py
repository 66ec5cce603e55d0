import re
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest

import ipusim.popart as popart
from tests.support.popart import floats, linear, ready

PAGE = (Path(__file__).parents[2] / "docs" / "popart.md").read_text("utf-8")
HEADINGS = {"translated": "Options that act", "idle": "Options without effect", "refused": "Refused options"}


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
