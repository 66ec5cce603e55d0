"""What a choice of variables takes. Those that are never live together do not add up."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from ipusim.profile.records import Memory, Variable


class _Part(NamedTuple):
    """What one IPU holds of a variable."""

    variable: Variable
    ipu: int
    bytes: int


@dataclass(frozen=True, repr=False)
class MemoryUse:
    """What some variables take, on a tile, on an IPU or in one replica."""

    _parts: list[_Part]

    @property
    def bytes(self) -> int:
        """The most that the variables take at one time.

        IPUs have memories of their own, so the most on each is added up.
        """
        by_ipu: dict[int, list[tuple[Variable, int]]] = {}
        for variable, ipu, size in self._parts:
            by_ipu.setdefault(ipu, []).append((variable, size))
        return sum(map(most_at_once, by_ipu.values()))

    @property
    def always_live_bytes(self) -> int:
        """The part of `bytes` that is always live."""
        return sum(x.bytes for x in self._parts if x.variable.always_live)

    @property
    def by_category(self) -> dict[str, int]:
        """The `bytes` of each category alone, largest first."""
        return self._by(lambda x: x.category)

    @property
    def by_layer(self) -> dict[str, int]:
        """The `bytes` of each layer alone. Variables without a module are under ""."""
        return self._by(lambda x: x.layer)

    @property
    def by_module(self) -> dict[str, int]:
        """The `bytes` of each module alone, without the modules inside it."""
        return self._by(lambda x: x.module)

    @property
    def variables(self) -> list[Variable]:
        """The variables that were found, largest first."""
        sizes: Counter[Variable] = Counter()
        for variable, _, size in self._parts:
            sizes[variable] += size
        return [variable for variable, _ in sizes.most_common()]

    def __repr__(self) -> str:
        return f"<MemoryUse of {self.bytes:,} bytes: {self.by_category}>"

    def _by(self, key: Callable[[Variable], str]) -> dict[str, int]:
        groups: dict[str, list[_Part]] = {}
        for part in self._parts:
            groups.setdefault(key(part.variable), []).append(part)
        return dict(Counter({name: MemoryUse(parts).bytes for name, parts in groups.items()}).most_common())


def memory_use(
    memory: Memory, search: str, category: str | None, tiles_by_ipu: Sequence[range], copies: int
) -> MemoryUse:
    """Each variable counts `copies` times, for the shards that hold one each."""
    modules = {x.module for x in memory.variables} - {""}
    tests = [_test_for(word, modules) for word in search.split()]
    found = [x for x in memory.variables if category in (None, x.category) and all(test(x) for test in tests)]
    parts = []
    for ipu, tiles in enumerate(tiles_by_ipu):
        sizes = (copies * memory.counts.totals_on(tiles)).tolist()
        parts += [_Part(x, ipu, sizes[x.bytes_row]) for x in found if sizes[x.bytes_row]]
    return MemoryUse(parts)


def _test_for(word: str, modules: set[str]) -> Callable[[Variable], object]:
    """The rules are those of the page's search.js, so that both find the same."""

    def dotted(path: str) -> str:
        return f".{path.replace('/', '.')}."

    name = dotted(word.strip("./"))
    named = {x for x in modules if dotted(x).startswith(name)} or {x for x in modules if name in dotted(x)}
    if named:
        return lambda x: x.module in named
    pattern = re.compile(re.escape(word) + r"(?!\d)" * word[-1].isdigit(), re.IGNORECASE)
    return lambda x: pattern.search(f"{x.name}\n{x.module}\n{x.category}")


def most_at_once(sized: Iterable[tuple[Variable, int]]) -> int:
    changes: Counter[int] = Counter()
    for variable, size in sized:
        changes[variable.first] += size
        changes[variable.last + 1] -= size
    return max(accumulate(changes[moment] for moment in sorted(changes)), default=0)
