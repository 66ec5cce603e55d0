"""Users' passes at their places in the list."""

import numpy as np
import pytest

import ipusim
from ipusim.compiler.compile import Compilation
from ipusim.compiler.options import Options
from ipusim.extend import Builder, Kind, graph_pass, ops, pattern, register
from ipusim.ir.verify import InvalidGraph
from ipusim.passes import registry
from tests.passes.test_calls import network
from tests.support.networks import TINY, chain, trainer


@pytest.fixture(autouse=True)
def nothing_registered(monkeypatch):
    monkeypatch.setattr(registry, "_REGISTERED", {})


def test_passes_stand_at_their_places_in_the_order_of_registration():
    graph_pass(after="First", name="Follower")(id)
    graph_pass(after="Autodiff", name="First")(id)
    graph_pass(after="Autodiff", name="Second")(id)
    graph_pass(before="Autodiff", name="Early")(id)
    graph_pass(after="Prune", name="Once")(id)
    register(pattern(ops.Neg, name="Pattern")(lambda b, node: None))
    names = " ".join(each.name for each in Compilation(chain(), Options()).passes)
    assert " Early Autodiff First Follower Second BackwardStages " in names
    assert " Prune Once Pattern SetPrecision " in names and names.count("Once") == 1


@pytest.mark.parametrize("options", [{}, {"split": ["l2"], "pipeline": True, "accumulation": 3}])
def test_a_pass_that_doubles_the_gradients_doubles_the_rate(options):
    expected = trainer(chain(), optimizer=ipusim.optim.SGD(0.2), **options)
    plain = trainer(chain(), **options)

    @graph_pass(after="Autodiff", name="Double")
    def double(graph):
        for x in graph.with_kind(Kind.GRADIENT):
            if x.of.is_trained:
                graph.replace(x, Builder(graph).like(x.producer)(ops.Mul(), x, 2))

    doubled, disabled = trainer(chain(), **options), trainer(chain(), disable_passes=["Double"], **options)
    assert str(disabled.graph) == str(plain.graph)
    for each in (doubled, expected):
        each.run(expected.sample_inputs())
    for name, w in expected.weights().items():
        np.testing.assert_allclose(doubled.weights()[name], w, atol=1e-6)


@pytest.mark.parametrize(("everywhere", "expected"), [(False, ["main"]), (True, ["layer", "block", "main"])])
def test_a_pass_may_run_on_every_region(everywhere, expected):
    seen = []
    graph_pass(before="Schedule", name="Look", everywhere=everywhere)(lambda graph: seen.append(graph.name))
    ipusim.compile(ipusim.extend.Model(network()), target=TINY)
    assert seen == expected


def test_a_pass_that_spoils_the_graph_is_named(monkeypatch):
    monkeypatch.delenv("IPUSIM_VERIFY")

    @graph_pass(after="UpdateOrdering")
    def read_too_late(graph):
        w = graph.values["l0_w"]
        graph.outputs["norm"] = Builder(graph)(ops.ReduceSum((0, 1)), w)

    with pytest.raises(InvalidGraph, match=r"(?s)overwrites %l0_w.*after the pass read_too_late"):
        trainer(chain())


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ({}, "needs one place"),
        ({"after": "Place", "before": "Autodiff"}, "needs one place"),
        ({"after": "Autodif"}, "did you mean 'Autodiff'"),
        ({"after": "Schedule"}, "put it before that"),
        ({"after": "Place", "name": "Prune"}, "a built-in pass is named Prune"),
    ],
)
def test_refusals(place, message):
    with pytest.raises(ipusim.Error, match=message):
        graph_pass(**place)(id)
        ipusim.compile(chain())
