"""Matrix products whose result has at least float32's precision, whatever the factors' type.

A GPU's tensor cores multiply half-precision numbers exactly, and add the products in float32.
"""

import functools

import torch
from torch import Tensor

from .. import _native
from .staging import math_dtype

_HALVES = (torch.bfloat16, torch.float16)


def on_tensor_cores(factor: Tensor) -> bool:
    if factor.dtype not in _HALVES or not factor.is_cuda or not _has_tensor_cores(factor.device):
        return False
    return factor.dtype is torch.bfloat16 or not torch.backends.cuda.matmul.allow_fp16_accumulation


@functools.cache
def _has_tensor_cores(device: torch.device) -> bool:
    """Those for which torch takes ``out_dtype`` with either type."""
    return torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)


def batched(left: Tensor, right: Tensor) -> Tensor:
    if left.dtype is right.dtype and on_tensor_cores(left):
        return torch.bmm(left, right, out_dtype=torch.float32)
    dtype = math_dtype(torch.promote_types(left.dtype, right.dtype))
    return torch.bmm(left.to(dtype), right.to(dtype))


def split_scaled(factor: Tensor, scales: Tensor) -> list[Tensor]:
    """The examples scaled and rounded to their own type, and what that is too large by.

    They take the scales in turn. One whose scale is zero gets zeros, whatever its values.
    """
    high, excess = (factor.new_empty(factor.shape) for _ in range(2))
    kernel = getattr(_native.module(factor), "split_scaled", None)
    if not (kernel and kernel(factor.contiguous(), scales, high, excess)):
        scales = scales.view(-1, *[1] * (factor.ndim - 1))
        rows = torch.unflatten(factor, 0, (-1, len(scales))).where(scales != 0, 0)
        rounded = torch.mul(rows, scales, out=high.view(rows.shape))
        torch.addcmul(rounded, rows, scales, value=-1, out=excess.view(rows.shape))
    return [high, excess]


def add_(total: Tensor, left: Tensor, right: Tensor, beta: int, alpha: int) -> None:
    """``addmm_``, for factors that have the sum's type or are for the tensor cores."""
    if left.dtype is total.dtype:
        total.addmm_(left, right, beta=beta, alpha=alpha)
    else:
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, alpha=alpha, out=total)
