"""Programs: steps, which move and compute data, the control flow round them, and their text."""

from __future__ import annotations

import copy
from collections import abc
from dataclasses import dataclass, field
from numbers import Integral
from typing import ClassVar, Literal, Self, TypeAlias

from ipusim.dtypes import DType, Shape, describe, is_float
from ipusim.errors import Error
from ipusim.origin import Origin
from ipusim.tile.compute import Access, ComputeSet, Family
from ipusim.tile.groups import Group, Ipus, Replicas
from ipusim.tile.labels import filled
from ipusim.tile.moves import Move
from ipusim.tile.tensor import Tensor, Variable


@dataclass(frozen=True, eq=False)
class Stream:
    """A queue between the host and each replica. Every shard gets an input; the first gives an output."""

    name: str
    dtype: DType
    shape: Shape
    prefetched: bool = False
    """The host writes each input ahead into the streaming memory, from where a `StreamIn` reads it."""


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

    @classmethod
    def of_pairs(cls, pairs: abc.Sequence[tuple[Tensor, Tensor]], reason: str) -> Self:
        """Each pair is a source and its destination."""
        return cls([x for x, _ in pairs], [y for _, y in pairs], reason)


class CopyArguments(Copy):
    """Bring a call's weights to where its function reads them. Neither side changes before it returns."""


class CopyPrefetched(Copy):
    """From the I/O tiles, where a `RemoteLoad` has left each message in the order of its destination."""

    routine: Function | None = None
    """As for an `Execute`."""


@dataclass(frozen=True, eq=False)
class StreamIn:
    """Fill a tensor with the stream's next one from the host."""

    stream: Stream
    destination: Tensor

    def __post_init__(self) -> None:
        _check_copy(self.stream, self.destination)


@dataclass(frozen=True, eq=False)
class StreamOut:
    """Send a tensor to the host."""

    source: Tensor
    stream: Stream

    def __post_init__(self) -> None:
        _check_copy(self.source, self.stream)


Tensors: TypeAlias = Tensor | abc.Sequence[Tensor]
_ALL_REPLICAS = Replicas()


class Collective:
    """A step that a group takes together, on one tensor or on a bucket of several with one dtype.

    The group is all the replicas, unless it is one of those in `tile.groups`.

    Each tile divides its own elements among the members: see `tile.shares`. If a whole has a row for each
    member, and every row is laid out like the shard, then member i's shard is row i. Otherwise the order is
    the engine's own, and only an all-gather into a tensor of the same layout restores it.
    """

    kind: ClassVar[Literal["all-reduce", "reduce-scatter", "all-gather"]]

    def __init__(self, wholes: Tensors, shards: Tensors, op: str, group: Group) -> None:
        self.wholes, self.shards = (tuple([x] if isinstance(x, Tensor) else x) for x in (wholes, shards))
        self.op, self.group = op, group
        if not isinstance(group, Group):
            raise Error(f"the group of a collective is a Replicas, a Shards or an Ipus, not {group!r}")
        shard_count = 0 if self.kind == "all-reduce" else len(self.wholes)
        if not self.wholes or len(self.wholes) % self._on_replica or len(self.shards) != shard_count:
            raise Error(f"the {self.kind} of {len(self.wholes)} tensors does not suit a group of {group}")
        if len(dtypes := {x.dtype for x in self.wholes + self.shards}) > 1:
            raise Error(f"the tensors of one {self.kind} must have one dtype")
        if op == "mean" and not is_float(dtype := dtypes.pop()):
            raise Error(f"a mean is of floating-point tensors, and not of {dtype}")
        written = [x for x, access in accesses(self) if access is not Access.INPUT]
        if len({x.key for x in written}) < len(written):
            raise Error(f"the {self.kind} would write a tensor twice")
        for tensor, access in accesses(self):
            if access is not Access.INPUT:
                _check_copy(tensor, tensor)
            elif tensor.has_repeats:
                raise Error(f"the {self.kind} cannot divide {tensor}, which shows an element twice")

    def by_member(self) -> list[tuple[tuple[Tensor, ...], tuple[Tensor, ...]]]:
        """The wholes and the shards of each member that is in one replica."""
        count = self._on_replica
        return [(self.wholes[first::count], self.shards[first::count]) for first in range(count)]

    def on(self, wholes: abc.Iterable[Tensor], shards: abc.Iterable[Tensor]) -> Self:
        """The same step, on other tensors."""
        other = copy.copy(self)
        other.wholes, other.shards = tuple(wholes), tuple(shards)
        return other

    @property
    def _on_replica(self) -> int:
        return self.group.size if isinstance(self.group, Ipus) else 1


class AllReduce(Collective):
    """Replace each tensor, on every member, by its sum, mean or maximum over the group."""

    kind = "all-reduce"

    def __init__(
        self, tensor: Tensors, op: Literal["add", "mean", "max"] = "add", group: Group = _ALL_REPLICAS
    ) -> None:
        if op not in ("add", "mean", "max"):
            raise Error(f"an all-reduce is 'add', 'mean' or 'max', not {op!r}")
        super().__init__(tensor, (), op, group)


class ReduceScatter(Collective):
    """Give each member its shard of the sum or mean of `whole`, or with "local" of its own `whole`."""

    kind = "reduce-scatter"

    def __init__(
        self,
        whole: Tensors,
        shard: Tensors,
        op: Literal["add", "mean", "local"] = "add",
        group: Group = _ALL_REPLICAS,
    ) -> None:
        if op not in ("add", "mean", "local"):
            raise Error(f"a reduce-scatter is 'add', 'mean' or 'local', not {op!r}")
        super().__init__(whole, shard, op, group)


class AllGather(Collective):
    """Fill `whole`, on every member, with the members' shards."""

    kind = "all-gather"

    def __init__(self, shard: Tensors, whole: Tensors, group: Group = _ALL_REPLICAS) -> None:
        super().__init__(whole, shard, "", group)


@dataclass(frozen=True, eq=False)
class RemoteLoad:
    """Fetch a variable of the streaming memory, or a part of it. A load to I/O tiles overlaps compute."""

    remote: Variable
    tensor: Tensor
    moves: tuple[Move, ...] = ()
    """From the variable to the view of it that is meant."""
    indices: Tensor | None = None
    """If given, only these along the view's `axis`, as a gather picks them."""
    axis: int = 0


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
    """Run the body so many times. It is stored and costed once."""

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
    """Run a function, whose code is stored once on each IPU that calls it."""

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
        case RemoteLoad(tensor=tensor, indices=Tensor() as indices):
            return [(indices, Access.INPUT), (tensor, Access.OUTPUT)]
        case StreamIn(destination=tensor) | RemoteLoad(tensor=tensor):
            return [(tensor, Access.OUTPUT)]
        case StreamOut(source=tensor) | RemoteStore(tensor=tensor):
            return [(tensor, Access.INPUT)]
        case If(tensor) | While(tensor):
            return [(tensor, Access.INPUT)]
        case AllReduce():
            return [(x, Access.INOUT) for x in step.wholes]
        case ReduceScatter(wholes=sources, shards=results) | AllGather(shards=sources, wholes=results):
            return [*((x, Access.INPUT) for x in sources), *((y, Access.OUTPUT) for y in results)]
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
        case Collective():
            touched = accesses(step)
            sides = (
                ", ".join(_tensor(x) for x, access in touched if access is each)
                for each in Access.__members__.values()
            )
            words = step.kind, step.op, " -> ".join(filter(None, sides))
            yield " ".join(filter(None, words)) + f"  # over {step.group}"
        case RemoteLoad(remote, tensor, _, indices):
            rows = "" if indices is None else f" at {_tensor(indices)}"
            yield f"remote load {remote.name}{rows} -> {_tensor(tensor)}"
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
