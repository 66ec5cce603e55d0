"""The remedies of a model's findings, in terms of its options. The profiler gives the causes."""

from collections.abc import Iterator

from ipusim.compiler.options import Options
from ipusim.compiler.remedies import compromises, less_code, offloading, savings
from ipusim.profile import Finding
from ipusim.profile.figures import Figures
from ipusim.profile.findings.finding import LARGE_INPUT, LAYOUTS, LITTLE_ROOM, PARTIAL_SUMS, SERIAL_SLICES
from ipusim.profile.records import EXCHANGE_BUFFERS, LOADED_WEIGHTS, OPTIMIZER_STATE, STASHES, TEMPORARIES

_WORTH_HIDING = 0.02  # of the wait for weights; hiding less compute would not repay the I/O tiles' copies
_ROOMY = 0.9  # of a tile; an IPU below it can take more layers


def advice(options: Options, profile: Figures, finding: Finding) -> str:
    if finding.kind == "code":
        return f"Try {', or '.join(_for_code(options, profile))}."
    if finding.kind == "bfloat16":
        return "Try --precision half, which the AMP units take as it is."
    if finding.ipu is not None:
        choices = list(_for_memory(options, profile, finding.ipu, finding.causes))
        return f"Try {', or '.join(choices)}." if choices else finding.remedy
    if finding.kind == "utilisation":
        full = profile.fullness
        start = "Once it fits, try" if full > 1 else "If memory allows, try" if full > LITTLE_ROOM else "Try"
        return f"{start} {', or '.join(_for_products(options, finding.causes))}."
    if options.decoder_sizes and (remedy := _for_decoder(options, profile, finding)):
        return remedy
    return " ".join([finding.remedy, *_options_for(options, profile, finding)])


def _for_decoder(options: Options, profile: Figures, finding: Finding) -> str | None:
    """Each token waits for the one before, so stages cannot work side by side."""
    match finding.kind:
        case "serial IPUs":
            placed = " in place of the split" * bool(options.split or options.stage_ipus)
            return f"Try --tensor-parallel {profile.ipus}{placed}, so that all work on each layer."
        case "shard collectives":
            return (
                "A larger --batch shares each among more tokens. A lower --tensor-parallel makes them "
                "cheaper, but leaves IPUs waiting; `ipusim fit` weighs the two."
            )
    return None


def _for_code(options: Options, profile: Figures) -> Iterator[str]:
    if remedy := next((x for x in less_code(profile, options) if "memory_proportion" in x.changes), None):
        yield f"{remedy}, which cuts matmuls and convolutions into fewer slices"
    if options.serialize:
        yield "fewer pieces in --serialize"
    if "Outline" in options.disable_passes:
        yield "leaving the pass Outline on"
    yield "more IPUs (--ipus)"


def _for_memory(options: Options, profile: Figures, ipu: int, causes: tuple[str, ...]) -> Iterator[str]:
    """The first remedy for each option, and then in words what has no value to offer."""
    peaks = profile.peak_bytes
    tile = profile.tile(ipu, int(peaks[ipu].argmax()))
    changed: set[str] = set()
    for remedy in (
        *savings(profile, options, tile, {}),
        *compromises(profile, options),
        *offloading(profile, options),
    ):
        adds_stages = remedy.changes.keys() == {"ipus"}
        is_barred = remedy.is_by_ipu or (adds_stages and (options.split or options.stage_ipus))
        if set(causes).intersection(remedy.relieves) and changed.isdisjoint(remedy.changes) and not is_barred:
            changed.update(remedy.changes)
            yield str(remedy)
    if causes[0] == OPTIMIZER_STATE:
        yield "an optimiser with less state"
    if causes[0] in (STASHES, TEMPORARIES, EXCHANGE_BUFFERS):
        yield from ["a smaller batch"] * (changed.isdisjoint({"dims", "batch"}) and options.batch != 1)
    elif "ipus" not in changed:
        yield "more IPUs (--ipus)"
    if peaks.max(axis=1).min() < _ROOMY * profile.target.tile_bytes:
        yield "a --split that leaves this IPU fewer layers"


def _for_products(options: Options, causes: tuple[str, ...]) -> Iterator[str]:
    is_float = options.precision in (None, "float")
    if is_float:
        yield "--precision half"
    if SERIAL_SLICES in causes:
        yield "a higher --memory-proportion, since some are cut into serial slices"
    yield "a larger batch, which uses each weight for more rows"
    if PARTIAL_SUMS in causes and not is_float and options.partials != "half":
        yield "--partials half, which halves the partial sums"


def _options_for(options: Options, profile: Figures, finding: Finding) -> Iterator[str]:
    """Sentences to follow the profiler's own."""
    micro_batches = "--accumulation" if options.optimizer else "--iterations"
    if LARGE_INPUT in finding.causes and not options.decoder_sizes:
        yield "An image can go as bytes (--uint8-input)."
    if LAYOUTS in finding.causes:
        yield "Another batch size or --memory-proportion may align them."
    match finding.kind:
        case "host" if not (options.io_tiles or options.decoder_sizes):
            yield "With --iterations, --io-tiles overlaps transfers with compute."
        case "streaming memory" if LOADED_WEIGHTS in finding.causes:
            if options.weight_bits != 4 and not options.optimizer and options.precision != "fp8":
                yield "--weight-bits 4 leaves less to load."
            if not options.io_tiles and profile.cycles.compute > _WORTH_HIDING * finding.cycles:
                yield "--io-tiles 128 overlaps the loads with compute."
        case "streaming memory" if options.replicas > 1 and not options.shard_state:
            yield "Raise --accumulation, or add --shard-state."
        case "streaming memory" | "all-reduce" | "pipeline ramp":
            yield f"Raise {micro_batches}."
        case "shard collectives":
            yield "Lower --tensor-parallel, and keep --ipus."
        case "serial IPUs":
            yield f"Try --pipeline, with {micro_batches}, or --tensor-parallel."
        case "pipeline balance":
            yield "--split says where each stage starts."
