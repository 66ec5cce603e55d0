import numpy as np
import pytest

from ipusim import ops
from ipusim.dtypes import BOOL, DOUBLE, FLOAT, HALF, INT32, INT64
from ipusim.ir import Builder, Data, Role, Type, verify
from ipusim.passes.fuse import fuse_elementwise
from ipusim.passes.schedule import schedule
from tests.support.interpreter import interpret
from tests.support.onnx_models import assert_same, cleaned, load, op_counts, parse, random_inputs


def start(shape=(2, 3, 4), dtype=FLOAT):
    b = Builder()
    return b, b.input("x", Type(dtype, shape))


def left_after_cleanup(graph, tolerance=0):
    inputs = random_inputs(graph)
    expected = interpret(graph, inputs)
    assert_same(interpret(cleaned(graph), inputs), expected, tolerance)
    return op_counts(graph, views=True)


def test_a_rotary_embedding_negates_its_table_and_not_every_head():
    b, x = start()
    sines = b.input("sines", Type(FLOAT, (3, 4)))
    low, high = (b(ops.Slice.along(x.shape, 2, half), x) for half in (range(2), range(2, 4)))
    graph = b.finish(b(ops.Mul(), b(ops.Concat(2), b(ops.Neg(), high), low), sines))
    left_after_cleanup(graph)
    assert [node.output.shape for node in graph if node.op == ops.Neg()] == [(3, 2)]


@pytest.mark.parametrize(
    ("chain", "left"),
    [
        ([ops.Identity(), ops.Reshape((6, 4)), ops.Reshape((2, 3, 4)), ops.Concat(0)], {}),
        ([ops.Transpose((1, 2, 0)), ops.Transpose((2, 0, 1))], {}),
        ([ops.Transpose((1, 0, 2)), ops.Transpose((0, 2, 1))], {"Transpose": 1}),
        ([ops.Reshape((1, 24)), ops.Transpose((1, 0))], {"Reshape": 1}),
        ([ops.Slice.along((2, 3, 4), 2, range(3, -1, -1))] * 2, {}),
        (
            [ops.Reshape((1, 6, 4)), ops.Transpose((0, 2, 1)), ops.Reshape((2, 4, 3))],
            {"Reshape": 2, "Transpose": 1},
        ),
        ([ops.Cast(DOUBLE), ops.Cast(FLOAT)], {}),
        ([ops.Cast(HALF), ops.Cast(FLOAT)], {"Cast": 2}),
        ([ops.Cast(INT32), ops.Cast(INT64), ops.Cast(BOOL)], {"Cast": 2}),
        ([ops.ReduceSum((1,)), ops.ReduceMax((1,))], {"ReduceSum": 1}),
        ([ops.Broadcast((5, 2, 3, 4)), ops.Relu()], {"Relu": 1, "Broadcast": 1}),
    ],
)
def test_chains(chain, left):
    b, x = start()
    for op in chain:
        x = b(op, x)
    assert left_after_cleanup(b.finish(x)) == left


def test_a_large_bias_of_zeros_is_dropped_even_if_it_is_cast():
    """ONNX's Attention adds one to the scores when it has no mask."""
    b = Builder()
    x = b.input("x", Type(HALF, (128, 128)))
    bias = b(ops.Cast(HALF), b(ops.Broadcast(x.shape), b.constant(0, FLOAT)))
    assert left_after_cleanup(b.finish(b(ops.Softmax(1), b(ops.Add(), x, bias)))) == {"Softmax": 1}


def test_batch_axes_are_not_flattened_for_a_transpose():
    b, x = start((2, 3, 4, 5))
    y = b(ops.Reshape((2, 3, 5, 4)), b(ops.Transpose((0, 2, 1)), b(ops.Reshape((6, 4, 5)), x)))
    assert left_after_cleanup(b.finish(y)) == {"Transpose": 1}


def test_a_bias_moves_next_to_what_it_can_fuse_with():
    b, x = start((6, 4))
    biased = b(ops.Add(), b(ops.MatMul(), x, b.constant(np.eye(4), FLOAT)), b.constant([1, 2, 3, 4], FLOAT))
    left_after_cleanup(graph := b.finish(b(ops.Relu(), b(ops.Reshape((2, 3, 4)), biased))))
    assert [node.op.type for node in graph.sorted()] == ["MatMul", "Reshape", "Add", "Relu"]


def test_neutral_operands_go_only_where_they_are_neutral():
    b, x = start()
    same = b(ops.Div(), b(ops.Sub(), b(ops.Add(), 0, b(ops.Mul(), x, 1)), 0), 1)
    same = b(ops.Where(), b.constant([True] * 4), same, 7)
    assert left_after_cleanup(b.finish(b(ops.Div(), 1, b(ops.Sub(), 0, same)))) == {"Sub": 1, "Div": 1}


def test_a_bias_that_happens_to_be_zero_still_costs_a_step():
    b, x = start()
    assert left_after_cleanup(b.finish(b(ops.Add(), x, b.constant(np.zeros(4), FLOAT)))) == {"Add": 1}


def test_repeats_merge_and_keep_their_sources():
    graph = load(
        parse(
            "(float[2] x) => (float[2] y) { [a] p = Mul(x, c) [b] q = Mul(x, d) y = Sub(p, q) }",
            c=np.float32(2),
            d=np.float32(2),
        )
    )
    assert left_after_cleanup(graph) == {"Mul": 1, "Sub": 1}
    assert graph.value("p").producer.origin.sources == ("a", "b")


def test_nothing_merges_across_settings():
    b, x = start()
    other = b.with_settings(ipu=1)
    views = other(ops.Reshape((24,)), b(ops.Reshape((6, 4)), x))
    assert left_after_cleanup(b.finish(b(ops.Exp(), x), other(ops.Exp(), x), views)) == {
        "Exp": 2,
        "Reshape": 2,
    }


def test_constraints_and_snapshots_of_variables_stay():
    b, x = start((2,))
    v = b.variable("v", x.type, Data.of(np.ones(2, FLOAT)))
    first, second = b(ops.Exp(), v), b(ops.Exp(), v)
    b.graph.constrain(first.producer, second.producer)
    assert left_after_cleanup(b.finish(first, second, b(ops.Mul(), v, 1))) == {"Exp": 2, "Mul": 1}


@pytest.mark.parametrize(("bias", "trained"), [("", False), (", b", False), (", b", True)])
def test_batch_norm_folds_into_constant_weights(bias, trained):
    random = np.random.default_rng(0)
    graph = load(
        parse(
            f"(float[1,2,5,5] x) => (float[1,3,3,3] y) "
            f"{{ [conv] c = Conv(x, w{bias}) [norm] y = BatchNormalization(c, s, t, m, v) }}",
            w=random.standard_normal((3, 2, 3, 3), np.float32),
            **{name: random.random(3, np.float32) + 0.5 for name in "bstmv"},
        )
    )
    if trained:
        graph.value("w").role = Role.VARIABLE
    assert left_after_cleanup(graph, 1e-5) == (
        {"Conv": 1, "Add": 2, "Mul": 1} if trained else {"Conv": 1, "Add": 1}
    )
    assert {name for node in graph for name in node.origin.sources} == {"conv", "norm"}


@pytest.mark.parametrize("seed", range(100))
def test_the_passes_keep_the_meaning_of_a_random_graph(seed):
    random = np.random.default_rng(seed)
    b, x = start((2, 1, 4))
    values = [
        x,
        b.constant(random.integers(-3, 4, (2, 3, 1)), FLOAT),
        b.constant(1, FLOAT),
        b.constant(0, FLOAT),
    ]

    def pick(choices):
        return choices[-1 - min(random.geometric(0.4) - 1, len(choices) - 1)]

    for _ in range(14):
        x = pick(values)
        rank, shape = x.type.rank, x.shape
        partners = [
            y
            for y in values
            if all(1 in p or p[0] == p[1] for p in zip(y.shape[::-1], shape[::-1], strict=False))
        ]
        moves = [
            (ops.Transpose(tuple(random.permutation(rank).tolist())), x),
            (ops.Reshape(tuple(random.permutation(shape).tolist())), x),
            (ops.Broadcast(tuple(2 if n == 1 else n for n in shape)), x),
            (ops.Slice(tuple(range(n)[:: random.choice([1, -1, 2])] for n in shape)), x),
            (ops.ReduceMax(tuple(range(rank))[:1]), x),
            (ops.Neg(), x),
            *((op, x, partners[random.integers(len(partners))]) for op in (ops.Add(), ops.Mul(), ops.Sub())),
        ]
        values.append(b(*moves[random.integers(len(moves))]))
    graph = b.finish(values[-1], pick(values), values[random.integers(len(values))])
    expected = interpret(graph, inputs := random_inputs(graph))
    fuse_elementwise(cleaned(graph))
    schedule(graph)
    verify(graph)
    assert_same(interpret(graph, inputs), expected, 0)


@pytest.mark.parametrize(
    ("size", "pads", "value", "joins"),
    [
        (6, "0, 0, 1, 0, 0, 0, 2, 3", 0, 0),
        (40, "0, 0, 60, 1, 0, 0, 0, 2", 0, 0),  # a margin that is too large to fold
        (6, "0, 0, 1, 0, 0, 0, 2, 3", 1, 2),
        (6, "1, 0, 1, 0, 0, 0, 0, 0", 0, 1),
    ],
)
def test_zero_padding_goes_into_a_convolution(size, pads, value, joins):
    model = parse(f"""(float[1, 2, {size}, {size}] x, float[3, 2, 3, 3] w) => (y)
        <int64[8] pads = {{{pads}}}, float value = {{{value}}}> {{
        padded = Pad(x, pads, value)
        y = Conv<pads = [1, 0, 0, 1], strides = [2, 1]>(padded, w)
    }}""")
    assert left_after_cleanup(load(model), 1e-6).get("Concat", 0) == joins
