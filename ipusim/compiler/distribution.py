"""The half of a compilation that concerns several IPUs: its passes, and the checks of its options."""

from __future__ import annotations

from functools import partial

from ipusim.compiler.options import Options
from ipusim.errors import Error
from ipusim.ir import Graph
from ipusim.passes.calls import inline_calls, place_callees
from ipusim.passes.manager import Pass
from ipusim.passes.multi import placement
from ipusim.passes.multi.balance import balance
from ipusim.passes.multi.estimate import Estimator
from ipusim.passes.multi.inter_ipu_copy import inter_ipu_copy
from ipusim.passes.multi.merge_copies import merge_copies
from ipusim.passes.multi.pipeline import pipeline, stage_count
from ipusim.passes.multi.placement import Placement
from ipusim.passes.multi.recompute import Mode, recompute
from ipusim.passes.multi.stages import backward_stages, last_forward_stage, merge_stages
from ipusim.passes.multi.tied import accumulate_tied_gradients
from ipusim.passes.training.loss_scaling import AutomaticScaling
from ipusim.passes.training.ordering import order_updates
from ipusim.target import Target


class Distribution:
    """Every pass is there for any options, and does nothing where they do not call for it."""

    def __init__(self, options: Options, target: Target) -> None:
        self._options, self._target = options, target
        self._automatic_scaling = options.loss_scaling == "auto" or isinstance(
            options.loss_scaling, AutomaticScaling
        )
        self._stage_ipus = _stage_ipus(options)
        self.ipus = int(options.ipus or max(self._stage_ipus, default=0) + 1)
        self.placement: Placement | None = None
        """The split that was given or chosen. None for one IPU, and for the file's own attributes."""
        self.positions: dict[str, int] = {}
        self._by_attributes = False

    def inlining(self) -> Pass:
        return Pass("InlineCalls", self._inline)

    def reading(self) -> Pass:
        """For the graph with its loss, before any node merges."""
        return Pass("ReadPlacement", self._read)

    def placing(self) -> Pass:
        """For the forward graph in its final precision."""
        return Pass("Place", self._place)

    def staging(self) -> Pass:
        """For the graph straight after autodiff."""
        return Pass("BackwardStages", self._stage_gradients)

    def passes(self) -> list[Pass]:
        """For the graph with its optimiser."""
        return [
            Pass("Recompute", self._recompute),
            Pass("AccumulateTiedGradients", self._accumulate_tied, optional=True),
            Pass("InterIpuCopy", self._copy),
            Pass("MergeCopies", self._merge_copies, optional=True),
            Pass("Pipeline", self._pipeline),
        ]

    def estimator(self) -> Estimator:
        options, optimizer = self._options, self._options.optimizer
        moments = optimizer.moments if optimizer else 0
        state = 4 * moments / (options.replicas if options.shard_state else 1)
        held, loaded = (0, state) if options.offload_state else (state, 0)
        accumulator = (
            partial(optimizer.accumulator_type, micro_batches=options.accumulation) if optimizer else None
        )
        return Estimator(self._target, bool(optimizer), bool(options.recompute), held, loaded, accumulator)

    def _inline(self, graph: Graph) -> None:
        """Gradients, precisions and stages are worked out node by node."""
        options = self._options
        if options.optimizer or options.precision or options.pipeline:
            inline_calls(graph)

    def _read(self, graph: Graph) -> None:
        options = self._options
        settings = [node.settings for each in (graph, *graph.subgraphs()) for node in each]
        self._by_attributes = any(each.ipu is not None or each.stage is not None for each in settings)
        if self._stage_ipus or options.ipus == 1:
            self._by_attributes = False
            placement.clear_placement(graph)
        self.positions = placement.node_positions(graph)

    def _place(self, graph: Graph) -> None:
        options = self._options
        if self._by_attributes:
            placement.place_by_attributes(graph, options.pipeline)
        elif options.split:
            self.placement = Placement(tuple(options.split), self._stage_ipus)
        elif self.ipus > 1:
            self.placement = balance(
                graph, self.positions, self.estimator(), self.ipus, self._stage_ipus, options.pipeline
            )
        if self.placement:
            placement.place_by_split(graph, self.placement, self.positions)
        if self.placement or self._by_attributes:
            place_callees(graph)
        nodes = [node for each in (graph, *graph.subgraphs()) for node in each]
        used = {node.settings.ipu or 0 for node in nodes}
        if options.ipus and max(used, default=0) >= options.ipus:
            raise Error(
                f"the file places nodes on IPU {max(used)}, but ipus is {options.ipus}; give ipus="
                f"{max(used) + 1}, or a split of your own"
            )
        self.ipus = max(self.ipus, max(used, default=0) + 1)
        if not options.pipeline:
            for node in nodes if self.placement or self._by_attributes else ():
                placement.put(node, node.settings.ipu, None)
        elif len(used) < 2:
            raise Error(
                "a pipeline needs stages on at least 2 IPUs, but every node is on one; give ipus=2 or more, "
                "or a split"
            )
        else:
            merge_stages(graph)

    def _stage_gradients(self, graph: Graph) -> None:
        options = self._options
        if options.pipeline and options.optimizer:
            backward_stages(graph)

    def _recompute(self, graph: Graph) -> None:
        options = self._options
        default: Mode = "pipeline" if options.pipeline else "standard"
        mode = options.recompute if isinstance(options.recompute, str) else default
        if options.optimizer:
            recompute(graph, mode if options.recompute else None, options.pipeline)

    def _accumulate_tied(self, graph: Graph) -> None:
        if self._options.pipeline and self._options.accumulation > 1:
            kept = [graph.values[name] for name in self._options.returns if name in graph.values]
            accumulate_tied_gradients(graph, kept)

    def _copy(self, graph: Graph) -> None:
        if self._options.pipeline:
            merge_stages(graph)
            self._check_depth(graph)
        if inter_ipu_copy(graph):
            order_updates(graph)

    def _merge_copies(self, graph: Graph) -> None:
        for each in () if self._options.pipeline else (*graph.subgraphs(), graph):
            merge_copies(each)

    def _pipeline(self, graph: Graph) -> None:
        if self._options.pipeline:
            pipeline(graph)

    def _check_depth(self, graph: Graph) -> None:
        options, stages = self._options, stage_count(graph)
        if not options.optimizer:
            if options.iterations < stages:
                raise Error(
                    f"a pipeline of {stages} stages needs at least {stages} batches in flight, but "
                    f"iterations is {options.iterations}; give iterations={stages} or more"
                )
            return
        together = (
            self._automatic_scaling or options.clip_norm is not None or options.optimizer.handling.clip_groups
        )
        may_be_stale = options.accumulation == 1 and not together
        if (options.iterations if may_be_stale and options.stale_weights else options.accumulation) >= stages:
            return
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
    if options.split and not given and options.ipus not in (None, stages):
        raise Error(
            f"split makes {stages} stages, but ipus is {options.ipus}; give ipus={stages}, or the IPU of "
            "each stage in stage_ipus"
        )
    if options.ipus and max(given, default=0) >= options.ipus:
        raise Error(
            f"stage_ipus names IPU {max(given)}, but ipus is {options.ipus}, and they count from 0; "
            f"give ipus={max(given) + 1}"
        )
    return given or tuple(range(stages if options.split else 0))
