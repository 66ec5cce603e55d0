"""Turn one call of a PyTorch operator into ops. The first of these that applies does it:

1. a rule of ours, from rules/;
2. PyTorch's decomposition, unless it has a translation and is in its core set or one that we keep whole;
3. PyTorch's translation to ONNX, which our converters then import.

Decompositions come before the translation because PyTorch holds them to its own kernels, whereas the
translation drops what an exported model does not need. Layers repeat, so each is traced once for its types.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from ipusim.dtypes import BOOL, DOUBLE, INT64
from ipusim.errors import Error
from ipusim.ir import Type, Value
from ipusim.onnx_io.fragments import Fragment
from ipusim.torch_io.calls import Call
from ipusim.torch_io.registry import DECOMPOSITIONS, KEPT_WHOLE, TRANSLATIONS, TorchBuilder, aten
from ipusim.torch_io.tensors import to_array, type_of
from ipusim.torch_io.through_onnx import as_onnx, has_onnx
from ipusim.torch_io.tracing import traced

_NUMBERS = {torch.SymBool: BOOL, torch.SymInt: INT64, torch.SymFloat: DOUBLE}  # what `item()` gives


class Operators:
    def __init__(self) -> None:
        self._recipes: dict[tuple[str, int], fx.GraphModule | Fragment] = {}
        self._unfolding: list[str] = []

    def run(
        self,
        b: TorchBuilder,
        module: fx.GraphModule,
        arguments: Sequence[Any],
        step: Callable[[TorchBuilder, fx.Node, Call], Any] | None = None,
    ) -> Any:
        """The results of a functional graph. A graph among a call's arguments arrives as a `Body`."""
        placeholders = module.graph.find_nodes(op="placeholder")
        known: dict[fx.Node, Any] = dict(zip(placeholders, arguments, strict=True))
        for node in _live(module.graph):
            args: Any = fx.map_arg(node.args, known.__getitem__)
            kwargs = fx.map_arg(node.kwargs, known.__getitem__)
            if node.op == "output":
                return args[0]
            if node.op == "get_attr":
                held = operator.attrgetter(str(node.target))(module)
                is_graph = isinstance(held, fx.GraphModule)
                known[node] = Body(self, held, step) if is_graph else b.constant(to_array(held))
            elif node.target is operator.getitem:
                known[node] = args[0][args[1]]
            elif node.op == "call_function":
                known[node] = (step or self.translate)(b, node, Call(node.target, args, kwargs))
        raise AssertionError("a graph ends with its output")

    def translate(self, b: TorchBuilder, node: fx.Node, call: Call) -> Any:
        """A value, or a list of them if the operator returns several."""
        example: Any = node.meta.get("val")
        is_several = isinstance(example, list | tuple)
        picks = (user.args[1] for user in node.users if user.target is operator.getitem and user.users)
        used: set[Any] = set(picks) if is_several else {0}
        types = tuple(map(_type, example if is_several else [example]))
        b = b.but(results=types, wanted=tuple(index in used for index in range(len(types))))
        _check_strides(node)
        made = self._built(b, call)
        made = [made] if isinstance(made, Value) else list(made)
        if missing := [index for index in used if index >= len(made) or not made[index]]:
            raise Error(f"result {missing[0]} of {call.operator} is not supported")
        results = [
            _conformed(b, call, made[index], type) if type and index in used else None
            for index, type in enumerate(b.results)
        ]
        return results if is_several else results[0]

    def _built(self, b: TorchBuilder, call: Call) -> Any:
        if isinstance(call.operator, OpOverload) and all(y and not y.size for y in b.results):
            return [b.full(y.shape, 0, y.dtype) for y in b.results if y]
        if rule := TRANSLATIONS.get(call.operator):
            full = call.in_full()
            if (made := rule(b, *full.args, **full.kwargs)) is not NotImplemented:
                return made
        return self.unfolded(b, call)

    def unfolded(self, b: TorchBuilder, call: Call) -> Any:
        """By a decomposition or through ONNX."""
        if not isinstance(call.operator, OpOverload):
            raise Error(f"{getattr(call.operator, '__name__', call.operator)} is not supported")
        # A decomposition may lead back to the same call, which then gets the next recipe.
        if (key := (call.key, self._unfolding.count(call.key))) not in self._recipes:
            self._recipes[key] = next(islice(_recipes_for(call), key[1], None))
        if isinstance(recipe := self._recipes[key], Fragment):
            return recipe.inline(b, *call.operands)
        self._unfolding.append(call.key)
        try:
            return self.run(b, recipe, call.operands)
        finally:
            self._unfolding.pop()


@dataclass(frozen=True)
class Body:
    """A graph that is an operator's argument. Calling it adds its ops, in the builder's scope."""

    operators: Operators
    module: fx.GraphModule
    step: Callable[[TorchBuilder, fx.Node, Call], Any] | None = None

    def __call__(self, b: TorchBuilder, *arguments: Any) -> list[Any]:
        return pytree.tree_leaves(self.operators.run(b, self.module, arguments, self.step))


def _recipes_for(call: Call) -> Iterator[fx.GraphModule | Fragment]:
    """The ways to write the call in other operators, best first."""
    functions = [(DECOMPOSITIONS.get(call.operator), call.in_full())]
    stays_whole = call.operator in KEPT_WHOLE or torch.Tag.core in call.operator.tags
    if not (stays_whole and has_onnx(call.operator)):
        functions += [(call.operator.decompose, call), (decomposition_table.get(call.operator), call)]
    for function, form in functions:
        if function and (module := _traced_call(function, form)):
            yield module
    yield as_onnx(call)


def _traced_call(function: Callable[..., Any], call: Call) -> fx.GraphModule | None:
    def of_operands(*tensors: torch.Tensor) -> Any:
        filled = call.taking(tensors)  # with fx's lists, which are frozen
        args, kwargs = pytree.tree_map_only(list, list, (tuple(filled.args), filled.kwargs), _is_list)
        return function(*args, **kwargs)

    return traced(of_operands, [x.type for x in call.operands], str(call.operator))


def _is_list(x: object) -> bool:
    return isinstance(x, list)


def _live(graph: fx.Graph) -> list[fx.Node]:
    """Those that the results need. That leaves out the assertions that `torch.export` adds."""
    live = {graph.output_node()}
    for node in reversed(graph.nodes):
        if node in live:
            live.update(node.all_input_nodes)
    return [node for node in graph.nodes if node in live]


def _type(example: object) -> Type | None:
    if isinstance(example, torch.Tensor):
        return type_of(example)
    return Type(_NUMBERS[type(example)], ()) if type(example) in _NUMBERS else None


def _conformed(b: TorchBuilder, call: Call, y: Value, wanted: Type) -> Value:
    """ONNX is loose about axes of one element, and about dtypes."""
    if [n for n in y.shape if n != 1] != [n for n in wanted.shape if n != 1]:
        raise Error(f"{call.operator} is not supported with these arguments: it gives {y.type} for {wanted}")
    return b.cast(b.reshape(y, wanted.shape), wanted.dtype)


def _check_strides(node: fx.Node) -> None:
    """Our tensors have no strides, so only those of a plain one can be told from its shape."""
    if node.target in (
        aten.as_strided.default,
        aten.as_strided_scatter.default,
        aten.as_strided_copy.default,
    ):
        x = node.all_input_nodes[0].meta["val"]
        if not x.is_contiguous() or x.storage_offset():
            raise Error("as_strided of a view is not supported; clone it with contiguous_format first")
