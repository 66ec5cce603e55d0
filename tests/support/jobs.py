"""Seeded command lines for small jobs that do not fit, or are slow, and what becomes of their advice."""

import shlex

import click
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ipusim.cli.flags import keywords_of, on_a_model
from ipusim.decoder.either import has_lengths, main_program, open_subject, profile_of


def parsed(command):
    """The model and the keywords, as `ipusim profile` takes them from its arguments."""

    @click.command
    @on_a_model
    def parse(model, **typed):
        keywords = keywords_of(typed)
        return open_subject(model, has_lengths(keywords)), keywords

    return parse(shlex.split(command), standalone_mode=False)


def profiled(command):
    return main_program(profile_of(*parsed(command)))


def job(seed, folder):
    """Odd seeds overflow. The kinds of model take turns, and all else is drawn."""
    random = np.random.default_rng(seed)

    def draw(*choices):
        return choices[random.integers(len(choices))]

    model = (_mlp, _convolutions, _transformer, _decoder, _mlp)[seed % 5]
    command = model(draw, folder)
    command += f" --target {draw('gc200', 'gc200', 'bow', 'gc2', 'c600')} --set tiles={draw(8, 16, 32)}"
    trains = model is not _decoder and draw(True, False)
    if trains:
        command += f" --optimizer {draw('sgd', 'adam')}" + " --loss mse" * (model is not _transformer)
    if model is _decoder:
        command += draw("", "", " --ipus 2", " --tensor-parallel 2", " --replicas 2")
    else:
        micro_batches = " --accumulation 8" if trains else " --iterations 4"
        command += draw(
            "", "", micro_batches, " --ipus 2", " --replicas 4", f" --ipus 2 --pipeline{micro_batches}"
        )
    if "--ipus 2" in command and model is _mlp:
        command += draw("", " --split fc1")
    if seed % 2:
        peak = profiled(f"{command} --memory-proportion 0.1").peak_bytes.max()
        command += f" --set tile_bytes={max(int(peak * random.uniform(0.6, 1)), 20_000) // 8 * 8}"
    return command


def _mlp(draw, folder):
    widths = [draw(128, 256, 512) for _ in range(draw(4, 6))]
    layers = [(f"fc{n}", "MatMul", widths[n : n + 2], {}) for n in range(len(widths) - 1)]
    return _file(draw, folder, [widths[0]], layers, draw(4, 32, 256, 1024))


def _convolutions(draw, folder):
    channels, side = [3, *(draw(8, 16, 32) for _ in range(3))], draw(16, 32, 64)
    layers = [
        (
            f"conv{n}",
            "Conv",
            [channels[n + 1], channels[n], 3, 3],
            {"pads": [1] * 4, "strides": [1 + n % 2] * 2},
        )
        for n in range(3)
    ]
    return _file(draw, folder, [3, side, side], layers, draw(2, 8, 32))


def _file(draw, folder, sample, layers, batch):
    """In float or in half, with a batch that is fixed or has a name."""
    dtype, dim = draw(np.float32, np.float32, np.float16), draw(None, "batch", "N")
    nodes, weights, x = [], [], "x"
    for name, operator, shape, attributes in layers:
        weights.append(numpy_helper.from_array(np.full(shape, 0.01, dtype), f"{name}.w"))
        nodes.append(helper.make_node(operator, [x, f"{name}.w"], [name], name, **attributes))
        nodes.append(helper.make_node("Relu", [name], [x := f"{name}.relu"], x))
    kind = TensorProto.FLOAT if dtype is np.float32 else TensorProto.FLOAT16
    inputs = [helper.make_tensor_value_info("x", kind, [dim or batch, *sample])]
    graph = helper.make_graph(nodes, "job", inputs, [onnx.ValueInfoProto(name=x)], weights)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)]), path := folder / "job.onnx"
    )
    return shlex.quote(str(path)) + f" --dim {dim}={batch}" * bool(dim)


def _llama(draw):
    hidden = draw(64, 128)
    dims = {
        "layers": 1,
        "hidden": hidden,
        "heads": 4,
        "intermediate": 2 * hidden,
        "vocabulary": draw(256, 2048),
    }
    flags = " ".join(f"--dim {name}={size}" for name, size in dims.items())
    return f"example:llama2-7b {flags}{draw('', ' --precision half')}"


def _transformer(draw, folder):
    return f"{_llama(draw)} --dim batch={draw(1, 4)} --dim sequence={draw(16, 64, 128)}"


def _decoder(draw, folder):
    lengths = f"--max-length {draw(64, 512)} --prompt-length {draw(8, 32)}"
    return f"{_llama(draw)} {lengths} --batch {draw(1, 4)}"
