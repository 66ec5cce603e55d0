"""Training through `ipusim.compile`."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from onnx import numpy_helper

import ipusim
from ipusim import CrossEntropy, Error, MeanSquaredError, SimulationWarning
from ipusim.onnx_io import checkpoint
from ipusim.optim import SGD, Adadelta, Adagrad, Adam, AdamW, Lamb, RMSprop, Tunable
from ipusim.optim.batching import Averaging, Handling
from tests.support.optimizers import adam, adaptive, sgd, trained, uniformly
from tests.support.training import assert_weights, batches, initial_weights, mlp_gradients, mlp_onnx

SMALL = ipusim.Target.load("gc200", tiles=4)
DATA = batches(3)
MODES = ["buffers", "tiles", "buffers"]


def trainer(model=None, optimizer=None, **options):
    options = {"loss": CrossEntropy("logits"), "target": SMALL, "optimizer": optimizer or SGD(0.1), **options}
    return ipusim.compile(model or mlp_onnx(), **options)


def dealt(batch, *factors):
    return {name: x.reshape(*factors, -1, *x.shape[1:]) for name, x in batch.items()}


def stored(path):
    return {x.name: numpy_helper.to_array(x) for x in onnx.load(path).graph.initializer}


def parsed(text, **initializers):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> model {text}')
    model.graph.initializer.extend(
        numpy_helper.from_array(np.float32(x), name) for name, x in initializers.items()
    )
    return model


OPTIMIZERS = {
    "SGD": (SGD(0.1, weight_decay=0.1), uniformly(sgd, lr=0.1, weight_decay=0.1)),
    "SGD1": (
        SGD(Tunable(0.1), 0.9, 0.2, 0.1, separate_accumulator=False),
        uniformly(sgd, lr=0.1, momentum=0.9, dampening=0.2, weight_decay=0.1),
    ),
    "Nesterov": (
        SGD(0.1, 0.9, nesterov=True),
        uniformly(sgd, lr=0.1, momentum=0.9, nesterov=True),
    ),
    "Adam": (Adam(0.01, weight_decay=0.1), uniformly(adam, lr=0.01, eps=1e-8, weight_decay=0.1, l2=True)),
    "AdamW": (AdamW(Tunable(0.01)), uniformly(adam, lr=0.01, eps=1e-8, weight_decay=0.01)),
    "Lamb": (Lamb(0.01, weight_decay=0.1), uniformly(adam, lr=0.01, mode="Lamb", weight_decay=0.1)),
    "RMSprop-TF": (
        RMSprop(momentum=0.5, weight_decay=0.01, centered=True, tf_variant=True, decoupled_weight_decay=True),
        uniformly(
            adaptive, lr=0.01, mode="CenteredRMSProp", momentum=0.5, eps=1e-8, weight_decay=0.01, tf=True
        ),
    ),
    "Adagrad": (Adagrad(), uniformly(adaptive, lr=0.01, mode="AdaGrad", eps=1e-10)),
    "Adadelta": (Adadelta(), uniformly(adaptive, lr=1, mode="AdaDelta", alpha=0.9)),
}


@pytest.mark.parametrize("option", ["accumulation", "replicas"])
def test_four_small_batches_equal_one_large(option):
    whole, parts = trainer(optimizer=Adam(0.01)), trainer(mlp_onnx(2), Adam(0.01), **{option: 4})
    for batch, mode in zip(DATA, MODES, strict=True):
        loss = parts.run(dealt(batch, 4), mode=mode)["loss"].mean()
        assert loss == pytest.approx(whole.run(batch)["loss"], rel=1e-5)
    assert_weights(parts.weights(), whole.weights())


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_micro_batches_and_replicas_follow_the_equations_in_both_engines(name):
    optimizer, step = OPTIMIZERS[name]
    model = trainer(mlp_onnx(2), optimizer, accumulation=2, replicas=2, loss_scaling=4)
    for batch, mode in zip(DATA, MODES, strict=True):
        assert model.run(dealt(batch, 2, 2), mode=mode)["loss"].shape == (2, 2)
    assert_weights(model.weights(), trained(step, DATA))


@pytest.mark.parametrize("disabled", [[], ["SoftmaxGradDirect"], ["NlllWithSoftmaxGradDirect"]])
def test_cross_entropy_reaches_the_fusions_and_does_not_need_them(disabled):
    model = trainer(disable_passes=disabled, clip_norm=0.2)
    assert ("NlllWithSoftmaxGradDirect(" in str(model.graph)) == (not disabled)
    model.run(DATA[0])
    assert_weights(model.weights(), trained(uniformly(sgd, lr=0.1), DATA[:1], clip=0.2))


def test_a_rate_changes_between_runs():
    model = trainer(optimizer=SGD(Tunable(0.1)), anchors=["scaledLearningRate0___default___FLOAT"])
    model.run(DATA[0])
    model.set_hyperparameters(lr=0.5)
    assert model.run(DATA[1])["scaledLearningRate0___default___FLOAT"] == 0.5
    assert_weights(model.weights(), trained(lambda name, w, g, state, i: w - [0.1, 0.5][i] * g, DATA[:2]))


def test_gradients_and_accumulators_are_anchored_by_name():
    anchors = ["Gradient___w1", "Gradient___x", "Gradient___product", "Gradient___biased", "Accum___w1"]
    outputs = trainer(mlp_onnx(4), accumulation=2, anchors=anchors, loss_scaling=4).run(dealt(DATA[0], 2))
    halves = [{name: x[half] for name, x in dealt(DATA[0], 2).items()} for half in range(2)]
    expected = [4 * mlp_gradients(initial_weights(), half)["w1"] for half in halves]
    np.testing.assert_allclose(outputs["Gradient___w1"], expected, atol=1e-6)
    np.testing.assert_allclose(outputs["Accum___w1"], np.cumsum(expected, 0), atol=1e-6)
    np.testing.assert_allclose(
        outputs["Gradient___x"], outputs["Gradient___biased"] @ initial_weights()["w1"].T, atol=1e-6
    )
    assert np.array_equal(outputs["Gradient___product"], outputs["Gradient___biased"])


def test_a_loss_without_an_optimiser_trains_nothing():
    model = ipusim.compile(mlp_onnx(), target=SMALL, loss=MeanSquaredError())
    batch = {"x": DATA[0]["x"], "targets": np.ones((8, 3), np.float32)}
    first = model.run(batch)
    assert first["loss"] == pytest.approx(np.mean((first["logits"] - 1) ** 2))
    assert model.run(batch)["loss"] == first["loss"]


def test_frozen_weights_stay():
    model = trainer(frozen=["w*"])
    model.run(DATA[0])
    assert_weights(model.weights(), trained(lambda name, w, g, *_: w - 0.1 * g * (name == "b1"), DATA[:1]))
    assert "Gradient___w1" not in str(model.graph)


def test_what_is_not_trained():
    model = parsed(
        """(float[4, 2] x) => (float[4, 2] logits) {
            literal = Constant<value = float[2] {2, 3}>()
            normal = BatchNormalization(x, scale, bias, mean, variance)
            scaled = Mul(normal, literal)
            single = Mul(scaled, one)
            masked = Add(single, mask)
            logits = Max(masked, lowest)
        }""",
        scale=[1, 2], bias=[0, 1], mean=[0, 1], variance=[1, 2], one=[1], unused=[1, 2],
        mask=[0, -np.inf], lowest=[-1, np.finfo("f").min],
    )  # fmt: skip
    assert list(trainer(model).weights()) == ["scale", "bias"]


def test_a_large_mask_is_not_trained_even_if_the_weight_file_is_absent(tmp_path):
    model = parsed(
        """(float[80, 8] x) => (float[80, 80] logits) {
            product = MatMul(x, w)
            masked = Add(product, mask)
            attention = Softmax(masked)
            moved = Add(attention, position)
            squashed = Tanh(moved)
            logits = Add(squashed, bias)
        }""",
        w=np.ones((8, 80)), mask=np.triu(np.full((80, 80), -np.inf), 1), position=np.ones((80, 80)),
        bias=np.ones(80),
    )  # fmt: skip
    path = tmp_path / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    present = trainer(path)
    assert list(present.weights()) == ["w", "position", "bias"]
    (tmp_path / "weights").unlink()
    with pytest.warns(SimulationWarning, match="'mask' is taken for an attention mask"):
        assert trainer(path).profile().to_dict() == present.profile().to_dict()


REGULARIZED = parsed(
    """(float[8, 5] x) => (float[8, 3] logits, bool[8, 6] mask) {
        product = MatMul(x, w1)
        normal, new_mean, new_variance = BatchNormalization<training_mode = 1, momentum = 0.75>(
            product, scale, b1, mean, variance)
        ratio = Constant<value = float {0.25}>()
        training = Constant<value = bool {1}>()
        dropped, mask = Dropout(normal, ratio, training)
        logits = MatMul(dropped, w2)
    }""",
    **initial_weights(), scale=np.ones(6), mean=np.zeros(6), variance=np.ones(6),
)  # fmt: skip


def test_running_statistics_follow_the_batch():
    model = trainer(REGULARIZED)
    model.run(DATA[0])
    product = DATA[0]["x"] @ initial_weights()["w1"]
    np.testing.assert_allclose(model.weights()["mean"], 0.25 * product.mean(0), atol=1e-6)
    np.testing.assert_allclose(model.weights()["variance"], 0.75 + 0.25 * product.var(0, ddof=1), rtol=1e-5)


def test_dropout_differs_by_micro_batch_replica_run_and_seed_but_not_by_engine():
    batch = {name: np.broadcast_to(x, (2, 2, *x.shape)) for name, x in DATA[0].items()}
    anchors = ["normal", "dropped", "Gradient___normal", "Gradient___dropped"]
    first, twin, other = (
        trainer(REGULARIZED, accumulation=2, replicas=2, seed=seed, anchors=anchors) for seed in (1, 1, 2)
    )
    outputs = first.run(batch)
    masks = np.stack([outputs["mask"], first.run(batch)["mask"], other.run(batch)["mask"]])
    assert len(np.unique(masks.reshape(12, -1), axis=0)) == 12
    assert masks.mean() == pytest.approx(0.75, abs=0.06)
    assert np.array_equal(twin.run(batch, mode="tiles")["mask"], outputs["mask"])
    for y, x in (("dropped", "normal"), ("Gradient___normal", "Gradient___dropped")):
        np.testing.assert_allclose(outputs[y], outputs[x] * outputs["mask"] / 0.75, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("SGD1", "Nesterov", "Lamb", "RMSprop-TF", "Adadelta")),
        ("Nesterov", {"precision": "half"}),
        ("AdamW", {"precision": "half", "loss_scaling": "auto"}),
        ("AdamW", {"precision": "half", "stochastic_rounding": True}),
    ],
)
def test_a_checkpoint_resumes_bit_for_bit(name, options, tmp_path):
    path, optimizer = tmp_path / "trained.onnx", OPTIMIZERS[name][0]
    straight = trainer(REGULARIZED, optimizer, **options)
    straight.run(DATA[0])
    straight.save(path)
    resumed = trainer(path, optimizer, **options)
    for batch in DATA[1:]:
        assert resumed.run(batch)["loss"] == straight.run(batch)["loss"]
    assert_weights(resumed.weights(), straight.weights(), tolerance=0)
    straight.save(path)
    expected = stored(path)
    resumed.save(path)
    assert_weights(stored(path), expected, tolerance=0)
    onnx.checker.check_model(path, full_check=True)
    assert [each.name for each in tmp_path.iterdir()] == [path.name]


def test_a_checkpoint_holds_momentum_but_no_accumulator_or_counter(tmp_path):
    path = tmp_path / "trained.onnx"
    optimizer = SGD(0.1, overrides={"w2": {"momentum": 0.9}}, handling=Handling(Averaging.RUNNING))
    model = trainer(mlp_onnx(4), optimizer, accumulation=2)
    assert {"Accum___w1", "Counter___"} <= set(model.graph.values)
    model.run(dealt(DATA[0], 2))
    model.save(path)
    assert sorted(stored(path)) == ["Accl1___w2", "Optimizer___SGD", "b1", "w1", "w2"]
    expected = mlp_gradients(initial_weights(), DATA[0])["w2"]
    np.testing.assert_allclose(stored(path)["Accl1___w2"], expected, atol=1e-6)


@pytest.mark.parametrize("external", [False, True])
def test_a_checkpoint_runs_elsewhere(external, tmp_path, monkeypatch):
    if external:
        monkeypatch.setattr(checkpoint, "MOST_INLINE_BYTES", 0)
        monkeypatch.setattr(checkpoint, "LARGE_BYTES", 30)
    model, path = trainer(optimizer=Adam(0.1)), tmp_path / "trained.onnx"
    model.run(DATA[0])
    model.save(path)
    assert (tmp_path / "trained.onnx.data").exists() == external
    inputs, expected = {"x": DATA[1]["x"]}, model.run(DATA[1])["logits"]
    np.testing.assert_allclose(onnxruntime.InferenceSession(path).run(None, inputs)[0], expected, atol=1e-5)
    np.testing.assert_allclose(ipusim.compile(path, target=SMALL).run(inputs)["logits"], expected, atol=1e-5)


def test_an_examples_checkpoint_resumes_and_infers(tmp_path):
    path, options = (
        tmp_path / "mlp.onnx",
        {"dims": {"batch": 4}, "target": ipusim.Target.load("gc200", tiles=32)},
    )
    straight = ipusim.compile("example:mlp", optimizer=Adam(), **options)
    straight.run(batch := straight.sample_inputs())
    straight.save(path)
    onnx.checker.check_model(path, full_check=True)
    for source in (path, None):
        resumed = ipusim.compile(source or onnx.load(path), optimizer=Adam(), **options)
        assert resumed.run(batch)["loss"] == straight.run(batch)["loss"]
        resumed.save(path)
    assert_weights(resumed.weights(), straight.weights(), tolerance=0)

    trained = ipusim.compile(path, **options)
    [logits] = trained.run({name: batch[name] for name in trained.inputs}).values()
    rows = np.log(np.exp(logits).sum(1)) - logits[range(4), batch["labels"]]
    assert rows.mean() == pytest.approx(straight.run(batch)["loss"], abs=1e-5)

    other = onnx.load(path)
    other.graph.name = "example:resnet50"
    with pytest.raises(Error, match="which this form of example:resnet50 does not have"):
        ipusim.compile(other)


def test_state_of_another_optimiser_or_format_is_not_used(tmp_path):
    model, path = trainer(optimizer=Adam(0.1)), tmp_path / "trained.onnx"
    model.run(DATA[0])
    model.save(path)
    with pytest.warns(SimulationWarning, match="state is for Adam, so RMSProp starts afresh"):
        trainer(path, RMSprop()).save(path)
    saved = onnx.load(path)
    state = {
        x.name: x for x in saved.graph.initializer if x.name.endswith(("___w1", "___RMSProp", "___Adam"))
    }
    assert list(state) == ["Accl1___w1", "Optimizer___RMSProp"]
    assert not numpy_helper.to_array(state["Accl1___w1"]).any()
    state["Optimizer___RMSProp"].raw_data = np.int32(2).tobytes()
    with pytest.raises(Error, match="has format 2"):
        trainer(saved, RMSprop())


def test_a_velocity_that_cannot_be_resumed_is_not_dropped_in_silence(tmp_path):
    trainer(optimizer=SGD(0.1, 0.9)).save(path := tmp_path / "trained.onnx")
    with pytest.warns(SimulationWarning, match="no use for the checkpoint's Accl1___w1, Accl1___b1"):
        trainer(path, SGD(0.1))


@pytest.mark.parametrize("separate", [False, True])
def test_a_velocity_resumes_with_the_other_kind_of_accumulator(separate, tmp_path):
    first, second = (
        SGD(0.1, 0.9, weight_decay=0.1, separate_accumulator=x) for x in (separate, not separate)
    )
    model = trainer(optimizer=first)
    model.run(DATA[0])
    model.save(path := tmp_path / "trained.onnx")
    resumed = trainer(path, second)
    for batch in DATA[1:]:
        resumed.run(batch)
    assert_weights(resumed.weights(), trained(uniformly(sgd, lr=0.1, momentum=0.9, weight_decay=0.1), DATA))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "logits"}, r"scalar, but 'logits' is f32\[8,3\]; reduce it"),
        ({"loss": CrossEntropy("logit")}, "did you mean 'logits'"),
        ({"loss": None}, "an optimizer needs a loss"),
        ({"loss": 3}, "loss is a tensor's name"),
        ({"optimizer": "sgd"}, "must come from ipusim.optim"),
        (
            {"optimizer": SGD(overrides={"*.bias": {"lr": 1}})},
            "matches no weight; the weights are w1, b1, w2",
        ),
        ({"frozen": ["encoder.*"]}, "matches no initialiser"),
        ({"frozen": ["*"]}, "nothing to train"),
        ({"frozen": ["w1"], "anchors": ["Gradient___w1"]}, "is not trained"),
        ({"anchors": ["Gradient___labels"]}, "is not floating-point"),
        ({"clip_norm": Tunable(1)}, "not a Tunable"),
        ({"clip_norm": 0}, "clip_norm must be positive"),
        ({"clip_norm": True}, "clip_norm must be a finite number"),
        ({"loss_scaling": True}, "loss_scaling must be a finite number"),
        ({"loss_scaling": 0}, "positive number or 'auto'"),
        ({"loss_scaling": "dynamic"}, "positive number or 'auto'"),
        ({"loss_scaling": 2**16, "precision": "half"}, "outside the range of the float16 loss"),
        (
            {
                "model": parsed(
                    "(float[2] Step___w) => (float[2] logits) { logits = Mul(Step___w, w) }",
                    w=np.float32([1, 2]),
                ),
                "optimizer": Adam(),
            },
            "needs the name 'Step___w'",
        ),
    ],
)
def test_refusals(options, message):
    with pytest.raises(Error, match=message):
        trainer(**options)


@pytest.mark.parametrize("option", [{"clip_norm": 1}, {"loss_scaling": "auto"}, {"frozen": ["w1"]}])
def test_training_options_need_an_optimiser(option):
    with pytest.raises(Error, match="give an optimizer too"):
        ipusim.compile(mlp_onnx(), **option)
