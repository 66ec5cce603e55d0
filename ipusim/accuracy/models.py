"""Workloads of a whole model, through the compiler that users' models go through."""

import math
from typing import Any

from ipusim import optim
from ipusim.accuracy.vit import Sizes, store_weights_in_fp8, vit
from ipusim.accuracy.workload import Outcome, Workload
from ipusim.compiler import compile
from ipusim.compiler.compile import Compilation
from ipusim.compiler.model import Model
from ipusim.compiler.options import Options
from ipusim.dtypes import FLOAT, HALF
from ipusim.errors import Error, unknown
from ipusim.examples import NAMES

_ALIASES = {"resnet-50": "resnet50", "resnet-50v1.5": "resnet50", "bert": "bert-base"}
_PRECISIONS = {"fp32": "float", "float32": "float", "fp16": "half", "float16": "half", "quarter": "fp8"}
_ITERATIONS = 128  # of a benchmark's run, so that filling the I/O pipeline does not count
_IO_TILES = 64  # where a source overlaps its I/O, but does not say with how many
_MLP_WIDTH = 4304  # of the published ViT
_FP8_WEIGHTS = "fp8_weights_fp16_compute"
_POPART_SGD = optim.SGD(lr=0.1, momentum=0.9, separate_accumulator=False, float_accumulators=False)


def run(w: Workload) -> Outcome:
    name = w.get("model", str).lower().replace("_", "-")
    name = _ALIASES.get(name, name)
    if name == "vit":
        return _vit(w)
    if name not in NAMES:
        raise unknown("model", name, [*NAMES, "vit"])
    if (mode := w.get("mode", str, "inference")) not in ("inference", "training"):
        raise unknown("mode", mode, ("inference", "training"))
    return _inference(w, name) if mode == "inference" else _training(w, name)


def _inference(w: Workload, name: str) -> Outcome:
    dims = {key: w.count(key) for key in ("batch", "sequence") if key in w.keys}
    options = {
        "io_tiles": w.get("io_tiles", int, _IO_TILES * w.get("io_overlapped", bool, False)),
        "uint8_inputs": ["image"] * (w.keys.get("input_dtype") == "uint8"),
        "iterations": _ITERATIONS,
        "ipus": w.count("ipus", 1),
        "pipeline": w.count("ipus", 1) > 1,
    }
    profile = compile(f"example:{name}", dims=dims, **_shared_options(w), **options).profile()
    cycles = profile.cycles.total - (0 if w.get("includes_host_io", bool, True) else profile.cycles.host)
    return Outcome(profile, cycles / _ITERATIONS, {"samples": w.count("batch", 1)})


def _lamb(config: Workload) -> optim.Optimizer:
    dtype = HALF if config.get("lamb_accl_dtype", str, "") == "FLOAT16" else FLOAT
    handling = optim.Handling(dtypes={"Accl1": dtype, "Accl2": dtype})
    return optim.Lamb(float_accumulators=False, handling=handling)


def _training(w: Workload, name: str) -> Outcome:
    """One update of an MLPerf job, with its micro-batch, replicas and memory proportion."""
    config = Workload(w.target, w.get("config", dict))
    is_text = "sequence_length" in config.keys
    batch = config.count("batch_size" if is_text else "micro_batch_size")
    replicas = config.count("replication_factor" if is_text else "replicas")
    ipus, accumulation = max(w.count("ipus") // replicas, 1), w.count("gradient_accumulation")
    is_lamb = config.get("optimizer", str, "").startswith("LAMB")
    pieces = config.get("embedding_serialization_vocab_steps", int, 1)
    profile = compile(
        f"example:{name}",
        target=w.target,
        dims={"batch": batch} | ({"sequence": config.count("sequence_length")} if is_text else {}),
        precision="half",
        partials="half" if config.get("enable_half_partials", bool, False) else "float",
        memory_proportion=next(iter(config.get("available_memory_proportion", list, [])), None),
        optimizer=_lamb(config) if is_lamb else _POPART_SGD,
        shard_state=config.get("replicated_tensor_sharding", bool, False),
        offload_state=config.get("optimizer_state_offchip", bool, False),
        serialize=dict.fromkeys(["embedding/token", "prediction/logits"], pieces) if pieces > 1 else None,
        ipus=ipus,
        replicas=replicas,
        accumulation=accumulation,
        pipeline=ipus > 1,
        recompute=True,
        uint8_inputs=["image"] * config.get("eight_bit_io", bool, False),
    ).profile()
    samples = w.count("global_batch")
    periods = {"block_time": "samples_per_block", "epoch_time": "samples_per_epoch"}
    readings = {
        metric: w.count(key) / samples * profile.cycles.total
        for metric, key in periods.items()
        if key in w.keys
    }
    return Outcome(profile, profile.cycles.total, {"samples": samples}, readings)


def _vit(w: Workload) -> Outcome:
    image = w.counts("input")
    patch = min(image[2:], default=0) // math.isqrt(w.count("tokens"))
    sizes = Sizes(
        image, patch, w.count("hidden"), w.count("heads"), w.count("layers"), w.count("mlp_width", _MLP_WIDTH)
    )
    if sizes.layers > 1000:
        raise Error(f"a ViT is limited to 1,000 layers, not {sizes.layers}")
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
    }
