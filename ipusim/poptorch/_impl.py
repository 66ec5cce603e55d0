"""The private names of PopTorch that programs are known to use."""

from ipusim.poptorch.trace import isRunningOnIpu as isDispatchTracing

__all__ = ["isDispatchTracing"]
