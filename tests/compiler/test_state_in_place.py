"""Writing one position of a cache [batch, heads, length, dim] neither copies it nor takes a second buffer."""

import numpy as np
import pytest

from ipusim import Target, ops
from tests.support.onnx_models import parse
from tests.support.state import assert_follows, compile

CHIP = Target.load("gc200", tiles=32)
SWAP = "Transpose<perm = [2, 1, 0, 3]>"
WRITES = {
    "TensorScatter": "at = Expand(i, two)  NEW = TensorScatter(OLD, x, at)",
    "ScatterND": f"""at = Reshape(i, unit)  t = {SWAP}(OLD)  u = {SWAP}(x)
        s = ScatterND(t, at, u)  NEW = {SWAP}(s)""",
    "ScatterND add": f"""at = Reshape(i, unit)  t = {SWAP}(OLD)  u = {SWAP}(x)
        s = ScatterND<reduction = "add">(t, at, u)  NEW = {SWAP}(s)""",
    "ScatterElements": "shape = Shape(x)  at = Expand(i, shape)  NEW = ScatterElements<axis = 2>(OLD, at, x)",
    "static slice": "p, _, q = Split<axis = 2>(OLD, sizes)  NEW = Concat<axis = 2>(p, x, q)",
    "static slice of a slice": """first, second = Split<num_outputs = 2>(OLD)
        u, _ = Split<num_outputs = 2>(x)  p, w, q = Split<axis = 2>(second, sizes)
        s = Concat<axis = 2>(p, u, q)  NEW = Concat<axis = 0>(first, s)""",
    "scatter into a slice": """first, second = Split<num_outputs = 2>(OLD)  u, _ = Split<num_outputs = 2>(x)
        s = TensorScatter(second, u, i)  NEW = Concat<axis = 0>(first, s)""",
    "slice scattered back": """_, second = Split<num_outputs = 2>(OLD)  u, w = Split<num_outputs = 2>(x)
        s = TensorScatter(second, u, i)  NEW = ScatterND(OLD, last, s)""",
    "two writes": """p, _, q = Split<axis = 2>(OLD, sizes)  s = Concat<axis = 2>(p, x, q)
        at = Expand(i, two)  NEW = TensorScatter(s, x, at)""",
}


def attention(write, length, reads="present"):
    text = f"""(float[2, 2, {length}, 16] past, float[2, 2, 1, 16] x, int64[1] i) => (present, y) {{
        {write.replace("OLD", "past").replace("NEW", "present")}
        keys = Transpose<perm = [0, 1, 3, 2]>({reads})  scores = MatMul(x, keys)  y = ReduceMax(scores)
    }}"""
    return parse(text, 24, two=[2], unit=[1, 1], last=[[1]], sizes=[3, 1, length - 4])


def writing_cycles(profile):
    return sum(op.cycles.total for op in profile.ops if op.type not in ("MatMul", "ReduceMax"))


def assert_holds_one_cache(profile, cache_bytes):
    tiles = [profile.tile(0, number).categories for number in range(CHIP.tiles)]
    assert sum(each.get("model state", 0) for each in tiles) == cache_bytes
    passing = sum(each.get("temporaries", 0) + each.get("exchange buffers", 0) for each in tiles)
    assert passing < cache_bytes / 3


@pytest.mark.parametrize("reads", ["present", "past"])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_costs_the_same_in_a_longer_cache(name, reads):
    short, long = (compile(attention(WRITES[name], n, reads), target=CHIP).profile() for n in (512, 4096))
    assert writing_cycles(long) < writing_cycles(short) + 200  # a copy would add 3,584 at the least
    assert_holds_one_cache(long, 2 * 2 * 4096 * 16 * 4)


@pytest.mark.parametrize("name", WRITES)
def test_values(name):
    model = attention(WRITES[name], 24)
    assert_follows(compile(model), model, mode="tiles", runs=2)


def test_an_element_wise_function_needs_no_second_buffer():
    decay = "k = Sigmoid(x)  p = Mul(OLD, k)  q = Add(p, x)  NEW = Tanh(q)"
    for disabled in ([], ["FuseElementwise"]):
        compiled = compile(attention(decay, 4096), target=CHIP, disable_passes=disabled)
        assert not any(isinstance(node.op, ops.Assign | ops.Snapshot) for node in compiled.graph)
    assert compiled.profile().tile(0, 0).categories["temporaries"] < 4096 * 64 * 4 / CHIP.tiles / 3


def layers(count, length):
    inputs = "".join(f"float[1, 4, {length}, 16] k{n}, " for n in range(count))
    body = "".join(
        f"""[write{n}] c{n} = TensorScatter(k{n}, x{n}, i)  t{n} = Transpose<perm = [0, 1, 3, 2]>(c{n})
        s{n} = MatMul(x{n}, t{n})  m{n} = ReduceMean(s{n}, last)
        h{n} = Add(x{n}, m{n})  x{n + 1} = Tanh(h{n})
        """
        for n in range(count)
    )
    state = {f"k{n}": f"c{n}" for n in range(count)}
    outputs = ", ".join([*state.values(), f"x{count}"])
    text = f"({inputs} float[1, 4, 1, 16] x0, int64[1] i) => ({outputs}) {{ {body} }}"
    return parse(text, 24, last=[-1]), state


def test_layers_share_code_but_no_call_copies_a_cache():
    compiled = compile(*layers(4, 4096), target=CHIP)
    assert "call layer_0(" in str(compiled.program)
    assert_holds_one_cache(compiled.profile(), 4 * (cache_bytes := 4 * 4096 * 16 * 4))
    assert max(op.received_bytes for op in compiled.profile().ops) < cache_bytes / 3


@pytest.mark.parametrize(
    "options", [{}, {"ipus": 2}, {"ipus": 2, "pipeline": True}, {"precision": "half"}], ids=str
)
def test_layers(options):
    model, state = layers(4, 8)
    compiled = compile(model, state, iterations=2, **options)
    assert not any(isinstance(node.op, ops.Assign | ops.Snapshot) for node in compiled.graph)
    tolerance = 0.05 if "precision" in options else 1e-4
    assert_follows(compiled, model, state, "tiles", iterations=2, tolerance=tolerance, runs=1)
    assert compiled.read("k0").dtype == (np.float16 if "precision" in options else np.float32)
