"""One operation on the simulated chip. Each function builds an ordinary tile program, and profiles it."""

from ipusim.bench.arithmetic import cast, conv, map, matmul, reduce, scaled_add
from ipusim.bench.communication import all_gather, all_reduce, exchange, reduce_scatter
from ipusim.bench.result import Result

__all__ = [
    "Result",
    "all_gather",
    "all_reduce",
    "cast",
    "conv",
    "exchange",
    "map",
    "matmul",
    "reduce",
    "reduce_scatter",
    "scaled_add",
]
