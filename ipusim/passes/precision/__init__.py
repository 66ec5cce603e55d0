"""The floating-point type of each node.

spans.py, steps.py   what each value is: how large, and from what it derives
uses.py              where it flows
causes.py            from those two, which nodes half would spoil
masks.py             the cheaper way out for a softmax's mask
convert.py, fp8.py   change the types, and add the casts
"""

from ipusim.passes.precision.convert import protect_half, set_precision
from ipusim.passes.precision.fp8 import use_fp8

__all__ = ["protect_half", "set_precision", "use_fp8"]
