"""Where and when a node runs."""

from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum

from ipusim.dtypes import DType
from ipusim.ir.records import Record


class Context(Enum):
    """The part of the program in which a node runs."""

    NORMAL = "Normal"
    ACCUMULATE_OUTER = "AccumulateOuterFragment"
    OPTIMIZER_FROM_HOST = "OptimizerFromHostFragment"


MAIN = "main"
"""The program of a graph that has only one."""
RUN_ORDER = (Context.OPTIMIZER_FROM_HOST, Context.NORMAL, Context.ACCUMULATE_OUTER)


@dataclass(frozen=True)
class Settings(Record):
    """A node made from another inherits these."""

    ipu: int | None = None
    stage: int | None = None
    program: str = MAIN
    context: Context = Context.NORMAL
    priority: float = 0.0  # of the nodes that are ready, the highest runs first
    partials: DType | None = None  # for matmuls and convolutions; None follows the compile options
    memory_proportion: float | None = None
    excluded_patterns: frozenset[str] = frozenset()
    inplace_priorities: tuple[tuple[str, float], ...] = ()  # by `Node.variant`; the others have the default
    recompute: bool | None = None  # run it again for the backward pass; False makes it a checkpoint
    backward: bool = False  # a gradient or an update; autodiff leaves it its forward node's IPU and stage
    scope: object = None  # the region that it belongs to, while that is opened

    @property
    def section(self) -> Hashable:
        """Equal for the nodes that run one after another, on one micro-batch."""
        return self.program, self.context, self.stage if self.context is Context.NORMAL else None
