"""The option `weight_bits`."""

import numpy as np
import pytest

import ipusim
from ipusim import ops
from ipusim.compiler.model import Model
from ipusim.dtypes import BFLOAT16
from ipusim.ir import Data, Role
from ipusim.passes.quantize import quantize
from tests.support.onnx_models import SMALL, load, parse

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return np.float32(RANDOM.normal(size=shape))


def on_grid(rows, depth, bits=4):
    """Quantising these rows loses nothing: each group spans all its steps, and a step is a power of two."""
    groups, top = -(-depth // 32), 2**bits - 1
    codes = RANDOM.integers(0, top + 1, (rows, groups, 32))
    codes[..., :2] = 0, top
    steps = 2.0 ** RANDOM.integers(-bits - 3, -bits, (rows, groups, 1))
    return np.float32((codes - RANDOM.integers(0, top, steps.shape)) * steps).reshape(rows, -1)[:, :depth]


def linear(w, rows):
    k, n = w.shape
    return parse(f"(float[{rows}, {k}] x) => (float[{rows}, {n}] y) {{ [fc] y = MatMul(x, w) }}", w=w)


def products(compiled):
    return [node for node in compiled.graph.all_nodes() if isinstance(node.op, ops.QuantizedMatMul)]


def stored_bytes(compiled):
    return sum(x.type.bytes for x in compiled.graph.with_role(Role.CONSTANT))


def check(model, inputs, expected, tolerance=1e-4, **options):
    compiled = ipusim.compile(model, **{"target": SMALL, "weight_bits": 4} | options)
    for mode in ("buffers", "tiles"):
        np.testing.assert_allclose(compiled.run(inputs, mode=mode)["y"], expected, tolerance, tolerance)
    return compiled


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16])
@pytest.mark.parametrize("size", [1e-5, 1, 1e3])
def test_each_weight_is_within_half_a_step(bits, dtype, size):
    w = (normal(6, 70) * size).astype(dtype)
    w[0], w[1], w[2] = 0, abs(w[1]), -size
    codes, scales, zeros = quantize(w, bits, 32, "w")
    codes = np.stack([codes & 15, codes >> 4], -1).reshape(6, 3, 32) if bits == 4 else codes
    steps = np.float64(scales).repeat(32, 1)[:, :70]
    restored = (np.float64(codes) - zeros[..., None]).reshape(6, -1)[:, :70] * steps
    assert (abs(restored - np.float64(w)) <= 0.5001 * steps).all()
    assert (steps <= 2.02 * abs(np.float64(w)).max() / (2**bits - 1) + 2**-24).all()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("rows", "k", "n"), [(1, 256, 300), (70, 100, 33), (3, 10, 9), (200, 64, 5)])
def test_product(bits, rows, k, n):
    w, x = on_grid(n, k, bits).T, normal(rows, k)
    assert len(products(check(linear(w, rows), {"x": x}, x @ w, weight_bits=bits))) == 1


@pytest.mark.parametrize(
    "options",
    [{"memory_proportion": 0}, {"serialize": {"fc": 3}}, {"target": "gc2"}, {"partials": "half"}, {}],
    ids=str,
)
@pytest.mark.parametrize("rows", [1, 40])
def test_plans_in_half(options, rows):
    w, x = on_grid(200, 288).T, normal(rows, 288)
    compiled = check(linear(w, rows), {"x": x}, x @ w, 1e-2, precision="half", **options)
    if "partials" in options:
        np.testing.assert_array_equal(*(compiled.run({"x": x}, mode=m)["y"] for m in ("buffers", "tiles")))
    assert ("serial" in str(compiled.program)) == ("memory_proportion" in options)


def test_a_weight_on_the_left():
    w, x = on_grid(20, 64), normal(3, 64, 5)
    model = parse("(float[3, 64, 5] x) => (float[3, 20, 5] y) { y = MatMul(w, x) }", w=w)
    assert products(check(model, {"x": x}, w @ x))


@pytest.mark.parametrize("options", [{}, {"tensor_parallel": 2}, {"offload_weights": True}], ids=str)
def test_a_tied_embedding_reads_the_codes_of_the_head(options):
    w, i = on_grid(300, 48), np.array([[0, 299, -2]])
    text = "(int64[1, 3] i) => (float[1, 3, 300] y) { e = Gather(w, i)  t = Transpose(w)  y = MatMul(e, t) }"
    assert stored_bytes(check(parse(text, w=w), {"i": i}, w[i] @ w.T, **options)) < w.nbytes / 4


def test_a_weight_in_a_loop():
    w, xs = on_grid(32, 32).T, normal(3, 2, 32)
    model = parse(
        """(float[3, 2, 32] xs) => (float[3, 2, 32] y) {
            y = Scan(xs) <num_scan_inputs = 1, body = step (float[2, 32] x) => (p) { p = MatMul(x, w) }>
        }""",
        w=w,
    )
    assert products(check(model, {"xs": xs}, xs @ w))


def test_keep_float_exempts_a_node():
    text = "(float[2, 64] x) => (float[2, 64] y) { [a] h = MatMul(x, v)  [b] y = MatMul(h, w) }"
    model = parse(text, v=normal(64, 64), w=normal(64, 64))
    compiled = ipusim.compile(model, target=SMALL, weight_bits=8, precision="half", keep_float=["b"])
    assert [node.name for node in products(compiled)] == ["a"]


@pytest.mark.parametrize(
    "model",
    [
        linear(normal(1, 40), 2),
        parse("(float[2, 64] x) => (y) { y = CumSum(x, axis) }", axis=1),
        parse("(float[2, 64] x, float[64, 8] w) => (y) { y = MatMul(x, w) }"),
    ],
)
def test_nothing_to_quantise(model):
    with pytest.warns(ipusim.SimulationWarning, match="weight_bits=4 changes nothing"):
        assert not products(ipusim.compile(model, target=SMALL, weight_bits=4))


def test_a_profile_reads_no_weight_and_holds_none_whole():
    def unreadable():
        raise AssertionError("the weight was read")

    graph = load(linear(np.zeros((1024, 1024), np.float32), 1))
    graph.values["w"].data = Data(unreadable, deferred=True)
    model = Model(graph)
    half, narrow = (ipusim.compile(model, target=SMALL, precision="half", weight_bits=x) for x in (None, 4))
    assert narrow.profile().peak_bytes.max() < 0.4 * half.profile().peak_bytes.max()


def test_the_gradient_passes_through_frozen_weights():
    text = "(float[4, 64] x) => (float[4, 40] y) { h = MatMul(x, v)  y = MatMul(h, w) }"
    v, w, x, wanted = normal(64, 70), on_grid(40, 70).T, normal(4, 64), normal(4, 40)
    options = {
        "loss": ipusim.MeanSquaredError(),
        "optimizer": ipusim.optim.SGD(0.1),
        "frozen": ["w"],
        "weight_bits": 4,
    }
    gradient = x.T @ (2 * (x @ v @ w - wanted) / wanted.size @ w.T)
    for mode in ("buffers", "tiles"):
        compiled = ipusim.compile(parse(text, v=v, w=w), target=SMALL, **options)
        compiled.run({"x": x, "targets": wanted}, mode=mode)
        np.testing.assert_allclose(compiled.read("v"), v - 0.1 * gradient, 1e-4, 1e-5)
    assert sorted(node.op.backward for node in products(compiled)) == [False, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_bits": 3}, "weight_bits must be 8 or 4"),
        ({"precision": "fp8", "target": "c600"}, "leave out weight_bits"),
        (
            {"loss": ipusim.MeanSquaredError(), "optimizer": ipusim.optim.SGD()},
            "only weights that are not trained",
        ),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ipusim.Error, match=message):
        ipusim.compile(linear(normal(64, 8), 2), **{"weight_bits": 4} | options)


def test_a_weight_that_is_no_number_is_refused():
    w = normal(64, 8)
    w[3, 3] = np.nan
    with pytest.raises(ipusim.Error, match="cannot quantise 'w'"):
        ipusim.compile(linear(w, 2), target=SMALL, weight_bits=4).run({"x": normal(2, 64)})


def tiny_llama(**options):
    dims = {"layers": 2, "hidden": 64, "heads": 4, "intermediate": 80, "vocabulary": 131}
    options = {"max_length": 12, "prompt_length": 6, "dims": dims, "target": SMALL} | options
    return ipusim.compile_decoder("example:llama2-7b", **options)


def logits_of(decoder, mode="buffers"):
    return decoder.generate([[5, 9, 2]], 3, return_logits=True, mode=mode)[1]


@pytest.mark.slow
def test_the_programs_of_a_decoder_share_the_codes():
    exact, narrow = (tiny_llama(weight_bits=bits) for bits in (None, 8))
    stored = narrow.executable().graph.with_role(Role.CONSTANT)
    assert sum(x.name.endswith("/codes") for x in stored) == 2 * 7 + 1
    assert "codes/argument" not in str(narrow.executable().program)
    expected = logits_of(exact)
    for mode in ("buffers", "tiles"):
        np.testing.assert_allclose(logits_of(narrow, mode), expected, atol=0.05 * np.std(expected))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"ipus": 2}, {"tensor_parallel": 3}, {"offload_weights": True}], ids=str)
def test_other_options_change_no_code(options):
    plain, other = (tiny_llama(weight_bits=4, **each) for each in ({}, options))
    np.testing.assert_allclose(logits_of(other), logits_of(plain), atol=1e-4)


def test_temporaries_leave_room_for_the_weights():
    """The weights take six tenths of the tiles, so the usual six tenths for a product would not fit."""
    layers = "".join(f"h{i + 1} = MatMul(h{i}, w{i})  " for i in range(5))
    weights = {f"w{i}": np.zeros((1024, 1024), np.float16) for i in range(5)}
    model = parse(f"(float16[128, 1024] h0) => (float16[128, 1024] h5) {{ {layers} }}", **weights)
    assert ipusim.compile(model, target=SMALL, weight_bits=4).profile().fits


@pytest.mark.slow
@pytest.mark.parametrize("shards", [1, 8])
def test_llama_7b_fits_on_eight_ipus(shards):
    options = {"target": "bow", "precision": "half", "weight_bits": 4, "ipus": 8, "tensor_parallel": shards}
    decoder = ipusim.compile_decoder("example:llama2-7b", max_length=1024, prompt_length=128, **options)
    assert decoder.profile().fits
