"""Whether an IPU has room for its attention whole, and if not, for how many rows.

It goes by shapes, so it can be wrong for a model near the limit. The option `attention_pieces` overrides it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ipusim.ir import Graph, Role, Value, aliases
from ipusim.passes.attention.find import Attention
from ipusim.passes.multi.recompute import Mode
from ipusim.passes.multi.stages import last_forward_stage

_COPIES = 4  # of the scores, at the peak of a forward pass, as profiles show it
_MINOR = 8  # an attention so many times smaller than the IPU's largest stays whole

# Shares of an IPU's memory:
_USABLE = 0.8  # code, exchange buffers and uneven tiles take the rest
_LEAST_SAVING = 1 / 8  # a model that does not fit for other reasons is left as it is
_SMALLEST_PIECE, _LARGEST_PIECE = 1 / 16, 1 / 4


class Memory(NamedTuple):
    bytes: int  # of one IPU's computing tiles
    recompute: Mode | None


def rows_that_fit(graph: Graph, attentions: Sequence[Attention], memory: Memory) -> dict[Attention, int]:
    """For those that need pieces, the queries in each. Layers that are alike get the same number."""
    by_ipu: defaultdict[int, list[Attention]] = defaultdict(list)
    for each in attentions:
        by_ipu[each.softmax.settings.ipu or 0].append(each)
    stored, kept = _stored_bytes(graph), _kept_bytes(graph, is_stashed=memory.recompute != "pipeline")
    crowded, budget = [], _LARGEST_PIECE * memory.bytes
    for ipu, own in by_ipu.items():
        largest = max(own, key=_working_bytes)
        share = math.sqrt(1 / len(own)) if memory.recompute in ("standard", "all") else 1
        inside = {x for each in own for part in each.parts for x, _ in part.inside}
        saved = _working_bytes(largest) + share * sum(size for x, size in kept[ipu].items() if x in inside)
        others = share * sum(size for x, size in kept[ipu].items() if x not in inside)
        free = _USABLE * memory.bytes - stored[ipu] - others - _operand_bytes(largest)
        if saved > max(free, _LEAST_SAVING * memory.bytes):
            crowded += [x for x in own if _MINOR * _working_bytes(x) >= _working_bytes(largest)]
            budget = min(budget, max(free / 2, _SMALLEST_PIECE * memory.bytes))
    return {x: _even_rows(x.queries, int(x.queries * budget / _working_bytes(x))) for x in crowded}


def _working_bytes(attention: Attention) -> int:
    """Beside the scores are their partial sums and exchange buffers, and in training their gradient."""
    return (_COPIES + len(attention.parts) - 1) * attention.softmax.output.type.bytes


def _operand_bytes(attention: Attention) -> int:
    """The loop's operands are live throughout, and so is a copy of each in its matmul's layout."""
    return 2 * max(_bytes(x for x in part.operands if x.role is Role.RESULT) for part in attention.parts)


def _bytes(values: Iterable[Value]) -> int:
    owners = {owner for x in values for owner in aliases.owners(x)}
    return sum(x.type.bytes for x in owners if not x.data)


def _stored_bytes(graph: Graph) -> Counter[int]:
    stored: Counter[int] = Counter()
    for x in graph.values.values():
        if x.data and not x.is_remote:
            stored[x.ipu or 0] += x.type.bytes
    return stored


def _kept_bytes(graph: Graph, is_stashed: bool) -> defaultdict[int, dict[Value, int]]:
    """By IPU, what waits for the backward pass. A pipeline's stash holds several micro-batches."""
    kept: defaultdict[int, dict[Value, int]] = defaultdict(dict)
    last = last_forward_stage(graph)
    for x in (x for node in graph if node.settings.backward for x in node.inputs):
        for owner in aliases.owners(x):
            if (maker := owner.producer) and not maker.settings.backward:
                stage = maker.settings.stage
                in_flight = 2 * (last - stage) + 1 if is_stashed and stage is not None else 1
                kept[maker.settings.ipu or 0][owner] = in_flight * owner.type.bytes
    return kept


def _even_rows(queries: int, most: int) -> int:
    """The rows in each of two or more pieces: a divisor of `queries` above half of `most`, if any."""
    most = max(min(most, -(-queries // 2)), 1)
    divisors = (rows for rows in range(most, most // 2, -1) if queries % rows == 0)
    return next(divisors, -(-queries // -(-queries // most)))
