"""One new token's attention to a cache of keys and values, on the tiles or in streaming memory."""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np

from ipusim import tilelib
from ipusim.accuracy.workload import Outcome, Workload, outcome_of
from ipusim.bench.operands import check_elements, operand
from ipusim.dtypes import UINT32, Shape
from ipusim.errors import Error
from ipusim.tile import Copy, Graph, Repeat, Tensor, full
from ipusim.tile.program import RemoteLoad
from ipusim.tile.tensor import Variable
from ipusim.tilelib.stash import Stacks, read_rows, write_rows

Product: TypeAlias = Callable[[Tensor, Tensor], Tensor]


def decode_attention(w: Workload) -> Outcome:
    g, place = Graph(w.target), w.get("kv", str, "tile memory")
    groups, queries = w.count("batch") * w.count("heads"), w.count("queries", 1)
    sequence, depth = w.count("sequence"), w.count("head_dim")
    product = partial(tilelib.matmul, g, partials=w.dtype("partials", "float"))
    query = _linear(g, w, "query", (groups, queries, depth))
    if place.startswith("streaming memory"):
        _streamed(g, w, product, query)
    elif place.startswith("tile memory"):
        held = _linear if "linear" in place else lambda g, w, name, shape: operand(g, name, w.dtype(), shape)
        keys = held(g, w, "keys", (groups, sequence, depth))
        values = held(g, w, "values", (groups, depth, sequence))
        weights = _weights(g, product(query, _transposed(keys)), depth)
        product(weights, _transposed(values))
    else:
        raise Error(
            f"the workload's 'kv' must start with 'tile memory' or 'streaming memory', unlike {place!r}"
        )
    elements = 2 * groups * sequence * depth
    return outcome_of(g, flops=2 * queries * elements, bytes=elements * w.dtype().itemsize)


def _streamed(g: Graph, w: Workload, product: Product, query: Tensor) -> None:
    """One loop over chunks of the keys, and one over chunks of the values."""
    groups, queries, depth = query.shape
    sequence, positions = w.count("sequence"), w.count("chunk_positions")
    if sequence % positions:
        raise Error(f"chunks of {positions} positions do not divide a sequence of {sequence}")
    if (needed := 2 * groups * sequence * depth * query.dtype.itemsize) > g.target.streaming_bytes:
        raise Error(f"{g.target.name} does not have {needed:,} bytes of streaming memory")
    chunks, index = sequence // positions, g.variable(UINT32, (), "chunk", initial=0)

    def loaded(name: str) -> Tensor:
        chunk = _linear(g, w, name, (groups, positions, depth))
        remote = g.remote_variable(
            chunk.dtype, chunk.shape, name, partial(np.zeros, chunk.shape, chunk.dtype)
        )
        assert isinstance(remote.source, Variable)
        g.append(RemoteLoad(remote.source, chunk))
        tilelib.map_in_place(g, lambda index: index + 1, index)
        return chunk

    with g.sequence() as scoring:
        part = product(query, _transposed(loaded("keys")))
    scores = Stacks(g, chunks).empty(part, "scores")
    with g.sequence() as storing:
        write_rows(g, [part], [scores], index, "scores")
    scoring.programs.append(storing)
    g.append(Repeat(chunks, scoring))

    side_by_side = scores.transpose((1, 2, 0, 3)).reshape((groups, queries, sequence))
    weights = _weights(g, side_by_side, depth).reshape((groups, queries, chunks, positions))
    stack = Stacks(g, chunks).holding(weights.transpose((2, 0, 1, 3)), part)
    total = g.clone(query, "output")
    g.append(Copy(full(total.shape, 0, total.dtype), total))
    with g.sequence() as mixing:
        read_rows(g, [stack], [row := g.clone(stack[0], "weights")], index, "weights")
        tilelib.map_in_place(g, np.add, total, product(row, loaded("values")))
    g.append(Repeat(chunks, mixing))


def _weights(g: Graph, scores: Tensor, depth: int) -> Tensor:
    tilelib.map_in_place(g, lambda x: x * (1 / math.sqrt(depth)), scores, name="scale")
    return tilelib.softmax(g, scores)


def _linear(g: Graph, w: Workload, name: str, shape: Shape) -> Tensor:
    check_elements(name, shape)
    x = operand(g, name, w.dtype(), shape)
    g.map_linearly(x)
    return x


def _transposed(x: Tensor) -> Tensor:
    return x.transpose((0, 2, 1))
