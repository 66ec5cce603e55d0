"""The modules that PyTorch's two exporters record. Other files have at most the scopes in their names."""

import ntpath  # which also splits at forward slashes
import re

import onnx

from ipusim.origin import Place

_SCOPES, _STACK = "pkg.torch.onnx.name_scopes", "pkg.torch.onnx.stack_trace"
_QUOTED = re.compile(r"'([^']*)'")
_FRAME = re.compile(r'File "(.+)", line (\d+)')
_TORCH_FILE = re.compile(r"[/\\]torch[/\\]|^<")  # the exporter's own, or a graph's generated code
_LATER_CALL = re.compile(r"(.+)_\d+")


class ExportedPlaces:
    def __init__(self, model: onnx.ModelProto) -> None:
        nodes = model.graph.node
        self._traced = {_traced_module(node.name) for node in nodes if node.name.startswith("/")}
        self._is_from_pytorch = bool(self._traced) or any(map(_recorded, nodes))
        weights = (self.of_weight(tensor.name) for tensor in model.graph.initializer)
        self._with_weights = {module for place in weights if place for module in place.modules}

    def of_node(self, node: onnx.NodeProto) -> Place | None:
        if self._traced and node.name.startswith("/"):
            return Place(self._first_call(_traced_module(node.name)))
        return _recorded(node) if self._is_from_pytorch else None

    def of_weight(self, name: str) -> Place | None:
        """An exporter keeps a parameter's key, and numbers what it has folded, as in "onnx::MatMul_88"."""
        return Place.of_weight(name) if self._is_from_pytorch and "." in name and "/" not in name else None

    def _first_call(self, module: str) -> str:
        """TorchScript writes the second call of `relu` as `relu_1`, though `ln_1` may be a module."""
        call = _LATER_CALL.fullmatch(module)
        return call[1] if call and call[1] in self._traced and module not in self._with_weights else module


def _recorded(node: onnx.NodeProto) -> Place | None:
    """The default exporter lists the modules round a node, and then the node: "['', 'h', 'h.3', 'add']"."""
    record = {each.key: each.value for each in node.metadata_props}
    if not (scopes := _QUOTED.findall(record.get(_SCOPES, ""))):
        return None
    frames = _FRAME.findall(record.get(_STACK, ""))
    own = [frame for frame in frames if not _TORCH_FILE.search(frame[0])] or frames
    line = "".join(f"{ntpath.basename(file)}:{number}" for file, number in own[-1:])
    return Place(["", *scopes][-2], line)


def _traced_module(name: str) -> str:
    """The TorchScript exporter names a node of `layer1.0.conv` "/layer1/layer1.0/conv/Conv"."""
    path: list[str] = []
    for scope in name.split("/")[1:-1]:
        if path and scope.startswith(f"{path[-1]}."):  # an item repeats the name of its container
            path.pop()
        path.append(scope)
    return ".".join(path)
