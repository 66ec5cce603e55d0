"""Training jobs, as the configuration files of Graphcore's MLPerf submissions describe them.

BERT packs its sequences, and follows its configuration in placement, proportions, clipping and the dtypes of
state and checkpoints. Each layer ends in a checkpoint. A block is assumed to include saving the weights once.

ResNet-50 follows its configuration in optimiser, checkpoints and the span of its batch norms. Its images are
prefetched, and are not normalised on the device.
"""

import re
from typing import Any, NamedTuple

from ipusim import optim
from ipusim.accuracy.packed_bert import Packing, Stage, packed_bert
from ipusim.accuracy.workload import MOST_LAYERS, NOT_AS_MEASURED, Outcome, Workload
from ipusim.compiler import compile
from ipusim.compiler.model import Model
from ipusim.dtypes import HALF
from ipusim.errors import Error, unknown
from ipusim.examples import Example, build_example
from ipusim.examples.transformers import BERT_BASE, BERT_LARGE

_BERTS = {"bert-base": BERT_BASE, "bert-large": BERT_LARGE}
_UPDATES = 32  # in one run of a job that overlaps its I/O, so that the first transfers count for little


class _Job(NamedTuple):
    example: Example
    options: dict[str, Any]


def run(w: Workload, name: str) -> Outcome:
    config = Workload(w.target, w.get("config", dict, dict(w.keys)))
    batch = config.count(config.spelling("micro_batch", "micro_batch_size", "batch_size"))
    replicas = config.count(config.spelling("replicas", "replication_factor"), 1)
    if w.count("ipus") % replicas:
        raise Error(f"{replicas} replicas cannot share {w.count('ipus')} IPUs")
    ipus = w.count("ipus") // replicas
    (graph, loss, _), options = (_bert if name in _BERTS else _example)(config, name, batch, ipus)
    weights = [x.name for x in graph.values.values() if x.initializer]
    profile = compile(
        Model(graph, parameters=weights, loss=loss, name=name),
        target=w.target,
        precision=w.get("precision", str, "half"),
        partials=w.get(
            "partials", str, "half" if config.get("enable_half_partials", bool, False) else "float"
        ),
        memory_proportion=_proportions(config, ipus),
        optimizer=_optimizer(config),
        disable_passes=NOT_AS_MEASURED,
        shard_state=replicas > 1 and config.get("replicated_tensor_sharding", bool, False),
        offload_state=config.get("optimizer_state_offchip", bool, False),
        clip_norm=config.keys.get("gradient_clipping_norm"),
        ipus=ipus,
        replicas=replicas,
        accumulation=w.count("gradient_accumulation"),
        pipeline=ipus > 1,
        recompute=config.get("enable_recomputation", bool, True),
        **options,
    ).profile()
    cycles = profile.cycles.total / options.get("iterations", 1)
    samples = w.count("global_batch", batch * replicas * w.count("gradient_accumulation"))
    readings = {"step_time": cycles}
    if "samples_per_epoch" in w.keys:
        readings["epoch_time"] = w.count("samples_per_epoch") / samples * cycles
    if "samples_per_block" in w.keys:  # MLPerf evaluates the weights after each block, so they are saved
        saved = sum(profile.setup.trained.values()) * HALF.itemsize
        saving = w.target.cycles(saved / w.target.checkpoint_bytes_per_second)
        readings["block_time"] = w.count("samples_per_block") / samples * cycles + saving
    return Outcome(profile, cycles, {"samples": samples}, readings)


def _bert(config: Workload, name: str, batch: int, ipus: int) -> _Job:
    usual, length = _BERTS[name], config.count("sequence_length")
    drops = not config.get("no_dropout", bool, False)
    sizes = usual._replace(
        layers=config.count("num_layers", usual.layers),
        width=config.count("hidden_size", usual.width),
        heads=config.count("attention_heads", usual.heads),
        vocabulary=config.count("vocab_length", usual.vocabulary),
        dropout=usual.dropout * drops,
        attention_dropout=usual.attention_dropout
        * (drops and not config.get("no_attn_dropout", bool, False)),
        joins_projections=not config.get("split_qkv", bool, False),
    )
    if sizes.layers > MOST_LAYERS or sizes.width % sizes.heads:
        raise Error(f"a BERT has at most {MOST_LAYERS:,} layers, and heads that divide its width")
    masked = config.count("mask_tokens", max(round(0.15 * length), 1))
    packing = Packing(batch, length, config.count("max_sequences_per_pack", 1), masked)
    pieces = config.count("embedding_serialization_vocab_steps", 1)
    options = {
        "serialize": dict.fromkeys(["embedding/token", "prediction/logits"], pieces) if pieces > 1 else None,
        "checkpoints": ["*/feed_forward/norm"],
        "stash_precision": "fp8" if config.keys.get("activation_checkpoint_dtype") == "FLOAT8" else None,
        "state_precision": "half" if config.keys.get("lamb_accl_dtype") == "FLOAT16" else None,
    }
    return _Job(packed_bert(sizes, packing, _stages(config, ipus) if ipus > 1 else []), options)


def _stages(config: Workload, ipus: int) -> list[Stage]:
    """IPU 0 starts with the embeddings, and ends with the losses, which read the table of tokens again."""
    first_stage = config.spelling("encoder_start_pipeline_stage", "encoder_start_ipu")
    if "att_ffn_placement" in config.keys:
        stages = [_stage(entry) for entry in config.get("att_ffn_placement", list)]
        first = config.get(first_stage, int, 1)
    elif "layers_per_ipu" in config.keys:
        counts = config.counts("layers_per_ipu", least=0)
        first = config.get(first_stage, int, int(len(counts) < ipus))
        stages = [Stage(number % ipus, 2 * count) for number, count in enumerate(counts, first)]
    else:
        return []
    stages = [stage for stage in stages if stage.halves]
    if not stages or first or stages[0].ipu:
        stages.insert(0, Stage(0, 0))
    return stages + [Stage(0, 0)] * bool(stages[-1].ipu)


def _stage(entry: object) -> Stage:
    match entry:
        case [int(ipu), [int(attentions), int(networks)]] if min(ipu, attentions, networks) >= 0:
            return Stage(ipu, attentions + networks)
    raise Error(f"an entry of att_ffn_placement is [IPU, [attentions, feed-forwards]], unlike {entry!r}")


def _example(config: Workload, name: str, batch: int, ipus: int) -> _Job:
    """The host sends its inputs ahead, while it computes."""
    dims = {"batch": batch}
    if (length := config.spelling("sequence_length", "sequence")) in config.keys:
        dims["sequence"] = config.count(length)
    example = build_example(name, dims, training=True)
    options = {
        "uint8_inputs": ["image"] * config.get("eight_bit_io", bool, config.keys.get("input") == "uint8"),
        "io_tiles": config.get("num_io_tiles", int, 0),
        "prefetch": config.target.streaming_bytes > 0,
        "iterations": _UPDATES,
        "norm_replicas": config.count("BN_span", 1),
    }
    ends = [_block_end(split) for split in config.get("pipeline_splits", list, [])]
    if ipus == len(ends) + 1 > 1:
        names = [node.name for node in example.graph.sorted()]
        if strange := [end for end in ends if end not in names]:
            raise unknown("node to split at", strange[0], names)
        options["split"] = [names[names.index(end) + 1] for end in ends]
    elif config.get("enable_recomputation", bool, True):
        options["checkpoints"] = ends
    return _Job(example, options)


def _block_end(split: object) -> str:
    """Our name for the end of a block of ResNet."""
    if found := re.fullmatch(r"b(\d)/(\d)/relu", str(split)):
        return f"stage{int(found[1]) - 1}/block{found[2]}/relu"
    if found := re.fullmatch(r"stage(\d)/unit(\d)/relu", str(split)):
        return f"stage{int(found[1]) - 1}/block{int(found[2]) - 1}/relu"
    raise Error(
        f"a pipeline split is a block's end, such as 'b1/0/relu' or 'stage1/unit1/relu', unlike {split!r}"
    )


def _proportions(config: Workload, ipus: int) -> Any:
    """An IPU that is given several, for its stages, takes the least."""
    given = config.keys.get("available_memory_proportion")
    if not isinstance(given, list) or len(given) <= 1:
        return next(iter(given), None) if isinstance(given, list) else given
    if len(given) % ipus or not all(isinstance(each, int | float) for each in given):
        raise Error(f"available_memory_proportion must be one number, or as many for each of {ipus} IPUs")
    each = len(given) // ipus
    return [min(given[start : start + each]) for start in range(0, len(given), each)]


def _optimizer(config: Workload) -> optim.Optimizer:
    name = config.get(config.spelling("optimizer", "optimiser"), str, "momentum").lower()
    if name.startswith("lamb"):
        moments = {"Accl1": "lamb_m_dtype", "Accl2": "lamb_v_dtype"}
        dtypes = {state: HALF for state, key in moments.items() if config.keys.get(key) == "FLOAT16"}
        return optim.Lamb(float_accumulators=False, handling=optim.Handling(dtypes=dtypes))
    if name == "lars":  # MLPerf's rules leave biases and norms unscaled
        plain = {glob: {"eta": 0, "weight_decay": 0} for glob in ("*/bias", "*/scale")}
        return optim.Lars(weight_decay=1e-4, float_accumulators=False, overrides=plain)
    if name.startswith(("momentum", "sgd")):
        return optim.SGD(lr=0.1, momentum=0.9, separate_accumulator=False, float_accumulators=False)
    raise unknown("optimiser", name, ("lamb", "lars", "momentum", "sgd"))
