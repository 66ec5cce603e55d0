"""Run a program that imports one of Graphcore's packages, with our facade in its place."""

import os
import runpy
import sys


def launch(facade: str, arguments: list[str]) -> int:
    """Every facade that has been imported stands in, with its submodules. PopTorch's imports PopART's."""
    for name, module in list(sys.modules.items()):
        if f"{name}.".startswith(("ipusim.popart.", "ipusim.poptorch.")):
            sys.modules[name.removeprefix("ipusim.")] = module
    sys.modules["popart_core"] = sys.modules["popart"]
    usage = f"usage: python -m {facade} (SCRIPT | -m MODULE) [ARGUMENT ...]"
    match arguments:
        case ["-h" | "--help"]:
            print(usage)
        case ["-m", name, *rest]:
            sys.argv = [name, *rest]
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        case [script, *_] if os.path.isfile(script):
            sys.argv, sys.path[0] = arguments, os.path.dirname(os.path.realpath(script))
            runpy.run_path(script, run_name="__main__")
        case [script, *_] if not script.startswith("-"):
            print(f"{facade}: there is no script {script!r}", file=sys.stderr)
            return 2
        case _:
            print(usage, file=sys.stderr)
            return 2
    return 0
