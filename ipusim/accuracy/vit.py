"""The vision transformer whose compiled size was published, with attention pooling as its head.

The real program spends 3.4 million cycles in one strided copy that ours does not make, which is much of the
error in its time.
"""

from typing import NamedTuple

from ipusim import ops
from ipusim.dtypes import F143, FLOAT, HALF
from ipusim.errors import Error
from ipusim.examples.layers import Example, Layers
from ipusim.examples.transformers import Config, attention, feed_forward
from ipusim.ir import Builder, Data, Graph, Role
from ipusim.passes.prune import prune

_EPSILON = 1e-6


class Sizes(NamedTuple):
    image: tuple[int, ...]  # batch, channels, height, width
    patch: int
    width: int
    heads: int
    layers: int
    mlp_width: int


def vit(sizes: Sizes) -> Example:
    if len(sizes.image) != 4 or sizes.width % sizes.heads or sizes.patch < 1:
        raise Error(f"there is no ViT of {sizes}")
    net, (batch, channels, _, _), width = Layers(training=False), sizes.image, sizes.width
    config = Config(sizes.layers, width, sizes.heads, 0, 0, _EPSILON, joins_projections=True)
    image = net.input("image", FLOAT, sizes.image, lambda random: random.standard_normal(sizes.image))

    patches, square = net / "patches", (sizes.patch, sizes.patch)
    x = patches(
        ops.Conv(square, (1, 1), ((0, 0),) * 2),
        image,
        patches.weight("weight", (width, channels, *square), 0.02),
    )
    x = patches(ops.Transpose((0, 2, 1)), patches(ops.Reshape((batch, width, x.shape[2] * x.shape[3])), x))
    x = patches(ops.Add(), x, patches.weight("positions", x.shape[1:], 0.02))
    for index in range(sizes.layers):
        mixing, mlp = (net / f"layer{index}" / part for part in ("attention", "mlp"))
        normal = (mixing / "norm").layer_norm(x, _EPSILON)
        x = mixing(ops.Add(), attention(mixing, normal, normal, None, config), x)
        x = mlp(ops.Add(), feed_forward(mlp, (mlp / "norm").layer_norm(x, _EPSILON), sizes.mlp_width), x)

    head = net / "head"
    probe = head(ops.Broadcast((batch, 1, width)), head.weight("probe", (1, 1, width), 0.02))
    x = attention(head / "attention", probe, (net / "norm").layer_norm(x, _EPSILON), None, config)
    mixed = feed_forward(head / "mlp", (head / "norm").layer_norm(x, _EPSILON), sizes.mlp_width)
    return net.returning(pooled=head(ops.Add(), mixed, x))


def store_weights_in_fp8(graph: Graph) -> None:
    """Each matmul widens its weights to half just before it reads them."""
    for node in list(graph):
        if isinstance(node.op, ops.MatMul) and (w := node.inputs[1]).role is Role.CONSTANT and w.data:
            narrow = Data(lambda array: array.astype(F143), w.data)
            stored = graph.add_value(f"{w.name}/fp8", w.type.with_dtype(F143), Role.CONSTANT, narrow)
            graph.set_input(node, 1, Builder(graph).like(node)(ops.Cast(HALF), stored))
    prune(graph)
