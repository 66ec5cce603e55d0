"""Products, distances, and the factorisations that unroll into one step for each row.

Where PyTorch would raise, for a matrix that is singular or not positive definite, the result is not finite.
"""

from typing import Any

import torch
from torch import Tensor

from ipusim.onnx_io.limits import check_nodes
from ipusim.torch_io.registry import aten, decomposes

_NODES_A_ROW = 40


@decomposes(aten.addbmm)
def add_products(x: Tensor, left: Tensor, right: Tensor, *, beta: float, alpha: float) -> Tensor:
    """The translation reads x when beta is 0."""
    return torch.addmm(x, left.transpose(0, 1).flatten(1), right.flatten(0, 1), beta=beta, alpha=alpha)


@decomposes(aten._cdist_forward)
def distances(x: Tensor, y: Tensor, p: float, mode: int | None) -> Any:
    return torch.linalg.vector_norm(x.unsqueeze(-2) - y.unsqueeze(-3), p, -1)


@decomposes(aten._euclidean_dist)
def distances_by_product(x: Tensor, y: Tensor) -> Tensor:
    """The decomposition is infinitely steep at 0, where PyTorch has no slope."""
    squares = x.square().sum(-1).unsqueeze(-1) + y.square().sum(-1).unsqueeze(-2) - 2 * (x @ y.mT)
    return squares.relu().sqrt()


@decomposes(aten._pdist_forward)
def distances_within(x: Tensor, p: float) -> Any:
    first, second = torch.triu_indices(len(x), len(x), 1)
    return torch.linalg.vector_norm(x[first] - x[second], p, -1)


def _rows(a: Tensor) -> Tensor:
    """Their numbers, as a column."""
    check_nodes(_NODES_A_ROW * a.shape[-1])
    return torch.arange(a.shape[-1]).unsqueeze(-1)


def _eliminated(a: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """By Gauss and Jordan: the solution, and the pivots, each negated if its row was swapped."""
    rows, pivots = _rows(a), [a.new_empty((*a.shape[:-2], 1, 0))]
    rest = torch.cat([a, right], -1)
    for k in range(len(rows)):
        chosen = torch.where(rows >= k, rest[..., :1].detach().abs(), -1).argmax(-2, keepdim=True)
        top = torch.where(rows == chosen, rest, 0).sum(-2, keepdim=True)
        rest = torch.where(rows == chosen, rest[..., k : k + 1, :], rest)
        pivot = top[..., :1]
        top = top[..., 1:] / torch.where(pivot == 0, 1, pivot)
        rest = torch.where(rows == k, top, rest[..., 1:] - rest[..., :1] * top)
        pivots.append(torch.where(chosen == k, pivot, -pivot))
    return rest, torch.cat(pivots, -1).squeeze(-2)


def _first_failure(failed: Tensor) -> Tensor:
    """Counted from 1, or 0 for none: LAPACK's `info`."""
    return torch.cat([torch.zeros_like(failed.sum(-1, keepdim=True)), failed], -1).argmax(-1).int()


def _solved(a: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    batch = torch.broadcast_shapes(a.shape[:-2], right.shape[:-2])
    x, pivots = _eliminated(a.expand(*batch, -1, -1), right.expand(*batch, -1, -1))
    info = _first_failure(pivots == 0)
    return torch.where(info[..., None, None] == 0, x, torch.nan), info


@decomposes(aten.linalg_inv_ex)
def inverse(a: Tensor, *, check_errors: bool) -> tuple[Tensor, Tensor]:
    return _solved(a, torch.eye(a.shape[-1], dtype=a.dtype))


@decomposes(aten._linalg_solve_ex)
def solve(a: Tensor, right: Tensor, *, left: bool, check_errors: bool) -> Any:
    is_vector = right.dim() == 1 or right.shape == a.shape[:-1]
    right = right.unsqueeze(-1) if is_vector else right
    x, info = _solved(a, right) if left else _solved(a.mT, right.mT)
    return x.squeeze(-1) if is_vector else x if left else x.mT, None, None, info


@decomposes(aten._linalg_slogdet)
def signed_log_determinant(a: Tensor) -> Any:
    _, pivots = _eliminated(a, a[..., :0])
    return pivots.detach().sign().prod(-1), pivots.abs().log().sum(-1), None, None


@decomposes(aten.linalg_cholesky_ex)
def cholesky(a: Tensor, *, upper: bool, check_errors: bool) -> tuple[Tensor, Tensor]:
    """It reads one triangle, but its gradient is symmetric."""
    rows, symmetric = _rows(a), (a + a.mT) / 2
    rest = (a.mT if upper else a).detach() + (symmetric - symmetric.detach())
    columns = []
    for k in range(len(rows)):
        column = torch.where(rows >= k, rest[..., :1] / rest[..., k : k + 1, :1].sqrt(), 0)
        rest = rest[..., 1:] - column * column[..., k + 1 :, :].mT
        columns.append(column)
    lower = torch.cat(columns, -1) if columns else a
    return lower.mT if upper else lower, _first_failure(~(lower.diagonal(0, -2, -1) > 0))


@decomposes(aten.linalg_solve_triangular)
def solve_triangular(a: Tensor, x: Tensor, *, upper: bool, left: bool, unitriangular: bool) -> Tensor:
    if not left:
        return solve_triangular(a.mT, x.mT, upper=not upper, left=True, unitriangular=unitriangular).mT
    rows, beside = _rows(a), a.triu(1) if upper else a.tril(-1)
    for k in range(len(rows))[:: -1 if upper else 1]:
        row = x[..., k : k + 1, :] if unitriangular else x[..., k : k + 1, :] / a[..., k : k + 1, k : k + 1]
        x = torch.where(rows == k, row, x - beside[..., k : k + 1] * row)
    return x
