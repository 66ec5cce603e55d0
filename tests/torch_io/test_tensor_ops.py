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
    "take": lambda x, i, two: (x.take(i), x.take(two)),
    "writes to slices": lambda x, v: [written(x, at, v[0]) for at in np.s_[1, -1:, 1:1, ::2, (0, -2)]],
    "writes at a position without axes": lambda cube, two, v: (
        written(cube, np.s_[:, two], v),
        written(cube, np.s_[1, ..., -two], 5),
        written(cube, np.s_[None, two - 1, 1:, two], v[None, None, :2]),
    ),
    "a write to a strided slice": lambda x, y: written(x, np.s_[1:, 1::2], y[:2, :2]),
}

ARITHMETIC = {
    "alpha": lambda x, y, n: (x.add(y, alpha=0.3), x.sub(2, alpha=3), torch.rsub(n, n.flip(0), alpha=2)),
    "promotion": lambda n, byte, one, halves: (
        n / 2,
        n * 0.5,
        -byte + 10,
        byte + n,
        halves * one,
        byte == -1,
    ),
    "choices that promote": lambda m, n, x, doubles, byte: (
        torch.where(m, n, x),
        torch.where(m, n, 0.5),
        torch.where(m, doubles, 0.1),
        doubles.masked_fill(m[0], 0.1),
        byte < 300,
    ),
    "bools": lambda m, x: (m + m[0], m * m[2], m < m[0], m * x, m.logical_xor(x), ~m | True),
    "numbers in double": lambda doubles: (
        doubles.add(0.1, alpha=0.1),
        doubles.clamp(-0.1, 0.1),
        0.1**doubles,
    ),
    "numbers beyond half": lambda halves: (halves * 1e5, halves / 1e-5 * 1e-2, halves * 1e4 * 1e-8 * 1e4),
    "infinities in half": lambda halves, m: halves.masked_fill(m[0], -INF).softmax(0),
    "bfloat16": lambda brain, halves: (brain * 3 + 1, brain.exp().sum(), brain + halves),
    "rounded division": lambda n, big, x, y: [
        torch.div(a, b, rounding_mode=mode)
        for a, b in ((n, -2), (big, 3), (x, y))
        for mode in ("floor", "trunc")
    ],
    "floor division that a quotient misses": lambda v: (v.detach() * 0 + 1) // 0.1,
    "remainders": lambda n, x, y: (n % -3, n.fmod(3), x % y, x.fmod(y), 20 % (n + 10)),
    "shifts": lambda n, i: (n >> 1, n << i[0], n & 6),
    "rounding": lambda n, x, ties: (n.floor(), n.round(), (ties / 4).round(), x.trunc(), x.round(decimals=1)),
    "powers": lambda ties, n, y: (ties**2, ties**0, ties.abs() ** y.abs().add(1), n**2, 2**y, n.abs() ** 0.5),
    "ties of maximum": lambda ties, one: (ties.maximum(ties.flip(1) * 2), ties.minimum(one - one.detach())),
    "bounds of clamp": lambda ties, n: (ties.clamp(0, 6), ties.clamp(2, 1), ties.clamp_min(0), n.clamp(0.5)),
    "tensors that bound": lambda ties, nodes: ties.clamp(nodes.T, nodes.T.flip(0)),
    "kinks at zero": lambda ties: (ties.abs(), ties.sign(), ties.sinc(), ties.copysign(-ties)),
    "xlogy at zero": lambda ties, y: (ties.xlogy(y.abs()), torch.special.xlog1py(ties, y.abs())),
    "logit": lambda ties: (ties / 4).logit(0.1),
    "near zero": lambda x: ((x * 1e-9).expm1() * 1e9, (x * 1e-9).log1p() * 1e9),
    "whole logarithms": lambda v: ((2.0 ** torch.arange(64)).log2().floor(), v.abs().log2(), v.abs().log10()),
    "angles": lambda n, wild: (n.angle(), wild.angle()),
    "atan2": lambda ties, nodes: ties.atan2(nodes.T),
    "the root of a sum of zeros": lambda ties: ties.square().sum(1).sqrt(),
    "not numbers": lambda wild, x, n: (
        wild.fmax(x),
        wild.fmin(x),
        wild.nan_to_num(),
        wild.sign(),
        n.isnan(),
        n.isinf(),
    ),
    "large doubles": lambda doubles: (doubles * 1e300).isinf(),
    "signs": lambda ties: (-ties).signbit(),
    "error functions": lambda x: (x.mul(4).erfc().log(), torch.special.log_ndtr(x * 9), x.tanh().erfinv()),
    "gamma functions": lambda x: ((x * 3).lgamma(), x.digamma()),
    "special functions in double": lambda doubles: [
        f(doubles.abs()) for f in (torch.erfinv, torch.special.ndtri, torch.lgamma, torch.digamma)
    ],
    "item": lambda x, two, one: (
        x * two.item(),
        x + one.item() / 2,
        x.clamp(max=one.item()),
        x[two.item() - 1],
    ),
    "arithmetic on items": lambda x, two, one: (
        x.new_full((2,), -two.item() // 3 + two.item() ** 2 % 3),
        torch.scalar_tensor(math.floor(one.item() * 5)),
        x > one.item(),
        x.index_fill(0, two[None], one.item()),
    ),
}

REDUCTIONS = {
    "dtype": lambda x, m, halves: (
        x.detach().sum(dtype=torch.int32),
        m.sum(0),
        (halves + 6e4).sum(dtype=torch.float),
    ),
    "more dtype": lambda n, byte, m: (
        n.mean(1, dtype=torch.double),
        byte.cumsum(0),
        m.sum(0, dtype=torch.bool),
    ),
    "no dims": lambda x, m: (x.sum([]), x.amax([]), x.mean(None, True), m.any([]), m.all([]), m.all((0, 1))),
    "no axes": lambda one: (
        one.sum(0),
        one.amin(-1),
        one.max(0),
        one.cumsum(0),
        one.sort(),
        one.logsumexp(0),
    ),
    "no elements": lambda none: (none.sum(0), none.prod(0), none.any(0), none.amax(1), none.T @ none),
    "ties": lambda ties: (ties.amax(1), ties.max(), ties.max(1), ties.min(0, True), ties.aminmax(dim=1)[0]),
    "NaN is the extreme": lambda wild: (wild.max(1), wild.argmin(1), wild.argmax(), wild.cummax(1)),
    "products with zeros": lambda ties: (ties.prod(1), ties.prod(), ties.cumprod(1)),
    "variance": lambda x: (
        x.var(),
        x.var(1, correction=0),
        torch.std_mean(x, 0, correction=1.5, keepdim=True),
    ),
    "a deviation of zero": lambda ties: ties.std(1),
    "norms at zero": lambda ties: [ties.norm(p, 1) for p in (0, 0.5, 1, 2, 3, INF, -INF)],
    "logsumexp": lambda x, wild: (x.logsumexp(1), wild.logsumexp(1), (x * 200).logcumsumexp(1)),
    "running extremes": lambda ties: (ties.cummax(1), ties.cummin(0)),
    "sorting": lambda x, ties: (x.topk(2, 0, largest=False), ties.sort(stable=True, descending=True)),
    "sorting bools": lambda m: m.sort(stable=True),
    "medians": lambda ties, x, wild: (ties.median(), x.median(1), wild.median(1)[0]),
    "ranks": lambda x, ties: (x.kthvalue(2, 1), x.quantile(0.3, 1)),
    "searching": lambda x, ties, n: (
        torch.searchsorted(ties.sort()[0], ties, side="right"),
        torch.bucketize(x, torch.tensor([-1, 0, 0.5])),
        torch.isin(n, torch.arange(40)),
    ),
}

SHAPES = {
    "diagonals": lambda cube, wild, v: (cube.diagonal(-1, 2, 1), wild.diagonal(), v.diag_embed(1)),
    "a write to a diagonal": lambda x, v: x.diagonal_scatter(v[:3], 1),
    "unfold": lambda cube: (cube.unfold(2, 2, 1), cube.unfold(2, 2, 2), cube.unfold(1, 3, 1)),
    "as_strided": lambda x: x.as_strided((2, 3), (1, 2), 1),
    "rearranging": lambda x, one: (
        x.roll((1, -2), (0, 1)),
        x.flip(0, 1),
        x.rot90(),
        x.tril(-1),
        one.permute(()),
    ),
    "repeating": lambda x, i: (x.repeat_interleave(2, 1), x.repeat_interleave(i[0], 1, output_size=3)),
    "pieces": lambda x, v: (x.chunk(3, 1), x.split([1, 0, 2]), torch.meshgrid(v, x[0], indexing="xy")),
    "rolls": lambda x: (x.roll(7), x.roll(-9, 1), x.roll(3, 0)),
    "joins that promote": lambda x, n, m: (torch.stack([n, x, m], -1), torch.cat([n, m])),
    "bits": lambda x: x.detach().view(torch.int32),
    "ranges": lambda: (
        torch.arange(0, 1, 0.1, dtype=torch.double),
        torch.arange(2**53, 2**53 + 3),
        torch.linspace(0, 1, 7, dtype=torch.double),
        torch.linspace(4.3, 1, 9, dtype=torch.int64),
        torch.logspace(0, 2, 3),
    ),
    "fills": lambda doubles, n: (torch.full_like(doubles, 0.1), n.new_full((2,), 2**53 + 1), torch.eye(2, 3)),
    "one_hot": lambda i: torch.nn.functional.one_hot(i, 4),
    "windows": lambda: (torch.hamming_window(5), torch.blackman_window(4, False), torch.hann_window(4)),
    "products": lambda cube, x, v: (cube @ v, torch.einsum("bij,ij->bi", cube, x), v.outer(v), v.dot(v)),
    "products with a sum": lambda wild, x, square: (
        wild.addmm(x, square[0], beta=0, alpha=2),
        wild.addbmm(x.expand(2, 3, 4), square, beta=0),
    ),
    "distances": lambda x, y: (torch.cdist(x, x), torch.cdist(x, y, p=1), torch.pdist(x)),
    "elimination": lambda square, v: (square.inverse(), torch.linalg.solve(square, v), square.slogdet()),
    "determinant": lambda square: square[:, :3, :3].det(),
    "triangular": lambda square, x: (
        torch.linalg.cholesky(square[0] @ square[0].T + torch.eye(4)),
        torch.linalg.solve_triangular(square[1] + 3, x, upper=True, left=False),
    ),
}

TABLES = {"indexing": INDEXING, "arithmetic": ARITHMETIC, "reductions": REDUCTIONS, "shapes": SHAPES}


class Cases(torch.nn.Module):
    """Each case has operands of its own. Those in float are parameters, and the others inputs."""

    def __init__(self, table):
        super().__init__()
        self.table, self.own = table, torch.nn.ModuleDict()
        for case, f in table.items():
            self.own[f"{case}:"] = torch.nn.ParameterDict(
                {x: OPERANDS[x].clone() for x in names(f) if is_trained(x)}
            )

    def forward(self, given):
        results = {"loss": 0}
        for case, f in self.table.items():
            ys = f(*(self.own[f"{case}:"][name] if is_trained(name) else given[name] for name in names(f)))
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
    wrong = [f"{name}: {ours[name]} for {y}" for name, y in theirs.items() if not agree(ours[name], y)]
    assert not wrong, "\n".join(wrong)


def agree(ours, theirs):
    if (ours.shape, f"torch.{ours.dtype.name}") != (theirs.shape, str(theirs.dtype)):
        return False
    if not (tolerance := TOLERANCES.get(theirs.dtype)):
        return ours.tolist() == theirs.tolist()
    return np.allclose(
        ours.astype(float), theirs.detach().double().numpy(), tolerance, tolerance, equal_nan=True
    )


TOLERANCES = {torch.bfloat16: 1e-2, torch.half: 2e-3, torch.float: 1e-4, torch.double: 1e-12}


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


def run_of(function, *inputs):
    compiled = ipusim.compile(Function(lambda _, *xs: function(*xs)), inputs=inputs, target=SMALL_CHIP)
    return lambda: compiled.run(dict(zip(compiled.inputs, inputs, strict=True)))


def draws(x):
    weights = torch.tensor([0.0, 1, 2, 5])
    return {
        "rand": torch.rand(x.shape),
        "rand_like": torch.rand_like(x),
        "rand in bfloat16": torch.rand_like(x, dtype=torch.bfloat16).float(),
        "randn": torch.randn(x.shape),
        "randn_like": torch.randn_like(x),
        "uniform_": x.clone().uniform_(-2, 5),
        "normal_": x.clone().normal_(3, 2),
        "normal": torch.normal(x + 1, 3.0),
        "normal of numbers": torch.normal(1, 3, x.shape),
        "bernoulli": torch.bernoulli(x + 0.2),
        "bernoulli_": x.clone().bernoulli_(0.7),
        "randint": torch.randint(-3, 4, x.shape),
        "randint_like": torch.randint_like(x, 5),
        "odd ones of a wide range": torch.randint(2**30, x.shape) % 4,
        "random_": x.clone().random_(2, 6),
        "exponential_": x.clone().exponential_(2),
        "geometric_": x.clone().geometric_(0.3),
        "cauchy_": x.clone().cauchy_(1, 2),
        "log_normal_": x.clone().log_normal_(0, 0.5),
        "randperm": torch.randperm(len(x)),
        "multinomial": weights.multinomial(len(x), replacement=True),
        "multinomial without replacement": weights.expand(len(x), 4).multinomial(2)[:, 1],
    }


def test_random_numbers_have_their_distributions_and_are_independent():
    x = torch.zeros(4000)
    run = run_of(draws, x)
    first, second = run(), run()
    torch.manual_seed(0)
    for name, theirs in draws(x).items():
        assert f"torch.{first[name].dtype}" == str(theirs.dtype), name
        points = np.concatenate([first[name], theirs])
        ours_below, theirs_below = (np.searchsorted(np.sort(y), points) for y in (first[name], theirs))
        assert np.abs(ours_below - theirs_below).max() < 0.05 * len(x), name  # Kolmogorov and Smirnov's test
    assert first["rand in bfloat16"].max() < 1
    correlations = np.corrcoef([np.tanh(y - np.median(y)) for y in (*first.values(), *second.values())])
    assert np.abs(correlations - np.eye(len(correlations))).max() < 0.08


def test_no_gradient_passes_a_draw_from_a_normal_distribution():
    module = Function(lambda m, x: (torch.normal(m.mean, m.mean.exp()) + m.other * x).sum())
    module.mean, module.other = (torch.nn.Parameter(torch.ones(4)) for _ in range(2))
    options = {"loss": "output", "optimizer": ipusim.optim.SGD(lr=1.0), "target": SMALL_CHIP}
    trainer = ipusim.compile(module, inputs=(torch.ones(4),), **options)
    trainer.run(dict.fromkeys(trainer.inputs, torch.ones(4)))
    assert {name: x.tolist() for name, x in trainer.weights().items()} == {"mean": [1] * 4, "other": [0] * 4}


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[x > 0], "index.*depends on data"),
        (lambda x: x.narrow(1, x.argmax(), 2), "Python reads a tensor's value"),
        (lambda x: x.nonzero(), "nonzero.*depends on data"),
        (lambda x: torch.fft.rfft(x).abs(), "fft_rfft.*complex64"),
        (lambda x: torch.linalg.svdvals(x), "svd.*not supported"),
        (lambda x: x.T.as_strided((2,), (1,)), "as_strided of a view"),
        (lambda x: written(x, (x[:, 0] > 0, x[0].long()[:1]), 0), "a mask beside other index tensors"),
        (lambda x: x + torch.rand(4, generator=torch.Generator()), "torch.Generator.*seed"),
    ],
)
def test_what_is_refused_is_named(function, message):
    with pytest.raises(ipusim.Error, match=message):
        run_of(function, OPERANDS["x"])
