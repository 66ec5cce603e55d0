"""One operation on the simulated chip. Each function builds an ordinary tile program, and profiles it."""

from ipusim.bench.arithmetic import cast, conv, map, matmul, reduce, scaled_add
from ipusim.bench.communication import all_reduce, exchange
from ipusim.bench.result import Result

__all__ = ["Result", "all_reduce", "cast", "conv", "exchange", "map", "matmul", "reduce", "scaled_add"]
