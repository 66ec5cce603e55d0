"""Variables on tiles, and programs over them: the part that Poplar plays. It knows nothing of ops."""

from ipusim.sharding import Sharding
from ipusim.tile.compute import Access, ComputeSet, Vertex
from ipusim.tile.graph import Graph
from ipusim.tile.groups import Ipus, Replicas, Shards
from ipusim.tile.layout import Layout
from ipusim.tile.program import (
    AllGather,
    AllReduce,
    Call,
    Copy,
    Execute,
    Function,
    If,
    Program,
    ReduceScatter,
    Repeat,
    Sequence,
    Stream,
    StreamIn,
    StreamOut,
    Sync,
    While,
)
from ipusim.tile.tensor import Tensor, concat, full

INPUT, OUTPUT, INOUT = Access.INPUT, Access.OUTPUT, Access.INOUT

__all__ = [
    "INOUT",
    "INPUT",
    "OUTPUT",
    "AllGather",
    "AllReduce",
    "Call",
    "ComputeSet",
    "Copy",
    "Execute",
    "Function",
    "Graph",
    "If",
    "Ipus",
    "Layout",
    "Program",
    "ReduceScatter",
    "Repeat",
    "Replicas",
    "Sequence",
    "Sharding",
    "Shards",
    "Stream",
    "StreamIn",
    "StreamOut",
    "Sync",
    "Tensor",
    "Vertex",
    "While",
    "concat",
    "full",
]
