"""A module's parameters, buffers and other tensors, as initialisers."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from itertools import pairwise
from typing import TypeAlias

import torch
from torch.export import ExportedProgram

from ipusim.dtypes import Array, is_float
from ipusim.errors import Error, concerning
from ipusim.ir import Data, Graph, Role, Stored, Value
from ipusim.onnx_io.reader import LARGE_BYTES
from ipusim.origin import Place
from ipusim.torch_io.tensors import has_values, to_array, type_of

Loader: TypeAlias = Callable[[str], Array]
"""Gives the contents of a tensor on the meta device, by its name."""


class Weights:
    """Each tensor is one value, under the first of its names. `changing` names those that `forward` writes.

    Whatever may change is a variable until `finish`, so that no converter decides by what it holds now.
    """

    def __init__(
        self,
        graph: Graph,
        source: torch.nn.Module | ExportedProgram,
        changing: Collection[str],
        load: Loader | None,
    ) -> None:
        self._graph, self._changing, self._load = graph, changing, load
        self._by_identity: dict[int, Value] = {}
        self._tensors: dict[Value, torch.Tensor] = {}
        self.by_path: dict[str, Value] = {}
        for path, x in named_tensors(source).items():
            is_trained = isinstance(x, torch.nn.Parameter) and x.requires_grad
            self._add(path, x, Stored.PARAMETER if is_trained else Stored.BUFFER)
        self.own = {x.name: tensor for x, tensor in self._tensors.items()}
        """The module's parameters and buffers."""
        self.paths = {path: x.name for path, x in self.by_path.items()}
        saved = (
            source.state_dict if isinstance(source, ExportedProgram) else source.state_dict(keep_vars=True)
        )
        self.keys = {
            key: self._by_identity[id(x)].name for key, x in saved.items() if id(x) in self._by_identity
        }
        # No checkpoint sets a table such as BERT's position ids, so a look-up by it can be a slice.
        unsettled = {*self.keys.values(), *(y.name for path, y in self.by_path.items() if path in changing)}
        for table in self._tensors:
            if table.name not in unsettled and not is_float(table.dtype):
                table.role = Role.CONSTANT

    def constant(self, path: str, tensor: torch.Tensor) -> Value:
        """A plain attribute, or a tensor that `forward` makes from numbers."""
        return self._add(path, tensor, Stored.BUFFER if path in self._changing else Stored.LITERAL)

    def named(self, kind: Stored) -> list[str]:
        return [x.name for x in self._tensors if x.stored_as is kind]

    def finish(self) -> list[str]:
        """Returns why they cannot be trained, if there are reasons."""
        obstacles, changing = [], [self.by_path[path] for path in self._changing]
        for x in changing:
            if x.stored_as is Stored.PARAMETER:
                obstacles.append(f"forward changes the parameter {x.name!r}")
                x.stored_as = Stored.BUFFER
        for x in self._tensors:
            x.role, x.initializer = Role.CONSTANT, x.stored_as is not Stored.LITERAL
        for pair in _overlapping(self._tensors):
            reason = (
                f"{pair[0].name!r} and {pair[1].name!r} share memory, but are not one Parameter or buffer"
            )
            if any(x in changing for x in pair):
                raise Error(f"{reason}, and forward changes one")
            if any(x.stored_as is Stored.PARAMETER for x in pair):
                obstacles.append(reason)
        return obstacles

    def _add(self, path: str, tensor: torch.Tensor, kind: Stored) -> Value:
        if id(tensor) not in self._by_identity:
            with concerning(f"the module's {path!r}"):
                type = type_of(tensor)
            role = Role.CONSTANT if kind is Stored.LITERAL else Role.VARIABLE
            x = self._by_identity[id(tensor)] = self._graph.add_value(
                path, type, role, self._data(path, tensor)
            )
            x.stored_as, self._tensors[x] = kind, tensor
            self._graph.places[x.name] = Place.of_weight(path)
        return self.by_path.setdefault(path, self._by_identity[id(tensor)])

    def _data(self, path: str, tensor: torch.Tensor) -> Data:
        """As it is now, whatever becomes of the module. Passes see a small tensor, and never a large one."""
        if not has_values(tensor):
            return Data(partial(self._load or missing, path), deferred=True, remote=True)
        array = to_array(tensor).copy()
        return Data(lambda: array, deferred=True) if array.nbytes > LARGE_BYTES else Data.of(array)


def named_tensors(source: torch.nn.Module | ExportedProgram) -> dict[str, torch.Tensor]:
    """Its parameters, and then its buffers. A tied one is there under each of its names."""
    if isinstance(source, ExportedProgram):
        return dict([*source.named_parameters(), *source.named_buffers()])
    parameters = source.named_parameters(remove_duplicate=False)
    return dict([*parameters, *source.named_buffers(remove_duplicate=False)])


def _overlapping(tensors: Mapping[Value, torch.Tensor]) -> Iterator[tuple[Value, Value]]:
    def end(x: torch.Tensor) -> int:
        last = sum((extent - 1) * stride for extent, stride in zip(x.shape, x.stride(), strict=True))
        return x.data_ptr() + last * x.element_size()

    held = [x for x, tensor in tensors.items() if tensor.numel() and has_values(tensor)]
    for lower, upper in pairwise(sorted(held, key=lambda x: tensors[x].data_ptr())):
        if tensors[upper].data_ptr() <= end(tensors[lower]):
            yield lower, upper


def missing(name: str) -> Array:
    raise Error(f"{name!r} is on the meta device, so the model can be profiled but not run; load its weights")
