"""Load a model, run the passes over it, and lower it."""

from __future__ import annotations

import os
from typing import Any

from ipusim.compiler.distribution import Partition, memory_proportions
from ipusim.compiler.executable import Executable
from ipusim.compiler.options import Options
from ipusim.compiler.passes import built_in_passes
from ipusim.compiler.plan import with_plan
from ipusim.compiler.sources import Given, load, open_model
from ipusim.dtypes import FLOAT, HALF
from ipusim.errors import within_memory
from ipusim.opx import Defaults, Lowering
from ipusim.opx.program import lower
from ipusim.passes.manager import PassRunner
from ipusim.passes.registry import with_registered
from ipusim.profile.collector import collector_paused
from ipusim.target import Target


def compile(model: Given, inputs: object = None, **options: Any) -> Executable:
    """Compile a PyTorch module, "hf:NAME", an ONNX file or `ModelProto`, "example:NAME", or a `Model`.

    A module needs `inputs`, one micro-batch. docs/reference/options.md lists the options.
    """
    with collector_paused(), within_memory():
        checked = Options.of(with_plan(options))
        return Compilation(open_model(model, inputs), checked).lower()


class Compilation:
    """`compile` in steps, between which the caller may look at the graph, or change it."""

    def __init__(self, source: Given, options: Options) -> None:
        self.options = options
        self.target = Target.load(options.target)
        self.model = load(source, options)
        self.graph = self.model.graph
        self.passes = with_registered(built_in_passes(self.model, options, self.target))
        checked = bool(os.environ.get("IPUSIM_VERIFY"))
        self._runner = PassRunner(self.graph, self.passes, options.disable_passes, verify_each=checked)

    def run_passes(self, last: str | None = None) -> None:
        """Go on to the end, or until the next pass of this name has run."""
        self._runner.run(last)

    def lower(self) -> Executable:
        """After the passes that have yet to run."""
        self.run_passes()
        options, ipus = self.options, self.graph.facts(Partition).ipus
        partials = HALF if options.partials == "half" else FLOAT
        defaults = Defaults(partials, memory_proportions(self.graph, options, self.target))
        lowered = Lowering(
            self.target,
            ipus,
            options.replicas,
            defaults,
            options.io_tiles,
            options.prefetch,
            options.tensor_parallel,
        )
        lower(
            lowered, self.graph, options.returns, options.iterations, options.accumulation, options.pipeline
        )
        lowered.check_streaming_memory()
        return Executable(self.model, options, lowered)
