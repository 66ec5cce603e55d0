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
