import numpy as np
import pytest

from ipusim.errors import Error
from ipusim.kernels.indexing import bind_slot_copy


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
@pytest.mark.parametrize("shape", [(), (2, 5)])
def test_the_count_chooses_a_slot_at_each_launch(dtype, shape):
    ring = np.random.default_rng(0).standard_normal((*shape[::-1], 7)).T
    x, count, expected = np.empty(shape), np.zeros((), dtype), ring.copy()
    read, write = (bind_slot_copy(x, ring, count, into_ring) for into_ring in (False, True))
    for value in (0, 6, 9, np.iinfo(dtype).max, np.iinfo(dtype).min + 1):
        count[...] = value
        read(0)
        np.testing.assert_array_equal(x, expected[value % 7])
        x += 1
        expected[value % 7] += 1
        write(0)
        np.testing.assert_array_equal(ring, expected)


@pytest.mark.parametrize(
    ("ring", "count"), [((0, 2), np.int32(0)), ((3, 4), np.int32(0)), ((3, 2), 0.0), ((3, 2), np.int8(0))]
)
def test_a_ring_or_a_count_of_the_wrong_kind_is_refused(ring, count):
    with pytest.raises(Error, match="slot"):
        bind_slot_copy(np.zeros(2), np.zeros(ring), np.array(count), True)
