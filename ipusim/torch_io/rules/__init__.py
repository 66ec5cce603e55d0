"""Our own accounts of operators, where PyTorch's are missing, unfaithful, or break up an IPU's routine."""

from ipusim.torch_io.rules import control, gradients, layers, norms, views

__all__ = ["control", "gradients", "layers", "norms", "views"]
