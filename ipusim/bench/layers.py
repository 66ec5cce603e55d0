"""Layers of a model. Each goes through the compiler's passes and Opxs, so it gets the code that a model does.

The peak is the AMP's for attention's two products, and else a vector of the result a cycle on each tile.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ipusim import ops
from ipusim.bench.arithmetic import cycles_to_stream
from ipusim.bench.operands import Chip, Draw, check_elements, check_sizes, contents, dtype_of, operand
from ipusim.bench.products import cycles_to_multiply
from ipusim.bench.result import Kernel, Result, measure
from ipusim.compiler.compile import Compilation
from ipusim.compiler.model import Model
from ipusim.compiler.options import Options
from ipusim.dtypes import FLOAT, HALF, INT32, Array, DType, Shape, device_bytes, is_float
from ipusim.errors import Error
from ipusim.ir import Builder, Graph, Type, Value
from ipusim.ops import attention as attention_ops
from ipusim.opx import Defaults, Lowering
from ipusim.tile.routines import share_routines
from ipusim.tilelib.conv_plan import check_memory_proportion

_EPSILON = 1e-5


def _centred(random: np.random.Generator, dtype: DType, shape: Sequence[int]) -> Array:
    """Widely spread, since a softmax or a norm of nearly equal numbers would hide most faults."""
    return random.standard_normal(shape, np.float32) if is_float(dtype) else random.integers(0, 128, shape)


class _Input(NamedTuple):
    name: str
    dtype: DType
    shape: Shape
    draw: Draw = _centred


def attention(
    sequence: int,
    heads: int = 12,
    head_size: int = 64,
    *,
    batch: int = 1,
    queries: int | None = None,
    kv_heads: int | None = None,
    causal: bool = False,
    pieces: int | None = None,
    dtype: DTypeLike = "half",
    partials: DTypeLike = "float",
    memory_proportion: float = 0.6,
    target: Chip = "gc200",
    check: bool = False,
) -> Result:
    """softmax(q @ k.T / sqrt(head_size)) @ v, for a `sequence` of keys and by default as many `queries`.

    Fewer queries are the last of the sequence, as in decoding. The heads share `kv_heads` keys and values.
    `pieces` is a model's option `attention_pieces`: without it, the compiler divides as memory needs.
    """
    queries, kv_heads = sequence if queries is None else queries, heads if kv_heads is None else kv_heads
    check_sizes(sequence=sequence, heads=heads, head_size=head_size, batch=batch)
    check_sizes(queries=queries, kv_heads=kv_heads)
    check_elements("the scores", scores := (batch, heads, queries, sequence))
    check_memory_proportion(memory_proportion)
    if heads % kv_heads:
        raise Error(f"{heads} heads cannot share {kv_heads} key-value heads equally")
    if causal and queries > sequence:
        raise Error(f"causal attention has no more queries than its {sequence} keys, unlike {queries}")
    if pieces is not None:
        check_sizes(2, pieces=pieces)
        if pieces > queries:
            raise Error(f"{pieces} pieces need at least as many queries, not {queries}")
    element, past = _half_or_float("attention", dtype), sequence - queries
    defaults = Defaults(_half_or_float("a partial sum", partials), memory_proportion)
    shared = (batch, kv_heads, sequence, head_size)
    inputs = [_Input("q", element, (batch, heads, queries, head_size))]
    inputs += [_Input(name, element, shared) for name in "kv"]

    def layer(b: Builder, q: Value, k: Value, v: Value) -> Value:
        masks = [attention_ops.causal_mask(b, queries, sequence, past)] if causal else []
        return attention_ops.attention(b, q, k, v, masks)

    def reference(q: Array, k: Array, v: Array) -> Array:
        k, v = (each.repeat(heads // kv_heads, axis=1) for each in (k, v))
        seen = np.tri(queries, sequence, past, bool) | (not causal)
        return np.asarray(_softmax(np.where(seen, q @ k.swapaxes(2, 3) / math.sqrt(head_size), -np.inf)) @ v)

    options = Options(target=target, attention_pieces=pieces)
    macs = 2 * math.prod(scores) * head_size
    return _measure_layer(layer, reference, inputs, options, check, defaults, macs)


def softmax(
    rows: int, size: int, *, dtype: DTypeLike = "half", target: Chip = "gc200", check: bool = False
) -> Result:
    """Along each row of [rows, size]."""
    check_sizes(rows=rows, size=size)
    x = _Input("x", _half_or_float("a softmax", dtype), (rows, size))
    return _measure_layer(lambda b, x: b(ops.Softmax(1), x), _softmax, [x], Options(target=target), check)


def layer_norm(
    rows: int, size: int, *, dtype: DTypeLike = "half", target: Chip = "gc200", check: bool = False
) -> Result:
    """Along each row of [rows, size], with a scale and a bias for each column."""
    check_sizes(rows=rows, size=size)
    element = _half_or_float("a layer norm", dtype)
    inputs = [_Input("x", element, (rows, size)), *(_Input(x, element, (size,)) for x in ("scale", "bias"))]

    def layer(b: Builder, *operands: Value) -> Value:
        return b.node(ops.LayerNormalization((1,), _EPSILON), *operands).outputs[0]

    def reference(x: Array, scale: Array, bias: Array) -> Array:
        whitened = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + _EPSILON)
        return np.asarray(whitened * scale + bias)

    return _measure_layer(layer, reference, inputs, Options(target=target), check)


def gather(
    rows: int,
    width: int,
    lookups: int,
    *,
    dtype: DTypeLike = "half",
    target: Chip = "gc200",
    check: bool = False,
) -> Result:
    """Look up rows of a table [rows, width], as an embedding does."""
    check_sizes(rows=rows, width=width, lookups=lookups)
    check_elements("the result", (lookups, width))
    if rows > np.iinfo(INT32).max:
        raise Error(f"an index has 32 bits, so a table has fewer than 2**31 rows, not {rows:,}")
    table = _Input("table", dtype_of(dtype), (rows, width))
    indices = _Input("indices", INT32, (lookups,), lambda random, _, shape: random.integers(0, rows, shape))

    def layer(b: Builder, *operands: Value) -> Value:
        return b(ops.Gather(0), *operands)

    return _measure_layer(layer, operator.getitem, [table, indices], Options(target=target), check)


def _measure_layer(
    layer: Callable[..., Value],
    reference: Callable[..., Array],
    inputs: Sequence[_Input],
    options: Options,
    check: bool,
    defaults: Defaults | None = None,
    macs: int = 0,
) -> Result:
    """Compile a model of this one layer, but with its inputs on the chip and its result left there."""
    for x in inputs:
        check_elements(x.name, x.shape)
    b = Builder(Graph("kernel"))
    model = Model(b.finish(layer(b, *(b.input(x.name, Type(x.dtype, x.shape)) for x in inputs))))
    compilation = Compilation(model, options)
    compilation.run_passes()
    graph, target, defaults = compilation.graph, compilation.target, defaults or Defaults()
    [y] = graph.outputs.values()
    size = 0 if macs else y.type.size * device_bytes(y.dtype)
    ideal = (
        cycles_to_multiply(target, macs, y.dtype, defaults.partials)
        if macs
        else cycles_to_stream(target, size)
    )

    def build() -> Kernel:
        g = Lowering(target, 1, 1, defaults)
        operands = {graph.values[x.name]: operand(g, *x) for x in inputs}
        g.tensors |= operands
        for node in graph:
            g.grow(node)
        g.grow_postponed()
        g.complete_mappings()
        share_routines(g)
        return Kernel(g, g.tensor(y), lambda: reference(*map(contents, operands.values())), ideal, size)

    return measure(build, check)


def _half_or_float(what: str, dtype: DTypeLike) -> DType:
    if (found := dtype_of(dtype)) not in (HALF, FLOAT):
        raise Error(f"{what} is benchmarked in half and float, not {found}")
    return found


def _softmax(x: Array) -> Array:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))
