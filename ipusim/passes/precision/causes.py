"""Which nodes half would spoil, and why.

A cause starts at some value, and passes from operand to result until the values are back in range. A step
computes in float if its result has a cause, or if it is the one at which a cause ends.

    From                                        Until
    a constant that half cannot hold            the values are back in range
    an epsilon, below 6e-5 or as in 1 - 1e-6    the division, root, logarithm or comparison that it guards
    a square that is summed or divided by       its root, and any division by that
    integers of 16 bits or more, and counts     they meet activations, unless their digits still matter
    an angle made from inputs and constants     its sine
    a sigmoid or a softmax                      the logarithm or division that reads it
    a sum that is divided by a count            that division, as in a masked mean
    a mask that masks.py cannot take            it has done its work
    an input that is compared as it stands      the nodes that read it
    a value that a loop makes from constants    it meets activations

An input that such a node reads is fed in float, and an output that it makes is returned without rounding.
"""

import math
from collections.abc import Iterable, Iterator
from enum import Flag, auto

from ipusim.dtypes import LARGEST_HALF
from ipusim.ir import Graph, Node, Value
from ipusim.passes.precision.steps import (
    ARITHMETIC,
    CHOICES,
    SCALINGS,
    SUMS,
    Step,
    Steps,
    is_cast_integer,
    spoils_product,
)
from ipusim.passes.precision.uses import Use, find_uses, keeps_guards, own_use


class Cause(Flag):
    NONE = 0
    ASKED = auto()
    MASK = auto()
    EPSILON = auto()
    SQUARES = auto()
    INVERSE = auto()
    RANGE = auto()
    POSITION = auto()
    PROBABILITY = auto()
    TOTAL = auto()
    STATISTIC = auto()
    COMPARED = auto()

    @property
    def reason(self) -> str:
        return _REASONS[next(iter(self))]


_REASONS = {
    Cause.ASKED: "the op needs float",
    Cause.MASK: "a mask that half cannot hold",
    Cause.EPSILON: "an epsilon that half would lose",
    Cause.SQUARES: "a sum of squares",
    Cause.INVERSE: "the inverse of a norm or an epsilon",
    Cause.RANGE: "a constant outside half's range",
    Cause.POSITION: "an angle, or a position or count derived from integers",
    Cause.PROBABILITY: "a probability under a logarithm or a division",
    Cause.TOTAL: "a sum that is divided by a count",
    Cause.STATISTIC: "a normalisation's statistics",
    Cause.COMPARED: "an input that is compared as it stands, and so may be a mask",
}
_FACTORS = Cause.INVERSE | Cause.STATISTIC  # they end where they are applied to activations
_DIGITS_MATTER = Use.PHASE | Use.ROUNDED
_WORTH_A_PRODUCT = {Use.PHASE: Cause.POSITION, Use.STEEP: Cause.SQUARES | Cause.EPSILON}


class FloatNeeds:
    """`considered` limits the causes that can arise."""

    def __init__(self, graph: Graph, considered: Cause = ~Cause.NONE) -> None:
        self._steps = Steps(graph)
        self._uses = find_uses(self._steps)
        self._causes: dict[Step, Cause] = {}
        self.nodes: dict[Node, Cause] = {}
        for step in self._steps.order:
            inherited = _union(self._inherited(step))
            own = _union(self._of_result(step, inherited) if step.operands else self._of_leaf(step))
            self._causes[step] = own & considered if step.is_float else Cause.NONE
            if step.node and step.kind != "statistic":
                asked = Cause.ASKED if step.node.op.needs_float else Cause.NONE
                if cause := asked | inherited | self._causes[step]:
                    self.nodes[step.node] = self.nodes.get(step.node, Cause.NONE) | cause

    def of(self, value: Value) -> Cause:
        return self._causes[self._steps.of[value]] if value in self._steps.of else Cause.NONE

    def _of_leaf(self, leaf: Step) -> Iterator[Cause]:
        uses = self._uses[leaf]
        if leaf.kind == "fed" and Use.MULTIPLIED not in uses:
            yield Cause.MASK if Use.ADDED_TO_SCORES in uses else Cause.NONE
            yield Cause.COMPARED if Use.COMPARED in uses else Cause.NONE
        could_hide = leaf.span.low <= -LARGEST_HALF or leaf.span.high == LARGEST_HALF
        if math.isinf(leaf.span.size) or (could_hide and Use.SCORE in uses):
            yield Cause.MASK
        is_guard = leaf.is_near_one or (leaf.elements == 1 and (leaf.faint or leaf.kind == "fed"))
        if (leaf.faint and Use.STEEP in uses) or (is_guard and uses & (Use.STEEP | Use.GUARDED)):
            yield Cause.EPSILON
        if leaf.extreme:
            yield Cause.RANGE
        if uses & (Use.INDEX | Use.ANGLE) or (leaf.constant and leaf.span.is_large and Use.PHASE in uses):
            yield Cause.POSITION

    def _inherited(self, step: Step) -> Iterator[Cause]:
        """The causes of its operands, less those that end just before the step."""
        uses = self._uses[step]
        for index, x in enumerate(step.operands):
            if (causes := self._causes[x]) is Cause.NONE:
                continue
            if step.kind == "product":
                causes &= _union(cause for use, cause in _WORTH_A_PRODUCT.items() if use in uses)
                yield self._causes[x] & (Cause.RANGE | Cause.MASK) if spoils_product(x) else Cause.NONE
            elif step.kind in ("maximum", "minimum") and _is_large_bound(x) and not step.extreme:
                causes = Cause.NONE
            elif step.kind == "divide" and index and x.constant:
                causes &= ~Cause.EPSILON
            elif _meets_activations(step) and not (uses | own_use(step, index)) & _DIGITS_MATTER:
                causes &= ~Cause.POSITION
            yield causes

    def _of_result(self, step: Step, inherited: Cause) -> Iterator[Cause]:
        uses, kind, exponent = self._uses[step], step.kind, step.exponent
        is_linear = kind in ARITHMETIC and exponent is None
        stays_apart = is_linear and all(x.constant or self._causes[x] & _FACTORS for x in step.floats)
        has_faint_factor = kind in SCALINGS and any(x.faint for x in step.floats)

        if step.extreme or (Use.SCORE in uses and is_linear and not step.is_clipped):
            yield inherited & Cause.MASK
        if kind == "log" and step.given and Use.ADDED_TO_SCORES in uses:  # of a flag, it is 0 or -inf
            yield Cause.MASK
        if step.extreme or self._is_rescaled(step) or has_faint_factor:
            yield Cause.RANGE
        if Use.STEEP in uses:
            yield inherited & (Cause.EPSILON | Cause.SQUARES | Cause.PROBABILITY)
        if Use.STEEP in uses and kind in ("sigmoid", "softmax"):
            yield Cause.PROBABILITY
        if Use.GUARDED in uses and keeps_guards(step):
            yield inherited & Cause.EPSILON
        if Use.AVERAGED in uses and (kind in ("sum", "multiply") or Cause.TOTAL in inherited):
            yield Cause.TOTAL
        if self._is_square_of_a_norm(step):
            yield Cause.SQUARES
        if is_linear and not (kind == "divide" and self._causes[step.operands[1]] & Cause.SQUARES):
            yield inherited & Cause.SQUARES
        if _inverts(step) and inherited & (Cause.EPSILON | Cause.SQUARES):
            yield Cause.INVERSE
        if kind == "statistic":
            yield Cause.STATISTIC
        if stays_apart or exponent is not None:
            yield inherited & _FACTORS
        if step.counted or (uses & _DIGITS_MATTER and (Cause.POSITION in inherited or is_cast_integer(step))):
            yield Cause.POSITION

    def _is_square_of_a_norm(self, step: Step) -> bool:
        """A dot product of two vectors that are also normed, as in a cosine, is as large, and counts too."""
        uses = self._uses[step]
        if step.exponent is not None:
            return step.exponent > 1 and bool(uses & (Use.SUMMED | Use.STEEP))
        if step.kind not in ("multiply", "product") or any(x.constant for x in step.floats):
            return False
        first, second, *_ = step.floats
        is_summed = step.kind == "product" or Use.SUMMED in uses
        if _unscaled(first) is not _unscaled(second):
            return is_summed and all(Use.SQUARED in self._uses[x.unmoved] for x in step.floats)
        if step.node and step.kind == "product":  # a Gram matrix need not be more than an activation
            return Use.STEEP in uses or step.node.output.shape[-2:] == (1, 1)
        return is_summed

    def _is_rescaled(self, step: Step) -> bool:
        if step.kind == "product":  # its weights may be too small for half, and are not inspected
            return Use.AMPLIFIED in self._uses[step] and any(x.constant for x in step.operands)
        return Use.RESCALED in self._uses[step] and (step.kind in ARITHMETIC or step.exponent is not None)


def _union(causes: Iterable[Cause]) -> Cause:
    total = Cause.NONE
    for each in causes:
        if each is not Cause.NONE:  # the usual case, and a Flag's | is slow
            total |= each
    return total


def _is_large_bound(x: Step) -> bool:
    """One that no half reaches. Stored, it becomes an infinity, where a cast on the device would overflow."""
    return x.kind == "stored" and x.span.is_large


def _meets_activations(step: Step) -> bool:
    """Whether the step just combines operands with activations, which are no more exact than half."""
    return step.kind in (*SUMS, *CHOICES, "mean") and any(not (x.constant or x.counted) for x in step.floats)


def _inverts(step: Step) -> bool:
    return step.operands[0].constant if step.kind == "divide" else (step.exponent or 0) < 0


def _unscaled(x: Step) -> Step:
    while (x := x.unmoved).kind in SCALINGS and len(rest := [y for y in x.operands if not y.constant]) == 1:
        [x] = rest
    return x
