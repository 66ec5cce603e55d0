"""PyTorch modules in. torch captures the graph and holds the module's tensors; it computes nothing.

capture.py      runs `forward` on fake tensors, through `torch.export`
functional.py   rids the program of in-place operators, and keeps where gradients stop
program.py      walks it, and names its inputs, weights, nodes and outputs
operators.py    turns one operator into ops: by a rule of ours, by PyTorch's decomposition, or through ONNX
"""

from importlib.util import find_spec

from ipusim.errors import Error

if not (find_spec("torch") and find_spec("onnxscript")):
    raise Error("PyTorch models need the extra `torch`: pip install 'ipusim[torch]'")

from ipusim.torch_io import rules  # noqa: F401  (ours register first, so that a user's replace them)
from ipusim.torch_io.registry import decomposes, translates

__all__ = ["decomposes", "translates"]
