"""Run the in-placing passes on a graph built by hand, and hold its values to the ops' references."""

import re

import numpy as np

from ipusim.dtypes import FLOAT
from ipusim.engine import Engine
from ipusim.ir import Builder, Type
from ipusim.opx import Defaults, Lowering
from ipusim.opx.program import OPTIMIZER_FROM_HOST, lower
from ipusim.target import Target
from tests.support.interpreter import interpret
from tests.support.passes import run_stretch

SQUARE = Type(FLOAT, (4, 4))


def start():
    b = Builder()
    return b, b.input("x", SQUARE), b.input("y", SQUARE)


def preferring(b, **priorities):
    return b.with_settings(inplace_priorities=tuple(priorities.items()))


def in_placed(graph, disabled=(), ipus=1):
    """The printed type of each node, by the name of its output. Both engines run the result twice."""
    random = np.random.default_rng(0)
    inputs = {x.name: random.uniform(0, 1, x.shape).astype(x.dtype) for x in graph.inputs}
    expected = interpret(graph, inputs)
    run_stretch(graph, "Schedule", "InPlace", disabled)
    g = Lowering(Target.load("gc200", tiles=4), ipus, 1, Defaults())
    lower(g, graph, {}, iterations=1, accumulation=1)
    engine = Engine(g)
    engine.run(program=OPTIMIZER_FROM_HOST)
    for mode in ("buffers", "buffers", "tiles", "tiles"):
        results = engine.run({name: x for name, x in inputs.items() if name in g.streams}, mode=mode)
        for name, y in expected.items():
            np.testing.assert_allclose(results[f"{name}:out"], y, rtol=1e-4, atol=1e-5, err_msg=name)
    return printed_types(graph)


def printed_types(graph):
    return dict(re.findall(r"^  %(\S+): .*? = (\w+)\(", str(graph), re.MULTILINE))
