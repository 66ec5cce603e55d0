"""A program as a list of steps, and its two executable forms: instructions on registers, and a chain."""

from collections import Counter
from typing import NamedTuple, TypeAlias

from ipusim.kernels import _native

# Values are numbered as registers are in csrc/map.hpp: out, the logical index, the inputs, the rest.
OUT, INDEX, FIRST_INPUT = range(3)

_Instruction: TypeAlias = tuple[str, int, list[int], int]
_Link: TypeAlias = tuple[int, int, int, int]
_LINK_OPS = {name: number for number, name in enumerate(_native.LINK_OPS)}
_CHAINABLE = {"widen.f16", "narrow.f16", *(f"{name}.f32" for name in _LINK_OPS)}


class Step(NamedTuple):
    name: str
    operands: tuple[int, ...]
    immediate: int


class Steps:
    """Each step gives a new value. The last is the result; with none, the program copies its input."""

    def __init__(self, varying: tuple[bool, ...]) -> None:
        self.varying_inputs = varying
        self.varies = [True, True, *varying]
        self.steps: dict[int, Step] = {}

    def emit(self, name: str, *operands: int, immediate: int = 0) -> int:
        value = len(self.varies)
        self.steps[value] = Step(name, operands, immediate)
        self.varies.append(any(self.varies[x] for x in operands))
        return value

    def link(self, overflow: float) -> _native.Program:
        """`overflow` is what a half result out of range becomes."""
        result = len(self.varies) - 1
        body = {value: step for value, step in self.steps.items() if self.varies[value] or value == result}
        prologue = {value: step for value, step in self.steps.items() if value not in body}
        registers = self._allocate(result)

        def listing(steps: dict[int, Step]) -> list[_Instruction]:
            return [
                (s.name, registers[value], [registers[x] for x in s.operands], s.immediate)
                for value, s in steps.items()
            ]

        steps = list(body.values())
        # A lone step needs no temporaries, and a scaled add reads only the first element of each scale.
        streams = len(steps) == 1 and all(self.varies[x] for x in _whole_operands(steps[0]))
        chain = (
            self._chain(body, registers) if not streams and all(s.name in _CHAINABLE for s in steps) else []
        )
        indexed = any(INDEX in step.operands for step in steps)
        count = max(registers.values()) + 1
        return _native.Program(
            listing(prologue),
            listing(body),
            chain,
            overflow,
            count,
            self.varying_inputs,
            indexed,
            streams or bool(chain),
        )

    def _allocate(self, result: int) -> dict[int, int]:
        """Gives each value a register. Those of the body are used again, to stay in the cache."""
        count = FIRST_INPUT + len(self.varying_inputs)
        registers = {value: value for value in range(count)}
        last_use = {x: value for value, step in self.steps.items() for x in step.operands}
        free: list[int] = []
        for value, step in self.steps.items():
            if value == result:
                registers[value] = OUT
            elif self.varies[value] and free:
                registers[value] = free.pop()
            else:
                registers[value], count = count, count + 1
            dead = (x for x in dict.fromkeys(step.operands) if last_use[x] == value)
            free += [registers[x] for x in dead if x in self.steps and self.varies[x]]
        return registers

    def _chain(self, body: dict[int, Step], registers: dict[int, int]) -> list[_Link]:
        """The body for an accumulator machine, which holds a half value as the float that it equals."""
        links: list[_Link] = []
        products = self._scaled_inputs(body)
        body = {value: step for value, step in body.items() if value not in products}

        def link(op: str, value: int = OUT) -> None:
            value, factor = products.get(value, (value, OUT))
            streamed = registers[value] == OUT or (value not in self.steps and self.varies[value])
            stride = streamed * (2 if op.endswith("half") else 4)
            links.append((_LINK_OPS[op], registers[value], stride, registers[factor]))

        uses = Counter(x for step in body.values() for x in step.operands)
        following = dict(zip(body, list(body.values())[1:], strict=False))
        held = None
        for value, (name, operands, _) in body.items():
            op = name.partition(".")[0]
            if held not in operands:
                held = operands[0]
                link("load_half" if op == "widen" and held not in body else "load", held)
            if len(operands) == 2:
                link(*((op, operands[1]) if held == operands[0] else (f"{op}_reversed", operands[0])))
            elif op not in ("widen", "narrow"):
                link(op)
            held = value
            if value not in following:
                link("store_half" if op == "narrow" else "store")
                break
            if op == "narrow":
                link("round_half")
            if uses[value] > 1 or value not in following[value].operands:
                link("store", value)
        return links

    def _scaled_inputs(self, body: dict[int, Step]) -> dict[int, tuple[int, int]]:
        """The products of an input and a constant. The link that reads one computes it on the way."""
        products = {}
        for value, step in list(body.items())[:-1]:
            if step.name == "multiply.f32":
                factor, x = sorted(step.operands, key=self.varies.__getitem__)
                if x not in self.steps and not self.varies[factor]:
                    products[value] = x, factor
        return products


def _whole_operands(step: Step) -> tuple[int, ...]:
    return step.operands[:2] if step.name.startswith("scaled_add") else step.operands
