"""The flags that every command on a model shares, and their translation into `ipusim.compile`'s keywords."""

import inspect
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import click

from ipusim.cli.overwriting import File, target_files
from ipusim.compiler.families import EXAMPLE, HUGGING_FACE
from ipusim.compiler.kinds import assignments
from ipusim.compiler.options import SCHEMA
from ipusim.compiler.plan import with_plan
from ipusim.compiler.schema import Flag
from ipusim.errors import Error
from ipusim.examples import NAMES
from ipusim.scripts import Script
from ipusim.target import Target

F = TypeVar("F", bound=Callable[..., object])
Typed: TypeAlias = Mapping[str, Any]
"""The flags by name. One that was not typed is None, which leaves it to the plan or to the default."""

SET = Flag(
    "set",
    list,
    "FIELD=VALUE",
    'Override a field of the target. In Python, `ipusim.Target.load("gc200", tiles=64)`',
)
PLAN = Flag(
    "plan",
    str,
    "FILE",
    "Use the options that [`ipusim fit`](../guides/fit.md) saved. Options given beside it override them",
)
LOAD = Flag(
    "load",
    list,
    "FILE.py",
    "Import [your own ops, passes and optimisers](../guides/extending.md) first. Files load in order, and "
    "can import earlier ones",
)
_MODEL = (
    "MODEL is an ONNX file, hf:NAME for a Hugging Face model's name or folder, or example:NAME for one of "
    f"{', '.join(NAMES)}."
)
FLAGS = {x.name: x for x in (*(flag for option in SCHEMA.values() for flag in option.flags), SET, PLAN, LOAD)}
_SECTIONS = {flag.name: option.section for option in SCHEMA.values() for flag in option.flags}


class ModelCommand(click.Command):
    """Its help lists its own flags first, and then the shared ones under the headings of the manual."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Options": []}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
                sections.setdefault(_SECTIONS.get(parameter.name or "", "Options"), []).append(row)
        for heading, rows in sections.items():
            with formatter.section(heading):
                formatter.write_dl(rows)


def option(flag: Flag) -> Callable[[F], F]:
    summary = flag.meaning.partition(". ")[0] + "." + f" [default: {flag.default}]" * bool(flag.default)
    text = re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", summary).replace("`", "")
    if flag.type is bool:
        return click.option(f"{flag}/--no-{str(flag)[2:]}", default=None, help=text)
    if flag.type is list:
        callback = _loaded if flag is LOAD else lambda context, parameter, texts: list(texts) or None
        return click.option(str(flag), multiple=True, callback=callback, metavar=flag.metavar, help=text)
    return click.option(str(flag), type=flag.type, metavar=flag.metavar, help=text)


def on_a_model(command: F) -> F:
    """Gives a command the argument `model`, and all of FLAGS as further keywords."""
    for flag in reversed(FLAGS.values()):
        command = option(flag)(command)
    command.__doc__ = f"{inspect.cleandoc(command.__doc__ or '')}\n\n{_MODEL}"
    return click.argument("model", callback=_refuse_bare_name)(command)


def target_of(target: str | Target | None, overrides: Sequence[str] | None) -> Target:
    return Target.load(target or "gc200", **assignments(str(SET), overrides, float))


def keywords_of(typed: Typed) -> dict[str, Any]:
    """With the plan and the target read. An option that nothing sets is None."""
    given = {name: option.from_flags(typed) for name, option in SCHEMA.items()}
    keywords = with_plan(given | {"plan": typed[PLAN.name]})
    return keywords | {"target": target_of(keywords["target"], typed[SET.name])}


def files_of(typed: Typed) -> list[File]:
    """Those that the flags name."""
    return [*target_files([typed["target"]]), typed[PLAN.name], *(x.path for x in typed[LOAD.name] or ())]


def _refuse_bare_name(context: click.Context, parameter: click.Parameter, model: str) -> str:
    """The name of an example or a Hugging Face model without its prefix would pass for a missing file."""
    if model.startswith((EXAMPLE, HUGGING_FACE)) or model.endswith(".onnx") or os.path.exists(model):
        return model
    kind, prefix = ("built-in", EXAMPLE) if model in NAMES else ("Hugging Face", HUGGING_FACE)
    raise Error(f"there is no file {model!r}; if you mean a {kind} model, write {prefix}{model}")


def _loaded(context: click.Context, parameter: click.Parameter, paths: Sequence[str]) -> tuple[Script, ...]:
    """As the flags are parsed, which is before anything looks for what the files register."""
    scripts = []
    for path in paths:
        scripts.append(Script.read(path))
        scripts[-1].load()
    return tuple(scripts)
