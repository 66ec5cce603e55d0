"""Small random language models, and their logits from transformers and from a decoder's two programs."""

import numpy as np
import torch
import transformers

import ipusim
from ipusim.compiler.options import Options
from ipusim.decoder.source import Sizes
from tests.torch_io.eager import SMALL_CHIP

SIZES = Sizes(max_length=12, prompt_length=6, batch=2)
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


def simulated_logits(source, prompts, new, sizes=SIZES, **options):
    """As `eager_logits`, for each row."""
    prefill, decode = source.prefill(sizes, Options()), source.decode(sizes, Options())
    first, further = (ipusim.compile(x, target=SMALL_CHIP, **options) for x in (prefill, decode))
    lengths = {"prompt_lengths": [len(prompt) for prompt in prompts]}
    tokens = [np.pad(prompt, (0, sizes.prompt_length - len(prompt))) for prompt in prompts]
    logits = [first.run({"tokens": np.array(tokens), **lengths})["logits"]]
    for name in prefill.state:
        further.write(name, first.read(name))
    for index, column in enumerate(np.transpose(new)):
        logits.append(further.run({"tokens": column[:, None], "generated": index, **lengths})["logits"])
    return np.stack(logits, 1)


def assert_same_logits(source, module, prompts=PROMPTS, sizes=SIZES, tolerance=2e-4, **options):
    """Up to the last position of the cache."""
    new = np.random.default_rng(0).integers(3, 50, (len(prompts), sizes.max_length - max(map(len, prompts))))
    expected = [eager_logits(module, prompt, row) for prompt, row in zip(prompts, new, strict=True)]
    actual = simulated_logits(source, prompts, new, sizes, **options)
    np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max())
