"""`ipusim bench`. Every size takes a list, and each combination is benchmarked."""

import json
import math
import sys
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import click

from ipusim import bench
from ipusim.bench.plot import check_plot_path, plot
from ipusim.cli.benchmarks import print_results
from ipusim.cli.flags import FLAGS, SET, F, Typed, option, target_of
from ipusim.cli.overwriting import refuse_overwriting, target_files
from ipusim.cli.terminal import print_table, working
from ipusim.compiler.kinds import numbers, parsed
from ipusim.errors import Error
from ipusim.files import write_csv

_MOST_COMBINATIONS = 1000
_ANY_DTYPE = "half, float, fp8 (or f143), f152, int32, uint32, int8 or uint8."


@click.group
def command() -> None:
    """Time one kernel, such as a matmul.

    It prints the kernel's plan, cycles and share of peak. `ipusim bench KERNEL --help` lists its flags.
    """


def _kernel(function: Callable[..., None]) -> click.Command:
    """With the flags that all share, as further keywords for `_sweep`."""
    kernel = command.command(function.__name__.replace("_", "-"))(function)
    for add in (
        option(FLAGS["target"]),
        option(SET),
        click.option("--check", is_flag=True, help="Also run it, and compare with NumPy."),
        click.option("--json", is_flag=True, help="Print the results as JSON."),
        click.option("--csv", "-o", type=Path, help="Write the table here."),
        click.option("--plot", type=Path, help="Write a plot here: .png, .svg or .pdf."),
    ):
        add(kernel)
    return kernel


def _size(*names: str, default: str | None = "1", help: str | None = None) -> Callable[[F], F]:
    return click.option(*names, default=default, metavar="N[,N...]", help=help)


def _dtype(*names: str, default: str = "half", kinds: str = _ANY_DTYPE) -> Callable[[F], F]:
    return click.option(*names, default=default, metavar="NAME[,NAME...]", help=kinds)


_elements = _size("--size", default="1048576", help="Elements.")
_float_dtype = _dtype("--dtype", kinds="half or float.")
_plans = click.option(
    "--plans", type=int, metavar="N", help="Simulate the planner's N best plans, and mark its choice."
)
_plan = click.option(
    "--plan",
    multiple=True,
    metavar="TEXT",
    help="Force a plan, as it is printed, whatever the memory proportion. Repeat this to compare several.",
)


def _multiplies(function: F) -> F:
    """With `--dtype`, these are the flags that `_arithmetic` reads."""
    proportion = click.option(
        "--memory-proportion", default="0.6", metavar="P[,P...]", help="Share of a tile for the temporaries."
    )
    partials = click.option("--partials", default="float", help="Of half operands: float or half.")
    return partials(proportion(function))


@_kernel
@_size("--size", default="1024", help="Whichever of m, k and n is not given.")
@_size("--m", default=None, help="Rows.")
@_size("--k", default=None, help="Terms of each sum.")
@_size("--n", default=None, help="Columns.")
@_size("--groups")
@_dtype("--dtype")
@_multiplies
@_plans
@_plan
def matmul(size: str, groups: str, **typed: Any) -> None:
    """[m, k] x [k, n], in each of the groups."""
    given = {name: typed[name] for name in "mkn" if typed[name] is not None}
    sizes = _sizes(**({} if len(given) == 3 else {"size": size}), **given, groups=groups)

    def run(size: int = 0, **keywords: Any) -> bench.Result:
        keywords = dict.fromkeys("mkn", size) | keywords
        return bench.matmul(**keywords)

    _sweep_plans("matmul", run, typed, sizes | _arithmetic(typed))


@_kernel
@_size("--batch")
@_size("--field", default="56", help="The input's height and width.")
@_size("--in-channels", default="64")
@_size("--out-channels", default="64")
@_size("--kernel", default="3")
@_size("--stride")
@_size("--groups")
@click.option("--padding", default="same", metavar="same|valid")
@_dtype("--dtype")
@_multiplies
@_plans
@_plan
def conv(padding: Any, **typed: Any) -> None:
    """A forward convolution in two dimensions."""
    sizes = ("batch", "field", "in_channels", "out_channels", "kernel", "stride", "groups")
    lists = _sizes(**{name: typed[name] for name in sizes}) | _arithmetic(typed)
    _sweep_plans("conv", partial(bench.conv, padding=padding), typed, lists)


@_kernel
@_size("--size", "--sequence", "size", default="512", help="Keys.")
@_size("--queries", default=None, help="1 is a step of decoding. [default: as many as the keys]")
@_size("--batch")
@_size("--heads", default="12")
@_size("--kv-heads", default=None, help="Heads of the keys and values. [default: as many as --heads]")
@_size("--head-size", default="64")
@_size("--pieces", default=None, help="Of the queries, done one after another. [default: as memory needs]")
@click.option("--causal", is_flag=True, help="Each query sees only the keys up to its own position.")
@_float_dtype
@_multiplies
def attention(causal: bool, **typed: Any) -> None:
    """softmax(q @ k.T / sqrt(head size)) @ v."""
    sizes = ("size", "queries", "batch", "heads", "kv_heads", "head_size", "pieces")
    lists = _sizes(**{name: typed[name] for name in sizes if typed[name] is not None}) | _arithmetic(typed)

    def run(size: int, **keywords: Any) -> bench.Result:
        return bench.attention(size, causal=causal, **keywords)

    _sweep("attention", run, typed, lists)


@_kernel
@_size("--rows", default="4096")
@_size("--size", default="512", help="Elements of each row.")
@_float_dtype
def softmax(rows: str, size: str, dtype: str, **typed: Any) -> None:
    """Along each row of [rows, size]."""
    _sweep("softmax", bench.softmax, typed, _sizes(rows=rows, size=size) | _names(dtype=dtype))


@_kernel
@_size("--rows", default="4096")
@_size("--size", default="768", help="Elements of each row.")
@_float_dtype
def layer_norm(rows: str, size: str, dtype: str, **typed: Any) -> None:
    """Along each row of [rows, size], with a scale and a bias."""
    _sweep("layer-norm", bench.layer_norm, typed, _sizes(rows=rows, size=size) | _names(dtype=dtype))


@_kernel
@_size("--size", "--lookups", "size", default="512", help="Rows that are looked up.")
@_size("--rows", default="32768", help="Of the table.")
@_size("--width", default="768", help="Elements of each row.")
@_dtype("--dtype")
def gather(size: str, rows: str, width: str, dtype: str, **typed: Any) -> None:
    """Look up rows of a table, as an embedding does."""

    def run(size: int, **keywords: Any) -> bench.Result:
        return bench.gather(lookups=size, **keywords)

    _sweep("gather", run, typed, _sizes(size=size, rows=rows, width=width) | _names(dtype=dtype))


@_kernel
@_elements
@_float_dtype
@click.option("--y-dtype", help="[default: that of x]")
@click.option("--a", default=1.0)
@click.option("--b", default=0.5)
def scaled_add(size: str, dtype: str, y_dtype: str | None, a: float, b: float, **typed: Any) -> None:
    """x <- a*x + b*y."""
    run = partial(bench.scaled_add, a=a, b=b, y_dtype=y_dtype)
    _sweep("scaled-add", run, typed, _sizes(size=size) | _names(dtype=dtype))


@_kernel
@click.argument("formula", default="x * y + z")
@_elements
@_dtype("--dtype")
def map(formula: str, size: str, dtype: str, **typed: Any) -> None:
    """An element-wise formula, in one pass.

    FORMULA is such as 'w - 0.001 * m / sqrt(v)'. The default is 'x * y + z'. It may have names, numbers,
    + - * / **, < <= > >=, abs, cos, exp, floor, log, sin, sqrt, square, tanh, maximum, minimum and where.
    """
    _sweep("map", partial(bench.map, formula), typed, _sizes(size=size) | _names(dtype=dtype))


@_kernel
@_elements
@_dtype("--from", "--dtype", "source", default="float")
@_dtype("--to")
def cast(size: str, source: str, to: str, **typed: Any) -> None:
    """From one dtype to another."""
    _sweep("cast", bench.cast, typed, _sizes(size=size) | _names(source=source, to=to))


@_kernel
@_size("--size", default="1048576", help="Terms of each result.")
@_size("--outer", help="Extent before the reduced axis.")
@_size("--inner", help="Extent after it.")
@click.option("--op", default="add", help="add, square_add, maximum or minimum.")
@_dtype("--dtype", default="float")
def reduce(size: str, outer: str, inner: str, op: str, dtype: str, **typed: Any) -> None:
    """The middle axis of [outer, size, inner]."""

    def run(outer: int, size: int, inner: int, **keywords: Any) -> bench.Result:
        return bench.reduce((outer, size, inner), [1], **keywords)

    _sweep("reduce", run, typed, _sizes(outer=outer, size=size, inner=inner) | _names(op=op, dtype=dtype))


@_kernel
@click.option("--pattern", default="p2p", help="p2p, broadcast, gather, scatter or all-to-all.")
@_size("--tiles", default=None, help="[default: those of one IPU]")
@_size("--bytes", "--size", "size", default="256", help="Of each message.")
def exchange(pattern: str, tiles: str | None, size: str, **typed: Any) -> None:
    """Messages among the first tiles, which may reach on to further IPUs."""
    tiles = tiles or str(target_of(typed["target"], typed[SET.name]).tiles)

    def run(bytes: int, **keywords: Any) -> bench.Result:
        return bench.exchange(message_bytes=bytes, **keywords)

    _sweep("exchange", run, typed, _names(pattern=pattern) | _sizes(tiles=tiles, bytes=size))


def _collective(run: Callable[..., bench.Result], name: str, summary: str) -> None:
    @_elements
    @_size("--replicas", default="4")
    @_size("--ipus", help="Of each replica. They all take the step at once.")
    @_float_dtype
    def kernel(size: str, replicas: str, ipus: str, dtype: str, **typed: Any) -> None:
        _sweep(name, run, typed, _sizes(size=size, replicas=replicas, ipus=ipus) | _names(dtype=dtype))

    kernel.__name__, kernel.__doc__ = name, summary
    _kernel(kernel)


_collective(bench.all_reduce, "all-reduce", "Each replica gets the sum over them all.")
_collective(bench.reduce_scatter, "reduce-scatter", "Each replica gets its slice of the sum over them all.")
_collective(bench.all_gather, "all-gather", "Each replica gets the slices of them all.")


def _sizes(**texts: str) -> dict[str, list[Any]]:
    return {name: parsed(f"--{name.replace('_', '-')}", text or " ", numbers) for name, text in texts.items()}


def _names(**texts: str) -> dict[str, list[Any]]:
    return {name: [each.strip() for each in text.split(",")] for name, text in texts.items()}


def _arithmetic(typed: Typed) -> dict[str, list[Any]]:
    shares = [parsed("--memory-proportion", each, float) for each in typed["memory_proportion"].split(",")]
    return _names(dtype=typed["dtype"], partials=typed["partials"]) | {"memory_proportion": shares}


def _sweep_plans(
    kernel: str, run: Callable[..., bench.Result], typed: Typed, lists: dict[str, list[Any]]
) -> None:
    if forced := list(typed["plan"]):
        if typed["plans"] is not None:
            raise Error("--plan forces a plan, and --plans lists the planner's best; give one or the other")
        if len(lists["memory_proportion"]) > 1:
            raise Error(
                "a list of memory proportions changes nothing once --plan is forced; give one at most"
            )
        lists = lists | {"plan": forced}
    _sweep(kernel, run, typed, lists, typed["plans"])


def _sweep(
    kernel: str,
    run: Callable[..., bench.Result],
    typed: Typed,
    lists: dict[str, list[Any]],
    plans: int | None = None,
) -> None:
    """With `plans`, each combination has so many rows, by rank."""
    target, csv, picture = target_of(typed["target"], typed[SET.name]), typed["csv"], typed["plot"]
    if picture:
        check_plot_path(picture)
    refuse_overwriting(target_files([typed["target"]]), [csv, picture])
    if (count := math.prod(len(each) for each in lists.values()) * (plans or 1)) > _MOST_COMBINATIONS:
        raise Error(f"these flags make {count:,} combinations, and the limit is {_MOST_COMBINATIONS:,}")
    cases = [dict(zip(lists, values, strict=True)) for values in product(*lists.values())]
    common = {"target": target, "check": typed["check"]} | ({} if plans is None else {"plans": plans})
    with working(f"benchmarking {kernel}"):
        results = [run(**case, **common) for case in cases]
    varied = [name for name, values in lists.items() if len(values) > 1]
    fixed = [name for name in lists if name not in (*varied, "plan")]
    title = f"{kernel} on {target.name}: {_label(cases[0], fixed)}"
    if plans:
        cases, results = _by_rank(cases, results)
        varied.append("rank")
    rows = [case | result.to_dict() for case, result in zip(cases, results, strict=True)]
    if csv:
        flat = [_flattened(row) for row in rows]
        write_csv(csv, list(flat[0]), (row.values() for row in flat))
    if picture:
        plot({_label(case, varied): x for case, x in zip(cases, results, strict=True)}, title, picture)
    if typed["json"]:
        print(json.dumps({"format": 1, "kernel": kernel, "target": target.name, "rows": rows}))
    else:
        print_table([title], [])
        print_results(cases, varied, results)
    sys.exit(1 if any(result.agrees is False for result in results) else 0)


def _by_rank(
    cases: list[dict[str, Any]], choices: list[bench.Result]
) -> tuple[list[dict[str, Any]], list[bench.Result]]:
    """Each of the planner's choices is followed by its runners-up."""
    ranked = [
        case | {"rank": rank, "chosen": rank == 1}
        for case, choice in zip(cases, choices, strict=True)
        for rank in range(1, len(choice.runners_up) + 2)
    ]
    return ranked, [each for choice in choices for each in (choice, *choice.runners_up)]


def _label(case: dict[str, Any], names: list[str]) -> str:
    return " ".join(f"{name}={case[name]}" for name in names)


def _flattened(row: dict[str, Any]) -> dict[str, Any]:
    phases = {f"{phase}_cycles": count for phase, count in row["cycles"].items() if phase != "total"}
    return row | {"cycles": row["cycles"]["total"]} | phases
