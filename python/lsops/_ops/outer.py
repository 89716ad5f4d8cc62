"""The ``clip_outer_`` operator, for gradients that are one outer product for each example."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _checks, _native
from .arguments import require_no_grad
from .dispatch import list_operator
from .staging import math_dtype

# The share of a squared norm that its rounding error may be before the norm is raised. The bound
# then holds to half of this, and the norms of ordinary gradients are left exact.
_TOLERANCE = 1e-3


@list_operator("clip_outer_")
def clip_outer(
    sums: Sequence[Tensor],
    lefts: Sequence[Tensor | None],
    rights: Sequence[Tensor],
    factors: Tensor,
    bound: float,
    scale: float = 1.0,
    others: Tensor | None = None,
    accumulate: bool = True,
    automatic: bool = False,
    group: int = 1,
    norms: Tensor | None = None,
) -> None:
    """Write each example's clipping factor, and add the clipped examples to the first terms' sums.

    Example b's gradient of term t is ``scale`` times the outer product of ``lefts[t][b]`` and
    ``rights[t][b]``, or ``rights[t][b]`` alone. ``others`` holds its squared norm in any further
    terms, without ``scale``. The factors include ``scale``. One whose norm is not finite is zero.
    Each ``group`` consecutive examples are clipped as their sum, with the first one's ``others``.
    ``norms``, if given, is like ``factors``, and gets the norms before clipping.
    """
    written = [factors, *sums, *([] if norms is None else [norms])]
    padded = [*sums, *[None] * (len(rights) - len(sums))]
    require_no_grad(written)
    bound, scale = _checks.positive("bound", bound), _checks.positive("scale", scale)
    settings = bound, scale, accumulate, automatic, _checks.count("group", group), norms
    if not (
        factors.is_cpu and _native.CPU.clip_outer(padded, lefts, rights, factors, others, *settings)
    ):
        _check(padded, lefts, rights, factors, others, group)
        if norms is not None and (norms.shape, norms.dtype) != (factors.shape, factors.dtype):
            raise ValueError("norms must have the shape and the type of factors")
        squares = torch.zeros_like(factors) if others is None else others.clone()
        for left, right in zip(lefts, rights, strict=True):
            if group > 1:
                squares[::group] += _squares_of_groups(left, right, group)
            else:
                squares += _squares(right) if left is None else _squares(right) * _squares(left)
        squares = squares[::group].repeat_interleave(group) if group > 1 else squares
        if norms is not None:
            torch.mul(squares.sqrt(), scale, out=norms)
        found = bound / (squares.sqrt() + (0.01 if automatic else 1e-6) / scale)
        factors.copy_((found if automatic else found.clamp(max=scale)).nan_to_num(0))
        if any(right.dtype != torch.float64 for right in rights):  # a denormal could round up
            factors.masked_fill_(factors < torch.finfo(torch.float32).tiny, 0)
        for total, left, right in zip(sums, lefts, rights, strict=False):
            product = _weighted(factors, left, right, math_dtype(total.dtype)).view(total.shape)
            total.add_(product) if accumulate else total.copy_(product)
    torch.autograd.graph.increment_version(written)


def _check(
    sums: Sequence[Tensor | None],
    lefts: Sequence[Tensor | None],
    rights: Sequence[Tensor],
    factors: Tensor,
    others: Tensor | None,
    group: int,
) -> None:
    if not len(sums) == len(lefts) == len(rights):
        raise ValueError("lefts and rights must be equally long, and sums no longer")
    if factors.dtype != torch.float64 or factors.ndim != 1:
        raise ValueError("factors must be float64, with one axis")
    if len(factors) % group:
        raise ValueError("group must divide the number of examples")
    for tensor in (each for each in (*lefts, *rights, others) if each is not None):
        _checks.real_dense("a left or a right", tensor)
        if tensor.shape[:1] != factors.shape or tensor.device != factors.device:
            raise ValueError("every left and right must have one row for each example")
    for total, left, right in zip(sums, lefts, rights, strict=True):
        size = right.shape[1:].numel() * (1 if left is None else left.shape[1:].numel())
        if total is not None and total.numel() != size:
            raise ValueError("each sum must have the size of its outer product")


def _rows(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.detach().reshape(len(tensor), tensor.shape[1:].numel()).to(dtype)


def _squares(tensor: Tensor) -> Tensor:
    """Each example's squared norm, with the smallest normal number for each that may underflow."""
    rows = _rows(tensor, math_dtype(tensor.dtype))
    # On a CPU, torch's norm adds in one chain and loses digits on long rows; its sum does not.
    return rows.square().sum(1).double() + rows.shape[1] * torch.finfo(rows.dtype).tiny


def _squares_of_groups(left: Tensor | None, right: Tensor, group: int) -> Tensor:
    """From Gram matrices. Examples may cancel, in the norm and in the weighted sum."""
    product, roots = torch.ones((), dtype=torch.float64, device=right.device), 0.0
    for factor in (right,) if left is None else (left, right):
        rows = torch.unflatten(_rows(factor, torch.float64), 0, (len(factor) // group, group))
        product, roots = product * (rows @ rows.mT), roots + rows.shape[2] ** 0.5
    spread = product.diagonal(0, 1, 2).sqrt().sum(1)
    error = spread.square() * (2 * torch.finfo(math_dtype(right.dtype)).eps * roots)
    return raised(product.sum((1, 2)).clamp(min=0), error)


def raised(squares: Tensor, error: Tensor) -> Tensor:
    """Squared norms, raised where so large a rounding error could have lowered them much."""
    return torch.maximum(squares, squares * (1 - _TOLERANCE) + error)


def _weighted(factors: Tensor, left: Tensor | None, right: Tensor, dtype: torch.dtype) -> Tensor:
    scaled, is_kept = factors.to(dtype)[:, None], (factors != 0)[:, None]
    if left is not None:
        scaled = scaled * _rows(left, dtype).where(is_kept, 0)
    return scaled.T @ _rows(right, dtype).where(is_kept, 0)
