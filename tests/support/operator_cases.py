"""Each operator in each of its forms, as arguments for `one_node`."""

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

RANDOM = np.random.default_rng(0)
END = 2**63 - 1


def f(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def unit(*shape):
    return RANDOM.uniform(0.1, 0.9, shape).astype(np.float32)


def i(*shape, low=-9, high=9, dtype=np.int64):
    return np.asarray(RANDOM.integers(low, high, shape), dtype)


def flags(*shape):
    return i(*shape) > 0


def octets(*shape):
    return i(*shape, low=0, high=256, dtype=np.uint8)


def case(operator, *operands, **options):
    return pytest.param(operator, operands, options, id=f"{operator}-{options.get('opset', 20)}")


def each(operators, *operands, **options):
    return [case(operator, *operands, **options) for operator in operators.split()]


def recurrent(operator, gates, *more, outputs=2, **options):
    """Both directions, over rows of different lengths."""
    weights = f(2, 2 * gates, 5), f(2, 2 * gates, 2), f(2, 4 * gates)
    operands = f(3, 4, 5), *weights, np.array([3, 1, 2, 3], np.int32), f(2, 4, 2), *more
    return case(operator, *operands, direction="bidirectional", hidden_size=2, outputs=outputs, **options)


COMBINERS = ("add", "mul", "max", "min")
BOXES = np.array([[0.5, 1, 5, 4.2], [-3, 2, 9, 8]], np.float32)
REDUCTIONS = "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd"
REDUCTIONS += " ReduceSum ReduceSumSquare"
POOLS = "MaxPool AveragePool"
SPECIAL = np.array([np.inf, -np.inf, np.nan, 1], np.float32)
CASES = [
    *each("Abs Asinh Atan Ceil Cos Cosh Erf Exp Floor Neg Relu Round Sigmoid Sign Sin Sinh Tanh", f(3, 4)),
    *each("Acos Asin Atanh Log Reciprocal Sqrt Tan Identity", unit(3, 4)),
    case("Acosh", 1 + unit(5)),
    *each("Gelu LeakyRelu Elu Selu Celu HardSigmoid HardSwish Softplus Softsign Mish", 40 * f(40) ** 3),
    *each("LeakyRelu Elu Selu Celu HardSigmoid ThresholdedRelu", f(20), alpha=0.3),
    case("Swish", f(9), alpha=0.5, opset=24),
    case("Gelu", f(9), approximate="tanh"),
    case("PRelu", f(2, 3, 4), f(3, 1)),
    *each("Add Sub Mul Div Max Min Sum Mean", f(2, 1, 4), f(3, 1)),
    *each("Max Min Sum Mean", f(4), f(3, 1), f()),
    case("Sum", f(4)),
    *each("Div Mod BitwiseAnd BitwiseOr BitwiseXor", i(20), i(20, low=1) * np.tile([1, -1], 10)),
    *each("Equal Less Greater LessOrEqual GreaterOrEqual", i(30, low=0, high=3), i(30, low=0, high=3)),
    *each("And Or Xor", flags(3, 8), flags(8)),
    case("Not", flags(5)),
    case("BitwiseNot", i(5)),
    case("BitShift", i(5, low=0, dtype=np.uint32), i(5, low=0, dtype=np.uint32), direction="LEFT"),
    case("Mod", f(9), f(9), fmod=1),
    case("Pow", unit(5), f(5)),
    *[case("Pow", f(5), exponent) for exponent in (1, 2, 3.0)],
    case("Pow", i(5, low=1), 0.5),
    *each("IsNaN IsInf", SPECIAL),
    case("IsInf", SPECIAL, detect_negative=0),
    case("Where", flags(3, 1), f(4), f(3, 4)),
    case("Clip", f(9), min=-0.5, max=0.2, opset=7),
    case("Clip", f(9), None, 0.2),
    case("Clip", f(9), f(), f()),
    *[case("Cast", 9 * f(9), to=to) for to in (TensorProto.INT32, TensorProto.BOOL, TensorProto.FLOAT16)],
    case("Cast", f(4), to=TensorProto.DOUBLE),
    case("Exp", f(4).astype(np.float64)),
    case("CastLike", i(4), f(1)),
    case("Dropout", f(5), ratio=0.3, opset=7),
    case("Dropout", f(5), 0.3, False, outputs=2),
    case("Constant", value_ints=[1, 2]),
    case("Constant", value_float=0.0),
    case("Constant", value=numpy_helper.from_array(f(2, 2))),
    case("ConstantOfShape", [2, 3]),
    case("ConstantOfShape", [2, 0], value=numpy_helper.from_array(i(1))),
    *each("Shape Size", f(2, 3, 4)),
    case("Shape", f(2, 3, 4), start=1, end=-1),
    *[case("Range", *bounds) for bounds in [(10, 3, -3), (0.5, 2.0, 0.4), (5, 1, 1)]],
    case("Reshape", f(2, 3, 4), [0, -1, 2]),
    case("Reshape", f(0, 3), [3, 0], allowzero=1),
    *[case("Flatten", f(2, 3, 4), axis=axis) for axis in (0, -1, 3)],
    case("Squeeze", f(1, 3, 1)),
    case("Squeeze", f(1, 3, 1), [-1]),
    *each("Squeeze Unsqueeze", f(1, 3, 1), axes=[2, 0], opset=11),
    case("Unsqueeze", f(2, 3), [-1, 1]),
    case("Transpose", f(2, 3, 4)),
    case("Transpose", f(2, 3, 4), perm=[1, 2, 0]),
    case("Concat", f(2, 3), f(2, 0), f(2, 1), axis=-1),
    case("Split", f(6, 2), outputs=3, opset=13),
    case("Split", f(2, 7), outputs=3, num_outputs=3, axis=1),
    case("Split", f(5), [1, 4], outputs=2),
    case("Split", f(5), split=[3, 2], outputs=2, opset=11),
    case("Slice", f(4, 5), starts=[1], ends=[-1], axes=[1], opset=9),
    case("Slice", f(4, 5), [1, -2], [END, 100]),
    case("Slice", f(4, 5), [-1, -9], [-END, -END], [1, 0], [-2, -1]),
    case("Slice", f(4, 5), [3], [1]),
    case("Slice", f(4, 5), [1], [END], None, [2**40]),
    case("Expand", f(3, 1), [2, 1, 4]),
    case("Tile", f(2, 3), [2, 3]),
    case("Pad", f(2, 3), pads=[1, 0, 0, 2], value=1.5, opset=7),
    case("Pad", f(4, 3), [-1, 1, 2, -1], f()),
    *[case("Pad", f(3, 4), [1, 2, 2, 3], mode=mode) for mode in ("constant", "edge", "reflect", "wrap")],
    case("Pad", f(3, 4), [1, 2], None, [-1]),
    *[case("DepthToSpace", f(2, 8, 2, 3), blocksize=2, mode=mode) for mode in ("DCR", "CRD")],
    case("SpaceToDepth", f(2, 3, 4, 6), blocksize=2),
    *[case("Gather", f(3, 9, 2), indices, axis=1) for indices in (i(2, 2), -1, [[4, 2], [0, -2]], [4, 2, 0])],
    case("Gather", f(3, 2), [1, 1]),
    case("GatherElements", f(3, 9, 4), i(2, 5, 4), axis=1),
    case("GatherND", f(9, 9, 2), i(3, 2, 2)),
    case("GatherND", f(2, 9, 3), i(2, 4, 1), batch_dims=1),
    case("Trilu", f(2, 3, 4)),
    case("Trilu", i(3, 4), np.array(-1), upper=0),
    *[case("MatMul", f(*a), f(*b)) for a, b in [((2, 1, 3, 4), (5, 4, 2)), ((4,), (2, 4, 3)), ((4,), (4,))]],
    case("Gemm", f(3, 4), f(4, 2)),
    case("Gemm", f(4, 3), f(2, 4), f(2), transA=1, transB=1, alpha=0.5, beta=2.0),
    *each(REDUCTIONS, unit(2, 3, 4), axes=[-1, 0], keepdims=0, opset=11),
    *each(REDUCTIONS, unit(2, 3, 4), [1]),
    *each("ReduceSum ReduceMean ReduceMax", i(2, 3, dtype=np.int32)),
    case("ReduceSum", f(2, 3), noop_with_empty_axes=1),
    *each("ArgMax ArgMin", i(5, 9, low=0, high=3, dtype=np.float32), axis=1, keepdims=0),
    *each("ArgMax ArgMin", i(9, 5, low=0, high=3, dtype=np.float32), select_last_index=1),
    *each("GlobalAveragePool GlobalMaxPool", f(2, 3, 4, 5)),
    *each("Softmax LogSoftmax", f(2, 3, 4), opset=11),
    *each("Softmax LogSoftmax", f(2, 3, 4), axis=1),
    case("LayerNormalization", f(2, 3, 4), f(3, 4), f(3, 4), axis=1, outputs=3),
    case("LayerNormalization", f(2, 4), f(4), epsilon=0.1),
    case("RMSNormalization", f(2, 4), f(4), opset=23),
    case("GroupNormalization", f(2, 6, 3, 2), f(6), f(6), num_groups=2, opset=21),
    case("InstanceNormalization", f(2, 3, 4, 5), f(3), f(3)),
    *[case("BatchNormalization", f(2, 3, 4), f(3), f(3), f(3), unit(3), opset=opset) for opset in (7, 9, 15)],
    case("Conv", f(2, 4, 9), f(6, 2, 3), f(6), group=2, dilations=[2], pads=[2, 1]),
    case("Conv", f(1, 2, 4, 4, 5), f(3, 2, 2, 2, 3), strides=[1, 2, 2]),
    *[
        case(operator, f(1, 2, 6, 7), f(2, 2, 3, 4), strides=[2, 2], auto_pad=auto_pad)
        for operator in ("Conv", "ConvTranspose")
        for auto_pad in ("SAME_UPPER", "SAME_LOWER", "VALID")
    ],
    case("ConvTranspose", f(2, 4, 5), f(4, 3, 3), f(6), group=2, strides=[3], pads=[1, 2], dilations=[2]),
    case("ConvTranspose", f(1, 1, 3, 3), f(1, 2, 3, 3), strides=[3, 2], output_padding=[1, 1]),
    case("ConvTranspose", f(1, 1, 3, 3), f(1, 2, 3, 3), strides=[3, 2], output_shape=[10, 6]),
    *each(POOLS, f(2, 2, 7, 6), kernel_shape=[3, 2], strides=[2, 1], pads=[1, 0, 1, 1]),
    *each(POOLS, f(1, 2, 6, 5), kernel_shape=[3, 2], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1),
    *each(POOLS, f(1, 2, 7), kernel_shape=[2], strides=[2], auto_pad="SAME_LOWER"),
    *each(POOLS, f(1, 2, 7), kernel_shape=[2], dilations=[3]),
    case(
        "AveragePool",
        f(1, 2, 6),
        kernel_shape=[3],
        strides=[2],
        pads=[1, 1],
        ceil_mode=1,
        count_include_pad=1,
    ),
    *each("Expm1 Log1p", unit(5), opset=29),
    case("BitCast", f(2, 3), to=TensorProto.INT32, opset=26),
    case("EyeLike", f(3, 4), k=1),
    case("Det", np.array([[0, 1, 2], [0, 3, 4], [0, 5, 7]], np.float32)),
    case("Det", f(2, 4, 4)),
    case("Gather", f(4, 2), [0, 0, 0, 1, 1, 2, 2, 3]),
    case("GatherElements", f(3, 9, 4), i(3, 5, 4), axis=1),
    case("GatherElements", f(2, 9000), i(2, 5), axis=1),
    case("Compress", f(3, 4), [True, False, True, True], axis=-1),
    case("NonZero", [[1, 0], [2, 3]]),
    case("OneHot", i(2, 3, low=-7, high=7), 5, f(2), axis=1),
    case("ReverseSequence", f(3, 4, 2), np.array([4, 1, 2]), batch_axis=0, time_axis=1),
    case("TopK", f(3, 9, 2), k=2, axis=1, opset=9, outputs=2),
    *[case("TopK", i(2, 1001, dtype=np.float32), [7], largest=n, outputs=2) for n in (0, 1)],
    case("TopK", i(777), [3], largest=0, outputs=2),
    case("Scatter", f(3, 4), np.array([[1, 0, 2, -1]]), f(1, 4), opset=9),
    case("ScatterElements", f(2, 5), np.array([[1, 3], [-1, 0]]), f(2, 2), axis=1),
    *[case("ScatterElements", f(9, 3), i(7, n), f(7, n), reduction=r) for r in COMBINERS for n in (2, 3)],
    *[case("ScatterND", f(9, 9, 2), i(30, 2), f(30, 2), reduction=r) for r in COMBINERS],
    case("ScatterND", f(4, 3), np.array([[3], [0]]), f(2, 3)),
    case("TensorScatter", f(2, 2, 5, 3), f(2, 2, 2, 3), np.array([4, 1]), mode="circular", opset=24),
    *[case("CumSum", f(2, 11), 1, exclusive=e, reverse=r) for e in (0, 1) for r in (0, 1)],
    case("CumProd", f(5, 2), 0, opset=26),
    case("LogCumSumExp", f(7, 2), opset=29),
    *[
        case("Einsum", *(f(*shape) for shape in shapes), equation=equation)
        for equation, *shapes in [
            ("bhqd,bkhd->bhqk", (2, 3, 4, 5), (2, 6, 3, 5)),
            ("...ij,...jk", (2, 1, 3, 4), (1, 5, 4, 2)),
            ("iji->j", (3, 2, 3)),
            ("i,j", (3,), (4,)),
            ("ab,bc,cd->da", (2, 3), (3, 4), (4, 5)),
            ("ij,ik->", (2, 3), (2, 4)),
        ]
    ],
    case("Hardmax", f(2, 3, 4), axis=1),
    case("Hardmax", f(2, 3, 4), opset=11),
    *[case("LpNormalization", f(3, 4), p=p) for p in (1, 2)],
    case("GlobalLpPool", f(2, 3, 4, 2), p=3),
    case("LpPool", f(1, 2, 6, 5), kernel_shape=[3, 2], strides=[2, 1], pads=[1, 0, 1, 0], p=3),
    case("LRN", 9 * f(2, 6, 2, 3), size=3, alpha=0.1),
    case("BatchNormalization", f(4, 3, 2), f(3), f(3), f(3), unit(3), training_mode=1, outputs=3),
    case("BatchNormalization", f(4, 3, 2), f(3, 2), f(3, 2), f(3, 2), unit(3, 2), spatial=0, opset=7),
    case("BatchNormalization", f(5), f(1), f(1), f(1), unit(1)),
    case("BatchNormalization", f(5), f(1), f(1), f(1), unit(1), training_mode=1, outputs=3),
    *each("ReduceL2 ReduceLogSum ReduceLogSumExp", i(3, 4, low=1), [1]),
    case("ReduceL2", np.int32([[3, 4], [-60_000, 80_000], [1, 1]]), [1]),
    *[
        case("MaxPool", i(2, 2, 5, 6, dtype=np.float32), kernel_shape=[3, 2], outputs=2, **options)
        for options in ({"pads": [1, 1, 1, 1], "strides": [2, 2]}, {"storage_order": 1, "dilations": [1, 2]})
    ],
    case("MaxUnpool", f(1, 2, 2), np.array([[[1, 2], [4, 7]]]), kernel_shape=[2], strides=[2]),
    case("Col2Im", f(2, 12, 12), [5, 6], [2, 3], strides=[2, 1], pads=[1, 0, 0, 0]),
    case("Upsample", f(1, 2, 3, 4), scales=[1.0, 1.0, 2.0, 1.5], opset=7),
    case("Resize", f(1, 2, 3, 4), [1.0, 1.0, 2.0, 2.5], mode="linear", opset=10),
    *[case("Resize", np.float32([0, 1, 2, 3, 4]), [scale], opset=10) for scale in (0.6, 1.1)],
    *[case("Resize", f(1, 2, 10, 7), [1.0, 1.0, 0.3, 1.7], mode=x, opset=10) for x in ("nearest", "linear")],
    case("AffineGrid", np.float32([[[1, 0, 0], [0, 1, 0]]]), [1, 1, 2, 3]),
    *[case("AffineGrid", f(2, 2, 3), [2, 3, 1, 5], align_corners=corners) for corners in (0, 1)],
    *[case("AffineGrid", f(1, 3, 4), [1, 1, 2, 3, 4], align_corners=corners) for corners in (0, 1)],
    *[
        case("Resize", f(1, 2, 5, 7), None, None, [1, 2, 12, 4], mode=mode, coordinate_transformation_mode=t)
        for mode in ("nearest", "linear", "cubic")
        for t in ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
    ],
    case(
        "Resize", f(1, 2, 9, 11), None, [0.4, 0.3], axes=[2, 3], mode="linear", antialias=1, exclude_outside=1
    ),
    *[
        case(
            "GridSample", f(2, 3, 4, 5), f(2, 3, 2, 2), mode=mode, padding_mode=padding, align_corners=corners
        )
        for mode in ("nearest", "linear", "cubic")
        for padding, corners in (("zeros", 0), ("border", 1), ("reflection", 0), ("reflection", 1))
        if mode != "cubic" or not corners
    ],
    case(
        "RoiAlign", f(2, 3, 6, 7), BOXES, np.array([1, 0]), output_height=2, output_width=3, sampling_ratio=2
    ),
    case(
        "DeformConv",
        f(2, 4, 4, 4),
        f(2, 2, 2, 2),
        f(2, 16, 3, 3),
        f(2),
        unit(2, 8, 3, 3),
        group=2,
        offset_group=2,
    ),
    case("MaxRoiPool", f(2, 3, 6, 7), np.insert(BOXES, 0, [1, 0], axis=1), pooled_shape=[2, 5]),
    case("DFT", f(2, 6, 1), 8, onesided=1, opset=17),
    case("DFT", f(2, 6, 3, 2), None, 1, inverse=1),
    case("STFT", f(2, 20, 1), 3, unit(8)),
    case("MelWeightMatrix", 8, 64, 8000, 20.0, 3800.0),
    *[
        case(operator, f(4, 5, 3), i(4, 3, low=0, high=5), *weights, ignore_index=2, reduction=reduction)
        for operator in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
        for weights, reduction in (((), "mean"), ((unit(5),), "mean"), ((unit(5),), "none"))
    ],
    recurrent("RNN", 1, activations=["Relu", "HardSigmoid"], activation_alpha=[0.3], activation_beta=[0.4]),
    *[recurrent("GRU", 3, linear_before_reset=n) for n in (0, 1)],
    recurrent("LSTM", 4, f(2, 4, 2), f(2, 6), outputs=3),
    recurrent("LSTM", 4, input_forget=1, clip=0.5),
    case("QuantizeLinear", 9 * f(2, 3, 4), unit(3) / 9, i(3, dtype=np.int8)),
    case("QuantizeLinear", 9 * f(2, 5), unit(2, 3), i(2, 3, dtype=np.int16), block_size=2, opset=21),
    case(
        "DequantizeLinear", i(2, 6, dtype=np.int8), unit(2, 2), i(2, 2, dtype=np.int8), block_size=3, opset=21
    ),
    case("DequantizeLinear", i(4, high=2**30, dtype=np.int32), unit()),
    case("MatMulInteger", octets(2, 3, 700) | 0xF0, octets(700, 4) | 0xF0, octets() & 1, octets(4) & 1),
    case("ConvInteger", octets(1, 80, 4, 4), octets(4, 40, 3, 3), octets(), octets(), group=2, pads=[1] * 4),
    case("ConvInteger", octets(1, 1, 300), octets(2, 1, 299), octets()),
    case("QLinearMatMul", octets(3, 4), 0.02, octets(), octets(4, 2), unit(2) / 9, octets(2), 0.5, octets()),
    case(
        "QLinearConv",
        octets(1, 2, 5),
        0.02,
        octets(),
        octets(3, 2, 2),
        unit(3) / 9,
        octets(),
        0.5,
        octets(),
        i(3, dtype=np.int32),
    ),
    # These have no converter, and go through the standard's own definitions.
    case("Attention", f(2, 4, 3, 8), f(2, 2, 3, 8), f(2, 2, 3, 8), is_causal=1, opset=23),
    case(
        "Attention",
        f(1, 4, 2, 8),
        f(1, 2, 2, 8),
        f(1, 2, 2, 8),
        [[0, -np.inf], [0, 0]],
        softcap=1.0,
        opset=23,
    ),
    case("DynamicQuantizeLinear", np.zeros(3, np.float32), outputs=3),
    case("RotaryEmbedding", f(2, 2, 3, 4), f(5, 2), f(5, 2), i(2, 3, low=0, high=5), opset=23),
    case("DynamicQuantizeLinear", f(3, 4), outputs=3),
    case("Shrink", f(9), bias=0.2),
    case("CenterCropPad", f(5, 4), [3, 7]),
]
