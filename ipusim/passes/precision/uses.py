"""Where each value flows: what the later steps do that a small loss of range or digits would spoil."""

from collections import defaultdict
from enum import Flag, auto

from ipusim.passes.precision.steps import ARITHMETIC, PERIODIC, SCALINGS, SUMS, Step, Steps, is_large_count


class Use(Flag):
    NONE = 0
    SUMMED = auto()  # over an axis, or under a root
    STEEP = auto()  # a divisor, or the operand of a root or a logarithm: values near zero matter
    GUARDED = auto()  # on the way to a pole or a jump, from which an epsilon may keep it
    PHASE = auto()  # the operand of a sine: every digit matters
    ANGLE = auto()  # part of a phase that is worked out from inputs and constants
    ROUNDED = auto()  # or compared
    COMPARED = auto()  # as it stands
    INDEX = auto()  # cast to an integer as it stands
    RESCALED = auto()  # by a factor outside half's range, which suggests that the value is outside it too
    AMPLIFIED = auto()  # rescaled upwards
    SCORE = auto()  # of a softmax or the like, which ignores a very low one
    ADDED_TO_SCORES = auto()
    AVERAGED = auto()  # divided by a count, or a term of a sum that is
    SQUARED = auto()  # for a norm
    MULTIPLIED = auto()  # by a matrix or a filter


_ROUNDINGS = ("floor", "ceil", "rint", "trunc", "floor_divide", "remainder", "fmod")
_POLES_AT_ONE = ("arctanh", "arcsin", "arccos", "arccosh", "log1p")  # of the function or of its slope
_JUMPS = ("sign", "equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_THROUGH_ARITHMETIC = Use.SUMMED | Use.STEEP | Use.PHASE | Use.ROUNDED | Use.RESCALED | Use.AMPLIFIED
_OWN_USES = {
    **dict.fromkeys(("log", "power"), Use.STEEP),
    **dict.fromkeys(("sum", "mean"), Use.SUMMED),
    **dict.fromkeys(("softmax", "log_softmax", "largest", "smallest", "exp", "sigmoid"), Use.SCORE),
}


def find_uses(steps: Steps) -> dict[Step, Use]:
    uses: dict[Step, Use] = defaultdict(lambda: Use.NONE)
    for step in reversed(steps.order):
        for index, x in enumerate(step.operands):
            if x.is_float:
                own, of_result = own_use(step, index, uses[step]), uses[step]
                use = own | (of_result & _passed_on(step))
                uses[x] |= use | _guarding(step, own, of_result) | _angle(step, x, use, of_result)
    return uses


def keeps_guards(step: Step) -> bool:
    """Whether an epsilon in an operand's element can be what keeps the result's from zero."""
    if step.exponent is not None:
        return True
    if step.kind in SCALINGS:
        return any(x.constant for x in step.operands)
    return step.kind in ARITHMETIC and step.kind not in ("sum", "mean")


def _guarding(step: Step, own: Use, of_result: Use) -> Use:
    starts = Use.STEEP in own or step.kind in (*_POLES_AT_ONE, *_JUMPS)
    continues = (
        Use.STEEP in of_result if step.kind == "product" else Use.GUARDED in of_result and keeps_guards(step)
    )
    return Use.GUARDED if starts or continues else Use.NONE


def _angle(step: Step, x: Step, use: Use, of_result: Use) -> Use:
    starts = x.kind != "fed" if step.kind in PERIODIC else any(each.counted for each in step.operands)
    return Use.ANGLE if Use.ANGLE in of_result or (starts and x.given and Use.PHASE in use) else Use.NONE


def own_use(step: Step, index: int, of_result: Use = Use.NONE) -> Use:
    """What the step itself does with an operand."""
    kind = step.kind
    if kind in PERIODIC or (step.node and step.node.op.needs_float):
        return Use.PHASE
    if kind == "cast" and step.dtype.kind in "iu":
        return Use.ROUNDED | Use.INDEX
    if kind in _ROUNDINGS or not step.is_float:
        return Use.ROUNDED if step.is_float else Use.ROUNDED | Use.COMPARED
    if (exponent := step.exponent) is not None:
        if exponent < 1 and not index:
            return Use.SUMMED | Use.STEEP
        return Use.SQUARED if exponent == 2 and Use.STEEP in of_result else Use.NONE
    if kind == "divide":
        by_count = step.operands[1].given and not step.operands[1].constant
        return _rescaling(step, index) | (Use.STEEP if index else Use.AVERAGED if by_count else Use.NONE)
    if kind == "multiply":
        return _rescaling(step, index)
    if kind in (*SUMS, "minimum") and Use.SCORE in of_result and not step.partner(index).constant:
        return Use.ADDED_TO_SCORES if kind != "subtract" or index else Use.NONE
    if kind == "product":
        return Use.MULTIPLIED | (Use.SUMMED if Use.STEEP in of_result else Use.NONE)
    return _OWN_USES.get(kind, Use.NONE)


def _rescaling(step: Step, index: int) -> Use:
    x, factor = step.operands[index], step.partner(index)
    if is_large_count(factor, step) and x.elements < factor.elements:
        return Use.RESCALED
    if not (factor.constant and factor.extreme):
        return Use.NONE
    amplifies = factor.span.is_large != (step.kind == "divide" and not index)
    return Use.RESCALED | Use.AMPLIFIED if amplifies else Use.RESCALED


def _passed_on(step: Step) -> Use:
    """The uses of the result that are its operands' too."""
    kind = step.kind
    if (exponent := step.exponent) is not None:
        return Use.PHASE | Use.ROUNDED | Use.RESCALED | (Use.STEEP if exponent < 1 else Use.NONE)
    if kind in ("move", "cast", "where"):
        return ~Use.NONE
    if kind in ARITHMETIC:
        if kind == "sum":
            return _THROUGH_ARITHMETIC | Use.AVERAGED
        if kind == "mean" or (kind in SCALINGS and not any(x.constant for x in step.operands)):
            return _THROUGH_ARITHMETIC
        return _THROUGH_ARITHMETIC | Use.SCORE | (Use.NONE if kind in SUMS else Use.ADDED_TO_SCORES)
    return Use.PHASE if kind in ("product", *_ROUNDINGS) else Use.NONE
