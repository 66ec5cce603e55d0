"""report.html: the verdict in plain HTML, and the profile itself, from which scripts draw the rest.

It is one file that needs no network. Views keep their state only in the address (address.js), and whatever
has read a setting is drawn again when it changes. Tables and charts are our own (table.js and charts.js): a
library would be copied into every report, and would still need the address and the keys added to it.
"""

from __future__ import annotations

import base64
import gzip
import re
from collections.abc import Iterable, Mapping
from functools import cache
from importlib.resources import files

import msgspec
from jinja2 import Environment, PackageLoader, StrictUndefined
from jinja2.filters import do_mark_safe

from ipusim.profile import limits, words
from ipusim.profile.figures import Figures
from ipusim.profile.findings import Finding
from ipusim.profile.limits import Decoding
from ipusim.profile.phases import STREAMING

_COMPONENTS = ("dom", "address", "history", "controls", "search", "table", "columns", "charts", "ways")
_VIEWS = {
    "memory": "Memory",
    "liveness": "Liveness",
    "compare": "Compare",
    "timeline": "Timeline",
    "ops": "Operations",
    "roofline": "Roofline",
    "traffic": "Traffic",
    "program": "Program",
}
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
    context = {"profile": profile, "findings": findings, "decoding": decoding, "program": program}
    return render("report", _VIEWS, stored=msgspec.Raw(as_json), has_links=True, **context)


def render(name: str, views: Mapping[str, str], **context: object) -> bytes:
    """The template NAME.html, which extends page.html, with a section for each view and its title.

    A view's markup is VIEW.html. The page and each view bring the scripts and styles that are named after
    them, such as timeline.js, timeline_step.js and timeline.css. All the scripts share one scope.
    """
    parts = (name, *views)
    style = _joined(("theme", "summary", "page", *parts), "css")
    script = _joined((*_COMPONENTS, *parts, "main"), "js")
    template = _templates().get_template(f"{name}.html")
    return template.render(views=views, style=style, script=script, **context).encode()


def notebook_summary(profile: Figures, findings: list[Finding], decoding: Decoding | None = None) -> str:
    template = _templates().get_template("notebook.html")
    return template.render(
        profile=profile,
        findings=findings,
        decoding=decoding,
        program="decode",
        has_links=False,
        style=_joined(("theme", "summary"), "css"),
    )


@cache
def _templates() -> Environment:
    loader = PackageLoader("ipusim.profile.report", "assets")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.globals |= {"words": words, "colours": _COLOURS, "embed": _embed}
    environment.filters["commas"] = "{:,}".format
    return environment


def _joined(parts: Iterable[str], suffix: str) -> str:
    assets = sorted((files("ipusim.profile.report") / "assets").iterdir(), key=lambda asset: asset.name)
    chosen = (x for part in parts for x in assets if re.fullmatch(rf"{part}(_\w+)?\.{suffix}", x.name))
    return "\n".join(asset.read_text(encoding="utf-8") for asset in dict.fromkeys(chosen))


def _embed(name: str, data: object) -> str:
    """For a script's `embedded(name)`. In Base64, no name in the data can end the element that holds it."""
    packed = base64.b64encode(gzip.compress(msgspec.json.encode(data), 4, mtime=0)).decode()
    return do_mark_safe(f'<script id="embedded-{name}" type="application/octet-stream">{packed}</script>')
