import numpy as np
import pytest

from ipusim import Error, tile, tilelib
from tests.support.tiles import results_of, small_graph, stored


@pytest.mark.parametrize(
    ("window", "expected"),
    [
        ({}, [21, 32, 43]),
        ({"padding": "valid", "stride": 2}, [21, 43]),
        ({"padding": "same"}, [21, 32, 43, 4]),
        ({"padding": "same", "dilation": 2}, [20, 31, 42, 3]),
        ({"padding": 1}, [10, 21, 32, 43, 4]),
        ({"padding": [(1, -1)]}, [10, 21, 32]),
        ({"input_dilation": 2, "stride": [3]}, [1, 30]),
    ],
)
def test_the_ways_to_write_a_window(window, expected):
    g = small_graph(4)
    x, w = stored(g, np.float32([[[1, 2, 3, 4]]]), None), stored(g, np.float32([[[1, 10]]]), None)
    assert results_of(g, tilelib.conv(g, x, w, **window))[0].tolist() == [[expected]]


def test_a_pool_strides_by_its_kernel():
    g = small_graph(4)
    x = stored(g, np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4), None)
    assert results_of(g, tilelib.pool(g, x, "max", 2))[0].tolist() == [[[[5, 7], [13, 15]]]]


@pytest.mark.parametrize(
    ("window", "message"),
    [
        ({"stride": 0}, "stride must be a positive"),
        ({"stride": 1.5}, "stride must be a positive"),
        ({"dilation": (1, 1, 1)}, "or 2 of them"),
        ({"padding": "full"}, 'must be "same", "valid"'),
        ({"padding": (1, 1, 1, 1)}, "each of 2 axes"),
        ({"dilation": 9}, "larger than"),
        ({"groups": 0}, "in 0 groups"),
    ],
)
def test_a_wrong_window_is_refused(window, message):
    g = tile.Graph("gc200")
    with pytest.raises(Error, match=message):
        tilelib.conv(g, g.variable(np.float32, [1, 2, 8, 8]), g.variable(np.float32, [4, 2, 3, 3]), **window)
