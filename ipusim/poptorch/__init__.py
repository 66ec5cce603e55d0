"""PopTorch's API on ipusim's compiler and engine. docs/poptorch.md lists the differences."""

from ipusim.poptorch.errors import Error, RecoverableError, UnrecoverableError

__all__ = ["Error", "RecoverableError", "UnrecoverableError"]
