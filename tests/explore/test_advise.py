"""Advice that is simulated: `ipusim.advise`, `profile -o` and `--suggest`."""

import json
import signal
from dataclasses import replace

import pytest
from click.testing import CliRunner

import ipusim
from ipusim.cli.app import app
from ipusim.decoder.either import profile_of
from ipusim.explore import advise
from tests.support.jobs import parsed, profiled

FULL, SLOW = "example:mlp --set tiles=8 --optimizer adam", "example:mlp --set tiles=16 --ipus 2"


def run(flags):
    return CliRunner().invoke(app, f"profile {flags}")


def simulated(profile):
    return [each for each in profile.advice if each.outcome]


def at_the_trials(monkeypatch, action):
    monkeypatch.setattr(advise.Simulation, "_profile_with", lambda simulation, _: action(simulation))


@pytest.mark.parametrize(("job", "promise"), [(FULL, "memory"), (SLOW, "speed")])
def test_each_suggestion_has_the_figures_of_its_own_profile(job, promise):
    before, result = profiled(job), run(f"{job} --suggest --trials 2 --json")
    suggestions = json.loads(result.stdout)["suggestions"]
    assert result.exit_code == (not before.fits) and [x["promise"] for x in suggestions] == [promise] * 2
    for each in suggestions:
        after = profiled(f"{job} {each['flags']}")
        assert (each["fits"], each["throughput"]) == (after.fits, after.throughput)
        assert each["peak_bytes"] == after.peak_bytes.max() == before.peak_bytes.max() - each["saved_bytes"]
        assert each["cycles"] == before.cycles.total + each["added_cycles"]
        assert each["cycles"] / before.cycles.total == pytest.approx(1 / each["speedup"], rel=1e-3)
        assert each["ipus"] == after.ipus * after.replicas and each["changes"]


def test_the_terminal_the_file_and_the_page_agree_on_what_was_simulated(tmp_path):
    output = run(f"{FULL} -o {tmp_path} --suggest --trials 1").stdout
    profile, page = ipusim.Profile.load(tmp_path), (tmp_path / "report.html").read_text()
    [advice], untried = simulated(profile), profile.findings[0].advice[1]
    assert f"{advice.outcome.peak_bytes:,} bytes" in advice.comment
    assert f"Try {advice.flags}\n       {advice.comment}" in output and advice.comment in page
    assert f"Or  {untried.flags}\n       Not simulated." in output
    assert f"Not simulated: {untried.flags}" in profile.findings[0].remedy


@pytest.mark.parametrize("flags", ["", "-o {} --trials 0"])
def test_nothing_is_simulated_unless_asked(flags, tmp_path, monkeypatch):
    at_the_trials(monkeypatch, lambda *_: pytest.fail("a trial ran"))
    assert "Not simulated." in run(f"{SLOW} {flags.format(tmp_path)}").stdout


@pytest.mark.parametrize("changes", [{"seed": 1}, {"split": ["no such node"]}])
def test_advice_that_does_not_help_is_dropped(changes, monkeypatch):
    first, (model, keywords) = profiled(FULL).advice[0].flags, parsed(FULL)
    monkeypatch.setattr(advise, "profile_of", lambda *_: profile_of(model, keywords | changes))
    output = run(f"{FULL} --suggest --trials 1").stdout
    assert f"did not help: {first}\n" in output and f"Try {first}\n" not in output


def test_an_interrupted_trial_leaves_the_files(tmp_path, monkeypatch):
    at_the_trials(monkeypatch, lambda *_: signal.raise_signal(signal.SIGINT))
    assert run(f"{FULL} -o {tmp_path}").exit_code == 130
    assert ipusim.Profile.load(tmp_path).advice == profiled(FULL).advice


def test_a_trial_that_outlasts_the_budget_is_abandoned(monkeypatch):
    def endless(*_):
        while True:
            pass

    at_the_trials(monkeypatch, endless)
    profile = ipusim.advise("example:mlp", target=ipusim.Target.load("gc200", tiles=16), budget=0.05)
    assert profile.advice and not simulated(profile)
    assert signal.getitimer(signal.ITIMER_PROF) == (0, 0)


@pytest.mark.parametrize("bounds", [{"trials": -1}, {"trials": 1.5}, {"budget": 0}, {"budget": float("nan")}])
def test_bad_bounds_are_refused(bounds):
    with pytest.raises(ipusim.Error, match=f"{min(bounds)} must be"):
        ipusim.advise("example:mlp", **bounds)


@pytest.mark.slow
def test_a_decoders_advice_is_in_tokens_and_reaches_both_programs():
    dims = {"layers": 1, "hidden": 256, "heads": 4, "intermediate": 512, "vocabulary": 256}
    options = {
        "dims": dims,
        "max_length": 16,
        "prompt_length": 4,
        "target": ipusim.Target.load("bow", tiles=4),
    }
    profile = ipusim.advise("example:llama2-7b", trials=1, **options)
    [advice] = simulated(profile.decode)
    after = ipusim.compile_decoder("example:llama2-7b", **options | advice.changes).profile()
    rates = {"throughput": after.tokens_per_second, "first_token_seconds": after.first_token_seconds}
    assert not profile.fits and advice.outcome == replace(advice.outcome, fits=True, **rates)
    assert "tokens/s" in advice.comment and simulated(profile.prefill) == [advice]
