"""Run a graph's programs: control flow, streams, replicas and shards. A memory carries out the steps.

Each shard of each replica is a *runner* of the one program. They are numbered replica by replica. The
shards of a replica round alike and draw the same random numbers, so what they all hold stays equal.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import ArrayLike

from ipusim.dtypes import Array, Ints, Shape
from ipusim.engine import shards
from ipusim.engine.arrays import as_dtype
from ipusim.engine.buffers import Buffers
from ipusim.engine.collectives import BoundCollective
from ipusim.engine.memory import Memory
from ipusim.engine.tiles import TileMemory
from ipusim.engine.traps import launch_checked
from ipusim.errors import Error, unknown
from ipusim.kernels.indexing import checked_indices
from ipusim.kernels.numerics import Launch, Numerics, Overflow
from ipusim.kernels.threads import cores
from ipusim.sharding import Sharding
from ipusim.tile import program as programs
from ipusim.tile.compute import Site
from ipusim.tile.frame import Frame
from ipusim.tile.graph import Graph
from ipusim.tile.groups import Group, Replicas, Shards
from ipusim.tile.layout import Layout
from ipusim.tile.liveness import Liveness, analyse
from ipusim.tile.memory import MemoryMap
from ipusim.tile.moves import move_array
from ipusim.tile.program import (
    Call,
    Collective,
    Copy,
    CopyArguments,
    Execute,
    If,
    Program,
    RemoteLoad,
    RemoteStore,
    Repeat,
    Stream,
    StreamIn,
    StreamOut,
    While,
)
from ipusim.tile.tensor import Tensor, Variable, view_of

Mode: TypeAlias = Literal["buffers", "tiles"]


@dataclass
class _Run:
    feeds: dict[Stream, Array]  # [transfers, replicas, *shape]
    seed: int
    taken: dict[tuple[Stream, int], int] = field(default_factory=dict)
    results: dict[Stream, dict[int, list[Array]]] = field(default_factory=dict)
    draws: Counter[int | None] = field(default_factory=Counter)
    update: int | None = None  # these two are those of the sequences that it is inside
    traps: bool = False

    def next_seed(self) -> int:
        """For a step, on every runner, so that their weights stay equal.

        Each variable's updates have a series of their own, which the rest of the program cannot shift.
        """
        self.draws[self.update] += 1
        series = _mixed(self.seed, 0 if self.update is None else self.update + 1)
        return _mixed(series, self.draws[self.update])


class Engine:
    """Holds the variables of a finished graph from one run to the next.

    Mode `buffers` applies each step's kernel once, to whole tensors. Mode `tiles` gives every tile its own
    memory, at the allocator's addresses, and moves every byte: slow, and the proof of the compiler's work.

    `stochastic_rounding` is for all half results if true, and for those of updates alone if None.
    """

    def __init__(
        self,
        graph: Graph,
        *,
        overflow: Overflow = "nan",
        stochastic_rounding: bool | None = False,
        seed: int = 0,
    ) -> None:
        self.graph = graph
        self.seed = seed
        self.runs = 0
        """Runs of the main program so far. With the seed, it keys stochastic rounding."""
        self._numerics = Numerics(overflow, bool(stochastic_rounding))
        self._update_numerics = Numerics(overflow, stochastic_rounding is None or bool(stochastic_rounding))
        self._runners = range(graph.replicas * graph.shards)
        self._mode: Mode | None = None
        self._memories: list[Memory] = []
        self._launches: dict[Execute | Copy, list[Launch]] = {}
        self._collectives: dict[tuple[Collective, range], BoundCollective] = {}
        self._remote: dict[Variable, list[Array]] = {}  # by runner; an array is replaced, never changed
        self._lock = threading.RLock()

    def run(
        self, feeds: Mapping[str, ArrayLike] | None = None, *, mode: Mode = "buffers", program: str = "main"
    ) -> dict[str, Array]:
        """Feeds and results are [transfers, replicas, *shape], with the factors that are 1 left out."""
        if program not in self.graph.programs:
            raise unknown("program", program, self.graph.programs)
        queues = dict(self._queue(name, contents) for name, contents in (feeds or {}).items())
        with self._lock, cores(), np.errstate(all="ignore"):
            self._enter(mode)
            run = _Run(queues, _mixed(self.seed, self.runs))
            self._execute(self.graph.programs[program], self.graph.frame, list(self._runners), run)
            self.runs += self.graph.programs[program] is self.graph.program
        return {stream.name: self._stacked(stream, results) for stream, results in run.results.items()}

    def read(self, tensor: Tensor, replica: int = 0) -> Array:
        """The contents of a tensor that persists between runs. A sharded variable is read whole."""
        self._check_replica(replica)
        with self._lock:
            part_of, sharding = partial(self._part, tensor, replica), self._sharding(tensor)
            return sharding.join(part_of, tensor.dtype) if sharding else part_of(0)

    def write(self, tensor: Tensor, contents: ArrayLike, replica: int | None = None) -> None:
        """Set a tensor that persists between runs, on one replica or on all."""
        if not tensor.is_writable:
            raise Error(f"cannot write to {tensor}: it is constant, or repeats elements")
        array = as_dtype(f"the tensor {tensor.name!r}", contents, tensor.dtype)
        sharding = self._sharding(tensor)
        if array.shape != (
            shape := sharding.whole if sharding else self._whole_shape(tensor) or tensor.shape
        ):
            raise Error(f"cannot write {list(array.shape)} values to {tensor.name!r}, which is {list(shape)}")
        if replica is not None:
            self._check_replica(replica)
        with self._lock:
            parts = self._by_runner(tensor, array)
            for each in self._runners if replica is None else self._shards_of(replica):
                if (remote := self._remote_variable(tensor)) is None:
                    self._memory_of(tensor, each).write(tensor, parts[each])
                else:
                    self._streaming_memory(remote)[each] = parts[each].copy()

    @property
    def moved_bytes(self) -> tuple[Ints, Ints]:
        """What each tile of the first runner sent and received in the last run, in mode `tiles`."""
        if not (self._memories and isinstance(memory := self._memories[0], TileMemory)):
            raise Error("only a run in mode 'tiles' moves bytes between tiles")
        shape = self.graph.ipus, self.graph.target.tiles
        return memory.sent_bytes.reshape(shape).copy(), memory.received_bytes.reshape(shape).copy()

    @cached_property
    def _liveness(self) -> Liveness:
        return analyse(self.graph)

    def _check_replica(self, replica: int) -> None:
        if replica not in range(self.graph.replicas):
            raise Error(f"there is no replica {replica} of {self.graph.replicas}")

    def _shards_of(self, replica: int) -> range:
        return range(replica * self.graph.shards, (replica + 1) * self.graph.shards)

    def _part(self, tensor: Tensor, replica: int, shard: int) -> Array:
        """One shard's, which the replicas may have divided among them."""
        if (shape := self._whole_shape(tensor)) is None:
            return self._read(tensor, self._shards_of(replica)[shard])
        parts = [self._read(tensor, each) for each in self._runners[shard :: self.graph.shards]]
        return shards.join(parts, shape, self._division(tensor))

    def _read(self, tensor: Tensor, runner: int) -> Array:
        if remote := self._remote_variable(tensor):
            return np.array(self._streaming_memory(remote)[runner])
        return self._memory_of(tensor, runner).read(tensor)

    def _sharding(self, tensor: Tensor) -> Sharding | None:
        return self.graph.shardings.get(tensor.source) if isinstance(tensor.source, Variable) else None

    def _whole_state(self, variable: Variable) -> Array:
        if self._memories or variable in self._remote:
            return self.read(view_of(variable))
        assert variable.initial
        return variable.initial()

    def _whole_shape(self, tensor: Tensor) -> Shape | None:
        return self.graph.sharded.get(tensor.source) if isinstance(tensor.source, Variable) else None

    def _remote_variable(self, tensor: Tensor) -> Variable | None:
        return next((each for each in tensor.variables() if each in self.graph.remote), None)

    def _by_runner(self, tensor: Tensor, contents: Array) -> list[Array]:
        sharding = self._sharding(tensor)
        parts = sharding.split(contents) if sharding else [contents] * self.graph.shards
        if self._whole_shape(tensor) is None:
            return parts * self.graph.replicas
        divided = [shards.split(part, self.graph.replicas, self._division(tensor)) for part in parts]
        return [each[replica] for replica in range(self.graph.replicas) for each in divided]

    def _division(self, tensor: Tensor) -> Layout | None:
        """The layout by which this mode divides a sharded variable."""
        return self.graph.divided_like[next(tensor.variables())].layout if self._mode == "tiles" else None

    def _streaming_memory(self, variable: Variable) -> list[Array]:
        if variable not in self._remote:
            assert variable.initial
            self._remote[variable] = self._by_runner(view_of(variable), variable.initial())
        return self._remote[variable]

    def _memory_of(self, tensor: Tensor, runner: int) -> Memory:
        if not self._liveness.persistent.issuperset(tensor.variables()):
            raise Error(f"{tensor} does not persist between runs; give it initial contents, or stream it")
        if not self._memories:
            self._enter("buffers")
        return self._memories[runner]

    def _enter(self, mode: Mode) -> None:
        """Set up this mode's memories, and carry over what earlier runs have left in the other's."""
        if mode not in get_args(Mode):
            raise unknown("mode", mode, get_args(Mode))
        if mode != self._mode:
            # The modes divide sharded state differently, so that crosses whole.
            sharded = {view_of(v): self._whole_state(v) for v in self.graph.divided_like}
            loaded = {
                v: self._by_runner(view_of(v), v.initial())
                for v in self._liveness.always
                if v.initial and (len(self._runners) > 1 or v in self.graph.shardings)
            }
            initial = [{v: parts[runner] for v, parts in loaded.items()} for runner in self._runners]
            memories: list[Memory]
            if mode == "tiles":
                plan = MemoryMap(self.graph)
                memories = [TileMemory(plan, each) for each in initial]
            else:
                memories = [Buffers(self._liveness, each) for each in initial]
            for old, new in zip(self._memories, memories, strict=False):
                for tensor in (view_of(v) for v in self._liveness.always if not v.constant):
                    new.write(tensor, old.read(tensor))
            self._mode, self._memories, self._launches, self._collectives = mode, memories, {}, {}
            for tensor, contents in sharded.items():
                self.write(tensor, contents)
        for memory in self._memories:
            if isinstance(memory, TileMemory):
                memory.reset_counts()

    def _execute(self, code: Program, frame: Frame, runners: list[int], run: _Run) -> None:
        memories = self._memories
        match program := frame.own(code):
            case Execute() | Copy():
                self._step(program, runners, run)
            case programs.Sequence():
                self._sequence(program, frame, runners, run)
            case Repeat(count, body):
                for _ in range(count):
                    self._execute(body, frame, runners, run)
            case Call(function):
                self._execute(function.body, frame.enter(program), runners, run)
            case If(predicate, then, otherwise):
                truths = {runner: bool(memories[runner].read(predicate).any()) for runner in runners}
                for truth, branch in ((True, then), (False, otherwise)):
                    if takers := [runner for runner in runners if truths[runner] == truth]:
                        self._execute(branch, frame, takers, run)
            case While(predicate, body):
                while runners := [each for each in runners if memories[each].read(predicate).any()]:
                    self._execute(body, frame, runners, run)
            case StreamIn(stream, destination):
                for runner in runners:
                    memories[runner].write(
                        destination, _next(run, stream, runner, runner // self.graph.shards)
                    )
            case StreamOut(source, stream):
                for runner in runners:
                    replica, shard = divmod(runner, self.graph.shards)
                    if shard == 0:
                        sent = run.results.setdefault(stream, {}).setdefault(replica, [])
                        sent.append(memories[runner].read(source))
            case RemoteLoad():
                for runner in runners:
                    self._remote_load(program, runner)
            case RemoteStore(tensor, remote):
                for runner in runners:
                    self._streaming_memory(remote)[runner] = memories[runner].read(tensor)
            case Collective():
                self._collective(program, runners, run)

    def _remote_load(self, step: RemoteLoad, runner: int) -> None:
        memory, contents = self._memories[runner], self._streaming_memory(step.remote)[runner]
        for move in step.moves:
            contents = move_array(move, contents)
        if step.indices is not None:
            rows = checked_indices(memory.read(step.indices), contents.shape[step.axis])
            contents = np.asarray(contents.take(rows, step.axis))
        memory.write(step.tensor, contents)

    def _collective(self, step: Collective, runners: list[int], run: _Run) -> None:
        seed = run.next_seed() if step.op in ("add", "mean") else 0
        for group in self._groups(step.group):
            if not (arrived := [runner for runner in runners if runner in group]):
                continue
            if len(arrived) < len(group):
                replicas, own = zip(*(divmod(x, self.graph.shards) for x in arrived), strict=True)
                who = (
                    f"shards {list(own)}" if isinstance(step.group, Shards) else f"replicas {list(replicas)}"
                )
                raise Error(f"only the {who} reach the {step.kind} of {step.wholes[0]}")
            if (step, group) not in self._collectives:
                memories = [self._memories[runner] for runner in group]
                self._collectives[step, group] = BoundCollective(step, memories, self.graph, self._numerics)
            self._collectives[step, group].run(seed, run.traps)

    def _groups(self, group: Group) -> list[range]:
        """Of runners. The IPUs of a group of `Ipus` are all one runner's."""
        count = self.graph.shards
        if isinstance(group, Shards):
            return [self._shards_of(replica) for replica in range(self.graph.replicas)]
        teams = (group if isinstance(group, Replicas) else Replicas(1)).groups(self.graph.replicas)
        return [
            range(x.start * count + shard, x.stop * count, x.step * count)
            for x in teams
            for shard in range(count)
        ]

    def _step(self, step: Execute | Copy, runners: list[int], run: _Run) -> None:
        if (launches := self._launches.get(step)) is None:
            numerics = self._numerics if run.update is None else self._update_numerics
            sharded = any(self._whole_shape(x) for x, _ in programs.accesses(step))
            launches = self._launches[step] = [
                self._memories[runner].bind(step, Site(numerics, replica, sharded=sharded, shard=shard))
                for replica in range(self.graph.replicas)
                for shard, runner in enumerate(self._shards_of(replica))
            ]
        seed = 0 if isinstance(step, CopyArguments) else run.next_seed()  # outlining changes no rounding
        for runner in runners:
            if run.traps and isinstance(step, Execute):
                launch_checked(step, partial(launches[runner], seed), self._memories[runner].read)
            else:
                launches[runner](seed)

    def _sequence(self, sequence: programs.Sequence, frame: Frame, runners: list[int], run: _Run) -> None:
        if sequence.update is not None:
            run = replace(run, update=sequence.update)
        if sequence.traps:
            run = replace(run, traps=True)
        try:
            for each in sequence.programs:
                self._execute(each, frame, runners, run)
        except Error as error:
            origin = sequence.origin
            raise (Error(f"{origin.type} {origin.name!r}: {error}") if origin else error) from None

    def _queue(self, name: str, contents: ArrayLike) -> tuple[Stream, Array]:
        if name not in self.graph.streams:
            raise unknown("stream", name, self.graph.streams)
        stream, replicas = self.graph.streams[name], self.graph.replicas
        array = np.asarray(contents, stream.dtype)
        each = (replicas,) * (replicas > 1) + stream.shape
        if array.shape[max(array.ndim - len(each), 0) :] != each:
            raise Error(f"the stream {name!r} takes arrays that end in {list(each)}, not {list(array.shape)}")
        transfers = int(np.prod(array.shape[: array.ndim - len(each)]))
        return stream, array.reshape(transfers, replicas, *stream.shape)

    def _stacked(self, stream: Stream, results: dict[int, list[Array]]) -> Array:
        queues = [results.get(replica, []) for replica in range(self.graph.replicas)]
        if len(set(map(len, queues))) > 1:
            raise Error(f"the replicas wrote the stream {stream.name!r} unequally often")
        arrays = [array for transfer in zip(*queues, strict=True) for array in transfer]
        factors = [factor for factor in (len(queues[0]), len(queues)) if factor > 1]
        return np.stack(arrays).reshape(*factors, *stream.shape) if factors else arrays[0]


def _next(run: _Run, stream: Stream, runner: int, replica: int) -> Array:
    taken = run.taken.get((stream, runner), 0)
    if taken == len(run.feeds.get(stream, ())):
        raise Error(f"the program reads the stream {stream.name!r} more than the {taken} times it was fed")
    run.taken[stream, runner] = taken + 1
    return run.feeds[stream][taken, replica, ...]


def _mixed(seed: int, count: int) -> int:
    """A step of Knuth's 64-bit congruential generator. The kernels do the real scrambling."""
    return (seed * 6364136223846793005 + count * 1442695040888963407) % 2**64
