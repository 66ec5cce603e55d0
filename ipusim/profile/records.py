"""What a profile stores. All else is derived from these, so a loaded profile is as good as a fresh one.

A field whose name ends in `_row` is a row of its owner's `counts`.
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
VARIABLE_CATEGORIES = (
    WEIGHTS,
    MODEL_STATE,
    OPTIMIZER_STATE,
    LOADED_STATE,
    LOADED_WEIGHTS,
    STASHES,
    IO_BUFFERS,
    OTHER_ALWAYS_LIVE,
    TEMPORARIES,
    EXCHANGE_BUFFERS,
)
GAPS = "gaps"


@dataclass(frozen=True)
class Setup:
    """What was compiled. A hand-built tile program has the defaults."""

    model: str = "tile program"
    """The model's name."""
    samples: int | None = None
    """The samples in one run."""
    options: dict[str, str] = field(default_factory=dict)
    """The options that differ from their defaults."""
    kept_in_float: dict[str, str] = field(default_factory=dict)
    """Why each node stays in float, in a model that is half."""
    trained: dict[str, int] = field(default_factory=dict)
    """The number of elements in each trained weight."""
    classes: list[int] = field(default_factory=list)
    """The number of classes of each loss over classes."""
    assumptions: list[str] = field(default_factory=list)
    """What was assumed at each place where data decides."""
    attention_pieces: dict[str, int] = field(default_factory=dict)
    """The pieces that each attention runs in, by its softmax's name."""
    decoder: dict[str, int] = field(default_factory=dict)
    """A decoder's `max_length`, `prompt_length` and `batch`."""

    @property
    def float_nodes_by_reason(self) -> dict[str, list[str]]:
        """The nodes of `kept_in_float`, by reason."""
        groups: dict[str, list[str]] = {}
        for node, reason in self.kept_in_float.items():
            groups.setdefault(reason, []).append(node)
        return groups

    @property
    def facts(self) -> list[str]:
        """A sentence for each of the compiler's choices and assumptions."""
        by_count: dict[int, list[str]] = {}
        for node, count in self.attention_pieces.items():
            by_count.setdefault(count, []).append(node)
        pieces = (f"Attention runs in {count:,} pieces at {listed(x, 3)}" for count, x in by_count.items())
        return [*self.training_facts, *pieces, *self.assumptions]

    @property
    def training_facts(self) -> list[str]:
        """The `facts` about the loss and the trained weights."""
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
    """What a step sends from one IPU to another."""

    source: int
    """The IPU that sends."""
    destination: int
    """The IPU that receives."""
    bytes: int
    """The bytes sent."""


@dataclass(frozen=True, slots=True)
class Step:
    """A step of the program. The figures are for one execution."""

    name: str
    """The step's name."""
    kind: str
    """Such as `compute`, `copy`, `stream in`, `remote load` or `all-reduce`."""
    origin: Origin
    """The op that it works for."""
    stage: int | None
    """Its pipeline stage, or None outside the stages."""
    ipus: tuple[int, ...]
    """The IPUs that it runs on."""
    executions: int
    """How often it runs in one run. Only the dearer side of a branch counts."""
    critical_executions: int
    """How often it runs on the critical path."""
    cycles: Cycles
    """Its cycles by phase. JSON has them as a list."""
    flops: int
    """Its floating-point operations."""
    cycles_at_peak: float
    """What its FLOPs would take at the IPU's peak rate."""
    vertices: str
    """The vertices that it runs."""
    plan: str
    """The plan of a matmul or convolution, or a collective's phases."""
    variables: tuple[int, ...]
    """The indices in `variables` of those that it reads or writes."""
    moves: tuple[Move, ...]
    """The data that it moves, and why."""
    links: tuple[Link, ...]
    """What it sends between IPUs."""
    host_bytes: int
    """Its bytes to or from the host or streaming memory."""
    reduced_bytes: int
    """The bytes of a collective's whole tensors."""
    compute_row: int
    sent_row: int
    received_row: int
    external_row: int  # bytes to or from the host; in the files of 0.1.0, those of collectives too
    across_shards: bool = False
    """Whether it is a collective of tensor parallelism."""

    @property
    def is_remote(self) -> bool:
        """Whether it is a load from streaming memory, or a store."""
        return self.kind.startswith("remote")

    def host_bytes_of(self, shards: int) -> int:
        """The `host_bytes` of all shards, from one's. Each gets every input, but only one gives an output."""
        return self.host_bytes * (1 if self.kind == "stream out" else shards)


class Event(NamedTuple):
    """A step or an inner block, at its place in a block."""

    step: int | None
    """An index in `steps`, or None for a block."""
    block: int | None
    """An index in `blocks`, or None for a step."""
    repeats: int
    """How many times it runs in a row."""
    start: int
    """Its start, in cycles from that of the enclosing block."""


@dataclass(frozen=True)
class Block:
    """A loop's body, a function, a branch or a phase of a pipeline."""

    name: str
    """The block's name."""
    kind: str
    """What sort of block it is."""
    ipus: tuple[int, ...]
    """The IPUs that it runs on."""
    duration: int
    """The cycles of one pass through it."""
    events: list[Event]
    """The steps and earlier blocks that it runs."""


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
    """The variable's name."""
    type: str
    """Its element type and shape. An exchange buffer has none."""
    category: str
    """Its memory category, such as `weights` or `temporaries`."""
    cause: str
    """Why it exists. Small variables with one cause are listed as one line."""
    origin: Origin
    """The op that made it, or a weight's first reader."""
    always_live: bool
    """Whether it keeps its value throughout, as a weight does."""
    first: int
    """The first of `moments` at which it is live."""
    last: int
    """The last of `moments` at which it is live."""
    bytes_row: int
    interleaved: bool = False
    """Whether a vertex needs it in the interleaved region."""
    module: str = ""
    """Its module, or empty if the model does not record one.

    A weight and its optimiser state have the module that owns the weight, and all else that of its origin.
    """
    layer: str = ""
    """Its `module` up to the first number."""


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
