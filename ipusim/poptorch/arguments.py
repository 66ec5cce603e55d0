"""The arguments of a call, and how they must agree with those that the model was compiled for."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from ipusim.errors import Error
from ipusim.poptorch import structures

_FIXED = "A model is compiled once, for its first arguments; call destroy() to compile it for others"


class Call:
    """Its arguments, bound to `forward`'s parameters. A default that holds tensors is an input too."""

    def __init__(self, signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise Error(f"the arguments do not fit forward{signature}: {error}") from None
        self._signature, self._given = signature, set(bound.arguments)
        bound.apply_defaults()
        self._values = bound.arguments
        self.tensors = {
            path: x
            for name, value in self._values.items()
            for path, x in structures.tensors(value, name).items()
        }
        """By path."""

    def passed_to(self, function: Callable[..., Any], stand_ins: Mapping[str, Tensor]) -> Any:
        """Call it with other tensors. Defaults are left to it, since its decorators may fill them in."""
        values = {
            name: structures.replaced(value, name, stand_ins)
            for name, value in self._values.items()
            if name in self._given or structures.tensors(value)
        }
        bound = inspect.BoundArguments(self._signature, values)
        return function(*bound.args, **bound.kwargs)

    def form(self) -> Form:
        return Form(self._values, "")


class Form:
    """All that is compiled in of an argument: everything but the contents of its tensors."""

    def __init__(self, value: Any, path: str) -> None:
        self._path = path
        self._kind = Tensor if isinstance(value, Tensor) else type(value)
        inside = structures.parts(value)
        self._parts = {key: Form(x, f"{path}.{key}".lstrip(".")) for key, x in (inside or {}).items()}
        self._tensor = (value.dtype, list(value.shape)) if isinstance(value, Tensor) else (None, None)
        self._constant: Any = value if inside is None and self._kind is not Tensor else None

    def check(self, given: Form) -> None:
        keyed = issubclass(self._kind, dict)
        aspects: dict[str, Callable[[Form], Any]] = {
            "Type": lambda form: form._kind.__name__,
            "Keys" if keyed else "Length": lambda form: (
                sorted(form._parts, key=repr) if keyed else len(form._parts)
            ),
            "Data type": lambda form: form._tensor[0],
            "Shape": lambda form: form._tensor[1],
        }
        for aspect, of in aspects.items():
            if of(self) != of(given):
                raise self._mismatch(aspect, of(self), of(given))
        if self._constant is not given._constant and not np.array_equal(self._constant, given._constant):
            raise self._mismatch("Value", repr(self._constant), repr(given._constant))
        for key, part in self._parts.items():
            part.check(given._parts[key])

    def _mismatch(self, aspect: str, compiled: object, given: object) -> Error:
        return Error(f"{aspect} mismatch for {self._path}: it was {compiled}, and is now {given}. {_FIXED}")
