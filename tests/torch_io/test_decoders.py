"""The language models of transformers as decoders, beside transformers."""

import pickle

import numpy as np
import pytest
import torch

import ipusim
from ipusim.compiler.options import Options
from ipusim.decoder.hugging_face import HuggingFaceDecoder, tokenizer_of
from ipusim.decoder.source import Sizes
from ipusim.passes.prune import prune
from tests.torch_io.eager import SMALL_CHIP

transformers = pytest.importorskip("transformers")

from tests.torch_io.tiny_decoders import SMALL, assert_same_logits, tiny  # noqa: E402

GROUPED = {"num_key_value_heads": 2}
LOCAL = {"attention_types": [[["global", "local"], 1]], "window_size": 4}


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("mixtral", {**GROUPED, "sliding_window": 4, "num_local_experts": 3, "output_router_logits": True}),
        ("gpt_neo", LOCAL),  # its windows count back from the end of the cache
        ("bloom", {"max_position_embeddings": 4}),  # its ALiBi counts along the mask, without a limit
    ],
)
def test_ragged_prompts_continue_as_each_would_alone(kind, changes):
    module = tiny(kind, **changes)
    assert_same_logits(module, module)


def test_more_shards_than_key_value_heads():
    module = tiny("phi3", **GROUPED, num_hidden_layers=1)
    graph = assert_same_logits(module, module, tensor_parallel=4).executable().graph
    caches = [x for x in graph.values.values() if x.is_state and x.sharding]
    assert {tuple(x.sharding.indices.flat) for x in caches} == {(0, 0, 1, 1)}


def test_a_folder_is_split_by_module_paths_and_run_tile_by_tile(tmp_path):
    module = tiny("llama", **GROUPED, num_hidden_layers=3, tie_word_embeddings=True)
    module.save_pretrained(tmp_path)
    source = pickle.loads(pickle.dumps(HuggingFaceDecoder(f"hf:{tmp_path}")))
    llm = assert_same_logits(source, module, ipus=2, split=["model.layers.2"], mode="tiles")
    ipus = {node.name: node.settings.ipu for node in llm.executable().graph}
    assert [ipus[f"model.layers.{index}.mlp.down_proj/linear"] for index in range(3)] == [0, 0, 1]
    with pytest.raises(ipusim.Error, match="takes no dims"):
        ipusim.compile_decoder(source, dims={"batch": 2})


def test_a_module_is_left_as_it_was_and_generates_without_dropout():
    module = tiny("gpt2", attn_implementation="eager").bfloat16().train()
    config, weights = module.config.to_dict(), {name: x.clone() for name, x in module.state_dict().items()}
    source = HuggingFaceDecoder(module)
    source.decode(Sizes(12, 6, 2), Options())
    assert module.training and module.config.to_dict() == config
    torch.testing.assert_close(module.state_dict(), weights, rtol=0, atol=0)
    assert_same_logits(source, module.float().eval(), precision="half", tolerance=0.02)


def test_a_config_may_ask_for_tuples_and_further_outputs():
    asked = {"return_dict": False, "output_attentions": True, "output_hidden_states": True}
    plain = {"num_hidden_layers": 1, "attn_implementation": "eager"}
    assert_same_logits(tiny("llama", **plain, **asked), tiny("llama", **plain))


def test_a_module_on_the_meta_device_profiles_and_refuses_to_run():
    module = tiny("gpt2", num_hidden_layers=1).to("meta")
    llm = ipusim.compile_decoder(module, max_length=8, prompt_length=4, target=SMALL_CHIP)
    assert llm.profile().tokens_per_second > 0
    with pytest.raises(ipusim.Error, match="on the meta device"):
        llm.generate([[1]], 2)
    with pytest.raises(ipusim.Error, match="16"):
        ipusim.compile_decoder(module, max_length=17, prompt_length=4)


def test_layers_that_are_alike_are_traced_once_and_give_the_graph_of_a_full_trace(monkeypatch):
    module, calls = tiny("opt", num_hidden_layers=3), []
    layer = type(module.model.decoder.layers[0])
    forward = layer.forward
    monkeypatch.setattr(layer, "forward", lambda *args, **kwargs: calls.append(1) or forward(*args, **kwargs))

    def captured():
        model = HuggingFaceDecoder(module).prefill(Sizes(12, 6, 2), Options())
        prune(model.graph)
        return [
            (
                node.origin,
                [y.type for y in node.outputs],
                model.graph.places[node.name].module,
                [x.name for x in node.inputs if x.initializer],
            )
            for node in model.graph.sorted()
        ]

    copied = captured()
    assert len(calls) == 1
    for index, part in enumerate(module.model.decoder.layers):
        part.difference = index
    assert captured() == copied
    assert len(calls) == 4


def test_a_layer_that_reads_its_index_is_not_copied(monkeypatch):
    module = tiny("gpt2")
    attention = type(module.transformer.h[0].attn)
    forward = attention.forward

    def by_index(self, x, *args, **kwargs):
        return forward(self, -x if self.layer_idx == 1 else x, *args, **kwargs)

    monkeypatch.setattr(attention, "forward", by_index)
    assert_same_logits(module, module, prompts=[[3, 4, 5]])


def test_frequencies_that_change_past_a_length_limit_the_cache():
    factors = {"short_factor": [1.0, 1.5, 2.0, 2.5], "long_factor": [9.0] * 4, "rope_theta": 100.0}
    rope = {"rope_type": "longrope", **factors}
    module = tiny("phi3", num_hidden_layers=1, original_max_position_embeddings=12, rope_parameters=rope)
    module(torch.ones(1, 14, dtype=torch.int64))  # which leaves it with the long factors
    assert_same_logits(module, module)
    with pytest.raises(ipusim.Error, match="12"):
        ipusim.compile_decoder(module, max_length=13, prompt_length=4)


@pytest.mark.parametrize(
    ("architecture", "reason"),
    [
        ("T5ForConditionalGeneration", "an encoder-decoder"),
        ("BertLMHeadModel", "built on an encoder"),
        ("LlamaModel", "LlamaModel, is no causal language model"),
        ("MambaForCausalLM", "layers of linear_attention"),
        ("RwkvForCausalLM", "a state of its own kind"),
        ("OpenAIGPTLMHeadModel", "keeps no keys and values"),
        ("TrOCRForCausalLM", "position from the length of its cache"),
    ],
)
def test_other_models_are_refused(architecture, reason, tmp_path):
    kind = getattr(transformers, architecture).config_class
    kind(**SMALL | {"num_hidden_layers": 1}, architectures=[architecture]).save_pretrained(tmp_path)
    with pytest.raises(ipusim.Error, match=reason):
        ipusim.compile_decoder(f"hf:{tmp_path}", max_length=8, prompt_length=4)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_folder_without_a_tokenizer_says_so(kind, tmp_path):
    transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path)
    with pytest.raises(ipusim.Error, match="has no tokenizer"):
        tokenizer_of(f"hf:{tmp_path}")


def test_a_module_of_another_library_is_refused():
    with pytest.raises(ipusim.Error, match="no model of transformers"):
        ipusim.compile_decoder(torch.nn.Linear(2, 2))


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_a_published_model_gives_transformers_greedy_tokens(name):
    prompt = tokenizer_of(f"hf:{name}").encode("The capital of France is")
    module = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = module.generate(torch.tensor([prompt]), max_new_tokens=50, do_sample=False, eos_token_id=None)
    llm = ipusim.compile_decoder(f"hf:{name}", max_length=64, prompt_length=8)
    np.testing.assert_array_equal(llm.generate([prompt], 50), text[:, len(prompt) :])
