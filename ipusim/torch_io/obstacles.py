"""What a captured program does that training could not honour. Each is a phrase for a refusal."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from ipusim.torch_io.autograd import BACKWARD
from ipusim.torch_io.places import frames_of, line_of
from ipusim.torch_io.registry import aten


def unseen_writes(program: ExportedProgram) -> Iterator[str]:
    """Writes through a `detach` to a tensor that needs a gradient, which autograd would not notice."""
    parameters = program.graph_signature.inputs_to_parameters
    needing = {
        node
        for node in program.graph.find_nodes(op="placeholder")
        if node.name in parameters and program.state_dict[parameters[node.name]].requires_grad
    }
    bases: dict[fx.Node, fx.Node] = {}
    for node in program.graph.nodes:
        first, schema = next(iter(node.all_input_nodes), node), getattr(node.target, "_schema", None)
        alias = schema.arguments[0].alias_info if schema and schema.arguments else None
        if alias and storage_of(node) == storage_of(first):
            bases[node] = bases.get(first, first)
        if alias and alias.is_write and first not in needing and bases.get(first) in needing:
            yield f"{line_of(node) or 'forward'} changes a tensor that needs a gradient, unseen by autograd"
        flows = node.target is not aten.detach.default and any(x.is_floating_point() for x in _tensors(node))
        if flows and not needing.isdisjoint(node.all_input_nodes):
            needing.add(node)


def lost_backwards(program: ExportedProgram) -> Iterator[str]:
    """Where `torch.export` meets an `autograd.Function` by itself, it keeps only the lines of `forward`."""
    owners = {
        (code.co_filename, line): function.__name__
        for function in _subclasses(torch.autograd.Function)
        if (code := getattr(function.forward, "__code__", None))
        and not function.__module__.startswith("torch.")
        for *_, line in code.co_lines()
    }
    graphs: list[Any] = list(program.graph_module.modules()) if owners else []
    for node in (node for each in graphs for node in each.graph.nodes):
        for frame in frames_of(node) if BACKWARD not in node.meta.get("custom", {}) else ():
            if frame in owners:
                yield (
                    f"the backward of the autograd.Function {owners[frame]} cannot be captured in a branch, "
                    "a loop or an ExportedProgram"
                )


def storage_of(node: fx.Node) -> list[int]:
    """Equal for nodes whose results share memory."""
    return [x.untyped_storage()._cdata for x in _tensors(node)[:1]]


def _tensors(node: fx.Node) -> list[torch.Tensor]:
    return [x for x in pytree.tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor)]


def _subclasses(base: Any) -> list[Any]:
    return [each for direct in base.__subclasses__() for each in (direct, *_subclasses(direct))]
