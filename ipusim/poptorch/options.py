"""`Options`. Each setter is translated, has no effect here, or is refused by name."""

from __future__ import annotations

import functools
import json
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from ipusim.errors import Error
from ipusim.popart.devices import CHIPS
from ipusim.poptorch import enums
from ipusim.poptorch.enums import CommGroupType, ConnectionType, OutputMode, SyncPattern
from ipusim.poptorch.option_groups import (
    DistributedOptions,
    Group,
    JitOptions,
    PopartOptions,
    PrecisionOptions,
    TensorLocationOptions,
    TensorLocationSettings,
    TrainingOptions,
    whole,
)
from ipusim.poptorch.strategies import PipelinedExecution, Strategy
from ipusim.target import Target

__all__ = ["Anchor", "ConfigFileError", "Options", "TensorLocationSettings"]

_DistributedOptions = DistributedOptions  # launchers subclass it under this name


class ConfigFileError(Error):
    """A line that `loadFromFile` cannot apply."""


class Anchor(NamedTuple):
    tensor: str
    mode: OutputMode  # Default follows `outputMode`
    period: int


class Options(Group):
    def __init__(self) -> None:
        self.device_iterations = 1
        self.replication_factor = 1
        self.output_mode = OutputMode.Default
        self.output_return_period = 1
        self.anchored_tensors: Mapping[str, Anchor] = {}
        self.execution_strategy: Strategy | None = None
        self.available_memory_proportion: Mapping[int, float] = {}
        self.auto_round_num_ipus = False
        self.random_seed: int | None = None
        self.target: str | os.PathLike[str] | Target = "gc200"
        self.connection_type = ConnectionType.Always
        self.synthetic_data = False
        self.broadcast_buffers = True
        self.updatable_named_buffers: Sequence[str] = ()
        self.log_cycle_count = False
        self.profile_dir: str | None = None
        self.model_name: str | None = None
        self.log_dir = "."
        self.sync_pattern = SyncPattern.Full
        self.Training = TrainingOptions()
        self.Precision = PrecisionOptions()
        self.TensorLocations = TensorLocationOptions()
        self.Distributed = DistributedOptions()
        self.Jit = JitOptions()
        self._Popart = PopartOptions()
        self._apply_defaults(os.environ.get("POPTORCH_DEFAULT_OPTIONS") or "{}")

    @property
    def micro_batches(self) -> int:
        """How many one call takes."""
        return self.device_iterations * self.Training.gradient_accumulation * self.replication_factor

    @property
    def _execution_strategy(self) -> Strategy:
        return self.execution_strategy or PipelinedExecution()

    def deviceIterations(self, device_iterations: int) -> Self:
        return self.set(device_iterations=whole("deviceIterations", device_iterations))

    def replicationFactor(self, replication_factor: int) -> Self:
        return self.set(replication_factor=whole("replicationFactor", replication_factor))

    def inputReplicaGrouping(self, input_group_size: int, input_group_type: CommGroupType) -> Self:
        if input_group_size != 1:
            raise Error("inputReplicaGrouping is not supported; repeat the input for each replica instead")
        return self.set()

    def outputMode(self, output_mode: OutputMode, output_return_period: int | None = None) -> Self:
        period = _period(output_mode, output_return_period)
        return self.set(output_mode=output_mode, output_return_period=period)

    def defaultOutputMode(self) -> bool:
        return self.output_mode is OutputMode.Default

    def anchorTensor(
        self,
        short_name: str,
        long_name: str,
        output_mode: OutputMode | None = None,
        output_return_period: int = 1,
    ) -> Self:
        mode = OutputMode.Default if output_mode is None else output_mode
        anchor = Anchor(long_name, mode, _period(mode, output_return_period))
        return self.set(anchored_tensors={**self.anchored_tensors, short_name: anchor})

    def setExecutionStrategy(self, strategy: Strategy) -> Self:
        assert isinstance(strategy, Strategy), (
            f"setExecutionStrategy takes a PipelinedExecution or a ShardedExecution, not {strategy!r}"
        )
        return self.set(execution_strategy=strategy)

    def setAvailableMemoryProportion(self, available_memory_proportion: Mapping[str, float]) -> Self:
        by_ipu = {}
        for key, share in available_memory_proportion.items():
            found = re.fullmatch(r"IPU(\d+)", str(key))
            assert found, f"setAvailableMemoryProportion takes keys such as 'IPU0', not {key!r}"
            by_ipu[int(found[1])] = float(share)
        return self.set(available_memory_proportion=by_ipu)

    def autoRoundNumIPUs(self, auto_round_num_ipus: bool = True) -> Self:
        return self.set(auto_round_num_ipus=bool(auto_round_num_ipus))

    def randomSeed(self, random_seed: int) -> Self:
        """It seeds torch too, at once."""
        self.set(random_seed=whole("randomSeed", random_seed, least=0))
        torch.manual_seed(random_seed)
        return self

    def setTarget(self, target: str | os.PathLike[str] | Target) -> Self:
        """The chip to simulate, as `ipusim.compile` takes it. PopTorch has no such setter."""
        return self.set(target=target)

    def useOfflineIpuTarget(self, ipu_version: int = 2) -> Self:
        assert f"ipu{ipu_version}" in CHIPS, f"the IPU's version is 1, 2 or 21, not {ipu_version!r}"
        return self.set(target=CHIPS[f"ipu{ipu_version}"], connection_type=ConnectionType.Never)

    def connectionType(self, connection_type: ConnectionType) -> Self:
        return self.set(connection_type=ConnectionType(connection_type))

    def enableSyntheticData(self, enabled: bool) -> Self:
        return self.set(synthetic_data=bool(enabled))

    def broadcastBuffers(self, broadcast_buffers: bool = True) -> Self:
        return self.set(broadcast_buffers=bool(broadcast_buffers))

    def updatableNamedBuffers(self, buffers: Sequence[str]) -> Self:
        assert not isinstance(buffers, str), f"updatableNamedBuffers takes a list of names, not {buffers!r}"
        return self.set(updatable_named_buffers=tuple(buffers))

    def logCycleCount(self, log_cycle_count: bool) -> Self:
        return self.set(log_cycle_count=bool(log_cycle_count))

    def enableProfiling(self, profile_dir: str | os.PathLike[str] | None = None) -> Self:
        return self.set(profile_dir=os.fspath(profile_dir or "."))

    def modelName(self, name: str) -> Self:
        return self.set(model_name=name)

    def logDir(self, log_dir: str) -> Self:
        return self.set(log_dir=log_dir)

    def syncPattern(self, sync_pattern: SyncPattern) -> Self:
        return self.set(sync_pattern=SyncPattern(sync_pattern))

    enableExecutableCaching = useIpuModel = useIpuId = enableStableNorm = Group._without_effect
    showCompilationProgressBar = maxRepeatLogs = relaxOptimizerAttributesChecks = Group._without_effect
    disableModuleNamescope = appendToLocationExcludes = Group._without_effect

    def loadFromFile(self, filepath: str | os.PathLike[str]) -> Self:
        """Each line is Python: a setter's call, such as `Training.gradientAccumulation(4)`."""
        names = {"options": self.set(), "poptorch": sys.modules["ipusim.poptorch"], "torch": torch}
        for number, line in enumerate(map(str.strip, Path(filepath).read_text().splitlines()), 1):
            if line and not line.startswith("#"):
                try:
                    eval(f"options.{line}", names)
                except Exception as error:
                    raise ConfigFileError(
                        f"{filepath}, line {number}: cannot apply {line}: {error}"
                    ) from error
        return self

    def _apply_defaults(self, text: str) -> None:
        """`text` is a JSON object of setters by dotted path, each with an argument or a list of them."""
        try:
            for path, given in json.loads(text).items():
                setter: Any = functools.reduce(getattr, path.split("."), self)
                setter(*map(_decoded, given if isinstance(given, list) else [given]))
        except (AssertionError, AttributeError, KeyError, TypeError, ValueError) as error:
            raise Error(f"cannot apply POPTORCH_DEFAULT_OPTIONS: {error}") from error


def _period(mode: OutputMode, period: int | None) -> int:
    assert isinstance(mode, OutputMode), f"an output mode is an OutputMode, not {mode!r}"
    return whole("the period of OutputMode.EveryN", period) if mode is OutputMode.EveryN else 1


def _decoded(argument: object) -> object:
    """JSON has strings such as "OutputMode.All" for the members of enumerations."""
    kind, dot, member = str(argument).partition(".")
    return getattr(enums, kind)[member] if dot and hasattr(enums, kind) else argument
