import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import ipusim
from ipusim import ops
from ipusim.compiler.options import Options
from ipusim.decoder import open_decoder
from ipusim.decoder.source import Sizes
from ipusim.ir import Role
from tests.support.decoders import CHIP
from tests.support.onnx_decoder_files import POSITIONS, VOCABULARY, decoder_file
from tests.support.onnx_decoders import PROMPTS, assert_generates_as_onnxruntime, generate_by_onnxruntime
from tests.support.onnx_models import parse

GQA = "GroupQueryAttention"
FORMS = {
    "position_ids": {"layers": 2},
    "positions and a window from shapes": {"positions": "shape", "window": 3, "causal": "triangle"},
    "ALiBi, and no mask": {"positions": None, "alibi": True, "mask": False},
    "positions from the mask": {"positions": "mask", "keeps": True},
    "merged, with slices of tables": {"merged": True, "positions": "slice", "causal": "table"},
    "genai": {"attention": GQA, "positions": None, "window": 3, "bits": 4},
    "MultiHeadAttention": {"attention": "MultiHeadAttention", "positions": "shape"},
    "Attention": {"attention": "Attention"},
}


@pytest.mark.parametrize("form", FORMS)
def test_each_ragged_row_is_as_onnxruntime_has_it_alone(form):
    file = decoder_file(**FORMS[form])
    graph = assert_generates_as_onnxruntime(file).executable().graph

    stored = sum(x.type.bytes for x in graph.with_role(Role.CONSTANT))
    branch = file.graph.node[0].attribute[0].g if "merged" in form else file.graph
    assert stored < sum(len(each.raw_data) for each in branch.initializer) + 4000

    decode = [node for node in graph if node.settings.program == "decode" and not node.op.is_view]
    least = min(x.type.size for x in graph.values.values() if x.is_state and x.name.startswith("past"))
    assert {node.op.type for node in decode if node.output.type.size >= least} == {"WriteIntoState"}

    products = [node.output for node in graph if isinstance(node.op, ops.MatMul)]
    assert [y.type.size for y in products if y.shape[-1] == VOCABULARY] == [len(PROMPTS) * VOCABULARY] * 2


@pytest.mark.slow
def test_halves_in_external_data(tmp_path):
    path = tmp_path / "model_q4f16.onnx"
    file = decoder_file(np.float16, attention=GQA, positions=None, bits=4)
    onnx.save(file, path, save_as_external_data=True, location="model_q4f16.onnx_data")
    assert_generates_as_onnxruntime(path, PROMPTS[:1], count=4, tolerance=1e-2)
    assert [each.name for each in open_decoder(path).files] == ["model_q4f16.onnx", "model_q4f16.onnx_data"]


@pytest.mark.slow
def test_tile_by_tile_and_after_a_longer_text():
    file = decoder_file(positions="shape", window=3)
    llm = assert_generates_as_onnxruntime(file, PROMPTS[:1], count=3, mode="tiles")
    _, logits = llm.generate(PROMPTS[1:2], 3, return_logits=True, mode="tiles")
    np.testing.assert_allclose(logits[0], generate_by_onnxruntime(file, PROMPTS[1], 3), atol=1e-3)


@pytest.mark.slow
def test_a_prompt_of_one_token_runs_to_the_last_position():
    assert_generates_as_onnxruntime(decoder_file(positions="shape"), [[7]], POSITIONS - 1, prompt_length=1)


def test_a_buffer_of_a_windows_length_with_lengths_that_are_fed():
    form = {"attention": GQA, "positions": None, "mask": False, "window": 3}
    file = decoder_file(buffer=4, **form)
    for node in (node for node in file.graph.node if node.op_type == GQA):
        node.attribute.append(helper.make_attribute("sliding_window_cache", 1))
    _, logits = ipusim.compile_decoder(file, 12, 6, 3, target=CHIP).generate(PROMPTS, 4, return_logits=True)
    expected = [generate_by_onnxruntime(decoder_file(**form), prompt, 4) for prompt in PROMPTS]
    np.testing.assert_allclose(logits, expected, atol=1e-3)


def with_token_types():
    file = decoder_file()
    shape = ["batch_size", "sequence_length"]
    file.graph.input.append(helper.make_tensor_value_info("token_type_ids", TensorProto.INT64, shape))
    lookup = next(node for node in file.graph.node if list(node.input) == ["words", "input_ids"])
    lookup.input[1] = "shifted"
    file.graph.node.insert(0, helper.make_node("Max", ["input_ids", "token_type_ids"], ["shifted"]))
    return file


@pytest.mark.slow
def test_another_input_is_fixed():
    fixed = {"token_type_ids": 12}
    assert_generates_as_onnxruntime(with_token_types(), PROMPTS[:1], 3, fixed=fixed, oracle=fixed)


def imported(file, max_length=12, **options):
    source, sizes = open_decoder(file), Sizes(max_length, 6)
    return source.decode(sizes, Options.of(options))


@pytest.mark.parametrize(
    "form", [{}, {"positions": "slice"}, {"positions": None, "causal": "table"}, {"attention": GQA}], ids=str
)
def test_a_table_of_positions_limits_the_length(form):
    imported(decoder_file(**form), POSITIONS)
    with pytest.raises(ipusim.Error, match=f"only {POSITIONS} positions"):
        imported(decoder_file(**form), POSITIONS + 1)


def renamed(old, new):
    file = decoder_file()
    for x in (*file.graph.input, *file.graph.output):
        x.name = new if x.name == old else x.name
    return file


def tiny(inputs, body, outputs="logits, present"):
    return parse(f"({inputs}) => ({outputs}) {{ {body} }}")


IDS, PAST = "int64[b, s] input_ids", "float[b, p] past"
GROWS = "x = Cast<to = 1>(input_ids) present = Concat<axis = 1>(past, x)"


@pytest.mark.parametrize(
    ("file", "options", "message"),
    [
        (tiny("float[2] x", "y = Relu(x)", "y"), {}, "no decoder"),
        (tiny(IDS, "logits = Identity(input_ids)", "logits"), {}, "no cache"),
        (renamed("attention_mask", "encoder_hidden_states"), {}, "encoder-decoder"),
        (renamed("input_ids", "inputs_embeds"), {}, "takes embeddings"),
        (renamed("present.0.key", "other"), {}, "name one 'present.0.key'"),
        (decoder_file(buffer=8), {}, "has a fixed length"),
        (tiny(f"int64[b, 1] input_ids, {PAST}", ""), {}, "always has 1 token"),
        (tiny(f"int64[2, s] input_ids, {PAST}", ""), {}, "always has 2 rows"),
        (tiny(f"{IDS}, {PAST}", f"{GROWS} logits = Identity(x)"), {}, "must be .batch, sequence, vocabulary"),
        (
            tiny(f"{IDS}, {PAST}", "present = Cast<to = 1>(input_ids) logits = ReduceMax(present)"),
            {},
            "with the new tokens added",
        ),
        (with_token_types(), {}, "--fix token_type_ids="),
        (decoder_file(), {"fixed": {"position_ids": 0}}, "sets the input 'position_ids' itself"),
        (decoder_file(), {"fixed": {"typo": 0}}, "typo"),
        (decoder_file(), {"dims": {"batch_size": 2}}, "takes no dims"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_refusals(file, options, message):
    with pytest.raises(ipusim.Error, match=message):
        imported(file, **options)


@pytest.mark.slow
def test_pytorchs_export_of_a_model_with_a_short_window(tmp_path):
    import torch
    import transformers

    torch.manual_seed(0)
    widths = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MistralConfig(
        vocab_size=40, num_hidden_layers=1, sliding_window=4, initializer_range=0.3, **widths
    )

    class Step(transformers.MistralForCausalLM):
        def forward(self, ids, mask, keys, values):
            cache = transformers.DynamicCache()
            cache.update(keys, values, 0)
            logits = super().forward(ids, mask, past_key_values=cache, use_cache=True).logits
            return logits, cache.layers[0].keys, cache.layers[0].values

    ids, mask = torch.ones(2, 3, dtype=torch.long), torch.ones(2, 8, dtype=torch.long)
    torch.onnx.export(
        Step(config).eval(),
        (ids, mask, torch.randn(2, 2, 5, 8), torch.randn(2, 2, 5, 8)),
        path := tmp_path / "model.onnx",
        input_names=["input_ids", "attention_mask", "past_key_values.0.key", "past_key_values.0.value"],
        output_names=["logits", "present.0.key", "present.0.value"],
        dynamic_shapes=({0: "batch", 1: "new"}, {0: "batch", 1: "total"}, *[{0: "batch", 2: "past"}] * 2),
        opset_version=23,
        verbose=False,
    )
    assert_generates_as_onnxruntime(path)
