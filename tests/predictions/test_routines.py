"""Norms, softmax and losses stay in half, work in place, and choose their tiles without cliffs."""

from itertools import pairwise

import numpy as np
import onnx.parser
import pytest

import ipusim
from ipusim import Profile, Target, ops, optim, tile
from ipusim.accuracy import compare, read_measurements
from ipusim.dtypes import FLOAT, HALF
from ipusim.tile import mapping
from ipusim.tile.work import work_of
from ipusim.tilelib import loss
from ipusim.tilelib.normalize import log_softmax, normalize, normalize_grad, softmax, softmax_grad
from ipusim.tilelib.rowwise import collected, sweep
from tests.support import smoothness

ONE_TILE = Target.load(tiles=1)
ROWS = 6  # one for each worker


def stored(g, dtype, *shape):
    return g.variable(dtype, shape, "operand", layout=g.balanced(shape, dtype))


def norm(g, x, **options):
    scale = stored(g, x.dtype, ROWS, 1)
    return normalize(g, x, scale, scale, [1], **options)


def norm_grad(g, x):
    statistics = stored(g, FLOAT, ROWS, 1), stored(g, FLOAT, ROWS, 1)
    return normalize_grad(g, g.clone(x), x, stored(g, x.dtype, ROWS, 1), statistics, [1], (ROWS, 1))


def cross_entropy(g, x):
    labels = loss.prepare_labels(g, stored(g, np.dtype(np.int64), ROWS), x.dtype, -100, mean=True)
    powers, sums = loss.softmax_terms(g, x, labels, in_place=True)
    loss.nll_of_logits(g, sums, labels, summed=True)
    return loss.logits_grad(g, powers, sums, labels, tile.full((), 1, FLOAT))


def built(routine, dtype, length):
    g = tile.Graph(ONE_TILE)
    routine(g, stored(g, dtype, ROWS, length))
    return g


def rate(routine, dtype=HALF):
    """Cycles for four elements."""
    short, long = (Profile.of(built(routine, dtype, length)).cycles.total for length in (1024, 2048))
    return (long - short) / (ROWS * 1024 / 4)


def test_a_norm_in_half_runs_at_the_rate_of_its_half_loops():
    # Two sums at 1; a subtraction at 2; and two products and a sum in one loop, at 1, 1 and 2.
    assert rate(norm) == pytest.approx(8)
    assert rate(norm, FLOAT) == pytest.approx(2 * rate(norm))


def test_so_does_its_gradient():
    # dy times the whitened x at 5; two sums at 1; and the seven operations of dx, at 8.
    assert rate(norm_grad) == pytest.approx(15)
    assert rate(norm_grad, FLOAT) == pytest.approx(2 * rate(norm_grad))


def test_a_log_softmax_costs_about_a_softmax():
    assert rate(softmax) <= rate(log_softmax) <= 1.15 * rate(softmax) <= 13
    assert rate(log_softmax, FLOAT) <= 1.6 * rate(softmax, FLOAT)  # its second sum keeps the digits near 0


def test_a_cross_entropy_and_its_gradient_cost_a_softmax():
    assert rate(cross_entropy) == pytest.approx(rate(softmax))


@pytest.mark.parametrize(
    ("routine", "buffers"),
    [
        (lambda g, x: softmax(g, x, in_place=True), 0),
        (lambda g, x: softmax_grad(g, x, g.clone(x, "operand"), 1, in_place=True), 0),
        (lambda g, x: norm(g, x, in_place=True), 0),
        (lambda g, x: norm(g, x, in_place=True, centred=False), 0),
        (cross_entropy, 0),
        (lambda g, x: log_softmax(g, x, in_place=True), 1),
        (softmax, 1),
        (norm, 1),
        (norm_grad, 2),  # dy, and dx
    ],
)
def test_the_tensors_that_a_routine_takes_are_few_and_half(routine, buffers):
    large = [x for x in built(routine, HALF, 512).variables if x.shape[-1:] == (512,) and x.name != "operand"]
    assert [x.dtype for x in large] == [HALF] * buffers


def test_a_training_step_uses_them_in_place():
    graph = ipusim.compile("example:bert-base", precision="half", optimizer=optim.SGD()).graph
    for kind in (ops.Softmax, ops.SoftmaxGrad, ops.NlllWithSoftmaxGradDirect):
        assert {node.overwrites for node in graph if type(node.op) is kind} == {kind.reusable}
    assert not [y for node in graph for y in node.outputs if y.dtype == bool and y.type.size > 128]  # no mask


def norm_and_softmax(batch, tiles=1472, precision="float"):
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        main (float[{batch}, 64, 255] x, float[255] scale) => (float[{batch}, 64, 255] y) {{
            normal = LayerNormalization(x, scale, scale)
            y = Softmax(normal)
        }}""")
    cycles = ipusim.compile(model, precision=precision, target=Target.load(tiles=tiles)).profile().cycles
    return cycles.total - cycles.host


@pytest.mark.parametrize("precision", ["half", "float"])
def test_layer_norm_and_softmax_are_smooth_in_the_batch(precision):
    costs = [norm_and_softmax(batch, precision=precision) for batch in (15, 16, 17, 18)]
    assert all(0.88 < after / before < 1.12 for before, after in pairwise(costs))


@pytest.mark.parametrize("precision", ["half", "float"])
def test_they_are_no_slower_on_more_tiles(precision):
    costs = [norm_and_softmax(8, tiles, precision) for tiles in (256, 511, 512, 1024, 1472)]
    assert all(after <= 1.05 * min(costs[:index]) for index, after in enumerate(costs) if index)


@pytest.mark.parametrize("kind", [smoothness.norm, smoothness.softmax])
@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 40), marks=pytest.mark.slow)], ids=str)
def test_random_ones_have_no_cliffs_on_the_chip_alone(kind, seeds):
    for change in (each for seed in seeds for each in smoothness.changes(kind, seed, False)):
        before, after = (job.profile().cycles for job in (change.before, change.after))
        assert after.total - after.host <= change.most * (before.total - before.host), change


@pytest.mark.slow
def test_the_temporaries_of_mlperfs_bert_are_about_one_layers():
    """One layer's backward pass keeps 83 KiB a tile, and a matmul may take 30% of the tile beside that."""
    [row] = [each for each in read_measurements() if each.id == "mlperf/v2.0/bert/pod16"]
    profile = compare.outcome_of_row(row).profile
    for ipu, peaks in enumerate(profile.peak_bytes):
        used = profile.tile(ipu, int(peaks.argmax())).categories
        assert used["temporaries"] + used.get("exchange buffers", 0) <= (83 + 0.3 * 624) * 1024
        assert used["temporaries"] < 160 * 1024


def test_the_pieces_of_an_embedding_take_little_exchange_code():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        main (int32[1536] ids) => (float[1536, 1024] y) { [embed] y = Gather(table, ids) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros((30912, 1024), np.float32), "table"))
    options = {"loss": ipusim.MeanSquaredError(), "optimizer": optim.SGD(), "accumulation": 2}
    profile = ipusim.compile(model, precision="half", serialize={"embed": 4}, **options).profile()
    assert profile.reserved_tiles("exchange code").max() < 20 * 1024


def test_a_batch_norms_vectors_come_in_few_messages():
    g, shape = tile.Graph(), (20, 256, 16, 16)
    layout = mapping.grid(shape, (20, 1, 8, 8), g.tiles, inner=1, grain=16)
    x, scale = g.variable(HALF, shape, layout=layout), g.variable(HALF, (256, 1, 1))
    mean = collected(
        g, g.variable(FLOAT, (1, 256, 1, 1), layout=mapping.collapsed(layout, (0, 2, 3), 1)), x, "mean"
    )
    sweep(g, lambda x, mean, scale: (x - mean) * scale, x, x, mean, scale, name="whiten")
    last = work_of(g.program.programs[-1], g.target)
    assert sum(each.received.messages.max() for each in last.inbound) == 8 + 4  # of 128 bytes each
