"""The Opxs of a loss in pieces. Each piece of the logits is made, used in place, and dropped."""

from collections.abc import Iterator

import numpy as np

from ipusim import tile, tilelib
from ipusim.dtypes import wide_dtype
from ipusim.ir import Node
from ipusim.ops import projected_loss as ops
from ipusim.opx.core import product
from ipusim.opx.lowering import Lowering, opx
from ipusim.opx.serial import spans, spread, summed
from ipusim.opx.training.gradients import prepared_labels
from ipusim.tile import Tensor
from ipusim.tile.tensor import Fill
from ipusim.tilelib import loss
from ipusim.tilelib.rows import as_matrix


@opx(ops.ProjectedNll)
def projected_nll(g: Lowering, node: Node, op: ops.ProjectedNll, *inputs: Tensor) -> list[Tensor]:
    w, x, bias, labels = inputs
    prepared = prepared_labels(g, op, labels.flatten(), x.dtype)
    sums = loss.no_classes(prepared, x.dtype)
    for (first, _), _, logits in _pieces(g, node, op, w, as_matrix(x), bias):
        sums = loss.with_classes(g, sums, logits, prepared, first)
    results = loss.nll_of_logits(g, sums, prepared, op.is_summed), *sums
    return [each.reshape(y.shape) for each, y in zip(results, node.outputs, strict=True)]


@opx(ops.ProjectedNllGrad)
def projected_nll_grad(g: Lowering, node: Node, op: ops.ProjectedNllGrad, *inputs: Tensor) -> list[Tensor]:
    total = None if op.updates is None else inputs[0]
    w, x, bias, labels, dloss, *rows = inputs[total is not None :]
    features, sums = as_matrix(x), loss.Sums(*map(as_matrix, rows))
    prepared = prepared_labels(g, op, labels.flatten(), x.dtype)
    slopes = loss.logits_slopes(g, sums, prepared, dloss.flatten(), x.dtype)
    of_w, of_x, of_bias = op.wanted
    classes, dws, dbiases, dx = int(not op.transposed), [], [], None

    for span, weights, d in _pieces(g, node, op, w, features, bias):
        loss.to_gradient(g, d, sums, prepared, slopes, span[0])
        if of_x:
            dx = summed(g, dx, product(g, node, d, weights.transpose(), wide_dtype(x.dtype)), node.name)
        if of_bias:
            dbiases.append(tilelib.reduce(g, d, 0, name=f"{node.name}/bias").flatten())
        if of_w:
            left, right = (d, features) if op.transposed else (features, d)
            dws.append(product(g, node, left.transpose(), right, x.dtype))
        if total is not None:
            part = spread(g, total.reshape(w.shape).along(classes, *span))
            tilelib.scaled_add_to(g, part, dws.pop(), 1.0, name=f"{node.name}/accumulate")

    gradients = [tile.concat(dws, classes) if total is None else total] if of_w else []
    if dx is not None:
        gradients.append(
            (dx if dx.dtype == x.dtype else tilelib.cast(g, dx, x.dtype, node.name)).reshape(x.shape)
        )
    return gradients + ([tile.concat(dbiases, 0)] if of_bias else [])


def _pieces(
    g: Lowering, node: Node, op: ops.ProjectedLoss, w: Tensor, x: Tensor, bias: Tensor
) -> Iterator[tuple[tuple[int, int], Tensor, Tensor]]:
    """Each span of classes, with its weights [width, classes] and its logits."""
    for span in spans(bias.size, op.pieces):
        weights = (w.transpose() if op.transposed else w).along(1, *span)
        logits = product(g, node, x, weights, x.dtype)
        if not (isinstance(bias.source, Fill) and bias.source.value == 0):
            tilelib.map_in_place(g, np.add, logits, bias.along(0, *span), name=f"{node.name}/bias")
        yield span, weights, logits
