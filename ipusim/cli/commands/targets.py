"""`ipusim targets`."""

import sys

import click

from ipusim.cli.terminal import print_table
from ipusim.dtypes import FLOAT, HALF
from ipusim.target import Target, builtin_names
from ipusim.tilelib.conv_cycles import Arithmetic


@click.command
@click.argument("name", required=False)
def command(name: str | None) -> None:
    """List the chips, or print one as TOML.

    NAME is a chip or a TOML file.
    """
    if name:
        sys.stdout.buffer.write(Target.load(name).to_toml().encode())  # TOML is UTF-8 in any locale
        return
    rows = []
    for target in map(Target.load, builtin_names()):
        peaks = (
            2 * Arithmetic(target, x, x).peak_macs * target.tiles * target.clock_hz for x in (HALF, FLOAT)
        )
        sizes = f"{target.tiles:,}", f"{target.tile_bytes / 1024:g}", f"{target.clock_hz / 1e9:g}"
        rows.append([target.name, *sizes, *(f"{peak / 1e12:.0f}" for peak in peaks)])
    print_table(["name", ">tiles", ">KiB a tile", ">GHz", ">half TFLOP/s", ">float TFLOP/s"], rows)
