"""Programs: steps, which move and compute data, the control flow round them, and their text."""

from __future__ import annotations

from collections import abc
from dataclasses import dataclass, field
from numbers import Integral
from typing import Literal, TypeAlias

from ipusim.dtypes import DType, Shape, describe
from ipusim.errors import Error
from ipusim.origin import Origin
from ipusim.tile.compute import Access, ComputeSet, Family
from ipusim.tile.labels import filled
from ipusim.tile.tensor import Tensor, Variable


@dataclass(frozen=True, eq=False)
class Stream:
    """A queue between the host and each replica."""

    name: str
    dtype: DType
    shape: Shape


@dataclass(eq=False)
class Execute:
    """Fetch what each vertex lacks, run the vertices, and deliver outputs that live on other tiles."""

    compute_set: ComputeSet
    routine: Function | None = None
    """If it has no code of its own: the function of one like step, which it calls on its own operands."""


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


class CopyArguments(Copy):
    """Bring a call's weights to where its function reads them. Neither side changes before it returns."""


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
        """Each function follows once, with the names that its first call gives it."""
        functions: dict[Function, abc.Sequence[str]] = {}
        lines = list(_lines(self, (), functions))
        printed = 0
        while printed < len(functions):  # they grow in number as their bodies are printed
            function, names = list(functions.items())[printed]
            lines += _block(f"function {function.name}:", function.body, names, functions)
            printed += 1
        return "\n".join(lines)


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
    variables: list[Variable] = field(default_factory=list)
    """Its parameters and locals, which are not the graph's: see `Frame`. With none, it uses the graph's."""
    stage: int | None = None
    """The stage of a pipeline that it is."""


@dataclass(frozen=True, eq=False)
class Call:
    function: Function
    arguments: dict[Variable, Variable] = field(default_factory=dict)
    """For variables of the function, the caller's. Those left out are the call's own locals."""
    shift: int = 0
    """The tiles, in whole IPUs, from where the function is laid out to where this call runs."""
    names: abc.Sequence[str] = ()
    """What fills the blanks in the function's names."""
    origins: abc.Mapping[Origin, Origin] = field(default_factory=dict)
    updates: abc.Mapping[int, int | None] = field(default_factory=dict)
    """For each `origin` and `update` of the function's sequences, what this call works for."""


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


def leaves(program: Program) -> abc.Iterator[Step | Test | Call]:
    """Its steps, tests and calls in order, but not those inside the functions."""
    match program:
        case Sequence(programs):
            for each in programs:
                yield from leaves(each)
        case Repeat(body=body):
            yield from leaves(body)
        case If(then=then, otherwise=otherwise):
            yield from (program, *leaves(then), *leaves(otherwise))
        case While(body=body):
            yield from (program, *leaves(body))
        case _:
            yield program


def _check_predicate(predicate: Tensor) -> None:
    if predicate.size != 1:
        raise Error(f"a predicate has one element, unlike {predicate}")


def _check_copy(source: Tensor | Stream, destination: Tensor | Stream) -> None:
    if (source.dtype, source.shape) != (destination.dtype, destination.shape):
        raise Error(f"cannot copy {source} to {destination}: dtypes and shapes must agree")
    if isinstance(destination, Tensor) and destination.size and not destination.is_writable:
        raise Error(f"cannot write {destination}: it is constant, or shows an element twice")


def _lines(
    program: Program, names: abc.Sequence[str], functions: dict[Function, abc.Sequence[str]]
) -> abc.Iterator[str]:
    match program:
        case Sequence(programs, origin, str(phase)):
            yield from _block(f"{phase}:", Sequence(programs, origin), names, functions)
        case Sequence(programs, origin):
            inner = [line for each in programs for line in _lines(each, names, functions)]
            if origin and inner:
                yield f"{origin.type} {filled(origin.name, names)}:"
            yield from (f"  {line}" if origin else line for line in inner)
        case Repeat(count, body):
            yield from _block(f"repeat {count}:", body, names, functions)
        case If(predicate, then, otherwise):
            yield from _block(f"if {_tensor(predicate)}:", then, names, functions)
            if len(branch := _block("else:", otherwise, names, functions)) > 1:
                yield from branch
        case While(predicate, body, trips):
            heading = f"while {_tensor(predicate)}:  # charged as {trips} trips"
            yield from _block(heading, body, names, functions)
        case Call(function, arguments):
            functions.setdefault(function, [filled(name, names) for name in program.names])
            passed = ", ".join(filled(x.name, names) for x in arguments.values())
            yield f"call {function.name}" + (f"({passed})" if passed else "")
        case _:
            yield from (filled(line, names) for line in _step_lines(program))


def _block(
    heading: str, body: Program, names: abc.Sequence[str], functions: dict[Function, abc.Sequence[str]]
) -> list[str]:
    return [filled(heading, names), *(f"  {line}" for line in _lines(body, names, functions))]


def _step_lines(step: Step) -> abc.Iterator[str]:
    match step:
        case Execute(compute_set):
            families = [_family(family) for family in compute_set.families]
            call = f"  # calls {step.routine.name}" if step.routine else ""
            if len(families) == 1:
                yield f"execute {compute_set.name}: {families[0]}{call}"
            else:
                yield from (f"execute {compute_set.name}:{call}", *(f"  {family}" for family in families))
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


def _family(family: Family) -> str:
    reads, writes = (
        ", ".join(_tensor(x.tensor) for x in family.operands if access in x.access)
        for access in (Access.INPUT, Access.OUTPUT)
    )
    return f"{family.codelet.describe()} on {len(family.workload.tiles)} tiles ({reads}) -> {writes}"


def _tensor(tensor: Tensor) -> str:
    return f"{tensor.name} {describe(tensor.dtype, tensor.shape)}"
