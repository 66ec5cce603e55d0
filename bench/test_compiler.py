"""How compiling and profiling grow with the model and the chip. Each is measured in a new process."""

import numpy as np
import onnx
import pytest

from tests.support.onnx_models import parse

MEASURE = """
import sys, time, tracemalloc, ipusim.compiler, ipusim.onnx_io.importer
model, traced = sys.argv[1:]
if int(traced):
    tracemalloc.start()
start = time.process_time()
ipusim.compile(model, precision="half", {options}).profile().fits
print(time.process_time() - start, tracemalloc.get_traced_memory()[1] / 2**20)
"""

LAYER = """
    q{n} = MatMul(x{n}, wq{n})  k{n} = MatMul(x{n}, wk{n})  t{n} = Transpose(k{n})  s{n} = MatMul(q{n}, t{n})
    p{n} = Softmax(s{n})  a{n} = MatMul(p{n}, x{n})  r{n} = Add(a{n}, x{n})
    n{n} = LayerNormalization(r{n}, g)
    u{n} = MatMul(n{n}, wu{n})  h{n} = Gelu(u{n})  d{n} = MatMul(h{n}, wd{n})  x{next} = Add(d{n}, n{n})
"""
WEIGHTS = {"wq": (768, 768), "wk": (768, 768), "wu": (768, 3072), "wd": (3072, 768)}


def weightless_encoder(folder, layers):
    body = "".join(LAYER.format(n=n, next=n + 1) for n in range(layers))
    model = parse(f"(float[128, 768] x0) => (x{layers}) {{ {body} }}", g=np.ones(768, np.float32))
    for name, shape in ((f"{name}{n}", shape) for n in range(layers) for name, shape in WEIGHTS.items()):
        weight = model.graph.initializer.add(name=name, dims=shape, data_type=onnx.TensorProto.FLOAT)
        weight.data_location = onnx.TensorProto.EXTERNAL
        weight.external_data.add(key="location", value="absent.bin")
    onnx.save(model, path := folder / f"{layers}.onnx")
    return path


def lstm(folder, steps, hidden=256, batch=16):
    """Two layers, and a classifier on the last state."""
    rng = np.random.default_rng(0)
    shapes = dict.fromkeys(["w0", "r0", "w1", "r1"], (1, 4 * hidden, hidden)) | {"head": (hidden, 10)}
    model = parse(
        f"""(float[{steps}, {batch}, {hidden}] x) => (logits) {{
            y0 = LSTM<hidden_size = {hidden}>(x, w0, r0)  x1 = Squeeze(y0, one)
            y1, last = LSTM<hidden_size = {hidden}>(x1, w1, r1)  h = Squeeze(last, zero)
            logits = MatMul(h, head)
        }}""",
        zero=np.array([0]),
        one=np.array([1]),
        **{name: rng.standard_normal(shape, np.float32) / 16 for name, shape in shapes.items()},
    )
    onnx.save(model, path := folder / f"{steps}.onnx")
    return path


@pytest.fixture
def cost_of(current):
    """CPU seconds, and megabytes allocated at the peak. Tracing slows Python, so it has a run to itself."""

    def measure(model, options=""):
        snippet = MEASURE.format(options=options)
        seconds = min(current.measure(snippet, model, 0)[0] for _ in range(3))
        return seconds, current.measure(snippet, model, 1)[1]

    return measure


@pytest.fixture
def compare(record):
    def add(work, large, peer, small, at_most):
        record(f"Profile time, {work}", large[0], peer, small[0], at_most=at_most)
        record(f"Profile memory, {work}", large[1], peer, small[1], at_most=at_most, unit="MB")

    return add


def test_ten_times_the_layers(compare, cost_of, tmp_path):
    large, small = (cost_of(weightless_encoder(tmp_path, layers)) for layers in (480, 48))
    compare("480 layers", large, "48 layers", small, at_most=12)


@pytest.mark.parametrize("tiles", [147, 1472])
@pytest.mark.parametrize("name", ["bert-base", "resnet50"])
def test_ten_times_the_tiles(compare, cost_of, name, tiles):
    chips = (f'target=ipusim.Target.load("gc200", tiles={each})' for each in (10 * tiles, tiles))
    large, small = (cost_of(f"example:{name}", chip) for chip in chips)
    compare(f"{name} on {10 * tiles:,} tiles", large, f"{tiles:,} tiles", small, at_most=12)


def test_bert_large(compare, cost_of):
    """It has twice the layers, and equal layers share their plans and costs."""
    compare("bert-large", cost_of("example:bert-large"), "bert-base", cost_of("example:bert-base"), at_most=2)


def test_ten_times_the_steps(compare, cost_of, tmp_path):
    """A loop's body is compiled and costed once, however often it runs."""
    training = "optimizer=ipusim.optim.Adam(), loss=ipusim.CrossEntropy()"
    large, small = (cost_of(lstm(tmp_path, steps), training) for steps in (500, 50))
    compare("training an LSTM for 500 steps", large, "50 steps", small, at_most=2)


def test_pipelined_training_against_the_release(record, current, release):
    snippet = MEASURE.format(options="optimizer=ipusim.optim.Adam(), ipus=8, pipeline=True, accumulation=32")
    turns = [
        [each.measure(snippet, "example:bert-large", 0)[0] for each in (current, release)] for _ in range(3)
    ]
    ours, theirs = np.min(turns, axis=0)
    record("Profile time, training bert-large on 8 IPUs", ours, release.name, theirs, at_least=2.5)
