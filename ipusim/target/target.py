"""The constants of one chip and of the system round it, and their TOML form."""

from __future__ import annotations

import json
import math
import numbers
import os
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any

from ipusim.errors import Error, unknown

FORMAT = 1
BASES = ("published", "derived", "fitted", "guessed")
_CHIPS = Path(__file__).parent / "chips"


def builtin_names() -> list[str]:
    return ["gc2", "gc200", "bow", "c600"]


def _constant(phase: str, meaning: str, least: float = 0, most: float = 1e15) -> Any:
    return field(metadata={"phase": phase, "meaning": meaning, "least": least, "most": most})


_compute, _exchange, _link, _host, _memory = (
    partial(_constant, phase) for phase in ("compute", "exchange", "link", "host", "memory")
)


@dataclass(frozen=True, eq=False)
class Target:
    """Only independent constants are fields. What follows from them is computed, so it follows a change."""

    name: str

    tiles: int = _memory("tiles on one IPU", 1, 32_768)
    tile_bytes: int = _memory("memory of one tile", 1, 2**40)
    clock_hz: float = _compute("tile clock", 1)
    workers: int = _compute("threads that take turns on a tile, one cycle each", 1, 64)
    vector_bytes: int = _compute("width of the data path, and alignment of variables", 4, 1024)
    launch_cycles: int = _compute("starting a compute set", 0, 1e9)
    reduce_setup_cycles: int = _compute("a reduction vertex unpacking its description", 0, 1e9)

    amp_units_float: int = _compute("AMP units on float operands", 1, 4096)
    amp_units_half: int = _compute("AMP units on half operands with float partials", 1, 4096)
    amp_units_half_partials: int = _compute("AMP units on half operands with half partials", 1, 4096)
    amp_units_fp8: int = _compute("AMP units on FP8 operands; 0 if the chip has no FP8", 0, 4096)
    amp_load_bytes_per_cycle: float = _compute("loading weights into the AMP", 0.01)
    amp_setup_cycles: int = _compute("starting a matmul or convolution vertex", 0, 1e9)
    amp_block_cycles: int = _compute("the supervisor's work on each block of weights", 0, 1e9)
    mac_tap_cycles: float = _compute("moving a dot product on to the kernel's next tap", 0, 1e9)
    narrow_convolutions: int = _compute("1 if the library has methods for groups of few channels", 0, 1)
    padding_cycles: int = _compute("copying out one short row of channels, with zeros after it", 0, 1e9)

    sync_cycles: int = _exchange("barrier over the tiles of one IPU", 0, 1e9)
    exchange_latency_cycles: int = _exchange("first byte to a nearby tile", 0, 1e9)
    exchange_crossing_cycles: int = _exchange("more for the first byte across the whole chip", 0, 1e9)
    exchange_turnaround_cycles: int = _exchange("more for a tile that both sends and receives", 0, 1e9)
    exchange_bytes_per_cycle: float = _exchange("what a tile sends, and what it receives", 0.01)
    exchange_pair_speedup: float = _exchange("gain when both tiles of a pair take the same data", 1)
    multicast_efficiency: float = _exchange("share of that rate left when many multicasts compete", 0.01, 1)
    message_cycles: float = _exchange("least time that a message holds its sender or its receiver", 0, 1e9)
    copy_setup_cycles: int = _exchange("starting the vertices of a copy within a tile", 0, 1e9)
    transpose_bytes_per_cycle: float = _exchange("reordering elements within a tile", 0.01)

    external_sync_cycles: int = _link("barrier over several IPUs", 0, 1e9)
    link_bytes_per_second: float = _link("one IPU-Link, one way", 1)
    link_payload_share: float = _link("what headers leave of a tile's rate, to or from a link", 0.01, 1)
    rung_links: int = _link("links between the two IPUs of a rung", 1, 1024)
    link_latency_seconds: float = _link("leaving one IPU and entering another", 0, 1)
    link_hop_seconds: float = _link("each hop along a rail", 0, 1)
    link_rung_seconds: float = _link("crossing a rung", 0, 1)
    link_senders_in_flight: float = _link("tiles whose packets can be on their way at once", 1)
    rack_ipus: int = _link("IPUs whose ladder closes into a loop; 0 if it never does", 0, 4096)
    gateway_bytes_per_second: float = _link("between a machine and its like in the next rack, one way", 1)

    host_bytes_per_second: float = _host("between the host and one IPU", 1)
    machine_ipus: int = _host("IPUs that share one link to the host", 1, 4096)
    machine_bytes_per_second: float = _host("that shared link", 1)
    host_latency_seconds: float = _host("starting a host transfer", 0, 1)
    streaming_bytes: int = _host("streaming memory of one machine; 0 if it has none", 0, 2**50)
    streaming_bytes_per_second: float = _host("between that memory and the machine's IPUs together", 1)

    stack_bytes: int = _memory("stacks of the supervisor and the workers", 0, 2**40)
    startup_code_bytes: int = _memory("control and host-exchange code of an empty program", 0, 2**40)
    step_code_bytes: int = _memory("control code of one step", 0, 2**20)
    message_code_bytes: int = _memory("exchange code to send or receive one message", 0, 2**20)

    basis: Mapping[str, str] = field(default_factory=dict, repr=False)
    """For each constant, "published", "derived", "fitted" or "guessed", then a colon and its source."""

    @staticmethod
    def load(target: str | os.PathLike[str] | Target = "gc200", **overrides: float) -> Target:
        """A built-in chip by name, or a TOML file, with any constants overridden."""
        if isinstance(target, Target):
            table = {**target._constants(), "name": target.name, "basis": target.basis}
        elif isinstance(target, str | os.PathLike):
            table = _read(target)
        else:
            raise Error(f"target must be a chip's name, a TOML file or an ipusim.Target, not {target!r}")
        return Target(**_updated(table, overrides, "overridden"))

    def to_toml(self) -> str:
        lines = [f"format = {FORMAT}", f"name = {_quoted(self.name)}", ""]
        lines += [f"{key} = {value}  # {_LIMITS[key]['meaning']}" for key, value in self._constants().items()]
        lines += ["", "[basis]", *(f"{key} = {_quoted(self.basis[key])}" for key in _LIMITS)]
        return "\n".join(lines) + "\n"

    def cycles(self, seconds: float) -> int:
        return math.ceil(seconds * self.clock_hz)

    def guessed(self, phases: Collection[str]) -> dict[str, str]:
        """The basis of each guessed constant of these phases. Memory counts as a phase."""
        relevant = (key for key, limits in _LIMITS.items() if limits["phase"] in phases)
        return {key: self.basis[key] for key in relevant if self.basis[key].startswith("guessed")}

    def _constants(self) -> dict[str, float]:
        return {key: getattr(self, key) for key in _LIMITS}

    # Equal chips share cached plans, and every cache look-up hashes its target.
    def __post_init__(self) -> None:
        object.__setattr__(self, "_hash", hash(tuple(self._constants().values())))

    def __hash__(self) -> int:
        return int(self.__dict__["_hash"])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Target) and self._constants() == other._constants()


_LIMITS: dict[str, dict[str, Any]] = {
    each.name: {**each.metadata, "whole": each.type == "int"} for each in fields(Target) if each.metadata
}


def _quoted(text: str) -> str:
    """JSON's escapes are TOML's, except for the surrogate pairs that it would write beyond ASCII."""
    return json.dumps(text, ensure_ascii=False)


def _read(source: str | os.PathLike[str]) -> dict[str, Any]:
    """A file gives the constants in which it differs from its `base`, which is gc200 unless it says."""
    builtin = source in builtin_names()
    path = _CHIPS / f"{source}.toml" if builtin else Path(source)
    if not (path.suffix or path.exists()):
        raise unknown("target", str(source), builtin_names())
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        if not table:
            raise Error("it is empty")
        if (version := table.pop("format", FORMAT)) != FORMAT:
            raise Error(f"this is target format {version!r}, and this ipusim reads only `format = {FORMAT}`")
        base = table.pop("base", None if builtin else "gc200")
        if base is not None and base not in builtin_names():
            raise unknown("base", base, builtin_names())
        inherited = _read(base) if base else {"basis": {}}
        name, basis = str(table.pop("name", path.stem)), _checked_basis(table.pop("basis", {}))
        if strange := [key for key in table if key not in _LIMITS]:
            raise unknown("target field", strange[0], [*_LIMITS, "format", "name", "base", "basis"])
        merged = _updated(inherited, table, f"set in {path.name}")
        return {**merged, "name": name, "basis": {**merged["basis"], **basis}}
    except OSError as error:
        raise Error(f"cannot read the target {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise Error(f"cannot read the target {path}: a TOML file must be saved as UTF-8") from None
    except (tomllib.TOMLDecodeError, Error) as error:
        raise Error(f"cannot read the target {path}: {error}") from None


def _updated(table: dict[str, Any], changes: Mapping[str, Any], why: str) -> dict[str, Any]:
    checked = {key: _checked(key, value) for key, value in changes.items()}
    changed = {key: f"guessed: {why}" for key, value in checked.items() if table.get(key) != value}
    return {**table, **checked, "basis": {**table["basis"], **changed}}


def _checked_basis(basis: object) -> dict[str, str]:
    if not isinstance(basis, dict):
        raise Error("basis must be a table")
    for key, text in basis.items():
        if key not in _LIMITS:
            raise unknown("target field in [basis]", key, _LIMITS)
        if not isinstance(text, str) or not text.startswith(BASES):
            raise Error(
                f"in [basis], {key} must be text that starts with one of {', '.join(BASES)}, not {text!r}; "
                "the constants themselves go above [basis]"
            )
    return basis


def _checked(key: str, value: Any) -> float:
    if key not in _LIMITS:
        raise unknown("target field", key, _LIMITS)
    least, most, whole = (_LIMITS[key][limit] for limit in ("least", "most", "whole"))
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not least <= value <= most or (whole and value != int(value)):
        kind = "a whole number" if whole else "a number"
        given = f"{value:.15g}" if isinstance(value, float) else repr(value)  # --set reads 0 as 0.0
        raise Error(f"the target field {key} must be {kind} from {least:g} to {most:g}, not {given}")
    if key == "vector_bytes" and value % 4:
        raise Error(f"the target field vector_bytes must be a multiple of 4, not {value!r}")
    return int(value) if whole else float(value)
