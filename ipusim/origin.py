"""Provenance: what an op, a variable or a step is there for."""

from __future__ import annotations

import re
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
    """Where in a model's code a node or a weight comes from."""

    module: str
    """Its path, such as "encoder.layer.3" in PyTorch or "encoder/layer3". The top module's is empty."""
    line: str = ""
    """Such as "model.py:12", or empty."""

    @staticmethod
    def of_weight(path: str) -> Place:
        """From its key in a PyTorch module's `state_dict()`."""
        return Place(path.rpartition(".")[0])

    @property
    def modules(self) -> list[str]:
        """Its module and those round it, outermost first, without the top one."""
        return [self.module[: part.end()] for part in re.finditer(r"[^./]+", self.module)]
