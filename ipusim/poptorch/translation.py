"""One call of a PopTorch model as a `Model`: traced by the usual capture, with its loss and its blocks."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn

from ipusim import ops
from ipusim.compiler.model import Model
from ipusim.compiler.modules import from_module
from ipusim.dtypes import FLOAT, is_float
from ipusim.errors import Error, SimulationWarning, listed
from ipusim.ir import PREFIXES, Builder, Graph, Kind, Node, Value
from ipusim.ir.walks import ancestors
from ipusim.passes.multi.placement import put
from ipusim.poptorch import structures
from ipusim.poptorch.arguments import Call
from ipusim.poptorch.control import check_regions_are_closed
from ipusim.poptorch.device import Device
from ipusim.poptorch.strategies import Placer, Strategy
from ipusim.poptorch.trace import Trace
from ipusim.torch_io.capture import capture

OUTPUT, LOSS = "output", "loss"


class Translation:
    """`micro_batches` is how many the arguments hold, along the first axis of each tensor."""

    def __init__(
        self, module: nn.Module, arguments: Call, micro_batches: int, strategy: Strategy, trains: bool
    ) -> None:
        self._module, self._arguments, self._strategy, self._trains = module, arguments, strategy, trains
        self.trace: Trace
        """Of the latest call of `forward`. A capture may make several, which are alike."""
        self.returned: Any = None
        """What `forward` gave. Each of its tensors is the output that has its path under OUTPUT."""
        self.changed_inputs: dict[str, str] = {}
        """For each input that is written in place, the output that holds what it becomes."""
        self.printed: dict[str, str] = {}
        """The titles of the outputs and gradients that are to be printed."""
        first = {
            name: x[: len(x) // micro_batches] if x.dim() else x for name, x in arguments.tensors.items()
        }
        with _with_own_errors():
            captured = capture(module, first, self._forward)
            for name in captured.rebound:
                raise Error(f"forward replaces the buffer {name!r}; write it in place, with copy_")
            with self.trace.running():
                model = from_module(captured)
        model.graph.outputs.pop("", None)
        check_regions_are_closed(model.graph)
        if trains:
            _choose_loss(model.graph, len(self.trace.losses))
        _complete_placement(model.graph)
        # PopTorch's labels may match no class, and its models may have nothing to train.
        self.model: Model = replace(
            model, loss=LOSS if trains else None, writable=True, returns_loss=False, strict=False
        )

    def _forward(self, /, **inputs: Tensor) -> dict[str, Tensor]:
        placer = Placer(self._strategy)
        self.trace = Trace(self._trains, placer, placer.start)
        own = {name: x.clone() for name, x in inputs.items()}
        versions = {name: x._version for name, x in own.items()}
        with self.trace.running(), Device(self.trace):
            returned = self._arguments.passed_to(self._module, own)
        self.returned = _without_objects(returned)
        self.changed_inputs = {
            name: f"changed {name}" for name, x in own.items() if x._version != versions[name]
        }
        printed = {f"printed {index}": each for index, each in enumerate(self.trace.printed)}
        self.printed = {name: each.title for name, each in printed.items()} | {
            PREFIXES[Kind.GRADIENT] + name: f"{each.title} gradient".strip()
            for name, each in printed.items()
            if each.with_gradient
        }
        return {
            **structures.tensors(self.returned, OUTPUT),
            **{output: own[name] for name, output in self.changed_inputs.items()},
            **{output: each.tensor for output, each in printed.items()},
            **{f"{LOSS} {index}": x for index, x in enumerate(self.trace.losses)},
        } or {"": torch.zeros(())}  # a capture needs an output


def _without_objects(returned: Any) -> Any:
    """One that we cannot look into, such as a Hugging Face cache, may hold tensors of the trace."""
    plain = Tensor | int | float | str | Enum | torch.dtype | None
    objects = {path: x for path, x in structures.leaves(returned, OUTPUT) if not isinstance(x, plain)}
    for path, x in objects.items():
        message = f"{path} comes back as None; to get it, give {type(x).__name__} to registerCustomArgParser"
        warnings.warn(message, SimulationWarning, stacklevel=1)
    return structures.replaced(returned, OUTPUT, dict.fromkeys(objects))


@contextmanager
def _with_own_errors() -> Iterator[None]:
    """A script may catch what its `forward` raises. PyTorch's tracing raises RuntimeError."""
    try:
        yield
    except Error as error:
        if isinstance(cause := error.__cause__, AssertionError | TypeError | ValueError):
            cause.args = tuple(x.replace("FakeTensor", "Tensor") if type(x) is str else x for x in cause.args)
            raise cause from None
        raise


def _choose_loss(graph: Graph, count: int) -> None:
    """The loss is the marked tensor that feeds no other. Those that the outputs depend on come first."""
    marks = list(dict.fromkeys(graph.outputs.pop(f"{LOSS} {index}") for index in range(count)))
    live = _behind(graph.outputs.values())
    marks = [x for x in marks if x in live] or marks
    feeding = _behind(x for mark in marks if mark.producer for x in mark.producer.inputs)
    match [x for x in marks if x not in feeding]:
        case []:
            raise Error("Couldn't find a loss in graph: use one of torch's losses, or identity_loss")
        case [loss]:
            b = Builder(graph).like(loss.producer, LOSS) if loss.producer else Builder(graph, LOSS)
            if not is_float(loss.dtype):
                loss = b(ops.Cast(FLOAT), loss)
            if loss.type.size != 1:  # a gradient of ones
                loss = b(ops.ReduceSum(tuple(range(loss.type.rank))), loss)
            graph.outputs[LOSS] = loss
        case several:
            names = listed(repr(x.name) for x in several)
            raise Error(
                f"Multiple independent losses found in graph: {names}; give their sum to identity_loss"
            )


def _behind(values: Iterable[Value]) -> set[Value]:
    """Themselves, and all that they are computed from."""
    found = set(values)
    return found.union(x for node in ancestors(found, lambda _: False) for x in node.inputs)


def _complete_placement(graph: Graph) -> None:
    """A node that the capture added goes with the last of its operands, or else with its first reader."""

    def placed(nodes: Iterable[Node]) -> list[tuple[int, int]]:
        return [(each.settings.stage or 0, ipu) for each in nodes if (ipu := each.settings.ipu) is not None]

    for node in graph.sorted():
        if node.settings.ipu is None and (earlier := placed(node.predecessors())):
            put(node, *reversed(max(earlier)))
    anywhere = min(placed(graph), default=(0, 0))
    for node in reversed(graph.sorted()):
        if node.settings.ipu is None:
            put(node, *reversed(min(placed(node.successors()), default=anywhere)))
