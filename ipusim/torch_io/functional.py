"""Rid a captured program of in-place operators, and keep where its gradients stop.

PyTorch's functionalisation keeps `detach`, but dissolves a `no_grad` region and forgets its modules. So each
such region is first written out here, and every other way to stop a gradient becomes a `detach`.
"""

import operator
import warnings
from copy import copy, deepcopy
from typing import Any, cast

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from ipusim.torch_io.autograd import STOPPED
from ipusim.torch_io.capture import not_captured
from ipusim.torch_io.obstacles import lost_backwards, storage_of, unseen_writes
from ipusim.torch_io.registry import aten
from ipusim.torch_io.tracing import quietly

_GRAD_MODE, _AUTOCAST = "wrap_with_set_grad_enabled", "wrap_with_autocast"
# With nothing to do, these return the very tensor that they were given, and so its gradient flows on.
_MAY_BE_IDLE = ("to", "type_as", "contiguous", "flatten", "dropout", "feature_dropout", "alpha_dropout")


def functionalized(program: ExportedProgram) -> tuple[ExportedProgram, list[str]]:
    """A copy of the program without in-place operators, and what it does that training could not honour."""
    with quietly(), warnings.catch_warnings(action="ignore", category=FutureWarning):  # about PyTorch's code
        program = copy(program)
        program._graph_module = deepcopy(program.graph_module)
        program._graph_signature = deepcopy(program.graph_signature)
        _merge_tied(program)
        _write_out_regions(program.graph_module)
        for module in program.graph_module.modules():
            _detach_what_is_stopped(module)
        results: Any = program.graph.output_node().args[0]
        for spec, y in zip(program.graph_signature.output_specs, results, strict=True):
            if isinstance(y, fx.Node):
                spec.arg.name = y.name
        obstacles = [*unseen_writes(program), *lost_backwards(program)]
        try:
            return program.run_decompositions({}), obstacles
        except Exception as error:  # whatever PyTorch raises
            raise not_captured(error) from error


def _merge_tied(program: ExportedProgram) -> None:
    """PyTorch cannot functionalise a write to a buffer that has two names, as a shared batch norm's do."""
    specs, firsts = program.graph_signature.input_specs, dict[int, fx.Node]()
    program._state_dict, program._constants = dict(program.state_dict), dict(program.constants)
    for spec, node in list(zip(specs, program.graph.find_nodes(op="placeholder"), strict=True)):
        if spec.kind is InputKind.BUFFER and spec.target:
            table: dict[str, Any] = program.state_dict if spec.persistent else program.constants
            if (first := firsts.setdefault(id(table[spec.target]), node)) is not node:
                node.replace_all_uses_with(first)
                program.graph.erase_node(node)
                specs.remove(spec)
                del table[spec.target]


def _write_out_regions(module: fx.GraphModule, is_autocast: bool = False) -> None:
    """Inline the regions of `no_grad` and `enable_grad`, and those that turn off an inactive autocast."""
    for node in list(module.graph.nodes):
        kind = getattr(node.target, "__name__", None)
        casts = kind == _AUTOCAST and (is_autocast or bool(node.args[2]))
        for x in node.all_input_nodes:
            if x.op == "get_attr" and isinstance(body := getattr(module, str(x.target)), fx.GraphModule):
                _write_out_regions(body, is_autocast or casts)
        if kind == _GRAD_MODE:
            _write_out(module, node, *node.args[1:], is_stopped=not node.args[0])
        elif kind == _AUTOCAST and not casts:
            _write_out(module, node, *node.args[4:], is_stopped=False)


def _write_out(module: fx.GraphModule, call: fx.Node, holder: Any, *operands: Any, is_stopped: bool) -> None:
    graph, body = module.graph, getattr(module, holder.target)
    for inner in body.graph.nodes if is_stopped else ():
        inner.meta["custom"] = {**inner.meta.get("custom", {}), STOPPED: True}
    with graph.inserting_before(call):
        copies = dict(zip(body.graph.find_nodes(op="placeholder"), operands, strict=True))
        for inner in body.graph.find_nodes(op="get_attr"):
            setattr(module, name := f"{holder.target}_{inner.target}", getattr(body, inner.target))
            copies[inner] = graph.get_attr(name)
        results: Any = graph.graph_copy(body.graph, copies)
    for user in list(call.users):
        if user.target is operator.getitem and isinstance(results, tuple | list):
            user.replace_all_uses_with(results[cast(int, user.args[1])])
            graph.erase_node(user)
        else:
            user.replace_input_with(call, results)
    graph.erase_node(call)
    graph.erase_node(holder)
    delattr(module, holder.target)


def _detach_what_is_stopped(module: Any) -> None:
    for node in list(module.graph.nodes):
        if node.target is aten.detach_.default:  # later readers name this node
            node.target = aten.detach.default
        for x in node.all_input_nodes if _is_stopped(node) else ():
            if isinstance(x.meta.get("val"), torch.Tensor) and not _is_stopped(x):
                with module.graph.inserting_before(node):
                    detached = module.graph.call_function(aten.detach.default, (x,))
                detached.meta = {**node.meta, "val": x.meta["val"]}
                node.replace_input_with(x, detached)
    module.recompile()


def _is_stopped(node: fx.Node) -> bool:
    if node.op != "call_function" or not node.meta.get("custom", {}).get(STOPPED):
        return False
    may_be_idle = getattr(node.target, "__name__", "").partition(".")[0] in _MAY_BE_IDLE
    x = node.all_input_nodes[0] if may_be_idle else None
    return not (x and storage_of(x) == storage_of(node) and x.meta["val"].shape == node.meta["val"].shape)
