"""The steps of the optimisers: traced formulas, and those for which the IPU has a routine of its own."""

from collections.abc import Sequence
from dataclasses import field
from typing import Any, ClassVar

from ipusim.dtypes import DType
from ipusim.ir import op
from ipusim.kernels.expr import Expr
from ipusim.ops.state import Formula, Scalar, Update, is_const, times


@op
class TracedTerm(Formula):
    """A formula from an optimiser's `update`, whose result is a new tensor."""

    body: Expr
    label: str = field(default="Term", repr=False)  # its type in the IR and in profiles, such as AdamUpdater

    @property
    def type(self) -> str:
        return self.label

    def unguarded(self, dtypes: Sequence[DType]) -> Expr:
        return self.body


@op
class TracedUpdate(TracedTerm):
    """One that is assigned to the weight or to its state."""

    updates: ClassVar[int | None] = 0


@op
class SGD0VarUpdate(Update):
    slr0: Scalar
    wdsf0: Scalar

    def compute(self, *inputs: Any, **scalars: Any) -> Any:
        w, g = inputs
        return times(scalars["wdsf0"], w) - scalars["slr0"] * g


@op
class SGD1VarUpdate(Update):
    slr: Scalar

    def compute(self, *inputs: Any, **scalars: Any) -> Any:
        w, velocity = inputs
        return w - scalars["slr"] * velocity


@op
class SGD2VarUpdate(SGD1VarUpdate): ...


@op
class ScaledVarUpdate(Update):
    """Decay the weight and step against the updater.

    With `lr_in_updater` the updater already holds the learning rate, and the decay is `wd`, not `lr * wd`.
    """

    lr: Scalar = 1.0
    wd: Scalar = 0.0
    lr_in_updater: bool = False
    float_factors: bool = False  # PopART forms 1 - wd in the weight's dtype

    def compute(self, *inputs: Any, **scalars: Any) -> Any:
        w, u = inputs
        lr = 1.0 if self.lr_in_updater else scalars["lr"]
        return (w if is_const(scalars["wd"], 0) else (1 - lr * scalars["wd"]) * w) - times(lr, u)
