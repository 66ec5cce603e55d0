"""Run a module's `forward` once, on fake tensors, and keep its graph."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stderr, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from io import StringIO
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import ExportedProgram
from torch.fx import traceback
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    PendingUnbackedSymbolNotFound,
    ShapeEnv,
)

from ipusim.errors import Error
from ipusim.torch_io.arguments import Arguments, named_outputs
from ipusim.torch_io.attributes import Attributes
from ipusim.torch_io.autograd import GradientWatch
from ipusim.torch_io.host_draws import Watch, without_draws
from ipusim.torch_io.places import line_of_error
from ipusim.torch_io.second_call import EARLIER, computes_alike
from ipusim.torch_io.stand_ins import standing_in
from ipusim.torch_io.tracing import first_line, quietly

SETTING = "ipusim.setting."  # and a field of `Settings`, among a node's annotations
HELD = "held."  # leads the paths of a captured module's parts


@dataclass(frozen=True)
class Capture:
    source: nn.Module | ExportedProgram
    program: ExportedProgram
    """As `torch.export` gives it: with composite and in-place operators."""
    arguments: Arguments
    outputs: list[str]
    """The names of the tensors that it returns."""
    rebound: list[str]
    """The buffers that it assigns to, whose new values the program returns after those."""
    untrainable: list[str]
    """What the module does that training could not honour."""

    def path(self, in_program: str | None) -> str:
        """Of a tensor or a module, as the source has it."""
        path = in_program or ""
        return path if isinstance(self.source, ExportedProgram) else f"{path}.".removeprefix(HELD)[:-1]

    @cached_property
    def modules(self) -> set[str]:
        if isinstance(self.source, ExportedProgram):
            return {entry.fqn for entry in self.source.module_call_graph}
        return {path for path, _ in self.source.named_modules(remove_duplicate=False)}


def settings(**changes: Any) -> AbstractContextManager[None]:
    """The operators that `forward` calls within this get these fields of `ir.Settings`."""
    context: AbstractContextManager[None] = traceback.annotate({SETTING + k: x for k, x in changes.items()})
    return context


def capture(
    source: nn.Module | ExportedProgram, inputs: object, forward: Callable[..., Any] | None = None
) -> Capture:
    """`forward` is called in place of the module, if it is given. The module is left as it was."""
    if isinstance(source, ExportedProgram):
        return _of_program(source, inputs)
    if any(isinstance(part, torch.jit.ScriptModule) for part in source.modules()):
        raise Error("TorchScript cannot be captured; give the module that it was made from")
    if inputs is None:
        raise Error("a module needs inputs: one micro-batch, as a dict by forward's parameters or a tuple")
    return without_draws(partial(_of_module, source, inputs, forward))


def _of_module(
    source: nn.Module, inputs: object, forward: Callable[..., Any] | None, no_draws: Watch
) -> Capture:
    arguments = Arguments.of(forward or source.forward, inputs)
    attributes, watch = Attributes(source), GradientWatch(source)
    outputs: list[str] = []

    def call(tensors: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        args, kwargs = arguments.taking(tensors)
        return named_outputs((forward or source)(*args, **kwargs))

    def flat(*tensors: torch.Tensor) -> list[torch.Tensor]:
        with no_draws(), attributes.watching(), watch.watching(), standing_in():
            results = call(tensors)
        outputs[:] = results
        return [*results.values(), *attributes.rebound.values()]

    def twice(*tensors: torch.Tensor) -> list[torch.Tensor]:
        with GradientWatch(source).watching(), standing_in():
            with traceback.annotate({EARLIER: True}), attributes.rebinding_undone():
                call(tensors[len(arguments.tensors) :])
            return [*call(tensors).values(), *(source.get_buffer(path) for path in attributes.rebound)]

    def exported(function: Callable[..., list[torch.Tensor]], calls: int = 1) -> ExportedProgram:
        with _exporting() as examples, attributes.restored():
            attributes.replace_tensors(lambda x: examples(x) if x.is_meta else x)
            tensors = tuple(examples(x.detach()) for x in [*arguments.tensors.values()] * calls)
            # Without any argument, `torch.export` puts the constants in the wrong place.
            return torch.export.export(_Holder(source, function), tensors or (None,), strict=False)

    def is_harmless() -> bool:
        with suppress(Error):  # if only the second call fails, it differs
            return computes_alike(program, exported(twice, calls=2))
        return False

    program = exported(flat)
    attributes.check_changes(program, is_harmless)
    return Capture(source, program, arguments, outputs, list(attributes.rebound), watch.obstacles)


class _Holder(nn.Module):
    """`torch.export` is particular about what goes in and out, so it sees only tensors."""

    def __init__(self, held: nn.Module, flat: Callable[..., list[torch.Tensor]]) -> None:
        super().__init__()
        self.held, self._flat = held, flat

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        return self._flat(*tensors)


def _of_program(source: ExportedProgram, inputs: object) -> Capture:
    """One that has dynamic shapes, or is given inputs, is exported again with static ones.

    It trains as its own `module()` would. The export has left no trace of `inference_mode`, a hook, a change
    of `requires_grad` within `forward` or an assignment to a submodule's buffer, nor of a `no_grad` inside an
    autocast or after `run_decompositions()`.
    """
    program = source
    if inputs is not None or source.range_constraints:
        if inputs is None and source.example_inputs is None:
            raise Error("this program has dynamic shapes, so it needs inputs")
        args, kwargs = Arguments.of_program(source, inputs).given
        with _exporting() as examples:
            args, kwargs = torch.utils._pytree.tree_map_only(torch.Tensor, examples, (args, kwargs))
            program = torch.export.export(source.module(), args, kwargs, strict=False)
    returned = program.graph.output_node().args[0][-program.call_spec.out_spec.num_leaves :]
    leaves = [y.meta["val"] if isinstance(y, torch.fx.Node) else y for y in returned]
    outputs = named_outputs(program.call_spec.out_spec.unflatten(leaves))
    return Capture(source, program, Arguments.of_program(source, inputs), list(outputs), [], [])


@contextmanager
def _exporting() -> Iterator[Callable[[torch.Tensor], torch.Tensor]]:
    """Set PyTorch up for an export, and turn its errors into refusals.

    It yields a function that makes a fake CPU tensor like a given one. Each fake has its own storage, since
    the export would take two that shared it for one input.
    """
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), export=True)

    def example(x: torch.Tensor) -> torch.Tensor:
        with mode:
            fake = torch.empty(x.shape, dtype=x.dtype, device="cpu")
            return nn.Parameter(fake, x.requires_grad) if isinstance(x, nn.Parameter) else fake

    try:
        with (
            quietly(),
            redirect_stderr(StringIO()),  # it prints the graph so far when it fails
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.random.fork_rng(devices=[]),
            traceback.preserve_node_meta(),
            patch.object(torch.distributions.Distribution, "_validate_args", False),  # that reads values
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "The tensor attribute")  # `Attributes` knows which matter
            yield example
    except Error:
        raise
    except (GuardOnDataDependentSymNode, PendingUnbackedSymbolNotFound) as error:
        raise Error(
            f"{line_of_error(error)}Python reads a tensor's value here, which only a run would know; "
            "decide with torch.where, torch.cond or torch.while_loop, and slice with a tensor of indices"
        ) from error
    except Exception as error:  # the module's own, or PyTorch's
        raise not_captured(error) from error


def not_captured(error: Exception) -> Error:
    cause = first_line(error).replace(f" {HELD}", " ")
    return Error(f"{line_of_error(error)}the module cannot be captured: {cause}")
