"""Compile a neural network for Graphcore IPUs, then simulate and profile it on a CPU."""

from importlib import import_module
from types import ModuleType

from ipusim import bench, kernels, optim, tile, tilelib
from ipusim.compiler import Executable, compile
from ipusim.compiler.numerics import check_numerics
from ipusim.compiler.plan import Plan
from ipusim.engine import Engine
from ipusim.errors import Error, SimulationWarning
from ipusim.explore.fit import fit
from ipusim.explore.sweep import sweep
from ipusim.optim.losses import CrossEntropy, MeanSquaredError
from ipusim.profile import Profile
from ipusim.target import Target

__all__ = [
    "CrossEntropy",
    "Engine",
    "Error",
    "Executable",
    "MeanSquaredError",
    "Plan",
    "Profile",
    "SimulationWarning",
    "Target",
    "bench",
    "check_numerics",
    "compile",
    "fit",
    "kernels",
    "optim",
    "sweep",
    "tile",
    "tilelib",
]


def __getattr__(name: str) -> ModuleType:
    """These load onnx, which takes longer than a small profile, so they wait until they are used."""
    if name in ("extend", "onnx_backend", "popart"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
