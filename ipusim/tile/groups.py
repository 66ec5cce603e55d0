"""Who takes part in a collective."""

from dataclasses import dataclass
from numbers import Integral
from typing import TypeAlias

from ipusim.errors import Error


@dataclass(frozen=True)
class Replicas:
    """Each replica is in one group of `size`, whose members are `stride` apart. None is as many as can be.

    Of four replicas, `Replicas(2)` pairs 0 with 1 and 2 with 3, and `Replicas(2, 2)` 0 with 2 and 1 with 3.
    Each shard is in a group with the same shard of the other replicas.
    """

    size: int | None = None
    stride: int = 1

    def __post_init__(self) -> None:
        _check_counts(self, 1 if self.size is None else self.size, self.stride)

    def groups(self, replicas: int) -> list[range]:
        span = self.size * self.stride if self.size else replicas
        if replicas % span or span % self.stride:
            raise Error(f"{replicas} replicas do not divide into groups of {self}")
        starts = range(0, replicas, span)
        return [
            range(start + each, start + span, self.stride) for start in starts for each in range(self.stride)
        ]

    def __str__(self) -> str:
        return f"{self.size or 'all'} replicas" + f", {self.stride} apart" * (self.stride > 1)


@dataclass(frozen=True)
class Shards:
    """All the real IPUs that one IPU of the graph stands for, in one replica."""

    def __str__(self) -> str:
        return "all shards"


@dataclass(frozen=True)
class Ipus:
    """So many IPUs of one replica. Each run of `size` tensors has one on each, and all are laid out alike."""

    size: int

    def __post_init__(self) -> None:
        _check_counts(self, self.size)

    def __str__(self) -> str:
        return f"{self.size} IPUs"


Group: TypeAlias = Replicas | Shards | Ipus


def _check_counts(group: Group, *counts: int) -> None:
    if not all(isinstance(count, Integral) and count >= 1 for count in counts):
        raise Error(f"a group is described by whole numbers from 1 up, unlike {group!r}")
