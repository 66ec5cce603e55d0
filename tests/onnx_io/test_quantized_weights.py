"""Files whose weights are quantised, against onnxruntime."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import ipusim
from ipusim.compiler.model import Model
from ipusim.compiler.programs import joined
from ipusim.ir import Role
from tests.support.onnx_models import SMALL, assert_same, load, parse, run_onnxruntime

RANDOM = np.random.default_rng(0)
RANGES = {ml_dtypes.int4: (-8, 8), ml_dtypes.uint4: (0, 16), np.int8: (-128, 128), np.uint8: (0, 256)}


def codes(dtype, *shape):
    return RANDOM.integers(*RANGES[dtype], shape).astype(dtype)


def scales(*shape):
    return np.float32(RANDOM.uniform(0.002, 0.01, shape))


def normal(*shape):
    return np.float32(RANDOM.normal(size=shape))


def model_of(text, **initialisers):
    model = parse(text, 21, **{name: x for name, x in initialisers.items() if x is not None})
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def check(model, inputs, tolerance=1e-4, expected=None, **options):
    compiled = ipusim.compile(model, target=SMALL, **options)
    expected = expected or run_onnxruntime(model, inputs)
    for mode in ("buffers", "tiles"):
        assert_same(compiled.run(inputs, mode=mode), expected, tolerance)
    return compiled


def assert_stays_packed(compiled, code_bytes):
    [node] = (node for node in compiled.graph if node.op.type == "QuantizedMatMul")
    assert all(x.role is Role.CONSTANT for x in node.inputs[1:])
    assert node.inputs[1].type.bytes == code_bytes


def n_bits(k, n, bits, block, zeros=None, g_idx=None, bias=None, more="", dtype=np.float32):
    groups = -(-k // block)
    z = {"packed": codes(np.uint8, n * -(-groups * bits // 8)), "float": 1 + normal(n, groups)}.get(zeros)
    optional = {"z": z, "g": g_idx, "bias": bias}
    names = ", ".join('""' if x is None else name for name, x in optional.items())
    kind = "float" if dtype == np.float32 else "float16"
    return model_of(
        f"""({kind}[2, 3, {k}] x) => ({kind}[2, 3, {n}] y) {{
            y = com.microsoft.MatMulNBits<K={k}, N={n}, bits={bits}, block_size={block}{more}>
                (x, w, s, {names})
        }}""",
        w=codes(np.uint8, n, groups, block * bits // 8),
        s=scales(n * groups).astype(dtype),
        **optional,
    )


@pytest.mark.parametrize(
    ("bits", "zeros"), [*((bits, zeros) for bits in (2, 4, 8) for zeros in (None, "packed")), (4, "float")]
)
@pytest.mark.parametrize(("k", "block"), [(96, 32), (70, 16), (512, 256)])
def test_matmul_n_bits(bits, zeros, k, block):
    compiled = check(n_bits(k, 21, bits, block, zeros, bias=normal(21)), {"x": normal(2, 3, k)})
    assert_stays_packed(compiled, 21 * (k + -k % block) * bits // 8)


def test_matmul_n_bits_in_half():
    x = normal(2, 3, 64)
    check(n_bits(64, 40, 4, 32, "packed", dtype=np.float16), {"x": np.float16(x)}, 2e-3)
    compiled = check(n_bits(64, 40, 4, 32, "packed"), {"x": x}, 2e-3, precision="half")
    assert not compiled.profile().setup.kept_in_float


def test_matmul_n_bits_with_rows_out_of_order():
    g_idx = np.int32(RANDOM.permutation(96) // 32)
    assert_stays_packed(check(n_bits(96, 8, 4, 32, "float", g_idx), {"x": normal(2, 3, 96)}), 8 * 48)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bits": 3}, "quantise to 2, 4 or 8"),
        ({"g_idx": np.zeros(64, np.int32)}, "g_idx must give each group"),
        ({"more": ", weight_prepacked=1"}, "without weight_prepacked"),
        ({"bias": normal(3)}, "must have the shape"),
    ],
)
def test_matmul_n_bits_refusals(changes, message):
    with pytest.raises(ipusim.Error, match=message):
        ipusim.compile(n_bits(**{"k": 64, "n": 8, "bits": 4, "block": 32} | changes))


def test_training_leaves_the_scales_of_matmul_n_bits_alone():
    model = n_bits(64, 8, 4, 32, "float", bias=normal(8))
    compiled = ipusim.compile(
        model, target=SMALL, loss=ipusim.MeanSquaredError(), optimizer=ipusim.optim.SGD()
    )
    assert [x.name for x in compiled.graph.values.values() if x.is_trained] == ["bias"]


def dequantized(dtype, shape, axis, block, has_zero, rest, signature):
    parameters = (
        [-(-n // block) if i == axis else n for i, n in enumerate(shape)] if block else [shape[axis or 0]]
    )
    parameters = [] if axis is None else parameters
    return model_of(
        f"""{signature} {{
            w = DequantizeLinear<axis={axis or 0}, block_size={block}>(q, s{", z" * has_zero})
            {rest}
        }}""",
        q=codes(dtype, *shape),
        s=scales(*parameters),
        z=codes(dtype, *parameters) if has_zero else None,
    )


@pytest.mark.parametrize(
    ("dtype", "has_zero"),
    [
        (ml_dtypes.int4, False),
        (ml_dtypes.int4, True),
        (ml_dtypes.uint4, False),
        (np.int8, True),
        (np.uint8, True),
    ],
)
@pytest.mark.parametrize(("axis", "block"), [(None, 0), (0, 0), (1, 0), (0, 16), (1, 16)])
def test_dequantized_matmul(dtype, has_zero, axis, block):
    signature = "(float[3, 160] x) => (float[3, 48] y)"
    model = dequantized(dtype, (160, 48), axis, block, has_zero, "y = MatMul(x, w)", signature)
    compiled = check(model, {"x": normal(3, 160)})
    assert_stays_packed(compiled, 160 * 48 // (1 if dtype in (np.int8, np.uint8) else 2))


@pytest.mark.parametrize(("axis", "block"), [(0, 0), (1, 0), (1, 32), (0, 4), (1, 5), (1, 6), (1, 256)])
def test_dequantized_gemm_with_ragged_groups(axis, block):
    signature = "(float[3, 275] x, float[19] c) => (float[3, 19] y)"
    gemm = "y = Gemm<transB=1, alpha=0.5>(x, w, c)"
    model = dequantized(ml_dtypes.int4, (19, 275), axis, block, True, gemm, signature)
    compiled = check(model, {"x": normal(3, 275), "c": normal(19)})
    assert "QuantizedMatMul" in str(compiled.graph)


def test_a_dequantized_table_that_is_tied_to_the_head_is_stored_once():
    rest = "e = Gather(w, i)  t = Transpose(w)  y = MatMul(e, t)"
    model = dequantized(ml_dtypes.int4, (200, 64), 1, 32, True, rest, "(int64[5] i) => (float[5, 200] y)")
    compiled = check(model, {"i": np.array([0, 199, -3, 7, 7])})
    assert sum(x.type.bytes for x in compiled.graph.with_role(Role.CONSTANT)) < 0.75 * 200 * 64


@pytest.mark.parametrize("block", [0, 32, 256])
@pytest.mark.parametrize("kind", ["MatMulNBits", ml_dtypes.int4, np.uint8])
def test_two_programs_share_one_copy(kind, block):
    if kind == "MatMulNBits":
        model = n_bits(512, 600, 4, block or 16, "packed")
    else:
        signature = "(float[3, 512] x) => (float[3, 600] y)"
        model = dequantized(kind, (512, 600), 0 if block else 1, block, True, "y = MatMul(x, w)", signature)
    both = joined({name: Model.as_marked(load(model)) for name in ("decode", "prefill")})
    graph = ipusim.compile(both, target=SMALL, precision="half").graph
    first, second = (node.inputs[1:] for node in graph if node.op.type == "QuantizedMatMul")
    assert first == second == sorted(graph.with_role(Role.CONSTANT), key=first.index)


def gathered(table, scale, zero, attributes):
    text = f"""(int64[2, 2] i) => (y) {{
        y = com.microsoft.GatherBlockQuantized<block_size=16, {attributes}>
            (q, i, s{", z" * (zero is not None)})
    }}"""
    return model_of(text, q=table, s=scale, z=zero), {"i": np.array([[0, 17], [-1, 4]])}


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize("has_zero", [False, True])
@pytest.mark.parametrize(("axis", "blocked"), [(0, 1), (0, 0), (1, 0), (1, 1)])
def test_gather_block_quantized(dtype, has_zero, axis, blocked):
    shape = (20, 3) if blocked else (2, 35)
    zero = codes(dtype, *shape) if has_zero else None
    check(
        *gathered(codes(dtype, 20, 35), scales(*shape), zero, f"gather_axis={axis}, quantize_axis={blocked}")
    )


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("has_zero", [False, True])
def test_gather_block_quantized_from_bytes(bits, has_zero):
    zero = codes(np.uint8, 20, -(-3 * bits // 8)) if has_zero else None
    check(*gathered(codes(np.uint8, 20, 48 * bits // 8), scales(20, 3), zero, f"bits={bits}"))
