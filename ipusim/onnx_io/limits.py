"""How large a model may be. docs/reference/limits.md states these."""

import math

from ipusim.errors import Error
from ipusim.ir import Type

OLDEST_OPSET = 6
MOST_AXES = 24  # NumPy stops at 64, and a layout or a reshape may double them
MOST_ELEMENTS = 2**40
MOST_NODES = 500_000  # once functions, and the loops that cannot stay loops, are written out
MOST_NESTING = 48  # functions and subgraphs inside one another
MOST_WINDOW = 2**20  # of a kernel's extent, a stride, a dilation or a pad
MOST_TABLE = 2**26  # elements of a table that the importer computes, such as a Resize's indices


def check_type(what: str, type: Type) -> Type:
    if type.rank > MOST_AXES:
        raise Error(f"{what} has {type.rank} axes, beyond the limit of {MOST_AXES}")
    if math.prod(filter(None, type.shape)) > MOST_ELEMENTS:
        raise Error(f"{what} is {type}, beyond the limit of 2^40 elements")
    return type


def check_nodes(count: int) -> None:
    if count > MOST_NODES:
        raise Error(f"written out in full it makes {count:,} nodes, beyond the limit of {MOST_NODES:,}")


def check_table(elements: float) -> None:
    if not elements <= MOST_TABLE:
        raise Error(f"it needs a table of {elements:,} elements, beyond the limit of {MOST_TABLE:,}")
