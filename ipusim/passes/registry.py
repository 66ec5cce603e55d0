"""Users' passes, and their places among the built-in ones."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, TypeAlias, TypeVar

from ipusim.errors import Error, unknown
from ipusim.ir import Graph
from ipusim.passes.manager import Pass
from ipusim.passes.rewrite import Pattern, rewrite

Place: TypeAlias = tuple[Literal["before", "after"], str]
FunctionT = TypeVar("FunctionT", bound=Callable[[Graph], object])

_LAST_PLACE = "Schedule"  # from there on, the order of the nodes is fixed
_REGISTERED: dict[str, tuple[Pass, Place]] = {}


def register(pattern: Pattern) -> Pattern:
    """Have every later compilation apply the pattern to its forward graph, as an optional pass.

    Patterns run in the order of their registration, inside loops too. They come after the built-in clean-up,
    and before precision, placement and autodiff. `disable_passes` can name one, and so can a node's
    attribute `__exclude_patterns`.
    """
    applying = Pass(pattern.name, rewrite, [pattern], pattern.name, everywhere=True, optional=True)
    _REGISTERED[pattern.name] = applying, ("before", "SetPrecision")
    return pattern


def graph_pass(
    *, after: str = "", before: str = "", name: str = "", everywhere: bool = False
) -> Callable[[FunctionT], FunctionT]:
    """Have every later compilation call the function with its graph, next to the first pass of that name.

    With `everywhere`, it is called with each region first. The graph is verified afterwards.
    """
    if bool(after) == bool(before):
        raise Error("a graph pass needs one place: after=PASS or before=PASS")

    def decorate(function: FunctionT) -> FunctionT:
        new = Pass(name or function.__name__, function, everywhere=everywhere, optional=True, verified=True)
        _REGISTERED[new.name] = new, ("after", after) if after else ("before", before)
        return function

    return decorate


def registered_passes() -> list[Pass]:
    return [each for each, _ in _REGISTERED.values()]


def with_registered(built_in: Sequence[Pass]) -> list[Pass]:
    """Those at one place keep the order of their registration."""
    waiting: dict[Place, list[Pass]] = {}
    for each, place in _REGISTERED.values():
        if any(each.name == other.name for other in built_in):
            raise Error(f"a built-in pass is named {each.name}; give yours another name")
        waiting.setdefault(place, []).append(each)

    def surrounded(passes: Sequence[Pass]) -> Iterator[Pass]:
        for each in passes:
            yield from surrounded(waiting.pop(("before", each.name), ()))
            yield each
            yield from surrounded(waiting.pop(("after", each.name), ()))

    passes = list(surrounded(built_in))
    names = [each.name for each in passes]
    for (side, name), [first, *_] in waiting.items():
        raise unknown(f"pass for {first.name} to run {side}", name, dict.fromkeys(names))
    if late := [name for name in names[names.index(_LAST_PLACE) :] if name in _REGISTERED]:
        raise Error(
            f"the pass {late[0]} would run after {_LAST_PLACE}, which fixes the order; put it before that"
        )
    return passes
