import math
from pathlib import Path

import pytest

from ipusim.explore.sweep import sweep
from ipusim.explore.sweep.grid import Grid, axis_of
from ipusim.explore.sweep.plot import draw
from ipusim.explore.sweep.point import Result


def test_lines_show_the_rows_in_their_units():
    grid = Grid([axis_of("precision", ["float", "half"], ()), axis_of("tiles", [64, 4, 16], ())], dict)
    results = {
        (precision, tiles): Result(tiles > 4, 1, 0.064 / tiles, 2048 * tiles, "host", tile_bytes=10240)
        for precision, tiles in grid.points
    }
    results["half", 16] = Result.failure("no")
    figure = draw("model", grid, results)
    time, _, memory = figure.axes
    assert (time.get_xlabel(), time.get_ylabel()) == ("tiles", "time of one run (ms)")
    assert time.lines[0].get_xydata().ravel() == pytest.approx([4, 16, 16, 4, 64, 1])
    assert time.lines[1].get_xydata().tolist() == [[4, 16]]  # hollow
    assert math.isnan(time.lines[2].get_ydata()[1])
    assert list(memory.lines[0].get_ydata()) == [8, 32, 128] and memory.lines[-1].get_ydata()[0] == 10
    keys = [each.get_text() for each in figure.legends[0].texts]
    assert keys == ["precision=float", "precision=half", "does not fit", "memory of a tile"]
    assert figure.get_suptitle() == "model (1 of 6 points failed)"


def test_it_is_written_beside_the_table_and_replaced(model):
    for anchors in (["h"], ["h", r"$\notmaths$"]):
        sweep(model, {"anchors": anchors, "tiles": [8]}, dims={"batch": 1}, output="out.csv")
    assert Path("out.png").read_bytes().startswith(b"\x89PNG")
