"""A serialised projection and its cross-entropy run piece by piece, and give the plain run's results."""

import subprocess
import sys

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper

import ipusim
from ipusim import optim
from ipusim.compiler.options import as_flags

BATCH, LENGTH, WIDTH, CLASSES = 2, 5, 8, 70
SMALL = ipusim.Target.load("gc200", tiles=12)
PIECES = {"head": 3, "embed": 3}

# Each makes `logits` [batch, length, classes] from h.
HEADS = {
    "tied": "t = Transpose(table)\n[head] p = MatMul(h, t)\nlogits = Add(p, bias)",
    "own": "[head] p = MatMul(h, out)\nlogits = Add(bias, p)",
    "bare": "[head] logits = MatMul(h, out)",
}
SHIFTED = f"""
    zero = Constant<value_ints = [0]>()
    one = Constant<value_ints = [1]>()
    last = Constant<value_ints = [{LENGTH - 1}]>()
    early = Slice(logits, zero, last, one)
    scores = Transpose<perm = [0, 2, 1]>(early)
    wanted = Slice(labels, zero, last, one)
    loss = SoftmaxCrossEntropyLoss<ignore_index = -100, reduction = "%s">(scores, wanted)"""


def language_model(head="tied", loss=None, classes=CLASSES, length=LENGTH, masked=0):
    labels = f", int64[{BATCH}, {length}] labels" if loss else ""
    result = "float loss" if loss else f"float[{BATCH}, {length}, {classes}] logits"
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        main (int64[{BATCH}, {length}] ids{labels}) => ({result}) {{
            [embed] e = Gather(table, ids)
            [mix] m = MatMul(e, mixer)
            h = Tanh(m)
            {HEADS[head]}
            {loss or ""}
        }}""")
    random = np.random.default_rng(0)
    shapes = {"table": (classes, WIDTH), "mixer": (WIDTH, WIDTH), "out": (WIDTH, classes), "bias": (classes,)}
    for name, shape in shapes.items():
        array = random.standard_normal(shape, np.float32) / 2
        if name == "bias":
            array[:masked] = -np.inf
        if any(name in node.input for node in model.graph.node):
            model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def feeds(compiled, lowest=0):
    random = np.random.default_rng(1)
    fed = {name: random.integers(lowest, CLASSES, x.shape) for name, x in compiled.inputs.items()}
    fed["labels"][..., 0, 1] = -100
    return fed


def compiled_for(model, **options):
    own_loss = model.graph.output[0].name == "loss"
    loss = {"loss": "loss"} if own_loss else {"loss": ipusim.CrossEntropy(), "anchors": {"logits": "none"}}
    return ipusim.compile(model, **{"target": SMALL, "optimizer": optim.SGD(lr=0.1), **loss, **options})


def check_against_plain(model, tolerance=1e-5, serialize=PIECES, lowest=0, mode="buffers", **options):
    plain, pieces = compiled_for(model, **options), compiled_for(model, serialize=serialize, **options)
    assert "ProjectedNll(" in str(pieces.graph)
    for _ in range(2):
        expected, got = (each.run(feeds(plain, lowest), mode=mode) for each in (plain, pieces))
        assert set(got) == {"loss"}
        np.testing.assert_allclose(got["loss"], expected["loss"], rtol=tolerance)
    if options.get("optimizer", True):
        for name, weight in plain.weights().items():
            np.testing.assert_allclose(pieces.weights()[name], weight, atol=tolerance, err_msg=name)
    return pieces


@pytest.mark.parametrize("mode", ["buffers", "tiles"])
@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("head", HEADS)
def test_it_trains_as_the_plain_run_does(head, accumulation, mode):
    pieces = check_against_plain(language_model(head), accumulation=accumulation, mode=mode)
    assert ("AccumulateProjectedNllGrad(" in str(pieces.graph)) == (accumulation > 1)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_models_own_loss_on_all_but_the_last_token(reduction):
    check_against_plain(language_model(loss=SHIFTED % reduction))


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": None},
        {"frozen": ["table"]},
        {"frozen": ["bias", "mixer"], "accumulation": 2},
        {"precision": "half", "tolerance": 5e-3, "mode": "tiles"},
        {"recompute": True, "accumulation": 2, "serialize": {"head": 4}},
        {"replicas": 2, "accumulation": 2, "optimizer": optim.Lamb(lr=0.01), "tolerance": 1e-4},
        {
            "split": ["mix", "head"],
            "stage_ipus": [0, 1, 0],
            "pipeline": True,
            "accumulation": 5,
            "recompute": True,
        },
        {"precision": "half", "loss_scaling": "auto", "accumulation": 2, "tolerance": 5e-3},
    ],
    ids=str,
)
def test_with_other_options(options):
    check_against_plain(language_model(), **options)


def test_a_piece_whose_classes_are_all_masked():
    check_against_plain(language_model(masked=40), lowest=40)


@pytest.mark.slow
def test_against_pytorch():
    torch = pytest.importorskip("torch")
    model = language_model()
    compiled = compiled_for(model, serialize=PIECES)
    fed = feeds(compiled)
    w = {x.name: torch.tensor(numpy_helper.to_array(x), requires_grad=True) for x in model.graph.initializer}
    logits = torch.tanh(w["table"][torch.tensor(fed["ids"])] @ w["mixer"]) @ w["table"].T + w["bias"]
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.tensor(fed["labels"]).flatten())
    loss.backward()
    np.testing.assert_allclose(compiled.run(fed)["loss"], loss.item(), rtol=1e-5)
    for name, got in compiled.weights().items():
        np.testing.assert_allclose(got, (w[name] - 0.1 * w[name].grad).detach(), atol=1e-6)


def test_the_logits_never_exist_whole():
    model, whole_bytes = language_model(classes=4096, length=256), 4 * BATCH * 256 * 4096 / SMALL.tiles
    plain, pieces = (compiled_for(model, serialize=each).profile() for each in (None, {"head": 16}))
    assert plain.worst_tile.categories["temporaries"] > whole_bytes
    assert pieces.worst_tile.categories["temporaries"] < whole_bytes / 4
    assert pieces.setup.classes == [4096]


def test_logits_that_are_returned_stay_whole():
    plain, pieces = (compiled_for(language_model(), anchors=(), serialize=each) for each in (None, PIECES))
    assert "SerialMatMul" in str(pieces.graph)
    np.testing.assert_allclose(
        pieces.run(feeds(plain))["logits"], plain.run(feeds(plain))["logits"], atol=1e-5
    )


@pytest.mark.parametrize("name", ["h", "loss", "nothing"])
def test_only_an_output_can_be_dropped(name):
    with pytest.raises(ipusim.Error, match=r"is 'none', which is for the outputs .*logits"):
        compiled_for(language_model(), anchors={name: "none"})


def test_the_command_line_can_drop_the_logits(tmp_path):
    onnx.save(language_model(), path := tmp_path / "model.onnx")
    flags = as_flags({"anchors": {"logits": "none"}, "serialize": PIECES}).split()
    assert "logits=none" in flags
    command = [sys.executable, "-m", "ipusim", "ir", path, "--loss", "cross-entropy", "--optimizer", "sgd"]
    assert "ProjectedNll(" in subprocess.check_output([*command, *flags], text=True)


def test_something_must_be_returned():
    with pytest.raises(ipusim.Error, match="nothing to return"):
        ipusim.compile(language_model(), anchors={"logits": "none"})
