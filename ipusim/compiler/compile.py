"""Load a model, run the passes over it, and lower it."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial
from typing import Any

from ipusim.compiler.distribution import Distribution
from ipusim.compiler.examples import open_example, open_model
from ipusim.compiler.executable import Executable
from ipusim.compiler.options import Options
from ipusim.compiler.plan import with_plan
from ipusim.compiler.precision import apply_precision
from ipusim.compiler.signature import Signature
from ipusim.compiler.training import Training
from ipusim.dtypes import FLOAT, HALF
from ipusim.errors import within_memory
from ipusim.examples import Example
from ipusim.ir import Graph
from ipusim.onnx_io import Source, load_model
from ipusim.opx import Defaults, Lowering
from ipusim.opx.program import lower
from ipusim.passes.forward import cleanup_passes
from ipusim.passes.fuse import fuse_elementwise
from ipusim.passes.inplace import inplace_passes
from ipusim.passes.manager import Pass, on_every_graph, run_passes
from ipusim.passes.outline import outline
from ipusim.passes.prune import prune
from ipusim.passes.regions.close import close_regions
from ipusim.passes.regions.hoist import hoist_invariants
from ipusim.passes.regions.trips import assume_trips
from ipusim.passes.rewrite import registered_passes
from ipusim.passes.schedule import schedule
from ipusim.passes.serialize import serialize
from ipusim.passes.uint8_inputs import take_as_uint8, with_random_bytes
from ipusim.profile.collector import collector_paused
from ipusim.target import Target


def compile(model: Source, **options: Any) -> Executable:
    """Compile an ONNX file, an `onnx.ModelProto`, what `torch.onnx.export` returns, or "example:NAME".

    docs/options.md lists the options.
    """
    with collector_paused(), within_memory():
        job = Compilation(model, Options.of(with_plan(options)))
        job.run_passes()
        return job.lower()


class Compilation:
    def __init__(self, model: Source | Example, options: Options) -> None:
        self.model = f"example:{model.graph.name}" if isinstance(model, Example) else open_model(model)
        self.target = Target.load(options.target)
        training, samples = options.optimizer is not None, None
        if example := model if isinstance(model, Example) else open_example(self.model, options):
            self.graph, samples = example.graph, example.sample_inputs
            options = replace(options, loss=options.loss or example.loss)
        else:
            self.graph = load_model(
                self.model, dims=options.dims, shapes=options.shapes, fixed=options.fixed, training=training
            )
        self.options = options
        self.training = Training(options)
        self.distribution = Distribution(options, self.target)
        if options.uint8_inputs:
            samples = with_random_bytes(samples, self.graph, options.uint8_inputs)
        self.signature = Signature(options, samples)

    def passes(self) -> list[Pass]:
        distribution, training = self.distribution, self.training
        return [
            distribution.inlining(),
            Pass("Uint8Inputs", partial(take_as_uint8, names=self.options.uint8_inputs)),
            *training.prepare(),
            Pass("AddAnchors", self._add_anchors),
            distribution.reading(),
            *on_every_graph(*cleanup_passes(), *registered_passes()),
            Pass("SetPrecision", partial(apply_precision, options=self.options, target=self.target)),
            Pass("AssumeTrips", partial(assume_trips, trips=self.options.trips)),
            distribution.placing(),
            Pass("HoistInvariants", hoist_invariants, optional=True),
            Pass("CloseRegions", close_regions),
            *training.passes(after_autodiff=[distribution.staging()]),
            *distribution.passes(),
            Pass(
                "Serialize", partial(serialize, pieces=self.options.serialize, anchored=self.options.returns)
            ),
            Pass("AddLateAnchors", self._add_late_anchors),
            *on_every_graph(
                Pass("FuseElementwise", fuse_elementwise, optional=True),
                Pass("Prune", prune),
                Pass("Schedule", schedule),
            ),
            *inplace_passes(),
            Pass("Outline", outline, optional=True),
        ]

    def run_passes(self, last: str | None = None) -> None:
        checked = bool(os.environ.get("IPUSIM_VERIFY"))
        run_passes(
            self.graph, self.passes(), disabled=self.options.disable_passes, last=last, verify_each=checked
        )

    def lower(self) -> Executable:
        options = self.options
        proportions = options.memory_proportions(self.distribution.ipus)
        defaults = Defaults(HALF if options.partials == "half" else FLOAT, proportions)
        lowered = Lowering(self.target, self.distribution.ipus, options.replicas, defaults, options.io_tiles)
        lower(
            lowered, self.graph, options.returns, options.iterations, options.accumulation, options.pipeline
        )
        lowered.check_streaming_memory()
        return Executable(
            self.model,
            options,
            self.graph,
            lowered,
            self.signature,
            self.training,
            self.distribution.placement,
        )

    def _add_anchors(self, graph: Graph) -> None:
        """Those of the model's own tensors, which the passes must now keep."""
        for name in self.options.returns:
            if name in graph.values:
                graph.outputs.setdefault(name, graph.values[name])
        self.signature.record(graph)

    def _add_late_anchors(self, graph: Graph) -> None:
        """Those of the tensors that training has made."""
        for name in self.options.returns:
            if name not in graph.outputs:
                graph.outputs[name] = graph.value(name)
