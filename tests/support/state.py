"""Models with state, and onnxruntime fed back by hand as their oracle."""

import numpy as np

import ipusim
from tests.support.onnx_models import SMALL, run_onnxruntime

STATE = {"past": "present"}


def compile(model, state=STATE, **options):
    return ipusim.compile(model, state=state, **({"target": SMALL} | options))


class ByHand:
    """Keeps the state on the host, and runs one micro-batch at a time."""

    def __init__(self, model, state=STATE):
        self._model, self._outputs = model, state
        types = ipusim.compile(model, target=SMALL).inputs
        self.state = {name: np.zeros(types[name].shape, types[name].dtype) for name in state}

    def run(self, inputs):
        outputs = run_onnxruntime(
            self._model, {name: np.asarray(x) for name, x in inputs.items()} | self.state
        )
        self.state = {name: outputs[output] for name, output in self._outputs.items()}
        return outputs


def assert_follows(compiled, model, state=STATE, mode="buffers", iterations=1, tolerance=1e-5, runs=3):
    """From random contents, so that an element which ends in the wrong place shows."""
    oracle, random = ByHand(model, state), np.random.default_rng(0)
    for name, zeros in oracle.state.items():
        np.testing.assert_array_equal(compiled.read(name), zeros)
        oracle.state[name] = random.integers(4, size=zeros.shape).astype(zeros.dtype)
        compiled.write(name, oracle.state[name])
    for seed in range(runs):
        inputs = compiled.sample_inputs(seed)
        got = compiled.run(inputs, mode=mode)
        for index in range(iterations) if iterations > 1 else [...]:
            expected = oracle.run({name: x[index] for name, x in inputs.items()})
            for name, y in got.items():
                np.testing.assert_allclose(y[index], expected[name], tolerance, tolerance, err_msg=name)
        for name, contents in oracle.state.items():
            np.testing.assert_allclose(compiled.read(name), contents, tolerance, tolerance, err_msg=name)
