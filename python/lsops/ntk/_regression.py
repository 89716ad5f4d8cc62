"""Kernel regression."""

import torch
from torch import Tensor

from .. import _checks
from ._data import check_rows


@torch.no_grad()
def kernel_regression(
    train_kernel: Tensor, y: Tensor, test_kernel: Tensor, *, ridge: float = 0.0
) -> Tensor:
    """The predictions ``test_kernel (train_kernel + ridge I)^-1 y``, solved in float64.

    A singular system gets its least-norm solution, which is where gradient descent ends.

    Args:
        train_kernel: Shape ``(n, n)``, symmetric.
        y: Shape ``(n,)``, or ``(n, k)`` for k targets.
        test_kernel: Shape ``(rows, n)``: the kernel of new rows with the training rows.
        ridge: Added to the diagonal.
    """
    ridge = _checks.nonnegative("ridge", ridge)
    for name, value in ("train_kernel", train_kernel), ("y", y), ("test_kernel", test_kernel):
        check_rows(name, value)
    _checks.real_dense("train_kernel", train_kernel)
    n = len(train_kernel)
    if train_kernel.shape != (n, n):
        raise ValueError(f"train_kernel must be square, got shape {tuple(train_kernel.shape)}")
    if len(y) != n or y.ndim > 2:
        raise ValueError(f"y must have shape ({n},) or ({n}, k), got {tuple(y.shape)}")
    if test_kernel.shape[1:] != (n,):
        raise ValueError(f"test_kernel must have shape (rows, {n}), got {tuple(test_kernel.shape)}")

    system = train_kernel.to(torch.float64, copy=True)
    system.diagonal().add_(ridge)
    targets = y.to(system).reshape(n, -1)
    # Eigenvalues below this share of the largest are the kernel's rounding error.
    cutoff = max(4 * torch.finfo(train_kernel.dtype).eps, n * torch.finfo(torch.float64).eps)
    weights = None
    if ridge > cutoff * system.trace():
        factor, failed = torch.linalg.cholesky_ex(system)
        weights = None if failed else torch.cholesky_solve(targets, factor)
    if weights is None:
        weights = torch.linalg.pinv(system, rtol=cutoff, hermitian=True) @ targets
    return (test_kernel.to(system) @ weights).reshape(-1, *y.shape[1:]).to(train_kernel.dtype)
