"""The names of what goes into `forward`, and of what comes out."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from ipusim.errors import Error, listed
from ipusim.torch_io.tensors import to_array, to_tensor


class Arguments:
    """Those of one call. A tensor inside `x` is named `x.0` or `x.key`. Whatever is no tensor is constant."""

    def __init__(self, names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """`names` are those of the positional ones."""
        self.given = pytree.tree_map_only(np.ndarray, to_tensor, (tuple(args), dict(kwargs)))
        leaves = list(_leaves({**dict(zip(names, self.given[0], strict=True)), **self.given[1]}))
        self.tensors = {name: x for name, x in leaves if isinstance(x, torch.Tensor)}
        self._constants = {name: x for name, x in leaves if name not in self.tensors}

    @staticmethod
    def of(forward: Callable[..., Any], inputs: object) -> Arguments:
        return _bound(inspect.signature(forward), inputs)

    @staticmethod
    def of_program(program: ExportedProgram, inputs: object) -> Arguments:
        """Without `inputs`, those that it was exported with."""
        signature, spec = program.module_call_graph[0].signature, program.call_spec.in_spec
        assert signature and signature.forward_arg_names is not None
        nodes = program.graph.find_nodes(op="placeholder")[
            len(program.graph_signature.input_specs) - spec.num_leaves :
        ]
        args, kwargs = program.example_inputs or spec.unflatten([node.meta["val"] for node in nodes])
        names = signature.forward_arg_names[: len(args)]
        if inputs is None:
            return Arguments(names, args, kwargs)
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        given = _bound(
            inspect.Signature([inspect.Parameter(name, kind) for name in (*names, *kwargs)]), inputs
        )
        return Arguments(
            names, given.given[0][: len(args)], dict(zip(kwargs, given.given[0][len(args) :], strict=True))
        )

    def taking(self, tensors: Sequence[torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """With others in the places of its tensors."""
        rest = iter(tensors)
        args, kwargs = pytree.tree_map_only(torch.Tensor, lambda _: next(rest), self.given)
        return args, kwargs

    def arrays(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """What a run is given, by flat names. It may repeat the constants."""
        leaves = dict(_leaves(dict(inputs), whole=self.tensors))
        for name, constant in self._constants.items():
            if (given := leaves.pop(name, constant)) is not constant and repr(given) != repr(constant):
                raise Error(
                    f"{name!r} is compiled in as the constant {constant!r}; compile again to change it"
                )
        return {name: to_array(x) if isinstance(x, torch.Tensor) else x for name, x in leaves.items()}


def named_outputs(returned: object) -> dict[str, torch.Tensor]:
    """Its tensors. Whatever else it holds, such as None or a cache object, stays behind."""
    if dataclasses.is_dataclass(returned) and not isinstance(returned, Mapping):
        returned = vars(returned)
    if isinstance(returned, Mapping):
        leaves = list(_leaves(dict(returned)))
    elif isinstance(returned, list | tuple):
        leaves = [(f"output{index}", y) for index, y in enumerate(pytree.tree_leaves(returned))]
    else:
        leaves = [("output", returned)]
    if not (tensors := {name: y for name, y in leaves if isinstance(y, torch.Tensor)}):
        raise Error(
            f"forward returns a {type(returned).__name__} without tensors; return a tensor, or a tuple, "
            "a dict or a dataclass of them"
        )
    return tensors


def _bound(signature: inspect.Signature, inputs: object) -> Arguments:
    if not isinstance(inputs, Mapping | tuple | list | torch.Tensor | np.ndarray):
        raise Error(
            f"give inputs as a dict by forward's parameters, or a tuple; not a {type(inputs).__name__}"
        )
    try:
        if isinstance(inputs, Mapping):
            bound = signature.bind(**inputs)
        else:
            bound = signature.bind(*inputs) if isinstance(inputs, tuple | list) else signature.bind(inputs)
    except TypeError as error:
        raise Error(f"the inputs do not suit forward({listed(signature.parameters)}): {error}") from None
    names: list[str] = []
    for name, x in bound.arguments.items():
        is_variadic = signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
        names += [f"{name}.{index}" for index in range(len(x))] if is_variadic else [name]
    return Arguments(names[: len(bound.args)], bound.args, bound.kwargs)


def _leaves(tree: dict[Any, Any], whole: Mapping[str, object] = {}) -> Iterator[tuple[str, Any]]:
    """What stands under a name in `whole` is a leaf, even if it is a list."""
    for key, branch in tree.items():
        paths = [((), branch)] if key in whole else pytree.tree_flatten_with_path(branch)[0]
        for path, leaf in paths:
            steps = (dataclasses.astuple(cast(Any, step))[0] for step in path)
            yield ".".join(map(str, [key, *steps])), leaf
