"""Rewrite the tables of docs/reference/operators.md from the converters and the installed `onnx`."""

from pathlib import Path

import onnx

from ipusim.onnx_io import converters  # noqa: F401
from ipusim.onnx_io.functions import has_standard_body
from ipusim.onnx_io.registry import CONVERTERS

PAGE = Path(__file__).parents[1] / "docs/reference/operators.md"
START, END = "<!-- from scripts/operators.py -->\n", "<!-- end -->\n"


def family(function):
    module = getattr(function, "func", function).__module__
    return module.rpartition(".")[2].replace("_", " ").capitalize()


def row(heading, names):
    return f"| {heading} | {', '.join(sorted(names))} |\n"


def tables():
    families = {}
    for (domain, name), [newest, *_] in CONVERTERS.items():
        if domain in ("", "ai.graphcore", "com.microsoft"):
            families.setdefault(f"`{domain}`" if domain else family(newest.function), set()).add(name)
    others = {each.name for each in onnx.defs.get_all_schemas() if not each.domain}
    others -= {name for domain, name in CONVERTERS if not domain}
    defined = {name for name in others if has_standard_body("", name, onnx.defs.onnx_opset_version())}
    rows = [row(*each) for each in sorted(families.items())]
    rows.append(row(f"By their definitions in `onnx` {onnx.__version__}", defined))
    rows.append(row("**Not supported**", others - defined))
    return "| Family | Operators |\n|---|---|\n" + "".join(rows)


if __name__ == "__main__":
    before, _, rest = PAGE.read_text().partition(START)
    PAGE.write_text(before + START + tables() + END + rest.partition(END)[2])
