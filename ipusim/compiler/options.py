"""The keywords of `ipusim.compile`. docs/options.md explains each."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Literal, get_args

import numpy as np

from ipusim.compiler.plan import with_plan
from ipusim.dtypes import Array
from ipusim.errors import Error, unknown
from ipusim.kernels.numerics import OVERFLOWS, Overflow
from ipusim.optim import Optimizer, Tunable
from ipusim.optim.losses import Loss
from ipusim.optim.values import Hyper
from ipusim.opx.anchors import Returned
from ipusim.passes.multi.recompute import Mode
from ipusim.target import Target
from ipusim.tile.graph import MOST_IPUS

_CHOICES = {"precision": ("float", "half", "fp8"), "partials": ("float", "half"), "overflow": OVERFLOWS}
_MOST_PIECES = 256
_LEAST = {"replicas": 1, "accumulation": 1, "iterations": 1, "seed": 0, "io_tiles": 0}
_SWITCHES = ("offload_state", "shard_state", "pipeline", "stale_weights")
_FOR_TRAINING = ("recompute", "offload_state", "shard_state", "frozen", "stale_weights")
_NAME_LISTS = ("keep_float", "uint8_inputs", "frozen", "anchors", "disable_passes")


@dataclass(frozen=True)
class Options:
    target: str | os.PathLike[str] | Target = "gc200"
    dims: Mapping[str, int] = field(default_factory=dict)
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    fixed: Mapping[str, Array] = field(default_factory=dict)
    trips: Mapping[str, int] = field(default_factory=dict)  # by glob; one number is for "*"

    precision: Literal["float", "half", "fp8"] | None = None
    keep_float: Collection[str] = ()
    partials: Literal["float", "half"] = "float"
    overflow: Overflow = "nan"
    stochastic_rounding: bool | None = None  # None is for weight updates alone
    seed: int = 0

    memory_proportion: float | Sequence[float] = 0.6  # or one for each IPU
    offload_state: bool = False
    shard_state: bool = False
    serialize: Mapping[str, int] = field(default_factory=dict)

    ipus: int | None = None  # None is as many as the placement names, or else one
    split: Sequence[str] = ()
    stage_ipus: Sequence[int] = ()
    pipeline: bool = False
    stale_weights: bool = False
    recompute: bool | Mode = False
    replicas: int = 1
    accumulation: int = 1
    iterations: int = 1
    io_tiles: int = 0
    uint8_inputs: Collection[str] = ()

    loss: str | Loss | None = None
    optimizer: Optimizer | None = None
    loss_scaling: float | Tunable | str = 1
    clip_norm: float | None = None
    frozen: Collection[str] = ()

    anchors: Collection[str] | Mapping[str, Returned] = ()
    disable_passes: Collection[str] = ()

    @staticmethod
    def of(keywords: Mapping[str, Any]) -> Options:
        """None stands for the default, and one name for a list of one. A `plan` supplies the defaults."""
        keywords = with_plan(keywords)
        defaults = {each.name: each.default for each in fields(Options)}
        for name in keywords:
            if name not in defaults:
                raise unknown("option", name, [*defaults, "plan"])
        given = {
            name: (_arrays if name == "fixed" else _native)(x)
            for name, x in keywords.items()
            if x is not None
        }
        given |= {name: [x] for name, x in given.items() if isinstance(x, str) and defaults[name] == ()}
        if not isinstance(trips := given.get("trips", {}), Mapping):
            given["trips"] = {"*": trips}
        return Options(**given)

    def __post_init__(self) -> None:
        self._check_types()
        self._check_arithmetic()
        self._check_placement()
        self._check_memory()
        self._check_training()
        for name, returned in self.returns.items():
            is_period = _is_whole(returned, 1) and self.iterations % int(returned) == 0
            if returned not in ("all", "final", "sum") and not is_period:
                raise Error(
                    f"the anchor {name!r} must be 'all', 'final', 'sum' or a number that divides the "
                    f"{self.iterations} iterations, not {returned!r}"
                )

    @property
    def returns(self) -> dict[str, Returned]:
        """How each anchor comes back."""
        return dict(self.anchors) if isinstance(self.anchors, Mapping) else dict.fromkeys(self.anchors, "all")

    def memory_proportions(self, ipus: int) -> float | tuple[float, ...]:
        """One for all IPUs, or one for each."""
        if not isinstance(given := self.memory_proportion, Sequence):
            return float(given)
        if len(given) != ipus:
            raise Error(
                f"memory_proportion has {len(given)} values, but ipus is {ipus}; give one number, or a "
                "value for each IPU"
            )
        return tuple(map(float, given))

    def _check_types(self) -> None:
        for name, least in _LEAST.items():
            if not _is_whole(value := getattr(self, name), least):
                span = "below 2^63" if isinstance(value, int) and value > least else f"of at least {least}"
                raise Error(f"{name} must be a whole number {span}, not {value!r}")
        for name in _SWITCHES:
            if (value := getattr(self, name)) not in (False, True):
                raise Error(f"{name} must be True or False, not {value!r}")
        if self.stochastic_rounding not in (None, False, True):
            raise Error(f"stochastic_rounding must be True or False, not {self.stochastic_rounding!r}")
        for name in _NAME_LISTS:
            if not _are_names(value := getattr(self, name)):
                raise Error(f"{name} must be a list of names, not {value!r}")
        for glob, trips in self.trips.items():
            if not isinstance(glob, str) or not _is_whole(trips, 0):
                raise Error(f"trips {glob!r} must be a whole number of at least 0, not {trips!r}")
        for name in ("dims", "shapes", "fixed"):
            if not isinstance(value := getattr(self, name), Mapping):
                raise Error(f"{name} must be a dict by name, not {value!r}")

    def _check_arithmetic(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) is not None and value not in choices:
                raise unknown(name, value, choices)
        if self.keep_float and self.precision not in ("half", "fp8"):
            raise Error("keep_float exempts nodes from a narrower precision; give precision half or fp8 too")
        if self.precision == "fp8" and self.optimizer:
            raise Error("precision fp8 is for inference; train in half")

    def _check_placement(self) -> None:
        if self.ipus is not None and not _is_whole(self.ipus, 1, MOST_IPUS):
            raise Error(f"ipus must be a whole number from 1 to {MOST_IPUS}, not {self.ipus!r}")
        if not _is_list(self.split) or not _are_names(self.split):
            raise Error(f"split must be a list of node names, not {self.split!r}")
        if not _is_list(self.stage_ipus) or not all(_is_whole(x, 0, MOST_IPUS - 1) for x in self.stage_ipus):
            raise Error(f"stage_ipus must be a list of IPU numbers, from 0, not {self.stage_ipus!r}")
        if self.recompute not in (False, True, *get_args(Mode)):
            raise unknown("recompute mode", self.recompute, ("True", *get_args(Mode)))
        if self.recompute == "pipeline" and not self.pipeline:
            raise Error("the recompute mode 'pipeline' works stage by stage; turn pipeline on too")

    def _check_memory(self) -> None:
        given = self.memory_proportion
        shares = given if isinstance(given, Sequence) and given else [given]
        if not all(isinstance(share, Real) and 0 <= float(share) <= 1 for share in shares):
            raise Error(f"memory_proportion must be a number from 0 to 1, or one for each IPU, not {given!r}")
        if not isinstance(self.serialize, Mapping) or not _are_names(self.serialize):
            raise Error(f"serialize must be a dict of pieces by node name or glob, not {self.serialize!r}")
        for glob, pieces in self.serialize.items():
            if not _is_whole(pieces, 1, _MOST_PIECES):
                raise Error(f"serialize {glob!r} takes from 1 to {_MOST_PIECES} pieces, not {pieces!r}")

    def _check_training(self) -> None:
        if not isinstance(self.loss, str | Loss | None):
            raise Error(f"loss is a tensor's name, a CrossEntropy or a MeanSquaredError, not {self.loss!r}")
        if not isinstance(self.optimizer, Optimizer | None):
            raise Error(f"optimizer must come from ipusim.optim, such as SGD(lr=0.1), not {self.optimizer!r}")
        if self.optimizer is None:
            if self.accumulation > 1:
                raise Error("accumulation is for training; give an optimizer, or use iterations")
            given = {name: getattr(self, name) for name in _FOR_TRAINING}
            given |= {"loss_scaling": self.loss_scaling != 1, "clip_norm": self.clip_norm is not None}
            if idle := next((name for name, is_given in given.items() if is_given), None):
                raise Error(f"{idle} is for training; give an optimizer too")
        if self.shard_state and self.replicas == 1:
            raise Error("shard_state divides the optimiser's state among replicas; give replicas=2 or more")
        if isinstance(self.clip_norm, Tunable):
            raise Error("clip_norm is baked into the program; give a number, not a Tunable")
        if self.clip_norm is not None and Hyper.of("clip_norm", self.clip_norm).value <= 0:
            raise Error(f"clip_norm must be positive, not {self.clip_norm}")


def _native(given: Any) -> Any:
    """With Python's numbers and lists in place of NumPy's."""
    if isinstance(given, np.generic | np.ndarray):
        return given.tolist()
    if isinstance(given, dict):
        return {name: _native(each) for name, each in given.items()}
    if type(given) in (list, tuple):
        return type(given)(map(_native, given))
    return given


def _arrays(fixed: Any) -> Any:
    """Copies, so that the caller may go on to change its own."""
    if not isinstance(fixed, Mapping):
        return fixed
    arrays = {}
    for name, contents in fixed.items():
        try:
            arrays[name] = np.asarray(contents).copy()
        except (ValueError, TypeError, RuntimeError) as error:  # the last is PyTorch's
            raise Error(f"the fixed input {name!r} is not an array: {error}") from None
    return arrays


def _is_list(given: object) -> bool:
    return isinstance(given, Sequence) and not isinstance(given, str | bytes)


def _are_names(given: object) -> bool:
    return isinstance(given, Collection) and all(isinstance(each, str) for each in given)


def _is_whole(given: object, least: int, most: int = 2**63 - 1) -> bool:
    return isinstance(given, Integral) and not isinstance(given, bool) and least <= int(given) <= most
