"""Replicas that share their batch norms' statistics train as one replica with their batches joined."""

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper

import ipusim
from ipusim import optim

SMALL = ipusim.Target.load(tiles=8)


def network(batch, layers=2):
    layer = """
        c{0} = Conv(h{0}, w{0})
        n{0}, m{0}, v{0} = BatchNormalization<training_mode = 1>(c{0}, s{0}, b{0}, mean{0}, variance{0})
        h{1} = Tanh(n{0})"""
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        main (float[{batch}, 6, 3, 2] h0) => (float[{batch}, 6, 3, 2] h{layers}) {{
            {"".join(layer.format(index, index + 1) for index in range(layers))}
        }}""")
    random = np.random.default_rng(0)
    for index in range(layers):
        for name, shape in {"w": (6, 6, 1, 1), "s": 6, "b": 6, "mean": 6, "variance": 6}.items():
            array = random.uniform(0.5, 1.5, shape) if name != "w" else random.normal(size=shape)
            model.graph.initializer.append(
                numpy_helper.from_array(array.astype(np.float32), f"{name}{index}")
            )
    return model


def trainer(batch, **options):
    settings = {"target": SMALL, "loss": ipusim.MeanSquaredError(), "optimizer": optim.SGD(lr=0.1)}
    return ipusim.compile(network(batch), **settings, **options)


def feeds(replicas, offset=0):
    """Each replica's data has a mean of its own."""
    x, targets = np.random.default_rng(1).normal(size=(2, replicas, 2, 6, 3, 2)).astype(np.float32)
    return {
        "h0": x + offset + np.arange(replicas, dtype=np.float32).reshape(-1, 1, 1, 1, 1),
        "targets": targets,
    }


@pytest.mark.parametrize("mode", ["buffers", "tiles"])
@pytest.mark.parametrize("options", [{}, {"recompute": True}], ids=str)
@pytest.mark.parametrize("replicas", [2, 4])
def test_a_group_trains_as_one_large_batch(replicas, options, mode):
    shared, joined = (
        trainer(2, replicas=replicas, norm_replicas=replicas, **options),
        trainer(2 * replicas),
    )
    fed = feeds(replicas)
    for _ in range(2):
        got = shared.run(fed, mode=mode)
        expected = joined.run({name: x.reshape(-1, 6, 3, 2) for name, x in fed.items()})
        np.testing.assert_allclose(got["h2"].reshape(-1, 6, 3, 2), expected["h2"], atol=2e-5)
    for name, weight in joined.weights().items():
        np.testing.assert_allclose(shared.weights()[name], weight, rtol=1e-5, atol=1e-5, err_msg=name)


def test_neighbours_form_the_groups_and_a_large_mean_does_not_cancel():
    fed = feeds(4, offset=300)
    got = trainer(2, replicas=4, norm_replicas=2).run(fed)["h2"]
    for pair in (slice(0, 2), slice(2, 4)):
        expected = trainer(4).run({name: x[pair].reshape(4, 6, 3, 2) for name, x in fed.items()})["h2"]
        np.testing.assert_allclose(got[pair].reshape(4, 6, 3, 2), expected, atol=1e-3)


def test_each_norm_and_each_gradient_crosses_the_links_once():
    plain, shared = (trainer(2, replicas=2, norm_replicas=n).profile() for n in (1, 2))
    counts = [sum(step.executions for step in each.steps if step.cycles.link) for each in (plain, shared)]
    assert counts[1] == counts[0] + 2 * 2


def test_what_cannot_be_shared_is_refused():
    with pytest.raises(ipusim.Error, match="must divide the 3 replicas"):
        trainer(2, replicas=3, norm_replicas=2)
    with pytest.raises(ipusim.Error, match="the model has none"):
        ipusim.compile("example:mlp", replicas=2, norm_replicas=2)
