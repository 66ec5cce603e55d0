"""A profile in the terminal."""

from collections import Counter
from collections.abc import Iterable, Sequence

from ipusim.cli.suggestions import print_findings
from ipusim.cli.terminal import console, plain, print_table
from ipusim.compiler.numerics import NumericsReport
from ipusim.decoder.either import main_program
from ipusim.errors import listed
from ipusim.profile import DecoderProfile, Profile
from ipusim.profile.limits import Decoding
from ipusim.profile.ops import OpCost
from ipusim.profile.records import Setup
from ipusim.profile.shards import ipu_numbers
from ipusim.profile.words import counted, duration, percent
from ipusim.target import builtin_names

_ROWS = 8
_FINDINGS = 3
_NOTICEABLE = 0.01  # of a run


def print_summary(whole: Profile | DecoderProfile) -> None:
    profile = main_program(whole)
    worst, total, findings = profile.worst_tile, profile.cycles.total, profile.findings[:_FINDINGS]
    out = console()
    out.print(plain(f"{profile.setup.model} on {system_of(profile)}"), style="bold")
    out.print(
        f"{profile.verdict.capitalize()}: {profile.verdict_reason}; "
        f"the mean is {profile.peak_bytes.mean():,.0f}",
        style=verdict_style(profile),
        soft_wrap=True,
    )
    if not any(worst.peak_reason in finding.evidence for finding in findings):
        out.print(plain(worst.peak_reason), soft_wrap=True)
    if isinstance(whole, DecoderProfile):
        print_rates(whole.decoding)
        out.print(f"\nThe rest is for the program that decodes one token, in {total:,} cycles")
    else:
        rate = f", {profile.throughput:,.1f} samples/s" if profile.throughput else ""
        out.print(f"One run: {total:,} cycles, {duration(profile.seconds)}{rate}")
    out.print(f"Bottleneck: {profile.bottleneck}, {percent(max(profile.phases.values()), total)} of the run")
    print_facts(profile.setup)
    print_findings(findings)

    by_type: Counter[str] = Counter()
    for op in profile.ops:
        by_type[op.type] += op.cycles.total
    slowest = sorted(profile.ops, key=lambda op: -op.cycles.total)[:_ROWS]
    _shares("phase", "cycles", profile.phases.items(), total)
    _shares("pipeline", "cycles", profile.pipeline_cycles.items(), total)
    if profile.ipus > profile.shards:
        _print_ipus(profile)
    _shares("op type", "cycles", by_type.most_common(_ROWS), total)
    _shares("op", "cycles", [(_label(op, slowest), op.cycles.total) for op in slowest], total)
    _shares("worst tile", "bytes", Counter(worst.categories).most_common(), worst.peak_bytes)
    if not profile.fits:
        _shares("largest variables there", "bytes", worst.largest_variables.items(), worst.peak_bytes)
    if reasons := profile.setup.float_nodes_by_reason:
        print()
        rows = ([reason, f"{len(nodes):,}", listed(nodes, 3)] for reason, nodes in reasons.items())
        print_table(["stays in float, for", ">nodes", "names"], rows)
    out.print()
    out.print(f"{profile.measured_error.sentence}.", soft_wrap=True)
    print_guessed([profile])


def print_guessed(profiles: Sequence[Profile]) -> None:
    """They are of one target."""
    if guessed := {name: None for profile in profiles for name in profile.guessed}:
        note = f"This rests on {counted(len(guessed), 'guessed constant')}: {listed(guessed, 4)}."
        chip = name if (name := profiles[0].target.name) in builtin_names() else "FILE"
        console().print(plain(f"{note} See `ipusim targets {chip}`."), style="dim", soft_wrap=True)


def system_of(profile: Profile) -> str:
    return f"{profile.ipus * profile.replicas} x {profile.target.name} ({profile.target.tiles:,} tiles)"


def print_rates(x: Decoding) -> None:
    prompts = f"{counted(x.batch, 'prompt')} of up to {counted(x.prompt_length, 'token')}"
    step = f"{duration(x.token_seconds)} a step, with a cache of {x.max_length:,} positions"
    for line, limits in (
        (f"First token: {duration(x.first_token_seconds)}, for {prompts}", x.prefill_limits),
        (f"Decoding: {x.tokens_per_second:,.1f} tokens/s, {step}", x.decode_limits),
    ):
        shares = (f"{name} {percent(share, 1)}" for name, share in limits.items() if share >= _NOTICEABLE)
        console().print(f"{line}\n   Limited by {', '.join(shares)}", soft_wrap=True)


def verdict_style(profile: Profile) -> str:
    return "red" if not profile.fits else "yellow" if profile.marginal else "green"


def print_facts(setup: Setup) -> None:
    for line in setup.facts:
        console().print(plain(line), soft_wrap=True)


def print_numerics(report: NumericsReport) -> None:
    count = len(report.overflows)
    verdict = f"Numerics: {counted(count, 'fault')}" if count else "Numerics: nothing overflows or goes NaN"
    console().print(verdict, style="red" if count else "green")
    print_findings(report.findings)
    if inaccuracies := report.inaccuracies[:_ROWS]:
        print()
        print_table(
            ["loses most accuracy", "type", ">error added", ">relative error"],
            ([x.op, x.type, f"{x.added_error:.2e}", f"{x.error:.2e}"] for x in inaccuracies),
        )
    if flushes := report.flushes[:_ROWS]:
        print()
        print_table(
            ["flushes to zero", "type", ">elements", ">share"],
            ([x.op, x.type, f"{x.count:,}", percent(x.share, 1)] for x in flushes),
        )
    print()


def _label(op: OpCost, ops: Iterable[OpCost]) -> str:
    """Its name, and what tells it from the others of that name, such as a Gemm's MatMul from its Add."""
    if op.added_by and op.name == op.type and op.sources:  # a pass made it, and gave it no name
        return f"{op.name} for {listed(op.sources, 1)}"
    return f"{op.name} ({op.type})" if any(x.name == op.name and x.type != op.type for x in ops) else op.name


def _print_ipus(profile: Profile) -> None:
    own = profile.one_shard
    figures = zip(own.idle_cycles, own.peak_bytes.max(axis=1), own.stash_bytes, strict=True)
    print()
    print_table(
        ["IPU", ">idle cycles", ">share", ">worst tile, bytes", ">stashes, bytes"],
        (
            [
                ipu_numbers(ipu, profile.shards),
                f"{idle:,}",
                percent(idle, profile.cycles.total),
                f"{peak:,}",
                f"{stashed:,}",
            ]
            for ipu, (idle, peak, stashed) in enumerate(figures)
        ),
    )


def _shares(what: str, unit: str, counts: Iterable[tuple[str, int]], total: int) -> None:
    if rows := [[name, f"{count:,}", percent(count, total)] for name, count in counts if count]:
        print()
        print_table([what, f">{unit}", ">share"], rows)
