"""The names that scripts take from PopTorch's extension module."""

from typing import Any

from ipusim.errors import Error
from ipusim.poptorch.session_options import session_options
from ipusim.poptorch.trace import isRunningOnIpu as isCompilingWithDispatcher

__all__ = ["Error", "isCompilingWithDispatcher"]


def _validateOptions(options: dict[str, Any]) -> None:
    """Of `Options.toDict()`."""
    session_options(options["_Popart"]["options"])
