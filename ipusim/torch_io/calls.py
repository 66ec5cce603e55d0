"""An operator with its arguments, among which tensors are `Value`s."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from ipusim.ir import Value
from ipusim.torch_io.registry import Operator


@dataclass(frozen=True)
class Call:
    operator: Operator
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    @cached_property
    def operands(self) -> list[Value]:
        return [x for x in pytree.tree_leaves((self.args, self.kwargs)) if isinstance(x, Value)]

    def taking(self, operands: Sequence[Any]) -> Call:
        """With others in the places of its operands."""
        rest = iter(operands)
        return Call(
            self.operator, *pytree.tree_map_only(Value, lambda _: next(rest), (self.args, self.kwargs))
        )

    @cached_property
    def key(self) -> str:
        """Equal for calls that translate alike. As text, 1 differs from 1.0 and from True."""
        return repr(self.taking([x.type for x in self.operands]))

    def in_full(self) -> Call:
        """With the defaults of the operator's schema."""
        if not isinstance(self.operator, OpOverload):
            return self
        left = self.operator._schema.arguments[len(self.args) :]
        given = {each: self.kwargs.get(each.name, each.default_value) for each in left}
        args = [*self.args, *(x for each, x in given.items() if not each.kwarg_only)]
        return Call(self.operator, args, {each.name: x for each, x in given.items() if each.kwarg_only})
