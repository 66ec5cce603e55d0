"""How compiling and profiling grow with the model and the chip. Each is measured in a new process."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests.support.onnx_models import parse

MEASURE = """
import sys, time, tracemalloc, ipusim, ipusim.onnx_io.importer
model, tiles, traced = sys.argv[1:]
if int(traced):
    tracemalloc.start()
start = time.process_time()
ipusim.compile(model, target=ipusim.Target.load("gc200", tiles=int(tiles)), precision="half").profile().fits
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


def cost_of(model, tiles=1472):
    """CPU seconds, and megabytes allocated at the peak. Tracing slows Python, so it has a run to itself."""

    def run(traced):
        command = [sys.executable, "-c", MEASURE, str(model), str(tiles), str(traced)]
        return [float(x) for x in subprocess.run(command, check=True, capture_output=True).stdout.split()]

    return min(run(0)[0] for _ in range(3)), run(1)[1]


@pytest.fixture
def compare(record):
    def add(work, large, peer, small, at_most):
        record(f"Profile time, {work}", large[0], peer, small[0], at_most=at_most)
        record(f"Profile memory, {work}", large[1], peer, small[1], at_most=at_most, unit="MB")

    return add


def test_ten_times_the_layers(compare, tmp_path):
    large, small = (cost_of(weightless_encoder(tmp_path, layers)) for layers in (480, 48))
    compare("480 layers", large, "48 layers", small, at_most=12)


@pytest.mark.parametrize("tiles", [147, 1472])
@pytest.mark.parametrize("name", ["bert-base", "resnet50"])
def test_ten_times_the_tiles(compare, name, tiles):
    large, small = (cost_of(f"example:{name}", each) for each in (10 * tiles, tiles))
    compare(f"{name} on {10 * tiles:,} tiles", large, f"{tiles:,} tiles", small, at_most=12)


def test_bert_large(compare):
    """It has twice the layers, and equal layers share their plans and costs."""
    compare("bert-large", cost_of("example:bert-large"), "bert-base", cost_of("example:bert-base"), at_most=2)
