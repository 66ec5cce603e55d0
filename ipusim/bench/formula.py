"""An element-wise function from text. The text is parsed, and never run."""

import ast
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ipusim.errors import Error, unknown

_MOST_CHARACTERS = 500
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS = {
    **dict.fromkeys(("abs", "cos", "exp", "floor", "log", "sin", "sqrt", "square", "tanh"), 1),
    "maximum": 2,
    "minimum": 2,
    "where": 3,
}


def parse_formula(text: str) -> tuple[Callable[..., Any], int]:
    """The function and the number of its operands, which are the names in alphabetical order."""
    if len(text) > _MOST_CHARACTERS:
        raise Error(f"a formula has at most {_MOST_CHARACTERS} characters")
    try:
        tree = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError):
        raise Error(f"cannot read the formula {text!r}; write it like 'x * y + exp(z)'") from None
    called = {node.func for node in ast.walk(tree) if isinstance(node, ast.Call)}
    names = sorted({node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and node not in called})

    def function(*operands: Any) -> Any:
        try:
            return _evaluated(tree, dict(zip(names, operands, strict=True)))
        except ArithmeticError as error:
            raise Error(f"cannot compute the numbers in the formula {text!r}: {error}") from None

    return function, len(names)


def _evaluated(node: ast.expr, operands: dict[str, Any]) -> Any:
    function: Callable[..., Any]
    match node:
        case ast.Name(name):
            return operands[name]
        case ast.Constant(int() | float() as number):
            return float(number)
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in _OPERATORS:
            function, arguments = _OPERATORS[type(op)], [left, right]
        case ast.UnaryOp(ast.USub(), argument):
            function, arguments = operator.neg, [argument]
        case ast.Call(ast.Name(name), arguments, []):
            if name not in _FUNCTIONS:
                raise unknown("function", name, _FUNCTIONS)
            if len(arguments) != _FUNCTIONS[name]:
                raise Error(f"{name} takes {_FUNCTIONS[name]} operands, not {len(arguments)}")
            function = getattr(np, name)
        case _:
            raise Error(f"a formula cannot contain {ast.unparse(node)!r}")
    return function(*(_evaluated(each, operands) for each in arguments))
