"""Executable memory, banks, marginal verdicts, and the measured error that a profile states."""

import json
from itertools import product

import numpy as np
import onnx.parser
import pytest

import ipusim
from ipusim import optim, tile, tilelib
from ipusim.profile import Profile
from ipusim.profile.measured_error import MEMORY_ERROR
from ipusim.tile.allocator import Regions
from tests.support.banks import elements
from tests.support.uneven import uneven

KIB = 1024


def mlp(**constants):
    target = ipusim.Target.load("gc200", tiles=16, **constants)
    return ipusim.compile("example:mlp", target=target, dims={"batch": 64})


@pytest.mark.parametrize("chip, kib", [("gc2", 128), ("gc200", 208), ("bow", 208), ("c600", 208)])
def test_executable_memory_is_as_published(chip, kib):
    assert ipusim.Target.load(chip).executable_bytes == kib * KIB


@pytest.mark.slow
def test_resnet_training_in_thin_slices_has_too_much_code():
    options = {"precision": "half", "dims": {"batch": 8}, "optimizer": optim.SGD(), "memory_proportion": 0.05}
    profile = ipusim.compile("example:resnet50", **options).profile()
    assert profile.code_bytes.max() > 208 * KIB and not profile.fits
    [finding] = [each for each in profile.findings if each.kind == "code"]
    assert finding.severity == "blocker" and "--memory-proportion 0.1" in finding.remedy
    assert ipusim.compile("example:resnet50", **options | {"memory_proportion": 0.1}).profile().fits


def test_a_suggestion_cures_too_much_code():
    model, options = uneven([256] * 3, rows=64), {"memory_proportion": 0.01}
    roomy = ipusim.Target.load("gc200", tiles=16)
    code = ipusim.compile(model, target=roomy, **options).profile().code_bytes.max()
    options["target"] = ipusim.Target.load(roomy, executable_bytes=int(0.9 * code))
    best = ipusim.advise(model, trials=1, **options).advice[0]
    assert best.outcome.fits and best.changes["memory_proportion"] > 0.01


def test_code_beyond_executable_memory_does_not_fit_and_says_why(tmp_path):
    code = int(mlp().profile().code_bytes.max())
    assert mlp(executable_bytes=code).profile().fits
    model = mlp(executable_bytes=code - 8)
    model.profile().save(tmp_path)
    for profile in (model.profile(), Profile.load(tmp_path)):
        assert profile.fits is False and profile.marginal and profile.memory_need.share < 0.9
        assert (profile.findings[0].kind, profile.findings[0].severity) == ("code", "blocker")
        assert f"{code:,} bytes of code" in profile.verdict_reason
        assert f"Code: {code:,} of {code - 8:,} executable bytes" in profile._repr_html_()
    with pytest.warns(ipusim.SimulationWarning, match="bytes of code"):
        model.run(model.sample_inputs())


@pytest.mark.parametrize("partials", ["float", "half"])
@pytest.mark.parametrize("load_bytes", [8, 16])  # the wider loads need interleaved weights
def test_matmul_operands_obey_the_banks(partials, load_bytes):
    target = ipusim.Target.load("gc200", tiles=8, amp_load_bytes_per_cycle=load_bytes)
    options = {"precision": "half", "partials": partials, "optimizer": optim.SGD(), "dims": {"batch": 96}}
    model = ipusim.compile("example:mlp", target=target, **options)
    profile, regions, checked = model.profile(), Regions.of(target), 0
    assert profile.fits
    for step in (each for each in profile.steps if "AMP" in each.plan and "matmul" in each.vertices):
        moment = profile.moments.index(step.name)
        sums = max(step.variables, key=lambda n: profile.variables[n].first)
        buffers = [n for n, x in enumerate(profile.variables) if not x.type and x.first == moment]
        for number, buffer in product(range(target.tiles), buffers):
            starts, sizes = (
                profile.addresses(0, number, absolute=True),
                profile.tile(0, number).variable_bytes,
            )
            own, fetched = (range(starts[n], starts[n] + sizes[n], 8) for n in (sums, buffer))
            assert not own or target.executable_bytes <= own.start < own.stop <= target.tile_bytes
            if load_bytes == 8:
                assert not elements(own, regions) & elements(fetched, regions)
            checked += bool(own and fetched)
    assert checked > 8
    whole = ipusim.compile("example:mlp", target=target, **options)
    losses = [
        x.run(x.sample_inputs(), mode=mode)["loss"] for x, mode in ((model, "tiles"), (whole, "buffers"))
    ]
    np.testing.assert_allclose(*losses, rtol=2e-3)


def test_partial_sums_larger_than_the_interleaved_region_do_not_fit():
    def profile(rows):
        g = tile.Graph(ipusim.Target.load("gc2", tiles=1))
        a, b = (g.constant(np.ones(shape, np.float32)) for shape in ((rows, 16), (16, 64)))
        halves = [tilelib.matmul(g, a, b, memory_proportion=1) for _ in range(2)]
        tilelib.map_in_place(g, np.add, *halves)
        return Profile.of(g)

    assert profile(240).fits  # two results of 60 KiB
    over = profile(272)
    assert not over.fits and over.worst_tile.live_bytes.max() < 200 * KIB


@pytest.mark.parametrize(
    "share, fits, marginal",
    [
        (1 / (1 + 1.1 * MEMORY_ERROR), True, False),
        (1 - 0.8 * MEMORY_ERROR, True, True),
        (1 + 0.8 * MEMORY_ERROR, False, True),
        (1 / (1 - 1.1 * MEMORY_ERROR), False, False),
    ],
)
def test_a_verdict_within_the_error_of_the_limit_is_marginal(share, fits, marginal, tmp_path):
    def profile(tile_bytes):
        g = tile.Graph(ipusim.Target.load("gc200", tiles=1, tile_bytes=tile_bytes))
        g.map_linearly(g.constant(np.ones(50_000, np.float32)))
        return Profile.of(g)

    found = profile(int(profile(2**20).peak_bytes.max() / share))
    found.save(tmp_path)
    data = json.loads((tmp_path / "profile.json").read_text())
    assert (data["fits"], data["marginal"], data["memory_error"]) == (fits, marginal, MEMORY_ERROR)
    assert found.fits is fits and found.marginal is Profile.load(tmp_path).marginal is marginal
    for text in (repr(found), found._repr_html_(), (tmp_path / "report.html").read_text()):
        assert (f"marginal, ±{MEMORY_ERROR:.0%}" in text) is marginal


def test_a_bfloat16_matmul_gets_the_advice_to_use_half():
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 20]> main (bfloat16[64, 64] a, bfloat16[64, 64] b) => '
        "(bfloat16[64, 64] y) { y = MatMul(a, b) }"
    )
    for precision, remedies in ((None, 1), ("half", 0)):
        findings = ipusim.compile(model, precision=precision).profile().findings
        assert sum(x.kind == "bfloat16" and "--precision half" in x.remedy for x in findings) == remedies


def test_a_profile_states_the_measured_error_of_its_kind_of_job_or_that_there_is_none(tmp_path):
    measured = ipusim.compile("example:mlp", target="c600").profile()
    assert (
        measured.measured_error.rows and 0 < measured.measured_error.median <= measured.measured_error.worst
    )
    assert "no measurement" in mlp().profile().measured_error.sentence
    measured.save(tmp_path)
    assert Profile.load(tmp_path).measured_error == measured.measured_error
    sentence = json.loads((tmp_path / "profile.json").read_text())["measured_error"]["sentence"]
    assert sentence == measured.measured_error.sentence and sentence in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("accumulation, is_cheap", [(4096, True), (2, False)])
def test_fit_pays_a_little_speed_for_a_plan_that_is_not_marginal(accumulation, is_cheap):
    """Offloading the state costs two transfers an update, so next to nothing if updates are rare."""
    options = {"optimizer": optim.Adam(), "accumulation": accumulation, "memory_proportion": 1}
    options |= {"recompute": False, "serialize": {"l0": 1}, "loss": ipusim.MeanSquaredError()}
    model = uneven([128] * 8)

    def profile(tile_bytes):
        options["target"] = ipusim.Target.load("gc200", tiles=32, tile_bytes=tile_bytes)
        return ipusim.compile(model, **options).profile()

    tight = profile(int(1.01 * profile(400_000).peak_bytes.max()))
    plan = ipusim.fit(model, **options)
    assert tight.fits and tight.marginal and plan.fits and plan.marginal is not is_cheap
    assert (plan.profile.cycles.total > tight.cycles.total) is is_cheap
    assert plan.profile.cycles.total <= 1.03 * tight.cycles.total
