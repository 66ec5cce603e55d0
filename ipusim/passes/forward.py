"""The passes that tidy a graph as it comes from an exporter, or from autodiff."""

from ipusim.passes.fold import fold_constants
from ipusim.passes.manager import Pass
from ipusim.passes.prune import prune
from ipusim.passes.recognize import recognize
from ipusim.passes.simplify import merge_common_subexpressions, simplify


def cleanup_passes() -> list[Pass]:
    """What is to be trained must already be a variable, and what is to be returned an output."""
    return [
        Pass("ConstantFolding", fold_constants),
        Pass("Simplify", simplify, optional=True),
        Pass("ConstantFolding", fold_constants),  # of what Simplify took out from under a broadcast
        Pass("MergeCommonSubexpressions", merge_common_subexpressions, optional=True),
        Pass("Recognize", recognize, optional=True),
        Pass("Prune", prune),
    ]
