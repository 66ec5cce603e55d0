"""Names are labels: renaming every tensor and node changes no value and no cost."""

from collections import Counter
from copy import deepcopy

import numpy as np
import pytest

import ipusim
from ipusim import optim
from ipusim.onnx_io.nodes import at_any_depth
from ipusim.popart.prefixes import FUNCTIONS
from tests.support.networks import TINY, Net, chain, random_net, trainer
from tests.support.region_graphs import random_model

PREFIXES = [
    *(prefix() for name, prefix in FUNCTIONS.items() if "Specific" not in name and "Default" not in name),
    *("learningRate___default___", "adamBeta1___specific___", "scaledLearningRate0___default___"),
    *("Optimizer___", "Unrounded___", "probe/", "stage 1 ", "pipeline stage 0", "constant/", "loss_"),
]
SUFFIXES = [
    "",
    "",
    "_c0",
    "_c1",
    "__t0",
    "__re",
    "/io",
    ":out",
    ":0",
    "/1",
    "_grad",
    "_recomputed",
    "_unscaled",
]


def renamed(model, random):
    """The model, and the new name of each tensor and of each node."""
    model = deepcopy(model)
    graph = model.graph
    nodes = list(at_any_depth(graph.node))
    graphs = [graph, *(each.g for node in nodes for each in node.attribute if each.HasField("g"))]
    declared = [x for each in graphs for x in (*each.input, *each.initializer)]
    tensors = [*(x.name for x in declared), *(y for node in nodes for y in node.output)]

    def draw(names):
        stems = random.permutation(len(names))  # so that the alphabetical order changes too
        return {
            name: f"{random.choice(PREFIXES)}q{stem}{random.choice(SUFFIXES)}"
            for name, stem in zip(names, stems, strict=True)
        }

    of_tensors, of_nodes = draw(tensors), draw([node.name for node in nodes])
    for x in (*declared, *(y for each in graphs for y in each.output)):
        x.name = of_tensors[x.name]
    for node in nodes:
        node.name = of_nodes[node.name]
        node.input[:] = [x and of_tensors[x] for x in node.input]
        node.output[:] = [of_tensors[y] for y in node.output]
    return model, of_tensors, of_nodes


def training(optimizer, **options):
    return {"loss": ipusim.MeanSquaredError(), "optimizer": optimizer, **options}


PIPELINED = {"pipeline": True, "accumulation": 3, "split": True}
SETTINGS = {
    "inference": {},
    "inference, half, I/O tiles": {"precision": "half", "io_tiles": 1, "iterations": 2},
    "inference, pipelined": {"pipeline": True, "iterations": 3, "split": True},
    "SGD, automatic split": training(optim.SGD(optim.Tunable(0.1)), ipus=2),
    "momentum, replicas": training(optim.SGD(0.1, momentum=0.9), replicas=2, accumulation=2),
    "Adam, pipelined": training(optim.Adam(lr=optim.Tunable(0.01)), **PIPELINED),
    "LAMB, recomputed": training(optim.Lamb(), recompute=True, clip_norm=1.0),
    "RMSprop, serialised": training(optim.RMSprop(), serialize=True, accumulation=2),
    "Adam, state sharded and offloaded": training(
        optim.Adam(), replicas=2, shard_state=True, offload_state=True
    ),
    "half, scaled, pipelined": training(
        optim.AdamW(), precision="half", loss_scaling="auto", recompute=True, **PIPELINED
    ),
}


def costs(compiled):
    profile = compiled.profile()
    by_category = Counter(x.category for x in profile.variables)
    return profile.cycles, profile.peak_bytes.tolist(), by_category, [x.cycles for x in profile.steps]


@pytest.mark.filterwarnings("error::ipusim.errors.SimulationWarning")
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
@pytest.mark.parametrize("setting", SETTINGS)
def test_renaming_changes_no_value_and_no_cost(setting, seed):
    options, random = SETTINGS[setting], np.random.default_rng([seed, list(SETTINGS).index(setting)])

    def compiled(model, nodes):
        named = {"split": [nodes[firsts[-1]]], "serialize": {nodes[firsts[0]]: 2}}
        return ipusim.compile(
            model, target=TINY, **options | {k: v for k, v in named.items() if k in options}
        )

    while True:
        net, output, firsts = random_net(random, 3, training="optimizer" in options)
        is_tied = sum(x.name.startswith("w") for x in net.stored) < len(firsts)
        if not (is_tied and options.get("pipeline")):  # which cannot share a weight between IPUs
            break
    model = net.model(output)
    other, tensors, nodes = renamed(model, random)
    plain, labelled = compiled(model, {name: name for name in nodes}), compiled(other, nodes)

    def relabelled(arrays):
        return {tensors.get(name, name): x for name, x in arrays.items()}

    assert costs(labelled) == costs(plain)
    for step, mode in enumerate(["buffers", "tiles"]):
        inputs = plain.sample_inputs(step)
        expected = relabelled(plain.run(inputs, mode=mode))
        np.testing.assert_equal(labelled.run(relabelled(inputs), mode=mode), expected)
    if "optimizer" in options:
        np.testing.assert_equal(labelled.weights(), relabelled(plain.weights()))


@pytest.mark.parametrize("seed", range(5))
def test_renaming_changes_nothing_in_loops_and_branches(seed):
    model, inputs = random_model(seed)

    def outcome(names_seed):
        other, names, _ = renamed(model, np.random.default_rng([seed, names_seed]))
        compiled = ipusim.compile(other, target=TINY, loss=names["loss"], optimizer=optim.Adam())
        y = compiled.run({names[name]: x for name, x in inputs.items()})[names["y"]]
        return costs(compiled), y.tolist(), compiled.weights()[names["w"]].tolist()

    assert outcome(0) == outcome(1)


def test_a_tensor_named_like_the_loss_scale_goes_down_a_pipeline():
    net = Net()
    model = net.model(net("Neg", "y", net("Relu", "lossScaling_h", net.input())))
    compiled = ipusim.compile(model, target=TINY, split=["y"], pipeline=True, iterations=3)
    x = compiled.sample_inputs()["x"]
    np.testing.assert_array_equal(compiled.run({"x": x})["y"], -np.maximum(x, 0))


def test_a_constant_named_like_a_checkpoints_marker_is_not_one():
    net = Net()
    ratio = net.constant("Optimizer___ratio", np.float32(0.3))
    model = net.model(net("Dropout", "y", net.layer("l", net.input()), ratio))
    assert list(trainer(model).weights()) == ["l_w"]


def named(model, **names):
    for x in (*model.graph.input, *model.graph.initializer):
        x.name = names.get(x.name, x.name)
    for node in model.graph.node:
        node.input[:] = [names.get(x, x) for x in node.input]
        node.output[:] = [names.get(y, y) for y in node.output]
    return model


def test_an_intermediate_with_just_a_derived_name_is_what_its_anchor_returns():
    options = {"optimizer": optim.Adam(), "accumulation": 2}
    plain = trainer(chain(), anchors=["l0", "l0_out"], **options)
    names = {"l0": "Gradient___l1_w", "l0_out": "Accum___l1_w"}
    other = trainer(named(chain(), **names), anchors=list(names.values()), **options)
    inputs = plain.sample_inputs()
    np.testing.assert_equal(
        other.run(inputs), {names.get(name, name): y for name, y in plain.run(inputs).items()}
    )
    np.testing.assert_equal(other.weights(), plain.weights())


@pytest.mark.parametrize(
    ("tensor", "name"), [("x", "Accum___l1_w"), ("l0_w", "Accum___l1_w"), ("l0", "Accl1___l1_w")]
)
def test_a_true_clash_with_a_variable_is_refused(tensor, name):
    """The host knows inputs and weights by name, and a checkpoint puts the state beside all of the model."""
    with pytest.raises(ipusim.Error, match=f"needs the name '{name}'"):
        trainer(named(chain(), **{tensor: name}), optimizer=optim.Adam(), accumulation=2)
