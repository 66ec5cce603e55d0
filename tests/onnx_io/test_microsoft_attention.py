import numpy as np
import pytest
from onnx import TensorProto, helper

import ipusim
from tests.onnx_io.test_microsoft_layers import check, fused, normal
from tests.support.interpreter import interpret
from tests.support.onnx_models import SMALL, assert_same, load, run_onnxruntime

GQA, MHA = "GroupQueryAttention", "MultiHeadAttention"
HEADS = {"num_heads": 4, "kv_num_heads": 2}
TABLES = [normal(12, 8), normal(12, 8)]


def int32(*numbers):
    return np.array(numbers, np.int32)


def grouped(sequence, past, lengths, total=None, packed=False, dtype=np.float32):
    """The first seven operands. The total is an initialiser."""
    batch = len(lengths)
    new = [normal(batch, sequence, width, dtype=dtype) for width in ([128] if packed else [64, 32, 32])]
    held = [None if past is None else normal(batch, 2, past, 16, dtype=dtype) for _ in "kv"]
    return [*new, *[None] * (3 - len(new)), *held, int32(*lengths) - 1, np.int32(total or max(lengths))]


STEPS = {
    "prompt": (5, None, [5, 5]),
    "empty past": (5, 0, [5, 5]),
    "token": (1, 6, [7, 7]),
    "ragged token": (1, 6, [3, 7]),
    "chunk": (3, 4, [7]),
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"scale": 0.4, "softcap": 2.0},
        {"local_window_size": 3},
        {"do_rotary": 1},
        {"do_rotary": 1, "rotary_interleaved": 1},
        {"smooth_softmax": 1},
        {"causal": 0},
    ],
    ids=str,
)
def test_group_query_attention(step, attributes):
    operands = grouped(*STEPS[step], packed="rotary_interleaved" in attributes)
    check(GQA, operands + TABLES * ("do_rotary" in attributes), outputs=3, **HEADS, **attributes)


@pytest.mark.parametrize("step", STEPS)
def test_positions_bias_and_sinks(step):
    sequence, _, lengths = STEPS[step]
    positions = np.arange(len(lengths) * sequence)[::-1].reshape(-1, sequence) % 7
    rest = [positions.copy(), normal(1, 4, sequence, max(lengths)), normal(4)]
    check(GQA, grouped(*STEPS[step]) + TABLES + rest, outputs=3, do_rotary=1, softcap=3.0, **HEADS)


def test_part_of_a_head_turns():
    operands = [normal(1, 3, 128), *grouped(3, None, [3])[1:]]
    operands[1:3] = normal(1, 3, 64), normal(1, 3, 64)
    check(GQA, operands + TABLES, outputs=3, do_rotary=1, **HEADS)


@pytest.mark.parametrize(
    ("sequence", "past", "lengths", "new"),
    [(5, 0, [2, 5], None), (5, 9, [5, 3], None), (1, 9, [6, 2], None), (3, 9, [6, 4], [3, 1])],
)
def test_padded_rows_and_a_shared_cache_agree_where_they_are_defined(sequence, past, lengths, new):
    operands = grouped(sequence, past, lengths) + TABLES + ([*[None] * 7, int32(*new)] if new else [])
    model, inputs = fused(GQA, operands, outputs=3, do_rotary=1, local_window_size=4, **HEADS)
    expected = run_onnxruntime(model, inputs)
    for mode in ("buffers", "tiles"):
        actual = ipusim.compile(model, target=SMALL).run(inputs, mode=mode)
        assert [y.shape for y in actual.values()] == [y.shape for y in expected.values()]
        for row, (length, count) in enumerate(zip(lengths, new or lengths, strict=True)):
            for name, defined in [
                ("y0", np.s_[:count]),
                ("y1", np.s_[:, :length]),
                ("y2", np.s_[:, :length]),
            ]:
                np.testing.assert_allclose(
                    actual[name][row][defined], expected[name][row][defined], 1e-4, 1e-5
                )


def test_halves():
    check(GQA, grouped(1, 6, [3, 7], dtype=np.float16), 5e-3, outputs=3, **HEADS)


def fed_total(past, lengths):
    *operands, total = grouped(1, past, lengths)
    return fused(GQA, [*operands, np.array(total)], outputs=3, **HEADS)


def test_with_a_total_that_is_fed_the_cache_grows():
    model, inputs = fed_total(6, [7, 4])
    compiled = ipusim.compile(model, target=SMALL)
    assert_same(compiled.run(inputs), run_onnxruntime(model, inputs))
    shorter = inputs | {"x5": int32(3, 1), "x6": np.array(4, np.int32)}
    (y, k, v), expected = compiled.run(shorter).values(), run_onnxruntime(model, shorter)
    assert_same({"y0": y, "y1": k[:, :, :6], "y2": v[:, :, :6]}, expected)
    with pytest.raises(ipusim.Error, match="total_sequence_length"):
        compiled.run(inputs | {"x6": 8})


def test_a_cache_keeps_the_length_that_the_file_declares():
    model, _ = fed_total(6, [1, 1])
    for x in (model.graph.input[3], model.graph.output[1]):
        x.CopyFrom(helper.make_tensor_value_info(x.name, TensorProto.FLOAT, [2, 2, "most", 16]))
    assert load(model, dims={"most": 6}).outputs["y2"].shape == (2, 2, 6, 16)


def test_a_cache_that_is_state_is_written_in_place():
    model, inputs = fed_total(6, [1, 1])
    compiled = ipusim.compile(model, target=SMALL, state={"x3": "y1", "x4": "y2"})
    cache = {name: np.zeros_like(inputs[name]) for name in ("x3", "x4")}
    for step in range(3):
        feeds = {name: normal(*inputs[name].shape) for name in ("x0", "x1", "x2")}
        feeds |= {"x5": int32(step, step), "x6": np.array(step + 1, np.int32)}
        y, cache["x3"], cache["x4"] = run_onnxruntime(model, feeds | cache).values()
        assert_same(compiled.run(feeds), {"y0": y})
    assert not [node for node in compiled.graph if node.op.type in ("Assign", "Snapshot")]


Q, K, V = normal(2, 3, 8), normal(2, 5, 8), normal(2, 5, 12)
SELF, PAST = [Q, normal(2, 3, 8), normal(2, 3, 8)], [normal(2, 2, 4, 4), normal(2, 2, 4, 4)]


def flags(*shape):
    return (normal(*shape) > -0.5).astype(np.int32)


@pytest.mark.parametrize(
    ("operands", "attributes"),
    [
        ([Q, K, V], {}),
        ([Q, K, V, normal(28)], {"scale": 0.2}),
        ([Q, K, V, None, int32(2, 5)], {}),
        ([Q, K, V, None, flags(2, 5)], {"mask_filter_value": -2.0}),
        ([Q, K, V, None, flags(2, 3, 5), normal(1, 2, 3, 5)], {}),
        ([Q, *PAST, normal(24)], {}),
        (SELF, {"unidirectional": 1, "outputs": 3}),
        ([*SELF, normal(24), flags(2, 7), normal(2, 1, 3, 7), *PAST], {"outputs": 3}),
        ([*SELF, None, None, None, *PAST], {"unidirectional": 1, "outputs": 3}),
    ],
)
def test_multi_head_attention(operands, attributes):
    check(MHA, operands, num_heads=2, **attributes)


@pytest.mark.parametrize("parts", [2, 3])
def test_packed_heads_are_the_separate_ones(parts):
    """onnxruntime has no CPU kernel for them."""
    packed = np.stack([x.reshape(2, 3, 2, 4) for x in SELF[-parts:]], axis=3)
    model, inputs = fused(MHA, [*SELF[:-parts], packed], num_heads=2)
    assert_same(interpret(load(model), inputs), run_onnxruntime(*fused(MHA, SELF, num_heads=2)))


PROJECTION = [normal(2, 3, 6), normal(6, 24), normal(24)]


@pytest.mark.parametrize(
    ("operands", "attributes"),
    [
        (PROJECTION, {}),
        (PROJECTION, {"qkv_hidden_sizes": [6, 6, 12], "scale": 0.1}),
        (PROJECTION, {"unidirectional": 1, "outputs": 2}),
        ([*PROJECTION, int32(2, 3)], {}),
        ([*PROJECTION, int32(3, 2, 1, 0)], {"mask_filter_value": -3.0}),
        ([*PROJECTION, flags(2, 3, 3), None, normal(2, 2, 3, 3)], {}),
        (
            [*PROJECTION, flags(2, 7) | int32(1, 0, 0, 0, 0, 0, 0), np.stack(PAST)],
            {"unidirectional": 1, "outputs": 2},
        ),
    ],
)
def test_attention(operands, attributes):
    check("Attention", operands, 1e-4, num_heads=2, **attributes)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("positions", [np.array([4]), np.array([[3, 1, 11], [0, 0, 7]])])
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [((2, 3, 32), {}), ((2, 2, 3, 16), {}), ((2, 3, 48), {"num_heads": 2, "rotary_embedding_dim": 16})],
)
def test_rotary_embedding(shape, attributes, positions, interleaved):
    check("RotaryEmbedding", [normal(*shape), positions, *TABLES], interleaved=interleaved, **attributes)


@pytest.mark.parametrize(
    ("operator", "operands", "attributes", "message"),
    [
        (GQA, grouped(1, 2, [3]), {**HEADS, "k_quant_type": "PER_TENSOR"}, "k_quant_type is not supported"),
        (GQA, grouped(1, 2, [3]), {**HEADS, "sliding_window_cache": 1}, "sliding_window_cache is not"),
        (GQA, grouped(1, 2, [3]), {**HEADS, "do_rotary": 1}, "needs the tables"),
        (GQA, grouped(1, 2, [3]), {"num_heads": 4, "kv_num_heads": 3}, "cannot share"),
        (GQA, grouped(1, 2, [3])[:5], HEADS, "needs seqlens_k"),
        (MHA, [*SELF, None, None, None, *PAST, int32(2)], {"num_heads": 2}, "past_sequence_length is not"),
        (MHA, [*SELF, None, flags(8)], {"num_heads": 2}, "a mask of"),
        (MHA, SELF, {"num_heads": 2, "outputs": 4}, "output 3"),
        (MHA, [Q, K, V], {"num_heads": 2, "unidirectional": 1}, "as many new keys"),
        (MHA, SELF, {"num_heads": 3}, "do not make 3 heads"),
        ("Attention", PROJECTION, {"num_heads": 2, "do_rotary": 1}, "do_rotary is not supported"),
        ("RotaryEmbedding", [normal(2, 3, 32), [0], *TABLES], {"scale": 2.0}, "scale is not supported"),
        ("RotaryEmbedding", [normal(2, 1, 3, 8), [0], *TABLES], {}, "cannot turn"),
    ],
)
def test_refusals(operator, operands, attributes, message):
    with pytest.raises(ipusim.Error, match=message):
        load(fused(operator, operands, **attributes)[0])
