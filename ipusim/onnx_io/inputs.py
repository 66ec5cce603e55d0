"""Give each input of a model a static type, from the file and the user's `dims`, `shapes` and `fixed`."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral

import onnx

from ipusim.dtypes import Array, DType
from ipusim.errors import Error, unknown
from ipusim.ir import Type
from ipusim.onnx_io.formulas import formula_of
from ipusim.onnx_io.limits import check_type
from ipusim.onnx_io.tensors import element_type

Extents = list[int | str | None]  # a number, a symbol, or unnamed


def input_types(
    inputs: Sequence[onnx.ValueInfoProto],
    dims: Mapping[str, int],
    shapes: Mapping[str, Sequence[int]],
    fixed: Mapping[str, Array],
) -> dict[str, Type]:
    declared = {x.name: _declared_shape(x) for x in inputs}
    symbols = dimension_names(inputs)
    bound: dict[str, int] = {}
    for symbol, extent in dims.items():
        if symbol not in symbols:
            raise unknown("dimension", symbol, symbols)
        bound[symbol] = _extent(extent, f"dimension {symbol!r}")
    for name, shape in shapes.items():
        if name not in declared:
            raise unknown("input", name, declared)
        given = [_extent(extent, f"each extent of {name!r}") for extent in shape]
        _match(name, declared[name], given, bound)
        declared[name] = list(given)
    for name, contents in fixed.items():
        extents = declared.get(name, [])
        # A single number fills any shape, so it says nothing of that unless it has as many axes.
        if extents is None or (contents.ndim == len(extents) and _is_open(extents, bound)):
            _match(name, extents, list(contents.shape), bound)
            declared[name] = list(contents.shape)
    for symbol in symbols:  # a number that was given wins, since exporters' formulas are not always true
        if symbol not in bound and (formula := formula_of(symbol)) and bound.keys() >= {*formula.variables}:
            bound[symbol] = formula.extent(bound)
    _refuse_unbound(declared, bound)
    types = {}
    for x in inputs:
        if x.name in types:
            raise Error(f"two inputs are named {x.name!r}")
        shape = tuple(bound[each] if isinstance(each, str) else each or 0 for each in declared[x.name] or ())
        types[x.name] = check_type(f"input {x.name!r}", Type(input_dtype(x), shape))
    return types


def output_extents(graph: onnx.GraphProto, types: Mapping[str, Type]) -> dict[str, list[int | None]]:
    """As the file declares them, with the symbols that the inputs' `types` bind."""
    bound = {
        dim.dim_param: extent
        for x in graph.input
        if x.name in types
        for dim, extent in zip(x.type.tensor_type.shape.dim, types[x.name].shape, strict=False)
    }
    declared = {y.name: map(_declared_extent, y.type.tensor_type.shape.dim) for y in graph.output}
    return {
        name: [bound.get(n) if isinstance(n, str) else n for n in each] for name, each in declared.items()
    }


def dimension_names(inputs: Iterable[onnx.ValueInfoProto]) -> list[str]:
    """Those that `dims` may bind: the inputs' own, and the variables of their formulas."""
    extents = (_declared_extent(dim) for x in inputs for dim in x.type.tensor_type.shape.dim)
    symbols = dict.fromkeys(each for each in extents if isinstance(each, str))
    formulas = filter(None, map(formula_of, symbols))
    return list(symbols | dict.fromkeys(name for each in formulas for name in each.variables))


def input_dtype(x: onnx.ValueInfoProto) -> DType:
    return element_type(_tensor_type(x).elem_type)


def _tensor_type(x: onnx.ValueInfoProto) -> onnx.TypeProto.Tensor:
    if not x.type.HasField("tensor_type"):
        raise Error(f"input {x.name!r} is not a tensor; sequences, maps and optionals cannot be fed")
    return x.type.tensor_type


def _declared_shape(x: onnx.ValueInfoProto) -> Extents | None:
    tensor = _tensor_type(x)
    return [_declared_extent(dim) for dim in tensor.shape.dim] if tensor.HasField("shape") else None


def _declared_extent(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    """Exporters write an unnamed dimension as nothing, as -1 or as a question mark."""
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return dim.dim_value
    return None if dim.dim_param in ("", "?") else dim.dim_param


def _extent(extent: object, what: str) -> int:
    if not isinstance(extent, Integral) or not 0 <= int(extent) < 2**63:
        raise Error(f"{what} must be a whole number from 0 to 2^63, not {extent!r}")
    return int(extent)


def _match(name: str, declared: Extents | None, given: list[int], bound: dict[str, int]) -> None:
    """Check a given shape against the file's. It binds the symbols in that, for the other inputs too."""
    if declared is None:
        return
    if len(declared) != len(given):
        raise Error(f"input {name!r} has {len(declared)} axes, so its shape cannot be {given}")
    for axis, (each, extent) in enumerate(zip(declared, given, strict=True)):
        required = bound.setdefault(each, extent) if isinstance(each, str) else each
        if required not in (None, extent):
            what = f"{each}={required}" if isinstance(each, str) else required
            raise Error(f"axis {axis} of input {name!r} is {what}, so its shape cannot be {given}")


def _is_open(extents: Extents, bound: Mapping[str, int]) -> bool:
    return any(each is None or (isinstance(each, str) and each not in bound) for each in extents)


def _refuse_unbound(declared: Mapping[str, Extents | None], bound: Mapping[str, int]) -> None:
    flags: dict[str, str] = {}
    known = {*bound, *(each for shape in declared.values() for each in shape or () if isinstance(each, str))}
    for name, shape in declared.items():
        if shape is None:
            flags[f"the shape of {name!r}"] = f"--shape {name}=N,N,..."
        elif None in shape:
            extents = ",".join(str(each) if isinstance(each, int) else "N" for each in shape)
            flags[f"axis {shape.index(None)} of {name!r}"] = f"--shape {name}={extents}"
        else:
            symbols = (each for each in shape if isinstance(each, str) and each not in bound)
            free = (each for symbol in symbols for each in _to_bind(symbol, known) if each not in bound)
            flags.update({f"dimension {each!r}": f"--dim {shlex.quote(f'{each}=N')}" for each in free})
    if flags:
        raise Error(
            f"the model leaves {' and '.join(flags)} open, and an IPU needs static shapes; "
            f"give {' '.join(flags.values())} with a number for each N (in Python, dims= and shapes=)"
        )


def _to_bind(symbol: str, known: set[str]) -> Sequence[str]:
    """What to ask the user for. `batch-size` is one name, unless `batch` or `size` is a dimension too."""
    formula = formula_of(symbol)
    if not formula or (re.fullmatch(r"[\w-]+", symbol) and known.isdisjoint(formula.variables)):
        return [symbol]
    return formula.variables
