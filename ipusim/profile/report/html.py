"""report.html: the verdict in plain HTML, and the profile itself, from which scripts draw the rest."""

from __future__ import annotations

import base64
import gzip
from functools import cache
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined

from ipusim.profile import limits, words
from ipusim.profile.figures import Figures
from ipusim.profile.findings import Finding
from ipusim.profile.limits import Decoding
from ipusim.profile.ops import ops_csv
from ipusim.profile.phases import STREAMING

_SCRIPTS = (
    "dom",
    "data",
    "charts",
    "memory",
    "liveness",
    "timeline",
    "step",
    "ops",
    "traffic",
    "program",
    "main",
)
_COLOURS = {
    limits.COMPUTE: "compute",
    limits.EXCHANGE: "exchange",
    limits.COLLECTIVES: "collectives",
    limits.LINKS: "link",
    STREAMING: "streaming",
    limits.HOST: "host",
    limits.WAITING: "sync",
}


def page(
    profile: Figures, findings: list[Finding], as_json: bytes, decoding: Decoding | None, program: str
) -> bytes:
    return (
        _templates()
        .get_template("report.html")
        .render(
            profile=profile,
            findings=findings,
            decoding=decoding,
            program=program,
            has_links=True,
            style=_asset("summary.css") + _asset("report.css"),
            script="\n".join(_asset(f"{name}.js") for name in _SCRIPTS),
            packed_profile=_packed(as_json),
            packed_csv=_packed(ops_csv(profile.ops).encode()),
        )
        .encode()
    )


def notebook_summary(profile: Figures, findings: list[Finding], decoding: Decoding | None = None) -> str:
    template = _templates().get_template("notebook.html")
    return template.render(
        profile=profile,
        findings=findings,
        decoding=decoding,
        program="decode",
        has_links=False,
        style=_asset("summary.css"),
    )


@cache
def _templates() -> Environment:
    loader = PackageLoader("ipusim.profile.report", "assets")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.globals |= {"words": words, "colours": _COLOURS}
    environment.filters["commas"] = "{:,}".format
    return environment


def _asset(name: str) -> str:
    return (files("ipusim.profile.report") / "assets" / name).read_text(encoding="utf-8")


def _packed(contents: bytes) -> str:
    """Base64 also means that no name in it can end the element that holds it."""
    return base64.b64encode(gzip.compress(contents, 4, mtime=0)).decode()
