"""What a private optimizer needs from a way of clipping."""

from collections.abc import Iterable
from typing import Protocol

from torch import Tensor

from ... import _torch_compat


class Clipper(Protocol):
    """Turns what backward passes have left into clipped examples.

    Attributes:
        stores_examples: Each example's gradient is in ``p.grad_sample``, as in Opacus.
    """

    stores_examples: bool

    def count(self) -> int:
        """How many backward passes wait for a step."""

    def add(self) -> None:
        """Add their examples to the sum, or raise an error that says why that is impossible."""

    def discard(self) -> None:
        """Forget them, as ``zero_grad`` asks."""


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
