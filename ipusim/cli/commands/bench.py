"""`ipusim bench`. Every size takes a list, and each combination is benchmarked."""

import functools
import json
import math
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Argument, Exit, Option, Typer

from ipusim import bench
from ipusim.bench.plot import check_plot_path, plot
from ipusim.cli.benchmarks import print_results
from ipusim.cli.flags import TargetName, target_of, with_flags
from ipusim.cli.overwriting import refuse_overwriting, target_files
from ipusim.cli.terminal import print_table, working
from ipusim.compiler.kinds import numbers, parsed
from ipusim.errors import Error
from ipusim.files import write_csv
from ipusim.target import Target

_MOST_COMBINATIONS = 1000
command = Typer(
    help="One operation on the simulated chip: its plan, cycles and share of peak.", no_args_is_help=True
)

Sizes = Annotated[str, Option(metavar="N[,N...]")]
Elements = Annotated[str, Option(metavar="N[,N...]", help="Elements.")]
Dtypes = Annotated[str, Option(metavar="NAME[,NAME...]", help="half, float, fp8, int32 and others.")]
Partials = Annotated[str, Option(help="Of half operands: float or half.")]
Proportion = Annotated[float, Option(help="Share of a tile for the temporaries.")]


class Output(NamedTuple):
    check: bool
    as_json: bool
    csv: Path | None
    plot: Path | None


def _output(
    target: TargetName = None,
    check: Annotated[bool, Option("--check", help="Also run it, and compare with NumPy.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print the results as JSON.")] = False,
    csv: Annotated[Path | None, Option("--csv", "-o", help="Write the table here.")] = None,
    plot: Annotated[Path | None, Option(help="Write a plot here: .png, .svg or .pdf.")] = None,
) -> Output:
    if plot:
        check_plot_path(plot)
    refuse_overwriting(target_files([target]), [csv, plot])
    return Output(check, as_json, csv, plot)


def _kernel(function: Callable[..., None]) -> Callable[..., None]:
    return command.command(function.__name__.replace("_", "-"))(
        with_flags(target=target_of, output=_output)(function)
    )


@_kernel
def matmul(
    target: Target,
    output: Output,
    size: Annotated[str, Option(metavar="N[,N...]", help="Whichever of m, k and n is not given.")] = "1024",
    m: Annotated[str | None, Option(metavar="N[,N...]", help="Rows.")] = None,
    k: Annotated[str | None, Option(metavar="N[,N...]", help="Terms of each sum.")] = None,
    n: Annotated[str | None, Option(metavar="N[,N...]", help="Columns.")] = None,
    groups: Sizes = "1",
    dtype: Dtypes = "half",
    partials: Partials = "float",
    memory_proportion: Proportion = 0.6,
) -> None:
    """[m, k] x [k, n], in each of the groups."""
    given = {name: text for name, text in {"m": m, "k": k, "n": n}.items() if text is not None}
    sizes = _sizes(**({} if len(given) == 3 else {"size": size}), **given, groups=groups)

    def run(size: int = 0, **keywords: Any) -> bench.Result:
        keywords = dict.fromkeys("mkn", size) | keywords
        return bench.matmul(**keywords, memory_proportion=memory_proportion)

    _sweep("matmul", run, target, output, sizes | _names(dtype=dtype, partials=partials))


@_kernel
def conv(
    target: Target,
    output: Output,
    batch: Sizes = "1",
    field: Annotated[str, Option(metavar="N[,N...]", help="The input's height and width.")] = "56",
    in_channels: Sizes = "64",
    out_channels: Sizes = "64",
    kernel: Sizes = "3",
    stride: Sizes = "1",
    groups: Sizes = "1",
    padding: Annotated[Any, Option(parser=str, metavar="same|valid")] = "same",
    dtype: Dtypes = "half",
    partials: Partials = "float",
    memory_proportion: Proportion = 0.6,
) -> None:
    """A forward convolution in two dimensions."""
    lists = _sizes(batch=batch, field=field, in_channels=in_channels, out_channels=out_channels)
    lists |= _sizes(kernel=kernel, stride=stride, groups=groups) | _names(dtype=dtype, partials=partials)
    run = functools.partial(bench.conv, padding=padding, memory_proportion=memory_proportion)
    _sweep("conv", run, target, output, lists)


@_kernel
def scaled_add(
    target: Target,
    output: Output,
    size: Elements = "1048576",
    dtype: Dtypes = "half",
    y_dtype: Annotated[str | None, Option(help="[default: that of x]")] = None,
    a: float = 1.0,
    b: float = 0.5,
) -> None:
    """x <- a*x + b*y."""
    run = functools.partial(bench.scaled_add, a=a, b=b, y_dtype=y_dtype)
    _sweep("scaled-add", run, target, output, _sizes(size=size) | _names(dtype=dtype))


@_kernel
def map(
    target: Target,
    output: Output,
    formula: Annotated[str, Argument(help="Such as 'w - 0.001 * m / sqrt(v)'.")] = "x * y + z",
    size: Elements = "1048576",
    dtype: Dtypes = "half",
) -> None:
    """An element-wise formula, in one pass."""
    _sweep(
        "map", functools.partial(bench.map, formula), target, output, _sizes(size=size) | _names(dtype=dtype)
    )


@_kernel
def cast(
    target: Target,
    output: Output,
    size: Elements = "1048576",
    source: Annotated[str, Option("--from", "--dtype", metavar="NAME[,NAME...]")] = "float",
    to: Dtypes = "half",
) -> None:
    """From one dtype to another."""
    _sweep("cast", bench.cast, target, output, _sizes(size=size) | _names(source=source, to=to))


@_kernel
def reduce(
    target: Target,
    output: Output,
    size: Annotated[str, Option(metavar="N[,N...]", help="Terms of each result.")] = "1048576",
    outer: Annotated[str, Option(metavar="N[,N...]", help="Extent before the reduced axis.")] = "1",
    inner: Annotated[str, Option(metavar="N[,N...]", help="Extent after it.")] = "1",
    op: Annotated[str, Option(help="add, square_add, maximum or minimum.")] = "add",
    dtype: Dtypes = "float",
) -> None:
    """The middle axis of [outer, size, inner]."""

    def run(outer: int, size: int, inner: int, **keywords: Any) -> bench.Result:
        return bench.reduce((outer, size, inner), [1], **keywords)

    _sweep(
        "reduce",
        run,
        target,
        output,
        _sizes(outer=outer, size=size, inner=inner) | _names(op=op, dtype=dtype),
    )


@_kernel
def exchange(
    target: Target,
    output: Output,
    pattern: Annotated[str, Option(help="p2p, broadcast, gather, scatter or all-to-all.")] = "p2p",
    tiles: Annotated[str | None, Option(metavar="N[,N...]", help="[default: those of one IPU]")] = None,
    size: Annotated[str, Option("--bytes", "--size", metavar="N[,N...]", help="Of each message.")] = "256",
) -> None:
    """Messages among the first tiles, which may reach on to further IPUs."""
    lists = _names(pattern=pattern) | _sizes(tiles=tiles or str(target.tiles)) | _sizes(bytes=size)

    def run(bytes: int, **keywords: Any) -> bench.Result:
        return bench.exchange(message_bytes=bytes, **keywords)

    _sweep("exchange", run, target, output, lists)


@_kernel
def all_reduce(
    target: Target, output: Output, size: Elements = "1048576", replicas: Sizes = "4", dtype: Dtypes = "half"
) -> None:
    """A sum over replicas of one IPU each."""
    _sweep(
        "all-reduce",
        bench.all_reduce,
        target,
        output,
        _sizes(size=size, replicas=replicas) | _names(dtype=dtype),
    )


def _sizes(**texts: str) -> dict[str, list[Any]]:
    return {name: parsed(f"--{name.replace('_', '-')}", text or " ", numbers) for name, text in texts.items()}


def _names(**texts: str) -> dict[str, list[Any]]:
    return {name: [each.strip() for each in text.split(",")] for name, text in texts.items()}


def _sweep(
    kernel: str, run: Callable[..., bench.Result], target: Target, output: Output, lists: dict[str, list[Any]]
) -> None:
    if (count := math.prod(len(each) for each in lists.values())) > _MOST_COMBINATIONS:
        raise Error(f"these lists make {count:,} combinations, and the limit is {_MOST_COMBINATIONS:,}")
    cases = [dict(zip(lists, values, strict=True)) for values in product(*lists.values())]
    with working(f"benchmarking {kernel}"):
        results = [run(**case, target=target, check=output.check) for case in cases]
    varied = [name for name, values in lists.items() if len(values) > 1]
    title = f"{kernel} on {target.name}: {_label(cases[0], [name for name in lists if name not in varied])}"
    rows = [case | result.to_dict() for case, result in zip(cases, results, strict=True)]
    if output.csv:
        flat = [_flattened(row) for row in rows]
        write_csv(output.csv, list(flat[0]), (row.values() for row in flat))
    if output.plot:
        plot({_label(case, varied): x for case, x in zip(cases, results, strict=True)}, title, output.plot)
    if output.as_json:
        print(json.dumps({"format": 1, "kernel": kernel, "target": target.name, "rows": rows}))
    else:
        print_table([title], [])
        print_results(cases, varied, results)
    raise Exit(1 if any(result.agrees is False for result in results) else 0)


def _label(case: dict[str, Any], names: list[str]) -> str:
    return " ".join(f"{name}={case[name]}" for name in names)


def _flattened(row: dict[str, Any]) -> dict[str, Any]:
    phases = {f"{phase}_cycles": count for phase, count in row["cycles"].items() if phase != "total"}
    return row | {"cycles": row["cycles"]["total"]} | phases
