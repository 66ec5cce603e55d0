"""Compile a neural network for Graphcore IPUs, then simulate and profile it on a CPU."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ipusim import bench, kernels, optim, tile, tilelib
    from ipusim.compiler import Executable
    from ipusim.compiler.compile import compile
    from ipusim.compiler.numerics import check_numerics
    from ipusim.compiler.plan import Plan
    from ipusim.decoder import Decoder, DecoderProfile, compile_decoder
    from ipusim.engine import Engine
    from ipusim.errors import Error, SimulationWarning
    from ipusim.explore.advise import advise
    from ipusim.explore.fit import fit
    from ipusim.explore.sweep import sweep
    from ipusim.optim.losses import CrossEntropy, MeanSquaredError
    from ipusim.profile import Profile
    from ipusim.target import Target

__all__ = [
    "CrossEntropy",
    "Decoder",
    "DecoderProfile",
    "Engine",
    "Error",
    "Executable",
    "MeanSquaredError",
    "Plan",
    "Profile",
    "SimulationWarning",
    "Target",
    "advise",
    "bench",
    "check_numerics",
    "compile",
    "compile_decoder",
    "fit",
    "kernels",
    "optim",
    "sweep",
    "tile",
    "tilelib",
]

# Importing everything takes as long as profiling a model, so each name waits until it is used.
_HOMES = {
    "CrossEntropy": "optim.losses",
    "Decoder": "decoder",
    "DecoderProfile": "decoder",
    "Engine": "engine",
    "Error": "errors",
    "Executable": "compiler",
    "MeanSquaredError": "optim.losses",
    "Plan": "compiler.plan",
    "Profile": "profile",
    "SimulationWarning": "errors",
    "Target": "target",
    "advise": "explore.advise",
    "check_numerics": "compiler.numerics",
    "compile": "compiler",
    "compile_decoder": "decoder",
    "fit": "explore.fit",
    "sweep": "explore.sweep",
}


def __getattr__(name: str) -> object:
    if name in _HOMES:
        globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]
    if name.isidentifier() and not name.startswith("_") and find_spec(f"{__name__}.{name}"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
