"""Run a program in which `import popart` gives `ipusim.popart`."""

import os
import runpy
import sys

USAGE = "usage: python -m ipusim.popart (SCRIPT | -m MODULE) [ARGUMENT ...]"


def main(arguments: list[str]) -> int:
    for name, module in list(sys.modules.items()):
        if f"{name}.".startswith("ipusim.popart."):
            sys.modules[name.removeprefix("ipusim.")] = module
    sys.modules["popart_core"] = sys.modules["popart"]
    match arguments:
        case ["-h" | "--help"]:
            print(USAGE)
        case ["-m", name, *rest]:
            sys.argv = [name, *rest]
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        case [script, *_] if os.path.isfile(script):
            sys.argv, sys.path[0] = arguments, os.path.dirname(os.path.realpath(script))
            runpy.run_path(script, run_name="__main__")
        case [script, *_] if not script.startswith("-"):
            print(f"ipusim.popart: there is no script {script!r}", file=sys.stderr)
            return 2
        case _:
            print(USAGE, file=sys.stderr)
            return 2
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
