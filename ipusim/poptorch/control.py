"""`for_loop` and `cond`. A body is traced once, in line, and its nodes become an open region."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ipusim.errors import Error
from ipusim.ir import Graph, Value
from ipusim.onnx_io.registry import OnnxBuilder
from ipusim.ops.scopes import End, OpenIf, OpenLoop, enclosing, home_of, scope_of
from ipusim.poptorch import trace

Body = Callable[..., Any]


def for_loop(count: int, body: Body, inputs: list[Tensor]) -> list[Tensor]:
    """Apply the body `count` times, each time to the results of the time before."""
    _check_tensors("for_loop", inputs)
    if not (now := _tracing("for_loop")) or not count:
        for _ in range(count):
            inputs = _results(body, inputs)
        return inputs
    region = _Loop(count)
    carried = now.translated_by(region.begin, *inputs)
    results = _traced(now, "for_loop", body, carried)
    _check_alike("the body of for_loop takes", carried, "returns", results)
    return now.translated_by(region.end, *carried, *results)[: len(inputs)]


def cond(
    condition: Tensor, then_body: Body, then_inps: list[Tensor], else_body: Body, else_inps: list[Tensor]
) -> list[Tensor]:
    """The results of one body or of the other, as the condition has it in each micro-batch."""
    for inputs in (then_inps, else_inps):
        _check_tensors("cond", inputs)
    if condition.numel() != 1:
        raise Error(f"cond needs a condition of one element, not of shape {list(condition.shape)}")
    if not (now := _tracing("cond")):
        return _results(then_body, then_inps) if condition else _results(else_body, else_inps)
    region = _Branches()
    # The condition passes through every marker, so that none of them is dead code.
    [link] = now.translated_by(region.begin, condition.bool())
    link, *then = now.translated_by(region.switch, link, *_traced(now, "cond", then_body, then_inps))
    otherwise = _traced(now, "cond", else_body, else_inps)
    _check_alike("one body of cond returns", then, "the other", otherwise)
    return now.translated_by(region.end, link, *then, *otherwise)[1 : 1 + len(then)]


def check_regions_are_closed(graph: Graph) -> None:
    """Python lets a body hand out a tensor in other ways than by returning it."""
    uses = [(x, scope_of(node)) for node in graph if not isinstance(node.op, End) for x in node.inputs]
    for x, scope in (*uses, *((y, None) for y in graph.outputs.values())):
        if (home := home_of(x)) and home not in enclosing(scope):
            raise Error(f"{x.name!r} is made inside a for_loop or cond and used outside; return it instead")


class _Loop:
    def __init__(self, count: int) -> None:
        self._count = count

    def begin(self, b: OnnxBuilder, initial: list[Value]) -> list[Value]:
        self._loop = OpenLoop(b)
        carried = [self._loop.carry(x) for x in initial]
        self._first = b.graph.next_id
        return carried

    def end(self, b: OnnxBuilder, carried_and_results: list[Value]) -> list[Value]:
        _enclose(self._loop.b, self._first)
        results = carried_and_results[len(self._loop.carried) :]
        return self._loop.end_scan(results, self._count) + results


class _Branches:
    def begin(self, b: OnnxBuilder, condition: list[Value]) -> list[Value]:
        self._choice = OpenIf(b, condition[0])
        self._first = b.graph.next_id
        return condition

    def switch(self, b: OnnxBuilder, xs: list[Value]) -> list[Value]:
        _enclose(self._choice.branches[0], self._first)
        self._first = b.graph.next_id
        return xs

    def end(self, b: OnnxBuilder, xs: list[Value]) -> list[Value]:
        _enclose(self._choice.branches[1], self._first)
        middle = 1 + len(xs) // 2
        return [xs[0], *self._choice.end(xs[1:middle], xs[middle:]), *xs[middle:]]


def _enclose(inside: OnnxBuilder, first: int) -> None:
    """Move the nodes made since `first` into this builder's region, with the regions that they end."""
    for node in inside.graph:
        if node.id >= first and scope_of(node) is None:
            node.settings = node.settings.but(scope=inside.settings.scope)
            for inner in node.op.scopes if isinstance(node.op, End) else ():
                inner.parent = scope_of(node)


def _tracing(op: str) -> trace.Trace | None:
    if (now := trace.current()) and now.trains:
        raise Error(f"poptorch.{op}() is only supported in inference. To train, write it in plain PyTorch")
    return now


def _results(body: Body, inputs: list[Tensor]) -> list[Tensor]:
    """The body gets copies, which it may overwrite."""
    returned = body(*(x.clone() for x in inputs))
    results = list(returned) if isinstance(returned, tuple | list) else [returned]
    if not results or not all(isinstance(y, Tensor) for y in results):
        raise Error(f"a body must return one tensor or several, not {returned!r}")
    return results


def _traced(now: trace.Trace, op: str, body: Body, inputs: list[Tensor]) -> list[Tensor]:
    """A write to a tensor from outside would happen once, whatever the count or the condition."""
    now.bodies.append({})
    results = _results(body, inputs)
    if any(version not in (None, x._version) for x, version in now.bodies.pop().values()):
        raise Error(f"the body of {op} changes a tensor from outside in place; pass it in, and return it")
    return results


def _check_tensors(op: str, inputs: object) -> None:
    if not isinstance(inputs, list) or not all(isinstance(x, Tensor) for x in inputs):
        raise ValueError(f"{op} takes its inputs as a list of tensors, not {inputs!r}")


def _check_alike(first: str, xs: Sequence[Tensor], second: str, ys: Sequence[Tensor]) -> None:
    one, other = (", ".join(f"{x.dtype} {list(x.shape)}" for x in each) for each in (xs, ys))
    if one != other:
        raise Error(f"{first} {one}, but {second} {other}; they must be alike")
