"""What every front end hands to the compiler: a graph, and what its tensors are to training."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TYPE_CHECKING, Any

from ipusim.compiler.checkpoints import is_state
from ipusim.dtypes import is_float
from ipusim.errors import Error, unknown
from ipusim.ir import Graph, Role, Stored, copied
from ipusim.onnx_io import Source
from ipusim.passes.training.weights import is_trainable
from ipusim.passes.uint8_inputs import Sampler

if TYPE_CHECKING:
    from ipusim.onnx_io.reader import OnnxModel
    from ipusim.torch_io.link import Link


@dataclass(frozen=True)
class Model:
    """`ipusim.compile` takes one, and leaves it as it is. docs/guides/extending.md has an example."""

    graph: Graph
    _: KW_ONLY
    parameters: Collection[str] = ()
    """The initialisers to train, if the loss depends on them and the option `frozen` does not name them."""
    buffers: Collection[str] = ()
    """Initialisers that are part of the model's state, but are not trained."""
    state: Mapping[str, str] = field(default_factory=dict)
    """The buffers that change, each with the output whose value it takes after every micro-batch."""
    loss: str | None = None
    """The scalar to minimise, unless the option `loss` is given."""
    name: str = ""
    """For profiles and checkpoints, in place of the graph's."""
    dims: Mapping[str, int] = field(default_factory=dict)
    """The values that it was built with, if the option `dims` can build it with others."""
    sampler: Sampler | None = None
    """Draws one micro-batch from a NumPy generator, for the inputs that random numbers would not suit."""
    file: OnnxModel | None = None
    """What `save` copies, with new weights. Without one, it writes the tensors alone."""
    module: Link | None = None
    """The PyTorch module that it was captured from."""
    untrainable: str = ""
    """Why it must not be given an optimiser, if there is a reason."""
    writable: bool = False
    """Every parameter and buffer stays a variable that the host can write, whether or not it is trained."""
    returns_loss: bool = True
    """As the output "loss". Otherwise it comes back only as an anchor."""
    strict: bool = True
    """It is an error to have nothing to train, or to feed a label that is no class."""

    def __post_init__(self) -> None:
        if not isinstance(self.graph, Graph):
            raise Error(
                f"a Model takes a Graph, as Builder.finish returns, not a {type(self.graph).__name__}"
            )
        stored = {name for name, x in self.graph.values.items() if x.initializer}
        for what, names in (("parameter", self.parameters), ("buffer", self.buffers)):
            if isinstance(names, str):
                raise Error(f"give the {what}s as a list of names, not as the string {names!r}")
            if missing := [name for name in names if name not in stored]:
                raise unknown(f"initialiser for the {what}", missing[0], sorted(stored))
        if both := set(self.parameters).intersection(self.buffers):
            raise Error(f"{min(both)!r} is declared both as a parameter and as a buffer")
        for name, output in self.state.items():
            if name not in self.buffers:
                raise unknown("buffer for state", name, self.buffers)
            if output not in self.graph.outputs:
                raise unknown(f"output for the state {name!r}", output, self.graph.outputs)
            if (old := self.graph.values[name].type) != (new := self.graph.outputs[output].type):
                raise Error(f"the buffer {name!r} is {old}, so it cannot take {output!r}, which is {new}")

    @classmethod
    def as_marked(cls, graph: Graph, **fields: Any) -> Model:
        """For a source that does not declare its weights: as their `stored_as` and their contents suggest."""
        read = [x for x in graph.values.values() if x.initializer and is_float(x.dtype) and x.consumers]
        buffers = [x.name for x in read if x.stored_as is Stored.BUFFER]
        return cls(graph, parameters=[x.name for x in read if is_trainable(x)], buffers=buffers, **fields)

    @property
    def title(self) -> str:
        return self.name or self.graph.name

    def copy(self) -> Model:
        return replace(self, graph=copied(self.graph))

    def restored(self, checkpoint: Source) -> Model:
        """With the weights and the optimiser's state that `save` wrote."""
        from ipusim.onnx_io.checkpoint import read_tensors

        model, tensors = self.copy(), read_tensors(checkpoint)
        for name, (type, data) in tensors.items():
            weight = model.graph.values.get(name)
            if weight and weight.initializer and weight.type == type:
                weight.data = data
            elif not weight and is_state(name, tensors):
                model.graph.add_value(name, type, Role.CONSTANT, data)
            else:
                raise Error(
                    f"the checkpoint holds {name!r} as {type}, which this form of {self.title} does not "
                    "have; compile it with the optimizer, loss and dims that it was trained with"
                )
        return model
