"""PopTorch's names that we lack. Each can be imported, and says what to do when it is called."""

from collections.abc import Callable
from typing import Any, NoReturn

from ipusim.errors import Error

_NO_EXECUTABLES = "there are no stored executables; save the state_dict(), and compile again"
_NO_PHASES = "use PipelinedExecution or ShardedExecution"
_IN_TORCH = "write it with torch's operators"

FUNCTIONS = {
    "CPU": "run that part on the host, between two models",
    "ParallelPhasedExecution": _NO_PHASES,
    "Phase": _NO_PHASES,
    "SerialPhasedExecution": _NO_PHASES,
    "ctc_beam_search_decoder": "decode on the host",
    "custom_op": f"{_IN_TORCH}, or teach ipusim a torch.library operator",
    "fps": _IN_TORCH,
    "load": _NO_EXECUTABLES,
    "nearest": _IN_TORCH,
}
EXECUTOR_MEMBERS = {
    "compilationTime": "time the call of compile()",
    "compileAndExport": _NO_EXECUTABLES,
    "loadExecutable": _NO_EXECUTABLES,
    "save": _NO_EXECUTABLES,
}


def refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
        raise Error(f"PopTorch's {name} is not supported: {(FUNCTIONS | EXECUTOR_MEMBERS)[name]}")

    refuse.__name__ = name
    return refuse
