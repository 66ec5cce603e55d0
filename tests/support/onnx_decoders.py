"""Greedy generation from a decoder's file by onnxruntime, which is the oracle for ours."""

import numpy as np
import onnx
from onnx import helper

import ipusim
from tests.support.decoders import CHIP
from tests.support.onnx_models import onnxruntime_session

PROMPTS = [[5, 17, 3, 30, 21, 8], [9], [11, 2, 28]]


def generate_by_onnxruntime(file, prompt, count, **more):
    """The logits of each new token, for one prompt alone, with a past that grows."""
    session = onnxruntime_session(file)
    inputs, outputs = session.get_inputs(), [y.name for y in session.get_outputs()]
    dtypes = {
        x.name: helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, x.type[7:-1].upper()))
        for x in inputs
    }
    widths = {"batch_size": 1, "batch": 1, "kv_cache_dim": 16, **more.pop("dims", {})}
    past = {
        x.name: np.zeros([n if isinstance(n, int) else widths.get(n, 0) for n in x.shape])
        for x in inputs
        if x.name.startswith("past")
    }
    new, held, logits = list(prompt), 0, []
    for _ in range(count):
        total = held + len(new)
        feeds = {
            "input_ids": [new],
            "attention_mask": np.ones((1, total)),
            "position_ids": [range(held, total)],
            "use_cache_branch": [held > 0],
            "num_logits_to_keep": 1,
            "seqlens_k": [total - 1],
            "total_sequence_length": total,
            **{name: np.full((1, len(new)), number) for name, number in more.items()},
            **past,
        }
        results = session.run(None, {name: np.asarray(feeds[name], dtype) for name, dtype in dtypes.items()})
        past = dict(zip(past, results[1:], strict=True))
        logits.append(results[outputs.index("logits")][0, -1])
        new, held = [logits[-1].argmax()], total
    return np.array(logits)


def assert_generates_as_onnxruntime(file, prompts=PROMPTS, count=8, tolerance=1e-4, oracle=None, **options):
    sizes = {"max_length": max(map(len, prompts)) + count, "prompt_length": 7, "batch": len(prompts)}
    mode = options.pop("mode", "buffers")
    llm = ipusim.compile_decoder(file, **{"target": CHIP, **sizes, **options})
    tokens, logits = llm.generate(prompts, count, return_logits=True, mode=mode)
    expected = np.array([generate_by_onnxruntime(file, prompt, count, **oracle or {}) for prompt in prompts])
    np.testing.assert_allclose(logits, expected, rtol=0, atol=tolerance * abs(expected).max())
    assert tokens.tolist() == expected.argmax(-1).tolist()
    return llm
