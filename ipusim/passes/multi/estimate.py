"""Rough costs of a chain's pieces, from shapes alone: for comparing splits, not for reporting."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ipusim import ops
from ipusim.dtypes import Array, DType, device_bytes
from ipusim.ir import Graph, Node, Role, Value
from ipusim.ops.scopes import End, Entry, Scope, enclosing, scope_of
from ipusim.passes.multi.chain import Chain
from ipusim.passes.multi.costs import Costs, PieceCosts, Regime
from ipusim.target import Target

_AMP_SHARE = 0.5  # of its peak that a large product reaches
_PRODUCT_TRIPS = 4  # times that a product's operands and partial sums cross the exchange
_PASSES = 3  # over its operands, of any other op
_BACKWARD_TRANSFERS = 3  # of a streamed weight's bytes: itself, and its accumulator both ways
_USABLE = 0.6  # of an IPU's memory; code, temporaries and uneven tiles take the rest
_DECODER_SLACK = 0.1  # its IPUs take turns, so stages of equal time are worth no overflow
_CODE_SHARE = 0.05  # of a tile, with the stacks
_LEAST_FREE = 0.1  # with less, nothing will fit, and finer slices would only add code


@dataclass(frozen=True)
class Estimator:
    target: Target
    training: bool = False
    recompute: bool = False
    state_bytes: float = 0  # that the optimiser keeps for each element of a weight, beside its gradient
    loaded_bytes: float = 0  # that it brings from streaming memory for the update
    accumulator_type: Callable[[DType], DType | None] | None = None  # None follows the weight
    shards: int = 1  # among which matrices are divided, with the work on them
    streams_weights: bool = False  # matrices are loaded from streaming memory for each use
    decodes: bool = False

    def costs(self, chain: Chain, pipelined: bool) -> Costs:
        graph, tiles = chain.graph, self.target.tiles
        pieces, computing = PieceCosts.zeros(len(chain)), _by_piece(chain, self._cycles)
        pieces.forward[:] = computing
        # A pipeline's last stage does not recompute, but shapes flatter it, so it is charged like the others.
        pieces.backward[:] = computing * (2 * self.training + self.recompute)
        for x in (*graph.inputs, *graph.outputs.values()):
            pieces.forward[chain.first_piece(x)] += self._host_cycles(x)
        if self.training:
            pieces.kept[:] = _by_piece(chain, _kept_bytes) / tiles
        for x in chain.readers:
            piece = chain.first_piece(x)
            pieces.forward[piece] += (loading := self._load_cycles(x))
            pieces.backward[piece] += _BACKWARD_TRANSFERS * self.training * loading
            pieces.stored[piece] += self._stored_bytes(x) / self._holders(x) / tiles
            pieces.passing[piece] = max(
                pieces.passing[piece], self._update_bytes(x) / self._holders(x) / tiles
            )
        regime = Regime(self.training, pipelined, self.recompute)
        slack = _DECODER_SLACK if self.decodes else 1
        return Costs(chain, self.target, regime, pieces, _USABLE * self.target.tile_bytes, uncertainty=slack)

    def _cycles(self, node: Node) -> float:
        """Of its forward pass, on one IPU."""
        target = self.target
        step = target.sync_cycles + target.exchange_latency_cycles + target.launch_cycles
        touched = sum(x.type.bytes for x in (*node.inputs, *node.outputs)) / target.tiles
        if isinstance(node.op, ops.MatMul | ops.QuantizedMatMul | ops.Conv):
            narrow = device_bytes(node.inputs[0].dtype) < 4
            rate = target.tiles * (4 * target.amp_units_half if narrow else target.amp_units_float)
            moving = _PRODUCT_TRIPS * touched / target.exchange_bytes_per_cycle
            computing = _multiplications(node) / (rate * _AMP_SHARE) + self._widening(node)
            return (computing + moving) / self.shards + 3 * step
        if isinstance(node.op, ops.Gather):
            return _PASSES * node.output.type.bytes / target.tiles / target.vector_bytes + 2 * step
        steps = 1 if isinstance(node.op, ops.Elementwise) else 4
        return _PASSES * touched / target.vector_bytes + steps * step

    def _is_streamed(self, x: Value) -> bool:
        return self.streams_weights and x.type.rank > 1 and not x.is_state

    def _load_cycles(self, x: Value) -> float:
        """A table that is only looked up in is not loaded whole."""
        if not self._is_streamed(x) or all(isinstance(node.op, ops.Gather) for node in x.consumers):
            return 0
        return self.target.cycles(x.type.bytes / self.shards / self.target.streaming_ipu_bytes_per_second)

    def _holders(self, x: Value) -> int:
        return self.shards if x.type.rank > 1 else 1

    def _widening(self, node: Node) -> float:
        if not isinstance(node.op, ops.QuantizedMatMul):
            return 0
        (x, codes, scales, *_), target = node.inputs, self.target
        vectors = scales.type.size * node.op.group_size(codes.type) * x.dtype.itemsize / target.vector_bytes
        return vectors * target.vertex["dequantize"]["vector"] / target.tiles

    def _host_cycles(self, x: Value) -> float:
        """Of streaming x in or out."""
        target = self.target
        return target.cycles(target.host_latency_seconds + x.type.bytes / target.host_bytes_per_second)

    def _stored_bytes(self, x: Value) -> float:
        """Of a constant, or of a weight with its gradient and state."""
        if self._is_streamed(x):
            return x.type.size * self.state_bytes * x.is_trained
        if x.role is Role.VARIABLE and not x.is_state:
            gradient = device_bytes((self.accumulator_type and self.accumulator_type(x.dtype)) or x.dtype)
            return x.type.bytes + x.type.size * (gradient + self.state_bytes)
        return x.type.bytes

    def _update_bytes(self, x: Value) -> float:
        """The temporaries of a weight's update: its direction in float, and room to exchange that."""
        return (8 + self.loaded_bytes) * x.type.size if x.role is Role.VARIABLE and not x.is_state else 0


def free_share(graph: Graph, target: Target) -> float:
    """Of the fullest IPU's memory, what its weights, state and code leave."""
    stored: defaultdict[int, int] = defaultdict(int)
    for each in (*graph.subgraphs(), graph):
        for x in each.values.values():
            if x.data and not x.is_remote:
                stored[x.ipu or 0] += x.type.bytes
    fullest = max(stored.values(), default=0) / (target.tiles * target.tile_bytes)
    return max(1 - _CODE_SHARE - fullest, _LEAST_FREE)


def _kept_bytes(node: Node) -> float:
    """What the backward pass needs of each micro-batch. About every other result is."""
    return sum(y.type.bytes for y in node.outputs) / 2


def _by_piece(chain: Chain, cost: Callable[[Node], float]) -> Array:
    """A loop's nodes count once for each trip, and of a conditional only those of its dearer branch."""
    streamed, own = set(chain.streamed), {}
    inside: defaultdict[Scope | None, float] = defaultdict(float)
    runs: dict[Scope, int] = {}
    for node in chain.graph.sorted():
        scope = scope_of(node)
        if isinstance(node.op, End):
            dearest = max(node.op.scopes, key=inside.__getitem__)
            runs[dearest] = dearest.runs
            inside[scope] += dearest.runs * inside[dearest]
        elif (scope or node in streamed) and not (node.op.is_view or isinstance(node.op, Entry | ops.Assign)):
            own[node] = cost(node)
            inside[scope] += own[node]
    totals = np.zeros(len(chain))
    for node, once in own.items():
        totals[chain.piece[node]] += once * math.prod(runs.get(x, 0) for x in enclosing(scope_of(node)))
    return totals


def _multiplications(node: Node) -> int:
    x, w = node.inputs[:2]
    return node.output.type.size * (math.prod(w.shape[1:]) if isinstance(node.op, ops.Conv) else x.shape[-1])
