"""The operators of torch and of Tensor: values, dtypes and gradients, against eager PyTorch.

A case is a function, whose parameters name its operands. Each table is compiled as one module.
"""

import inspect
import math

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

import ipusim
from ipusim import ops
from ipusim.compiler.modules import from_module
from tests.torch_io.eager import SMALL_CHIP, Function

INF, NAN = math.inf, math.nan


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape) + shape[0]))


OPERANDS = {
    "x": noise(3, 4),
    "y": noise(4, 3).T.contiguous(),
    "v": noise(4),
    "cube": noise(2, 3, 4),
    "square": noise(2, 4, 4),
    "one": torch.tensor(0.7),
    "none": torch.zeros(0, 4),
    "ties": torch.tensor([[0.0, 2, 2, -1], [0, 0, 0, 0], [6, 1, -1, -1]]),
    "wild": torch.tensor([[1.0, NAN, 3, NAN], [INF, -INF, 0, 1], [-INF, -INF, -INF, -INF]]),
    "nodes": torch.tensor([[0.0, 2, 1], [1, 0, -1], [3, 0, 0], [2, 2, 5]]),
    "edges": torch.tensor([[0.0, 1, 2], [0, 1, -3], [3, -1, 0], [-2, 1, 2], [1, 4, 0]]),
    "ends": torch.tensor([0, 0, 2, 0, 3]),
    "i": torch.tensor([[2, 0, 0, 1], [1, 1, 2, 0]]),
    "n": torch.tensor([[7, -7, 0, 3], [-1, 2, 5, -6], [1, 1, 4, 9]]),
    "two": torch.tensor(2),
    "big": torch.tensor([2**53 + 1, -(2**40) - 1]),
    "byte": torch.tensor([0, 3, 200, 255], dtype=torch.uint8),
    "m": torch.tensor([[1, 0, 0, 1], [0, 0, 0, 0], [1, 1, 1, 0]]).bool(),
    "halves": torch.tensor([1e-3, 0.25, -3e-2, 0.5]).half(),
    "brain": noise(4).bfloat16(),
    "doubles": noise(4).double() / 3,
}


def written(x, where, new):
    x = x.clone()
    x[where] = new
    return x


def along_features(ends):
    return ends.view(-1, 1).expand(-1, 3)


def reductions_of(scatter):
    kinds = ("sum", "mean", "amax", "amin", "prod")
    return [scatter(kind, include_self=included) for kind in kinds for included in (True, False)]


INDEXING = {
    "scatter_reduce by rows": lambda nodes, ends, edges: reductions_of(
        lambda kind, **options: nodes.scatter_reduce(0, along_features(ends), edges, kind, **options)
    ),
    "scatter_reduce by elements": lambda ties, i: reductions_of(
        lambda kind, **options: ties.scatter_reduce(1, i, ties.flip(1)[:2], kind, **options)
    ),
    "scatter_reduce of integers": lambda n, i: reductions_of(
        lambda kind, **options: n.scatter_reduce(0, i, -n, kind, **options)
    ),
    "index_reduce": lambda nodes, ends, edges: nodes.index_reduce(0, ends, edges, "amax", include_self=False),
    "scatter_add": lambda nodes, ends, edges: nodes.scatter_add(0, ends[:, None].repeat(1, 3), edges),
    "scatter_add of bools": lambda m, i: m.scatter_add(0, i, ~m),
    "scatter of a number": lambda x, i: x.scatter(1, i, 2.5),
    "scatter without axes": lambda one, two: one.scatter_add(0, two - 2, one * 3),
    "gather by rows": lambda nodes, ends: nodes.gather(0, along_features(ends)),
    "gather by rows of a batch": lambda cube, i: cube.gather(1, i[..., None].expand(2, 4, 4)),
    "gather of fewer features": lambda x, i: x.gather(0, i[0, :, None].expand(4, 2)),
    "gather by a reshaped expansion": lambda x, i: x.gather(1, i[0, :3].expand(4, 3).reshape(3, 4)),
    "index_add": lambda nodes, ends, edges: nodes.index_add(0, ends, edges, alpha=2),
    "an index_copy": lambda cube, i: cube.index_copy(2, i[0, :2], cube[..., 2:] * 2),
    "index_fill at a repeated index": lambda x, i, one: x.index_fill(1, i[0], one),
    "index_put that accumulates": lambda x, i, v: x.index_put((i[0], i[1]), v, accumulate=True),
    "index_put after a slice": lambda cube, i, v: written(cube, np.s_[:, i[0, :2], -i[1, 1:3]], v[:2]),
    "index_put around a slice": lambda cube, i, v: written(cube, np.s_[i[1, 3:], :, i[0, :2]], v[:3]),
    "a number at a mask": lambda x, m, one: (written(x, m, 3), written(x, m, one)),
    "rows at a mask": lambda x, m, v: (written(x, m[:, 0], v), written(x, np.s_[:, m[0]], x[:, :2] * 2)),
    "elements at a mask": lambda x, m, y: (written(x, m, y.flatten()[:5]), x.masked_scatter(m, y)),
    "advanced indexing": lambda cube, i: (cube[:, i], cube[i % 2, :, i], cube[..., None, -i[0]]),
    "put and take": lambda x, i, v, two: (x.put(i[0], v, accumulate=True), x.take(i), x.take(two)),
    "writes to slices": lambda x, v: [written(x, at, v[0]) for at in np.s_[1, -1:, 1:1, ::2, (0, -2)]],
    "a write to a strided slice": lambda x, y: written(x, np.s_[1:, 1::2], y[:2, :2]),
}

TABLES = {"indexing": INDEXING}


class Cases(torch.nn.Module):
    """Each case has operands of its own. Those in float are parameters, and the others inputs."""

    def __init__(self, table):
        super().__init__()
        self.table, self.own = table, torch.nn.ModuleDict()
        for case, f in table.items():
            self.own[case] = torch.nn.ParameterDict(
                {x: OPERANDS[x].clone() for x in names(f) if is_trained(x)}
            )

    def forward(self, given):
        results = {"loss": 0}
        for case, f in self.table.items():
            ys = f(*(self.own[case][name] if is_trained(name) else given[name] for name in names(f)))
            for index, y in enumerate(pytree.tree_leaves(ys)):
                results[f"{case}/{index}"] = y
                if y.requires_grad:
                    weights = np.cos(np.arange(y.numel(), dtype=np.float32) + index).reshape(y.shape)
                    results["loss"] += (y * torch.from_numpy(weights)).sum().float()
        return results


def names(function):
    return list(inspect.signature(function).parameters)


def is_trained(name):
    return OPERANDS[name].dtype == torch.float32 and name != "wild"


@pytest.mark.filterwarnings("ignore:index_reduce", "ignore:.*does not fit the int32")
@pytest.mark.parametrize("table", TABLES)
def test_values_and_gradients(table):
    """A step that subtracts the gradient shows it in the parameters."""
    module, given = Cases(TABLES[table]), {name: x for name, x in OPERANDS.items() if not is_trained(name)}
    options = {"loss": "loss", "optimizer": ipusim.optim.SGD(lr=1.0), "target": SMALL_CHIP}
    trainer = ipusim.compile(module, inputs={"given": given}, **options)
    ours = trainer.run({"given": given}) | trainer.weights()
    theirs = module(given)
    theirs.pop("loss").backward()
    theirs |= {name: x if x.grad is None else x - x.grad for name, x in module.named_parameters()}
    assert not [f"{name}: {ours[name]} for {y}" for name, y in theirs.items() if not agree(ours[name], y)]


def agree(ours, theirs):
    if (ours.shape, f"torch.{ours.dtype.name}") != (theirs.shape, str(theirs.dtype)):
        return False
    if not (tolerance := TOLERANCES.get(theirs.dtype)):
        return ours.tolist() == theirs.tolist()
    return np.allclose(
        ours.astype(float), theirs.detach().double().numpy(), tolerance, tolerance, equal_nan=True
    )


TOLERANCES = {torch.bfloat16: 1e-2, torch.half: 2e-3, torch.float: 1e-5, torch.double: 1e-12}


def kinds_of_op(function, *operands):
    graph = from_module(Function(lambda _, *xs: function(*xs)), tuple(map(OPERANDS.get, operands))).graph
    return {type(node.op) for node in graph}


def test_an_index_expanded_along_features_addresses_whole_rows():
    def passed(nodes, ends):
        index = along_features(ends)
        return nodes.scatter_reduce(0, index, nodes.gather(0, index), "amax")

    kinds = kinds_of_op(passed, "nodes", "ends")
    assert {ops.Gather, ops.Scatter} <= kinds
    assert not {ops.GatherInRows, ops.ScatterInRows} & kinds


def test_a_write_to_a_static_slice_is_made_of_views():
    assert all(
        kind.is_view for kind in kinds_of_op(lambda x, y: written(x, np.s_[1, ::2], y[0, :2]), "x", "y")
    )
