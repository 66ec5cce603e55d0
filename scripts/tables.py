"""Write the manual's tables from the code: python scripts/tables.py

A page asks for a table with a comment, such as `<!-- fields OpCost -->`, which names a function of TABLES and
its argument. The lines from there to the next empty one are replaced.
"""

import ast
import dataclasses
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property
from itertools import groupby, pairwise
from pathlib import Path

import onnx

from ipusim.cli.flags import LOAD, PLAN, SET
from ipusim.compiler.model import Model
from ipusim.compiler.options import SCHEMA, Options
from ipusim.compiler.passes import built_in_passes
from ipusim.compiler.schema import Flag
from ipusim.ir import Graph
from ipusim.onnx_io import converters  # noqa: F401
from ipusim.onnx_io.functions import has_standard_body
from ipusim.onnx_io.registry import CONVERTERS
from ipusim.passes.manager import Pass
from ipusim.target import Target
from ipusim.target.vertices import ROWS

PAGES = sorted(Path(__file__).parents[1].glob("docs/reference/*.md"))
REQUEST = re.compile(r"^(<!-- (\w+) ?(.*) -->\n)(?:.+\n)*", re.MULTILINE)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "|" + "".join(f" {x} |" if x else " |" for x in (x.replace("|", r"\|") for x in cells))

    return "\n".join([line(headings), "|---" * len(headings) + "|", *map(line, rows)])


def code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def first_sentence(text: str) -> str:
    return re.split(r"\.(?: |$)", " ".join(text.split()))[0]


def options(section: str) -> str:
    def row(keyword: str, flag: Flag) -> tuple[str, ...]:
        return keyword and f"`{keyword}`", f"`{flag} {flag.metavar}".strip() + "`", flag.default, flag.meaning

    rows = [
        row(name if flag == option.flag else "", flag)
        for name, option in SCHEMA.items()
        if option.section == section
        for flag in option.flags
    ]
    files = [row("plan", PLAN), row("", SET), row("", LOAD)]
    return table(("Keyword", "Flag", "Default", "Meaning"), files if section == "Files" else rows)


def _passes() -> list[Pass]:
    return built_in_passes(Model(Graph()), Options(), Target.load())


def passes() -> str:
    return code(each.name for each in _passes()) + "."


def optional_passes() -> str:
    """A pass is described by its module, unless the compiler has wrapped it in a function of the options."""

    def summary(each: Pass) -> str:
        module = sys.modules[each.function.__module__]
        described = module if module.__name__.startswith("ipusim.passes") else each.function
        return first_sentence(described.__doc__ or "")

    groups = groupby((each for each in _passes() if each.optional), summary)
    return table(("Pass", "What it does"), ((code(x.name for x in group), does) for does, group in groups))


def operators() -> str:
    def converted(domain: str) -> set[str]:
        return {name for own, name in CONVERTERS if own == domain}

    others = {each.name for each in onnx.defs.get_all_schemas() if not each.domain} - converted("")
    defined = {name for name in others if has_standard_body("", name, onnx.defs.onnx_opset_version())}
    rows = {
        "ONNX": converted(""),
        "`ai.graphcore`": converted("ai.graphcore"),
        "`com.microsoft`": converted("com.microsoft"),
        f"Expanded by `onnx` {onnx.__version__}": defined,
        f"**Not supported**, in `onnx` {onnx.__version__}": others - defined,
    }
    return table(("Set", "Operators"), ((name, ", ".join(sorted(each))) for name, each in rows.items()))


def target_fields() -> str:
    """The cycles and the code of particular vertices are only named. `ipusim targets NAME` explains them."""
    explained, named = [], []
    for field in dataclasses.fields(Target):
        if about := field.metadata:
            is_of_vertex = "cycles" in field.name and about["phase"] == "compute"
            (named if is_of_vertex or field.name.endswith("_code_bytes") else explained).append(field)
    rows = [(f"`{x.name}`", x.metadata["meaning"][0].upper() + x.metadata["meaning"][1:]) for x in explained]
    rest = code(x.name for x in named), "The cycles of particular vertices, and the sizes of code"
    return table(("Field", "Meaning"), [*rows, rest])


def vertex_rows() -> str:
    return code(ROWS) + "."


@cache
def members(cls: type) -> dict[str, str]:
    """The docstring of each public field, property and method. A method's name ends in its parameters."""
    found = {}
    for base in reversed([each for each in cls.__mro__ if each.__module__.startswith("ipusim.")]):
        [definition] = ast.parse(inspect.getsource(base)).body
        for node, following in pairwise([*definition.body, None]):
            match node, following:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    found[name] = text
                case ast.AnnAssign(ast.Name(name)), _:
                    found[name] = ""
                case ast.FunctionDef(name), _:
                    parameters = ", ".join(x.arg for x in node.args.args if x.arg not in ("self", "cls"))
                    is_field = isinstance(vars(base)[name], property | cached_property)
                    found[name if is_field else f"{name}({parameters})"] = ast.get_docstring(node) or ""
    return {name: text for name, text in found.items() if not re.match(r"_|\w+_rows?$|[A-Z]", name)}


def record(name: str) -> type:
    """By its place in `ipusim.profile`, such as "OpCost" or "records.Setup"."""
    return pkgutil.resolve_name(f"ipusim.profile.{name}")


def fields(name: str) -> str:
    rows = [(f"`{x}`", first_sentence(text)) for x, text in members(record(name)).items() if "(" not in x]
    return table(("Field", "Meaning"), rows)


def methods(names: str) -> str:
    cls, *chosen = names.split()
    rows = [(x, text) for x, text in members(record(cls)).items() if x.partition("(")[0] in chosen]
    return table(("Method", "Result"), ((f"`{x}`", first_sentence(text)) for x, text in rows))


def field_names(names: str) -> str:
    classes = map(record, names.split())
    rows = ((f"`{cls.__name__}`", code(x for x in members(cls) if "(" not in x)) for cls in classes)
    return table(("Record", "Fields"), rows)


TABLES: dict[str, Callable[..., str]] = {
    each.__name__: each
    for each in (
        *(options, passes, optional_passes, operators),
        *(target_fields, vertex_rows, fields, methods, field_names),
    )
}


def with_tables(page: str) -> str:
    return REQUEST.sub(lambda x: f"{x[1]}{TABLES[x[2]](*filter(None, [x[3]]))}\n", page)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(with_tables(path.read_text("utf-8")), "utf-8")
