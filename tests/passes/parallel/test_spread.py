"""More shards than key-value heads: each of those is repeated, and its query heads are divided."""

import numpy as np
import pytest

from ipusim import ops
from ipusim.ops.attention import attention
from ipusim.optim import SGD
from ipusim.passes.parallel.division import Division
from tests.support.decoders import PROMPTS, TINY, assert_continues, tiny_decoder
from tests.support.divisible import Sketch, assert_as_plain, collectives, transformer
from tests.support.onnx_decoder_files import decoder_file
from tests.support.onnx_decoders import assert_generates_as_onnxruntime


def test_a_segment_with_fewer_units_is_repeated():
    division = Division(0, (4, 2), units=4, shards=5, copies=(1, 2))
    assert division.indices().tolist() == [[0, 4], [1, 4], [2, 5], [3, 5], [3, 5]]


@pytest.mark.parametrize(("shards", "heads", "groups"), [(2, 6, 2), (4, 3, 1), (8, 3, 1), (9, 1, 1)])
def test_a_shards_heads_of_nine_in_three_groups(shards, heads, groups):
    compiled = assert_as_plain(transformer(9, 3, layers=1), shards)
    query, key, value, output = (compiled.graph.value(f"w{index}").shape for index in (3, 5, 7, 9))
    assert (query[1], key[1], value[1], output[0]) == (4 * heads, 4 * groups, 4 * groups, 4 * heads)


def test_a_fused_projection_has_queries_divided_beside_repeated_keys():
    compiled = assert_as_plain(transformer(8, 2, "thirds", layers=1), 7)  # three cannot share four heads
    assert compiled.graph.value("w3").shape == (32, 4 * (2 + 1 + 1))
    assert collectives(compiled)[1] == 0


@pytest.mark.parametrize("shards", [4, 5])
@pytest.mark.parametrize("returned", ["projection", "key", "query", "rows"])
def test_what_is_fed_and_returned_is_whole(shards, returned):
    net = Sketch()
    b = net.b
    projection = b(ops.Add(), net.linear(net.input(3, 8), 32), net.input(3, 32))
    query, key, value = (
        b(ops.Transpose((1, 0, 2)), b(ops.Reshape((3, (stop - start) // 4, 4)), part))
        for start, stop in [(0, 16), (16, 24), (24, 32)]
        for part in [net.part(projection, 1, start, stop)]
    )
    key, value = (b(ops.Concat(1), net.input(2, 2, 4), x) for x in (key, value))
    mixed = attention(b, query, key, value, [net.input(4, 3, 5)])
    y = net.linear(b(ops.Reshape((3, 16)), b(ops.Transpose((1, 0, 2)), mixed)), 8)
    others = {"projection": projection, "key": key, "query": query, "rows": mixed.producer.inputs[0]}
    compiled = assert_as_plain(net.model(others[returned], y, b.constant(0.0, y.dtype)), shards)
    assert compiled.graph.value("w2").shape == (8 if returned == "rows" else 4, 8)


def test_training_keeps_a_group_on_one_shard():
    trainer = assert_as_plain(transformer(4, 2, layers=1), 4, ("buffers",), optimizer=SGD(0.1), clip_norm=0.1)
    assert trainer.graph.value("w3").shape == (16, 8)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["buffers", "tiles"])
def test_a_repeated_cache_is_written_in_place(mode):
    llm = tiny_decoder(tensor_parallel=4, ipus=8)
    assert_continues(PROMPTS, *llm.generate(PROMPTS, 3, return_logits=True, mode=mode))
    graph = llm.executable().graph
    caches = {x for x in graph.values.values() if x.is_state and x.type.rank == 4}
    assert {tuple(x.sharding.indices.flat) for x in caches} == {(0, 0, 1, 1)}
    writes = [node for node in graph if isinstance(node.op, ops.WriteIntoState)]
    assert {node.inputs[0] for node in writes if node.overwrites == 0} >= caches


@pytest.mark.slow
def test_quantised_weights_that_are_streamed():
    options = {"dims": TINY | {"layers": 1, "hidden": 128}, "weight_bits": 4}
    llm = tiny_decoder(tensor_parallel=4, offload_weights=True, **options)
    actual, expected = (x.generate(PROMPTS, 3, return_logits=True)[1] for x in (llm, tiny_decoder(**options)))
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    products = [node for node in llm.executable().graph if isinstance(node.op, ops.QuantizedMatMul)]
    assert {node.inputs[0].shape[-1] for node in products if "attention/output" in node.name} == {32}


@pytest.mark.slow
@pytest.mark.parametrize("form", [{}, {"attention": "GroupQueryAttention", "positions": None}], ids=str)
def test_a_decoders_file(form):
    llm = assert_generates_as_onnxruntime(decoder_file(**form), count=3, tensor_parallel=4)
    caches = [x for x in llm.executable().graph.values.values() if x.is_state and x.sharding]
    assert {tuple(x.sharding.indices.flat) for x in caches} == {(0, 0, 1, 1)}
