"""What is divided and which collectives it takes, and that inference gives the plain run's results."""

import numpy as np
import pytest

import ipusim
from ipusim import ops, tilelib
from ipusim.compiler.compile import Compilation
from ipusim.compiler.options import Options
from ipusim.dtypes import FLOAT
from ipusim.extend import Model, Op, opx
from ipusim.optim import SGD
from ipusim.passes.parallel.division import Division
from tests.support.decoders import PROMPTS, assert_continues, tiny_decoder
from tests.support.divisible import CHIP, RandomModel, Sketch, assert_as_plain, collectives, transformer


def divided(model, shards, **options):
    compilation = Compilation(model, Options.of({"target": CHIP, "tensor_parallel": shards, **options}))
    compilation.run_passes("TensorParallel")
    return compilation


def test_segments_are_divided_alike_and_padded_with_the_last_unit():
    division = Division(0, (6, 3, 3), units=3, shards=2)
    assert division.indices().tolist() == [[0, 1, 2, 3, 6, 7, 9, 10], [4, 5, 4, 5, 8, 8, 11, 11]]
    assert division.holders().tolist() == [2, 2, 1, 1, 2, 1, 2, 1]


@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"heads": 9, "groups": 3},
        {"fused": "thirds", "groups": 2},
        {"fused": "heads"},
        {"fused": "axis", "heads": 3},
    ],
    ids=str,
)
def test_a_transformer_gets_megatrons_layout(shape):
    """Two all-reduces a layer each way, one for the embedding and for its gradient, three for the loss."""
    trainer = divided(transformer(**shape), 4, optimizer=SGD())
    assert collectives(trainer) == (2 * 2 * 2 + 2 + 3, 0)
    assert all(x.sharding for x in trainer.graph.values.values() if x.is_trained and x.type.rank == 2)


def test_a_tied_table_of_an_odd_length_is_stored_once():
    graph = divided("example:gpt2", 4).graph
    [table] = (x for x in graph.values.values() if x.sharding and 50257 in x.sharding.whole)
    assert table.shape == (12565, 768)


def test_parallel_branches_share_one_all_reduce():
    net = Sketch()
    x = net.input(2, 4)
    first, second = (net.linear(net.b(ops.Relu(), net.linear(x, 6)), 4) for _ in range(2))
    model = net.model(net.b(ops.Add(), net.b(ops.Add(), first, x), second))
    assert collectives(assert_as_plain(model, 2)) == (1, 0)


@pytest.mark.parametrize("seed", range(100, 103))
def test_random_models(seed):
    assert_as_plain(RandomModel(seed, steps=8).finished(), 2 + seed % 4)


class Reversed(Op):
    def infer(self, x):
        return x


@opx(Reversed)
def reversed_rows(g, node, op, x):
    return tilelib.copy(g, x.slice([range(x.shape[0]), range(x.shape[1])[::-1]]), node.name, "reversed")


def test_an_op_without_a_rule_gets_its_operand_whole():
    net = Sketch()
    model = net.model(net.linear(net.b(Reversed(), net.linear(net.input(2, 4), 7)), 6))
    compiled = assert_as_plain(model, 2)
    assert [compiled.graph.value(name).shape for name in ("w0", "w2")] == [(4, 4), (7, 3)]


def test_padding_that_is_not_finite_stays_out_of_sums():
    net = Sketch()
    x = net.input(2, 4)
    w = net.b.initializer("w", np.array([[1, 1, 100]] * 4, FLOAT))
    huge = net.b(ops.Exp(), net.b(ops.MatMul(), x, w))
    net.b.graph.outputs["y"] = net.b(ops.MatMul(), huge, net.b.initializer("v", np.ones((3, 2), FLOAT)))
    compiled = ipusim.compile(Model(net.b.graph), target=CHIP, tensor_parallel=2)
    y = compiled.run({x.name: np.array([[0] * 4, [1] * 4], FLOAT)})["y"]
    assert y.tolist() == [[3, 3], [np.inf, np.inf]]


def test_memory_falls():
    net = Sketch()
    model = net.model(net.linear(net.b(ops.Relu(), net.linear(net.input(1, 256), 1001)), 256))
    alone, shared = (ipusim.compile(model, target=CHIP, tensor_parallel=n).profile() for n in (1, 4))
    assert shared.ipus == 4 and shared.peak_bytes.max() < 0.35 * alone.peak_bytes.max()


@pytest.mark.slow
def test_a_cache_is_divided_by_heads_and_written_in_place():
    llm = tiny_decoder(tensor_parallel=3, ipus=6)
    assert_continues(PROMPTS, *llm.generate(PROMPTS, 2, return_logits=True))
    graph = llm.executable().graph
    caches = [x for x in graph.values.values() if x.is_state and x.type.rank == 4]
    assert {(x.sharding.whole[1], x.shape[1]) for x in caches} == {(2, 1)}
    writes = [node for node in graph if isinstance(node.op, ops.WriteIntoState)]
    assert {node.inputs[0] for node in writes if node.overwrites == 0} >= set(caches)


def test_divided_state_is_read_and_written_whole():
    net = Sketch()
    total = net.input(2, 5)
    new = net.b(ops.Add(), total, net.b(ops.MatMul(), net.input(2, 4), w := net.weight(4, 5)))
    net.b.graph.outputs = {"new": new, "y": net.linear(new, 3)}
    compiled = ipusim.compile(Model(net.b.graph), target=CHIP, tensor_parallel=2, state={"x0": "new"})
    first, x = np.arange(10, dtype=FLOAT).reshape(2, 5), np.eye(2, 4, dtype=FLOAT)
    compiled.write("x0", first)
    compiled.run({"x1": x})
    assert compiled.graph.value("x0").shape == (2, 3)
    np.testing.assert_allclose(compiled.read("x0"), first + w.known()[:2], 1e-6)


def test_one_key_value_head_is_gathered_before_the_cache_and_not_after():
    sizes = {"layers": 1, "hidden": 64, "heads": 4, "kv_heads": 1, "intermediate": 96, "vocabulary": 80}
    compilation = tiny_decoder(tensor_parallel=2, dims=sizes).compilation()
    compilation.run_passes("TensorParallel")
    assert not any(x.sharding for x in compilation.graph.values.values() if x.is_state)
    assert compilation.graph.value("decoder/layer0/attention/query/weight").shape == (64, 32)


def test_quantised_weights_are_divided_in_whole_groups():
    net = Sketch()
    model = net.model(net.linear(net.b(ops.Relu(), net.linear(net.input(2, 64), 96)), 64))
    compiled = assert_as_plain(model, 2, weight_bits=4)
    products = [node for node in compiled.graph if isinstance(node.op, ops.QuantizedMatMul)]
    assert [node.inputs[1].shape for node in products] == [(64, 2, 16), (64, 2, 16)]
    assert collectives(compiled) == (1, 0)


def test_the_automatic_split_reckons_with_divided_weights():
    """The first layers take the time and the last ones the memory, which binds only if it is not divided."""
    net = Sketch()
    x = net.input(2048, 32)
    for _ in range(6):
        x = net.linear(x, 32)
    x = net.part(x, 0, 0, 1)
    for _ in range(7):
        x = net.linear(x, 384)
    model = net.model(x)

    def first_of_second_stage(shards):
        compilation = Compilation(
            model, Options.of({"target": CHIP, "ipus": 2 * shards, "tensor_parallel": shards})
        )
        compilation.run_passes("Place")
        products = (node for node in compilation.graph.sorted() if isinstance(node.op, ops.MatMul))
        return [node.settings.ipu for node in products].index(1)

    assert first_of_second_stage(4) <= 6 < first_of_second_stage(1)


def test_a_group_of_ipus_takes_its_least_memory_proportion():
    options = Options.of({"tensor_parallel": 2, "ipus": 4, "memory_proportion": [0.5, 0.3, 0.2, 0.6]})
    assert options.memory_proportions(2) == (0.3, 0.2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ipus": 3}, "ipus is 3, which is no multiple of tensor_parallel=2"),
        ({"ipus": 4, "stage_ipus": [0, 2]}, "names tensor-parallel group 2, but ipus is 4.*give ipus=6"),
        ({"ipus": 2, "split": ["linear9"]}, "split makes 2 stages, but ipus is 2; give ipus=4"),
        ({"pipeline": True}, "give ipus=4 or more"),
        ({"memory_proportion": [0.5]}, "has 1 values, but ipus is 2"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ipusim.Error, match=message):
        ipusim.compile(transformer(layers=1), target=CHIP, tensor_parallel=2, **options)


def test_a_weights_gradient_is_divided_though_that_of_its_result_is_whole():
    net = Sketch()
    model = net.model(net.b(ops.Softmax(1), net.linear(net.input(16, 4), 7)))
    trainer = assert_as_plain(model, 2, ("buffers",), optimizer=SGD(0.1))
    assert trainer.graph.value("Gradient___w0").shape == (4, 4)


def test_clipping_and_the_loss_scale_take_no_all_reduce_for_each_weight():
    options = {"optimizer": SGD(), "precision": "half", "loss_scaling": "auto"}
    scaled, clipped = (divided(transformer(), 2, **options, clip_norm=norm) for norm in (None, 1.0))
    assert collectives(clipped)[0] == collectives(scaled)[0] + 1


def test_a_model_with_nothing_to_divide_is_warned_of():
    net = Sketch()
    with pytest.warns(ipusim.SimulationWarning, match="tensor_parallel=2 divides nothing"):
        divided(net.model(net.b(ops.MatMul(), net.input(2, 4), net.input(4, 4))), 2)
