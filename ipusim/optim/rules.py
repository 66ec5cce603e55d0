"""The three families of update rule. Each turns a weight's hyper-parameters into a combo op's fields."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any, ClassVar, NamedTuple

from ipusim import ops
from ipusim.dtypes import FLOAT, DType
from ipusim.errors import Error
from ipusim.ops.combos import OptimizerReduction
from ipusim.ops.optimizer import AdamMode, AdaptiveMode
from ipusim.optim.values import ONE, Hyper


class Averaging(Enum):
    """How the gradients of the micro-batches and replicas of an update are combined."""

    SUM = "Sum"
    POST = "Post"  # summed, and divided by the optimiser's scalars
    RUNNING = "Running"  # a running mean, which cannot overflow


@dataclass(frozen=True)
class Batching:
    """What an update's gradient is made of."""

    accumulation: int = 1
    replicas: int = 1
    averaging: Averaging = Averaging.POST
    loss_scale: Hyper = ONE
    inspected: bool = False  # clipping or loss scaling looks at it before the optimiser does
    always_accumulate: bool = False

    @property
    def accumulates(self) -> bool:
        return self.accumulation > 1 or self.always_accumulate

    @property
    def terms(self) -> int:
        """By which the collected gradient is still to be divided."""
        return self.accumulation * self.replicas if self.averaging is Averaging.POST else 1

    @property
    def reduction(self) -> OptimizerReduction:
        if self.replicas == 1:
            return OptimizerReduction.NONE
        return OptimizerReduction.ACCUMULATOR if self.accumulates else OptimizerReduction.GRADIENT


class Named(NamedTuple):
    """A scalar, with the name that its tensor has if it is not const."""

    name: str
    hyper: Hyper
    like_weight: bool = False  # in dtype; the others are float


class Recipe(NamedTuple):
    combo: type[ops.Combo]
    scalars: dict[str, Named]
    fields: dict[str, Any]


class Rule:
    defaults: ClassVar[Mapping[str, float]]

    @property
    def family(self) -> str:
        """Rules of one family give their state the same meaning."""
        raise NotImplementedError

    def check(self, hypers: Mapping[str, Hyper]) -> None:
        for name, hyper in hypers.items():
            if name in ("eps", "velocity_scaling") or (name == "lr" and hyper.const):
                valid, wanted = hyper.value > 0, "positive"
            elif name in ("beta1", "beta2"):
                valid, wanted = 0 <= hyper.value < 1, "at least 0 and below 1"
            elif name == "alpha":
                valid, wanted = 0 <= hyper.value <= 1, "from 0 to 1"
            else:
                valid, wanted = hyper.value >= 0, "at least 0"
            if not valid:
                raise Error(f"{name} must be {wanted}, not {hyper.value:g}")

    def recipe(self, hypers: Mapping[str, Hyper], batching: Batching) -> Recipe:
        raise NotImplementedError


@dataclass(frozen=True)
class SGDRule(Rule):
    """PopART dampens every step, and rounds two factors to the weight's dtype. PyTorch does neither."""

    defaults: ClassVar = {"lr": 0.1, "weight_decay": 0, "momentum": 0, "dampening": 0, "velocity_scaling": 1}
    nesterov: bool = False
    combined: bool = True  # the velocity doubles as the accumulator, which saves a copy of the weights
    accl_type: DType | None = None
    pytorch: bool = False

    @property
    def family(self) -> str:
        return "SGD"

    def check(self, hypers: Mapping[str, Hyper]) -> None:
        super().check(hypers)
        if self.nesterov and hypers["dampening"].value:
            raise Error("Nesterov momentum needs a dampening of 0")

    def recipe(self, hypers: Mapping[str, Hyper], batching: Batching) -> Recipe:
        lr, wd, mm, vs = (hypers[name] for name in ("lr", "weight_decay", "momentum", "velocity_scaling"))
        as_pytorch = self.pytorch and not self.combined  # the device then decides which steps to dampen
        has_velocity, like_weight = mm != Hyper(0.0), not self.pytorch
        undamped = ONE if as_pytorch or (self.pytorch and not has_velocity) else 1 - hypers["dampening"]
        unscale = ONE / (batching.loss_scale * batching.terms)
        if not has_velocity:
            scalars = {
                "slr0": Named("scaledLearningRate0", lr * undamped * unscale),
                "wdsf0": Named("weightDecayScaleFactor0", 1 - lr * undamped * wd, like_weight),
            }
            return Recipe(ops.SGD0Combo, scalars, {})
        fields: dict[str, Any] = {"nesterov": self.nesterov, "accl_type": self.accl_type}
        copies = 1  # of the velocity in the one that the step reads
        if self.combined and not (self.nesterov or batching.inspected):
            terms = 1 if batching.averaging is Averaging.SUM else batching.accumulation * batching.replicas
            if batching.reduction is OptimizerReduction.ACCUMULATOR:
                copies, fields["reduction"] = batching.replicas, OptimizerReduction.VELOCITY
            unscale, fields["running_mean"] = ONE * copies / (batching.loss_scale * terms), False
        variant = 1 if self.combined else 2
        scalars = {
            "slr": Named(f"scaledLearningRate{variant}", lr / (vs * copies)),
            "swd": Named("scaledWeightDecay1", undamped * wd * vs),
            "dpsf": Named(f"dampeningScaleFactor{variant}", undamped * vs * unscale),
            "smm": Named(f"scaledMomentum{variant}", mm / copies, like_weight),
        }
        if as_pytorch:
            scalars["dampening"], fields["pytorch"] = Named("sgdDampening", hypers["dampening"]), True
        return Recipe(ops.SGD1Combo if self.combined else ops.SGD2Combo, scalars, fields)


@dataclass(frozen=True)
class AdamRule(Rule):
    defaults: ClassVar = {
        "lr": 0.1,
        "weight_decay": 0,
        "beta1": 0.9,
        "beta2": 0.999,
        "eps": 1e-6,
        "max_weight_norm": 10,
    }
    mode: AdamMode = AdamMode.ADAM
    decoupled: bool = True
    scaled_state: bool = False  # the moments keep the loss scale, so that they can be half
    accl1_type: DType | None = FLOAT
    accl2_type: DType | None = FLOAT

    @property
    def family(self) -> str:
        return ("Scaled" if self.scaled_state else "") + (
            "AdaMax" if self.mode is AdamMode.ADAMAX else "Adam"
        )

    def recipe(self, hypers: Mapping[str, Hyper], batching: Batching) -> Recipe:
        kept, removed = (batching.loss_scale, ONE) if self.scaled_state else (ONE, batching.loss_scale)
        scalars = {
            "lr": Named("learningRate", hypers["lr"]),
            "wd": Named("weightDecay", hypers["weight_decay"]),
            "b1": Named("adamBeta1", hypers["beta1"]),
            "b2": Named("adamBeta2", hypers["beta2"]),
            "eps": Named("adamEps", hypers["eps"]),
            "gs": Named("adamGradientScaling", ONE / (removed * batching.terms)),
            "ls": Named("lossScaling", kept),
        }
        if self.mode.is_lamb:
            scalars["mwn"] = Named("maxWeightNorm", hypers["max_weight_norm"])
        fields = {name: getattr(self, name) for name in ("mode", "decoupled", "accl1_type", "accl2_type")}
        return Recipe(ops.AdamCombo, scalars, fields)


@dataclass(frozen=True)
class AdaptiveRule(Rule):
    defaults: ClassVar = {"lr": 0.01, "weight_decay": 0, "alpha": 0.99, "momentum": 0, "eps": 1e-6}
    mode: AdaptiveMode = AdaptiveMode.RMSPROP
    decoupled: bool = True
    tf_variant: bool = False
    initial: float = 0.0  # of the sum of squares; the TF variant starts it at 1
    accl1_type: DType | None = FLOAT
    accl2_type: DType | None = FLOAT
    accl3_type: DType | None = None
    pytorch: bool = False  # as for SGD: factors stay float, and a momentum of 0 spares the velocity

    def __post_init__(self) -> None:
        if self.tf_variant and self.mode not in (AdaptiveMode.RMSPROP, AdaptiveMode.CENTERED_RMSPROP):
            raise Error(f"only RMSProp has a TF variant, not {self.mode.value}")
        if not self.initial >= 0:
            raise Error(f"the initial sum of squares must be at least 0, not {self.initial}")

    @property
    def family(self) -> str:
        return self.mode.value + ("TF" if self.tf_variant else "")

    def recipe(self, hypers: Mapping[str, Hyper], batching: Batching) -> Recipe:
        scalars = {
            "lr": Named("learningRate", hypers["lr"]),
            "wd": Named("weightDecay", hypers["weight_decay"]),
            "alpha": Named("adaptiveAlpha", hypers["alpha"]),
            "mm": Named("adaptiveMomentum", hypers["momentum"]),
            "eps": Named("adaptiveEps", hypers["eps"]),
            "gs": Named("adaptiveGradientScaling", ONE / (batching.loss_scale * batching.terms)),
        }
        return Recipe(ops.AdaptiveCombo, scalars, vars(self) | ({"initial": 1.0} if self.tf_variant else {}))
