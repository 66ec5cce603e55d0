"""Models with subgraphs, functions, sequences and PopART's operators, each with what it should compute."""

import numpy as np

from tests.support.onnx_models import parse

STEP = """body = step (int64 i, bool go, float[3] s) => (bool again, float[3] t{outputs}) {{
    t = Mul(s, x)
    {lines}
}}"""


def loop(operands, lines, scanned=False, **initialisers):
    """Raises x to a power."""
    body = STEP.format(outputs=", float[3] seen" * scanned, lines=lines + " seen = Neg(t)" * scanned)
    results = ", float[n, 3] z" * scanned, ", z" * scanned
    text = f"(float[3] x) => (float[3] y{results[0]}) {{ y{results[1]} = Loop({operands}, x) <{body}> }}"
    return parse(text, **initialisers)


def graphcore(inputs, call, outputs="y", **initialisers):
    return parse(f"({inputs}) => (float y) {{ {outputs} = ai.graphcore.{call} }}", 11, **initialisers)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def grouped_norm(x):
    groups = x.reshape(2, 2, -1)
    return ((groups - groups.mean(-1, keepdims=True)) / groups.std(-1, keepdims=True)).reshape(x.shape)


def written(x, part, add=False):
    x = x.copy()
    x[:, 1:3] = part + x[:, 1:3] * add
    return x


BRANCHES = """<
    then_branch = up () => (float[3] a) { a = Add(x, later) },
    else_branch = down () => (float[3] b) { b = Neg(x) }
>"""
SCAN = """body = step (float[2] s, float[2] row) => (float[2] t, float[2] seen) {
    t = Add(s, row)
    seen = Mul(t, row)
}"""
FUNCTIONS = """
<domain: "ai.graphcore", opset_import: ["" : 20, "ai.graphcore" : 1]>
Twice <slope> (a) => (c) { b = ai.graphcore.Once <slope: float = @slope> (a)  c = ai.graphcore.Once(b) }
<domain: "ai.graphcore", opset_import: ["" : 20]>
Once <slope: float = 0.25> (a, limit) => (c) { b = LeakyRelu <alpha: float = @slope> (a)  c = Clip(b, limit) }
"""

# onnxruntime says what these should give.
STANDARD = {
    "if on data": parse(f"""(float[3] x) => (float[3] y) {{
        total = ReduceSum <keepdims = 0> (x)
        up = Greater(total, zero)
        later = Exp(x)
        y = If(up) {BRANCHES}
    }}""", zero=np.float32(0)),
    "if on a shape": parse("""(float[3] x) => (float[n] y) {
        size = Size(x)
        fits = Equal(size, three)
        y = If(fits) <
            then_branch = up () => (float[6] a) { a = Concat <axis = 0> (x, x) },
            else_branch = down () => (float[4] b) { b = Reshape(x, four) }
        >
    }""", three=3, four=[4]),
    "counted loop": loop('n, ""', "again = Identity(go)", scanned=True, n=4),
    "loop of no trips": loop("n, yes", "again = Identity(go)", scanned=True, n=0, yes=True),
    "while loop": loop("n, yes", "again = Less(i, two)", scanned=True, n=2**63 - 1, yes=True, two=2),
    "loop that data ends": loop(
        "n, yes",
        "a = Abs(t) least = ReduceMin <keepdims = 0> (a) again = Greater(least, small)",
        n=9,
        yes=True,
        small=np.float32(0.01),
    ),
    "scan": parse(f"""(float[2] s0, float[2, 5] x) => (float[2] y, float[2, 5] z) {{
        y, z = Scan(s0, x) <
            num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [-1], {SCAN}
        >
    }}"""),
    "scan of a batch": parse(f"""(float[3, 2] s0, float[3, 4, 2] x) => (float[3, 2] y, float[3, 4, 2] z) {{
        y, z = Scan("", s0, x) <num_scan_inputs = 1, {SCAN}>
    }}""", 8),
    "sequences": parse("""(float[2, 5] x) => (float[2, 2, 2] y, int64 n, bool has) {
        parts = SplitToSequence <axis = 1> (x, two)
        even = SequenceErase(parts)
        first = SequenceAt(even, minus)
        empty = SequenceEmpty()
        one = SequenceInsert(empty, first)
        negated = Neg(first)
        both = SequenceInsert(one, negated, minus)
        maybe = Optional(both)
        has = OptionalHasElement(maybe)
        surely = OptionalGetElement(maybe)
        y = ConcatFromSequence <axis = -1, new_axis = 1> (surely)
        three = SequenceConstruct(x, x, x)
        n = SequenceLength(three)
    }""", two=2, minus=-1),
}  # fmt: skip

X, WINDOW, ONE = "float[2, 4] x", "<axes = [1], sizes = [2]>", np.array([1], np.uint32)
X_AND_PART = f"{X}, float[2, 2] z"
LABELS = np.array([3, 1], np.int32)
CALLEE = "<callee = twice (float[2, 4] a) => (float[2, 4] b) { b = Add(a, %s) }>"
POPART = {
    "functions": (
        parse(f"({X}) => (float y) {{ y = ai.graphcore.Twice <slope = 0.5> (x) }} {FUNCTIONS}"),
        lambda x: np.where(x < 0, x / 8, x),
    ),
    "Nll": (
        parse(f"""({X}) => (float y) {{
            p = Softmax(x)
            y = ai.graphcore.Nll <reduction = "Sum", ignoreIndex = 1> (p, labels)
        }}""", 11, labels=LABELS),
        lambda x: -np.log(softmax(x)[0, 3]),
    ),
    "Nll of logarithms": (
        graphcore(X, "Nll <inputIsLogProbability = 1> (x, labels)", labels=LABELS),
        lambda x: -(x[0, 3] + x[1, 1]) / 2,
    ),
    "L1": (graphcore(X, 'L1 <lambda = 0.5, reduction = "Mean"> (x)'), lambda x: abs(x).mean() / 2),
    "L1 by element": (graphcore(X, 'L1 <lambda = 2.0, reduction = "None"> (x)'), lambda x: 2 * abs(x)),
    "IdentityLoss": (graphcore(X, 'IdentityLoss <reduction = "Sum"> (x)'), np.sum),
    "Scale": (graphcore(X, "Scale <scale = 3.0> (x)"), lambda x: 3 * x),
    "ScaledAdd": (graphcore(X, "ScaledAdd <scale0 = 3.0, scale1 = -0.5> (x, x)"), lambda x: 2.5 * x),
    "GroupNormalization": (
        graphcore(
            "float[2, 4, 3] x",
            "GroupNormalization <num_groups = 2, epsilon = 0.0> (x, scale, scale)",
            "y, mean, inverse",
            scale=np.arange(4, dtype=np.float32),
        ),
        lambda x: (grouped_norm(x) + 1) * np.arange(4, dtype=np.float32)[:, None],
    ),
    "Gelu": (graphcore(X, "Gelu(x)"), lambda x: x / 2 * (1 + np.tanh(0.7978846 * (x + 0.044715 * x**3)))),
    "Swish": (graphcore(X, "Swish(x)"), lambda x: x / (1 + np.exp(-x))),
    "Expm1": (graphcore(X, "Expm1(x)"), np.expm1),
    "Atan2": (graphcore(f"{X}, float[4] z", "Atan2(x, z)"), np.arctan2),
    "Remainder": (graphcore(f"{X}, float[4] z", "Remainder(x, z)"), np.remainder),
    "Mul of halves by a float": (
        parse("(float16[4] x, float s) => (float y) { y = Mul(s, x) }", 11),
        lambda x, s: (x.astype(np.float32) * s).astype(np.float16),
    ),
    "DynamicUpdate without its first axis": (
        graphcore(f"{X}, float[4] z", "DynamicUpdate <axes = [0], sizes = [1]> (x, at, z)", at=ONE),
        lambda x, z: np.stack([x[0], z]),
    ),
    "Detach": (graphcore(X, "Detach(x)"), lambda x: x),
    "Nop": (graphcore(X, "Nop(x)"), lambda x: x),
    "Reshape": (graphcore(X, "Reshape <shape = [-1, 2]> (x)"), lambda x: x.reshape(4, 2)),
    "Slice": (graphcore(X, "Slice <starts = [1], ends = [3], axes = [1]> (x)"), lambda x: x[:, 1:3]),
    "Subsample": (graphcore(X, "Subsample <strides = [1, 3]> (x)"), lambda x: x[:, ::3]),
    "Reverse": (graphcore(X, "Reverse <dimensions = [1]> (x)"), lambda x: x[:, ::-1]),
    "Init": (graphcore(X, "Init <shape = [3], data_type = 1> ()"), lambda x: np.zeros(3, np.float32)),
    "DynamicSlice": (graphcore(X, f"DynamicSlice {WINDOW} (x, at)", at=ONE), lambda x: x[:, 1:3]),
    "DynamicZero": (graphcore(X, f"DynamicZero {WINDOW} (x, at)", at=ONE), lambda x: written(x, 0)),
    "DynamicUpdate": (graphcore(X_AND_PART, f"DynamicUpdate {WINDOW} (x, at, z)", at=ONE), written),
    "DynamicAdd": (
        graphcore(X_AND_PART, f"DynamicAdd {WINDOW} (x, at, z)", at=ONE),
        lambda x, z: written(x, z, add=True),
    ),
    "Call": (graphcore(X, f"Call {CALLEE % 'a'} (x)"), lambda x: 2 * x),
    "Call that lists what it borrows": (
        graphcore(X, "Call <callee = g (float[2, 4] a, x) => (float[2, 4] b) { b = Mul(a, x) }> (x)"),
        np.square,
    ),
    "Call that reads outside": (graphcore(X, f"Call {CALLEE % 'x'} (x)"), lambda x: 2 * x),
}  # fmt: skip

ALL = {name: (model, None) for name, model in STANDARD.items()} | POPART
