"""Trace an optimiser's `update` into a recipe.

Arithmetic only builds an expression. Each assignment, `keep` and `norm` ends one, and makes it a stage: one
pass over memory, computed in float and rounded once. So the author decides what is fused.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ipusim import ops
from ipusim.dtypes import FLOAT, HALF, LARGEST_HALF, Array, DType, wide_dtype
from ipusim.errors import Error
from ipusim.ir import Op
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.kernels.trace import Traced
from ipusim.ops.combos import ComboKind, ConstantSlot, Recipe, ScalarSlot, Slot, Stage, StateSlot
from ipusim.ops.optimizer import TracedTerm, TracedUpdate
from ipusim.ops.state import Accumulation, Update
from ipusim.optim.batching import Batching
from ipusim.optim.values import Hyper


class TunableScalar(Traced):
    """It may come to hold anything, so `if self.momentum:` takes it for true."""

    __slots__ = ()

    def __bool__(self) -> bool:  # type: ignore[override]
        return True


class Variable(Traced):
    """The weight, or a part of its state. It reads as its latest contents."""

    __slots__ = ("_label", "_role", "_stages", "slot")

    def __init__(self, stages: _Stages, slot: Slot, role: str, label: str) -> None:
        super().__init__(stages.read(slot))
        self.slot, self._stages, self._role, self._label = slot, stages, role, label

    def assign(self, x: Any, name: str = "") -> None:
        """`name` lets a user anchor the new contents. `+=` and its like also assign."""
        body, inputs = self._stages.closed(x, self.slot.dtype, self.slot)
        self._write(TracedUpdate(body, self._stages.kind.value + self._label), inputs, name)

    def add(self, x: Any, scale: Any = 1.0, name: str = "") -> None:
        """Add `scale * x` with the IPU's routine for that."""
        self.apply(ops.Accumulate, x, name=name, kind=Accumulation.ADD, scale=scale)

    def apply(self, op: type[Update], /, *inputs: Any, name: str = "", **attributes: Any) -> None:
        """Overwrite it with an op that has an Opx of its own, such as ScaledVarUpdate."""
        made, scalars = op.taking(**attributes)
        self._write(made, (self.slot, *map(self._stages.slot_of, (*inputs, *scalars))), name)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Traced:
        result = super().__array_ufunc__(ufunc, method, *inputs, **options)
        if any(target is self for target in options.get("out", ())):
            self.assign(result)
            return self
        return result

    def _write(self, op: Op, inputs: tuple[Slot, ...], name: str) -> None:
        if self.slot.is_scalar and not all(x.is_scalar for x in inputs):
            raise Error(f"the state {self._role} is one number, and cannot be assigned a tensor")
        self.slot = self._stages.add(op, inputs, self.slot.dtype, self._role, name)
        self.expr = self._stages.read(self.slot)


class _Squares(Variable):
    """State in half that averages squares. Half would flush the square of 1e-4, so its root is stored.

    Gradients near 1e-5 then give steps within about 10% of float's. Those under 1e-7 are damped, as they
    would be by a larger eps.
    """

    __slots__ = ()

    def __init__(self, stages: _Stages, slot: Slot, role: str, label: str) -> None:
        super().__init__(stages, slot, role, label)
        self.expr = expr.apply("square", self.expr)

    def assign(self, x: Any, name: str = "") -> None:
        """The root never rounds down to 0, since a step is divided by it."""
        super().assign(np.clip(np.sqrt(x), _SMALLEST_HALF, LARGEST_HALF), name)
        self.expr = expr.apply("square", self.expr)

    def add(self, x: Any, scale: Any = 1.0, name: str = "") -> None:
        self.assign(self + scale * x, name)

    def apply(self, op: type[Update], /, *inputs: Any, name: str = "", **attributes: Any) -> None:
        raise Error(f"{op.__name__} cannot update squares that are kept in half; use assign")


class Step:
    """What `Optimizer.update` is given: one weight, its gradient, and the means to keep state for it.

    `weight` must be assigned at least once. `gradient` is the mean gradient, clipped and without the loss
    scale. `state` declares a variable that lasts between updates, `keep` computes a formula once, and `norm`
    measures a whole tensor, even a sharded one.

    Formulas may use NumPy's operators, ufuncs, `where` and `clip`. A formula that two assignments read is
    computed in both, unless you `keep` it. What depends only on scalars is computed once.
    """

    def __init__(
        self,
        kind: ComboKind,
        hypers: Mapping[str, Hyper],
        batching: Batching,
        dtype: DType,
        collected_dtype: DType,
        unscale_name: str,
    ) -> None:
        self.hypers, self.batching = hypers, batching  # for scalars that the host works out
        self.dtype, self.collected_dtype = dtype, collected_dtype  # as they are stored
        self._stages = _Stages(kind, wide_dtype(dtype))
        self._scalars: dict[str, ScalarSlot] = {}
        self._states: dict[str, tuple[StateSlot, Variable]] = {}
        self._weight, self._gradient = Slot(dtype, False), Slot(collected_dtype, False)
        self._accumulation: Stage | None = None

        self._updated = Variable(self._stages, self._weight, "var_update", "VarUpdate")
        self.weight: Any = self._updated
        self.collected: Any = Traced(self._stages.read(self._gradient))
        """The gradient as it arrives: clipped, but still a scaled sum over micro-batches and replicas."""
        self.unscale: Any = self.scalar(unscale_name, batching.unscale)
        self.gradient: Any = self.unscale * self.collected
        """The true gradient. Its factor joins each formula that reads it, which saves a pass over memory."""

    def state(
        self,
        name: str,
        initial: float | Callable[[Array], Array] = 0.0,
        dtype: DType | None = FLOAT,
        scalar: bool = False,
        squares: bool = False,
    ) -> Any:
        """The variable `<name>___<weight>`, which checkpoints hold.

        It has the weight's shape unless it is `scalar`, and the weight's dtype if `dtype` is None. `initial`
        may be a function of the initial weight. Say if it sums or averages `squares`: the option
        `state_precision="half"` then stores its root, as `<name>Root___<weight>`.
        """
        if not isinstance(name, str) or not STATE_NAME.fullmatch(name) or name in _TAKEN:
            raise Error(f"state cannot be named {name!r}; use letters and digits, and none of {_TAKEN}")
        asked, kind = None if scalar else self.batching.state_dtype, Variable
        dtype = asked or self.batching.handling.dtypes.get(name, dtype)
        if dtype is not None and dtype not in (HALF, FLOAT):
            raise Error(f"the state {name} can be float16 or float32, not {dtype}")
        if squares and asked is HALF:
            name, kind, initial = name + ROOT, _Squares, _root(initial)
        if name not in self._states:
            slot = StateSlot(self.dtype if dtype is None else np.dtype(dtype), scalar, name, initial)
            self._states[name] = slot, kind(self._stages, slot, name.lower(), "AcclUpdate")
            if asked is HALF and not squares:
                self._stages.plain_halves[slot] = name
        return self._states[name][1]

    def keep(self, x: Any, name: str = "", like: Any = None) -> Any:
        """Compute `x` here and once, into a tensor that is float or has the dtype of `like`.

        `name` lets a user anchor it.
        """
        first = None if like is None else self._stages.slot_of(like)
        return Traced(self._stages.read(self._stages.keep(x, name, first)))

    def norm(self, x: Any, name: str = "") -> Any:
        """The Euclidean norm of a whole tensor. `name` lets a user anchor its square."""
        factor, tensor = self._stages.factored(x)
        squares = self._stages.add(ops.SquaredNorm(), (self._stages.slot_of(tensor),), FLOAT, "norm", name)
        return abs(factor) * np.sqrt(Traced(self._stages.read(squares)))

    def scalar(self, name: str, x: Hyper, dtype: DType | None = None) -> Any:
        """A number if `x` is const, and else a tensor that the host writes. Either is rounded to `dtype`."""
        if x.const:
            return x.value if dtype is None else float(np.array(x.value, dtype))
        slot = self._scalars.setdefault(name, ScalarSlot(dtype or FLOAT, True, name, x.value, x.power))
        return TunableScalar(self._stages.read(slot))

    def decompose_as(self, kind: ComboKind) -> None:
        """For an optimiser whose weights may need different combos. Call it first."""
        self._stages.kind = kind

    def accumulate_in(self, state: Variable, scale: Any) -> None:
        """Add `scale` times each micro-batch's gradient straight to `state`, before anything else.

        There is then no accumulator, and no `gradient`. With accumulation, `state` is summed over replicas.
        """
        state.add(self.collected, scale)
        self._accumulation = self._stages.all.pop()

    def recipe(self) -> Recipe:
        """The stages that `update` has made, with the scalars and the state that they read."""
        stages = self._stages.all
        read = {x for stage in (*stages, *filter(None, [self._accumulation])) for x in stage.inputs}
        if self._updated.slot is self._weight:
            raise Error("it never changes the weight; call step.weight.assign(...)")
        states = tuple(slot for slot, _ in self._states.values() if slot in read)
        if idle := [slot.name for slot in states if self._states[slot.name][1].slot is slot]:
            raise Error(f"it reads the state {idle[0]}, but never assigns to it")
        scalars = tuple(slot for slot in self._scalars.values() if slot in read)
        ends = self._weight, self._gradient, self._updated.slot
        return Recipe(self._stages.kind, *ends, scalars, states, tuple(stages), self._accumulation)


STATE_NAME = re.compile(r"[A-Za-z][A-Za-z0-9]*")
ROOT = "Root"  # ends the name of state that is stored as its square root
_SMALLEST_HALF = 2.0**-24
_TAKEN = ("Accum", "Gradient", "FinalReducedGradient", "UpdatedVar", "Unrounded", "Optimizer")


def _root(initial: float | Callable[[Array], Array]) -> float | Callable[[Array], Array]:
    return (lambda weight: np.sqrt(initial(weight))) if callable(initial) else initial**0.5


class _Stages:
    """The stages so far. Until an expression becomes one, its input i is the i-th slot that was read."""

    def __init__(self, kind: ComboKind, wide: DType) -> None:
        self.kind, self._wide = kind, wide
        self.all: list[Stage] = []
        self.plain_halves: dict[Slot, str] = {}  # state that was narrowed as it stands, with its name
        self._numbers: dict[Slot, int] = {}
        self._overwriters: dict[Slot, Stage] = {}
        self._copies: dict[Slot, Slot] = {}

    def read(self, slot: Slot) -> Expr:
        number = self._numbers.setdefault(slot, len(self._numbers))
        return expr.cast(expr.placeholder(number, slot.dtype), self._wide)

    def add(self, op: Op, inputs: tuple[Slot, ...], dtype: DType, role: str, name: str = "") -> Slot:
        is_scalar = isinstance(op, ops.SquaredNorm) or all(x.is_scalar for x in inputs)
        self.all.append(Stage(op, tuple(map(self._surviving, inputs)), Slot(dtype, is_scalar), role, name))
        if op.updates is not None:
            self._overwriters[inputs[op.updates]] = self.all[-1]
            if state := self.plain_halves.get(inputs[op.updates]):
                self.plain_halves[self.all[-1].output] = state
        return self.all[-1].output

    def closed(self, x: Any, dtype: DType, first: Slot | None) -> tuple[Expr, tuple[Slot, ...]]:
        """The expression over its own inputs alone, and their slots."""
        body = self._expression(x)
        self._refuse_undeclared_squares(body)
        inputs = tuple(dict.fromkeys([*filter(None, [first]), *self._read_by(body)]))
        leaves = [expr.placeholder(inputs.index(x) if x in inputs else 0, x.dtype) for x in self._numbers]
        return expr.cast(body.substitute(leaves), dtype), inputs

    def keep(self, x: Any, name: str = "", like: Slot | None = None) -> Slot:
        dtype = like.dtype if like else self._wide
        body, inputs = self.closed(x, dtype, like)
        if not inputs:
            return ConstantSlot(FLOAT, True, float(ops.Map(body).reference()))
        is_cast = body.op == "cast" and body.args[0].op == "input" and len(inputs) == 1
        op = ops.Cast(dtype) if is_cast else TracedTerm(body, name or f"{self.kind.value}Term")
        return self.add(op, inputs, dtype, name.lower() or "term", name)

    def slot_of(self, x: Any) -> Slot:
        """Where `x` is stored. It is computed first if it has to be."""
        body = self._expression(x)
        stored = body.args[0] if body.op == "cast" else body
        if stored.op == "literal":
            return ConstantSlot(FLOAT, True, stored.value)
        return self._read_by(body)[0] if stored.op == "input" and body.dtype == self._wide else self.keep(x)

    def factored(self, x: Any) -> tuple[Any, Any]:
        """A scalar and a tensor whose product is `x`."""
        body = self._expression(x)
        if body.op == "multiply" and all(slot.is_scalar for slot in self._read_by(body.args[0])):
            return Traced(body.args[0]), Traced(body.args[1])
        return 1.0, x

    def _refuse_undeclared_squares(self, body: Expr) -> None:
        for root in (node for node in body.nodes() if node.op in ("sqrt", "rsqrt")):
            read = [slot for slot in self._read_by(root) if not slot.is_scalar]
            if len(read) == 1 and (name := self.plain_halves.get(read[0])):
                raise Error(f"the state {name} would underflow in half; declare it with squares=True")

    def _expression(self, x: Any) -> Expr:
        if isinstance(x, Traced):
            return _simplified(x.expr)
        if not isinstance(x, int | float | np.number):
            raise Error(f"it must compute with the tensors of its step and with numbers, not with {x!r}")
        return expr.literal(float(x), self._wide)

    def _read_by(self, body: Expr) -> list[Slot]:
        slots = list(self._numbers)
        return [slots[node.value] for node in body.nodes() if node.op == "input"]

    def _surviving(self, slot: Slot) -> Slot:
        """An expression that outlives an assignment still reads the old contents, from a copy."""
        if slot in self._overwriters and slot not in self._copies:
            op = TracedTerm(expr.placeholder(0, slot.dtype), f"{self.kind.value}Term")
            copy = Stage(op, (slot,), Slot(slot.dtype, slot.is_scalar), "copy")
            self.all.insert(self.all.index(self._overwriters[slot]), copy)
            self._copies[slot] = copy.output
        return self._copies.get(slot, slot)


def _simplified(body: Expr) -> Expr:
    """A const 0 or 1 costs nothing, so that one formula serves every setting."""
    new: dict[Expr, Expr] = {}
    for node in body.nodes():
        args = tuple(new[x] for x in node.args)
        match node.op, [x.value if x.op == "literal" else None for x in args]:
            case ("multiply", [0, _] | [_, 1]) | ("divide", [_, 1]) | ("add" | "subtract", [_, 0]):
                new[node] = args[0]
            case ("multiply", [_, 0] | [1, _]) | ("add", [0, _]):
                new[node] = args[1]
            case ("sqrt", _) if args[0].op == "square":
                new[node] = expr.apply("absolute", *args[0].args)
            case _:
                new[node] = Expr(node.op, args, node.dtype, node.value)
    return new[body]
