"""The passes that spread a model over several IPUs, as the options configure them."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import partial

from ipusim import ops
from ipusim.compiler.model import Model
from ipusim.compiler.optimizing import inspects_gradients
from ipusim.compiler.options import Options
from ipusim.dtypes import FLOAT
from ipusim.errors import Error
from ipusim.ir import Graph
from ipusim.passes.attention import attention_in_pieces
from ipusim.passes.attention.room import Memory
from ipusim.passes.calls import place_callees
from ipusim.passes.multi import placement
from ipusim.passes.multi.balance import balance
from ipusim.passes.multi.estimate import Estimator, free_share
from ipusim.passes.multi.inter_ipu_copy import inter_ipu_copy
from ipusim.passes.multi.pipeline import stage_count
from ipusim.passes.multi.placement import Placement
from ipusim.passes.multi.recompute import Mode, recompute
from ipusim.passes.multi.stages import last_forward_stage, merge_stages
from ipusim.passes.state.stages import assign_in_first_reading_stage
from ipusim.passes.training.ordering import order_updates
from ipusim.target import Target


@dataclass
class Partition:
    """A graph's facts, from ReadPlacement on. Place completes them."""

    ipus: int = 1  # of one replica; with tensor_parallel, each is a group of that many
    positions: dict[str, int] = field(default_factory=dict)  # of the nodes that a split may name
    by_attributes: bool = False  # the file's own placement stands
    placement: Placement | None = None  # as given or chosen; None for one IPU, and for the file's own


def estimator(options: Options, target: Target) -> Estimator:
    optimizer = options.optimizer
    moments = (optimizer.moments if optimizer else 0) / (options.replicas if options.shard_state else 1)
    state = moments * (options.state_dtype or FLOAT).itemsize
    held, loaded = (0, state) if options.offload_state else (state, 0)
    accumulator = (
        partial(optimizer.accumulator_type, micro_batches=options.accumulation) if optimizer else None
    )
    return Estimator(
        target,
        bool(optimizer),
        bool(options.recompute),
        held,
        loaded,
        accumulator,
        options.tensor_parallel,
        options.offload_weights,
        decodes=bool(options.max_length),
    )


def read_placement(graph: Graph, model: Model, options: Options) -> None:
    """For the graph with its loss, before any node merges."""
    facts, stage_ipus = graph.facts(Partition), _stage_ipus(options)
    facts.ipus = options.ipu_groups or max(stage_ipus, default=0) + 1
    if stage_ipus or options.ipu_groups == 1:
        placement.clear_placement(graph)
    facts.by_attributes = any(
        node.settings.ipu is not None or node.settings.stage is not None for node in graph.all_nodes()
    )
    facts.positions = placement.node_positions(graph)


def place(graph: Graph, options: Options, target: Target) -> None:
    """For the forward graph in its final precision."""
    facts, stage_ipus = graph.facts(Partition), _stage_ipus(options)
    if facts.by_attributes:
        placement.place_by_attributes(graph, options.pipeline)
    elif options.split:
        facts.placement = Placement(tuple(options.split), stage_ipus)
    elif facts.ipus > 1:
        costs, most = estimator(options, target), most_stages(options) if options.pipeline else math.inf
        facts.placement = balance(
            graph, facts.positions, costs, facts.ipus, stage_ipus, options.pipeline, most
        )
    if facts.placement:
        placement.place_by_split(graph, facts.placement, facts.positions)
    if is_placed := bool(facts.placement or facts.by_attributes):
        place_callees(graph)
        if len(graph.programs) > 1:
            placement.assign_where_read(graph)
    used = {node.settings.ipu or 0 for node in graph.all_nodes()}
    if options.ipu_groups and max(used, default=0) >= options.ipu_groups:
        raise Error(
            f"the file places nodes on {_unit(options)} {max(used)}, but ipus is {options.ipus}; give ipus="
            f"{(max(used) + 1) * options.tensor_parallel}, or a split of your own"
        )
    facts.ipus = max(facts.ipus, max(used, default=0) + 1)
    if not options.pipeline:
        for node in graph.all_nodes() if is_placed else ():
            placement.put(node, node.settings.ipu, None)
    elif len(used) < 2:
        raise Error(
            f"a pipeline needs stages on at least 2 {_unit(options)}s, but every node is on one; give "
            f"ipus={2 * options.tensor_parallel} or more, or a split"
        )
    else:
        merge_stages(graph)
        assign_in_first_reading_stage(graph)


def divide_attention(graph: Graph, options: Options, target: Target) -> None:
    """Run attention in pieces where its scores would take too much memory."""
    memory = Memory((target.tiles - options.io_tiles) * target.tile_bytes, recompute_mode(options))
    attention_in_pieces(graph, options.attention_pieces, memory, options.returns)


def memory_proportions(graph: Graph, options: Options, target: Target) -> float | tuple[float, ...]:
    """In a decoder or a quantised model, weights fill the tiles, so the shares are of what they leave."""
    given = options.memory_proportions(graph.facts(Partition).ipus)
    is_quantised = any(isinstance(node.op, ops.QuantizedMatMul) for node in graph.all_nodes())
    free = free_share(graph, target) if options.max_length or is_quantised else 1
    return tuple(each * free for each in given) if isinstance(given, tuple) else given * free


def recompute_as_asked(graph: Graph, options: Options) -> None:
    recompute(graph, recompute_mode(options), options.pipeline)


def recompute_mode(options: Options) -> Mode | None:
    if isinstance(options.recompute, str):
        return options.recompute
    if not options.recompute:
        return None
    return "pipeline" if options.pipeline else "all" if options.checkpoints else "standard"


def copy_between_ipus(graph: Graph, options: Options) -> None:
    if options.pipeline:
        merge_stages(graph)
        _check_depth(graph, options)
    if inter_ipu_copy(graph):
        order_updates(graph)


def in_flight(options: Options) -> int:
    """The micro-batches that can be in a pipeline together."""
    is_stale = options.stale_weights and options.accumulation == 1 and not inspects_gradients(options)
    return options.accumulation if options.optimizer and not is_stale else options.iterations


def most_stages(options: Options) -> int:
    """Of a pipeline's forward pass. In training, all but the last have a backward stage too."""
    return (in_flight(options) + 1) // 2 if options.optimizer else in_flight(options)


def _check_depth(graph: Graph, options: Options) -> None:
    if in_flight(options) >= (stages := stage_count(graph)):
        return
    if not options.optimizer:
        raise Error(
            f"a pipeline of {stages} stages needs at least {stages} batches in flight, but "
            f"iterations is {options.iterations}; give iterations={stages} or more"
        )
    may_be_stale = options.accumulation == 1 and not inspects_gradients(options)
    forward, otherwise = min(last_forward_stage(graph) + 1, stages), "use fewer stages"
    if may_be_stale:
        otherwise = f"let weights change in flight, with stale_weights and iterations={stages} or more"
    raise Error(
        f"a pipeline of {stages} stages ({forward} forward, {stages - forward} more backward) needs "
        f"at least {stages} micro-batches an update, but accumulation is {options.accumulation}; "
        f"give accumulation={stages} or more, or {otherwise}"
    )


def _stage_ipus(options: Options) -> tuple[int, ...]:
    """As the options give or imply them. Empty if they leave the choice open."""
    given, stages = tuple(map(int, options.stage_ipus)), len(options.split) + 1
    if options.split and given and len(given) != stages:
        raise Error(
            f"split makes {stages} stages, but stage_ipus has {len(given)} entries; give one for each"
        )
    if options.split and not given and options.ipu_groups not in (None, stages):
        raise Error(
            f"split makes {stages} stages, but ipus is {options.ipus}; give "
            f"ipus={stages * options.tensor_parallel}, or the {_unit(options)} of each stage in stage_ipus"
        )
    if options.ipu_groups and max(given, default=0) >= options.ipu_groups:
        raise Error(
            f"stage_ipus names {_unit(options)} {max(given)}, but ipus is {options.ipus}, and they count "
            f"from 0; give ipus={(max(given) + 1) * options.tensor_parallel}"
        )
    return given or tuple(range(stages if options.split else 0))


def _unit(options: Options) -> str:
    """What a stage runs on."""
    return "IPU" if options.tensor_parallel == 1 else "tensor-parallel group"
