"""Small random language models, and their logits from transformers and from ipusim."""

import numpy as np
import torch
import transformers

import ipusim
from tests.torch_io.eager import SMALL_CHIP

LENGTH = 12
PROMPTS = [[3, 14, 15, 9, 26], [5, 35]]
SMALL = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def tiny(kind, **changes):
    """Its weights are large enough for every token and position to matter."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL | changes)
    module = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for weight in module.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.2)
    return module.eval()


def eager_logits(module, prompt, new):
    """After the prompt and after each new token, from one call with no cache and no padding."""
    with torch.no_grad():
        logits = module(torch.tensor([[*prompt, *new]]), use_cache=False).logits
    return logits[0, len(prompt) - 1 :].float().numpy()


def assert_same_logits(model, module, prompts=PROMPTS, tolerance=2e-4, mode="buffers", **options):
    """Up to the last position of the cache."""
    sizes = {"max_length": LENGTH, "prompt_length": 6, "batch": len(prompts)}
    llm = ipusim.compile_decoder(model, target=SMALL_CHIP, **sizes, **options)
    count = LENGTH - max(map(len, prompts))
    tokens, logits = llm.generate(prompts, count, return_logits=True, mode=mode)
    expected = [eager_logits(module, prompt, new[:-1]) for prompt, new in zip(prompts, tokens, strict=True)]
    np.testing.assert_allclose(logits, expected, atol=tolerance * np.abs(expected).max())
    return llm
