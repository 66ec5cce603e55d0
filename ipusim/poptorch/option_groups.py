"""The groups inside `Options`, such as `options.Training`, and what they have in common with it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from copy import deepcopy
from numbers import Integral
from typing import Any, Self

import torch

from ipusim.errors import Error, unknown
from ipusim.poptorch.enums import MeanReductionStrategy, ReductionType


def whole(setter: str, value: object, least: int = 1) -> int:
    assert isinstance(value, Integral) and int(value) >= least, (
        f"{setter} takes a whole number of at least {least}, not {value!r}"
    )
    return int(value)


class Group:
    """Settings as attributes, which only `set` changes. Each setter returns its group, for chaining."""

    _frozen = False

    def set(self, /, **values: Any) -> Self:
        self.checkIsFrozen()
        for name in values.keys() - vars(self).keys():
            raise unknown("option", name, vars(self))
        vars(self).update(values)
        return self

    def checkIsFrozen(self) -> None:
        if self._frozen:
            raise AttributeError(
                "Can't modify frozen Options: a model or a DataLoader uses them; change a clone() instead"
            )

    def freeze(self) -> None:
        vars(self)["_frozen"] = True
        for each in vars(self).values():
            if isinstance(each, Group):
                each.freeze()

    def clone(self) -> Self:
        """A copy that is not frozen."""
        return deepcopy(self)

    def toDict(self) -> dict[str, Any]:
        return {name: x.toDict() if isinstance(x, Group) else x for name, x in self.__getstate__().items()}

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "_frozen"}

    def __setattr__(self, name: str, value: Any) -> None:
        self.checkIsFrozen()
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={x!r}' for k, x in self.__getstate__().items())})"

    def _without_effect(self, *arguments: Any, **keywords: Any) -> Self:
        """The setter of an option that changes neither the results nor the program here."""
        return self.set()


class TrainingOptions(Group):
    def __init__(self) -> None:
        self.gradient_accumulation = 1
        self.accumulation_and_replication_reduction_type = ReductionType.Mean
        self.meanAccumulationAndReplicationReductionStrategy = MeanReductionStrategy.Post
        self.automatic_loss_scaling = False

    def gradientAccumulation(self, gradient_accumulation: int) -> Self:
        return self.set(gradient_accumulation=whole("gradientAccumulation", gradient_accumulation))

    def accumulationAndReplicationReductionType(self, reduction_type: ReductionType) -> Self:
        if reduction_type is not ReductionType.Sum and reduction_type is not ReductionType.Mean:
            raise ValueError(f"gradients are reduced by ReductionType.Sum or Mean, not by {reduction_type!r}")
        return self.set(accumulation_and_replication_reduction_type=reduction_type)

    def setMeanAccumulationAndReplicationReductionStrategy(
        self, mean_reduction_strategy: MeanReductionStrategy
    ) -> Self:
        strategy = MeanReductionStrategy(mean_reduction_strategy)
        if strategy is MeanReductionStrategy.PostAndLoss:
            raise Error("MeanReductionStrategy.PostAndLoss is not supported; use Post or Running")
        return self.set(meanAccumulationAndReplicationReductionStrategy=strategy)

    def setAutomaticLossScaling(self, enabled: bool) -> Self:
        return self.set(automatic_loss_scaling=bool(enabled))

    def setConvolutionDithering(self, enabled: bool) -> Self:
        if enabled:
            raise Error("Training.setConvolutionDithering is not supported; leave it off")
        return self.set()


class PrecisionOptions(Group):
    def __init__(self) -> None:
        self.partials_type = torch.float32
        self.stochastic_rounding = False
        self.floating_point_exceptions = False

    def setPartialsType(self, dtype: torch.dtype) -> Self:
        if dtype not in (torch.float16, torch.float32):
            raise ValueError(f"setPartialsType takes torch.float16 or torch.float32, not {dtype!r}")
        return self.set(partials_type=dtype)

    def enableStochasticRounding(self, enabled: bool) -> Self:
        return self.set(stochastic_rounding=bool(enabled))

    def enableFloatingPointExceptions(self, enabled: bool) -> Self:
        return self.set(floating_point_exceptions=bool(enabled))

    halfFloatCasting = runningStatisticsAlwaysFloat = Group._without_effect


class JitOptions(Group):
    def traceModel(self, trace_model: bool) -> Self:
        if trace_model:
            raise Error("Jit.traceModel(True) is not supported; remove the call")
        return self.set()


class TensorLocationSettings(Group):
    def __init__(self) -> None:
        self.onChip = True
        self.sharded = False
        self.onIOTiles = False

    def useOnChipStorage(self, use: bool = True) -> Self:
        return self.set(onChip=bool(use))

    def useReplicatedTensorSharding(self, use: bool = True) -> Self:
        return self.set(sharded=bool(use))

    def useIOTilesToStore(self, use: bool = True) -> Self:
        return self.set(onIOTiles=bool(use))

    useIOTilesToLoad = minElementsForOffChip = minElementsForReplicatedTensorSharding = Group._without_effect


class TensorLocationOptions(Group):
    def __init__(self) -> None:
        self.io_tiles = 0
        self.location_activation = TensorLocationSettings().toDict()
        self.location_weight = TensorLocationSettings().toDict()
        self.location_optimizer = TensorLocationSettings().toDict()
        self.location_accumulator = TensorLocationSettings().toDict()

    def numIOTiles(self, num_tiles: int) -> Self:
        assert num_tiles in range(32, 193, 2), f"numIOTiles takes 32, 34, ... or 192, not {num_tiles!r}"
        return self.set(io_tiles=int(num_tiles))

    def setActivationLocation(self, location: TensorLocationSettings) -> Self:
        return self.set(location_activation=_location(location))

    def setWeightLocation(self, location: TensorLocationSettings) -> Self:
        return self.set(location_weight=_location(location))

    def setOptimizerLocation(self, location: TensorLocationSettings) -> Self:
        return self.set(location_optimizer=_location(location))

    def setAccumulatorLocation(self, location: TensorLocationSettings) -> Self:
        return self.set(location_accumulator=_location(location))


def _location(given: object) -> dict[str, Any]:
    assert isinstance(given, TensorLocationSettings), f"a location is a TensorLocationSettings, not {given!r}"
    return given.toDict()


class DistributedOptions(Group):
    """Which share of a dataset a `DataLoader` gives this process."""

    def __init__(self) -> None:
        self.distributed_process_id = 0
        self.num_distributed_processes = 1

    @property
    def processId(self) -> int:
        return self.distributed_process_id

    @property
    def numProcesses(self) -> int:
        return self.num_distributed_processes

    def configureProcessId(self, process_id: int, num_processes: int) -> Self:
        count = whole("configureProcessId", num_processes)
        assert process_id in range(count), f"{count} processes have ids below {count}, not {process_id!r}"
        return self.set(distributed_process_id=int(process_id), num_distributed_processes=count)

    def setEnvVarNames(self, var_num_processes: str, var_process_id: str) -> Self:
        process, count = os.environ.get(var_process_id, 0), os.environ.get(var_num_processes, 1)
        return self.configureProcessId(int(process), int(count))

    def disable(self) -> Self:
        return self.configureProcessId(0, 1)


class PopartOptions(Group):
    """Fields of PopART's `SessionOptions`, by dotted path. They are checked when a model is compiled."""

    def __init__(self) -> None:
        self.options: Mapping[str, Any] = {}

    def set(self, key: str, value: Any) -> Self:  # type: ignore[override]
        return super().set(options={**self.options, key: value})

    def setEngineOptions(self, engine_options: Mapping[str, str]) -> Self:
        return self.set("engineOptions", engine_options)

    def setPatterns(self, patterns: Mapping[str, bool], level: int = 2) -> Self:
        """Our compiler chooses its own passes."""
        return super().set()
