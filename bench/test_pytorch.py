"""What it costs to start from a PyTorch module. Each is measured in a new process."""

import json

import numpy as np

BERT = """
import sys, time, torch, torch.onnx, onnxscript, transformers, ipusim.compiler.compile
module = transformers.BertModel(transformers.BertConfig(use_cache=False)).eval()
inputs = {name: torch.ones(1, 128, dtype=torch.int64) for name in ("input_ids", "attention_mask")}
start = time.process_time()
if sys.argv[1] == "module":
    ipusim.compile(module, inputs=inputs)
else:
    ipusim.compile(torch.onnx.export(module, kwargs=inputs, verbose=False))
print(time.process_time() - start)
"""

# The peak is that of this program, where getrusage would count that of the process that started it.
PROFILE = """
import re, sys, ipusim
assert ipusim.compile(sys.argv[1], precision="half", ipus=32, memory_proportion=0.2).profile().fits
print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024 / 1e6)
"""

LLAMA_2_7B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "float16",
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 4096,
}


def test_compiling_a_module(record, current):
    ours, theirs = np.min(
        [[current.measure(BERT, way)[0] for way in ("module", "onnx")] for _ in range(3)], 0
    )
    record("Compile time, BERT-base as a module", ours, "torch.onnx.export and compile", theirs, at_most=1.3)


def test_profiling_a_config(record, current, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_2_7B))
    [peak] = current.measure(PROFILE, f"hf:{tmp_path}")
    record("Peak memory, profiling Llama-2-7B", peak, "2 GB", 2000, at_most=1, unit="MB")
