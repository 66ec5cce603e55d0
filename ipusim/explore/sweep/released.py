"""Recognise an optimiser or a target in a sweep's record from version 0.1.0, which hashed their internals."""

import hashlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from ipusim import optim
from ipusim.compiler.options import Options
from ipusim.dtypes import HALF
from ipusim.explore.sweep.point import digest
from ipusim.target import Target
from ipusim.target.released import CHIPS

_MOST_SPELLINGS = 2**14
_POINT = "\0"  # stands where a whole number may have been written with ".0"
_MOMENTS = "accl1_type=dtype('float32'), accl2_type=dtype('float32')"
_REST = (
    "averaging=<Averaging.POST: 'Post'>, accum_type=None, clip_groups=(), delay_updates=True, "
    "accumulate_early=True"
)


def is_same_target(options: Options | None, fingerprint: str | None) -> bool:
    """Whether the same changes to a built-in chip could have made it."""
    if options is None:
        return False
    target = Target.load(options.target)
    chips = (chip | target.changes_from(Target.load(name)) for name, chip in CHIPS.items())
    return any(digest(list(chip.values())) == fingerprint for chip in chips)


def is_same_optimizer(options: Options, fingerprint: str | None) -> bool:
    """Whether the same call could have made it. SGD's velocity doubled as the accumulator by default."""
    return any(_is_hashed(options, fingerprint, combined) for combined in (False, True))


def is_same_program(options: Options, fingerprint: str | None) -> bool:
    """Whether it also keeps the same state, in spite of the defaults that have changed."""
    optimizer = options.optimizer
    assert optimizer
    has_velocity, in_half = bool(getattr(optimizer, "momentum", 0)), options.precision == "half"
    if in_half and options.accumulation > 1 and optimizer.accumulator_type(HALF, options.accumulation):
        return False
    if in_half and has_velocity and optimizer.velocity_type:
        return False
    if has_velocity and isinstance(optimizer, optim.SGD):
        return _is_hashed(options, fingerprint, not optimizer.separate_accumulator)
    return True


def _is_hashed(options: Options, fingerprint: str | None, combined: bool) -> bool:
    text = options.optimizer and _text(options.optimizer, combined)
    spellings = itertools.islice(_spellings(text) if text else (), _MOST_SPELLINGS)
    return any(hashlib.sha256(each.encode()).hexdigest()[:16] == fingerprint for each in spellings)


def _spellings(text: str) -> Iterator[str]:
    *heads, tail = text.split(_POINT)
    for endings in itertools.product(("", ".0"), repeat=len(heads)):
        yield "".join(head + ending for head, ending in zip(heads, endings, strict=True)) + tail


def _text(o: Any, combined: bool) -> str | None:
    if o.handling != optim.Handling():
        return None
    values: dict[str, Any] = {"lr": 0, "weight_decay": 0}  # these fix the order, and fill in what is absent
    match o.name:
        case "sgd":
            rule = f"SGDRule(nesterov={o.nesterov}, combined={combined}, accl_type=None)"
            values |= {"momentum": 0, "dampening": 0, "velocity_scaling": 1}
        case "adam" | "adamw" | "lamb":
            mode = _mode("AdamMode", "Lamb" if o.name == "lamb" else "Adam")
            rule = f"AdamRule({mode}, decoupled={o.decoupled_weight_decay}, scaled_state=False, {_MOMENTS})"
            values |= {"beta1": 0, "beta2": 0, "eps": 0, "max_weight_norm": 10}
        case "rmsprop" | "adagrad" | "adadelta":
            rule = (
                f"AdaptiveRule({_mode('AdaptiveMode', o.family.removesuffix('TF'))}, "
                f"decoupled={o.decoupled_weight_decay}, tf_variant={getattr(o, 'tf_variant', False)}, "
                f"initial={float(getattr(o, 'initial_accumulator_value', 0))}, {_MOMENTS}, accl3_type=None)"
            )
            values |= {"alpha": 0.99, "momentum": 0, "eps": 0}
        case _:
            return None
    overrides = ", ".join(f"{glob!r}: {_values({}, own)}" for glob, own in o.overrides.items())
    own = _values(values, o.hyperparameters)
    return f"{type(o).__name__}(rule={rule}, values={own}, overrides={{{overrides}}}, {_REST})"


def _mode(kind: str, name: str) -> str:
    return f"mode=<{kind}.{name.replace('Centered', 'Centered_').upper()}: {name!r}>"


def _values(defaults: Mapping[str, Any], keywords: Mapping[str, Any]) -> str:
    values = dict(defaults)
    for name, x in keywords.items():
        values |= {"beta1": x[0], "beta2": x[1]} if name == "betas" else {name.replace("rho", "alpha"): x}
    return "{" + ", ".join(f"{name!r}: {_number(x)}" for name, x in values.items()) + "}"


def _number(x: Any) -> str:
    if isinstance(x, optim.Tunable):
        return f"Tunable(value={_number(x.value)})"
    return f"{int(x)}{_POINT}" if x == int(x) else repr(x)
