"""Outlining. The oracle is the same model compiled without it, in which every node is lowered by itself."""

import functools
import gc
import re
import sys
from collections import Counter
from itertools import product
from operator import attrgetter

import numpy as np
import pytest

import ipusim
from ipusim import ops, optim
from ipusim.examples import Layers
from ipusim.examples.transformers import Config, bert
from ipusim.extend import Model, Op, op, opx
from ipusim.ir import Builder, Type
from ipusim.passes.outline import outline
from ipusim.tile.liveness import analyse
from ipusim.tile.program import CopyArguments
from tests.support.networks import TINY, Net, chain, random_net, trainer
from tests.support.onnx_models import assert_same, parse, run_onnxruntime
from tests.support.tiles import assert_bytes_charged

WITHOUT = {"disable_passes": ["Outline"]}
PAIR = Type(np.dtype(np.float32), (2,))
PIPELINE = {"split": ["encoder/layer0/attention/query", "prediction/select"], "stage_ipus": [0, 1, 0]}
PIPELINE |= {"pipeline": True, "accumulation": 5}
TRAININGS = {
    "plain": {},
    "half": {"precision": "half"},
    "pipelined": PIPELINE,
    "recomputed": {**PIPELINE, "recompute": True},
    "sharded": {"replicas": 2, "shard_state": True, "precision": "half", "accumulation": 2},
    "offloaded": {"offload_state": True, "ipus": 2},
    "guarded": {"precision": "half", "loss_scaling": "auto", "clip_norm": 1.0, "replicas": 2, "ipus": 2},
}


def small_bert(layers=4, training=False, **options):
    config = Config(layers=layers, width=16, heads=2, vocabulary=20, positions=8, epsilon=1e-5)
    options = {"target": TINY, **options} | ({"optimizer": optim.Adam()} if training else {})
    graph, loss, sampler = bert(Layers(training), 1, 4, config)
    return ipusim.compile(Model.as_marked(graph, loss=loss, sampler=sampler), **options)


def assert_identical_runs(model, plain):
    for seed, mode in enumerate(("buffers", "tiles")):
        inputs = plain.sample_inputs(seed)
        np.testing.assert_equal(model.run(inputs, mode=mode), plain.run(inputs, mode=mode))
    for name, value in plain.graph.values.items():
        if value.data:
            np.testing.assert_array_equal(model.read(name), plain.read(name), err_msg=name)


def layers_of(graph):
    spans = {node.spans[0]: None for node in graph if node.spans and len(node.spans[0].nodes) > 1}
    return [(span.function, "".join(node.op.type[0] for node in span.nodes)) for span in spans]


def unary_chain(letters):
    kinds = {"T": ops.Tanh, "E": ops.Exp, "R": ops.Relu, "N": ops.Neg, "S": ops.Sigmoid}
    b = Builder()
    x = b.input("x", PAIR)
    for letter in letters:
        x = b(kinds[letter](), x)
    graph = b.finish(b(ops.Log(), x))
    outline(graph)
    return graph


def test_the_longest_saving_repeat_becomes_the_layer():
    assert layers_of(unary_chain("N" + "TETER" * 3 + "TE")) == [("layer_0", "TETER")] * 3
    assert layers_of(unary_chain("TERTER" + "S" + "NNENNE")) in (
        [(first, "TER")] * 2 + [(second, "NNE")] * 2
        for first, second in (("layer_0", "layer_1"), ("layer_1", "layer_0"))
    )
    assert layers_of(unary_chain("TERNTER")) == []


def test_an_op_that_comes_again_is_a_function_wherever_it_is():
    functions = [node.spans[0].function if node.spans else None for node in unary_chain("TETR")]
    assert functions == ["Tanh_0", None, "Tanh_0", None, None]


def test_layers_that_are_wired_differently_are_different_functions():
    net = Net()
    x = net.input()
    for index in range(4):
        first = net("Softmax", f"s{index}", net("MatMul", f"m{index}", x, net.weight(f"w{index}")))
        x = net("Sub", f"d{index}", *((first, x) if index == 2 else (x, first)))
    model = net.model(net("Softmax", "y", x))
    assert_identical_runs(*(ipusim.compile(model, target=TINY, **each) for each in ({}, WITHOUT)))


def test_zeros_of_two_signs_are_not_the_same_operand():
    net = Net()
    x = net.input()
    products = [
        net("Mul", f"y{index}", x, net.constant(f"zero{index}", np.float32(zero)))
        for index, zero in enumerate((0.0, -0.0))
    ]
    results = ipusim.compile(net.model(*products), target=TINY).run({"x": np.ones((2, 4), np.float32)})
    assert [np.signbit(results[name]).all() for name in products] == [False, True]


def test_an_opx_runs_once_for_all_layers_and_ipus():
    runs = []

    @op
    class Doubled(Op):
        def infer(self, x):
            return x

        def reference(self, x):
            return 2 * x

    @opx(Doubled)
    def doubled(g, node, op, x):
        runs.append(node)
        return ipusim.tilelib.map(g, lambda x: 2 * x, x, name=node.name)

    b = Builder()
    y = b(ops.Tanh(), b.input("x", PAIR))
    for ipu in range(3):
        y = b(ops.IpuCopy((ipu - 1,), ipu), y) if ipu else y
        for _ in range(2):
            y = b.with_settings(ipu=ipu)(Doubled(), y)
    graph = b.finish(y)
    outline(graph)
    g = ipusim.opx.Lowering(TINY, 3, 1, ipusim.opx.Defaults())
    ipusim.opx.program.lower(g, graph, {}, 1, 1)
    assert len(runs) == 1
    [result] = ipusim.Engine(g).run({"x": np.float32([1, 2])}, mode="tiles").values()
    np.testing.assert_allclose(result, 64 * np.tanh([1, 2]), 1e-6)
    assert [step.ipus for step in ipusim.Profile.of(g).steps if step.origin.type == "Doubled"] == [
        (ipu,) for ipu in (0, 0, 1, 1, 2, 2)
    ]


def test_more_layers_add_calls_and_no_code():
    few, many = (small_bert(layers) for layers in (4, 12))
    assert str(few.program).count("execute") == str(many.program).count("execute")
    assert len(re.findall(r"^call layer_", str(many.program), re.MULTILINE)) >= 11
    for category in ("vertex code", "exchange code", "vertex state"):
        np.testing.assert_array_equal(*(x.profile().reserved_tiles(category) for x in (few, many)))
    plain = small_bert(12, **WITHOUT).profile()
    assert (
        plain.reserved_tiles("exchange code").sum() > 2 * many.profile().reserved_tiles("exchange code").sum()
    )


@pytest.mark.slow
@pytest.mark.parametrize("options", TRAININGS.values(), ids=TRAININGS)
def test_training_gives_the_same_bits_with_dropout_and_stochastic_rounding(options):
    model, plain = (small_bert(3, True, **options, **each) for each in ({}, WITHOUT))
    assert "call layer_" in str(model.program) and "call layer_" not in str(plain.program)
    assert_identical_runs(model, plain)


@pytest.mark.parametrize("seed", range(12))
def test_random_layers_give_the_same_bits(seed):
    random = np.random.default_rng(seed)
    net, y, firsts = random_net(random, 8)
    options = {"split": [firsts[4]]} if seed % 2 else {}
    assert_identical_runs(*(trainer(net.model(y), **options, **each) for each in ({}, WITHOUT)))


@pytest.mark.parametrize("options", [{}, {"training": True, **PIPELINE}], ids=["inference", "pipelined"])
def test_each_call_keeps_its_provenance_and_its_cost(options):
    profile, plain = (small_bert(**options, **each).profile() for each in ({}, WITHOUT))

    def steps(profile):
        own = (step for step in profile.steps if "argument" not in step.name and "copy of" not in step.name)
        fields = attrgetter("name", "origin", "ipus", "stage", "executions", "flops", "cycles.compute")
        return Counter((*fields(step), profile.step_tiles(step).compute_cycles.sum()) for step in own)

    def variables(profile):
        own = (x for x in profile.variables if "/argument" not in x.name and x.type)
        return sorted((x.name, x.type, x.category, repr(x.origin), x.always_live) for x in own)

    assert steps(profile) == steps(plain)
    assert variables(profile) == variables(plain)
    assert "⟦" not in str(profile.to_dict())
    assert profile.op("encoder/layer3/attention/key").layer == "encoder/layer3"


def test_weights_are_copied_in_by_steps_of_the_program():
    model, plain = (ipusim.compile(chain(4, width=32), target=TINY, **each) for each in ({}, WITHOUT))
    copies = [step for step in model.profile().steps if step.kind == "copy"]
    assert len(copies) >= 3 and all(step.moves[0].tensor == f"{step.origin.name}_w" for step in copies)
    assert min(step.cycles.total for step in copies) > 32 * 32 * 4 / TINY.tiles / TINY.vector_bytes
    assert model.profile().cycles.total > plain.profile().cycles.total
    assert_identical_runs(model, plain)
    model.run(model.sample_inputs(), mode="tiles")
    assert_bytes_charged(model._engine, model.profile())


def test_per_tile_mode_needs_the_copy_and_whole_buffers_read_the_weight():
    model = ipusim.compile(chain(4, width=32), target=TINY)
    inputs, g = model.sample_inputs(), model._lowered
    copies = {code for code, _, _ in analyse(g).steps if isinstance(code, CopyArguments)}
    for copy in copies:  # spoil it, so that it brings the first row alone
        [(weight, local)] = copy.pairs
        object.__setattr__(copy, "pairs", ((weight[:1].broadcast(weight.shape), local),))
    whole, tiled = (ipusim.Engine(g).run(inputs, mode=mode)["l3_out:out"] for mode in ("buffers", "tiles"))
    expected = ipusim.compile(chain(4, width=32), target=TINY).run(inputs)["l3_out"]
    np.testing.assert_array_equal(whole, expected)
    assert np.abs(tiled - expected).max() > 0.1


def test_a_weight_that_all_calls_share_is_not_copied():
    net = Net(width=32)
    x, w = net.input(), net.weight("w")
    for index in range(4):
        x = net.layer(f"l{index}", x, w)
    program = str(ipusim.compile(net.model(x), target=TINY).program)
    assert "call MatMul_0" in program and "copy" not in program


def test_like_steps_inside_one_op_call_one_routine():
    net = Net(rows=1, width=4096)
    norm = net("LayerNormalization", "y", net.input(), net.weight("scale", 4096), net.weight("bias", 4096))
    model = ipusim.compile(net.model(norm), target=ipusim.Target.load("gc200", tiles=64))
    routines = re.findall(r"execute y/(\w+)\b.*# calls (\w+)", str(model.program))
    assert ("mean", "routine_0") in routines and ("variance", "routine_0") in routines
    shared = model.profile().reserved_tiles("exchange code").sum()
    for code, _, _ in analyse(model._lowered).steps:
        if isinstance(code, ipusim.tile.Execute):
            code.routine = None
    assert ipusim.Profile.of(model._lowered).reserved_tiles("exchange code").sum() > shared


def test_an_error_at_run_time_names_the_layer_that_failed():
    net = Net()
    x, results = net.input(), []
    for index in range(4):
        rows = net("Cast", f"rows{index}", net("Floor", f"floor{index}", net.input(f"i{index}")), to=7)
        results.append(net("Softmax", f"s{index}", net("Gather", f"pick{index}", x, rows)))
    model = ipusim.compile(net.model(net("Concat", "y", *results, axis=0)), target=TINY)
    inputs = {name: np.zeros(type.shape, type.dtype) for name, type in model.inputs.items()}
    assert "call Gather_0" in str(model.program)
    with pytest.raises(ipusim.Error, match=r"^Gather 'pick2': "):
        model.run(inputs | {"i2": inputs["i2"] + 9})


def test_forward_recomputed_backward_and_updated_layers_are_calls_despite_their_dropout_keys():
    graph = small_bert(6, True, recompute=True, **PIPELINE).graph
    products = [
        node for node in graph if node.op.type in ("MatMul", "AdamVarUpdate") and "/layer" in node.name
    ]
    assert sum(len(node.spans) == 2 for node in products) > 0.7 * len(products)


def test_layers_inside_a_branch_are_outlined():
    layers = " ".join(
        f"m{n} = MatMul(h{n}, w{n}) t{n} = Tanh(m{n}) h{n + 1} = Softmax(t{n})" for n in range(6)
    )
    text = f"""(float[2, 32] h0, bool deep) => (float[2, 32] y) {{
        y = If(deep) <
            then_branch = long () => (float[2, 32] h6) {{ {layers} }},
            else_branch = short () => (float[2, 32] n) {{ n = Neg(h0) }}
        >
    }}"""
    random = np.random.default_rng(0)
    source = parse(text, **{f"w{n}": random.normal(size=(32, 32)).astype(np.float32) for n in range(6)})
    model = ipusim.compile(source, target=TINY)
    assert str(model.program).count("call layer_") >= 5
    for deep, mode in product((True, False), ("buffers", "tiles")):
        inputs = {"h0": random.normal(size=(2, 32)).astype(np.float32), "deep": np.array(deep)}
        assert_same(model.run(inputs, mode=mode), run_onnxruntime(source, inputs))


def test_an_anchor_inside_a_layer_is_returned():
    name = "encoder/layer2/attention/softmax"
    assert_identical_runs(*(small_bert(anchors=[name], **each) for each in ({}, WITHOUT)))


@pytest.mark.slow
def test_no_prediction_depends_on_a_cache(monkeypatch):
    def predictions():
        profile = small_bert(3, True, **PIPELINE).profile()
        return profile.cycles, profile.peak_bytes.tolist(), profile.ops

    expected = predictions()
    caches = [x for x in gc.get_objects() if type(x) is type(functools.cache(abs))]
    modules = [x for name, x in list(sys.modules.items()) if name.startswith("ipusim.")]
    shrunk = 0
    for cache in caches:
        tiny = functools.lru_cache(1)(cache.__wrapped__)
        for module in modules:
            for name in [name for name, x in vars(module).items() if x is cache]:
                monkeypatch.setattr(module, name, tiny)
                shrunk += 1
    assert shrunk > 20 and predictions() == expected
