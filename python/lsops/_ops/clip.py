"""The ``clip_sum_`` operator."""

import math

import torch
from torch import Tensor

from . import backend, staging
from .arguments import is_laplace, number, require_no_grad
from .dispatch import list_operator


def bounds_of(max_grad_norm: Tensor) -> list[float] | float:
    """One bound for all tensors together, or one for each."""
    if max_grad_norm.ndim == 1 and max_grad_norm.is_cpu:
        return [float(bound) for bound in max_grad_norm.tolist()]
    return number("max_grad_norm", max_grad_norm)


def sensitivity(max_grad_norm: list[float] | float, mechanism: str) -> float:
    """How far one example can move the whole clipped sum, in the mechanism's norm."""
    if not isinstance(max_grad_norm, list):
        return max_grad_norm
    return math.fsum(max_grad_norm) if is_laplace(mechanism) else math.hypot(*max_grad_norm)


@list_operator("clip_sum_")
def clip_sum(
    sums: list[Tensor],
    grad_samples: list[Tensor],
    max_grad_norm: Tensor,
    mechanism: str = "gaussian",
    accumulate: bool = True,
    automatic: bool = False,
) -> None:
    if not sums and not grad_samples:
        return
    require_no_grad(sums)
    native = backend.of((sums or grad_samples)[0])
    bounds, l1 = bounds_of(max_grad_norm), is_laplace(mechanism)
    if not native.clip_sum(sums, grad_samples, bounds, l1, accumulate, automatic):
        with staging.writable(sums) as staged:
            for examples in staging.plain_chunks(grad_samples, [total.dtype for total in sums]):
                native.clip_sum(staged, examples, bounds, l1, accumulate, automatic)
                accumulate = True
    torch.autograd.graph.increment_version(sums)
