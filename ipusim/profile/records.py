"""What a profile stores. All else is derived from these, so a loaded profile is as good as a fresh one.

docs/guides/profiling.md defines every field. One whose name ends in `_row` is a row of its owner's `counts`.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from ipusim.errors import listed
from ipusim.origin import Origin, Place
from ipusim.profile.counts import Counts
from ipusim.profile.phases import Cycles
from ipusim.profile.words import counted

Cause: TypeAlias = Literal[
    "operand", "partials", "preparation", "layout", "view", "copy", "link", "collective"
]

WEIGHTS = "weights"
MODEL_STATE = "model state"
OPTIMIZER_STATE = "optimiser state"
LOADED_STATE = "state loaded from streaming memory"
LOADED_WEIGHTS = "weights loaded from streaming memory"
STASHES = "stashes"
IO_BUFFERS = "I/O buffers"
OTHER_ALWAYS_LIVE = "other always-live"
TEMPORARIES = "temporaries"
EXCHANGE_BUFFERS = "exchange buffers"
GAPS = "gaps"


@dataclass(frozen=True)
class Setup:
    """What was compiled. A hand-built tile program has the defaults."""

    model: str = "tile program"
    samples: int | None = None  # in one run
    options: dict[str, str] = field(default_factory=dict)  # those that differ from their defaults
    kept_in_float: dict[str, str] = field(default_factory=dict)  # why, by node, in a model that is half
    trained: dict[str, int] = field(default_factory=dict)  # the elements of each weight
    classes: list[int] = field(default_factory=list)  # of each loss over classes
    assumptions: list[str] = field(default_factory=list)  # a sentence for each place where data decides
    attention_pieces: dict[str, int] = field(default_factory=dict)  # by the name of its softmax
    decoder: dict[str, int] = field(default_factory=dict)  # its max_length, prompt_length and batch

    @property
    def float_nodes_by_reason(self) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        for node, reason in self.kept_in_float.items():
            groups.setdefault(reason, []).append(node)
        return groups

    @property
    def facts(self) -> list[str]:
        """A sentence for each choice that the compiler made, and for each thing that the profile assumed."""
        by_count: dict[int, list[str]] = {}
        for node, count in self.attention_pieces.items():
            by_count.setdefault(count, []).append(node)
        pieces = (f"Attention runs in {count:,} pieces at {listed(x, 3)}" for count, x in by_count.items())
        return [*self.training_facts, *pieces, *self.assumptions]

    @property
    def training_facts(self) -> list[str]:
        facts = [f"The loss is over {count:,} classes" for count in self.classes]
        if self.trained:
            size = counted(sum(self.trained.values()), "parameter")
            facts.append(
                f"Trains {size} in {counted(len(self.trained), 'tensor')}: {listed(self.trained, 6)}"
            )
        return facts


@dataclass(frozen=True, slots=True)
class Move:
    """Data that one execution of a step moves between or within tiles, and why."""

    tensor: str
    """The name of what moves."""
    cause: Cause
    """The kind of reason for which it moves.

    operand      Several tiles need the same part, or a matmul's plan puts it elsewhere.
    partials     An op passes its own intermediate results between tiles.
    preparation  Each tile pads or joins its operands, or copies weights to code that layers share.
    view         A Transpose, Slice or Concat of the model left it in another layout than its reader wants.
    layout       Its writer, or its mapping, did so.
    copy         The program copies it on the same tiles.
    link         It is on another IPU.
    collective   Replicas, shards or IPUs combine their values of it.
    """
    reason: str
    """Why it moves, in words."""
    bytes: int
    """The bytes that move."""
    cycles: int
    """Its share of the step's cycles."""
    on_tile: bool = False
    """Whether it is only copied or reordered within its tiles."""


class Link(NamedTuple):
    source: int
    destination: int
    bytes: int


@dataclass(frozen=True, slots=True)
class Step:
    """The figures are for one execution."""

    name: str
    kind: str
    origin: Origin
    stage: int | None
    ipus: tuple[int, ...]
    executions: int  # in one run
    critical_executions: int
    cycles: Cycles
    flops: int
    cycles_at_peak: float  # what its FLOPs would take at the IPU's peak rate
    vertices: str
    plan: str
    variables: tuple[int, ...]  # those that it reads or writes
    moves: tuple[Move, ...]
    links: tuple[Link, ...]
    host_bytes: int
    reduced_bytes: int
    compute_row: int
    sent_row: int
    received_row: int
    external_row: int  # bytes to or from the host; in the files of 0.1.0, those of collectives too

    @property
    def is_remote(self) -> bool:
        """Whether it is a load from streaming memory, or a store."""
        return self.kind.startswith("remote")

    across_shards: bool = False  # a collective of tensor parallelism

    def host_bytes_of(self, shards: int) -> int:
        """If this is the record of one of them. Each gets every input, but only one gives an output."""
        return self.host_bytes * (1 if self.kind == "stream out" else shards)


class Event(NamedTuple):
    step: int | None
    block: int | None
    repeats: int
    start: int  # cycles from the start of the block that it is in


@dataclass(frozen=True)
class Block:
    """A loop's body, a function, a branch or a phase of a pipeline."""

    name: str
    kind: str
    ipus: tuple[int, ...]
    duration: int
    events: list[Event]


@dataclass(frozen=True)
class Execution:
    steps: list[Step]
    blocks: list[Block]  # each after those that it contains, so the last is the whole run
    pipeline_cycles: dict[str, int]
    counts: Counts
    places: dict[str, Place] = field(default_factory=dict)  # of the sources in the steps' origins
    shard_bytes: list[list[list[int]]] = field(default_factory=list)
    """What the shards send each other in one run, by [ipu][source shard][destination shard]."""


@dataclass(frozen=True, slots=True)
class Variable:
    """A variable, or the exchange buffer of a step."""

    name: str
    type: str
    category: str
    cause: str  # shared by the variables that are listed as one line
    origin: Origin
    always_live: bool
    first: int  # the moments from which and up to which it is live
    last: int
    bytes_row: int
    interleaved: bool = False  # a vertex needs it in that region
    module: str = ""


@dataclass(frozen=True)
class Memory:
    variables: list[Variable]  # the always-live ones first, in the order of their addresses
    moments: list[str]  # the program's steps in order, with each loop's body and each stage once
    moments_by_ipu: list[list[int]]  # those that concern each IPU
    reserved_rows: dict[str, int]  # what is not variables, by category, in the order of the addresses
    counts: Counts


class BankNeed(NamedTuple):
    """The size of a tile that could keep a rule of the memory banks, on the tiles that cannot."""

    first: int  # the moments from which and up to which the rule holds
    last: int
    bytes_row: int


@dataclass(frozen=True)
class Placement:
    """For each variable after those that lie end to end, how far it lies above them."""

    offset_rows: list[int]
    counts: Counts
    bank_needs: list[BankNeed] = field(default_factory=list)
