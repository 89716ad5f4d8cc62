"""Tells a gradient that holds its noise from a raw one."""

from collections.abc import Iterable

from torch import Tensor

from ... import _torch_compat


def mark_released(grads: Iterable[Tensor | None]) -> None:
    """Note that these gradients hold their noise."""
    for grad in grads:
        if grad is not None:
            grad.lsops_released = _torch_compat.version_or_zero(grad)  # type: ignore[attr-defined]


def is_released(grad: Tensor) -> bool:
    return hasattr(grad, "lsops_released")


def is_as_released(grad: Tensor) -> bool:
    """Whether nothing has been added to it since."""
    return getattr(grad, "lsops_released", None) == _torch_compat.version_or_zero(grad)
