"""Every pass, in order. docs/reference/options.md says what each does."""

from ipusim.compiler import distribution, offloading, optimizing, signature, state, training
from ipusim.compiler.model import Model
from ipusim.compiler.options import Options
from ipusim.compiler.precision import apply_precision
from ipusim.compiler.programs import check_programs
from ipusim.compiler.survey import survey
from ipusim.passes.calls import inline_calls
from ipusim.passes.few_rows import arrange_few_rows
from ipusim.passes.fold import fold_constants
from ipusim.passes.fuse import fuse_elementwise
from ipusim.passes.inplace.in_place import in_place
from ipusim.passes.inplace.update_priorities import update_inplace_priorities_for_ipu
from ipusim.passes.manager import Pass
from ipusim.passes.multi.merge_copies import merge_copies
from ipusim.passes.multi.narrow_stashes import narrow_stashes
from ipusim.passes.multi.pipeline import pipeline
from ipusim.passes.multi.recompute import mark_checkpoints
from ipusim.passes.multi.stages import backward_stages
from ipusim.passes.multi.tied import accumulate_tied_gradients
from ipusim.passes.outline import outline
from ipusim.passes.parallel.shard import check_anchors, shard
from ipusim.passes.projected_loss import project_losses
from ipusim.passes.prune import prune
from ipusim.passes.quantize import note_parameters, quantize_weights
from ipusim.passes.recognize import recognize
from ipusim.passes.regions.close import close_regions
from ipusim.passes.regions.divide import divide_branches
from ipusim.passes.regions.hoist import hoist_invariants
from ipusim.passes.regions.trips import assume_trips
from ipusim.passes.schedule import schedule
from ipusim.passes.serialize import serialize
from ipusim.passes.shared_norms import share_batch_norms
from ipusim.passes.simplify import merge_common_subexpressions, simplify
from ipusim.passes.training.buckets import merge_collectives
from ipusim.passes.training.overlap import overlap_updates
from ipusim.passes.training.random_setup import set_up_randomness
from ipusim.passes.training.softmax_grad_direct import nlll_with_softmax_grad_direct, softmax_grad_direct
from ipusim.passes.uint8_inputs import take_as_uint8
from ipusim.target import Target


def built_in_passes(model: Model, o: Options, target: Target) -> list[Pass]:
    """Each function gets the graph and the arguments that follow it, and leaves its results in the graph."""
    trains = o.optimizer is not None
    has_programs = len(model.graph.programs) > 1
    has_state = bool(model.state or o.state) or has_programs
    sums_stages = o.pipeline and o.accumulation > 1
    is_offloaded = o.offload_weights or o.offload_state
    divides = o.tensor_parallel > 1
    takes_turns, prefetches = o.offload_weights and not o.pipeline, o.offload_weights and o.io_tiles > 0
    inlines = trains or has_state or bool(o.precision) or o.pipeline or o.offload_weights or divides
    return [
        # What is fed, minimised, trained and returned, before anything folds
        Pass("InlineCalls", inline_calls, when=inlines),
        Pass("CheckPrograms", check_programs, o, when=has_programs),
        Pass("Uint8Inputs", take_as_uint8, o.uint8_inputs),
        Pass("ShareBatchNorms", share_batch_norms, o.norm_replicas, when=o.norm_replicas > 1),
        Pass("DeclareState", state.declare_state, model, o),
        Pass("AddLoss", training.add_loss, model, o),
        Pass("SelectWeights", training.select_weights, model, o),
        Pass("AddAnchors", signature.add_anchors, o.returns, o.dropped_outputs),
        Pass("ReadPlacement", distribution.read_placement, model, o),
        Pass("NoteParameters", note_parameters, when=bool(o.weight_bits)),
        # The forward graph
        Pass("ConstantFolding", fold_constants, everywhere=True),
        Pass("Simplify", simplify, everywhere=True, optional=True),
        Pass("ConstantFolding", fold_constants, everywhere=True),  # what Simplify took from under a broadcast
        Pass("MergeCommonSubexpressions", merge_common_subexpressions, everywhere=True, optional=True),
        Pass("Recognize", recognize, everywhere=True, optional=True),
        Pass("Prune", prune, everywhere=True),
        Pass("SetPrecision", apply_precision, o, target),
        Pass("QuantizeWeights", quantize_weights, o.weight_bits, trains),
        Pass("AssumeTrips", assume_trips, o.trips),
        Pass("Survey", survey, o.pipeline),
        Pass("Place", distribution.place, o, target),
        Pass("MarkCheckpoints", mark_checkpoints, o.checkpoints, when=bool(o.checkpoints)),
        Pass("DivideBranches", divide_branches),
        Pass("HoistInvariants", hoist_invariants, optional=True),
        Pass("CloseRegions", close_regions),
        Pass("RandomSetup", set_up_randomness, o.seed),
        Pass(
            "ProjectLosses",
            project_losses,
            o.serialize,
            when=bool(o.serialize) and not divides,
            everywhere=True,
            optional=True,
        ),
        # Gradients and updates
        Pass("Autodiff", training.autodiff, model, o),
        Pass("BackwardStages", backward_stages, when=trains and o.pipeline),
        Pass("SoftmaxGradDirect", softmax_grad_direct, optional=True),
        Pass("NlllWithSoftmaxGradDirect", nlll_with_softmax_grad_direct, optional=True),
        Pass("AutomaticLossScale", optimizing.scale_loss, o),
        Pass("ClipWeightGradientsByNorm", optimizing.clip, o),
        *optimizing.DECOMPOSITIONS,  # SGD0Decompose and its like
        Pass("TensorParallel", shard, o.tensor_parallel, o.returns, when=divides),
        Pass("ShardState", optimizing.shard, o),
        Pass("OffloadState", optimizing.offload, o),
        Pass("OffloadWeights", offloading.offload_weights, o, target, when=o.offload_weights),
        Pass("AttentionInPieces", distribution.divide_attention, o, target, optional=True),
        Pass("UpdateOrdering", training.finish_updates),
        # Memory, and several IPUs
        Pass("Recompute", distribution.recompute_as_asked, o, when=trains),
        Pass(
            "AccumulateTiedGradients", accumulate_tied_gradients, o.returns, when=sums_stages, optional=True
        ),
        Pass("InterIpuCopy", distribution.copy_between_ipus, o),
        Pass("MergeCopies", merge_copies, when=not o.pipeline, everywhere=True, optional=True),
        Pass("Pipeline", pipeline, when=o.pipeline),
        Pass("NarrowStashes", narrow_stashes, o.stash_dtype, when=bool(o.stash_precision)),
        Pass("Serialize", serialize, o.serialize, o.returns),
        Pass("AddLateAnchors", signature.add_late_anchors, o.returns),
        Pass("CheckShardedAnchors", check_anchors, o.returns, when=divides),
        # The order in which nodes run, and where they write
        Pass("FuseElementwise", fuse_elementwise, everywhere=True, optional=True),
        Pass("Prune", prune, everywhere=True),
        Pass("FewRows", arrange_few_rows, when=has_state and not trains, everywhere=True, optional=True),
        Pass("Schedule", schedule, everywhere=True),
        Pass(
            "UpdateInplacePrioritiesForIpu", update_inplace_priorities_for_ipu, everywhere=True, optional=True
        ),
        Pass("InPlace", in_place, optional=True),
        Pass("OverlapUpdates", overlap_updates, when=trains, optional=True),
        Pass("MergeCollectives", merge_collectives, target, when=o.replicas > 1, optional=True),
        Pass("RemoteTransfers", offloading.transfers, o, target, when=is_offloaded),
        Pass("ShareLoads", offloading.share, o, target, when=takes_turns, optional=True),
        Pass("Prefetch", offloading.prefetch, o, target, when=prefetches, optional=True),
        Pass("Outline", outline, optional=True),
    ]
