"""Small tile graphs, random views of them, and the check that both engines and the profile agree."""

import math

import numpy as np

import ipusim
from ipusim import tile
from ipusim.tile import Layout


def small_graph(tiles=7, **options):
    return tile.Graph(ipusim.Target.load("gc200", tiles=tiles), **options)


def random_layout(random, shape, tiles):
    cuts = [np.unique([0, extent, *random.integers(0, extent + 1, random.integers(4))]) for extent in shape]
    inner = int(random.integers(len(shape))) if shape else None
    return Layout(cuts, random.integers(tiles, size=[len(each) - 1 for each in cuts]), inner)


def random_shape(random, size):
    """Some factorisation of `size`, with the odd extent of 1."""
    shape = []
    while size > 1 and len(shape) < 3:
        shape.append(int(random.choice([n for n in range(1, size + 1) if size % n == 0])))
        size //= shape[-1]
    return (*shape, size)


def random_slice(random, extent):
    low = int(random.integers(extent))
    kept = range(low, int(random.integers(low, extent)) + 1, int(random.choice([1, 1, 1, 2, 3])))
    kept = kept[::-1] if random.random() < 0.25 else kept
    return slice(kept.start, kept.stop if kept.stop >= 0 else None, kept.step)


def random_view(random, tensor, array, moves=3, repeats=True):
    """The same random moves on a tensor and on an array of its shape. `repeats` allows repeated elements."""
    for _ in range(moves):
        axis = int(random.integers(array.ndim))
        match random.choice(["reshape", "transpose", "slice", "swap", *["broadcast", "concat"] * repeats]):
            case "reshape":
                shape = random_shape(random, array.size)
                tensor, array = tensor.reshape(shape), array.reshape(shape)
            case "transpose":
                perm = random.permutation(array.ndim)
                tensor, array = tensor.transpose(perm), array.transpose(perm)
            case "slice":
                index = (*[slice(None)] * axis, random_slice(random, array.shape[axis]))
                tensor, array = tensor[index], array[index]
            case "swap":
                cut = int(random.integers(array.shape[axis] + 1))
                parts = [tensor.along(axis, cut, array.shape[axis]), tensor.along(axis, 0, cut)]
                tensor, array = tile.concat(parts, axis), np.roll(array, -cut, axis)
            case "broadcast" if array.ndim < 5:
                index, shape = (*[slice(None)] * axis, None), (*array.shape[:axis], 2, *array.shape[axis:])
                tensor, array = tensor[index].broadcast(shape), np.broadcast_to(array[index], shape)
            case "concat":
                tensor, array = tile.concat([tensor, tensor], axis), np.concatenate([array, array], axis)
    return tensor, array


def small_integers(random, shape, dtype=np.float32):
    """Their sums are exact in any order."""
    return random.integers(-3, 4, shape).astype(dtype)


def stored(g, array, random=None, name="x"):
    """A variable that holds `array`. Given `random`, it is scattered over the tiles; else left unmapped."""
    tensor = g.variable(array.dtype, array.shape, name, initial=array)
    if random is not None and math.prod(array.shape):
        g.set_tile_mapping(tensor, random_layout(random, array.shape, g.tile_count))
    return tensor


def results_of(g, *tensors, tolerance=0, **options):
    """What the tensors hold after the program, on which the engines, and the bytes charged, must agree."""
    for index, tensor in enumerate(tensors):
        g.append(tile.StreamOut(tensor, g.stream(f"result{index}", tensor.dtype, tensor.shape)))
    g.complete_mappings()
    whole = ipusim.Engine(g, **options).run()
    engine = ipusim.Engine(g, **options)
    tiled = engine.run(mode="tiles")
    for name, array in whole.items():
        if tolerance:
            np.testing.assert_allclose(tiled[name], array, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(tiled[name], array, strict=True)
    assert_bytes_charged(engine, ipusim.Profile.of(g))
    return list(whole.values())


def assert_bytes_charged(engine, profile):
    sent, received = engine.moved_bytes
    np.testing.assert_array_equal(sent, profile.tiles.sent_bytes)
    np.testing.assert_array_equal(received, profile.tiles.received_bytes)
