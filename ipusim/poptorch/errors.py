"""PopTorch's names for errors."""

from ipusim.errors import Error

__all__ = ["Error", "RecoverableError", "UnrecoverableError"]


class RecoverableError(Error):
    """A fault of the hardware that a reset cures. Scripts catch it, but a simulated device has none."""


class UnrecoverableError(Error):
    """A fault of the hardware that no reset cures."""
