from itertools import product

import numpy as np
import pytest

import ipusim
from tests.support.interpreter import interpret
from tests.support.onnx_models import SMALL, assert_same, load, one_node, run_onnxruntime

RANDOM = np.random.default_rng(0)


def normal(*shape, dtype=np.float32):
    return RANDOM.standard_normal(shape).astype(dtype)


def ints(limit, *shape):
    return RANDOM.integers(limit, size=shape, dtype=np.int32)


def fused(operator, operands, domain="com.microsoft", **attributes):
    model, inputs = one_node(operator, operands, **attributes)
    model.graph.node[0].domain = domain
    return model, inputs


def check(operator, operands, tolerance=1e-5, **attributes):
    model, inputs = fused(operator, operands, **attributes)
    assert_same(interpret(load(model), inputs), run_onnxruntime(model, inputs), tolerance)


X, VECTOR = normal(2, 3, 8), normal(8)
IDS, TABLES = ints(9, 2, 3), [normal(9, 8), normal(5, 8), normal(2, 8), normal(8), normal(8)]
MASK = np.array([[1, 1, 0], [1, 0, 1]], np.int32)


@pytest.mark.parametrize(
    ("operator", "operands", "attributes"),
    [
        ("Gelu", [X], {}),
        ("BiasGelu", [X, VECTOR], {}),
        ("FastGelu", [X], {}),
        ("FastGelu", [X, VECTOR], {}),
        ("QuickGelu", [X], {}),
        ("QuickGelu", [X], {"alpha": 1.0}),
    ],
)
def test_activations(operator, operands, attributes):
    check(operator, operands, **attributes)


@pytest.mark.parametrize(("a", "b", "batch_a", "batch_b"), list(product((0, 1), repeat=4)))
def test_fused_matmul_transposes(a, b, batch_a, batch_b):
    def stored(x, transposed, rows_first):
        x = x.swapaxes(-1, -2) if transposed else x
        return np.ascontiguousarray(np.moveaxis(x, -2, 0) if rows_first else x)

    operands = [stored(normal(2, 3, 4, 5), a, batch_a), stored(normal(2, 3, 5, 6), b, batch_b)]
    check("FusedMatMul", operands, alpha=0.3, transA=a, transB=b, transBatchA=batch_a, transBatchB=batch_b)


@pytest.mark.parametrize(("x", "y"), [((4,), (2, 5, 4)), ((2, 1, 4, 3), (5, 6, 4))])
def test_fused_matmul_of_vectors_and_broadcast_batches(x, y):
    check("FusedMatMul", [normal(*x), normal(*y)], transA=1, transB=1)


@pytest.mark.parametrize(("scale", "attributes"), [(VECTOR, {}), (normal(3, 8), {"axis": 1, "epsilon": 0.5})])
def test_simplified_norm(scale, attributes):
    check("SimplifiedLayerNormalization", [X, scale], domain="", outputs=2, **attributes)


@pytest.mark.parametrize("dtypes", list(product((np.float16, np.float32), repeat=2)))
def test_simplified_norm_gives_the_dtype_of_its_scale(dtypes):
    check("SimplifiedLayerNormalization", [X.astype(dtypes[0]), VECTOR.astype(dtypes[1])], 3e-3, domain="")


def test_simplified_norm_means_the_same_in_both_domains():
    ours, theirs = (
        fused("SimplifiedLayerNormalization", [X, VECTOR], each) for each in ("com.microsoft", "")
    )
    assert_same(interpret(load(ours[0]), ours[1]), run_onnxruntime(*theirs))


@pytest.mark.parametrize("skip", [(2, 3, 8), (1, 3, 8), (3, 8)])
@pytest.mark.parametrize(
    ("operator", "vectors"),
    [
        ("SkipLayerNormalization", [VECTOR]),
        ("SkipLayerNormalization", [VECTOR, normal(8), normal(8)]),
        ("SkipLayerNormalization", [VECTOR, None, normal(8)]),
        ("SkipSimplifiedLayerNormalization", [VECTOR]),
        ("SkipSimplifiedLayerNormalization", [VECTOR, normal(8)]),
    ],
)
def test_skip_norms(operator, vectors, skip):
    check(operator, [X, normal(*skip), *vectors], outputs=4, epsilon=0.1)


@pytest.mark.parametrize("operator", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_skip_norms_of_small_rows_and_of_halves(operator):
    check(operator, [1e-4 * normal(3, 8), 1e-4 * normal(3, 8), VECTOR])
    check(operator, [x.astype(np.float16) for x in (X, normal(2, 3, 8), VECTOR)], 3e-3)


@pytest.mark.parametrize(
    ("operands", "attributes"),
    [
        ([IDS, ints(2, 2, 3), *TABLES], {"outputs": 2}),
        ([IDS, ints(2, 2, 3), *TABLES, MASK], {"outputs": 3, "epsilon": 0.1, "mask_index_type": 1}),
        ([IDS, None, *TABLES[:2], None, *TABLES[3:], MASK, ints(5, 2, 3)], {"outputs": 3}),
        ([IDS, ints(2, 2, 3), *TABLES, None, ints(5, 1, 3)], {"mask_index_type": 0}),
    ],
)
def test_embedding_with_a_norm(operands, attributes):
    model, inputs = fused("EmbedLayerNormalization", operands, **attributes)
    assert_same(ipusim.compile(model, target=SMALL).run(inputs), run_onnxruntime(model, inputs))


@pytest.mark.parametrize(
    ("operator", "operands", "attributes", "message"),
    [
        ("BiasGelu", [X, normal(1)], {}, "must have the shape"),
        ("FusedMatMul", [X, normal(8, 2)], {"transBatchA": 1}, "of one rank"),
        ("FusedMatMul", [X, normal(3)], {"transA": 1}, "make the vector a column"),
        ("SkipLayerNormalization", [X, normal(2, 1, 8), VECTOR], {}, "of one sequence"),
        ("SkipSimplifiedLayerNormalization", [X, X, X], {}, "must have the shape"),
        ("EmbedLayerNormalization", [IDS, None, *TABLES], {}, "come together"),
        ("EmbedLayerNormalization", [ints(2, 1, 6), ints(2, 1, 6), *TABLES], {}, "5 positions"),
        ("EmbedLayerNormalization", [IDS, IDS, *TABLES[:3]], {}, "scale and shift"),
        ("EmbedLayerNormalization", [IDS, IDS, *TABLES], {"mask_index_type": 2}, "mask_index_type"),
    ],
)
def test_what_does_not_fit_is_refused(operator, operands, attributes, message):
    with pytest.raises(ipusim.Error, match=message):
        load(fused(operator, operands, **attributes)[0])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_bert_that_onnxruntime_has_optimised(tmp_path):
    import torch
    from onnxruntime.transformers.optimizer import optimize_model
    from transformers import BertConfig, BertModel

    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            sizes = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 48, "vocab_size": 9}
            self.bert = BertModel(BertConfig(**sizes, num_hidden_layers=1, attn_implementation="eager"))

        def forward(self, ids, mask, types):
            return self.bert(input_ids=ids, attention_mask=mask, token_type_ids=types).last_hidden_state

    inputs = {"ids": IDS, "mask": np.sort(MASK)[:, ::-1].copy(), "types": ints(2, 2, 3)}
    encoder, tensors = Encoder().eval(), tuple(torch.from_numpy(x).long() for x in inputs.values())
    naming = {"input_names": list(inputs), "dynamic_axes": {x: {0: "batch", 1: "n"} for x in inputs}}
    torch.onnx.export(encoder, tensors, tmp_path / "bert.onnx", dynamo=False, opset_version=17, **naming)
    model = optimize_model(str(tmp_path / "bert.onnx"), "bert", 4, 32, opt_level=0).model
    kinds = {node.op_type for node in model.graph.node}
    assert kinds >= {"EmbedLayerNormalization", "Attention", "SkipLayerNormalization", "BiasGelu"}
    [y] = ipusim.compile(model, dims={"batch": 2, "n": 3}, target=SMALL).run(inputs).values()
    np.testing.assert_allclose(y, encoder(*tensors).detach(), atol=1e-5)
