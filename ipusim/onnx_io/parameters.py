"""Tell a model's parameters from its buffers and literals. ONNX stores all three as initialisers.

PyTorch's dynamo exporter records which is which. In other files, a parameter is an initialiser that has:

- several elements, unless they are a loss's class weights;
- one element and a `state_dict()` name such as `head.bias`, if the file is from PyTorch; or
- one element, an axis, and a place as a layer's weight, bias or slope, as in `Linear(4, 1)` and `PReLU()`.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

import onnx

from ipusim.ir import Stored
from ipusim.onnx_io.nodes import REARRANGERS, at_any_depth

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_SIGNATURE_LINE = re.compile(r"^\w+: (\w+) target='(.*)'( persistent=False)?", re.MULTILINE)
# As `state_dict()` names a tensor, and not as an exporter numbers a literal.
_MODULE_PATH = re.compile(r"(?!(val_)?\d+$)\w+(\.\w+)*$")

# The operands that hold a layer's weights, by operator.
_WEIGHT_SLOTS = {
    **dict.fromkeys(["MatMul", "Einsum"], (0, 1)),
    **dict.fromkeys(["Gemm", "Conv", "ConvTranspose", "PRelu", "RMSNormalization"], (1, 2)),
    **dict.fromkeys(["BatchNormalization", "InstanceNormalization"], (1, 2)),
    **dict.fromkeys(["LayerNormalization", "GroupNormalization"], (1, 2)),
}
_LOSSES = ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")


def kinds_of_initializers(graph: onnx.GraphProto, producer: str) -> dict[str, Stored]:
    recorded, uses = _recorded(graph), _Uses(graph)
    names_are_paths = producer == "pytorch"

    def guessed(tensor: onnx.TensorProto) -> Stored:
        readers = list(uses.readers(tensor.name))
        if any(node.op_type in _LOSSES and index == 2 for node, index in readers):
            return Stored.BUFFER  # the weights of the classes
        is_parameter = (
            math.prod(tensor.dims) > 1
            or (names_are_paths and _MODULE_PATH.match(tensor.name))
            or (tensor.dims and any(uses.is_weight(node, index) for node, index in readers))
        )
        return Stored.PARAMETER if is_parameter else Stored.LITERAL

    return {each.name: recorded.get(each.name) or guessed(each) for each in graph.initializer}


def _recorded(graph: onnx.GraphProto) -> dict[str, Stored]:
    """By PyTorch's dynamo exporter. What its optimiser has folded from a parameter stands for that one."""
    kinds = {}
    for kind, name, is_transient in _SIGNATURE_LINE.findall(_properties(graph).get(_SIGNATURE, "")):
        if kind in ("PARAMETER", "BUFFER", "CONSTANT_TENSOR"):
            kinds[name] = Stored.LITERAL if kind == "CONSTANT_TENSOR" or is_transient else Stored[kind]
    if not kinds:
        return {}
    parameters = {name for name, kind in kinds.items() if kind is Stored.PARAMETER}
    for value in graph.value_info:
        if value.name not in kinds and (sources := _properties(value).get(_FOLDED_FROM)):
            is_parameter = not parameters.isdisjoint(re.findall(r"'([^']*)'", sources))
            kinds[value.name] = Stored.PARAMETER if is_parameter else Stored.LITERAL
    return kinds


def _properties(owner: onnx.GraphProto | onnx.ValueInfoProto) -> Mapping[str, str]:
    return {each.key: each.value for each in owner.metadata_props}


class _Uses:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self._readers: dict[str, list[tuple[onnx.NodeProto, int]]] = defaultdict(list)
        self._makers: dict[str, onnx.NodeProto] = {}
        self._shapes = {each.name: each.dims for each in graph.initializer}
        for node in at_any_depth(graph.node):
            self._makers.update(dict.fromkeys(node.output, node))
            for index, name in enumerate(node.input):
                self._readers[name].append((node, index))

    def readers(self, name: str) -> Iterator[tuple[onnx.NodeProto, int]]:
        """Each with the index of its operand, after any rearrangements."""
        seen, stack = {name}, [name]
        while stack:
            for node, index in self._readers[stack.pop()]:
                if node.op_type in REARRANGERS and not index:
                    stack += (each for each in node.output if each not in seen)
                    seen.update(node.output)
                else:
                    yield node, index

    def is_weight(self, node: onnx.NodeProto, index: int) -> bool:
        """Whether the operand is a layer's own, or the bias that is added to a layer of one feature."""
        if node.op_type != "Add" or len(node.input) != 2:
            return index in _WEIGHT_SLOTS.get(node.op_type, ())
        layer = self._makers.get(node.input[1 - index])
        if not layer or layer.op_type not in ("MatMul", "Gemm", "Conv") or len(layer.input) != 2:
            return False
        return 1 in self._shapes.get(layer.input[1], [1])
