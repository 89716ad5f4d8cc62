"""The Laplacian L of a grid: the sum of the second differences along its solved axes."""

import math
import operator
from collections.abc import Sequence

import torch
from torch import Tensor


def axis(ndim: int, dim: int) -> int:
    """``dim`` counted from the front. A scalar is a ring of one element."""
    rank = max(ndim, 1)
    if not -rank <= operator.index(dim) < rank:
        raise IndexError(f"dim must be from {-rank} to {rank - 1} for {ndim} dimensions, got {dim}")
    return dim % rank


def axes(ndim: int, dims: Sequence[int]) -> list[int]:
    """``dims`` counted from the front, in rising order."""
    found = sorted(axis(ndim, dim) for dim in dims)
    if not found or len(set(found)) < len(found):
        raise ValueError(f"dim must name at least one axis, and none twice, got {tuple(dims)}")
    return found


def power(x: Tensor, order: int, dims: Sequence[int], boundary: str) -> Tensor:
    """``(-L)^order x``."""
    for _ in range(order):
        terms = [_second_difference(x, dim, boundary) for dim in dims]
        x = sum(terms[1:], terms[0])
    return x


def _second_difference(x: Tensor, dim: int, boundary: str) -> Tensor:
    """Minus that of a line which continues with its other end, or repeats its own."""
    if x.ndim == 0 or x.shape[dim] <= 1:
        return torch.zeros_like(x)
    n = x.shape[dim]
    first, last = x.narrow(dim, 0, 1), x.narrow(dim, n - 1, 1)
    line = torch.cat([last, x, first] if boundary == "periodic" else [first, x, last], dim)
    return (x - line.narrow(dim, 0, n)) + (x - line.narrow(dim, 2, n))


def penalty(x: Tensor, order: int, dim: int) -> Tensor:
    """``D^T D x`` for the difference D of this order: ``(-L)^order x``, but for the line's ends."""
    if x.shape[dim] <= order:
        return torch.zeros_like(x)
    zeros = torch.zeros_like(x.narrow(dim, 0, order))
    padded = torch.cat([zeros, x.diff(order, dim), zeros], dim)
    return padded.diff(order, dim) * (-1 if order % 2 else 1)


def ring_eigenvalues(n: int, count: int, device: torch.device) -> Tensor:
    """The first ``count`` of -L on a ring of n, in a Fourier transform's order, as float64."""
    k = torch.arange(count, dtype=torch.float64, device=device)
    return (2 * torch.sin(math.pi / n * torch.minimum(k, n - k))).square()


def mirrored(x: Tensor, dim: int) -> Tensor:
    """``x`` and then its mirror image. On that ring, L has x's free ends."""
    return torch.cat([x, x.flip(dim)], dim)
