"""Where each value flows: what the later steps do that a small loss of range or digits would spoil."""

from collections import defaultdict
from enum import Flag, auto

from ipusim.passes.precision.steps import ARITHMETIC, PERIODIC, SCALINGS, SUMS, Step, Steps, is_large_count


class Use(Flag):
    NONE = 0
    SUMMED = auto()  # over an axis, or under a root
    STEEP = auto()  # a divisor, or the operand of a root or a logarithm: values near zero matter
    PHASE = auto()  # the operand of a sine: every digit matters
    ROUNDED = auto()  # or compared
    INDEX = auto()  # cast to an integer as it stands
    RESCALED = auto()  # by a factor outside half's range, which suggests that the value is outside it too
    AMPLIFIED = auto()  # rescaled upwards
    SCORE = auto()  # of a softmax or the like, which ignores a very low one
    ADDED_TO_SCORES = auto()
    MULTIPLIED = auto()  # by a matrix or a filter


_ROUNDINGS = ("floor", "ceil", "rint", "trunc", "floor_divide", "remainder", "fmod")
_THROUGH_ARITHMETIC = Use.SUMMED | Use.STEEP | Use.PHASE | Use.ROUNDED | Use.RESCALED | Use.AMPLIFIED


def find_uses(steps: Steps) -> dict[Step, Use]:
    uses: dict[Step, Use] = defaultdict(lambda: Use.NONE)
    for step in reversed(steps.order):
        for index, x in enumerate(step.operands):
            if x.is_float:
                uses[x] |= own_use(step, index, uses[step]) | (uses[step] & _passed_on(step, index))
    return uses


def own_use(step: Step, index: int, of_result: Use = Use.NONE) -> Use:
    """What the step itself does with an operand."""
    kind = step.kind
    if kind in PERIODIC or (step.node and step.node.op.needs_float):
        return Use.PHASE
    if kind == "cast" and step.dtype.kind in "iu":
        return Use.ROUNDED | Use.INDEX
    if kind in _ROUNDINGS or not step.is_float:
        return Use.ROUNDED
    if (exponent := step.exponent) is not None:
        return Use.SUMMED | Use.STEEP if exponent < 1 and not index else Use.NONE
    if kind in SCALINGS:
        return _rescaling(step, index) | (Use.STEEP if kind == "divide" and index else Use.NONE)
    if kind in SUMS and Use.SCORE in of_result and not step.partner(index).constant:
        return Use.ADDED_TO_SCORES if kind == "add" or index else Use.NONE
    return {
        "log": Use.STEEP,
        "power": Use.STEEP,
        "sum": Use.SUMMED,
        "mean": Use.SUMMED,
        "product": Use.MULTIPLIED,
        **dict.fromkeys(("softmax", "log_softmax", "largest", "smallest", "exp", "sigmoid"), Use.SCORE),
    }.get(kind, Use.NONE)


def _rescaling(step: Step, index: int) -> Use:
    x, factor = step.operands[index], step.partner(index)
    if is_large_count(factor, step) and x.elements < factor.elements:
        return Use.RESCALED
    if not (factor.constant and factor.extreme):
        return Use.NONE
    amplifies = factor.span.is_large != (step.kind == "divide" and not index)
    return Use.RESCALED | Use.AMPLIFIED if amplifies else Use.RESCALED


def _passed_on(step: Step, index: int) -> Use:
    """The uses of the result that are the operand's too."""
    kind = step.kind
    if (exponent := step.exponent) is not None:
        return Use.PHASE | Use.ROUNDED | Use.RESCALED | (Use.STEEP if exponent < 1 else Use.NONE)
    if kind in ("move", "cast", "where"):
        return ~Use.NONE
    if kind in ARITHMETIC:
        mixes = kind in ("sum", "mean") or (kind in SCALINGS and not any(x.constant for x in step.operands))
        return _THROUGH_ARITHMETIC if mixes else _THROUGH_ARITHMETIC | Use.SCORE
    return Use.PHASE if kind in ("product", *_ROUNDINGS) else Use.NONE
