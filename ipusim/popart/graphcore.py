"""`builder.aiGraphcore`: the operators of the domain `ai.graphcore`."""

from functools import partial
from typing import Any

from onnx import AttributeProto

from ipusim.errors import Error
from ipusim.popart.operators import MANY, Operator, Parameter

DOMAIN = "ai.graphcore"

_INT, _INTS, _FLOAT, _FLOATS, _STRING, _STRINGS, _GRAPH = (
    getattr(AttributeProto, kind) for kind in ("INT", "INTS", "FLOAT", "FLOATS", "STRING", "STRINGS", "GRAPH")
)
_needs = partial(Parameter, required=True)
_REDUCTION = Parameter("reduction", _STRING, default="Mean")
_WINDOW = _needs("axes", _INTS), _needs("sizes", _INTS)
_NO_OVERLAP = Parameter("noOverlap", _INT, default=0)
_EPSILON = Parameter("epsilon", _FLOAT, default=1e-5)
_SCATTER = _needs("axis_size", _INT), Parameter("axis", _INT, default=-1)
_SCATTER_REDUCTION = Parameter("reduction", _STRING, default="sum")
_PLAN_HINTS = ("planType", "perConvReservedTiles", "cycleBackOff", "enableConvDithering")  # without effect
_CONV_LISTS = ("dilations", "inDilations", "pads", "outPads", "strides")


def _op(
    type: str, inputs: int | range, *parameters: Parameter, outputs: int | None = 1, **rest: Any
) -> Operator:
    counts = range(inputs, inputs + 1) if isinstance(inputs, int) else inputs
    return Operator(DOMAIN, type, counts, outputs, parameters, **rest)


def _flatten_convolutions(given: dict[str, Any]) -> None:
    """The node takes data, weights and bias of each in turn, and their lists end to end."""
    convolutions = given["args"]
    if not convolutions or any(len(each) not in (2, 3) for each in convolutions):
        raise Error("MultiConv takes a list of convolutions, each [data, weights] or [data, weights, bias]")
    given["args"] = [name for each in convolutions for name in each]
    given["num_outputs"] = given["numConvs"] = len(convolutions)
    given |= {name: [n for each in given.get(name) or () for n in each] for name in _CONV_LISTS}


_UNARY = ("BitwiseNot", "Detach", "Expm1", "Gelu", "GeluErf", "Log1p", "NearbyInt", "Nop", "Round", "Swish")
_BINARY = ("Atan2", "BitwiseAnd", "BitwiseOr", "BitwiseXnor", "BitwiseXor", "Fmod", "Remainder")
_BY_TYPE = [
    *(_op(type, 1) for type in _UNARY),
    *(_op(type, 2) for type in _BINARY),
    _op("BatchNormalization", 5, _EPSILON, Parameter("momentum", _FLOAT, default=0.9), outputs=None),
    _op("Bucketize", 2, Parameter("right", _INT, default=0)),
    _op("Call", range(MANY + 1), _needs("callee", _GRAPH), outputs=None),
    _op("DepthToSpace", 1, _needs("blocksize", _INT), Parameter("mode", _STRING, default="DCR")),
    _op("DynamicAdd", 3, *_WINDOW),
    _op("DynamicSlice", range(2, 4), *_WINDOW, _NO_OVERLAP),
    _op("DynamicUpdate", 3, *_WINDOW, _NO_OVERLAP),
    _op("DynamicZero", 2, *_WINDOW),
    _op("GroupedGather", 2, Parameter("axis", _INT, default=0), Parameter("group_size", _INT, default=1)),
    _op("GroupNormalization", 3, _needs("num_groups", _INT), _EPSILON, outputs=3),
    _op("IdentityLoss", 1, _REDUCTION),
    _op("IncrementMod", 1, _needs("increment", _FLOAT), _needs("modulus", _FLOAT)),
    _op(
        "Init",
        0,
        *(_needs("shape", _INTS), _needs("data_type", _INT), _needs("init_type", _INT)),
        Parameter("batch_axis", _INT),
    ),
    _op("LSTM", range(2, 5), Parameter("outputFullSequence", _INT, default=1), outputs=2),
    _op(
        "MultiConv",
        range(2, MANY + 1),
        *(Parameter(name, _INTS) for name in _CONV_LISTS),
        Parameter("availableMemoryProportions", _FLOATS),
        Parameter("partialsTypes", _STRINGS),
        outputs=None,
        by_keyword=[Parameter("numConvs", _INT), *(Parameter(name, None) for name in _PLAN_HINTS)],
        adapt=_flatten_convolutions,
    ),
    _op(
        "PrintTensor",
        1,
        Parameter("print_gradient", _INT, default=1),
        by_keyword=[Parameter("title", _STRING)],
    ),
    _op("ReduceMedian", 1, Parameter("axes", _INTS), Parameter("keepdims", _INT, default=1), outputs=2),
    _op("Reshape", 1, _needs("shape", _INTS)),
    _op("Reverse", 1, _needs("dimensions", _INTS)),
    _op("Scale", 1, _needs("scale", _FLOAT)),
    _op("ScaledAdd", range(2, 5), Parameter("scale0", _FLOAT), Parameter("scale1", _FLOAT)),
    _op("ScatterReduce", range(2, 4), *_SCATTER, _SCATTER_REDUCTION),
    _op("ShapedDropout", 1, _needs("shape", _INTS), Parameter("ratio", _FLOAT, default=0.5)),
    _op("Slice", 1, _needs("ends", _INTS), _needs("starts", _INTS), Parameter("axes", _INTS)),
    _op("Sort", 1, *(Parameter(name, _INT) for name in ("axis", "descending", "stable")), outputs=2),
    _op("Subsample", 1, _needs("strides", _INTS)),
]
OPERATORS = {each.type.lower(): each for each in _BY_TYPE} | {
    "l1loss": _op("L1", 1, _needs("lambda", _FLOAT), _REDUCTION),
    "nllloss": _op(
        "Nll",
        2,
        _REDUCTION,
        Parameter("ignoreIndex", _INT),
        Parameter("inputIsLogProbability", _INT, default=0),
    ),
}
