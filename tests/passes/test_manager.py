import pytest

from ipusim import Error, ops
from ipusim.dtypes import FLOAT, HALF
from ipusim.ir import Builder, Graph, Role, Type
from ipusim.passes.manager import Pass, PassRunner


def run_passes(graph, passes, last=None, **options):
    PassRunner(graph, passes, **options).run(last)


def run(**options):
    ran = []
    passes = [
        Pass(name, lambda _, name: ran.append(name), name, optional=name == "Two")
        for name in ("One", "Two", "Three")
    ]
    run_passes(Graph(), passes, **options)
    return ran


def test_passes_run_in_order_up_to_the_last_less_those_disabled():
    assert run() == ["One", "Two", "Three"]
    assert run(disabled=["Two"]) == ["One", "Three"]
    assert run(last="Two") == ["One", "Two"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"disabled": ["One"]}, "cannot be left out"),
        ({"disabled": ["Tw"]}, "'Two'"),
        ({"last": "Tree"}, "'Three'"),
    ],
)
def test_a_required_or_unknown_pass_is_refused(options, message):
    with pytest.raises(Error, match=message):
        run(**options)


def test_verification_names_the_pass_at_fault():
    faulty = Pass("Faulty", lambda graph: graph.add_value("orphan", Type(FLOAT, ()), Role.RESULT))
    with pytest.raises(AssertionError, match="after the pass Faulty"):
        run_passes(Graph(), [Pass("Idle", id), faulty], verify_each=True)


@pytest.mark.parametrize(
    "damage",
    [
        lambda x, y: setattr(y, "type", Type(FLOAT, (3,))),
        lambda x, y: setattr(y, "name", "other"),
        lambda x, y: setattr(y.producer, "op", ops.Cast(HALF)),
        lambda x, y: setattr(y, "producer", None),
        lambda x, y: x.consumers.clear(),
    ],
)
def test_verification_notices_damage_to_a_graph_that_it_has_passed(damage):
    b = Builder()
    x = b.input("x", Type(FLOAT, (2,)))
    y = b(ops.Neg(), x)
    with pytest.raises(AssertionError, match="after the pass Faulty"):
        run_passes(b.finish(y), [Pass("Idle", id), Pass("Faulty", lambda _: damage(x, y))], verify_each=True)
