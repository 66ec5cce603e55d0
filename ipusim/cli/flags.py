"""The flags that every command on a model shares, and their translation into `ipusim.compile`'s keywords."""

import functools
import inspect
import json
import re
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from typer import Argument, Option

from ipusim import optim
from ipusim.cli.overwriting import File, target_files
from ipusim.compiler.plan import planned_target, with_plan
from ipusim.errors import Error
from ipusim.optim.losses import CrossEntropy, Loss, MeanSquaredError
from ipusim.target import Target

T = TypeVar("T")
Names = list[str] | None
Text = str | None
Count = int | None
Switch = bool | None
Model = Annotated[str, Argument(help="An ONNX file, or example:NAME.", show_default=False)]
Plan = Annotated[
    Text, Option(metavar="FILE", help="Options saved by `ipusim fit`. Other flags override them.")
]
TargetName = Annotated[Text, Option(help="gc2, gc200, bow, c600 or a TOML file. [default: gc200]")]
Overrides = Annotated[Names, Option("--set", metavar="FIELD=VALUE", help="Override a target field.")]


def target_of(target: TargetName = None, overrides: Overrides = None) -> Target:
    return Target.load(target or "gc200", **assignments("--set", overrides, float))


def target_or_planned(
    target: TargetName = None,
    overrides: Overrides = None,
    plan: Plan = None,
) -> Target:
    planned = planned_target(plan) if plan and not target else None
    return Target.load(target or planned or "gc200", **assignments("--set", overrides, float))


def option_files(target: TargetName = None, plan: Plan = None) -> list[File]:
    """Those that the flags of a compilation name."""
    return [*target_files([target]), plan]


def compile_keywords(
    dim: Annotated[Names, Option(metavar="NAME=N", help="Bind a symbolic dimension.")] = None,
    shape: Annotated[Names, Option(metavar="INPUT=N,N,...", help="Give an input's whole shape.")] = None,
    fix: Annotated[
        Names, Option(metavar="INPUT=VALUE", help="Make an input a constant: true, 3 or 1,2,3.")
    ] = None,
    trips: Annotated[
        Names, Option(metavar="[GLOB=]N", help="Trips to charge a loop whose end depends on data.")
    ] = None,
    precision: Annotated[Text, Option(help="float, half or fp8. [default: as in the file]")] = None,
    keep_float: Annotated[Names, Option(metavar="GLOB", help="Nodes that keep the file's precision.")] = None,
    partials: Annotated[
        Text, Option(help="Of half matmuls and convolutions: float (default) or half.")
    ] = None,
    overflow: Annotated[
        Text, Option(help="A half out of range becomes nan (default), saturate or inf.")
    ] = None,
    stochastic_rounding: Annotated[
        Switch, Option(help="Of all half results. [default: of weight updates]")
    ] = None,
    seed: Annotated[Count, Option(help="For rounding, dropout and random inputs. [default: 0]")] = None,
    memory_proportion: Annotated[
        Text,
        Option(metavar="P[,P,...]", help="Of a tile, for a matmul's temporaries; or by IPU. [default: 0.6]"),
    ] = None,
    offload_state: Annotated[Switch, Option(help="Keep the optimiser's state in streaming memory.")] = None,
    shard_state: Annotated[Switch, Option(help="Divide the optimiser's state among the replicas.")] = None,
    serialize: Annotated[
        Names, Option(metavar="GLOB=N", help="Matmuls or gathers to run in N pieces.")
    ] = None,
    ipus: Annotated[Count, Option(help="IPUs in one replica. [default: 1, or as placed]")] = None,
    split: Annotated[Names, Option(metavar="NODE", help="The first node of a later stage.")] = None,
    stage_ipus: Annotated[Text, Option(metavar="N,N,...", help="The IPU of each stage.")] = None,
    pipeline: Annotated[Switch, Option(help="Overlap the stages' micro-batches.")] = None,
    stale_weights: Annotated[Switch, Option(help="Allow pipelined training without accumulation.")] = None,
    recompute: Annotated[Switch, Option(help="Recompute activations to save memory.")] = None,
    recompute_mode: Annotated[
        Text, Option(metavar="MODE", help="Recompute by standard, norms, all or pipeline.")
    ] = None,
    replicas: Annotated[Count, Option(help="Copies of the model. [default: 1]")] = None,
    accumulation: Annotated[Count, Option(help="Micro-batches an update. [default: 1]")] = None,
    iterations: Annotated[Count, Option(help="Device iterations a run. [default: 1]")] = None,
    io_tiles: Annotated[Count, Option(help="Tiles set aside so that host I/O overlaps compute.")] = None,
    uint8_input: Annotated[Names, Option(metavar="NAME", help="An input to stream as bytes.")] = None,
    loss: Annotated[Text, Option(help="A scalar tensor, cross-entropy[:OUTPUT] or mse[:OUTPUT].")] = None,
    class_axis: Annotated[Count, Option(help="Of cross-entropy's logits. [default: the last]")] = None,
    optimizer: Annotated[Text, Option(help="sgd, adam, adamw, lamb, rmsprop, adagrad or adadelta.")] = None,
    lr: Annotated[float | None, Option(help="The optimiser's learning rate.")] = None,
    loss_scaling: Annotated[Text, Option(help="A number, or auto. [default: 1]")] = None,
    clip_norm: Annotated[float | None, Option(help="Largest norm of the gradients.")] = None,
    freeze: Annotated[Names, Option(metavar="GLOB", help="Initialisers not to train.")] = None,
    anchor: Annotated[Names, Option(metavar="NAME", help="A further tensor to return.")] = None,
    disable_pass: Annotated[Names, Option(metavar="NAME", help="An optional pass to leave out.")] = None,
    plan: Plan = None,
) -> dict[str, Any]:
    """A flag that was not typed is None, which leaves it to the plan or to the default."""
    keywords = dict(locals())
    for flag in (
        "dim",
        "shape",
        "fix",
        "recompute_mode",
        "class_axis",
        "lr",
        "freeze",
        "anchor",
        "disable_pass",
        "uint8_input",
    ):
        del keywords[flag]
    if lr is not None and not optimizer:
        raise Error("--lr is for training; give --optimizer too")
    if memory_proportion is not None:
        shares = [parsed("--memory-proportion", each, float) for each in memory_proportion.split(",")]
        keywords["memory_proportion"] = shares if len(shares) > 1 else shares[0]
    if loss_scaling is not None and loss_scaling != "auto":
        keywords["loss_scaling"] = parsed("--loss-scaling", loss_scaling, float)
    keywords |= {
        "dims": assignments("--dim", dim, int),
        "shapes": assignments("--shape", shape, numbers),
        "fixed": assignments("--fix", fix, literal) or None,
        "trips": assignments("--trips", [x if "=" in x else f"*={x}" for x in trips or ()], int) or None,
        "serialize": assignments("--serialize", serialize, int) or None,
        "stage_ipus": parsed("--stage-ipus", stage_ipus or "", numbers) or None,
        "recompute": recompute_mode or recompute,
        "loss": _loss(loss, class_axis),
        "optimizer": optim.by_name(optimizer, lr) if optimizer else None,
        "uint8_inputs": uint8_input or None,
        "frozen": freeze or None,
        "anchors": anchor or None,
        "disable_passes": disable_pass or None,
    }
    return {name: value for name, value in with_plan(keywords).items() if name != "target"}


def _loss(text: Text, class_axis: Count) -> Loss | str | None:
    kind, _, output = (text or "").partition(":")
    if kind == "cross-entropy":
        return CrossEntropy(output or None, axis=-1 if class_axis is None else class_axis)
    if class_axis is not None:
        raise Error("--class-axis is for --loss cross-entropy; give that too")
    return MeanSquaredError(output or None) if kind == "mse" else text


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


with_compile_flags = with_flags(target=target_or_planned, keywords=compile_keywords)
with_compile_flags_and_files = with_flags(
    target=target_or_planned, keywords=compile_keywords, files=option_files
)


def assignments(flag: str, texts: Names, parse: Callable[[str], T]) -> dict[str, T]:
    values = {}
    for text in texts or ():
        name, equals, value = text.rpartition("=")
        if not equals:
            raise Error(f"{flag} takes NAME=VALUE, not {text!r}")
        values[name.strip()] = parsed(f"{flag} {name}", value, parse)
    return values


def numbers(text: str) -> list[int]:
    return [int(each) for each in text.split(",")] if text else []


def literal(text: str) -> Any:
    """A number, true or false; or several with commas between, in brackets where there are more axes."""

    def as_json(word: re.Match[str]) -> str:
        if word[0] in ("true", "false"):
            return word[0]
        return json.dumps(int(word[0]) if word[0].lstrip("+-").isdecimal() else float(word[0]))

    items = json.loads("[" + re.sub(r"[^\s,\[\]]+", as_json, text.lower()) + "]")
    if not items:
        raise ValueError(text)
    return items if len(items) > 1 else items[0]


def parsed(flag: str, text: str, parse: Callable[[str], T]) -> T:
    try:
        return parse(text)
    except ValueError:
        kinds: dict[object, str] = {
            int: "a whole number",
            float: "a number",
            literal: "true, false, a number, or numbers such as 1,2,3 or [[1,2],[3,4]]",
        }
        kind = kinds.get(parse, "numbers such as 1,3,224")
        raise Error(f"{flag} takes {kind}, not {text!r}") from None
