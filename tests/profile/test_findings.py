"""Each planted fault is the top finding, and goes when it is taken out."""

import numpy as np
import pytest

import ipusim
from ipusim import tile, tilelib
from ipusim.profile import diff
from tests.support import faults


def top(profile, kind, *words):
    finding = profile.findings[0]
    assert finding.kind == kind and finding.severity != "cost", finding
    assert all(word in str(finding) for word in words), finding
    return finding


def assert_clean(profile):
    assert profile.findings and {finding.severity for finding in profile.findings} == {"cost"}


@pytest.mark.parametrize(("size", "tiles"), [(4096, 4), (4096, 1472), (32_768, 64), (200_000, 1472)])
def test_a_tensor_on_a_single_tile(size, tiles):
    target = ipusim.Target.load("gc200", tiles=tiles)
    planted, clean = (faults.on_one_tile(each, size, target) for each in (True, False))
    finding = top(planted, "mapping", "'x' is mapped to a single tile", "Tile 3 of IPU 0")
    assert not any("batch" in each.remedy for each in planted.findings if each.kind == "op type")
    assert (finding.severity == "blocker") == (size == 200_000) != planted.fits
    if planted.fits:
        assert finding.cycles == pytest.approx(planted.cycles.total - clean.cycles.total, rel=0.3)
    assert_clean(clean)


def test_a_matmuls_weights_on_a_single_tile():
    g = tile.Graph("gc200")
    a, w = (g.variable(np.float16, [256, 256], name, initial=0) for name in "aw")
    g.set_tile_mapping(w, 700)
    tilelib.matmul(g, a, w)
    profile = ipusim.Profile.of(g)
    assert top(profile, "mapping", "'w' is mapped", "Tile 700").cycles > 0.7 * profile.cycles.total


def test_a_model_that_works_on_one_tiles_part_of_a_tensor():
    nodes = [("wide", "Relu", ["x"]), ("row", "Slice", ["wide", "start", "end"]), ("slow", "Neg", ["row"])]
    model = faults.model(nodes, {"x": [64, 512]}, start=np.array([0]), end=np.array([4]))
    profile = ipusim.compile(model, target=ipusim.Target.load("gc200", tiles=16)).profile()
    assert "slow" in top(profile, "mapping", "single tile").ops


def test_work_on_a_single_tile():
    class Total(tile.Vertex):
        x, total = tile.INPUT, tile.OUTPUT

        def compute(self, x, total):
            total[...] = x.sum()

        def estimate(self, target, x, total):
            return x[0]

    g, work = tile.Graph("gc200"), tile.ComputeSet("total")
    x, total = g.variable(np.float32, [8192], "x", initial=1), g.variable(np.float32, [1], "total")
    g.complete_mappings()
    work.add_vertex(Total(), 5, x=x, total=total)
    g.append(tile.Execute(work))
    top(ipusim.Profile.of(g), "tile balance", "Total", "1 of 1,472 tiles")


@pytest.mark.parametrize("n", [256, 512, 1024])
def test_a_transpose_before_a_matmul(n):
    planted, clean = (ipusim.compile(faults.transposed_before_matmul(x, n)).profile() for x in (True, False))
    finding = top(planted, "rearrangement", "MatMul 'product' reads", "than Transpose 'turn' left it in")
    regrouping = sum(x.cycles for step in clean.steps for x in step.moves if x.cause == "layout")
    assert finding.cycles == pytest.approx(planted.cycles.total - clean.cycles.total + regrouping, rel=0.4)
    assert_clean(clean)
    changes = diff(planted, clean)
    assert changes.findings_gone == [finding.title] and not changes.findings_new
    assert (finding.cycles, 0) in [(x.before, x.after) for x in changes.cycles_by_rearrangement]
    assert changes.cycles_by_op[0].name == "product (MatMul)"
    assert sum(x.delta for x in changes.cycles_by_phase) == changes.cycles.delta < 0


def test_a_difference_names_the_tensor_of_every_rearrangement():
    small, large = (ipusim.compile("example:bert-base", dims={"batch": n}).profile() for n in (1, 4))
    rows = [x.name for x in diff(small, large).cycles_by_rearrangement if "its rows" in x.name]
    assert rows and all(row.startswith("'") for row in rows)


def test_a_slight_rearrangement_comes_after_the_transfers_of_a_whole_model():
    def profile(**options):
        nodes = [("relu", "Relu", ["x"]), ("turn", "Transpose", ["relu"])]
        for n in range(10):
            nodes += [(f"fc{n}", "MatMul", [nodes[-1][0], "w"]), (f"relu{n}", "Relu", [f"fc{n}"])]
        model = faults.model(nodes, {"x": [32, 1024]}, w=faults.weights(32, 32))
        return ipusim.compile(model, target=ipusim.Target.load("gc200", tiles=16, **options)).profile()

    top(profile(), "rearrangement", "Transpose 'turn'")
    assert profile(host_bytes_per_second=1e9).findings[0].kind == "host"


def test_a_copy_before_a_matmul():
    planted, clean = faults.copied_before_matmul(True), faults.copied_before_matmul(False)
    top(planted, "rearrangement", "before matmul 'product'", "copies 'a' to 'turned'")
    assert_clean(clean)
    changes = diff(planted, clean)
    assert (changes.cycles_by_op[0].name, changes.cycles_by_op[0].after) == ("copy to turned (Copy)", 0)
    assert sum(x.delta for x in changes.peak_bytes_by_category) == changes.peak_bytes.delta
    assert changes.bytes_by_op[0].before >= 512 * 512 * 4 and changes.bytes_by_op[0].after == 0


def test_an_unbalanced_pipeline():
    model, target = faults.mlp([256] * 9, 64), ipusim.Target.load("gc200", tiles=64)
    early, even, late = (
        faults.pipelined(model, target=target, split=[f"layer{n}/fc"]).profile() for n in (1, 4, 7)
    )
    top(early, "pipeline balance", "IPU 1 holds the others up", "--split")
    top(late, "pipeline balance", "IPU 0 holds the others up")
    assert_clean(even)


def test_an_uneven_split_is_no_fault_if_the_idle_ipu_has_no_room():
    def profile(**fields):
        target = ipusim.Target.load("gc200", tiles=16, **fields)
        nodes = [("large", "MatMul", ["x", "w"]), ("slow", "Sin", ["large"])]
        model = faults.model(nodes, {"x": [16, 1024]}, w=faults.weights(1024, 1024))
        options = {"split": ["slow"], "pipeline": True, "iterations": 8, "memory_proportion": 0}
        return ipusim.compile(model, target=target, ipus=2, **options).profile()

    roomy = profile()
    top(roomy, "pipeline balance", "towards IPU 0")
    tight = profile(tile_bytes=int(roomy.peak_bytes.max() / 0.85))
    assert_clean(tight)
    assert any("Make room there first" in finding.remedy for finding in tight.findings)


def test_unbalanced_ipus_in_a_tile_program():
    g = tile.Graph(ipusim.Target.load("gc200", tiles=16), ipus=2)
    for ipu, size in enumerate((1024, 65_536)):
        with g.on_ipu(ipu):
            tilelib.map_in_place(g, np.exp, g.variable(np.float32, [size], initial=0), name=f"exp{ipu}")
    top(ipusim.Profile.of(g), "pipeline balance", "IPU 1 holds", "'exp1'")


def test_ipus_that_take_turns():
    profile = ipusim.compile(
        faults.mlp([256] * 9, 64), target=ipusim.Target.load("gc200", tiles=16), ipus=2
    ).profile()
    assert any(x.kind == "serial IPUs" and "--pipeline" in x.remedy for x in profile.findings[:3])


def test_a_stash_that_overflows_the_first_ipu():
    options = {"target": ipusim.Target.load("gc200", tiles=16), "ipus": 4}
    options["split"] = ["layer5/fc", "layer6/fc", "layer7/fc"]
    planted, cured = (
        faults.pipelined(faults.mlp([64] * 9, 1280), recompute=x, **options).profile() for x in (False, True)
    )
    finding = top(planted, "stash", "IPU 0 is out of memory", "Stashed___", "--recompute")
    assert finding.bytes == planted.peak_bytes.max() - planted.target.tile_bytes
    assert cured.fits


def test_weights_that_overflow():
    profile = ipusim.compile(faults.mlp([512] * 5, 4), target=ipusim.Target.load("gc200", tiles=4)).profile()
    top(profile, "memory", "because of its weights", "--precision half")


def test_a_large_output():
    top(
        ipusim.compile(faults.mlp([64, 64, 8192], 256)).profile(),
        "host",
        "host-bound",
        "output 'layer1/tanh'",
        "8.0 MiB",
    )
    assert_clean(ipusim.compile(faults.mlp([64, 64, 8], 256)).profile())


def test_buffers_on_io_tiles_are_no_fault():
    profile = ipusim.compile(faults.mlp([1024, 1024, 8], 256), io_tiles=32, iterations=4).profile()
    assert profile.tile(0, 1471).categories["I/O buffers"] > 30_000
    assert_clean(profile)
    assert not any("--io-tiles" in finding.remedy for finding in profile.findings)


def test_an_op_types_finding_agrees_with_the_table_of_ops():
    nodes = [("fc", "MatMul", ["x", "w"]), ("norm", "LayerNormalization", ["fc", "scale"])]
    model = faults.model(nodes, {"x": [16, 32]}, w=faults.weights(32, 32), scale=faults.weights(32))
    profile = ipusim.compile(model).profile()
    assert {step.kind for step in profile.steps if step.origin.name == "norm"} >= {"copy", "compute"}
    [op] = (op for op in profile.ops if op.type == "LayerNormalization")
    assert [x.cycles for x in profile.findings if x.kind == "op type"] == [op.cycles.total]
