"""From a model and its options to something that runs and can be profiled."""

from ipusim.compiler.compile import compile
from ipusim.compiler.executable import Executable

__all__ = ["Executable", "compile"]
