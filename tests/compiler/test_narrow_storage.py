"""The options state_precision, stash_precision and checkpoints."""

import numpy as np
import onnx
import onnx.parser
import pytest

import ipusim
from ipusim import ops, optim
from ipusim.dtypes import F143, FLOAT, HALF
from ipusim.ir import Kind

LAYERS, WIDTH, ROWS = 6, 32, 16


def chain():
    body = "".join(
        f"[product{i}] p{i} = MatMul(x{i}, w{i}) [tanh{i}] x{i + 1} = Tanh(p{i})\n" for i in range(LAYERS)
    )
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 20]> main (float[{ROWS}, {WIDTH}] x0, float[{ROWS}, {WIDTH}] '
        f"t, float gain) => (float loss) {{ {body} d = Sub(x{LAYERS}, t) s = Mul(d, d) "
        "mean = ReduceMean<keepdims = 0>(s) loss = Mul(mean, gain) }"
    )
    random = np.random.default_rng(0)
    for i in range(LAYERS):
        weight = random.normal(0, WIDTH**-0.5, (WIDTH, WIDTH)).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"w{i}"))
    return model


def inputs(*lead, gain=1.0, size=1.0):
    x, t = np.random.default_rng(1).normal(size=(2, *lead, ROWS, WIDTH)).astype(np.float32)
    return {"x0": size * x, "t": np.tanh(t), "gain": np.full(lead, gain, np.float32)}


def compiled(source=None, optimizer=optim.SGD(lr=1.0), **options):  # noqa: B008
    return ipusim.compile(source or chain(), loss="loss", optimizer=optimizer, **options)


def movement(model, fed, steps=1, **how):
    """Of all the weights, as one vector."""
    weights = lambda: np.concatenate([model.read(f"w{i}").ravel() for i in range(LAYERS)])  # noqa: E731
    before = weights().astype(float)
    for _ in range(steps):
        model.run(fed, **how)
    return weights() - before


def error(got, wanted):
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


OPTIMIZERS = [
    optim.Adam(),
    optim.Lamb(),
    optim.SGD(lr=0.1, momentum=0.9),
    optim.SGD(lr=0.1, momentum=0.9, separate_accumulator=False),
    optim.RMSprop(lr=1e-4, centered=True, momentum=0.5),
    optim.Adagrad(lr=1e-3),
    optim.Adadelta(),
    optim.Lars(eta=0.01),
]


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda each: each.name)
@pytest.mark.parametrize("gain, most", [(1, 0.02), (1e-2, 0.1)])
def test_state_in_half_trains_as_float_does(optimizer, gain, most):
    """The gradients are about 1e-3, or 1e-5. Half holds the latter to 7 bits, but no square of it."""
    half = compiled(optimizer=optimizer, state_precision="half")
    assert {x.dtype for x in half.graph.with_kind(Kind.STATE) if x.shape} == {HALF}
    wanted = movement(compiled(optimizer=optimizer), inputs(gain=gain), 30)
    assert 0 < error(movement(half, inputs(gain=gain), 30), wanted) < most


def test_gradients_below_the_smallest_half_take_no_giant_steps():
    model = compiled(optimizer=optim.Adam(lr=1e-3), state_precision="half")
    assert 0 < np.abs(movement(model, inputs(gain=1e-5), 3)).max() < 3 * 2e-3


@pytest.mark.parametrize("first, second", [("half", None), (None, "half"), ("half", "half")])
def test_a_checkpoint_resumes_in_either_precision(first, second, tmp_path):
    model = compiled(optimizer=optim.Adam(), state_precision=first)
    movement(model, inputs(), 5)
    model.save(tmp_path / "saved.onnx")
    resumed = compiled(tmp_path / "saved.onnx", optim.Adam(), state_precision=second)
    assert error(movement(resumed, inputs(), 3), movement(model, inputs(), 3)) < 0.005


def test_undeclared_squares_are_refused_in_half():
    class Own(optim.Optimizer):
        def update(self, step):
            squares = step.state("Squares")
            squares += step.gradient * step.gradient
            step.weight -= step.gradient / (np.sqrt(squares) + 1e-8)

    compiled(optimizer=Own())
    with pytest.raises(ipusim.Error, match="declare it with squares=True"):
        compiled(optimizer=Own(), state_precision="half")


PIPELINE = {"split": ["product2", "product4"], "pipeline": True, "accumulation": 6}
KEEPING = [
    PIPELINE,
    PIPELINE | {"recompute": True},
    PIPELINE | {"recompute": True, "checkpoints": ["tanh*"]},
    {"recompute": True, "accumulation": 6},
    {"recompute": True, "accumulation": 6, "checkpoints": ["tanh1", "tanh3"]},
]


@pytest.mark.parametrize("options", KEEPING)
@pytest.mark.parametrize("precision, least, most", [("half", 1e-5, 2e-3), ("fp8", 3e-3, 0.15)])
def test_narrow_stashes_round_the_gradients_but_not_the_loss(options, precision, least, most):
    exact, narrow = (compiled(**options, stash_precision=each) for each in (None, precision))
    assert least < error(movement(narrow, inputs(6)), movement(exact, inputs(6))) < most
    losses = [compiled(**options, stash_precision=x).run(inputs(6))["loss"] for x in (None, precision)]
    np.testing.assert_array_equal(*losses)


@pytest.mark.parametrize("size", [1e-4, 1e3])
def test_fp8_stashes_follow_the_size_of_their_tensors(size):
    exact, narrow = (compiled(**PIPELINE, stash_precision=each) for each in (None, "fp8"))
    before = exact.read("w0").copy()
    for model in (exact, narrow):
        model.run(inputs(6, size=size))
    assert error(narrow.read("w0") - before, exact.read("w0") - before) < 0.15
    assert np.isfinite(narrow.read("w0")).all()


@pytest.mark.parametrize("precision, dtype", [(None, FLOAT), ("half", HALF), ("fp8", F143)])
def test_stashes_have_the_dtype_asked_for_on_any_chip(precision, dtype):
    whole, tiled = (compiled(**PIPELINE, stash_precision=precision, target="bow") for _ in range(2))
    rings = [node.output for node in whole.graph if isinstance(node.op, ops.Stash)]
    assert {x.dtype for x in rings if x.type.rank > 1} == {dtype}
    assert error(movement(tiled, inputs(6), mode="tiles"), movement(whole, inputs(6))) < 1e-3


def test_recomputation_keeps_the_checkpoints_and_what_follows_the_last():
    model = compiled(recompute=True, checkpoints=["tanh[13]"])
    again = {x.of.name for x in model.graph.with_kind(Kind.RECOMPUTED)}
    assert again == {"p0", "x1", "p2", "x3"}
    np.testing.assert_array_equal(movement(model, inputs()), movement(compiled(), inputs()))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"state_precision": "half"}, "keeps no state"),
        ({"stash_precision": "fp8"}, "turn pipeline or recompute on"),
        ({"stash_precision": "fp8", "recompute": "norms"}, "no activation is stashed"),
        ({"checkpoints": ["tanh1"]}, "turn recompute on"),
        ({"checkpoints": ["tanh9"], "recompute": True}, "node to checkpoint 'tanh9'"),
        ({"state_precision": "half", "optimizer": None}, "is for training"),
    ],
)
def test_what_would_have_no_effect_is_refused(options, message):
    with pytest.raises(ipusim.Error, match=message):
        compiled(**options)
