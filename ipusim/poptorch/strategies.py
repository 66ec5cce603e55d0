"""Execution strategies: which stage and which IPU each block of a model gets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Self

from ipusim.errors import Error, unknown
from ipusim.poptorch.enums import AutoStage


class Position(NamedTuple):
    stage: int
    ipu: int


class Stage:
    """Blocks that run together on one IPU."""

    def __init__(self, *block_ids: str) -> None:
        assert all(isinstance(each, str) for each in block_ids), f"block ids are strings, not {block_ids}"
        self.blocks = block_ids
        self.ipu_id: int | None = None

    def ipu(self, ipu: int) -> Self:
        self.ipu_id = checked_ipu(ipu)
        return self


class Strategy:
    """It takes an `AutoStage`, or the stages in order, each a `Stage`, a block's id or a list of ids."""

    is_pipelined: ClassVar[bool]

    def __init__(self, *stages: AutoStage | Stage | str | Sequence[str]) -> None:
        self.automatic = AutoStage.SameAsIpu
        self.stages: list[Stage] = []
        for each in stages:
            if isinstance(each, AutoStage):
                assert len(stages) == 1, "give either an AutoStage or the stages"
                self.automatic = each
            elif isinstance(each, Stage):
                self.stages.append(each)
            else:
                self.stages.append(Stage(each) if isinstance(each, str) else Stage(*each))
        blocks = [block for stage in self.stages for block in stage.blocks]
        assert len(blocks) == len(set(blocks)), f"a block can be in only one stage, but they hold {blocks}"

    def stage(self, block_id: str) -> Stage:
        for stage in self.stages:
            if block_id in stage.blocks:
                return stage
        known = [block for stage in self.stages for block in stage.blocks]
        raise Error(
            f"no stage of the execution strategy holds this block: {unknown('block', block_id, known)}"
        )


class PipelinedExecution(Strategy):
    """The stages work on different micro-batches at once."""

    is_pipelined = True


class ShardedExecution(Strategy):
    """The stages take turns."""

    is_pipelined = False


class Placer:
    """Follows a strategy through one trace, in which the blocks come up one by one."""

    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        self._stages: dict[str, int] = {}
        self.start = Position(0, strategy.stages[0].ipu_id or 0 if strategy.stages else 0)
        """Of whatever comes before the first block."""

    def position(self, block: str, ipu: int | None) -> Position:
        """A stage's IPU beats the block's. With neither, it is the stage's number."""
        strategy = self._strategy
        if strategy.stages:
            stage = strategy.stage(block)
            number, ipu = strategy.stages.index(stage), ipu if stage.ipu_id is None else stage.ipu_id
        elif strategy.automatic is AutoStage.AutoIncrement:
            number = self._stages.setdefault(block, len(self._stages) + 1)
        elif ipu is None:
            number = self._stages.setdefault(block, max(self._stages.values(), default=-1) + 1)
        else:
            number = self._stages[block] = ipu
        return Position(number, number if ipu is None else ipu)


def checked_ipu(ipu: object) -> int:
    assert isinstance(ipu, int) and ipu >= 0, f"an IPU's id is a whole number of at least 0, not {ipu!r}"
    return ipu
