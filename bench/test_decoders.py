"""How fast a decoder generates, and how the time to profile one grows with its layers."""

import json

import numpy as np
import pytest
import torch
import transformers

import ipusim
from bench.test_pytorch import LLAMA_2_7B

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, TOKENS = [[504, 3575, 282, 4649, 314]], 32

# The whole process counts, as it does for a user of the command.
PROFILE = """
import json, re, sys, time, ipusim
profile = ipusim.compile_decoder(sys.argv[1], precision="half", **json.loads(sys.argv[2])).profile()
profile.fits, profile.first_token_seconds, profile.tokens_per_second
print(time.process_time())
print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024 / 1e6)
"""


def test_generating(race, threads):
    torch.set_num_threads(threads)
    module = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    llm = ipusim.compile_decoder(f"hf:{SMOLLM2}", max_length=1024, prompt_length=8)

    def peer():
        module.generate(torch.tensor(PROMPT), max_new_tokens=TOKENS, do_sample=False, eos_token_id=None)

    work = f"SmolLM2-135M in float, {TOKENS} tokens"
    race(work, lambda: llm.generate(PROMPT, TOKENS), {"transformers": peer}, calls=1, at_most=1.5)


@pytest.mark.parametrize("prefix", ["example", "hf"])
@pytest.mark.parametrize("option", ["tensor_parallel", "ipus"])
def test_profiling_llama(record, current, tmp_path, prefix, option):
    def measured(layers):
        if prefix == "example":
            model, options = "example:llama2-7b", {"dims": {"layers": layers}}
        else:
            (tmp_path / "config.json").write_text(json.dumps(LLAMA_2_7B | {"num_hidden_layers": layers}))
            model, options = f"hf:{tmp_path}", {}
        options[option] = layers if option == "ipus" else 32
        return np.min([current.measure(PROFILE, model, json.dumps(options)) for _ in range(3)], 0)

    (cut, _), (whole, peak) = measured(4), measured(32)
    work = f"Llama-2-7B as {prefix}:, {option}=32"
    record(f"Profiling {work}", whole, "4 of its layers", cut, at_most=2)
    record(f"Peak memory, {work}", peak, "2 GB", 2000, at_most=1, unit="MB")
