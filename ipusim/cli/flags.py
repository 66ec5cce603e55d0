"""The flags that every command on a model shares, and their translation into `ipusim.compile`'s keywords."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeAlias

from typer import Argument, Option

from ipusim.cli.overwriting import File, target_files
from ipusim.compiler.kinds import assignments
from ipusim.compiler.options import SCHEMA
from ipusim.compiler.plan import with_plan
from ipusim.compiler.schema import Flag
from ipusim.scripts import Script
from ipusim.target import Target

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
    "Options saved by [`ipusim fit`](fit.md), which those given beside it override. Each on/off flag has a "
    "`--no-` form for that. In Python, `plan=`",
)
LOAD = Flag("load", list, "FILE.py", "Import [your own ops, passes and optimisers](extending.md) first")
FLAGS = {x.name: x for x in (*(flag for option in SCHEMA.values() for flag in option.flags), SET, PLAN, LOAD)}


def declared(flag: Flag) -> Any:
    """Typer's annotation for it."""
    summary = flag.meaning.partition(". ")[0] + "." + f" [default: {flag.default}]" * bool(flag.default)
    names = f"{flag}/--no-{str(flag)[2:]}" if flag.type is bool else str(flag)
    unmarked = re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", summary).replace("`", "")
    kind: Any = list[str] if flag.type is list else flag.type
    return Annotated[kind | None, Option(names, metavar=flag.metavar or None, help=unmarked)]


Model = Annotated[str, Argument(help="An ONNX file, or example:NAME.", show_default=False)]
TargetName = Annotated[str | None, Option(help="gc2, gc200, bow, c600 or a TOML file. [default: gc200]")]
Overrides = Annotated[list[str] | None, Option("--set", metavar=SET.metavar, help="Override a target field.")]


def target_of(target: TargetName = None, overrides: Overrides = None) -> Target:
    return Target.load(target or "gc200", **assignments("--set", overrides, float))


def load_scripts(typed: Typed) -> tuple[Script, ...]:
    scripts = []
    for path in typed[LOAD.name] or ():
        scripts.append(Script.read(path))
        scripts[-1].load()
    return tuple(scripts)


def keywords_of(typed: Typed) -> dict[str, Any]:
    """With the plan and the target read. An option that nothing sets is None."""
    given = {name: option.from_flags(typed) for name, option in SCHEMA.items()}
    keywords = with_plan(given | {"plan": typed[PLAN.name]})
    return keywords | {"target": target_of(keywords["target"], typed[SET.name])}


def files_of(typed: Typed) -> list[File]:
    """Those that the flags name."""
    return [*target_files([typed["target"]]), typed[PLAN.name], *(typed[LOAD.name] or ())]


def with_flags(**groups: Callable[..., object]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """In place of each named parameter, give a command the flags of the function that computes it."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        flags = {name: inspect.signature(group).parameters for name, group in groups.items()}
        shared = {flag: each for group in flags.values() for flag, each in group.items()}

        @functools.wraps(command)
        def call(**given: Any) -> None:
            computed = {name: groups[name](**{flag: given[flag] for flag in flags[name]}) for name in groups}
            command(**{name: x for name, x in given.items() if name not in shared}, **computed)

        own = [each for each in inspect.signature(command).parameters.values() if each.name not in groups]
        parameters = [*own, *shared.values()]
        call.__dict__["__signature__"] = inspect.Signature(
            [x.replace(kind=x.KEYWORD_ONLY) for x in parameters]
        )
        call.__annotations__ = {each.name: each.annotation for each in parameters}
        return call

    return decorate


def from_compile_flags(compute: Callable[[Typed], object]) -> Callable[..., object]:
    """A group for `with_flags` that has all of FLAGS."""

    def group(**typed: Any) -> object:
        return compute({name: None if x == [] else x for name, x in typed.items()})

    group.__dict__["__signature__"] = inspect.Signature(
        [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=declared(flag))
            for name, flag in FLAGS.items()
        ]
    )
    return group


@from_compile_flags
def _keywords(typed: Typed) -> dict[str, Any]:
    load_scripts(typed)
    return keywords_of(typed)


@from_compile_flags
def _other_keywords(typed: Typed) -> dict[str, Any]:
    return {name: x for name, x in keywords_of(typed).items() if name != "target"}


@from_compile_flags
def _target(typed: Typed) -> Any:
    load_scripts(typed)
    return keywords_of(typed)["target"]


with_keywords = with_flags(keywords=_keywords)
with_keywords_and_files = with_flags(keywords=_keywords, files=from_compile_flags(files_of))
with_compile_flags = with_flags(target=_target, keywords=_other_keywords)
