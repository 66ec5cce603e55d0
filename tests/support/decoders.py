"""A tiny Llama, and generation from it without a cache, on one IPU."""

from dataclasses import replace
from functools import cache

import numpy as np

import ipusim
from ipusim.examples import build_example
from tests.support.interpreter import interpret

LLAMA = "example:llama2-7b"
TINY = {"layers": 3, "hidden": 64, "heads": 4, "kv_heads": 2, "intermediate": 96, "vocabulary": 80}
CHIP = replace(ipusim.Target.load("bow"), tiles=16)
PROMPTS = [[5, 17, 3, 60, 41], [9, 2]]
LENGTH = 16


def tiny_decoder(**options):
    sizes = {"max_length": LENGTH, "prompt_length": 6, "batch": 2}
    return ipusim.compile_decoder(LLAMA, **{"dims": TINY, "target": CHIP, **sizes, **options})


def uncached_logits(text):
    """After the text, from the model of a whole sequence, in NumPy."""
    return interpret(_whole_sequence(len(text)), {"input_ids": np.array([text], np.int32)})["logits"][0]


def assert_continues(prompts, tokens, logits, tolerance=1e-4):
    for prompt, new, own in zip(prompts, tokens, logits, strict=True):
        expected = np.array([uncached_logits([*prompt, *new[:count]]) for count in range(len(new))])
        np.testing.assert_allclose(own, expected, atol=tolerance * abs(expected).max())


@cache
def _whole_sequence(length):
    return build_example("llama2-7b", TINY | {"sequence": length}, False)[0]
