"""A program as text."""

from collections.abc import Iterator

from ipusim.dtypes import describe
from ipusim.tile.compute import Access, Family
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
    RemoteLoad,
    RemoteStore,
    Repeat,
    Sequence,
    StreamIn,
    StreamOut,
    Sync,
    While,
)
from ipusim.tile.tensor import Tensor


def print_program(program: Program) -> str:
    functions: list[Function] = []
    lines = list(_lines(program, functions))
    for function in functions:  # grows as their bodies are printed
        lines += _block(f"function {function.name}:", function.body, functions)
    return "\n".join(lines)


def _lines(program: Program, functions: list[Function]) -> Iterator[str]:
    match program:
        case Sequence(programs, origin, str(phase)):
            yield from _block(f"{phase}:", Sequence(programs, origin), functions)
        case Sequence(programs, origin):
            inner = [line for each in programs for line in _lines(each, functions)]
            if origin and inner:
                yield f"{origin.type} {origin.name}:"
            yield from (f"  {line}" if origin else line for line in inner)
        case Repeat(count, body):
            yield from _block(f"repeat {count}:", body, functions)
        case If(predicate, then, otherwise):
            yield from _block(f"if {_tensor(predicate)}:", then, functions)
            if len(branch := _block("else:", otherwise, functions)) > 1:
                yield from branch
        case While(predicate, body, trips):
            yield from _block(f"while {_tensor(predicate)}:  # charged as {trips} trips", body, functions)
        case Call(function):
            functions += [function] * (function not in functions)
            yield f"call {function.name}"
        case Execute(compute_set):
            families = [_family(family) for family in compute_set.families]
            if len(families) == 1:
                yield f"execute {compute_set.name}: {families[0]}"
            else:
                yield from (f"execute {compute_set.name}:", *(f"  {family}" for family in families))
        case Copy(pairs=pairs, reason=reason):
            copies = ", ".join(f"{_tensor(x)} -> {_tensor(y)}" for x, y in pairs)
            yield f"copy {copies}" + (f"  # {reason}" if reason else "")
        case StreamIn(stream, destination):
            yield f"stream in {stream.name} -> {_tensor(destination)}"
        case StreamOut(source, stream):
            yield f"stream out {_tensor(source)} -> {stream.name}"
        case AllReduce(tensor, op):
            yield f"all-reduce {op} {_tensor(tensor)}"
        case ReduceScatter(whole, shard, op):
            yield f"reduce-scatter {op} {_tensor(whole)} -> {_tensor(shard)}"
        case AllGather(shard, whole):
            yield f"all-gather {_tensor(shard)} -> {_tensor(whole)}"
        case RemoteLoad(remote, tensor):
            yield f"remote load {remote.name} -> {_tensor(tensor)}"
        case RemoteStore(tensor, remote):
            yield f"remote store {_tensor(tensor)} -> {remote.name}"
        case Sync():
            yield "sync"


def _block(heading: str, body: Program, functions: list[Function]) -> list[str]:
    return [heading, *(f"  {line}" for line in _lines(body, functions))]


def _family(family: Family) -> str:
    reads, writes = (
        ", ".join(_tensor(x.tensor) for x in family.operands if access in x.access)
        for access in (Access.INPUT, Access.OUTPUT)
    )
    return f"{family.codelet.describe()} on {len(family.workload.tiles)} tiles ({reads}) -> {writes}"


def _tensor(tensor: Tensor) -> str:
    return f"{tensor.name} {describe(tensor.dtype, tensor.shape)}"
