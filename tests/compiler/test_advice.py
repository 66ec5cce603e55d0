"""A finding's remedy is a change of options that works."""

import re
import shlex

import click
import pytest

import ipusim
from ipusim.cli.flags import keywords_of, on_a_model
from ipusim.compiler.remedies import Remedy

JOB = "example:mlp --set tiles=4 --optimizer adam"


def profile_of(flags):
    @click.command
    @on_a_model
    def command(model, **typed):
        return ipusim.compile(model, **keywords_of(typed)).profile()

    return command(shlex.split(flags), standalone_mode=False)


@pytest.mark.parametrize(
    ("flags", "cause", "expected"),
    [
        (
            "--replicas 2 --accumulation 2",
            "optimiser state",
            {"--shard-state", "--offload-state", "--ipus 2"},
        ),
        ("--set tiles=16 --dim batch=2048", "temporaries", {"--dim batch=1024 --accumulation 2"}),
    ],
)
def test_the_remedies_for_memory_can_be_typed_and_save_it(flags, cause, expected):
    before = profile_of(f"{JOB} {flags}")
    finding = before.findings[0]
    choices = re.fullmatch(r"Try (.*)\.", finding.remedy)[1].split(", or ")
    assert finding.causes[0] == cause and expected <= set(choices)
    peaks = {x: profile_of(f"{JOB} {flags} {x}").peak_bytes.max() for x in choices if x.startswith("--")}
    assert all(peaks[choice] < before.peak_bytes.max() for choice in expected)


def test_a_remedy_is_checked_like_any_option():
    with pytest.raises(ipusim.Error, match="ipus must be a whole number"):
        Remedy({"ipus": 0})
