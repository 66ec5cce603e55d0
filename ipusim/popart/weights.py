"""The host's copy of the weights and of the optimiser's state. Only a session's calls move them."""

from collections.abc import Collection, Mapping

import numpy as np

from ipusim.compiler import Executable
from ipusim.compiler.signature import checked_array
from ipusim.dtypes import Array
from ipusim.errors import Error, unknown
from ipusim.ir import Data, Graph, Kind, Role, Type, Value, aliases
from ipusim.passes.training.random_setup import RANDOM_COUNT


class HostWeights:
    def __init__(self, graph: Graph, initializers: Collection[str]) -> None:
        self._initializers = set(initializers)
        self._variables = {x.name: x for x in graph.with_role(Role.VARIABLE)}
        self.names = [
            name for name, x in self._variables.items() if name in self._initializers or _is_state(x)
        ]
        """Those that travel together. The optimiser's scalars and the seed have calls of their own."""
        self._changed: dict[str, Array] = {}

    def __getitem__(self, name: str) -> Array:
        data = self._variable(name).data
        assert data
        return self._changed[name] if name in self._changed else data.load()

    def send(self, executable: Executable) -> None:
        for name in self.names:
            executable.write(name, self[name])

    def fetch(self, executable: Executable) -> None:
        self._changed = {name: np.array(executable.read(name)) for name in self._variables}

    def write(self, arrays: Mapping[str, Array]) -> None:
        """Only the number of elements must be right."""
        self._changed |= {name: self._checked(name, array) for name, array in arrays.items()}

    def reset(self, tensors: Mapping[str, tuple[Type, Data]]) -> None:
        for name, (type, _) in tensors.items():
            if type != (own := self._variable(name).type):
                raise Error(f"the weight {name!r} is {own} in this session, but {type} in that model")
        self.write({name: data.load() for name, (_, data) in tensors.items()})

    def saved(self) -> dict[str, Array]:
        """Accumulators are empty between runs, so they are left out."""
        return {name: self[name] for name in self.names if self._variables[name].kind is not Kind.ACCUMULATOR}

    def _variable(self, name: str) -> Value:
        if name in self._variables:
            return self._variables[name]
        if name in self._initializers:
            raise Error(f"{name!r} is compiled in as a constant; turn constantWeights off to reach it")
        raise unknown("weight", name, self.names)

    def _checked(self, name: str, contents: Array) -> Array:
        x = self._variable(name)
        if name not in self.names:
            raise Error(f"{name!r} is not a weight; updateOptimizerFromHost or setRandomSeed changes it")
        if np.size(contents) != x.type.size:
            raise Error(f"the weight {name!r} is {x.type}, but its array has {np.size(contents):,} elements")
        return checked_array(name, contents, x.dtype).reshape(x.shape).copy()


def _is_state(x: Value) -> bool:
    if x.kind is Kind.LOSS_SCALE:
        return bool(aliases.writers(x))  # an automatic one
    return x.kind in (Kind.STATE, Kind.ACCUMULATOR) and x.tag != RANDOM_COUNT
