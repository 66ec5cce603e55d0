"""A finding's advice is a change of options that the compiler accepts, and that works unsimulated."""

import json
from dataclasses import asdict

import numpy as np
import onnx
import pytest

import ipusim
from ipusim.compiler.options import Options
from ipusim.compiler.remedies import Remedy
from ipusim.decoder.either import compilation_of
from ipusim.optim import SGD
from tests.support import faults, peaks
from tests.support.jobs import job, parsed, profiled
from tests.support.onnx_models import parse
from tests.support.uneven import normalised

SMALL = ipusim.Target.load("gc200", tiles=4)
EYE = np.eye(8, dtype=np.float32)


def improves(promise, before, after):
    if promise == "speed":
        return after.throughput > before.throughput and after.fits >= before.fits
    need = "code_need" if promise == "code" else "memory_need"
    return getattr(after, need).bytes < getattr(before, need).bytes


def changed(profile):
    return {name for advice in profile.advice for name in advice.changes}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
def test_the_peak_is_true_all_advice_is_accepted_and_the_first_helps(seed, tmp_path):
    profile = profiled(command := job(seed, tmp_path))
    peaks.check(profile, profile.worst_tile.ipu, profile.worst_tile.tile)

    first, *others = profile.advice
    assert profile.fits or first in profile.findings[0].advice
    assert improves(first.promise, profile, profiled(f"{command} {first.flags}"))
    model, keywords = parsed(command)
    for advice in (first, *others):
        pasted = parsed(f"{command} {advice.flags}")[1]
        assert Options.of(pasted) == Options.of(keywords | json.loads(json.dumps(advice.changes)))
    for advice in others:
        compilation_of(model, Options.of(keywords | advice.changes)).lower()


def test_a_split_replaces_the_one_before_it_and_that_of_a_plan(tmp_path):
    names = [f"it's layer {n}" for n in range(6)]
    onnx.save(faults.mlp([128] * 7, 64, names), path := tmp_path / "model.onnx")
    options = {"split": [names[1]], "pipeline": True, "iterations": 16}
    ipusim.Plan(options, ipusim.compile(path, target=SMALL, **options).profile()).save(tmp_path / "plan.toml")
    for flags in (f'--split "{names[1]}" --pipeline --iterations 16', f"--plan {tmp_path}/plan.toml"):
        before = profiled(command := f"{path} --set tiles=4 {flags}")
        [advice] = before.findings[0].advice
        assert profiled(f"{command} {advice.flags}").throughput > 1.3 * before.throughput


def test_a_split_is_advised_only_if_another_ipu_has_room():
    def profile(split):
        return ipusim.compile(faults.mlp([512] * 7, 4), target=target, split=[split]).profile()

    target = ipusim.Target.load(SMALL, tiles=8)
    advice = profile("layer1/fc").advice[0]
    assert profile(*advice.changes["split"]).fits
    target = SMALL
    both = profile("layer3/fc")
    assert both.peak_bytes.max(axis=1).min() > SMALL.tile_bytes
    assert both.advice and not any(each.changes.get("split") for each in both.advice)


@pytest.mark.parametrize(("dtype", "is_advised"), [(np.float32, True), (np.float16, False)])
def test_half_is_advised_only_for_a_file_that_is_not(dtype, is_advised):
    kind = "float" if is_advised else "float16"
    model = parse(f"({kind}[4, 1200] x) => (y) {{ y = MatMul(x, w) }}", w=np.ones((1200, 1200), dtype))
    profile = ipusim.compile(model, target=SMALL).profile()
    assert not profile.fits and ("precision" in changed(profile)) == is_advised


@pytest.mark.parametrize(("shape", "dims"), [([-1, 8], {"n": 4}), ([1, 8], None)])
def test_a_batch_is_advised_under_its_own_name_unless_the_file_spells_it_out(shape, dims):
    model = parse("(float[n, 2, 4] x) => (y) { y = Reshape(x, shape) }", shape=shape)
    finding = ipusim.compile(model, target=SMALL, dims={"n": 1}).profile().findings[0]
    assert next((each.changes["dims"] for each in finding.advice if "dims" in each.changes), None) == dims
    assert ("shapes are fixed" in finding.by_hand) == (dims is None)


def test_a_sequence_that_comes_first_is_not_taken_for_the_batch():
    model = parse("(float[sequence, batch_size, 8] x) => (y) { y = Relu(x) }")
    profile = ipusim.compile(model, target=SMALL, dims={"sequence": 5, "batch_size": 2}).profile()
    assert profile.setup.samples == 2 and profile.advice[0].flags == "--dim batch_size=8"


@pytest.mark.parametrize(("rows", "accumulation"), [(2, 1), (2, 16), (512, 1), (512, 16), (8192, 1)])
def test_advice_says_when_it_changes_an_update_or_a_batch_norm(rows, accumulation):
    options = {"target": SMALL, "loss": ipusim.MeanSquaredError(), "optimizer": SGD()}
    options |= {"dims": {"rows": rows}, "accumulation": accumulation, "replicas": 1}
    profile = ipusim.compile(normalised(), **options).profile()
    assert changed(profile) & {"dims", "replicas"}
    for advice in profile.advice:
        after = options | advice.changes
        samples = after["dims"]["rows"] * after["accumulation"] * after["replicas"]
        assert ("more samples for each update" in advice.caveat) == (samples != rows * accumulation)
        assert ("batch norm" in advice.caveat) == ("dims" in advice.changes)


def test_a_batch_without_a_name_is_advised_as_a_shape():
    model = parse("(float[?, 8] x) => (y) { y = Relu(x) }")
    advice = ipusim.compile(model, target=SMALL, shapes={"x": [2, 8]}).profile().advice[0]
    assert advice.flags == "--shape x=8,8"


@pytest.mark.parametrize(
    "options",
    [
        {"loss_scaling": 1e6, "anchors": ["Accl1___w0"], "optimizer": SGD(momentum=0.9)},
        {"replicas": 2, "shard_state": True, "optimizer": SGD(momentum=0.9, separate_accumulator=False)},
    ],
)
def test_advice_avoids_what_a_pass_would_refuse_beside_these_options(options):
    model, options = faults.mlp([512] * 3, 4), options | {"target": SMALL, "loss": ipusim.MeanSquaredError()}
    advice = ipusim.compile(model, **options).profile().advice
    assert advice and all(ipusim.compile(model, **options | each.changes) for each in advice)


def test_a_smaller_batch_leaves_a_pipeline_with_stale_weights_enough_micro_batches():
    model = parse("(float[n, 8] x) => (y) { h = MatMul(x, w) z = Tanh(h) y = MatMul(z, v) }", w=EYE, v=EYE)
    options = {"target": SMALL, "loss": ipusim.MeanSquaredError(), "optimizer": SGD(), "dims": {"n": 2**14}}
    options |= {"ipus": 2, "pipeline": True, "stale_weights": True, "iterations": 3}
    advice = [each for each in ipusim.compile(model, **options).profile().advice if "dims" in each.changes]
    assert advice and all(ipusim.compile(model, **options | each.changes) for each in advice)


def test_a_combination_is_offered_beside_a_remedy_that_takes_many_ipus():
    command = "example:mlp --set tiles=4 --optimizer adam --dim batch=1"
    many, fewer, *_ = profiled(command).advice
    assert fewer.changes.get("ipus", 1) < many.changes["ipus"] and profiled(f"{command} {fewer.flags}").fits


def test_a_projection_is_serialised_for_its_logits():
    model = parse("(float[512, 16] x) => (y) { [head] y = MatMul(x, w) }", w=np.ones((16, 2048), np.float32))
    options = {"target": SMALL, "loss": ipusim.CrossEntropy(), "optimizer": SGD()}
    assert "serialize" not in changed(ipusim.compile(model, **options).profile())  # they are returned whole
    options["anchors"] = {"y": "none"}
    before = ipusim.compile(model, **options).profile()
    [advice] = [each for each in before.advice if each.changes.keys() == {"serialize"}]
    assert improves("memory", before, ipusim.compile(model, **options, **advice.changes).profile())


def test_advice_is_saved_and_says_that_it_was_not_simulated(tmp_path):
    profile = profiled("example:mlp --set tiles=4 --optimizer adam")
    profile.save(tmp_path)
    assert list(map(asdict, ipusim.Profile.load(tmp_path).findings)) == list(map(asdict, profile.findings))
    finding = profile.findings[0]
    assert "not simulated" in finding.remedy and all(each.flags in finding.remedy for each in finding.advice)
    count = sum(len(each.advice) for each in profile.findings)
    assert (tmp_path / "report.html").read_text().count("Not simulated.") == count > 0


def test_a_remedy_is_checked_like_any_option():
    with pytest.raises(ipusim.Error, match="ipus must be a whole number"):
        Remedy({"ipus": 0})
