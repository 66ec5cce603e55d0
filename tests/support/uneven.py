"""Small models whose layers differ, and exhaustive search over their set-ups."""

from contextlib import suppress
from itertools import combinations, product

import numpy as np

import ipusim
from tests.support.networks import Net
from tests.support.onnx_models import parse


def uneven(widths, rows=32, tied=False):
    """x -> l0 -> l0_out -> l1 -> ..., each layer from one width to the next."""
    net = Net(rows, widths[0])
    x = net.input()
    for index, width in enumerate(widths[1:]):
        x = net.layer(f"l{index}", x, net.weight(f"w{index}", widths[index], width))
    if tied:
        x = net.layer("back", x, net.weight("w_back", widths[-1], widths[1]))
        x = net.layer("last", x, net("Transpose", "wt", "w0"))
    return net.model(x)


def normalised():
    """A layer and a batch norm in training mode. Its batch is the dimension `rows`."""
    body = "h = MatMul(x, w) y, m, v = BatchNormalization<training_mode=1>(h, scale, bias, mean, variance)"
    stored = {name: np.ones(64, np.float32) for name in ("scale", "bias", "mean", "variance")}
    return parse(f"(float[rows, 64] x) => (y) {{ {body} }}", w=np.eye(64, dtype=np.float32), **stored)


def random_case(seed):
    """A model and its options, on tiles too small for the fastest set-up."""
    random = np.random.default_rng(seed)
    widths = [int(each) for each in random.choice([16, 32, 64, 128, 256], 6)]
    model = uneven(widths, rows=int(random.choice([16, 64, 128])))
    options = {"ipus": 2 + seed % 2, "loss": ipusim.MeanSquaredError(), "accumulation": 16}
    options["optimizer"] = ipusim.optim.Adam() if seed % 3 else ipusim.optim.SGD()
    roomy = ipusim.Target.load("gc200", tiles=8, tile_bytes=2**30)
    needed = ipusim.compile(model, target=roomy, pipeline=True, **options).profile().peak_bytes.max()
    target = ipusim.Target.load(roomy, tile_bytes=int(needed * random.uniform(0.6, 1)))
    return model, options | {"target": target}


def fewest_cycles(model, options, **choices):
    """Among those that fit, of every split and every combination of the choices."""
    names, found = [node.name for node in model.graph.node[1:]], []
    for split, values in product(combinations(names, options["ipus"] - 1), product(*choices.values())):
        with suppress(ipusim.Error):
            chosen = dict(zip(choices, values, strict=True))
            profile = ipusim.compile(model, **options, **chosen, split=split).profile()
            found += [profile.cycles.total] * profile.fits
    return min(found)
