"""Workloads of a whole model, through the compiler that users' models go through."""

import math
from typing import Any

from ipusim import ops
from ipusim.accuracy import training
from ipusim.accuracy.vit import Sizes, store_weights_in_fp8, vit
from ipusim.accuracy.workload import MOST_LAYERS, NOT_AS_MEASURED, Outcome, Workload
from ipusim.compiler import compile
from ipusim.compiler.compile import Compilation
from ipusim.compiler.model import Model
from ipusim.compiler.options import Options
from ipusim.errors import Error, unknown
from ipusim.examples import NAMES, build_example
from ipusim.ir import Builder, Graph

_ALIASES = {"resnet-50": "resnet50", "resnet-50v1.5": "resnet50", "bert": "bert-base"}
_PRECISIONS = {"fp32": "float", "float32": "float", "fp16": "half", "float16": "half", "quarter": "fp8"}
_ITERATIONS = 128  # of a benchmark's run, so that filling the I/O pipeline does not count
_IO_TILES = 64  # where a source overlaps its I/O, but does not say with how many
_MLP_WIDTH = 4304  # of the published ViT
_FP8_WEIGHTS = "fp8_weights_fp16_compute"


def run(w: Workload) -> Outcome:
    name = w.get("model", str).lower().replace("_", "-")
    name = _ALIASES.get(name, name)
    if name == "vit":
        return _vit(w)
    if name not in NAMES:
        raise unknown("model", name, [*NAMES, "vit"])
    if (mode := w.get("mode", str, "inference")) not in ("inference", "training"):
        raise unknown("mode", mode, ("inference", "training"))
    return _inference(w, name) if mode == "inference" else training.run(w, name)


def _inference(w: Workload, name: str) -> Outcome:
    dims = {key: w.count(key) for key in ("batch", "sequence") if key in w.keys}
    is_uint8 = any(str(w.keys.get(key)).startswith("uint8") for key in ("input_dtype", "input"))
    options = {
        "io_tiles": w.get("io_tiles", int, _IO_TILES * w.get("io_overlapped", bool, False)),
        "uint8_inputs": ["image"] * is_uint8,
        "iterations": _ITERATIONS,
        "ipus": w.count("ipus", 1),
        "pipeline": w.count("ipus", 1) > 1,
    }
    graph = build_example(name, dims).graph
    options |= _shared_options(w)
    if not w.get("fused_gelu", bool, True):
        _spell_out_gelu(graph)
        options["disable_passes"] = [*NOT_AS_MEASURED, "Recognize"]
    profile = compile(Model(graph, name=f"example:{name}"), **options).profile()
    cycles = profile.cycles.total - (0 if w.get("includes_host_io", bool, True) else profile.cycles.host)
    return Outcome(profile, cycles / _ITERATIONS, {"samples": w.count("batch", 1)})


def _spell_out_gelu(graph: Graph) -> None:
    for node in list(graph):
        if isinstance(node.op, ops.GeluTanh):
            b, [x] = Builder(graph).like(node), node.inputs
            cubic = b(ops.Add(), x, b(ops.Mul(), b(ops.Mul(), b(ops.Mul(), x, x), x), 0.044715))
            gate = b(ops.Add(), b(ops.Tanh(), b(ops.Mul(), cubic, math.sqrt(2 / math.pi))), 1.0)
            graph.replace(node.output, b(ops.Mul(), x, b(ops.Mul(), gate, 0.5)))


def _vit(w: Workload) -> Outcome:
    image = w.counts("input")
    patch = min(image[2:], default=0) // math.isqrt(w.count("tokens"))
    sizes = Sizes(
        image, patch, w.count("hidden"), w.count("heads"), w.count("layers"), w.count("mlp_width", _MLP_WIDTH)
    )
    if sizes.layers > MOST_LAYERS:
        raise Error(f"a ViT is limited to {MOST_LAYERS:,} layers, not {sizes.layers}")
    options = _shared_options(w)
    stores_fp8 = options["precision"] == _FP8_WEIGHTS
    model = Model(vit(sizes).graph, name="example:vit")
    job = Compilation(model, Options.of(options | {"precision": "half"} if stores_fp8 else options))
    if stores_fp8:
        job.run_passes(last="SetPrecision")
        store_weights_in_fp8(job.graph)
    profile = job.lower().profile()
    code = profile.reserved_tiles("exchange code")
    readings = {
        "device_cycles_excluding_host_io": profile.cycles.total - profile.cycles.host,
        "mean_tile_exchange_code": code.mean(),
        "max_tile_exchange_code": code.max(),
    }
    return Outcome(profile, profile.cycles.total, {"samples": image[0]}, readings)


def _shared_options(w: Workload) -> dict[str, Any]:
    precision = w.get("precision", str)
    return {
        "target": w.target,
        "precision": _PRECISIONS.get(precision, precision),
        "partials": w.get("partials", str, "float"),
        "memory_proportion": w.keys.get("available_memory_proportion"),
        "disable_passes": NOT_AS_MEASURED,
    }
