"""Small decoder files, in the forms that exporters write."""

from itertools import count

import numpy as np
from onnx import TensorProto, helper, numpy_helper

HEADS, GROUPS, DEPTH, VOCABULARY, POSITIONS = 4, 2, 16, 80, 24
WIDTH, END = HEADS * DEPTH, 2**63 - 1


class Writer:
    """`w.Add(x, 1)` adds a node, and returns the name of its output. Numbers become Constant nodes."""

    def __init__(self, dtype=np.float32, prefix=""):
        self.dtype, self.nodes, self.weights, self._prefix, self._numbers = dtype, [], {}, prefix, count()

    def __getattr__(self, operator):
        def add(*inputs, outputs=1, domain="", **attributes):
            inputs = [x if isinstance(x, str) else self.constant(x) for x in inputs]
            name = f"{self._prefix}{operator}_{next(self._numbers)}"
            results = [f"{name}:{i}" for i in range(outputs)] if isinstance(outputs, int) else outputs
            self.nodes.append(helper.make_node(operator, inputs, results, name, domain=domain, **attributes))
            return results if len(results) > 1 else results[0]

        return add

    def constant(self, contents):
        array = np.asarray(contents)
        return self.Constant(
            value=numpy_helper.from_array(array.astype(self.dtype) if array.dtype == float else array)
        )

    def stored(self, name, array):
        self.weights[self._prefix + name] = numpy_helper.from_array(array, self._prefix + name)
        return self._prefix + name

    def weight(self, name, *shape, scale=0.15):
        return self.stored(name, (_random(name).standard_normal(shape) * scale).astype(self.dtype))

    def float(self, x):
        return self.Cast(x, to=helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype)))

    def extent(self, x, axis):
        return self.Gather(self.Shape(x), axis)

    def vector(self, *numbers):
        return self.Concat(*(self.Unsqueeze(n, [0]) for n in numbers), axis=0)


def _random(name):
    return np.random.default_rng(list(name.encode()))


def _linear(w, x, name, inputs, outputs, bits):
    if not bits:
        return w.MatMul(x, w.weight(name, inputs, outputs))
    codes = w.stored(
        name, _random(name).integers(256, size=(outputs, inputs // 16, 2 * bits), dtype=np.uint8)
    )
    scales = w.weight(f"{name}.scales", outputs * inputs // 16, scale=0.03)
    return w.MatMulNBits(
        x, codes, scales, K=inputs, N=outputs, bits=bits, block_size=16, domain="com.microsoft"
    )


def _heads(w, x, heads):
    shape = w.vector(w.extent(x, 0), w.extent(x, 1), heads, DEPTH)
    return w.Transpose(w.Reshape(x, shape), perm=[0, 2, 1, 3])


def _repeated(w, x):
    batch, length = w.extent(x, 0), w.extent(x, 2)
    copies = w.Expand(w.Unsqueeze(x, [2]), w.vector(batch, GROUPS, HEADS // GROUPS, length, DEPTH))
    return w.Reshape(copies, w.vector(batch, HEADS, length, DEPTH))


def _bias(w, causal, held, new, has_mask, window, alibi):
    """All of it follows from the shapes of the past and of the tokens."""
    total = w.Add(held, new)
    distance = w.Sub(w.Unsqueeze(w.Range(held, total, 1), [1]), w.Range(0, total, 1))
    if causal == "table":
        table = np.tril(np.ones((POSITIONS, POSITIONS), bool))
        seen = w.Slice(table, w.vector(held, 0), w.vector(total, total))
    elif causal == "triangle":
        ones = w.ConstantOfShape(w.vector(new, total), value=numpy_helper.from_array(np.ones(1, bool)))
        seen = w.Trilu(ones, held, upper=0)
    else:
        seen = w.GreaterOrEqual(distance, 0)
    seen = w.And(seen, w.Less(distance, window)) if window else seen
    if has_mask:
        seen = w.And(seen, w.Unsqueeze(w.Cast("attention_mask", to=TensorProto.BOOL), [1, 2]))
    slopes = w.Mul(w.float(distance), -(0.5 ** np.arange(HEADS)).reshape(-1, 1, 1)) if alibi else 0.0
    return w.Where(seen, slopes, float(np.finfo(w.dtype).min))


def _body(
    w,
    has_past=True,
    layers=1,
    attention="plain",
    positions="input",
    causal="range",
    mask=True,
    window=0,
    alibi=False,
    bits=0,
    keeps=False,
):
    def fused(operator, *inputs, **attributes):
        return getattr(w, operator)(*inputs, domain="com.microsoft", **attributes)

    new, first = w.extent("input_ids", 1), "past_0" if attention == "Attention" else "past_key_values.0.key"
    held = w.extent(first, -2) if has_past and attention != "GroupQueryAttention" else w.constant(0)
    if positions == "mask":
        places = w.Slice(w.Sub(w.CumSum("attention_mask", 1), 1), w.vector(held), [END], [1])
    else:
        places = (
            "position_ids" if positions == "input" else w.Unsqueeze(w.Range(held, w.Add(held, new), 1), [0])
        )
    x = w.Gather(w.weight("words", VOCABULARY, WIDTH, scale=0.5), "input_ids")
    angles = np.arange(POSITIONS)[:, None] * 0.5 ** np.arange(DEPTH // 2)
    cos, sin = (w.stored(f.__name__, f(angles).astype(w.dtype)) for f in (np.cos, np.sin))
    if positions == "slice":
        table = w.weight("places", POSITIONS, WIDTH, scale=0.5)
        x = w.Add(x, w.Slice(table, w.vector(held), w.vector(w.Add(held, new))))
    elif positions and attention in ("plain", "Attention"):
        x = w.Add(x, w.Gather(w.weight("places", POSITIONS, WIDTH, scale=0.5), places))
    flags = w.Cast("attention_mask", to=TensorProto.INT32) if mask else ""
    bias = _bias(w, causal, held, new, mask, window, alibi) if attention == "plain" else None
    presents = []
    for i in range(layers):
        past = [f"past_key_values.{i}.{each}" for each in ("key", "value")]
        normed = w.LayerNormalization(x, w.weight(f"norm{i}", WIDTH, scale=1))
        groups = HEADS if attention == "MultiHeadAttention" else GROUPS
        if attention != "Attention":
            widths = {"q": WIDTH, "k": groups * DEPTH, "v": groups * DEPTH}
            q, k, v = (_linear(w, normed, f"{name}{i}", WIDTH, n, bits) for name, n in widths.items())
        if attention == "plain":
            kept = [_heads(w, each, GROUPS) for each in (k, v)]
            kept = [w.Concat(*pair, axis=-2) for pair in zip(past, kept, strict=True)] if has_past else kept
            k, v = (_repeated(w, each) for each in kept)
            scores = w.MatMul(_heads(w, q, HEADS), w.Mul(w.Transpose(k, perm=[0, 1, 3, 2]), 0.25))
            y = w.MatMul(w.Softmax(w.Add(scores, bias)), v)
            y = w.Reshape(w.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, -1])
        elif attention == "GroupQueryAttention":
            lengths = ["seqlens_k", "total_sequence_length"]
            if mask:
                lengths = (
                    w.Sub(w.ReduceSum("attention_mask", [1], keepdims=0), 1),
                    w.extent("attention_mask", 1),
                )
            lengths = [w.Cast(each, to=TensorProto.INT32) for each in lengths]
            settings = {"kv_num_heads": GROUPS, "do_rotary": 1, "local_window_size": window or -1}
            y, *kept = fused(
                attention, q, k, v, *past, *lengths, cos, sin, num_heads=HEADS, outputs=3, **settings
            )
        elif attention == "MultiHeadAttention":
            q, k = (fused("RotaryEmbedding", each, places, cos, sin) for each in (q, k))
            y, *kept = fused(
                attention, q, k, v, "", flags, "", *past, num_heads=HEADS, unidirectional=1, outputs=3
            )
        else:
            weights = w.weight(f"qkv{i}", WIDTH, 3 * WIDTH), w.weight(f"bias{i}", 3 * WIDTH)
            y, *kept = fused(
                attention, normed, *weights, flags, f"past_{i}", num_heads=HEADS, unidirectional=1, outputs=2
            )
        x = w.Add(
            x, _linear(w, w.Tanh(_linear(w, y, f"up{i}", WIDTH, 96, bits)), f"down{i}", 96, WIDTH, bits)
        )
        presents += kept
    if keeps:
        x = w.Slice(x, w.vector(w.Neg("num_logits_to_keep")), [END], [1])
    logits = w.MatMul(x, w.Transpose(w.weight("words", VOCABULARY, WIDTH, scale=0.5)))
    return [w.Cast(w.Mul(logits, 0.5), to=TensorProto.FLOAT), *presents]


def decoder_file(dtype=np.float32, merged=False, buffer=None, **form):
    """A merged one has a copy of each weight in each branch. `buffer` is a fixed length for the past."""
    w, attention, layers = Writer(dtype), form.get("attention", "plain"), form.get("layers", 1)
    tensor, kind = helper.make_tensor_value_info, helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    shape = ["batch_size", GROUPS if attention in ("plain", "GroupQueryAttention") else HEADS]
    shape += [
        buffer or "past_sequence_length",
        "kv_cache_dim" if attention == "GroupQueryAttention" else DEPTH,
    ]
    labels = [f".{i}.{each}" for i in range(layers) for each in ("key", "value")]
    pasts = [tensor(f"past_key_values{label}", kind, shape) for label in labels]
    if attention == "Attention":
        labels = [f"_{i}" for i in range(layers)]
        pasts = [tensor(f"past{label}", kind, [2, *shape]) for label in labels]
    names = ["logits", *(f"present{label}" for label in labels)]

    def outputs(names):
        return [tensor(name, kind if i else TensorProto.FLOAT, None) for i, name in enumerate(names)]

    def branch(has_past):
        inner = Writer(dtype, prefix=f"{has_past}/")
        results = _body(inner, has_past, **form)
        return helper.make_graph(inner.nodes, "branch", [], outputs(results), inner.weights.values())

    if merged:
        w.If("use_cache_branch", outputs=names, then_branch=branch(True), else_branch=branch(False))
    else:
        for name, y in zip(names, _body(w, **form), strict=True):
            w.Identity(y, outputs=[name])
    inputs = [
        tensor("input_ids", TensorProto.INT64, ["batch_size", "sequence_length"]),
        tensor("attention_mask", TensorProto.INT64, ["batch_size", "past_sequence_length + sequence_length"]),
        tensor("position_ids", TensorProto.INT64, ["batch_size", "sequence_length"]),
        tensor("use_cache_branch", TensorProto.BOOL, [1]),
        tensor("num_logits_to_keep", TensorProto.INT64, []),
        tensor("seqlens_k", TensorProto.INT32, ["batch_size"]),
        tensor("total_sequence_length", TensorProto.INT32, []),
    ]
    bodies = [w.nodes, *(each.g.node for each in w.nodes[0].attribute if merged)]
    read = {name for nodes in bodies for node in nodes for name in node.input}
    inputs = [x for x in inputs if x.name in read] + pasts
    graph = helper.make_graph(w.nodes, "decoder", inputs, outputs(names), w.weights.values())
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)
