"""`Options` as the keywords of `ipusim.compile`, but for those of the optimiser and of the placement."""

from typing import Any

import torch

from ipusim.compiler.options import Options as CompilerOptions
from ipusim.errors import Error, listed
from ipusim.popart.options import SessionOptions
from ipusim.poptorch.options import Options
from ipusim.poptorch.session_options import session_options

_PARTIALS, _MEMORY = "partialsType", "availableMemoryProportion"


def compile_keywords(options: Options, ipus: int, training: bool) -> dict[str, Any]:
    """`ipus` are those of one replica. There is a `recompute` only if the script has chosen a mode."""
    session = session_options(options._Popart.options)
    if ipus & (ipus - 1) and not options.auto_round_num_ipus:
        raise Error(
            f"the model uses {ipus} IPUs, but they are reserved in powers of two; "
            f"call options.autoRoundNumIPUs(True) to reserve {1 << ipus.bit_length()}"
        )
    if training and options.Distributed.numProcesses > 1:
        raise Error("Distributed training is not supported; use replicationFactor in one process")
    io_tiles = session.numIOTiles or options.TensorLocations.io_tiles
    _check_locations(options, io_tiles, training)
    default_share = float(_tuning(session, _MEMORY, CompilerOptions.memory_proportion))
    partials = "half" if options.Precision.partials_type is torch.float16 else "float"
    keywords = {
        "target": options.target,
        "iterations": options.device_iterations,
        "accumulation": options.Training.gradient_accumulation,
        "replicas": options.replication_factor,
        "seed": options.random_seed,
        "partials": _tuning(session, _PARTIALS, partials),
        "stochastic_rounding": options.Precision.stochastic_rounding
        or bool(session.enableStochasticRounding),
        "memory_proportion": [options.available_memory_proportion.get(i, default_share) for i in range(ipus)],
        "io_tiles": io_tiles,
        # A trap sees only the results that are stored.
        "disable_passes": ["FuseElementwise"] * traps(options) + ["Outline"] * (not session.enableOutlining),
    }
    if training and "autoRecomputation" in options._Popart.options:
        keywords["recompute"] = session.autoRecomputation.value
    return keywords


def traps(options: Options) -> bool:
    """Whether a floating-point exception stops the program."""
    asked = options._Popart.options.get("enableFloatingPointChecks")
    return options.Precision.floating_point_exceptions or bool(asked)


def _tuning(session: SessionOptions, key: str, default: object) -> Any:
    """The compiler has one default for matmuls and convolutions, so what is given for either is for both."""
    matmuls = {_PARTIALS: session.partialsTypeMatMuls} if session.partialsTypeMatMuls else {}
    tables = {
        "matmulOptions": matmuls | session.matmulOptions,
        "convolutionOptions": session.convolutionOptions,
    }
    for name, table in tables.items():
        if others := [repr(each) for each in table if each not in (_PARTIALS, _MEMORY)]:
            raise Error(f"{name} supports {_PARTIALS} and {_MEMORY}, but not {listed(others)}")
    given = {str(table[key]) for table in tables.values() if key in table}
    if len(given) > 1:
        raise Error(f"matmuls and convolutions need the same {key}, not {' and '.join(sorted(given))}")
    return given.pop() if given else default


def _check_locations(options: Options, io_tiles: int, training: bool) -> None:
    """Only the optimiser's state can leave the compute tiles, or be divided among replicas."""
    for kind in ("Weight", "Activation", *(("Accumulator", "Optimizer") if training else ())):
        location = getattr(options.TensorLocations, f"location_{kind.lower()}")
        is_moved = not location["onChip"] or (location["sharded"] and options.replication_factor > 1)
        if location["onIOTiles"] and io_tiles:
            raise Error(f"set{kind}Location with useIOTilesToStore is not supported; leave that off")
        if is_moved and kind != "Optimizer":
            raise Error(
                f"set{kind}Location with useOnChipStorage(False) or useReplicatedTensorSharding is not "
                "supported; only setOptimizerLocation takes those"
            )
