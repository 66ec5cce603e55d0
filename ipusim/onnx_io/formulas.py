"""Dimensions whose names are formulas of others, such as `past + 1` or `floor(height/2)`.

Exporters print them with SymPy, whose text is a Python expression. It is parsed as one, and never run.
"""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

from ipusim.errors import Error

_NAME = re.compile(r"(?<![\w.])[^\W\d][\w.:]*+(?!\s*\()")  # not of a function
_LARGEST = 2**256  # of any term, so that a tower of powers ends at once
_MOST_CHARACTERS = 2000


def _power(base: Fraction, exponent: Fraction) -> Any:
    return base**exponent if abs(exponent) <= 256 else math.pow(base, exponent)


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_SPELLINGS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "ceil ceiling ceiltoint": math.ceil,
    "ceildiv": lambda x, y: -(-x // y),
    "floor floortoint": math.floor,
    "floordiv cleandiv": operator.floordiv,
    "floattruediv inttruediv": operator.truediv,
    "identity tofloat": operator.pos,
    "max": lambda *terms: max(terms),
    "min": lambda *terms: min(terms),
    "mod pythonmod": operator.mod,
    "pow powbynatural floatpow": _power,
    "round roundtoint": round,
    "sqrt": math.sqrt,
    "trunc trunctoint int": math.trunc,
}
_FUNCTIONS = {name: function for names, function in _SPELLINGS.items() for name in names.split()}

_Term = Callable[[Mapping[str, int]], Fraction]


class Formula(NamedTuple):
    text: str
    variables: tuple[str, ...]
    term: _Term

    def extent(self, bound: Mapping[str, int]) -> int:
        given = ", ".join(f"{name}={bound[name]}" for name in self.variables)
        where = f"the dimension {self.text!r}" + f" with {given}" * bool(given)
        try:
            result = self.term(bound)
        except (ArithmeticError, ValueError, TypeError):
            raise Error(f"{where} has no value") from None
        if result.denominator != 1 or result < 0:
            raise Error(f"{where} is {float(result):g}, but an extent is a whole number of at least 0")
        return int(result)


def formula_of(text: str) -> Formula | None:
    """None for a plain name, and for anything else that is not arithmetic."""
    if _NAME.fullmatch(text) or len(text) > _MOST_CHARACTERS:
        return None
    # A dimension's name need not be one that Python allows.
    variables = {f"_{index}": name for index, name in enumerate(dict.fromkeys(_NAME.findall(text)))}
    aliases = {name: alias for alias, name in variables.items()}
    try:
        tree = ast.parse(_NAME.sub(lambda name: aliases[name[0]], text.strip()), mode="eval")
        return Formula(text, tuple(aliases), _term(tree.body, variables))
    except (SyntaxError, ValueError, KeyError, OverflowError, RecursionError):
        return None


def _term(node: ast.expr, variables: Mapping[str, str]) -> _Term:
    match node:
        case ast.Name(alias):
            name = variables[alias]
            return lambda bound: Fraction(bound[name])
        case ast.Constant(int() | float() as number):
            exact = Fraction(str(number))
            return lambda bound: exact
        case ast.BinOp(left, op, right):
            function, operands = _OPERATORS[type(op)], [left, right]
        case ast.UnaryOp(sign, operand):
            function, operands = _OPERATORS[type(sign)], [operand]
        case ast.Call(ast.Name(called), operands, []):
            function = _FUNCTIONS[called.lower()]
        case _:
            raise ValueError
    terms = [_term(each, variables) for each in operands]
    return lambda bound: _bounded(Fraction(function(*(each(bound) for each in terms))))


def _bounded(number: Fraction) -> Fraction:
    if max(abs(number.numerator), number.denominator) > _LARGEST:
        raise OverflowError
    return number
