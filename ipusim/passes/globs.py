"""How options pick tensors and nodes by name."""

from fnmatch import fnmatchcase

from ipusim.ir import Node


def matches(name: str, glob: str) -> bool:
    """A name may hold brackets, so it also stands for itself."""
    return name == glob or fnmatchcase(name, glob)


def matches_node(node: Node, glob: str) -> bool:
    """By its own name, or that of a node in the file that it was made from."""
    return any(matches(name, glob) for name in (node.name, *node.origin.sources))
