import numpy as np
import pytest

import ipusim
from ipusim import ops
from ipusim.dtypes import FLOAT, HALF
from ipusim.ir import Builder, Type
from ipusim.ops.attention import attention
from tests.support.interpreter import interpret
from tests.support.onnx_models import assert_same, cleaned, parse, random_inputs

REPEAT = [ops.Reshape((2, 2, 1, 32, 4)), ops.Broadcast((2, 2, 3, 32, 4)), ops.Reshape((2, 6, 32, 4))]
SWAP = ops.Transpose((0, 1, 3, 2))


def scores(chain, cache_shape=(2, 2, 32, 4), query_shape=(2, 6, 1, 4)):
    """A number in the chain scales."""
    b = Builder()
    query, key = b.input("query", Type(FLOAT, query_shape)), b.input("cache", Type(FLOAT, cache_shape))
    for op in chain:
        key = b(ops.Mul(), key, op) if isinstance(op, float) else b(op, key)
    graph = b.finish(b(ops.MatMul(), query, key))
    inputs = random_inputs(graph)
    expected = interpret(graph, inputs)
    assert_same(interpret(cleaned(graph), inputs), expected, 1e-5)
    return graph


def touches_cache_once(graph, size):
    largest = [(node, max(x.type.size for x in node.inputs)) for node in graph if not node.op.is_view]
    return all(read < size or (read == size and node.op == ops.MatMul()) for node, read in largest)


@pytest.mark.parametrize(
    "chain",
    [
        [*REPEAT, SWAP],
        [*REPEAT, SWAP, 0.3],
        [*REPEAT, -0.3, SWAP],
        [0.3, *REPEAT, SWAP],
        [*REPEAT, SWAP, 7.0],
        [*REPEAT, ops.Reshape((12, 32, 4)), ops.Transpose((0, 2, 1)), ops.Reshape((2, 6, 4, 32)), 0.5],
    ],
)
def test_only_the_matmul_touches_the_cache(chain):
    assert touches_cache_once(scores(chain), 512)


def test_heads_repeated_before_they_are_moved_to_the_front():
    repeat = [ops.Reshape((2, 32, 2, 1, 4)), ops.Broadcast((2, 32, 2, 3, 4)), ops.Reshape((2, 32, 6, 4))]
    assert touches_cache_once(scores([*repeat, ops.Transpose((0, 2, 3, 1))], (2, 32, 2, 4)), 512)


def test_one_head_for_all():
    assert touches_cache_once(scores([ops.Broadcast((2, 6, 32, 4)), SWAP], (2, 1, 32, 4)), 256)


@pytest.mark.parametrize(
    "chain",
    [
        [ops.Reshape((2, 1, 2, 32, 4)), ops.Broadcast((2, 3, 2, 32, 4)), ops.Reshape((2, 6, 32, 4)), SWAP],
        [*REPEAT[:2], ops.Reshape((2, 6, 4, 32))],
        [*REPEAT[:2], ops.Reshape((2, 32, 6, 4)), ops.Transpose((0, 2, 3, 1))],
    ],
)
def test_other_repeats_keep_their_values(chain):
    assert any(node.op == ops.MatMul() for node in scores(chain))


def test_a_moved_scale_keeps_halves_in_range():
    b = Builder()
    query, key = b.input("query", Type(HALF, (1, 64))), b.input("key", Type(HALF, (64, 8)))
    graph = cleaned(b.finish(b(ops.MatMul(), b(ops.Mul(), query, 0.25), b(ops.Mul(), key, 0.25))))
    [y] = interpret(graph, {"query": np.full((1, 64), 64, HALF), "key": np.full((64, 8), 64, HALF)}).values()
    assert touches_cache_once(graph, 512)
    assert (y == 16384).all()


@pytest.mark.parametrize("opset", [23, 24])
def test_the_attention_operator(opset):
    model = parse(
        """(float[1, 6, 1, 8] q, float[1, 2, 64, 8] k, float[1, 2, 64, 8] v, bool[1, 64] m) => (y) {
            y = Attention(q, k, v, m)
        }""",
        opset,
    )
    assert touches_cache_once(ipusim.compile(model).graph, 1024)


@pytest.mark.parametrize(("scale", "softcap"), [(None, 0), (3.0, 0), (1e-4, 0), (None, 0.5)])
def test_the_builder_against_numpy(scale, softcap):
    b = Builder()
    shapes = {"q": (2, 6, 3, 4), "k": (2, 2, 5, 4), "v": (2, 2, 5, 7), "bias": (6, 1, 5)}
    q, k, v, bias = (b.input(name, Type(FLOAT, shape)) for name, shape in shapes.items())
    allowed = np.tri(3, 5, -1, bool)
    y = attention(b, q, k, v, [b.constant(allowed), bias], scale=scale, softcap=softcap, zero_empty_rows=True)
    fed = random_inputs(b.finish(y))

    logits = fed["q"] @ fed["k"].repeat(3, 1).swapaxes(2, 3) * (scale or 0.5)
    logits = softcap * np.tanh(logits / softcap) if softcap else logits
    powers = np.exp((logits + fed["bias"]).astype(float)) * allowed
    expected = powers / np.maximum(powers.sum(3, keepdims=True), 1e-300) @ fed["v"].repeat(3, 1)
    np.testing.assert_allclose(interpret(b.graph, fed)[y.name], expected, atol=1e-5)
