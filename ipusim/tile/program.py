"""Programs: steps, which move and compute data, and the control flow round them."""

from __future__ import annotations

from collections import abc
from dataclasses import dataclass, field
from numbers import Integral
from typing import Literal, TypeAlias

from ipusim.dtypes import DType, Shape
from ipusim.errors import Error
from ipusim.origin import Origin
from ipusim.tile.compute import Access, ComputeSet
from ipusim.tile.tensor import Tensor, Variable


@dataclass(frozen=True, eq=False)
class Stream:
    """A queue between the host and each replica."""

    name: str
    dtype: DType
    shape: Shape


@dataclass(frozen=True, eq=False)
class Execute:
    """Fetch what each vertex lacks, run the vertices, and deliver outputs that live on other tiles."""

    compute_set: ComputeSet


@dataclass(frozen=True, eq=False, init=False)
class Copy:
    """Copy a tensor to another of its dtype and shape, or several at once, within or between IPUs."""

    pairs: tuple[tuple[Tensor, Tensor], ...]
    reason: str

    def __init__(
        self,
        source: Tensor | abc.Sequence[Tensor],
        destination: Tensor | abc.Sequence[Tensor],
        reason: str = "",
    ) -> None:
        sources, destinations = ([x] if isinstance(x, Tensor) else x for x in (source, destination))
        if len(sources) != len(destinations):
            raise Error(f"cannot copy {len(sources)} tensors to {len(destinations)}")
        object.__setattr__(self, "pairs", tuple(zip(sources, destinations, strict=True)))
        object.__setattr__(self, "reason", reason)
        for pair in self.pairs:
            _check_copy(*pair)


@dataclass(frozen=True, eq=False)
class StreamIn:
    stream: Stream
    destination: Tensor

    def __post_init__(self) -> None:
        _check_copy(self.stream, self.destination)


@dataclass(frozen=True, eq=False)
class StreamOut:
    source: Tensor
    stream: Stream

    def __post_init__(self) -> None:
        _check_copy(self.source, self.stream)


@dataclass(frozen=True, eq=False)
class AllReduce:
    """Replace a tensor, on every replica, by its sum or mean over the replicas."""

    tensor: Tensor
    op: Literal["add", "mean"] = "add"

    def __post_init__(self) -> None:
        if self.op not in ("add", "mean"):
            raise Error(f"an all-reduce is 'add' or 'mean', not {self.op!r}")
        _check_copy(self.tensor, self.tensor)


@dataclass(frozen=True, eq=False)
class ReduceScatter:
    """Give each replica its shard of the sum or mean of `whole` over the replicas, or of its own `whole`."""

    whole: Tensor
    shard: Tensor
    op: Literal["add", "mean", "local"]


@dataclass(frozen=True, eq=False)
class AllGather:
    """Fill `whole`, on every replica, with the replicas' shards."""

    shard: Tensor
    whole: Tensor


@dataclass(frozen=True, eq=False)
class RemoteLoad:
    """Fetch a variable of the streaming memory."""

    remote: Variable
    tensor: Tensor


@dataclass(frozen=True, eq=False)
class RemoteStore:
    tensor: Tensor
    remote: Variable


@dataclass(frozen=True, eq=False)
class Sync:
    """Every tile of every IPU waits for all the others."""


@dataclass(eq=False)
class Sequence:
    """Programs in order. Its steps are charged to `origin`, or to that of the nearest sequence round it."""

    programs: list[Program] = field(default_factory=list)
    origin: Origin | None = None
    phase: str | None = None
    """A name under which the profile times it. Its IPUs then enter it together."""
    update: int | None = None
    """Its steps update the variable of this number, and round with random bits of that variable's own."""
    traps: bool = False
    """A step inside it that overflows, divides by zero or is invalid stops the run."""

    def __str__(self) -> str:
        from ipusim.tile.printer import print_program

        return print_program(self)


@dataclass(frozen=True, eq=False)
class Repeat:
    count: int
    body: Program

    def __post_init__(self) -> None:
        if not isinstance(self.count, Integral) or self.count < 0:
            raise Error(f"cannot repeat {self.count!r} times")


@dataclass(frozen=True, eq=False)
class Function:
    """A program that is stored once, however often it is called."""

    name: str
    body: Program


@dataclass(frozen=True, eq=False)
class Call:
    function: Function


@dataclass(frozen=True, eq=False)
class If:
    """Branch on a tensor of one element. Cost never depends on data, so the dearer branch is charged."""

    predicate: Tensor
    then: Program
    otherwise: Program = field(default_factory=Sequence)

    def __post_init__(self) -> None:
        _check_predicate(self.predicate)


@dataclass(frozen=True, eq=False)
class While:
    """Run the body for as long as a tensor of one element is true. The profile charges `trips` of them."""

    predicate: Tensor
    body: Program
    trips: int

    def __post_init__(self) -> None:
        _check_predicate(self.predicate)
        if not isinstance(self.trips, Integral) or self.trips < 0:
            raise Error(f"cannot charge a loop {self.trips!r} trips")


Collective: TypeAlias = AllReduce | ReduceScatter | AllGather
Step: TypeAlias = Execute | Copy | StreamIn | StreamOut | RemoteLoad | RemoteStore | Collective | Sync
Test: TypeAlias = If | While
"""As a step, the reading of its predicate."""
Program: TypeAlias = Step | Test | Sequence | Repeat | Call


def accesses(step: Step | Test) -> list[tuple[Tensor, Access]]:
    """The tensors that a step touches."""
    match step:
        case Execute(compute_set):
            return [(x.tensor, x.access) for family in compute_set.families for x in family.operands]
        case Copy(pairs=pairs):
            return [each for x, y in pairs for each in ((x, Access.INPUT), (y, Access.OUTPUT))]
        case StreamIn(destination=tensor) | RemoteLoad(tensor=tensor):
            return [(tensor, Access.OUTPUT)]
        case StreamOut(source=tensor) | RemoteStore(tensor=tensor):
            return [(tensor, Access.INPUT)]
        case If(tensor) | While(tensor):
            return [(tensor, Access.INPUT)]
        case AllReduce(tensor):
            return [(tensor, Access.INOUT)]
        case ReduceScatter(source, destination) | AllGather(source, destination):
            return [(source, Access.INPUT), (destination, Access.OUTPUT)]
        case Sync():
            return []
    raise Error(
        f"a program is made of Execute, Copy, Sequence and the like, and not of a {type(step).__name__}"
    )


def _check_predicate(predicate: Tensor) -> None:
    if predicate.size != 1:
        raise Error(f"a predicate has one element, unlike {predicate}")


def _check_copy(source: Tensor | Stream, destination: Tensor | Stream) -> None:
    if (source.dtype, source.shape) != (destination.dtype, destination.shape):
        raise Error(f"cannot copy {source} to {destination}: dtypes and shapes must agree")
    if isinstance(destination, Tensor) and destination.size and not destination.is_writable:
        raise Error(f"cannot write {destination}: it is constant, or shows an element twice")
