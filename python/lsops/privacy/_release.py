"""From a clipped sum to the optimizer's update."""

from collections.abc import Callable, Sequence

import torch
from torch.optim import Optimizer

from .. import _torch_compat
from ..optim._base import SmoothingOptimizer
from ..optim._feed import Feed
from ..optim._sgd import LSSGD
from ._clipped_sum import ClippedSum
from ._clipping.released import mark_released
from ._noise_source import NoiseSource
from ._sharpening import sharpeners

STRATEGIES = ("noise_then_smooth", "smooth_then_noise", "sharpen")
_LARGEST_NOISE = 1e36  # any draw times this is finite in float32


def check_optimizer(optimizer: Optimizer, strategy: str) -> None:
    name = type(optimizer).__name__
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, got {name}")
    if hasattr(optimizer, "original_optimizer"):
        raise TypeError(f"{name} is private already; give its original_optimizer")
    if not _torch_compat.has_hook_tables(optimizer):
        raise TypeError(
            f"{name} has not called Optimizer.__init__, so its state could not hold the budget; "
            "call that, or give the optimizer that it wraps"
        )
    if isinstance(optimizer, torch.optim.LBFGS):
        raise TypeError("LBFGS cannot be made private: it evaluates the raw loss within its step")
    if strategy != "noise_then_smooth" and not isinstance(optimizer, SmoothingOptimizer):
        raise ValueError(f"strategy={strategy!r} needs LSSGD or LSAdam, got {name}")
    if strategy == "sharpen":
        sharpeners(optimizer)


def check_update(total: ClippedSum, noise_multiplier: float) -> None:
    """Raise now what would otherwise stop an update that has been counted."""
    if total.bounds.sensitivity * noise_multiplier > _LARGEST_NOISE:
        raise ValueError(
            f"noise_multiplier * max_grad_norm must be at most {_LARGEST_NOISE:g}, "
            f"got {noise_multiplier!r} * {total.bounds.sensitivity!r}"
        )
    if isinstance(total.optimizer, SmoothingOptimizer):
        total.optimizer.check_groups()
    if total.strategy == "sharpen":
        sharpeners(total.optimizer)


def write_grads(total: ClippedSum, source: NoiseSource, noise_scale: float, gain: float) -> None:
    """Leave ``gain * (sum + noise)`` in ``.grad``."""
    grads = list(_torch_compat.foreach_mul(total.tensors, gain)) if total.params else []
    source.add_to(grads, noise_scale * gain)
    is_sparse = isinstance(total.optimizer, torch.optim.SparseAdam)
    for param, values in zip(total.params, grads, strict=True):
        grad = total.as_grad(param, values)
        param.grad = grad.to_sparse(1) if is_sparse else grad


def update(
    total: ClippedSum,
    source: NoiseSource,
    noise_scale: float,
    gain: float,
    keep_grad: bool = False,
    hooks: Sequence[Callable[[], None]] = (),
) -> None:
    """Step along ``gain * (sum + noise)``. Our optimizers draw the noise in their own pass.

    Args:
        keep_grad: As for a ``Feed``.
        hooks: Run before the step, and find the noisy gradient in ``.grad``, unless under LSSGD.
    """
    optimizer, is_smooth = total.optimizer, total.strategy != "noise_then_smooth"
    if total.strategy == "sharpen":
        source.add_to(total.tensors, noise_scale)
        total.sharpen_()
        noise_scale = 0.0
    for param in total.everything():
        param.grad = None
    may_fuse = type(optimizer) is LSSGD or not hooks
    if isinstance(optimizer, SmoothingOptimizer) and optimizer.fuses_feed and may_fuse:
        feed = source.feed(total, noise_scale, gain, is_smooth, keep_grad)
    else:
        feed = Feed(is_smooth=is_smooth)
        write_grads(total, source, noise_scale, gain)
    for hook in hooks:
        hook()
    if feed.sums is None:
        mark_released(param.grad for param in total.params)
    optimizer.step_from(feed) if isinstance(optimizer, SmoothingOptimizer) else optimizer.step()
    if keep_grad:
        mark_released(param.grad for param in total.params)
