"""Host I/O that overlaps the computation, and inputs that travel as bytes."""

import numpy as np
import pytest

import ipusim
from tests.support.tiles import assert_bytes_charged

CHIP = ipusim.Target.load("gc200", tiles=16)


def compiled(batch=4, **options):
    return ipusim.compile("example:mlp", dims={"batch": batch}, **{"target": CHIP} | options)


@pytest.mark.parametrize("options", [{}, {"ipus": 2, "pipeline": True}])
def test_io_tiles_change_no_value_and_only_hold_the_streams(options):
    model = compiled(iterations=3, io_tiles=2, **options)
    inputs = model.sample_inputs()
    expected = compiled(iterations=3).run(inputs)["logits"]
    for mode in ("buffers", "tiles"):
        np.testing.assert_allclose(model.run(inputs, mode=mode)["logits"], expected, atol=1e-4)
    assert_bytes_charged(model._engine, model.profile())
    tiles = model.profile().tiles
    assert not tiles.compute_cycles[:, 14:].any() and tiles.compute_cycles[0, :14].all()
    assert tiles.sent_bytes[0, 14:].sum() == 3 * 4 * 784 * 4


def period(**options):
    one, many = (compiled(batch=16, iterations=n, **options).profile().cycles for n in (1, 101))
    return one, (many.total - one.total) / 100


def test_the_slower_of_the_host_and_the_tiles_sets_the_period():
    for rate, host_bound in ((1e10, False), (1e8, True)):
        chip = ipusim.Target.load(CHIP, host_bytes_per_second=rate)
        one, overlapped = period(target=chip, io_tiles=2)
        computing = one.total - one.host
        assert (one.host > computing) == host_bound
        assert overlapped == pytest.approx(max(one.host, computing), rel=0.01)
        one, plain = period(target=chip)
        assert plain == one.total


@pytest.mark.parametrize("count", [-1, 16, 2.5])
def test_io_tiles_must_leave_a_tile_to_compute(count):
    with pytest.raises(ipusim.Error, match="io_tiles"):
        compiled(io_tiles=count)


def test_a_uint8_input_is_cast_on_the_device_and_takes_a_quarter_of_the_time():
    pixels = np.random.default_rng(0).integers(256, size=(4, 784), dtype=np.uint8)
    model = compiled(uint8_inputs=["x"])
    assert model.inputs["x"].dtype == model.sample_inputs()["x"].dtype == np.uint8
    np.testing.assert_array_equal(model.run({"x": pixels})["logits"], compiled().run({"x": pixels})["logits"])
    narrow, wide = (
        compiled(batch=8192, target="c600", uint8_inputs=names).profile() for names in (["x"], [])
    )
    assert narrow.cycles.host == pytest.approx(wide.cycles.host / 4, rel=0.1)
    with pytest.raises(ipusim.Error, match="cannot hold"):
        model.run({"x": pixels / 2})
    with pytest.raises(ipusim.Error, match="unknown input"):
        compiled(uint8_inputs=["image"])
