"""Collectives as ops of a model: values and gradients against NumPy, in both modes."""

import numpy as np
import pytest

import ipusim
from ipusim import ops
from ipusim.extend import Builder, Model, ShapeError, Type
from tests.support.tiles import assert_bytes_charged

SMALL = ipusim.Target.load("gc200", tiles=8)
FLOAT = np.dtype(np.float32)
SHAPE = (12, 24)


def oracle(kind, xs, axis, mean=False):
    """What each member of one group gets."""
    total = np.sum(xs, 0) / (len(xs) if mean else 1)
    results = {"reduce": [total] * len(xs), "gather": [np.concatenate(xs, axis)] * len(xs)}
    return results[kind] if kind in results else np.split(total, len(xs), axis)


CASES = [("reduce", 0, False), ("reduce", 0, True), ("scatter", 0, False), ("scatter", 1, True)]
CASES += [("gather", 0, False), ("gather", 1, False)]


def over_ipus(kind, ipus, axis, mean):
    made = ops.AllReduce(ipus, mean), ops.ReduceScatter(ipus, mean, axis), ops.AllGather(ipus, axis)
    return dict(zip(("reduce", "scatter", "gather"), made, strict=True))[kind]


def over_replicas(kind, size, stride, axis, mean):
    return {
        "reduce": ops.ReplicatedAllReduce(size, mean, stride=stride),
        "scatter": ops.ReplicatedReduceScatter(size, mean, axis, stride=stride),
        "gather": ops.ReplicatedAllGather(size, axis, stride=stride),
    }[kind]


def finite_difference(loss, w, random):
    """Along a random direction. The losses here are linear in w, so it is exact."""
    direction = random.standard_normal(np.shape(w))
    return direction, loss(w + direction) - loss(w)


@pytest.mark.parametrize("mode", ["buffers", "tiles"])
@pytest.mark.parametrize("ipus", [(0, 1), (2, 0, 1), (0, 1, 2, 3)])
@pytest.mark.parametrize("kind, axis, mean", CASES)
def test_over_ipus(kind, axis, mean, ipus, mode):
    """The loss leaves the last member's result out, so that this has no gradient."""
    random, b = np.random.default_rng(0), Builder()
    on = [b.with_settings(ipu=ipu) for ipu in ipus]
    ws, x = (
        random.standard_normal((len(ipus), *SHAPE)).astype(FLOAT),
        random.standard_normal(SHAPE).astype(FLOAT),
    )
    fed = b.input("x", Type(FLOAT, SHAPE))
    terms = [own(ops.Mul(), b.initializer(f"w{i}", ws[i]), fed) for i, own in enumerate(on)]
    ys = (
        on[0]
        .node(over_ipus(kind, ipus, axis, mean), *terms, outputs=[f"y{i}" for i in range(len(on))])
        .outputs
    )
    factors = random.standard_normal((len(ipus) - 1, *ys[0].shape)).astype(FLOAT)
    parts = [own(ops.Mul(), y, b.constant(c)) for own, y, c in zip(on, ys, factors, strict=False)]
    loss = on[0](ops.ReduceSum((0, 1)), on[0](ops.Concat(0), *parts), output="cost")
    model = Model(b.finish(loss, *ys), parameters=[f"w{i}" for i in range(len(ipus))], loss="cost")
    anchors = [y.name for y in ys]
    trainer = ipusim.compile(model, target=SMALL, optimizer=ipusim.optim.SGD(1.0), anchors=anchors)

    results = trainer.run({"x": x}, mode=mode)
    np.testing.assert_allclose([results[y] for y in anchors], oracle(kind, ws * x, axis, mean), atol=1e-5)
    gradient = ws - np.array([trainer.weights()[f"w{i}"] for i in range(len(ipus))])
    direction, slope = finite_difference(
        lambda w: np.sum(oracle(kind, w * x, axis, mean)[:-1] * factors), ws.astype(float), random
    )
    assert np.sum(gradient * direction) == pytest.approx(slope, abs=1e-3)
    if mode == "tiles":
        assert_bytes_charged(trainer._engine, trainer.profile())


@pytest.mark.parametrize("mode", ["buffers", "tiles"])
@pytest.mark.parametrize("groups", [[[0, 1, 2, 3]], [[0, 1], [2, 3]], [[0, 2], [1, 3]]])
@pytest.mark.parametrize("kind, axis, mean", CASES)
def test_over_replicas(kind, axis, mean, groups, mode):
    random, b = np.random.default_rng(0), Builder()
    w, xs = random.standard_normal(SHAPE).astype(FLOAT), random.standard_normal((4, *SHAPE)).astype(FLOAT)
    op = over_replicas(kind, len(groups[0]), groups[0][1], axis, mean)
    y = b(op, b(ops.Mul(), b.initializer("w", w), b.input("x", Type(FLOAT, SHAPE))), output="y")
    factors = random.standard_normal((4, *y.shape)).astype(FLOAT)
    loss = b(ops.ReduceSum((0, 1)), b(ops.Mul(), y, b.input("c", y.type)), output="cost")
    model = Model(b.finish(loss, y), parameters=["w"], loss="cost")
    trainer = ipusim.compile(model, target=SMALL, optimizer=ipusim.optim.SGD(1.0), replicas=4, anchors=["y"])

    def expected(w):
        results = [y for group in groups for y in oracle(kind, (w * xs)[group], axis, mean)]
        return np.array(results)[np.argsort(np.ravel(groups))]

    np.testing.assert_allclose(trainer.run({"x": xs, "c": factors}, mode=mode)["y"], expected(w), atol=1e-5)
    direction, slope = finite_difference(lambda w: np.sum(expected(w) * factors) / 4, w.astype(float), random)
    assert np.sum((w - trainer.weights()["w"]) * direction) == pytest.approx(slope, abs=1e-3)
    if mode == "tiles":
        assert_bytes_charged(trainer._engine, trainer.profile())


@pytest.mark.parametrize("kind, axis, mean", CASES)
def test_references(kind, axis, mean):
    xs = np.random.default_rng(0).standard_normal((3, *SHAPE))
    np.testing.assert_allclose(
        over_ipus(kind, (0, 1, 2), axis, mean).reference(*xs), oracle(kind, xs, axis, mean)
    )
    alike = oracle(kind, [xs[0]] * 3, axis, mean)[0]
    np.testing.assert_allclose(over_replicas(kind, 3, 1, axis, mean).reference(xs[0]), alike)


@pytest.mark.parametrize("mode", ["buffers", "tiles"])
@pytest.mark.parametrize("precision", ["float", "half"])
def test_two_layers_divided_over_ipus_as_tensor_parallelism_does(mode, precision):
    random, b, ipus = np.random.default_rng(0), Builder(), (0, 1, 2, 3)
    x, first, second = (random.standard_normal(s).astype(FLOAT) / 4 for s in [(8, 16), (16, 64), (64, 16)])
    fed, terms = b.input("x", Type(FLOAT, x.shape)), []
    for ipu, columns, rows in zip(ipus, np.split(first, 4, 1), np.split(second, 4), strict=True):
        own = b.with_settings(ipu=ipu)
        hidden = own(ops.Tanh(), own(ops.MatMul(), fed, b.initializer(f"first{ipu}", columns)))
        terms.append(own(ops.MatMul(), hidden, b.initializer(f"second{ipu}", rows)))
    ys = b.with_settings(ipu=0).node(ops.AllReduce(ipus), *terms).outputs
    compiled = ipusim.compile(Model(b.finish(ys[2])), target=SMALL, precision=precision, replicas=2)
    [y] = compiled.run({"x": np.stack([x, -x])}, mode=mode).values()
    expected = np.tanh(x @ first) @ second
    np.testing.assert_allclose(y, [expected, -expected], atol=3e-3)
    [step] = [step for step in compiled.profile().steps if step.reduced_bytes]
    assert step.ipus == ipus and "in a machine" in step.plan


@pytest.mark.parametrize("kind", ["reduce", "scatter", "gather"])
@pytest.mark.parametrize("operand", ["constant", "broadcast", "padded", "empty"])
def test_operands_that_are_not_stored_once(kind, operand):
    b = Builder()
    on, x = b.with_settings(ipu=0), np.arange(6, dtype=FLOAT).reshape(2, 3)
    fed = b.input("x", Type(FLOAT, x.shape))
    value, array = {
        "constant": lambda: (b.constant(x), x),
        "broadcast": lambda: (on(ops.Broadcast((4, 2, 3)), fed), np.broadcast_to(x, (4, 2, 3))),
        "padded": lambda: (on(ops.Concat(0), fed, ops.views.zeros(on, fed.type)), np.vstack([x, 0 * x])),
        "empty": lambda: (on(ops.Slice((range(2), range(0))), fed), x[:, :0]),
    }[operand]()
    ys = on.node(over_ipus(kind, (1, 0), 0, False), value, value).outputs
    z = on(over_replicas(kind, 2, 1, 0, False), value, output="z")
    compiled = ipusim.compile(Model(b.finish(*ys, z)), target=SMALL, ipus=2, replicas=2)
    for mode in ("buffers", "tiles"):
        results, expected = compiled.run({"x": np.stack([x, x])}, mode=mode), oracle(kind, [array] * 2, 0)
        np.testing.assert_array_equal([results[y.name][0] for y in ys], expected)
        np.testing.assert_array_equal(results["z"], expected)


@pytest.mark.parametrize(
    "op, types, message",
    [
        (ops.AllReduce((0, 0)), [(FLOAT, (4,))] * 2, "different IPUs"),
        (ops.AllGather((0, 1, 2)), [(FLOAT, (4,))] * 2, "different IPUs"),
        (ops.AllReduce((0, 1)), [(FLOAT, (4,)), (FLOAT, (5,))], "one type"),
        (ops.ReduceScatter((0, 1)), [(FLOAT, (5,))] * 2, "does not divide"),
        (ops.ReplicatedAllGather(2, axis=1), [(FLOAT, (4,))], "no axes"),
        (ops.ReplicatedAllReduce(0), [(FLOAT, (4,))], "no group"),
        (ops.ReplicatedAllReduce(2, mean=True), [(np.dtype(np.int32), (4,))], "floating-point"),
        (ops.ReplicatedReduceScatter(2), [(np.dtype(bool), (4,))], "cannot be added"),
    ],
)
def test_shape_rules_refuse(op, types, message):
    with pytest.raises(ShapeError, match=message):
        op.output_types([Type(*each) for each in types])


@pytest.mark.parametrize(
    "op, placed, options, message",
    [
        (ops.ReplicatedAllReduce(2), None, {"replicas": 3}, "3 replicas do not divide into groups of 2"),
        (ops.AllReduce((0, 1)), None, {}, "IPU"),
        (ops.AllReduce((0, 1)), 0, {"pipeline": True, "iterations": 4}, "pipeline"),
    ],
)
def test_a_group_that_the_job_lacks_is_refused(op, placed, options, message):
    b = Builder().with_settings(ipu=placed)
    x = b.input("x", Type(FLOAT, (4,)))
    graph = b.finish(*b.node(op, *[x] * len(getattr(op, "ipus", "x"))).outputs)
    with pytest.raises(ipusim.Error, match=message):
        ipusim.compile(Model(graph), target=SMALL, **options)
