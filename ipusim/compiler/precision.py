"""What the options `precision`, `keep_float` and `overflow` do to a forward graph."""

from ipusim.compiler.options import Options
from ipusim.errors import Error, unknown
from ipusim.ir import Graph, Node
from ipusim.ops.scopes import End, enclosing, scope_of
from ipusim.passes.globs import matches_node
from ipusim.passes.narrowing import check_wide_constants
from ipusim.passes.precision import protect_half, set_precision, use_fp8
from ipusim.target import Target


def apply_precision(graph: Graph, options: Options, target: Target) -> None:
    if options.precision == "fp8" and not target.amp_units_fp8:
        raise Error(f"precision fp8 needs FP8 arithmetic, which {target.name} lacks; use the target c600")
    kept: set[Node] = set()
    for glob in options.keep_float:
        if not (found := [node for node in graph if matches_node(node, glob)]):
            raise unknown("node for keep_float", glob, (node.name for node in graph))
        kept.update(found)
    regions = {scope for node in kept if isinstance(node.op, End) for scope in node.op.scopes}
    kept.update(node for node in graph if not regions.isdisjoint(enclosing(scope_of(node))))
    if options.precision:
        set_precision(graph, "float" if options.precision == "float" else "half", kept)
    else:
        protect_half(graph, has_infinity=options.overflow == "inf")
    if options.precision == "fp8":
        use_fp8(graph, kept)
    check_wide_constants(graph)
