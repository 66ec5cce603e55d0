"""How parameters and buffers move between a module and the device."""

from __future__ import annotations

from collections.abc import Collection, MutableMapping

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ipusim.compiler import Executable
from ipusim.compiler.model import Model
from ipusim.errors import Error, listed
from ipusim.torch_io.tensors import to_array, to_tensor
from ipusim.torch_io.weights import named_tensors

_TIMES_TRAINED: MutableMapping[Tensor, int] = WeakIdKeyDictionary()
"""How often a training model has given each tensor new contents."""


class Weights:
    """`model` is what the module was compiled as."""

    def __init__(self, module: nn.Module, model: Model, executable: Executable) -> None:
        self._module, self._executable = module, executable
        values = executable.graph.values
        self._names = [name for name in (*model.parameters, *model.buffers) if name in values]
        self._changing = [name for name in self._names if values[name].is_trained or values[name].is_state]
        self._sent = {name: _TIMES_TRAINED.get(x, 0) for name, x in self._tensors().items()}

    def to_device(self, names: Collection[str] | None = None) -> None:
        for name, x in self._tensors().items():
            if names is None or name in names:
                self._executable.write(name, to_array(x))
                self._sent[name] = _TIMES_TRAINED.get(x, 0)

    def to_host(self, are_trained: bool = False) -> None:
        tensors = self._tensors()
        for name in self._changing:
            x = tensors[name]
            x.detach().copy_(to_tensor(self._executable.read(name)))
            if are_trained:
                self._sent[name] = _TIMES_TRAINED[x] = _TIMES_TRAINED.get(x, 0) + 1

    def follow_training(self) -> None:
        """Send what another executor has trained since this one last looked."""
        tensors = self._tensors()
        if names := {name for name, x in tensors.items() if _TIMES_TRAINED.get(x, 0) != self._sent[name]}:
            self.to_device(names)

    def _tensors(self) -> dict[str, Tensor]:
        """A script may have given the module others since it was compiled."""
        stored = named_tensors(self._module)
        if lost := [name for name in self._names if name not in stored]:
            raise Error(f"the module has lost {listed(lost, 3)} since it was compiled; call destroy() first")
        return {name: stored[name] for name in self._names}
