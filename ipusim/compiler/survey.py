"""What a model's forward graph leaves open, noted before placement, so that advice is valid for it."""

from __future__ import annotations

from dataclasses import dataclass, field

from ipusim import ops
from ipusim.compiler.distribution import Partition
from ipusim.compiler.pieces import Pieces
from ipusim.dtypes import BFLOAT16, device_bytes, is_float
from ipusim.ir import Graph, Value
from ipusim.origin import Origin
from ipusim.passes.multi.chain import Chain
from ipusim.passes.projected_loss import projections
from ipusim.passes.serialize import extent

PIECES = 8  # that advice gives a serialised op
_IMAGE_RANK, _MOST_CHANNELS = 4, 4


@dataclass
class Survey:
    """A graph's facts, from the pass of this name on."""

    pieces: Pieces = field(init=False)
    can_pipeline: bool = False  # at any of its cuts
    marks_recomputation: bool = False  # which rules out the option
    can_narrow: bool = False  # most of its floating-point bytes are float or bfloat16
    images: list[str] = field(default_factory=list)  # the inputs that could be fed as bytes
    can_offload: bool = False  # what depends on the inputs reads a stored tensor
    can_quantize: bool = False  # some matmul reads a stored matrix
    projections: list[Origin] = field(default_factory=list)  # the matmuls that make a cross-entropy's logits
    long_enough: set[str] = field(default_factory=set)  # the matmuls and gathers that can run in PIECES


def survey(graph: Graph, pipelined: bool) -> None:
    """Note where the model can be split, and which options have something to work on. It changes nothing."""
    facts, positions = graph.facts(Survey), graph.facts(Partition).positions
    facts.pieces = Pieces(chain := Chain(graph, positions, pipelined=pipelined))
    facts.marks_recomputation = any(node.settings.recompute for node in graph)
    has_state = any(x.is_state for x in graph.values.values())
    is_cut_freely = pipelined or not has_state or Chain(graph, positions, pipelined=True).names == chain.names
    facts.can_pipeline = is_cut_freely and not facts.marks_recomputation and len(graph.programs) == 1

    floats = [x for x in graph.values.values() if is_float(x.dtype)]
    wide = [x for x in floats if device_bytes(x.dtype) > 2 or x.dtype == BFLOAT16]
    facts.can_narrow = 2 * sum(x.type.size for x in wide) > sum(x.type.size for x in floats)
    facts.images = [x.name for x in graph.inputs if _is_image(x) and not graph.is_output(x)]
    facts.can_offload = any(x.type.size > 1 and not (x.is_state or graph.is_output(x)) for x in chain.readers)
    matrices = (readers for x, readers in chain.readers.items() if x.type.rank > 1 and x.initializer)
    products = ops.MatMul | ops.QuantizedMatMul
    facts.can_quantize = any(isinstance(node.op, products) for readers in matrices for node in readers)
    facts.projections = [node.origin for node in projections(graph)]
    facts.long_enough = {name for x in chain.streamed if extent(x) >= PIECES for name in x.origin.sources}


def _is_image(x: Value) -> bool:
    """With its channels first or last."""
    return is_float(x.dtype) and x.type.rank == _IMAGE_RANK and min(x.shape[1], x.shape[-1]) <= _MOST_CHANNELS
