"""A compiled PopTorch model, which takes and returns its micro-batches joined along the first axis."""

from __future__ import annotations

import glob
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor, nn

from ipusim.compiler import compile
from ipusim.dtypes import DOUBLE, FLOAT, INT32, INT64, Array
from ipusim.errors import Error, listed, unknown
from ipusim.ir import PREFIXES, Kind
from ipusim.opx.anchors import Returned
from ipusim.passes.multi.pipeline import stage_count
from ipusim.passes.multi.placement import computes
from ipusim.popart.enums import SyntheticDataMode
from ipusim.popart.translation import synthesize_inputs
from ipusim.poptorch import structures
from ipusim.poptorch.arguments import Call
from ipusim.poptorch.enums import OutputMode
from ipusim.poptorch.keywords import compile_keywords, traps
from ipusim.poptorch.optimizer_device import DeviceOptimizer
from ipusim.poptorch.options import Options
from ipusim.poptorch.timing import Timing
from ipusim.poptorch.translation import LOSS, OUTPUT, Translation
from ipusim.torch_io.tensors import to_array, to_tensor

_NARROW = {INT64: INT32, DOUBLE: FLOAT}  # the IPU has no 64-bit types
_SETTERS = {
    "accumulation": "Training.gradientAccumulation",
    "iterations": "deviceIterations",
    "io_tiles": "TensorLocations.numIOTiles",
    "memory_proportion": "setAvailableMemoryProportion",
    "pipeline off": "ShardedExecution",
    "stage_ipus": "the ipu_id of each block, under AutoStage.AutoIncrement",
    "stale_weights": "not available",
    "separate_accumulator": "the opposite of SGD's use_combined_accum",
    "shard_state": "useReplicatedTensorSharding",
}


class Program:
    def __init__(
        self, module: nn.Module, arguments: Call, options: Options, optimizer: DeviceOptimizer | None
    ) -> None:
        _check_batches(arguments.tensors, options)
        self._options, self._trains, self._form = options, bool(optimizer), arguments.form()
        self._translation = translation = Translation(
            module, arguments, options.micro_batches, options._execution_strategy, self._trains
        )
        self.model = model = translation.model
        self._check_buffers()
        if options.synthetic_data:
            synthesize_inputs(model.graph, SyntheticDataMode.RandomNormal)
        keywords = self._keywords()
        if optimizer:
            assert model.module
            keywords |= optimizer.keywords({name: model.module.tensors[name] for name in model.parameters})
        self._is_pipelined: bool = keywords["pipeline"]
        with _naming_setters():
            self.executable = compile(model, **keywords)
        self.executable.program.traps = traps(options)
        self._results: dict[str, Tensor] = {}  # of the last run

    def run(self, arguments: Call) -> Any:
        self._form.check(arguments.form())
        inputs, given = self.executable.inputs, arguments.tensors
        results = self.executable.run(
            {name: _fed(given[name]).reshape(x.shape) for name, x in inputs.items()}
        )
        self._print(results)
        self._results = {name: self._joined(name, y) for name, y in results.items()}
        for name, output in self._translation.changed_inputs.items():
            given[name].detach().copy_(to_tensor(results[output].reshape(given[name].shape)))
        return structures.replaced(self._translation.returned, OUTPUT, self._results)

    def anchored(self, name: str) -> Tensor:
        if not self._results:
            raise Error("call the model before asking for an anchored tensor")
        return self._results[self._tensor(name)]

    def timing(self) -> Timing:
        stages = stage_count(self.executable.graph) if self._is_pipelined else 1
        each = self._options.micro_batches // self._options.replication_factor
        return Timing.of(self.executable.profile(), each, stages)

    def counters(self) -> dict[str, list[list[float]]]:
        timing, options = self.timing(), self._options
        replicas, outputs = options.replication_factor, structures.tensors(self._translation.returned)
        starts = np.arange(options.micro_batches // replicas) * timing.period
        every = options.micro_batches // self._output_transfers()
        inward = starts.repeat(replicas)
        outward = starts[every - 1 :: every].repeat(replicas) + timing.round_trip
        return {
            "input": [inward.tolist() for _ in self.executable.inputs],
            "input_complete": [(inward + timing.to_device).tolist() for _ in self.executable.inputs],
            "output": [(outward - timing.to_host).tolist() for _ in outputs],
            "output_complete": [outward.tolist() for _ in outputs],
        }

    def _keywords(self) -> dict[str, Any]:
        options, graph, trace = self._options, self.model.graph, self._translation.trace
        ipus = 1 + max((node.settings.ipu or 0 for node in graph), default=0)
        is_spread = len({node.settings.ipu for node in graph if computes(node)}) > 1
        pipeline = is_spread and options._execution_strategy.is_pipelined
        keywords = {"ipus": ipus, "pipeline": pipeline, "recompute": self._trains and pipeline and "pipeline"}
        keywords |= compile_keywords(options, ipus, self._trains)
        if keywords["recompute"] == "pipeline" and not pipeline:  # a script may set it for any number of IPUs
            keywords["recompute"] = False
        if trace.overlaps_io and not keywords["io_tiles"]:
            raise Error(
                "overlapped inputs and outputs need I/O tiles; call options.TensorLocations.numIOTiles"
            )
        anchors = self._anchors()
        if self._trains and pipeline:  # it turns at the loss, so that must not be pruned
            anchors.setdefault(LOSS, "final")
        return keywords | {
            "anchors": anchors,
            "checkpoints": list(map(glob.escape, trace.checkpoints)) if keywords["recompute"] else [],
            "serialize": {glob.escape(name): pieces for name, pieces in trace.serialize.items()},
        }

    def _anchors(self) -> dict[str, Returned]:
        translation = self._translation
        anchors = dict.fromkeys(structures.tensors(translation.returned, OUTPUT), self._returned())
        if self._options.synthetic_data:  # the host hears only of the last micro-batch
            anchors = dict.fromkeys(anchors, "final")
        anchors |= dict.fromkeys([*translation.changed_inputs.values(), *translation.printed], "all")
        for name, mode, period in self._options.anchored_tensors.values():
            if anchors.setdefault(self._tensor(name), returned := self._returned(mode, period)) != returned:
                raise Error(f"the tensor {name!r} is anchored with two output modes; choose one")
        return anchors

    def _tensor(self, anchored: str) -> str:
        """The loss scale in use is the gradient that the backward pass starts from."""
        if anchored == "finalLossScale" and self._trains:
            return PREFIXES[Kind.GRADIENT] + self.model.graph.outputs[LOSS].name
        return anchored

    def _returned(self, mode: OutputMode = OutputMode.Default, period: int = 1) -> Returned:
        if mode is OutputMode.Default:
            mode, period = self._options.output_mode, self._options.output_return_period
        ways: dict[OutputMode, Returned] = {
            OutputMode.All: "all",
            OutputMode.Final: "final",
            OutputMode.Sum: "sum",
        }
        return ways.get(mode, period)

    def _joined(self, name: str, array: Array) -> Tensor:
        """Scalars become a vector if there are several."""
        shape = self.executable.graph.outputs[name].shape
        if self._options.synthetic_data and name.startswith(OUTPUT):
            copies = self._output_transfers() // self._options.replication_factor
            array = np.broadcast_to(array, (copies, *array.shape))
        count = math.prod(array.shape[: array.ndim - len(shape)])
        joined = (count * shape[0], *shape[1:]) if shape else (count,) * (count > 1)
        return to_tensor(array.reshape(joined).astype(_NARROW.get(array.dtype, array.dtype), copy=False))

    def _output_transfers(self) -> int:
        """How many micro-batches of each output come back from one call."""
        if (returned := self._returned()) in ("final", "sum"):
            return self._options.replication_factor
        return self._options.micro_batches // (1 if returned == "all" else int(returned))

    def _print(self, results: Mapping[str, Array]) -> None:
        for name, title in self._translation.printed.items():
            shape = self.executable.graph.outputs[name].shape
            for each in results[name].reshape(self._options.micro_batches, *shape):
                print(f"{title}: {each}" if title else each)

    def _check_buffers(self) -> None:
        options, model = self._options, self.model
        for name in set(options.updatable_named_buffers).difference(model.buffers):
            raise unknown("buffer in updatableNamedBuffers", name, model.buffers)
        if model.state and options.replication_factor > 1 and options.broadcast_buffers:
            raise Error(
                f"the model writes to {listed(model.state, 3)}, and replicas do not share their buffers; "
                "call options.broadcastBuffers(False) to let each keep its own"
            )


@contextmanager
def _naming_setters() -> Iterator[None]:
    """The compiler's refusals are in terms of its own options."""
    try:
        yield
    except Error as error:
        if named := [f"{name} is {setter}" for name, setter in _SETTERS.items() if name in str(error)]:
            error.args = (f"{error}. In PopTorch, {'; '.join(named)}",)
        raise


def _fed(x: Tensor) -> Array:
    """A double loses its precision on the way in."""
    array = to_array(x)
    return array.astype(FLOAT) if array.dtype == DOUBLE else array


def _check_batches(tensors: Mapping[str, Tensor], options: Options) -> None:
    count = options.micro_batches
    for name, x in tensors.items():
        if count > 1 and (not x.dim() or len(x) % count):
            raise AssertionError(
                f"Invalid batch dimension: {name} has the shape {list(x.shape)}, but its first axis must "
                f"divide into {options.device_iterations} iterations x {options.replication_factor} replicas "
                f"x {options.Training.gradient_accumulation} accumulated"
            )
