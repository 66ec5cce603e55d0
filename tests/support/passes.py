"""Stretches of the compiler's own list of passes, for graphs built by hand."""

from ipusim.compiler.model import Model
from ipusim.compiler.options import Options
from ipusim.compiler.passes import built_in_passes
from ipusim.passes.manager import PassRunner
from ipusim.target import Target


def run_stretch(graph, first, last, disabled=(), options=None, model=None):
    """From the pass named `first` to the next one named `last`, verifying the graph after each."""
    options = options or Options()
    passes = built_in_passes(model or Model(graph), options, Target.load(options.target))
    start = [each.name for each in passes].index(first)
    PassRunner(graph, passes[start:], disabled, verify_each=True).run(last)
