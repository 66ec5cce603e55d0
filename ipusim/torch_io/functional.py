"""Rid a captured program of in-place operators, and keep where its gradients stop.

PyTorch's functionalisation keeps `detach`, but dissolves a `no_grad` region and forgets its modules. So each
such region is first written out here, with a `detach` on whatever it reads.
"""

import operator
import warnings
from copy import copy, deepcopy
from typing import Any, cast

import torch
from torch import fx
from torch.export import ExportedProgram

from ipusim.errors import Error
from ipusim.torch_io.places import line_of
from ipusim.torch_io.registry import aten
from ipusim.torch_io.tracing import first_line

_GRAD_MODE, _AUTOCAST = "wrap_with_set_grad_enabled", "wrap_with_autocast"


def functionalized(program: ExportedProgram) -> tuple[ExportedProgram, list[str]]:
    """And what it does that training could not honour. The program itself is left as it is."""
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # PyTorch's, about its own code
        program = copy(program)
        program._graph_module, program._graph_signature = deepcopy(
            (program.graph_module, program.graph_signature)
        )
        _write_out_regions(program.graph_module)
        for spec, y in zip(program.graph_signature.output_specs, _results(program.graph), strict=True):
            if isinstance(y, fx.Node):
                spec.arg = type(spec.arg)(y.name)
        try:
            return program.run_decompositions({}), _unseen_writes(program)
        except Exception as error:  # whatever PyTorch raises
            raise Error(f"the module cannot be captured: {first_line(error)}") from error


def _write_out_regions(module: fx.GraphModule, is_autocast: bool = False) -> None:
    """Those of `no_grad` and `enable_grad`, and those that turn off an autocast that was not on."""
    for node in list(module.graph.nodes):
        kind = getattr(node.target, "__name__", None)
        casts = kind == _AUTOCAST and (is_autocast or bool(node.args[2]))
        for x in node.all_input_nodes:
            if x.op == "get_attr" and isinstance(
                body := getattr(module, str(x.target), None), fx.GraphModule
            ):
                _write_out_regions(body, is_autocast or casts)
        if kind == _GRAD_MODE:
            _write_out(module, node, *node.args[1:], is_stopped=not node.args[0])
        elif kind == _AUTOCAST and not casts:
            _write_out(module, node, *node.args[4:], is_stopped=False)
    module.recompile()


def _write_out(module: fx.GraphModule, call: fx.Node, holder: Any, *operands: Any, is_stopped: bool) -> None:
    graph, body = module.graph, getattr(module, holder.target)

    def read(x: fx.Node, reader: fx.Node) -> fx.Node:
        if not is_stopped or not isinstance(x.meta.get("val"), torch.Tensor):
            return x
        stopped = graph.call_function(aten.detach.default, (x,))
        stopped.meta = {**reader.meta, "val": x.meta["val"]}
        return stopped

    with graph.inserting_before(call):
        pairs = zip(body.graph.find_nodes(op="placeholder"), operands, strict=True)
        copies = {inner: read(x, next(iter(inner.users), call)) for inner, x in pairs}
        for inner in body.graph.find_nodes(op="get_attr", sort=False):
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


def _unseen_writes(program: ExportedProgram) -> list[str]:
    """Writes to a tensor that needs a gradient, where autograd does not look: it passes the gradient on."""
    names = program.graph_signature.inputs_to_parameters
    needing: set[fx.Node] = set()
    bases: dict[fx.Node, fx.Node] = {}
    obstacles = []
    for node in program.graph.nodes:
        if node.op == "placeholder":
            if node.name in names and program.state_dict[names[node.name]].requires_grad:
                needing.add(node)
            continue
        first, schema = next(iter(node.all_input_nodes), node), getattr(node.target, "_schema", None)
        alias = schema.arguments[0].alias_info if schema and schema.arguments else None
        if alias and _storage(node) == _storage(first):
            bases[node] = bases.get(first, first)
        if alias and alias.is_write and first not in needing and bases.get(first) in needing:
            place = line_of(node) or "forward"
            obstacles.append(f"{place} changes a tensor that needs a gradient in place, unseen by autograd")
        is_float = any(x.is_floating_point() for x in _tensors(node))
        if (
            is_float
            and node.target is not aten.detach.default
            and not needing.isdisjoint(node.all_input_nodes)
        ):
            needing.add(node)
    return obstacles


def _tensors(node: fx.Node) -> list[torch.Tensor]:
    return [x for x in torch.utils._pytree.tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor)]


def _storage(node: fx.Node) -> list[int]:
    return [x.untyped_storage()._cdata for x in _tensors(node)[:1]]


def _results(graph: fx.Graph) -> list[Any]:
    return list(graph.output_node().args[0])  # type: ignore[arg-type]
