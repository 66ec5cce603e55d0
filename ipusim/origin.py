"""Provenance: what an op, a variable or a step is there for."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Origin:
    name: str
    """The node's name: an ONNX node's, or the one that a pass gave it."""
    type: str
    """The op's type, such as MatMul."""
    sources: tuple[str, ...] = ()
    """The ONNX nodes whose work this does. Several after fusion; none if a pass made it from nothing."""
    added_by: str | None = None
    """The pass that made it, if the importer did not."""


@dataclass(frozen=True, slots=True)
class Place:
    """Where in a model's code a node comes from."""

    module: str
    """Its path, as in `named_modules()`. The top module's is empty."""
    line: str
    """Such as "model.py:12", or empty."""
