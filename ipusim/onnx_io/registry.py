"""How an ONNX operator is taught to the importer.

    @converts("LeakyRelu")
    def leaky_relu(b: OnnxBuilder, x: Value, *, alpha: float = 0.01) -> Value:
        return b(Where(), b(Less(), x, 0), b(Mul(), x, alpha), x)

The node's inputs arrive by position, with None for one left out, and its attributes by name. An attribute
that the function does not take is refused. Where an opset turned an attribute into an input, one `Operand`
parameter receives either. The function returns a value for each output, at least for those that are wanted.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import NoneType, UnionType
from typing import Any, NamedTuple, TypeAlias, TypeVar, get_args, get_origin

import numpy as np
from numpy.typing import ArrayLike

from ipusim import ops
from ipusim.dtypes import INT64, Array, DType, Shape, wide_dtype
from ipusim.errors import Error, unknown
from ipusim.ir import Builder, Data, Graph, Node, Op, Role, Tag, Type, Value
from ipusim.kernels import expr
from ipusim.onnx_io.evaluate import Evaluator
from ipusim.onnx_io.limits import check_table, check_type
from ipusim.ops.elementwise import mapped
from ipusim.ops.views import reshaped


@dataclass(frozen=True)
class TensorList:
    """ONNX's sequence. Its length is static, so it exists only while the model is imported."""

    tensors: tuple[Value, ...] = ()


@dataclass(frozen=True)
class EmptyOptional:
    """An optional that holds something is just that thing."""


Item: TypeAlias = Value | TensorList | EmptyOptional
Operand: TypeAlias = Value | Sequence[int] | Sequence[float] | float
"""Numbers that a converter needs now, given as an input or as an attribute."""
Function = TypeVar("Function", bound=Callable[..., Item | Sequence[Item]])


class Subgraph(NamedTuple):
    """A graph that is an attribute."""

    inline: Callable[..., list[Item]]
    """Of a builder and the arguments: adds its nodes once more, in that scope, and returns its outputs."""
    apart: Callable[..., Graph | None]
    """The same as a graph of its own, for arguments of these types, if it stands alone and has no regions."""
    outputs: int
    nodes: int


@dataclass(frozen=True)
class OnnxBuilder(Builder):
    """Builds the ops of one ONNX node."""

    opset: int = 0
    wanted: tuple[bool, ...] = ()  # for each output of the node, whether it has a name
    declared: tuple[Sequence[int | None], ...] = ()  # for each output, the extents that the file gives it
    training: bool = False
    evaluator: Evaluator = field(default_factory=Evaluator)

    def node(self, op: Op, *inputs: Value | float, outputs: Sequence[str | Tag | Value] = ()) -> Node:
        node = super().node(op, *inputs, outputs=outputs)
        check_type("its result", node.output.type)
        return node

    def constant(
        self, contents: ArrayLike, dtype: DType | None = None, name: str | Tag = "constant"
    ) -> Value:
        try:
            return super().constant(contents, dtype, name)
        except (OverflowError, ValueError):
            raise Error(f"{dtype} cannot hold {contents!r}") from None

    def wants(self, output: int) -> bool:
        return any(self.wanted[output : output + 1])

    def declared_extent(self, output: int, axis: int) -> int | None:
        extents = self.declared[output] if output < len(self.declared) else ()
        return extents[axis] if axis < len(extents) else None

    def extent(self, x: Value, axis: int) -> Value:
        """As a number to compute with. Unlike `x.shape`, it may vary between a decoder's runs."""
        return self.constant(x.shape[axis], INT64)

    def known(self, x: Value) -> Array | None:
        return self.evaluator.peek(x)

    def array(self, x: Operand) -> Array:
        """Contents that must be known at compile time."""
        return self.evaluator.demand(x) if isinstance(x, Value) else np.asarray(x)

    def decision(self, condition: Value) -> bool:
        """Its truth at compile time. Raises `NotConstant` if an input or training may change it."""
        if (array := self.evaluator.demand(condition, lasting=True)).size != 1:
            raise Error(f"expected one condition, not {condition}")
        return bool(array.item())

    def ints(self, x: Operand) -> list[int]:
        if (array := self.array(x)).size and array.dtype.kind not in "iu":
            raise Error(f"expected integers, not {x}")
        return list(array.ravel().tolist())

    def number(self, x: Operand) -> Any:
        if (array := self.array(x)).size != 1:
            raise Error(f"expected one number, not {x}")
        return array.item()

    def integer(self, x: Operand, least: int = 0) -> int:
        if len(numbers := self.ints(x)) != 1 or numbers[0] < least:
            raise Error(f"expected one integer of at least {least}, not {numbers}")
        return numbers[0]

    def axes(self, axes: Operand, rank: int) -> tuple[int, ...]:
        """The axes, checked against the rank, with negative ones counted from the front."""
        given = self.ints(axes)
        if not all(-rank <= axis < rank for axis in given) or len({a % rank for a in given}) < len(given):
            raise Error(f"a tensor of rank {rank} has no axes {given}")
        return tuple(axis % rank for axis in given)

    def axis(self, axis: int, x: Value) -> int:
        return self.axes(axis, x.type.rank)[0]

    def cast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype == dtype else self(ops.Cast(dtype), x)

    def widened(self, x: Value) -> Value:
        """In float, unless it is double."""
        return self.cast(x, wide_dtype(x.dtype))

    def reshape(self, x: Value, shape: Iterable[int]) -> Value:
        return reshaped(self, x, tuple(shape))

    def broadcast(self, x: Value, shape: Iterable[int]) -> Value:
        if min(shape := tuple(shape), default=0) < 0:
            raise Error(f"{list(shape)} is not a shape")
        check_type("its result", x.type.with_shape(shape))
        return x if x.shape == shape else self(ops.Broadcast(shape), x)

    def transpose(self, x: Value, perm: Iterable[int]) -> Value:
        perm = tuple(perm)
        return x if perm == tuple(range(x.type.rank)) else self(ops.Transpose(perm), x)

    def move_axis(self, x: Value, source: int, destination: int) -> Value:
        perm = [axis for axis in range(x.type.rank) if axis != source % x.type.rank]
        perm.insert(destination % x.type.rank, source % x.type.rank)
        return self.transpose(x, perm)

    def slice(self, x: Value, axis: int, indices: range) -> Value:
        return x if indices == range(x.shape[axis]) else self(ops.Slice.along(x.shape, axis, indices), x)

    def pick(self, x: Value, axis: int, index: int) -> Value:
        """One index along an axis, which is dropped."""
        return self.reshape(
            self.slice(x, axis, range(index, index + 1)), x.shape[:axis] + x.shape[axis + 1 :]
        )

    def stack(self, parts: Sequence[Value], axis: int = 0) -> Value:
        return self(
            ops.Concat(axis), *(self.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts)
        )

    def full(self, shape: Iterable[int], number: float, dtype: DType) -> Value:
        return self.broadcast(self.constant(number, dtype), shape)

    def table(self, name: str, type: Type, make: Callable[[], Array]) -> Value:
        """A constant that is computed when somebody needs it."""
        check_table(type.size)
        data = Data(lambda: np.asarray(make(), type.dtype).reshape(type.shape))
        return self.graph.add_value(name, type, Role.CONSTANT, data)

    def positions(self, shape: Shape, axis: int) -> Value:
        """0, 1, 2, ... along one axis, to broadcast against `shape`."""
        along = tuple(extent if i == axis else 1 for i, extent in enumerate(shape))
        return self.table("positions", Type(INT64, along), lambda: np.arange(shape[axis]))

    def per_channel(self, vector: Value, x: Value) -> Value:
        """Shaped to broadcast along axis 1 of x."""
        return self.reshape(vector, (vector.type.size, *[1] * (x.type.rank - 2)))

    def apply(self, primitive: str, *operands: Value) -> Value:
        """An element-wise primitive that has no op of its own."""
        inputs = (expr.placeholder(index, x.dtype) for index, x in enumerate(operands))
        return self(ops.Map(expr.apply(primitive, *inputs)), *operands)

    def map(self, function: Callable[..., Any], *operands: Value) -> Value:
        """An element-wise function written with NumPy's operators."""
        return mapped(self, function, *operands)


def as_tensor(x: Item) -> Value:
    if not isinstance(x, Value):
        raise Error("expected a tensor, not a sequence or an empty optional")
    return x


def check_choice(kind: str, given: str, choices: Collection[str]) -> None:
    if given not in choices:
        raise unknown(kind, given, choices)


def check_rank(x: Value, *ranks: int) -> None:
    if x.type.rank not in ranks:
        raise Error(f"{x.name!r} must have {' or '.join(map(str, ranks))} axes, but is {x.type}")


def check_shape(x: Value, shape: Shape) -> None:
    if x.shape != shape:
        raise Error(f"{x.name!r} must have the shape {list(shape)}, but is {x.type}")


@dataclass(frozen=True)
class Converter:
    since: int
    function: Callable[..., Item | Sequence[Item]]
    containers: bool

    @cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def __call__(
        self, b: OnnxBuilder, inputs: Sequence[Item | None], attributes: dict[str, Any]
    ) -> Sequence[Item]:
        if not self.containers:
            inputs = [x and as_tensor(x) for x in inputs]
        parameters = self._signature.parameters
        takes_any = any(each.kind is inspect.Parameter.VAR_KEYWORD for each in parameters.values())
        for name, given in attributes.items():
            if name not in parameters and not takes_any:
                raise Error(f"the attribute {name!r} is not supported")
            if name in parameters and not _suits(given, parameters[name].annotation):
                raise Error(f"the attribute {name!r} is of the wrong type")
        try:
            arguments = self._signature.bind(b, *inputs, **attributes).arguments
        except TypeError as error:
            raise Error(f"its inputs and attributes do not fit the operator: {error}") from None
        for name, given in arguments.items():
            if parameters[name].kind is inspect.Parameter.VAR_POSITIONAL and None in given:
                raise Error("none of its inputs may be left out")
            if given is None and parameters[name].default is not None:
                raise Error(f"the input {name!r} may not be left out")
        results = self.function(b, *inputs, **attributes)
        return [results] if isinstance(results, Item) else results


def _suits(value: object, annotation: Any) -> bool:
    """Outside ONNX's own domains, a converter's annotations are all that says what its attributes may be."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is UnionType:
        return any(_suits(value, each) for each in arguments)
    if origin in (Sequence, list):
        return isinstance(value, list) and all(_suits(each, arguments[0]) for each in value)
    if annotation in (int, float, str, NoneType, Value, Subgraph):
        return isinstance(value, int | float if annotation is float else annotation)
    return True


Conversion: TypeAlias = Callable[[Any, Sequence[Item | None], dict[str, Any]], Sequence[Item]]
"""Of a builder, a node's inputs and its attributes, as a `Converter` is called."""

CONVERTERS: dict[tuple[str, str], list[Converter]] = {}
"""By domain and operator, newest first."""


def converts(
    *operators: str, since: int = 1, domain: str = "", containers: bool = False
) -> Callable[[Function], Function]:
    """Register the meaning of operators from opset `since`, until another converter takes over.

    With `containers`, an input may be a sequence or an empty optional.
    """

    def register(function: Function) -> Function:
        for operator in operators:
            versions = CONVERTERS.setdefault((canonical_domain(domain), operator), [])
            versions.insert(0, Converter(since, function, containers))  # of equals, the latest wins
            versions.sort(key=lambda converter: -converter.since)
        return function

    return register


def canonical_domain(name: str) -> str:
    """ONNX's own domain is spelt either "" or "ai.onnx"."""
    return "" if name == "ai.onnx" else name


def find_converter(domain: str, operator: str, opset: int) -> Converter | None:
    return next((each for each in CONVERTERS.get((domain, operator), ()) if each.since <= opset), None)
