"""A sweep says what changed nothing, and names a cause only once it has checked it."""

import re
from pathlib import Path

import pytest

import ipusim
from ipusim.explore.sweep import point, sweep

pytestmark = pytest.mark.usefixtures("no_plot")
MACHINE, IPU = "streaming_bytes_per_second", "streaming_ipu_bytes_per_second"
STREAMED = {"offload_weights": True, "replicas": 4, "dims": {"batch": 1}}


@pytest.fixture(autouse=True)
def in_one_process(monkeypatch):
    """So that the many profiles share their caches."""
    monkeypatch.setattr("ipusim.explore.sweep.local.may_fork", lambda: False)


def notes(model, vary, fields=(), **options):
    target = ipusim.Target.load(**{"tiles": 16} | dict(fields))
    return sweep(model, vary, target=target, **{"dims": {"batch": 64}} | options).notes


def test_the_command_names_the_rate_that_caps_streaming_and_a_resumed_sweep_remembers(command, monkeypatch):
    flags = f"--vary {MACHINE}=800e9,20e9,100e9 --offload-weights --replicas 4 --dim batch=1 --set tiles=16"
    status, out, _ = command(flags)
    assert (
        status == 0 and f"{MACHINE} changed nothing from 1e11 to 8e11. It is capped by {IPU} = 6.94e9" in out
    )
    monkeypatch.setattr(point, "compile", None)
    assert command(flags)[1] == out
    Path("out.csv").unlink()
    monkeypatch.setattr(point, "compile", ipusim.compile)
    assert "to 8e11.\n" in command(f"{flags} --no-explain")[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("vary", "fields", "options", "bound_by"),
    [
        ({IPU: [1e10, 1e11]}, {}, STREAMED, (MACHINE,)),
        ({MACHINE: [1e11, 1e12]}, {"tiles": 2, IPU: 1e12}, STREAMED, ("exchange_bytes_per_cycle",)),
        ({MACHINE: [1e11, 1e12]}, {"tiles": 2}, STREAMED, (IPU, "exchange_bytes_per_cycle")),
        (  # the transfers hide behind the computation
            {"host_bytes_per_second": [5e9, 1e10]},
            {"tiles": 8},
            {"io_tiles": 4, "iterations": 200, "dims": {"batch": 512}},
            ("clock_hz",),
        ),
    ],
)
def test_the_rates_named_are_those_that_make_it_matter(model, vary, fields, options, bound_by):
    [note] = notes(model, vary, fields, **options)
    assert note.bound_by == bound_by
    raised = {name: 1000 * ipusim.Target.load(**fields).constants[name] for name in bound_by}
    assert not notes(model, vary, fields | raised, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("vary", "text"),
    [
        ({"link_bytes_per_second": [1e9, 1e10]}, "from 1e9 to 1e10. This job does not depend on it"),
        ({"tile_bytes": [500_000, 900_000]}, "This memory was never the limit"),
        ({"memory_proportion": [0.5, 0.9]}, "This memory was never the limit"),
        ({"executable_bytes": [8, 16]}, "More than that does matter: at 16000, .* the job fits"),
        (
            {"partials": ["float", "half"], "precision": ["float", "half"]},
            r"partials changed nothing between float and half, where precision is float\.$",
        ),
    ],
)
def test_other_causes(model, vary, text):
    [note] = notes(model, vary)
    assert re.search(text, str(note)) and not note.bound_by


def test_a_cost_that_is_merely_small_is_blamed_on_nothing(model):
    [note] = notes(model, {"sync_cycles": [1, 2]})
    assert re.fullmatch(r"sync_cycles changed almost nothing \(0.0\d% at most\) from 1 to 2\.", str(note))


def test_a_probe_that_fails_proves_nothing(model, monkeypatch):
    def compile(model, **options):
        assert options["target"].link_bytes_per_second in (1e9, 1e10)
        return ipusim.compile(model, **options)

    monkeypatch.setattr(point, "compile", compile)
    [note] = notes(model, {"link_bytes_per_second": [1e9, 1e10]})
    assert str(note) == "link_bytes_per_second changed nothing from 1e9 to 1e10."


def test_names_that_matter_get_no_note(model):
    assert not notes(model, {"batch": [1, 2], "clock_hz": [1e9, 1.001e9], "tiles": [0, 8]})
