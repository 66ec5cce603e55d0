"""Weights in streaming memory change no value, leave the tiles, and are paid for byte by byte."""

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper

import ipusim
from ipusim.optim import SGD, Adam, Lamb
from tests.compiler.test_memory_options import ALL, MODES, PIPELINED, language_model, stack, train, trainer
from tests.support.decoders import CHIP, PROMPTS, assert_continues, tiny_decoder
from tests.support.onnx_models import run_onnxruntime
from tests.support.training import assert_weights

pytestmark = pytest.mark.filterwarnings("ignore:the model would not fit")

SMALL = ipusim.Target.load("gc200", tiles=16)
# Every matrix goes in pieces, and idle IPUs help to load them.
CRAMPED = ipusim.Target.load("gc200", tiles=5, tile_bytes=400, streaming_ipu_bytes_per_second=1e5)
LAYER_BYTES = 128 * 128 * 4


def loaded_bytes(profile, kind="remote load"):
    return sum(step.executions * step.host_bytes for step in profile.steps if step.kind == kind)


def stack_profile(layers=8, rows=4, **options):
    return ipusim.compile(stack(layers, 128, rows), **{"target": SMALL} | options).profile()


def with_random_weights(text, **shapes):
    model, random = (
        onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> {text}'),
        np.random.default_rng(0),
    )
    for name, shape in shapes.items():
        model.graph.initializer.append(
            numpy_helper.from_array(random.normal(0, 0.3, shape).astype("f4"), name)
        )
    return model


def assert_runs_as_onnxruntime(model, **options):
    compiled = ipusim.compile(model, offload_weights=True, **options)
    inputs = compiled.sample_inputs()
    for mode in MODES:
        for name, y in run_onnxruntime(model, inputs).items():
            np.testing.assert_allclose(compiled.run(inputs, mode=mode)[name], y, atol=1e-5)
    return compiled


TRAININGS = {
    "sgd": ({"optimizer": SGD(0.1)}, {}),
    "clipped on two IPUs": ({"clip_norm": 0.1, "ipus": 2}, {"target": CRAMPED, "io_tiles": 2}),
    "lamb, accumulated": ({"optimizer": Lamb(0.01, eps=1e-3), "accumulation": 2, "replicas": 2}, ALL),
    "pipelined": (PIPELINED | {"recompute": True}, {"offload_state": True}),
    "scaled and sharded": ({"loss_scaling": "auto", "replicas": 3}, ALL | {"target": CRAMPED, "io_tiles": 2}),
    "tensor parallel": ({"accumulation": 2, "clip_norm": 0.1}, {"tensor_parallel": 2}),
}


@pytest.mark.parametrize(
    "case", [pytest.param(x, marks=[pytest.mark.slow] * (x not in ("sgd", "pipelined"))) for x in TRAININGS]
)
def test_training_gives_the_plain_weights(case):
    shared, own = TRAININGS[case]
    expected = train(trainer(**shared), ["buffers"] * 2)
    assert_weights(train(trainer(**shared | own, offload_weights=True)), expected)


def test_half_weights_round_as_they_do_on_the_tiles():
    plain, moved = (trainer(precision="half", accumulation=2, offload_weights=x) for x in (False, True))
    assert_weights(train(moved, ["buffers"] * 2), train(plain, ["buffers"] * 2), 0)


def test_weights_are_written_read_and_saved(tmp_path):
    plain, moved = (trainer(offload_weights=x) for x in (False, True))
    for model in (plain, moved):
        model.write("w", np.eye(7))
        np.testing.assert_array_equal(model.read("w"), np.eye(7))
        train(model, ["buffers"])
    moved.save(tmp_path / "moved.onnx")
    resumed = trainer(tmp_path / "moved.onnx", offload_weights=True)
    assert_weights(train(resumed, ["buffers"], first_seed=1), train(plain, ["buffers"], first_seed=1))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"ipus": 2, "io_tiles": 2}, {"tensor_parallel": 2}], ids=str)
def test_both_programs_of_a_decoder_load_one_copy(options):
    target = ipusim.Target.load(CHIP, tile_bytes=10_000, streaming_ipu_bytes_per_second=1e7)
    llm = tiny_decoder(target=target, offload_weights=True, **options)
    assert_continues(PROMPTS, *llm.generate(PROMPTS, 2, return_logits=True))


def test_quantised_weights_are_streamed_as_codes_and_cut_into_pieces():
    model = with_random_weights("main (float[2, 64] x) => (float[2, 96] y) { y = MatMul(x, w) }", w=(64, 96))
    plain, moved = (
        ipusim.compile(model, target=CRAMPED, weight_bits=4, offload_weights=x) for x in (False, True)
    )
    inputs = plain.sample_inputs()
    np.testing.assert_allclose(moved.run(inputs, mode="tiles")["y"], plain.run(inputs)["y"], atol=1e-5)
    assert loaded_bytes(moved.profile()) < 64 * 96 * 4 / 5
    assert str(moved.graph).count("= QuantizedMatMul") > 1


def test_each_byte_is_loaded_once_and_lands_where_its_matmul_wants_it():
    plain, moved = stack_profile(disable_passes=["Outline"]), stack_profile(offload_weights=True)
    assert loaded_bytes(moved) == 8 * LAYER_BYTES
    seconds = 8 * (LAYER_BYTES / SMALL.streaming_ipu_bytes_per_second + SMALL.streaming_latency_seconds)
    assert moved.phases["streaming memory"] == pytest.approx(SMALL.cycles(seconds), rel=0.001)
    assert (moved.cycles.compute, moved.cycles.exchange) == (plain.cycles.compute, plain.cycles.exchange)


def test_memory_and_code_do_not_grow_with_depth():
    shallow, deep = (ipusim.compile(stack(n), target=SMALL, offload_weights=True) for n in (12, 48))
    assert str(shallow.program).count("execute") == str(deep.program).count("execute")
    assert deep.profile().peak_bytes.max() - shallow.profile().peak_bytes.max() < LAYER_BYTES / SMALL.tiles


def test_a_layer_is_one_function_of_its_remote_weights():
    dims = {"layers": 6, "hidden": 64, "heads": 4, "intermediate": 96, "vocabulary": 80, "sequence": 4}
    compiled = ipusim.compile("example:llama2-7b", dims=dims, target=SMALL, offload_weights=True)
    assert sum(step.kind == "remote load" for step in compiled.profile().steps) == 6 * 7 + 2
    assert str(compiled.program).count("remote load") <= 2 * 7 + 2


@pytest.mark.parametrize(
    "options", [{}, {"accumulation": 2}, {"clip_norm": 1}, {"accumulation": 2, "clip_norm": 1}], ids=str
)
def test_training_holds_a_few_weights_and_gradients_at_a_time(options):
    options = options | {"optimizer": Adam(), "offload_state": True, "offload_weights": True}
    shallow, deep = (stack_profile(n, 1, loss=ipusim.MeanSquaredError(f"x{n}"), **options) for n in (4, 12))
    assert deep.peak_bytes.max() - shallow.peak_bytes.max() < 2 * LAYER_BYTES / SMALL.tiles


def test_only_the_rows_that_are_looked_up_are_loaded():
    model = with_random_weights(
        "main (int64[3] i) => (float[3, 8] y) { y = Gather(table, i) }", table=(50, 8)
    )
    compiled, table = ipusim.compile(model, target=SMALL, offload_weights=True), model.graph.initializer[0]
    assert loaded_bytes(compiled.profile()) < 4 * 8 * 4
    for mode in MODES:
        rows = compiled.run({"i": [49, -2, 0]}, mode=mode)["y"]
        np.testing.assert_array_equal(rows, numpy_helper.to_array(table)[[49, -2, 0]])
        with pytest.raises(ipusim.Error, match="50"):
            compiled.run({"i": [0, 50, 1]}, mode=mode)


def test_a_projection_larger_than_the_chip_goes_in_pieces():
    options = {"target": SMALL, "offload_weights": True}
    compiled = ipusim.compile(language_model(40_000, 128, 1), **options)
    assert compiled.profile().fits  # 20 MB of table, on 10 MB of tiles


def test_a_convolution_goes_in_pieces():
    text = "main (float[1, 2, 5, 5] x) => (float[1, 7, 3, 3] y) { y = Conv(x, w) }"
    compiled = assert_runs_as_onnxruntime(with_random_weights(text, w=(7, 2, 3, 3)), target=CRAMPED)
    assert str(compiled.graph).count("= Conv") == 3


@pytest.mark.parametrize(("target", "loads"), [(SMALL, 1), (CRAMPED, 3)])
def test_a_loop_loads_its_weight_once_if_it_can_and_a_stack_row_by_row(target, loads):
    text = """main (float[2, 12] x) => (float[2, 12] y) {
        y = Scan(x, layers) <num_scan_inputs = 1, body = step (float[2, 12] h, float[12, 12] own) => (next) {
            p = MatMul(h, own)
            q = MatMul(p, shared)
            next = Tanh(q)
        }>
    }"""
    model = with_random_weights(text, layers=(3, 12, 12), shared=(12, 12))
    profile = assert_runs_as_onnxruntime(model, target=target).profile()
    assert loaded_bytes(profile) == (3 + loads) * 12 * 12 * 4 + 3 * 4
    options = {"target": target, "loss": ipusim.MeanSquaredError("y"), "optimizer": SGD(0.1)}
    plain, moved = (ipusim.compile(model, **options, offload_weights=x) for x in (False, True))
    for each in (plain, moved):
        each.run(plain.sample_inputs(), mode="tiles")
    assert_weights(moved.weights(), plain.weights())


@pytest.mark.parametrize("rows", [4, 64, 256])
def test_io_tiles_hide_the_shorter_of_loading_and_computing(rows):
    options = {"offload_weights": True, "io_tiles": 4, "layers": 24, "rows": rows}
    serial, overlapped = (stack_profile(**options, disable_passes=x) for x in (["Prefetch"], []))
    loading = serial.phases["streaming memory"]
    computing = sum(step.cycles.total for step in serial.steps if step.kind == "compute")
    handing_over = sum(step.cycles.total for step in overlapped.steps if step.kind == "copy")
    hidden = loading - overlapped.phases["streaming memory"]
    assert 0.9 * min(loading, computing) < hidden <= min(loading, computing)
    assert handing_over > 23 * LAYER_BYTES / (4 * SMALL.exchange_bytes_per_cycle)
    in_flight = overlapped.peak_bytes[0, -4:].sum() - serial.peak_bytes[0, -4:].sum()
    assert in_flight == pytest.approx(LAYER_BYTES, rel=0.05)


@pytest.mark.parametrize(
    "options", [{}, {"io_tiles": 2}, {"pipeline": True, "iterations": 64, "io_tiles": 2}], ids=str
)
def test_four_ipus_come_near_their_machines_rate_and_never_pass_it(options):
    target = ipusim.Target.load(SMALL, streaming_ipu_bytes_per_second=7e7, streaming_bytes_per_second=2e8)
    profile = stack_profile(16, target=target, ipus=4, offload_weights=True, **options)
    assert 1 <= profile.seconds / (loaded_bytes(profile) / 2e8) < 1.15


def test_attached_dram_owes_nothing_to_the_host_link():
    def cycles(**constants):
        target = ipusim.Target.load("bow", streaming_latency_seconds=1e-7, **constants)
        return (
            ipusim.compile(stack(2, 2048), target=target, offload_weights=True)
            .profile()
            .phases["streaming memory"]
        )

    dram = {"streaming_bytes_per_second": 1600e9, "streaming_ipu_bytes_per_second": 400e9}
    assert cycles(**dram) == pytest.approx(2 * 2048 * 2048 * 4 / 400e9 * 1.85e9, rel=0.01)
    assert cycles(**dram, host_bytes_per_second=1e6, machine_bytes_per_second=1e6) == cycles(**dram)
    assert cycles(**dram, tiles=16) >= 2 * 2048 * 2048 * 4 / (16 * 4)  # what the tiles can take in


def test_the_profile_blames_streaming_memory(tmp_path):
    stack_profile(offload_weights=True).save(tmp_path)
    profile = ipusim.Profile.load(tmp_path)
    assert profile.bottleneck == "streaming memory"
    assert sum(profile.phases.values()) == profile.cycles.total
    [finding] = [each for each in profile.findings if each.kind == "streaming memory"]
    assert "weights" in finding.title and "--weight-bits" in finding.remedy


def test_a_returned_weight_and_a_small_bias_stay_on_the_tiles():
    graph = trainer(offload_weights=True, anchors=["w"]).graph
    assert [x.name for x in graph.values.values() if x.is_remote] == ["table"]


@pytest.mark.parametrize(
    ("model", "target", "message"),
    [
        (stack(), "c600", "offload_weights needs streaming memory, but c600 has none"),
        (stack(), ipusim.Target.load(SMALL, streaming_bytes=LAYER_BYTES), f"needs {8 * LAYER_BYTES:,} bytes"),
        (
            with_random_weights("main (float[2] x) => (float[2] y) { y = Relu(x) }"),
            SMALL,
            "nothing to work on",
        ),
    ],
)
def test_refusals(model, target, message):
    with pytest.raises(ipusim.Error, match=message):
        ipusim.compile(model, target=target, offload_weights=True)
