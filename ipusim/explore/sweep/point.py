"""Profile one point. This is what a worker runs."""

from __future__ import annotations

import hashlib
import threading
import warnings
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

import numpy as np

from ipusim.compiler.compile import compile
from ipusim.compiler.options import Options
from ipusim.decoder import compile_decoder
from ipusim.decoder.either import main_program
from ipusim.errors import Error, SimulationWarning
from ipusim.explore.sweep.parcel import Parcel
from ipusim.passes.registry import registered_passes
from ipusim.profile import DecoderProfile
from ipusim.target import Target

COLUMNS = ("fits", "cycles", "seconds", "peak_tile_bytes", "bottleneck", "error")
_RATES = ("first_token_seconds", "prefill_limit", "tokens_per_second", "decode_limit")
DECODER_COLUMNS = (*COLUMNS[:-1], *_RATES, "error")

# A compilation sets the process's warning filters and pauses its collector, and threads would gain nothing.
_ONE_AT_A_TIME = threading.Lock()


@dataclass(frozen=True)
class Result:
    fits: bool | None = None
    cycles: int | None = None
    seconds: float | None = None
    peak_tile_bytes: int | None = None
    bottleneck: str | None = None
    error: str | None = None

    throughput: float | None = None
    tile_bytes: int | None = None
    warnings: tuple[str, ...] = ()
    marginal: bool | None = None
    memory_error: float | None = None

    first_token_seconds: float | None = None
    prefill_limit: str | None = None
    tokens_per_second: float | None = None
    decode_limit: str | None = None

    @staticmethod
    def failure(cause: object) -> Result:
        return Result(error=" ".join(str(cause).split()))

    def cells(self, columns: Sequence[str]) -> dict[str, object]:
        return {name: getattr(self, name) for name in columns}


def evaluate(parcel: Parcel, options: Options) -> Result:
    with _ONE_AT_A_TIME, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SimulationWarning)
        try:
            with parcel.opened() as model:
                compiled = (compile_decoder if parcel.decodes else compile)(model, **vars(options))
                profile = main_program(whole := compiled.profile())
            rates = (
                {x: getattr(whole.decoding, x) for x in _RATES} if isinstance(whole, DecoderProfile) else {}
            )
            return Result(
                fits=profile.fits,
                marginal=profile.marginal,
                memory_error=profile.memory_error,
                cycles=int(profile.cycles.total),
                seconds=float(profile.seconds),
                peak_tile_bytes=int(profile.peak_bytes.max()),
                bottleneck=profile.bottleneck,
                throughput=profile.throughput,
                tile_bytes=profile.target.tile_bytes,
                warnings=tuple(str(x.message) for x in caught if x.category is SimulationWarning),
                **rates,
            )
        except Error as error:
            return Result.failure(error)
        except MemoryError:
            return Result.failure("the worker has too little memory for this point")
        except Exception as error:  # a fault at one point must not cost the others
            return Result.failure(f"internal error: {type(error).__name__}: {error}")


def compiler() -> str:
    """All that decides a result besides the model and the options."""
    from importlib.metadata import distributions

    version = next((each.version for each in distributions(name="ipusim")), "(not installed)")
    return " + ".join([f"ipusim {version}", *(each.name for each in registered_passes())])


def fingerprints(options: Options) -> dict[str, str]:
    """Of each option that is not at its default."""
    defaults = vars(Options())
    forms = {name: (_canonical(x), _canonical(defaults[name])) for name, x in vars(options).items()}
    return {name: digest(form) for name, (form, default) in forms.items() if form != default}


def _canonical(option: object) -> object:
    match option:
        case Target():  # the built-in chips are part of the compiler
            base = option.nearest_builtin()
            return base.name, _canonical(option.changes_from(base))
        case Mapping():
            return sorted((name, _canonical(each)) for name, each in option.items())
        case np.ndarray():  # its repr leaves out digits and elements
            return option.shape, _canonical(option.tolist())
        case Set():
            return sorted(option)
        case list() | tuple():
            return [_canonical(each) for each in option]
        case float() if option.is_integer():
            return int(option)
    return option


def digest(form: object) -> str:
    return hashlib.sha256(repr(form).encode()).hexdigest()[:16]
