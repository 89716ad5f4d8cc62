"""The neural tangent kernel of ``ReLUNetwork`` at infinite width.

For a standard normal w and the angle t between a and b,

    E[relu(w.a) relu(w.b)]   = |a| |b| (sin t + (pi - t) cos t) / (2 pi)
    E[relu'(w.a) relu'(w.b)] = (pi - t) / (2 pi)

The first gives the next layer's covariance. The kernel so far is multiplied by the second, and
that covariance is added.
"""

import math

import torch
from torch import Tensor

from .. import _checks
from ._data import check_pair

_BLOCK = 1 << 18  # entries in work at a time


@torch.no_grad()
def infinite_width_kernel(x: Tensor, other: Tensor | None = None, *, depth: int) -> Tensor:
    """The limit of a fresh ``ReLUNetwork``'s ``empirical_kernel`` as its width grows.

    Args:
        x: Shape ``(rows, features)``.
        other: The columns' rows; None means ``x``.
        depth: The hidden layers.

    Returns:
        Shape ``(len(x), len(other))``, computed in float64 and rounded to the dtype of ``x``.
    """
    depth = _checks.count("depth", depth)
    check_pair(x, other)
    _checks.real_dense("x", x)
    if x.ndim != 2:
        raise ValueError(f"x must have shape (rows, features), got {tuple(x.shape)}")
    columns = (x if other is None else other).double()
    column_norms = columns.norm(dim=1)
    result = x.new_empty(len(x), len(columns))
    chunk = max(1, _BLOCK // len(columns))
    for rows, block in zip(x.double().split(chunk), result.split(chunk), strict=True):
        lengths = torch.outer(rows.norm(dim=1), column_norms)
        cosine = torch.where(lengths > 0, rows @ columns.T / lengths, 0.0)
        block.copy_(lengths * _on_the_sphere(cosine, depth))
    return result


def _on_the_sphere(cosine: Tensor, depth: int) -> Tensor:
    kernel, variance = cosine, 1.0
    for _ in range(depth):
        angle = torch.acos(cosine.clamp(-1, 1))
        cosine = (torch.sin(angle) + (math.pi - angle) * cosine) / math.pi
        variance /= 2
        kernel = kernel * (math.pi - angle) / (2 * math.pi) + variance * cosine
    return kernel
