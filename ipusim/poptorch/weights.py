"""How parameters and buffers move between a module and the device.

Training leaves the module's tensors behind. They take a class of their own for that time, so that the first
use of any of them fetches them all, and a loop that only trains copies nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, MutableMapping
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ipusim.compiler import Executable
from ipusim.compiler.model import Model
from ipusim.errors import Error, listed
from ipusim.torch_io.tensors import to_array, to_tensor
from ipusim.torch_io.weights import named_tensors

_TIMES_TRAINED: MutableMapping[Tensor, int] = WeakIdKeyDictionary()
"""How often a training model has given each tensor new contents."""


def bring_up_to_date(tensors: Iterable[Tensor]) -> None:
    for x in tensors:
        if isinstance(x, _Behind):
            type(x).catch_up()


class _Behind:
    """Mixed into the class of a tensor whose contents are newer on the device."""

    __slots__ = ()
    catch_up: ClassVar[Callable[[], None]]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        cls.catch_up()
        return func(*args, **kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        type(self).catch_up()
        return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        type(self).catch_up()
        return self.__reduce_ex__(protocol)


class Weights:
    """`model` is what the module was compiled as, and `fetch` is called for an implicit copy to the host."""

    def __init__(
        self, module: nn.Module, model: Model, executable: Executable, fetch: Callable[[], None]
    ) -> None:
        self._module, self._executable, self._fetch = module, executable, fetch
        values = executable.graph.values
        self._names = [name for name in (*model.parameters, *model.buffers) if name in values]
        self._changing = [name for name in self._names if values[name].is_trained or values[name].is_state]
        self._tensors = self._current()
        self._sent = {name: _TIMES_TRAINED.get(x, 0) for name, x in self._tensors.items()}
        self._own_classes: dict[str, type] = {}  # of the tensors that are behind
        self._behind_classes: dict[type, type] = {}

    def to_device(self, names: Collection[str] | None = None) -> None:
        """What training has not yet brought home is lost, as on an IPU."""
        if names is None:
            self._restore_classes()
        self._tensors = self._current()
        for name, x in self._tensors.items():
            if names is None or name in names:
                self._executable.write(name, to_array(x))
                self._sent[name] = _TIMES_TRAINED.get(x, 0)

    def to_host(self) -> None:
        was_trained = self._restore_classes()
        self._tensors = self._current()
        for name in self._changing:
            x = self._tensors[name]
            x.detach().copy_(to_tensor(self._executable.read(name)))
            if was_trained:
                self._sent[name] = _TIMES_TRAINED[x] = _TIMES_TRAINED.get(x, 0) + 1

    def follow_training(self) -> None:
        """Send what another executor has trained since this one last looked."""
        bring_up_to_date(x for name, x in self._tensors.items() if name not in self._own_classes)
        if names := {
            name for name, x in self._tensors.items() if _TIMES_TRAINED.get(x, 0) != self._sent[name]
        }:
            self.to_device(names)

    def leave_host_behind(self) -> None:
        for name in () if self._own_classes else self._changing:
            x = self._tensors[name]
            own = self._own_classes[name] = type(x)
            if own not in self._behind_classes:
                members = {"catch_up": staticmethod(self._fetch), "__slots__": ()}
                self._behind_classes[own] = type(own.__name__, (_Behind, own), members)
            x.__class__ = self._behind_classes[own]

    def _restore_classes(self) -> bool:
        behind, self._own_classes = self._own_classes, {}
        for name, own in behind.items():
            self._tensors[name].__class__ = own
        return bool(behind)

    def _current(self) -> dict[str, Tensor]:
        """A script may have given the module other tensors since."""
        stored = named_tensors(self._module)
        if lost := [name for name in self._names if name not in stored]:
            raise Error(f"the module has lost {listed(lost, 3)} since it was compiled; call destroy() first")
        return {name: stored[name] for name in self._names}
