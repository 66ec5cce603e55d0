"""What a function's code means in one call.

A function is laid out, and costed, once. A call runs that code on its own variables, on its own IPU, and for
its own nodes:

    function MatMul0           call for layer 3, on IPU 1     call for layer 4, on IPU 1
    parameter x           ->   layer2/norm                    layer3/norm
    local     ⟦0⟧/partials ->  layer3/query/partials          layer4/query/partials
    tile      17          ->   1472 + 17                      1472 + 17

So a call does just what the body would do in its place, and its locals live only as long as they would there.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, TypeVar, cast

from ipusim.origin import Origin
from ipusim.tile.compute import ComputeSet, Family, Operand
from ipusim.tile.labels import filled
from ipusim.tile.mapping import shifted
from ipusim.tile.program import Call, Collective, Copy, Execute, Program, Repeat, Sequence
from ipusim.tile.tensor import Tensor, Variable

ProgramT = TypeVar("ProgramT", bound=Program)


class Frame:
    """That of a graph's own programs, in which everything stands for itself."""

    shift = 0

    def __init__(self) -> None:
        self.locals: list[Variable] = []
        self._callees: dict[Call, Frame] = {}

    def enter(self, call: Call) -> Frame:
        if not call.function.variables:
            return self
        if (frame := self._callees.get(call)) is None:
            frame = self._callees[call] = _CallFrame(self, call)
        return frame

    def has_own_variables(self, call: Call) -> bool:
        """Whether the call's variables may differ from those of its function's other calls."""
        return bool(call.function.variables)

    def variable(self, variable: Variable) -> Variable:
        return variable

    def name(self, text: str) -> str:
        return text

    def origin(self, origin: Origin) -> Origin:
        return origin

    def update(self, number: int | None) -> int | None:
        return number

    def own(self, program: ProgramT) -> ProgramT:
        """The step as this call runs it, always one object. The programs inside it stay as they are."""
        return program


class _CallFrame(Frame):
    def __init__(self, caller: Frame, call: Call) -> None:
        super().__init__()
        self.shift = caller.shift + call.shift
        self._caller, self._call = caller, call
        self._programs: dict[Program, Program] = {}
        self._variables = {x: caller.variable(y) for x, y in call.arguments.items()}
        for x in call.function.variables:
            if x not in self._variables:
                self._variables[x] = instance(x, self.name(x.name), self.origin(x.origin), self.shift)
                self.locals.append(self._variables[x])

    def has_own_variables(self, call: Call) -> bool:
        return True

    def variable(self, variable: Variable) -> Variable:
        return self._variables[variable]

    def name(self, text: str) -> str:
        return self._caller.name(filled(text, self._call.names))

    def origin(self, origin: Origin) -> Origin:
        return self._caller.origin(origin_in(self._call, origin))

    def update(self, number: int | None) -> int | None:
        return None if number is None else self._caller.update(self._call.updates.get(number))

    def own(self, program: ProgramT) -> ProgramT:
        if (own := self._programs.get(program)) is None:
            own = self._programs[program] = self._translated(program)
        return cast(ProgramT, own)

    def _translated(self, program: Program) -> Program:
        match program:
            case Call() | Repeat():
                return program
            case Sequence(origin=origin, update=update):
                return replace(program, origin=origin and self.origin(origin), update=self.update(update))
            case Execute(ComputeSet(name, families)):
                return Execute(ComputeSet(self.name(name), [self._family(each) for each in families]))
            case Copy(pairs=pairs, reason=reason):
                own = [(self._tensor(x), self._tensor(y)) for x, y in pairs]
                return program.of_pairs(own, self.name(reason))
            case Collective():
                return program.on(map(self._tensor, program.wholes), map(self._tensor, program.shards))
            case _:
                fields = vars(program).items()
                tensors = {name: self._tensor(x) for name, x in fields if isinstance(x, Tensor)}
                variables = {name: self.variable(x) for name, x in fields if isinstance(x, Variable)}
                changes: dict[str, Any] = tensors | variables
                return replace(program, **changes)

    def _family(self, family: Family) -> Family:
        operands = (
            Operand(self._tensor(x.tensor), x.boxes.shifted(self.shift), x.access) for x in family.operands
        )
        return Family(family.codelet, tuple(operands))

    def _tensor(self, tensor: Tensor) -> Tensor:
        return tensor.rebound(self.variable)


def origin_in(call: Call, origin: Origin) -> Origin:
    """What an origin of the function is to the caller."""
    return call.origins.get(origin) or replace(origin, name=filled(origin.name, call.names))


def instance(x: Variable, name: str, origin: Origin, shift: int) -> Variable:
    """Another variable like x, `shift` tiles further on."""
    layout, home = x.layout, x.home
    if shift:
        layout, home = shifted(layout, shift), range(home.start + shift, home.stop + shift)
    return Variable(name, x.dtype, x.shape, layout, origin, home, x.initial, x.constant, x.partial_axes)
