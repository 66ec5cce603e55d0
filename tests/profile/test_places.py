"""Ops know the module and the line that they come from."""

import csv
import json

import onnx.parser
import pytest

import ipusim
from ipusim.compiler.model import Model
from ipusim.onnx_io import load_model
from ipusim.origin import Place
from ipusim.profile import Profile
from tests.support import faults

SMALL = ipusim.Target.load("gc200", tiles=16)


def placed(**modules):
    """Two dense layers, whose names would suggest other layers than their modules do."""
    graph = load_model(faults.mlp([8, 8, 8], 2), dims={}, shapes={})
    graph.places = {
        node.name: Place(modules[node.name.partition("/")[0]], f"net.py:{number}")
        for number, node in enumerate(graph.sorted(), 1)
    }
    return Model.as_marked(graph)


@pytest.fixture(scope="module")
def model():
    return placed(layer0="body.blocks.10.mlp.0", layer1="head.fc2")


@pytest.fixture(scope="module")
def profile(model):
    training = {"loss": ipusim.MeanSquaredError(), "optimizer": ipusim.optim.Adam()}
    return ipusim.compile(model, target=SMALL, **training).profile()


@pytest.mark.parametrize(
    ("module", "layer"),
    [("body.blocks.10.mlp.0", "body.blocks.10"), ("2.conv", "2"), ("layer1.fc2", "layer1.fc2"), ("", "")],
)
def test_the_layer_comes_from_the_module(module, layer):
    op = ipusim.compile(placed(layer0=module, layer1="head"), target=SMALL).profile().op("layer0/fc")
    assert (op.module, op.line, op.layer) == (module, "net.py:1", layer)


def test_gradients_have_the_place_of_their_forward_op(model, profile):
    gradients = [op for op in profile.ops if op.added_by == "Autodiff" and op.type == "MatMul"]
    forward = {model.graph.places[f"layer{n}/fc"] for n in (0, 1)}
    assert {Place(op.module, op.line) for op in gradients} == forward


@pytest.mark.parametrize(
    ("modules", "shared"),
    [(("h.1.fc", "h.10.fc"), "h"), (("h.1", "h.1.fc"), "h.1"), (("a/b/c", "a/d"), "a"), (("h", "head"), "")],
)
def test_an_all_reduce_of_several_layers_is_charged_to_none_of_them(modules, shared):
    training = {"loss": ipusim.MeanSquaredError(), "optimizer": ipusim.optim.SGD(lr=0.1), "replicas": 2}
    ops = ipusim.compile(placed(layer0=modules[0], layer1=modules[1]), target=SMALL, **training).profile().ops
    assert [op.module for op in ops if op.added_by == "MergeCollectives"] == [shared]


def test_an_op_that_the_code_lacks_has_no_place(profile):
    streams = [op for op in profile.ops if op.type in ("HostLoad", "HostStore")]
    assert {(op.module, op.line) for op in streams} == {("", "")}


def test_places_are_stored(profile, tmp_path):
    profile.save(tmp_path)
    profile.save_csv(tmp_path / "ops.csv")
    assert Profile.load(tmp_path).ops == profile.ops
    expected = [(op.module, op.line) for op in profile.ops]
    stored = json.loads((tmp_path / "profile.json").read_text())["ops"]
    for rows in (stored, csv.DictReader((tmp_path / "ops.csv").read_text().splitlines())):
        assert [(row["module"], row["line"]) for row in rows] == expected


@pytest.mark.parametrize(
    ("name", "module", "layer"),
    [
        ("/m/encoder/layer.11/output/MatMul", "m.encoder.layer.11.output", "m.encoder.layer.11"),
        ("/layer1/layer1.0/down/down.0/Conv", "layer1.0.down.0", "layer1.0"),
        ("model/block12/dense/MatMul", "model/block12/dense", "model/block12"),
        ("head/pool/fc", "head/pool", "head"),
        ("h.3.mlp", "", ""),
    ],
)
def test_a_file_may_record_modules_in_its_names(name, module, layer):
    op = ipusim.compile(faults.mlp([8, 8], 2, [name]), target=SMALL).profile().op(name)
    assert (op.module, op.layer) == (module, layer)


def test_nothing_is_guessed_from_weights_or_neighbours():
    nodes = [("node_1", "MatMul", ["x", "encoder.layer.4.weight"]), ("node_2", "Tanh", ["node_1"])]
    model = faults.model(nodes, {"x": [2, 8]}, **{"encoder.layer.4.weight": faults.weights(8, 8)})
    assert {(op.module, op.layer) for op in ipusim.compile(model, target=SMALL).profile().ops} == {("", "")}


@pytest.mark.parametrize(
    ("loop", "inner", "module"), [("loop", "f", ""), ("rnn/loop", "f", "rnn"), ("loop", "cell/f", "cell")]
)
def test_a_loops_body_is_no_module(loop, inner, module):
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 20]>
        g (float[8] x) => (float[8] y) <bool on = {{1}}, int64 trips = {{50}}> {{
            ["{loop}"] y = Loop(trips, on, x) <
                body = b (int64 i, bool c, float[8] h) => (bool d, float[8] o) {{
                    d = Identity(c)  ["{inner}"] o = Tanh(h)
                }}
            >
        }}""")
    ops = ipusim.compile(model, target=SMALL).profile().ops
    assert [op.module for op in ops if op.type == "Tanh"] == [module]


@pytest.mark.parametrize("module", ["head", "head.fc2"])
def test_a_stage_can_start_at_a_module(model, module):
    ops = ipusim.compile(model, target=SMALL, split=[module]).profile().ops
    assert [(op.module, op.ipus) for op in ops if op.type == "MatMul"] == [
        ("body.blocks.10.mlp.0", (0,)),
        ("head.fc2", (1,)),
    ]
