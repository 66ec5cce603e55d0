"""One operation on the simulated chip. Each function builds an ordinary tile program, and profiles it."""

from ipusim.bench.arithmetic import cast, map, reduce, scaled_add
from ipusim.bench.communication import all_gather, all_reduce, exchange, reduce_scatter
from ipusim.bench.layers import attention, gather, layer_norm, softmax
from ipusim.bench.products import conv, matmul
from ipusim.bench.result import Result

__all__ = [
    "Result",
    "all_gather",
    "all_reduce",
    "attention",
    "cast",
    "conv",
    "exchange",
    "gather",
    "layer_norm",
    "map",
    "matmul",
    "reduce",
    "reduce_scatter",
    "scaled_add",
    "softmax",
]
