"""Run a model in half or FP8 beside float, and compare the result of every op.

It is done twice: as compiled, and with the file's nodes as they are written. Recognising a spelt-out GELU
hides an overflow of its x**3, which a toolchain that runs the nodes one by one would suffer.
"""

from __future__ import annotations

import shlex
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

from ipusim.compiler.compile import Compilation
from ipusim.compiler.executable import Executable
from ipusim.compiler.modules import from_module, is_module
from ipusim.compiler.options import Options
from ipusim.compiler.plan import with_plan
from ipusim.compiler.sources import Given, Opened, open_model
from ipusim.dtypes import DOUBLE, Array, is_float
from ipusim.errors import Error, SimulationWarning
from ipusim.ir import Graph, Node, Value
from ipusim.origin import Origin
from ipusim.profile import Finding
from ipusim.profile.words import named

_REWRITING_PASSES = ("Simplify", "Recognize")
_NARROWING_PASSES = ("SetPrecision", "UseFP8")
_PLACING = ("ipus", "split", "stage_ipus", "pipeline", "io_tiles", "prefetch")
_LEFT_OUT = ("anchors", *_PLACING, "recompute", "checkpoints", "stash_precision")  # change no forward value
_limits: Any = ml_dtypes.finfo
_Feeder: TypeAlias = Callable[[Executable], Mapping[str, ArrayLike]]


@dataclass(frozen=True)
class Overflow:
    """Where a result first leaves its type's range, or becomes NaN."""

    op: str
    type: str
    dtype: str
    largest: float  # that the dtype holds
    index: tuple[int, ...]  # of the element that should have been largest
    got: float
    expected: float
    count: int  # of the elements that went wrong
    keep_float: tuple[str, ...]  # the nodes that hold the values out of range; none in a backward pass
    hidden_by: str | None = None  # the fused op that spares the compiled program

    @property
    def finding(self) -> Finding:
        op = named(Origin(self.op, self.type))
        evidence = f"Element {list(self.index)} is {self.got:g}, and should have been {self.expected:g}"
        flags = " ".join(f"--keep-float={shlex.quote(name)}" for name in self.keep_float)
        if not np.isfinite(self.expected):
            title = f"{op} {'gives NaN' if np.isnan(self.expected) else 'is infinite'} in float too"
            evidence = f"Element {list(self.index)} is {self.got:g}."
            remedy = "Precision is not the cause: check its operands."
            if np.isinf(self.expected) and self.keep_float:
                remedy = f"If the infinity is meant, try {flags}"
        else:
            beyond = abs(self.expected) > self.largest
            title = f"{op} {'overflows' if beyond else 'goes NaN in'} {self.dtype}"
            evidence += f"; {self.dtype} ends at {self.largest:g}." if beyond else "."
            remedy = f"Try {flags}" if flags else "Try a lower --loss-scaling, or --loss-scaling auto."
        evidence += f" Elements affected: {self.count:,}."
        if self.hidden_by:
            evidence += (
                f" ipusim fuses it into {self.hidden_by}, which spares this run; a toolchain that runs the "
                "nodes as written, or --disable-pass Recognize, is not spared."
            )
        return Finding("overflow", "blocker", title, evidence, remedy, ops=(self.op,))


@dataclass(frozen=True)
class Inaccuracy:
    op: str
    type: str
    error: float  # the norm of the difference from float, over the norm of the float result
    added_error: float  # beyond that of its worst operand


@dataclass(frozen=True)
class Flush:
    op: str
    type: str
    count: int  # of the elements that are too small for the type
    share: float  # of those that are not zero in float


@dataclass(frozen=True)
class NumericsReport:
    """Errors leave out the elements that are out of range in float too, such as masks."""

    overflows: list[Overflow]  # the first; and the compiled program's first too, if that one is hidden
    inaccuracies: list[Inaccuracy]  # the largest added error first
    flushes: list[Flush]  # the largest share first

    @property
    def findings(self) -> list[Finding]:
        return [each.finding for each in self.overflows]


def check_numerics(model: Given, inputs: Any = None, **options: Any) -> NumericsReport:
    """Takes the options of `compile`; the precision is half unless given.

    `inputs` are those of `run`, and default to seeded ones. For a module they are those of `compile`.

    It runs on one IPU, since placement changes no value.
    """
    options = with_plan(options)
    given = {name: value for name, value in options.items() if name not in _LEFT_OUT}
    if isinstance(proportions := given.get("memory_proportion"), list | tuple):
        given["memory_proportion"] = min(proportions, default=None)
    narrow = Options.of(given | {"precision": options.get("precision") or "half", "ipus": 1})
    if narrow.precision == "float":
        raise Error("the numerics check compares half or fp8 with float; give one of those as the precision")
    model, feed = _feeder(model, inputs, narrow.seed)
    compiled = _Comparison(model, narrow, feed)
    overflow, inaccuracies, flushes = compiled.first_overflow(), compiled.inaccuracies(), compiled.flushes()
    origins = {name: node.origin for node in compiled.graph for name in node.origin.sources}
    spoilt = {name for y in compiled.spoilt if y.producer for name in y.producer.origin.sources}
    first_spoilt = next((y.producer for y in compiled.spoilt), None)
    del compiled  # it holds every tensor twice

    as_written = replace(narrow, disable_passes=[*narrow.disable_passes, *_REWRITING_PASSES])
    overflows = [overflow] if overflow else []
    if written := _Comparison(model, as_written, feed).first_overflow():
        if first_spoilt and written.op in first_spoilt.origin.sources:
            overflows = [written]
        elif written.op in origins and written.op not in spoilt:
            overflows.insert(0, replace(written, hidden_by=named(origins[written.op])))
    return NumericsReport(overflows, inaccuracies, flushes)


def _feeder(model: Given, inputs: Any, seed: int) -> tuple[Opened, _Feeder]:
    if inputs is None:
        return open_model(model), lambda executable: executable.sample_inputs(seed)
    if not is_module(model):
        return open_model(model), lambda executable: inputs
    captured = from_module(model, inputs)
    assert captured.module
    example = (given := captured.module.arguments).arrays(given.tensors)  # for every micro-batch of the run
    return captured, lambda executable: {
        name: np.broadcast_to(example[name], type.shape) for name, type in executable.inputs.items()
    }


def _run(model: Opened, options: Options, feed: _Feeder) -> tuple[Graph, dict[Value, Array]]:
    """Every floating-point tensor that is streamed in or computed."""
    with warnings.catch_warnings(action="ignore", category=SimulationWarning):  # the probes take memory
        job = Compilation(model, options)
        job.run_passes(last="AddLateAnchors")
        graph = job.graph
        computed = (y for node in graph for y in node.outputs if not _only_feeds_views(y))
        values = [x for x in (*graph.inputs, *computed) if x.consumers or graph.is_output(x)]
        probes = {f"probe/{x.name}": x for x in values if is_float(x.dtype) and x.type.size}
        graph.outputs.update(probes)
        executable = job.lower()
        results = executable.run(feed(executable))
    return graph, {value: results[name] for name, value in probes.items()}


def _key(value: Value) -> tuple[object, ...]:
    return value.name, value.shape, value.producer and value.producer.name


class _Comparison:
    def __init__(self, model: Opened, options: Options, feed: _Feeder) -> None:
        wide = replace(options, precision="float", keep_float=(), stochastic_rounding=False)
        exact = {_key(value): array for value, array in _run(model, wide, feed)[1].items()}
        self.graph, self._got = _run(model, options, feed)
        self._expected: dict[Value, Array] = {}
        self._scaled: set[Value] = set()  # FP8 products before their weights' scale is applied
        self._order = [*self.graph.inputs, *(y for node in self.graph.sorted() for y in node.outputs)]
        for y in self._order:
            node = y.producer
            if node and node.origin.added_by in _NARROWING_PASSES and node.inputs[0] in self._expected:
                self._expected[y] = self._expected[node.inputs[0]]  # a cast or a scale, which float lacks
                self._scaled.update(node.inputs[:-1])
            elif _key(y) in exact:
                self._expected[y] = exact[_key(y)]
        self._order = [y for y in self._order if y in self._got and y in self._expected]
        self.spoilt = {y: None for y in self._order if self._wrong(y).any()}

    def first_overflow(self) -> Overflow | None:
        if not (y := next(iter(self.spoilt), None)):
            return None
        wrong, expected = self._wrong(y), self._expected[y]
        magnitudes = np.where(wrong, np.nan_to_num(np.abs(expected), nan=0), -1)
        index = tuple(map(int, np.unravel_index(magnitudes.argmax(), wrong.shape)))
        got, count = float(self._got[y][index]), int(wrong.sum())
        dtype = {1: "FP8", 2: "half"}.get(y.dtype.itemsize, "float")
        return Overflow(
            *_op_of(y), dtype, _largest(y), index, got, float(expected[index]), count, self._cure(y)
        )

    def inaccuracies(self) -> list[Inaccuracy]:
        errors: dict[Value, float] = {}
        found = []
        for y in self._order:
            operands = _stored_operands(y.producer) if y.producer else ()
            inherited = max((errors.get(x, 0.0) for x in operands), default=0.0)
            errors[y] = inherited if y in self._scaled or y in self.spoilt or _is_view(y) else self._error(y)
            if errors[y] > inherited:
                found.append(Inaccuracy(*_op_of(y), errors[y], errors[y] - inherited))
        return sorted(found, key=lambda each: -each.added_error)

    def flushes(self) -> list[Flush]:
        found = []
        for y in (y for y in self._order if not _is_view(y)):
            magnitudes = np.abs(self._expected[y])
            tiny = (magnitudes > 0) & (magnitudes < float(_limits(y.dtype).smallest_subnormal))
            if count := int((self._got[y][tiny] == 0).sum()):
                found.append(Flush(*_op_of(y), count, count / np.count_nonzero(magnitudes)))
        return sorted(found, key=lambda each: -each.share)

    def _wrong(self, y: Value) -> Array:
        """A narrowed mask is out of range in float too, but is neither NaN nor at the end of the range."""
        got, expected = self._got[y].astype(np.float32, copy=False), self._expected[y]
        at_the_end = np.abs(got) >= _largest(y)
        return np.asarray(
            np.isnan(got) | (at_the_end & np.isfinite(expected) & (np.abs(expected) > _largest(y)))
        )

    def _error(self, y: Value) -> float:
        in_range = np.abs(self._expected[y]) <= _largest(y)
        got, expected = (each[in_range].astype(DOUBLE) for each in (self._got[y], self._expected[y]))
        return float(np.linalg.norm(got - expected) / scale) if (scale := np.linalg.norm(expected)) else 0.0

    def _cure(self, first: Value) -> tuple[str, ...]:
        """The nodes to keep in float: the one that overflows, and its readers until values are in range."""
        if first.producer and first.producer.settings.backward:
            return ()
        nodes = dict.fromkeys([first.producer] if first.producer else [])
        stack = [first]
        while stack:
            y = stack.pop()
            if _is_view(y) or (
                y in self._expected and np.nanmax(np.abs(self._expected[y]), initial=0) > _largest(y)
            ):
                readers = [x for x in y.consumers if x not in nodes and not x.settings.backward]
                nodes |= dict.fromkeys(readers)
                stack += (each for node in readers for each in node.outputs)
        return tuple({name: None for node in nodes for name in node.origin.sources[-1:] or [node.name]})


def _op_of(y: Value) -> tuple[str, str]:
    node = y.producer
    if node and node.origin.added_by in _NARROWING_PASSES and len(node.inputs) > 1:
        node = node.inputs[0].producer  # the product that this scales
    return (node.name, node.origin.type) if node else (y.name, "Input")


def _largest(y: Value) -> float:
    return float(_limits(y.dtype).max)


def _is_view(y: Value) -> bool:
    return y.producer is not None and y.producer.op.is_view


def _only_feeds_views(y: Value) -> bool:
    return _is_view(y) and all(node.op.is_view for node in y.consumers)


def _stored_operands(node: Node) -> Iterator[Value]:
    stack = list(node.inputs)
    while stack:
        if (maker := (x := stack.pop()).producer) and maker.op.is_view:
            stack += maker.inputs
        else:
            yield x
