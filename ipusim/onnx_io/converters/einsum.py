"""Einsum, as views, sums and matrix products, taken from left to right."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ipusim import ops
from ipusim.errors import Error
from ipusim.ir import Value
from ipusim.onnx_io.registry import OnnxBuilder, converts

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


class _Term(NamedTuple):
    value: Value
    labels: list[str]  # one for each axis. Those that an ellipsis stands for are numbered from the last


@converts("Einsum")
def einsum(b: OnnxBuilder, first: Value, *rest: Value, equation: str) -> Value:
    left, arrow, right = equation.replace(" ", "").partition("->")
    operands, written = (first, *rest), left.split(",")
    if len(written) != len(operands):
        raise Error(f"{equation!r} is not an equation for {len(operands)} operands")
    terms = [_Term(x, _labels(text, x.type.rank)) for text, x in zip(written, operands, strict=True)]
    extents = _extents(terms, equation)
    unnamed = sorted((label for label in extents if label.isdigit()), key=int, reverse=True)
    if arrow:
        output = _labels(right, len(right.replace(".", "")) + len(unnamed) * ("..." in right))
    else:
        output = unnamed + sorted(label for label, n in Counter(left).items() if n == 1 and label.isalpha())
    if len(set(output)) < len(output) or not set(output) <= set(extents):
        raise Error(f"each label of the result of {equation!r} must be an operand's, and appear once")

    result, *others = (_distinct(b, _unbroadcast(b, term, extents)) for term in terms)
    while others:
        term = others.pop(0)
        result = _product(b, result, term, {*output, *(label for each in others for label in each.labels)})
    result = _summed(b, result, output)
    return b.transpose(result.value, map(result.labels.index, output))


def _labels(text: str, rank: int) -> list[str]:
    if match := _TERM.fullmatch(text):
        before, ellipsis, after = match.groups()
        if (spare := rank - len(before) - len(after)) == 0 or (ellipsis and spare > 0):
            return [*before, *map(str, reversed(range(spare))), *after]
    raise Error(f"{text!r} does not label {rank} axes")


def _extents(terms: Sequence[_Term], equation: str) -> dict[str, int]:
    extents: dict[str, int] = {}
    for value, labels in terms:
        for label, extent in zip(labels, value.shape, strict=True):
            if extents.get(label, 1) == 1:
                extents[label] = extent
            elif extent not in (1, extents[label]):
                raise Error(f"an axis of {equation!r} is both {extents[label]} and {extent} long")
    return extents


def _unbroadcast(b: OnnxBuilder, term: _Term, extents: dict[str, int]) -> _Term:
    """Without the axes of extent 1 that are longer elsewhere."""
    labels = [label for label, n in zip(term.labels, term.value.shape, strict=True) if n == extents[label]]
    return _Term(b.reshape(term.value, map(extents.__getitem__, labels)), labels)


def _distinct(b: OnnxBuilder, term: _Term) -> _Term:
    """A repeated label takes a diagonal, which is a strided slice of the two axes joined."""
    for label, count in Counter(term.labels).items():
        for _ in range(count - 1):
            pair = [axis for axis, each in enumerate(term.labels) if each == label][:2]
            others = [axis for axis in range(len(term.labels)) if axis not in pair]
            x, n = b.transpose(term.value, others + pair), term.value.shape[pair[0]]
            x = b.slice(b.reshape(x, (*x.shape[:-2], n * n)), len(others), range(0, n * n, n + 1))
            term = _Term(x, [*(term.labels[axis] for axis in others), label])
    return term


def _summed(b: OnnxBuilder, term: _Term, kept: Collection[str]) -> _Term:
    if not (axes := tuple(axis for axis, label in enumerate(term.labels) if label not in kept)):
        return term
    shape = (n for axis, n in enumerate(term.value.shape) if axis not in axes)
    return _Term(b.reshape(b(ops.ReduceSum(axes), term.value), shape), [x for x in term.labels if x in kept])


def _product(b: OnnxBuilder, x: _Term, y: _Term, kept: set[str]) -> _Term:
    x, y = _summed(b, x, kept.union(y.labels)), _summed(b, y, kept.union(x.labels))
    extents = dict(zip(x.labels + y.labels, x.value.shape + y.value.shape, strict=True))
    batch = [label for label in x.labels if label in y.labels and label in kept]
    inner = [label for label in x.labels if label in y.labels and label not in kept]
    rows = [label for label in x.labels if label not in y.labels]
    columns = [label for label in y.labels if label not in x.labels]

    def matrices(term: _Term, *groups: list[str]) -> Value:
        value = b.transpose(term.value, map(term.labels.index, batch + groups[0] + groups[1]))
        sizes = (math.prod(extents[label] for label in group) for group in groups)
        return b.reshape(value, (*(extents[label] for label in batch), *sizes))

    product = b(ops.MatMul() if inner else ops.Mul(), matrices(x, rows, inner), matrices(y, inner, columns))
    labels = batch + rows + columns
    return _Term(b.reshape(product, (extents[label] for label in labels)), labels)
