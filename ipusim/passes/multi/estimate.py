"""Rough costs of the nodes of a forward graph, from shapes alone: for comparing splits, not for reporting."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from ipusim import ops
from ipusim.dtypes import DType, device_bytes
from ipusim.ir import Node, Role, Value
from ipusim.target import Target

_AMP_SHARE = 0.5  # of its peak that a large product reaches
_PRODUCT_TRIPS = 4  # times that a product's operands and partial sums cross the exchange
_PASSES = 3  # over its operands, of any other op


@dataclass(frozen=True)
class Estimator:
    """Cycles are for one micro-batch on one IPU, and bytes for a whole IPU."""

    target: Target
    training: bool = False
    recompute: bool = False
    state_bytes: float = 0  # that the optimiser keeps for each element of a weight, beside its gradient
    loaded_bytes: float = 0  # that it brings from streaming memory for the update
    accumulator_type: Callable[[DType], DType | None] | None = None  # None follows the weight

    def cycles(self, node: Node) -> float:
        if node.op.is_view:
            return 0
        target = self.target
        step = target.sync_cycles + target.exchange_latency_cycles + target.launch_cycles
        touched = sum(map(size_bytes, (*node.inputs, *node.outputs))) / target.tiles
        if isinstance(node.op, ops.MatMul | ops.Conv):
            narrow = device_bytes(node.inputs[0].dtype) < 4
            rate = target.tiles * (4 * target.amp_units_half if narrow else target.amp_units_float)
            moving = _PRODUCT_TRIPS * touched / target.exchange_bytes_per_cycle
            forward = _multiplications(node) / (rate * _AMP_SHARE) + moving + 3 * step
        elif isinstance(node.op, ops.Gather):
            forward = _PASSES * size_bytes(node.output) / target.tiles / target.vector_bytes + 2 * step
        else:
            steps = 1 if isinstance(node.op, ops.Elementwise) else 4
            forward = _PASSES * touched / target.vector_bytes + steps * step
        return forward * (1 + self.training * (2 + self.recompute))

    def link_cycles(self, size: float) -> float:
        """Of passing these bytes to the next stage, and in training their gradient back."""
        return (1 + self.training) * size / self.target.link_bytes_per_second * self.target.clock_hz

    def host_cycles(self, x: Value) -> float:
        """Of streaming x in or out."""
        target = self.target
        return target.cycles(target.host_latency_seconds + size_bytes(x) / target.host_bytes_per_second)

    def stored_bytes(self, x: Value) -> float:
        """Of a constant, or of a weight with its gradient and state."""
        if x.role is Role.VARIABLE:
            gradient = device_bytes((self.accumulator_type and self.accumulator_type(x.dtype)) or x.dtype)
            return size_bytes(x) + x.type.size * (gradient + self.state_bytes)
        return size_bytes(x)

    def update_bytes(self, x: Value) -> float:
        """The temporaries of a weight's update: its direction in float, and room to exchange that."""
        return (8 + self.loaded_bytes) * x.type.size if x.role is Role.VARIABLE else 0

    def kept_bytes(self, node: Node) -> int:
        """What the backward pass needs of each micro-batch. About every other result is."""
        return sum(map(size_bytes, node.outputs)) // 2 if self.training and not node.op.is_view else 0


def size_bytes(x: Value) -> int:
    return x.type.size * device_bytes(x.dtype)


def _multiplications(node: Node) -> int:
    x, w = node.inputs[:2]
    return node.output.type.size * (
        x.shape[-1] if isinstance(node.op, ops.MatMul) else math.prod(w.shape[1:])
    )
