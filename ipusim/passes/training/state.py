"""Variables that training adds, with the contents that a checkpoint brought for them."""

from dataclasses import dataclass, field

import numpy as np

from ipusim.dtypes import FLOAT, DType
from ipusim.errors import Error
from ipusim.ir import Builder, Data, Kind, Settings, Tag, Type, Value


@dataclass
class FileNames:
    """Of the tensors in the model's file. Passes may fold or rename them, but `save` keeps them all."""

    of_model: set[str] = field(default_factory=set)
    of_state: set[str] = field(default_factory=set)


def state_variable(b: Builder, tag: Tag, type: Type, initial: Data | float = 0.0) -> Value:
    if tag.kind in (Kind.STATE, Kind.LOSS_SCALE) and tag.name in b.graph.facts(FileNames).of_model:
        raise Error(f"training needs the name {tag.name!r} for its state; rename the model's tensor")
    if found := b.graph.saved.get(tag.name):
        if found.shape != type.shape or found.data is None:
            raise Error(
                f"the model's optimiser state {found} does not suit this training, which needs {type}"
            )
        initial = found.data
    if isinstance(initial, Data):
        return b.variable(tag, type, Data(lambda x: x.astype(type.dtype, copy=False), initial, deferred=True))
    fill = np.array(initial, type.dtype)
    return b.variable(tag, type, Data(lambda: np.broadcast_to(fill, type.shape), deferred=True))


def counter_tag(settings: Settings, what: str = "") -> Tag:
    """Each IPU and stage has its own."""
    ipu = "" if settings.ipu is None else f"_VGraph{settings.ipu}"
    stage = "" if settings.stage is None else f"_PStage{settings.stage}"
    return Tag(Kind.COUNTER, suffix=what + ipu + stage)


def dtype_name(dtype: DType) -> str:
    """As the names of scalars spell it."""
    return {FLOAT.name: "FLOAT", "float64": "DOUBLE"}.get(dtype.name, dtype.name.upper())
