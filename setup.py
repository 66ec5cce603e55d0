"""Builds the C++ kernels and the tile layer's Cython loops. The rest is in pyproject.toml."""

import os
import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from Cython.Build import cythonize
from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup
from setuptools.command.build_ext import build_ext

# Without contraction into fused multiply-adds, every instruction set gives the same bits.
FLAGS = ["-std=c++17", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"]
FLAGS += ["-fwrapv", "-fno-strict-aliasing", "-fvisibility=hidden"]

# Checks that need a build, but not its speed, ask for a quick one. The last -O flag counts.
QUICK = ["-O0"] if os.environ.get("IPUSIM_QUICK_BUILD") else []

ISAS = {"portable": []}
if platform.machine() == "x86_64":
    ISAS["avx2"] = ["-mavx2", "-mf16c", "-mfma"]
    ISAS["avx512"] = [*ISAS["avx2"], "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq"]
    ISAS["avx512"].append("-Wno-uninitialized")  # GCC 12 warns about its own intrinsics

STEPS = "csrc/isa/steps.cpp"
KERNELS = Pybind11Extension(
    "ipusim.kernels._native",
    sorted(map(str, Path("csrc").glob("*.cpp"))),
    depends=[STEPS, *sorted(map(str, Path("csrc").rglob("*.hpp")))],
    extra_compile_args=[*FLAGS, "-O2", *QUICK],
    extra_link_args=["-pthread"],
)


class BuildWithIsas(build_ext):
    """Compiles the steps once for each instruction set, and links them all into the kernels."""

    def build_extension(self, extension):
        if extension.name == KERNELS.name:
            import numpy

            extension.include_dirs.append(numpy.get_include())
            with ThreadPoolExecutor() as pool:
                extension.extra_objects = list(pool.map(self.compile_steps, ISAS))
        super().build_extension(extension)

    def compile_steps(self, isa):
        [compiled] = self.compiler.compile(
            [STEPS],
            output_dir=str(Path(self.build_temp, isa)),
            macros=[("IPUSIM_ISA", isa)],
            extra_postargs=[*FLAGS, "-O3", *QUICK, *ISAS[isa]],
        )
        return compiled


with ParallelCompile():
    setup(
        ext_modules=[KERNELS, *cythonize("ipusim/tile/_[a-z]*.py", build_dir="build", language_level=3)],
        cmdclass={"build_ext": BuildWithIsas},
    )
