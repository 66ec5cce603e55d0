"""The constants of one chip and of the system round it, and their TOML form."""

from __future__ import annotations

import json
import math
import numbers
import os
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from ipusim.errors import Error, unknown
from ipusim.target import released
from ipusim.target.vertices import ROWS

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
    """Only independent constants are fields. What follows from them is computed, so it follows a change.

    Cycles are a tile's, unless they are called worker cycles. The workers take turns, so a worker cycle lasts
    `workers` of a tile's.
    """

    name: str

    tiles: int = _memory("tiles on one IPU", 1, 32_768)
    tile_bytes: int = _memory("memory of one tile", 1, 2**40)
    clock_hz: float = _compute("a tile's clock rate", 1)
    workers: int = _compute("threads that take turns on a tile, for one cycle each", 1, 64)
    vector_bytes: int = _compute("width of the data path, and alignment of variables", 4, 1024)
    launch_cycles: int = _compute("starting a compute set", 0, 1e9)
    supervisor_cycles: int = _compute("handing an element-wise vertex to the workers", 0, 1e9)
    scaled_add_cycles: int = _compute("the supervisor's work on a scaled add", 0, 1e9)
    reduce_setup_cycles: int = _compute("a reduction vertex unpacking its description", 0, 1e9)

    amp_units_float: int = _compute("AMP units on float operands", 1, 4096)
    amp_units_half: int = _compute("AMP units on half operands with float partials", 1, 4096)
    amp_units_half_partials: int = _compute("AMP units on half operands with half partials", 1, 4096)
    amp_units_fp8: int = _compute("AMP units on FP8 operands; 0 if the chip has no FP8", 0, 4096)
    amp_load_bytes_per_cycle: float = _compute("rate of loading weights into the AMP", 0.01)
    amp_setup_cycles: int = _compute("starting a matmul or convolution vertex", 0, 1e9)
    amp_block_cycles: int = _compute("the supervisor's work on each block of weights", 0, 1e9)
    mac_tap_cycles: float = _compute("moving a dot product on to the kernel's next tap", 0, 1e9)
    narrow_convolutions: int = _compute("1 if convolutions have methods for groups of few channels", 0, 1)
    padding_cycles: int = _compute("copying out one short row of channels, with zeros after it", 0, 1e9)
    slot_worker_cycles: int = _compute("reading a count, and finding that slot of a stash", 0, 1e9)
    amp_unit_bytes: int = _compute("the weights of one AMP unit", 4, 4096)
    amp_position_cycles_float: int = _compute(
        "worker cycles for each position under a block of float weights", 1, 1e9
    )
    amp_position_cycles_half: int = _compute(
        "worker cycles for each position under a block of half or FP8 weights", 1, 1e9
    )
    amp_worker_cycles_float: int = _compute("worker cycles to start on a block of float weights", 0, 1e9)
    amp_worker_cycles_half: int = _compute("worker cycles to start on a block of half weights", 0, 1e9)
    amp_worker_cycles_fp8: int = _compute("worker cycles to start on a block of FP8 weights", 0, 1e9)
    amp_fp8_block_cycles: int = _compute("the supervisor's extra work on a block of FP8 weights", 0, 1e9)
    amp_row_cycles: int = _compute("worker cycles to start each row of the field under a kernel", 0, 1e9)
    amp_tap_cycles: int = _compute("moving a block of weights to its tap of a kernel", 0, 1e9)
    amp_zeroes_halves: int = _compute("1 if a 1 x 1 vertex zeroes its partials for half, as for float", 0, 1)
    mac_worker_cycles: int = _compute("worker cycles to start a vertex of dot products", 0, 1e9)
    mac_dot_cycles: int = _compute("worker cycles to start and finish a dot product", 0, 1e9)
    slic_taps: int = _compute("taps along a row that SLIC takes at once", 1, 4096)
    slic_row_cycles: int = _compute("worker cycles for SLIC to start each row of the field", 0, 1e9)

    sync_cycles: int = _exchange("a barrier over one IPU's tiles", 0, 1e9)
    exchange_latency_cycles: int = _exchange("delay of the first byte to a nearby tile", 0, 1e9)
    exchange_crossing_cycles: int = _exchange("extra delay across the whole chip", 0, 1e9)
    exchange_turnaround_cycles: int = _exchange("extra delay if a tile both sends and receives", 0, 1e9)
    exchange_bytes_per_cycle: float = _exchange("rate at which a tile sends, and receives", 0.01)
    exchange_pair_speedup: float = _exchange("gain when both tiles of a pair take the same data", 1)
    multicast_efficiency: float = _exchange(
        "share of the exchange's rate left when multicasts compete", 0.01, 1
    )
    message_cycles: float = _exchange("least time that a message takes", 0, 1e9)
    copy_setup_cycles: int = _exchange("starting a copy within a tile", 0, 1e9)
    transpose_bytes_per_cycle: float = _exchange("rate of reordering elements within a tile", 0.01)
    multicast_gap_cycles: float = _exchange("a multicast's wait for all its receivers to be free", 0, 1e9)
    copy_run_cycles: int = _exchange("starting each short run of elements in a copy", 0, 1e9)
    rearrange_cycles: int = _exchange("repacking an operand that is not in its plan's layout", 0, 1e9)

    external_sync_cycles: int = _link("a barrier over several IPUs", 0, 1e9)
    link_bytes_per_second: float = _link("rate of one IPU-Link, in one direction", 1)
    link_payload_share: float = _link("share of a tile's rate left after a link's packet headers", 0.01, 1)
    rung_links: int = _link("links between the two IPUs of a rung", 1, 1024)
    link_latency_seconds: float = _link("leaving one IPU and entering another", 0, 1)
    link_hop_seconds: float = _link("each hop along a rail", 0, 1)
    link_rung_seconds: float = _link("crossing a rung", 0, 1)
    link_senders_in_flight: float = _link("tiles that can send over a link at once", 1)
    rack_ipus: int = _link("IPUs whose ladder closes into a loop; 0 if it never does", 0, 4096)
    gateway_bytes_per_second: float = _link("rate from a machine to the next rack", 1)
    gateway_latency_seconds: float = _link("crossing to the next rack", 0, 1)
    collective_round_cycles: int = _link("starting the additions of a collective's round", 0, 1e9)
    collective_add_cycles: float = _link("adding one vector in a collective", 0, 1e9)
    gateway_collective_efficiency: float = _link(
        "share of the gateway's rate that collectives reach", 0.001, 1
    )

    host_bytes_per_second: float = _host("rate between the host and one IPU", 1)
    machine_ipus: int = _host("IPUs in a machine, which share one host link", 1, 4096)
    machine_bytes_per_second: float = _host("rate of a machine's host link", 1)
    host_latency_seconds: float = _host("starting a host transfer", 0, 1)
    streaming_bytes: int = _host("streaming memory of one machine; 0 if it has none", 0, 2**50)
    streaming_bytes_per_second: float = _host("rate of streaming memory for a whole machine", 1)
    streaming_ipu_bytes_per_second: float = _host("rate of streaming memory for one IPU", 1)
    streaming_latency_seconds: float = _host("starting a transfer to or from streaming memory", 0, 1)

    stack_bytes: int = _memory("stacks of the supervisor and the workers", 0, 2**40)
    startup_code_bytes: int = _memory("control and host-exchange code of an empty program", 0, 2**40)
    step_code_bytes: int = _memory("control code of one step", 0, 2**20)
    message_code_bytes: int = _memory("exchange code to send or receive one message", 0, 2**20)
    executable_bytes: int = _memory("the low memory that can hold code, and is not interleaved", 0, 2**40)
    memory_element_bytes: int = _memory("one bank of memory; an interleaved element is two", 8, 2**40)
    pointer_bytes: int = _memory("an address in vertex state or in a call", 1, 64)
    vertex_code_bytes: int = _memory("code of a simple vertex", 0, 2**20)
    map_code_bytes: int = _memory("code of an element-wise vertex, less its operations", 0, 2**20)
    operation_code_bytes: int = _memory(
        "extra code for each operand and operation of an element-wise vertex", 0, 2**20
    )
    conv_code_bytes: int = _memory("code of a matmul or convolution vertex", 0, 2**20)

    checkpoint_bytes_per_second: float = _constant(
        "checkpoint", "rate of saving weights, which only `validate` charges", 1
    )

    vertex: Mapping[str, Mapping[str, float]] = field(repr=False, kw_only=True)
    """Worker cycles, by row and column. As a constant, each is named like "vertex.exp.half"."""
    basis: Mapping[str, str] = field(repr=False, kw_only=True)
    """For each field and row, "published", "derived", "fitted" or "guessed", then a colon and its source."""

    @staticmethod
    def load(target: str | os.PathLike[str] | Target = "gc200", **overrides: Any) -> Target:
        """A built-in chip by name, or a TOML file, with any constants overridden."""
        if not isinstance(target, str | os.PathLike | Target):
            raise Error(f"target must be a chip's name, a TOML file or an ipusim.Target, not {target!r}")
        if not isinstance(target, Target):
            target = _builtin(str(target)) if target in builtin_names() else _read(target)
        return _derived(target, target.name, _flat(overrides), {}, "overridden") if overrides else target

    @staticmethod
    def restored(stored: Mapping[str, Any]) -> Target:
        """From `dataclasses.asdict` of a target, in this version or an earlier one."""
        if not released.CHIPS["gc200"].keys() <= _flat(stored).keys():
            raise Error("its target lacks constants")
        return _from_table(dict(stored), "gc200", "stored")

    @cached_property
    def constants(self) -> Mapping[str, float]:
        """All of them, by the names that `load` takes."""
        return _flat({key: getattr(self, key) for key in (*_FIELDS, "vertex")})

    def changes_from(self, base: Target) -> dict[str, float]:
        return {key: value for key, value in self.constants.items() if value != base.constants[key]}

    def nearest_builtin(self) -> Target:
        return min(map(_builtin, builtin_names()), key=lambda base: len(self.changes_from(base)))

    def to_toml(self) -> str:
        lines = [f"format = {FORMAT}", f"name = {_quoted(self.name)}", ""]
        lines += [f"{key} = {getattr(self, key)}  # {limits['meaning']}" for key, limits in _FIELDS.items()]
        lines += ["", "[vertex]  # worker cycles"]
        for name, row in ROWS.items():
            cells = ", ".join(f"{column} = {self.vertex[name][column]:.15g}" for column in row.columns)
            lines.append(f"{name} = {{ {cells} }}  # {row.meaning}")
        lines += ["", "[basis]", *(f"{key} = {_quoted(self.basis[key])}" for key in _EXPLAINED)]
        return "\n".join(lines) + "\n"

    def cycles(self, seconds: float) -> int:
        return math.ceil(seconds * self.clock_hz)

    def guessed(self, phases: Collection[str]) -> dict[str, str]:
        """The basis of each guessed field of these phases. Memory counts as a phase; `vertex`, as a field."""
        keys = [key for key, limits in _FIELDS.items() if limits["phase"] in phases]
        guessed = {key: self.basis[key] for key in keys if self.basis[key].startswith("guessed")}
        rows = [name for name in ROWS if self.basis[f"vertex.{name}"].startswith("guessed")]
        if rows and "compute" in phases:
            guessed["vertex"] = f"guessed: the rows {', '.join(rows)}"
        return guessed

    # Equal chips share cached plans, and every cache look-up hashes its target.
    @cached_property
    def _values(self) -> tuple[float, ...]:
        return tuple(self.constants[key] for key in CONSTANTS)

    @cached_property
    def _hash(self) -> int:
        return hash(self._values)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Target) and self._values == other._values


_FIELDS: dict[str, dict[str, Any]] = {
    each.name: {**each.metadata, "whole": each.type == "int"} for each in fields(Target) if each.metadata
}
_LIMITS = _FIELDS | {
    f"vertex.{name}.{column}": {"least": 0, "most": 1e9, "whole": False}
    for name, row in ROWS.items()
    for column in row.columns
}
CONSTANTS = tuple(_LIMITS)
_EXPLAINED = (*_FIELDS, *(f"vertex.{name}" for name in ROWS))  # the keys of a basis


def _quoted(text: str) -> str:
    """JSON's escapes are TOML's, except for the surrogate pairs that it would write beyond ASCII."""
    return json.dumps(text, ensure_ascii=False)


def _flat(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested tables as one, with dotted keys."""
    flat = {}
    for key, x in table.items():
        flat.update(_flat(x, f"{prefix}{key}.") if isinstance(x, Mapping) and x else {f"{prefix}{key}": x})
    return flat


@cache
def _builtin(name: str) -> Target:
    return _read(_CHIPS / f"{name}.toml")


def _read(source: str | os.PathLike[str]) -> Target:
    path = Path(source)
    if not (path.suffix or path.exists()):
        raise unknown("target", str(source), builtin_names())
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        if not table:
            raise Error("it is empty")
        if (version := table.pop("format", FORMAT)) != FORMAT:
            raise Error(f"this is target format {version!r}, and this ipusim reads only `format = {FORMAT}`")
        return _from_table(table, path.stem, f"set in {path.name}")
    except OSError as error:
        raise Error(f"cannot read the target {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise Error(f"cannot read the target {path}: a TOML file must be saved as UTF-8") from None
    except (tomllib.TOMLDecodeError, Error) as error:
        raise Error(f"cannot read the target {path}: {error}") from None


def _from_table(table: dict[str, Any], name: str, why: str) -> Target:
    """It gives the constants in which it differs from its `base`."""
    name, base = str(table.pop("name", name)), table.pop("base", None)
    basis, constants = _checked_basis(table.pop("basis", {})), _flat(table)
    if strange := [key for key in constants if key not in _LIMITS]:
        raise unknown("target field", strange[0], [*_LIMITS, "format", "name", "base", "basis"])
    if base is not None and base not in builtin_names():
        raise unknown("base", base, builtin_names())
    inherited = None if len(constants) == len(_LIMITS) else _builtin(base or _implied_base(name, constants))
    return _derived(inherited, name, constants, basis, why)


def _implied_base(name: str, constants: Mapping[str, Any]) -> str:
    """A chip written out whole lacks only later constants, and takes those of the chip that it was."""
    if not released.CHIPS["gc200"].keys() <= constants.keys():
        return "gc200"
    changes = {
        chip: sum(constants[key] != value for key, value in values.items())
        for chip, values in released.CHIPS.items()
    }
    return name if name in changes else min(changes, key=changes.__getitem__)


def _derived(
    base: Target | None, name: str, changes: Mapping[str, Any], basis: Mapping[str, str], why: str
) -> Target:
    """A change that has no basis is a guess."""
    inherited, inherited_basis = (base.constants, base.basis) if base else ({}, {})
    checked = {key: _checked(key, value) for key, value in changes.items()}
    changed = (key for key, value in checked.items() if inherited.get(key) != value)
    unexplained = {key if key in _FIELDS else key.rpartition(".")[0]: f"guessed: {why}" for key in changed}
    constants, explained = {**inherited, **checked}, {**inherited_basis, **unexplained, **basis}
    return Target(
        name,
        **{key: constants[key] for key in _FIELDS},  # type: ignore[arg-type]
        vertex={x: {y: constants[f"vertex.{x}.{y}"] for y in row.columns} for x, row in ROWS.items()},
        basis={key: explained[key] for key in _EXPLAINED},
    )


def _checked_basis(table: object) -> dict[str, str]:
    if not isinstance(table, dict):
        raise Error("basis must be a table")
    basis = _flat(table)
    for key, text in basis.items():
        if key not in _EXPLAINED:
            raise unknown("target field in [basis]", key, _EXPLAINED)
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
