"""One call of an operator, as PyTorch's ONNX exporter would write it."""

from __future__ import annotations

from functools import cache
from typing import Any

import onnx
import onnx_ir
import onnxscript
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.onnx._internal.exporter._building import OpRecorder
from torch.onnx._internal.exporter._registration import ONNXRegistry
from torch.onnx._internal.exporter._tensors import SymbolicTensor
from torch.onnx._internal.fx.passes.type_promotion import TypePromotionTable
from torch.utils import _pytree as pytree

from ipusim.dtypes import DType
from ipusim.errors import Error
from ipusim.onnx_io.fragments import Fragment
from ipusim.torch_io.calls import Call
from ipusim.torch_io.registry import Operator
from ipusim.torch_io.tensors import dtype_of, empty_tensor
from ipusim.torch_io.tracing import first_line, quietly

_OPSET: Any = onnxscript.opset20  # the exporter's default
_PROMOTIONS = TypePromotionTable()


def has_onnx(operator: Operator) -> bool:
    return bool(_functions(operator))


def as_onnx(call: Call) -> Fragment:
    """Its inputs are the call's operands."""
    if not (functions := _functions(call.operator)):
        raise Error(f"{call.operator} is not supported")
    inputs = [
        SymbolicTensor(_OPSET, f"x{index}", onnx_ir.Shape(x.shape), onnx_ir.TensorType(_code(x.dtype)))
        for index, x in enumerate(call.operands)
    ]
    recorder = OpRecorder(_OPSET, {})  # type: ignore[abstract]
    try:
        with quietly(), onnxscript.evaluator.default_as(recorder):
            args, kwargs = pytree.tree_map(_in_onnx, _promoted(call, call.taking(inputs)))
            kwargs |= {"dtype": -1} if kwargs.get("dtype", 0) is None else {}
            outputs = pytree.tree_leaves(functions[0](*args, **kwargs))
    except Exception as error:  # whatever the translation raises
        cause = first_line(error.__cause__ or error)
        raise Error(f"{call.operator} is not supported with these arguments: {cause}") from error
    graph = onnx_ir.Graph(inputs, outputs, nodes=recorder.nodes)
    helpers: list[Any] = list(recorder.functions.values())
    proto = onnx.helper.make_model(
        onnx_ir.serde.serialize_graph(graph),
        opset_imports=[onnx.helper.make_opsetid("", _OPSET.version)],
        functions=[each.to_function_proto() for each in helpers],
    )
    return Fragment(proto)


def _functions(operator: Operator) -> list[Any]:
    return [each.onnx_function for each in _registry().get_decomps(operator) if not each.is_complex]


@cache
@quietly()
def _registry() -> ONNXRegistry:
    return ONNXRegistry.from_torchlib(_OPSET.version)


def _promoted(call: Call, symbolic: Call) -> tuple[list[Any], dict[str, Any]]:
    """ONNX wants one dtype where PyTorch would promote."""
    args, kwargs = list(symbolic.args), dict(symbolic.kwargs)
    if rule := _PROMOTIONS.get_rule(call.operator.overloadpacket):
        with FakeTensorMode():
            fake = call.taking([empty_tensor(x.type) for x in call.operands])
            wanted = rule.preview_type_promotion(tuple(fake.args), dict(fake.kwargs))
        for index, dtype in wanted.args_dtypes.items():
            args[index] = _cast(args[index], dtype)
        kwargs |= {name: _cast(kwargs[name], dtype) for name, dtype in wanted.kwargs_dtypes.items()}
    return args, kwargs


def _cast(x: Any, dtype: torch.dtype) -> Any:
    code = _code(dtype_of(dtype))
    if isinstance(x, list | tuple):
        return [_cast(each, dtype) for each in x]
    if isinstance(x, bool | int | float):
        return float(x) if dtype.is_floating_point else bool(x) if dtype == torch.bool else int(x)
    if not isinstance(x, SymbolicTensor) or x.dtype == code:
        return x
    y = _OPSET.Cast(x, to=code)
    y.dtype, y.shape = code, x.shape
    return y


def _in_onnx(x: Any) -> Any:
    if isinstance(x, torch.dtype):
        return _code(dtype_of(x))
    return str(x) if isinstance(x, torch.device | torch.memory_format | torch.layout) else x


def _code(dtype: DType) -> onnx_ir.DataType:
    return onnx_ir.DataType.from_numpy(dtype)
