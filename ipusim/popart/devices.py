"""Devices. Each is a chip and a number of IPUs to simulate, and every one is always available."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from ipusim.errors import Error, unknown
from ipusim.popart.enums import DeviceConnectionType, DeviceSelectionCriterion, DeviceType, SyncPattern
from ipusim.target import Target
from ipusim.tile.graph import MOST_IPUS

CHIPS = {"ipu1": "gc2", "ipu2": "gc200", "ipu21": "c600"}
_OPTIONS = ("numIPUs", "tilesPerIPU", "ipuVersion", "compileIPUCode", "syncPattern")
_MODEL_TILES = 4


@dataclass
class DeviceInfo:
    type: DeviceType
    numIpus: int
    target: Target
    version: str
    whole_chip: bool
    connectionType: DeviceConnectionType = DeviceConnectionType.Always
    isAttached: bool = True
    id: int = 0

    @property
    def tilesPerIPU(self) -> int:
        return self.target.tiles

    tilesPerIpu = tilesPerIPU

    @property
    def numWorkerContexts(self) -> int:
        return self.target.workers

    def attach(self) -> bool:
        self.isAttached = True
        return True

    tryAttachUntilTimeout = attach

    def detach(self) -> None:
        self.isAttached = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.detach()


class DeviceManager:
    """A chip is an `ipuVersion`, or else anything that `ipusim.Target.load` takes, such as "bow".

    `prepareDevice` raises `OutOfMemoryException` only on a device with all of its chip's tiles. On a CPU
    device it never does, and `run` warns. An offline device compiles and profiles, but does not run.
    """

    def createCpuDevice(self) -> DeviceInfo:
        return _device(DeviceType.Cpu, {})

    def createIpuModelDevice(self, opts: Mapping[str, Any]) -> DeviceInfo:
        return _device(DeviceType.IpuModel, {"tilesPerIPU": _MODEL_TILES, **opts})

    def createSimDevice(self, opts: Mapping[str, Any]) -> DeviceInfo:
        return _device(DeviceType.Sim, {"tilesPerIPU": _MODEL_TILES, **opts})

    def createOfflineIPUDevice(self, opts: Mapping[str, Any]) -> DeviceInfo:
        return _device(DeviceType.OfflineIpu, opts, DeviceConnectionType.Never)

    def acquireAvailableDevice(
        self,
        numIpus: int = 1,
        tilesPerIpu: int = 0,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
        selectionCriterion: DeviceSelectionCriterion = DeviceSelectionCriterion.First,
    ) -> DeviceInfo:
        return _device(DeviceType.Ipu, {"numIPUs": numIpus, "tilesPerIPU": tilesPerIpu}, connectionType)

    tryAcquireAvailableDevice = acquireAvailableDevice

    def acquireDeviceById(
        self,
        id: int,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
    ) -> DeviceInfo:
        """A single IPU."""
        device = _device(DeviceType.Ipu, {}, connectionType)
        device.id = id
        return device

    tryAcquireDeviceById = acquireDeviceById

    def enumerateDevices(
        self,
        pattern: SyncPattern = SyncPattern.Full,
        numIpus: int = 1,
        deviceType: DeviceType = DeviceType.Ipu,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
        tilesPerIPU: int = 0,
    ) -> list[DeviceInfo]:
        return [_device(deviceType, {"numIPUs": numIpus, "tilesPerIPU": tilesPerIPU}, connectionType)]

    def setOnDemandAttachTimeout(self, attachTimeout: float) -> None:
        """Attaching never waits."""


def _device(
    type: DeviceType,
    options: Mapping[str, Any],
    connection: DeviceConnectionType = DeviceConnectionType.Always,
) -> DeviceInfo:
    for name in options:
        if name not in _OPTIONS:
            raise unknown("device option", name, _OPTIONS)
    ipus = _count("numIPUs", options.get("numIPUs", 1))
    tiles = _count("tilesPerIPU", options.get("tilesPerIPU"))
    if not 1 <= ipus <= MOST_IPUS:
        raise Error(f"a device has from 1 to {MOST_IPUS} IPUs, not {ipus}")
    version = options.get("ipuVersion", "ipu2")
    chip = Target.load(CHIPS.get(version, version))
    target = Target.load(chip, tiles=tiles) if tiles else chip
    attached = connection is DeviceConnectionType.Always
    return DeviceInfo(type, ipus, target, str(version), target.tiles >= chip.tiles, connection, attached)


def _count(name: str, given: object) -> int:
    """Scripts give numbers as strings too."""
    if not str(given or 0).isdecimal():
        raise Error(f"{name} must be a whole number, not {given!r}")
    return int(str(given or 0))
