"""A compiled job, as its advice needs to know it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from typing import Any

from ipusim.compiler.advice.caveats import OTHER_STATISTICS
from ipusim.compiler.advice.forecast import Tile
from ipusim.compiler.advice.splits import Splits
from ipusim.compiler.batch import Batch, batch_of
from ipusim.compiler.distribution import Partition, in_flight
from ipusim.compiler.kinds import ByName
from ipusim.compiler.model import Model
from ipusim.compiler.options import SCHEMA, Options, as_flags
from ipusim.compiler.remedies import Remedy
from ipusim.compiler.survey import Survey
from ipusim.dtypes import HALF
from ipusim.errors import Error
from ipusim.ops.rules import normal_range
from ipusim.optim import SGD
from ipusim.passes.multi.pipeline import stage_count
from ipusim.profile import Advice, Variable
from ipusim.profile.figures import Figures
from ipusim.profile.findings.advice import Promise
from ipusim.tile.graph import MOST_IPUS

SHARE_OF_BITS = {8: 0.55, 4: 0.3}  # of the bytes of weights in half, with scales and zero points


@dataclass(frozen=True)
class Job:
    model: Model  # after all passes
    options: Options
    program: str
    profile: Figures
    _tiles: dict[int, Tile] = field(default_factory=dict)

    @property
    def survey(self) -> Survey:
        return self.model.graph.facts(Survey)

    @property
    def partition(self) -> Partition:
        return self.model.graph.facts(Partition)

    @cached_property
    def splits(self) -> Splits | None:
        return Splits.of(self.survey.pieces, self.partition, self.options, self.profile.one_shard)

    @property
    def is_decoder(self) -> bool:
        return bool(self.options.decoder_sizes)

    @property
    def is_prefill(self) -> bool:
        """More prompts at once would not bring the first token sooner."""
        return self.is_decoder and self.program != self.model.graph.programs[0]

    @property
    def micro_batches(self) -> tuple[str, int]:
        """The option that says how many can be in flight together, and its value."""
        options = self.options
        is_stale = options.pipeline and options.stale_weights and options.accumulation == 1
        name = "accumulation" if options.optimizer and not is_stale else "iterations"
        return name, getattr(options, name)

    @cached_property
    def batch(self) -> Batch | None:
        return batch_of(self.model, self.options)

    @property
    def batch_caveats(self) -> tuple[str, ...]:
        """Those of any other size of batch."""
        return (OTHER_STATISTICS,) if self.batch and self.batch.is_normalised else ()

    def with_ipus(self, groups: int, shards: int) -> dict[str, Any]:
        """With the options that depend on their number. Other stages take the automatic split."""
        options, changes = self.options, dict[str, Any]()
        if groups * shards != self.profile.ipus or options.ipus != self.profile.ipus:
            changes["ipus"] = groups * shards
        if shards != options.tensor_parallel:
            changes["tensor_parallel"] = shards
        if groups != self.partition.ipus:
            changes |= {name: [] for name in ("split", "stage_ipus") if getattr(options, name)}
        if groups == 1 and options.pipeline:
            changes["pipeline"] = False
        if isinstance(options.memory_proportion, Sequence):
            changes["memory_proportion"] = min(options.memory_proportion)
        return changes

    def accepts(self, changes: Mapping[str, Any]) -> bool:
        """Whether the options would be valid together, and none of the passes' refusals would apply."""
        try:
            options = replace(self.options, **self._complete(changes))
        except Error:
            return False
        moves_state = options.shard_state or options.offload_state
        scale = getattr(options.loss_scaling, "value", options.loss_scaling)
        low, high = normal_range(HALF)
        stays_pipelined = options.pipeline and self.options.pipeline
        return not (
            (options.ipus or self.profile.ipus) * options.replicas > MOST_IPUS
            or (stays_pipelined and in_flight(options) < stage_count(self.model.graph))
            or (changes.get("recompute") and self.survey.marks_recomputation)
            or (changes.get("offload_weights") and not self.survey.can_offload)
            or ("precision" in changes and isinstance(scale, Real) and not low <= float(scale) <= high)
            # A velocity that also accumulates must stay whole, and so must an anchored tensor.
            or (moves_state and options.accumulation > 1 and _accumulates_in_velocity(options))
            or (options.returns and changes.keys() & {"shard_state", "offload_state", "tensor_parallel"})
            or (options.stash_precision and changes.get("pipeline") is False)  # which leaves no stashes
        )

    def advice(self, remedy: Remedy, promise: Promise) -> Advice:
        flags = " ".join(self._flags(name, value) for name, value in remedy.changes.items())
        return Advice(self._complete(remedy.changes), flags, promise, " and ".join(remedy.caveats))

    def tile(self, ipu: int | None = None) -> Tile:
        """The fullest of this IPU, or of all."""
        ipu = self.profile.memory_need.ipu if ipu is None else ipu
        if ipu not in self._tiles:
            self._tiles[ipu] = Tile(self.profile, ipu)
        return self._tiles[ipu]

    def pipeline_depth(self, ipus: int) -> int:
        """The most stages that a pipeline may have. With a tied weight, its last returns to IPU 0."""
        stages = ipus + bool(self.survey.pieces.chain.ties)
        return 2 * stages - 1 if self.options.optimizer else stages

    def can_stream(self, tile: Tile, category: str) -> bool:
        """Were all tiles of a machine as full as this one, with as much again streamed already."""
        profile, target = self.profile, self.profile.target
        tiles = target.tiles * min(profile.ipus * profile.replicas, target.machine_ipus)
        return 2 * tiles * tile.memory.categories.get(category, 0) < target.streaming_bytes

    def is_of_a_matrix(self, x: Variable) -> bool:
        """Whether it is there for a matmul or a gather."""
        return not self.survey.pieces.serializable.keys().isdisjoint(x.origin.sources)

    @property
    def weight_share(self) -> float:
        """The bytes of a matmul's weights, as a multiple of what they would take in half."""
        return SHARE_OF_BITS.get(self.options.weight_bits or 0, 2 if self.survey.can_narrow else 1)

    @cached_property
    def has_slices(self) -> bool:
        return any("serial" in step.plan for step in self.profile.steps)

    def _complete(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """A keyword replaces the whole of an option, so `dims` takes the others along."""
        return {name: {**self.options.dims, **x} if name == "dims" else x for name, x in changes.items()}

    def _flags(self, name: str, value: Any) -> str:
        """A flag that repeats adds to those before it, unless an empty one has dropped them."""
        option, given = SCHEMA[name], getattr(self.options, name)
        adds = option.flag.type is list and not isinstance(option.kind, ByName) and given
        drops = adds and (name == "split" or not set(given) <= set(value))
        return " ".join(filter(None, [f"{option.flag} ''" if drops else "", as_flags({name: value})]))


def _accumulates_in_velocity(options: Options) -> bool:
    return isinstance(options.optimizer, SGD) and not options.optimizer.separate_accumulator
