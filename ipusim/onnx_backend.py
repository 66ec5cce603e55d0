"""ipusim as an ONNX backend: `ipusim.onnx_backend.prepare(model).run(inputs)`.

An IPU needs static shapes, so the model is compiled when its inputs are seen. An input whose values decide a
shape becomes a constant. Half overflows to infinity, as in ONNX, unless `overflow` says otherwise.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend import base

from ipusim.compiler.compile import compile
from ipusim.compiler.executable import Executable
from ipusim.compiler.options import Options
from ipusim.compiler.signature import checked_array
from ipusim.dtypes import Array
from ipusim.errors import Error, listed, unknown
from ipusim.onnx_io import opened
from ipusim.onnx_io.evaluate import NotConstant
from ipusim.onnx_io.inputs import input_dtype, input_types

__all__ = ["Backend", "BackendRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_DEVICES = ("CPU", "IPU")


class BackendRep(base.BackendRep):
    """Keeps its last compilation, for as long as the shapes and the constant inputs stay the same."""

    def __init__(self, model: onnx.ModelProto, options: Mapping[str, Any]) -> None:
        if not isinstance(model, onnx.ModelProto):
            raise Error(f"an ONNX backend takes an onnx.ModelProto, not a {type(model).__name__}")
        if "shapes" in options:
            raise Error("an ONNX backend takes the shapes from the inputs, so leave out shapes=")
        self._model, self._options = opened(model), {"overflow": "inf", **options}
        self._graph = self._model.proto.graph
        self._fixed = Options.of({"fixed": self._options.pop("fixed", None)}).fixed
        self._stored = {tensor.name for tensor in model.graph.initializer}
        self._constants: dict[str, Array] = {}
        self._executable: Executable | None = None

    def run(self, inputs: Any, **options: Any) -> tuple[Array, ...]:
        """Inputs are a dict, a list in the model's order, or one array. The outputs have names too."""
        if strange := [name for name in options if name != "mode"]:
            raise unknown("option of run", strange[0], ["mode"])
        arrays = self._arrays(inputs)
        executable = self._executable if self._executable and self._suits(arrays) else self._compile(arrays)
        results = executable.run({name: arrays[name] for name in executable.inputs}, **options)
        names = [y.name for y in self._graph.output]
        outputs: Any = base.namedtupledict("Outputs", names)
        return outputs(*(results[name] for name in names))  # type: ignore[no-any-return]

    def _arrays(self, inputs: Any) -> dict[str, Array]:
        declared = {x.name: x for x in self._graph.input if x.name not in self._fixed}
        needed = [name for name in declared if name not in self._stored]
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, Sequence) else [inputs]
            if len(given) != len(needed):
                raise Error(f"the model takes {len(needed)} inputs ({listed(needed)}), not {len(given)}")
            inputs = dict(zip(needed, given, strict=True))
        if strange := [name for name in inputs if name not in declared]:
            raise unknown("input", strange[0], declared)
        if missing := [repr(name) for name in needed if name not in inputs]:
            raise Error(f"missing the input {listed(missing)}")
        inputs = {
            name: numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x
            for name, x in inputs.items()
        }
        arrays = {name: checked_array(name, x, input_dtype(declared[name])) for name, x in inputs.items()}
        shapes = {name: x.shape for name, x in arrays.items()}
        input_types([declared[name] for name in arrays], {}, shapes, {})  # refuses a shape that does not suit
        return arrays

    def _suits(self, arrays: Mapping[str, Array]) -> bool:
        assert self._executable
        shapes = {name: x.shape for name, x in (self._executable.inputs | self._constants).items()}
        return shapes == {name: x.shape for name, x in arrays.items()} and all(
            x.tobytes() == arrays[name].tobytes() for name, x in self._constants.items()
        )

    def _compile(self, arrays: Mapping[str, Array]) -> Executable:
        self._executable = None
        self._constants = {name: x.copy() for name, x in arrays.items() if name in self._stored}
        shapes = {name: x.shape for name, x in arrays.items()}
        while not self._executable:
            fixed = {**self._fixed, **self._constants}
            try:
                self._executable = compile(self._model, shapes=shapes, fixed=fixed, **self._options)
            except NotConstant as error:
                if error.input is None or error.input not in arrays.keys() - fixed.keys():
                    raise
                self._constants[error.input] = arrays[error.input].copy()
        return self._executable


class Backend(base.Backend):
    """Further keywords are those of `ipusim.compile`."""

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> BackendRep:
        if not cls.supports_device(device):
            raise unknown("device", device, _DEVICES)
        return BackendRep(model, options)

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **options: Any
    ) -> tuple[Array, ...]:
        """`opset_version` chooses the operator's version; the default is the newest."""
        names = [name for name in node.input if name]
        if len(inputs) != len(names):
            raise Error(f"the node takes {len(names)} inputs, not {len(inputs)}")
        arrays = dict(zip(names, map(np.asarray, inputs), strict=True))
        described = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        results = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        opset = helper.make_opsetid(node.domain, options.pop("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(
            helper.make_graph([node], "node", described, results), opset_imports=[opset]
        )
        return cls.prepare(model, device, **options).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] in _DEVICES


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
