"""Clipping bounds: one for the whole gradient, or one for each parameter."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _checks
from ..._ops import clip, scalar


def is_per_layer(max_grad_norm: Any) -> bool:
    return isinstance(max_grad_norm, (list, tuple)) or getattr(max_grad_norm, "ndim", 0) > 0


class Bounds:
    """A checked ``max_grad_norm``, which never changes.

    Attributes:
        value: The bound, or a list with one for each of ``params``.
        sensitivity: How far one example can move the clipped sum, in the mechanism's norm.
        is_automatic: Short gradients are lengthened too, so that each has nearly this norm.
    """

    is_automatic = False

    def __init__(self, max_grad_norm: Any, params: Sequence[Tensor], mechanism: str) -> None:
        self.value: float | list[float]
        if is_per_layer(max_grad_norm):
            if len(max_grad_norm) != len(params):
                raise ValueError(
                    f"max_grad_norm needs one bound for each of the {len(params)} trainable "
                    f"parameters, got {len(max_grad_norm)}"
                )
            self.value = [_checks.positive("max_grad_norm", bound) for bound in max_grad_norm]
        else:
            self.value = _checks.positive("max_grad_norm", max_grad_norm)
        self.sensitivity = clip.sensitivity(self.value, mechanism)
        self._params = list(params)
        self._mechanism = mechanism

    @classmethod
    def automatic(cls, mechanism: str) -> "Bounds":
        bounds = cls(1.0, (), mechanism)
        bounds.is_automatic = True
        return bounds

    def scaled_to(self, sensitivity: Any) -> "Bounds":
        """Bounds in the same proportions, with another sensitivity."""
        value = _checks.positive("max_grad_norm", sensitivity)
        if not isinstance(self.value, list):
            return Bounds(value, self._params, self._mechanism)
        ratio = value / self.sensitivity
        return Bounds([bound * ratio for bound in self.value], self._params, self._mechanism)

    def loaded(self, saved: Any, trainable: Sequence[Tensor]) -> "Bounds":
        """Saved bounds, which may also be for parameters that have been frozen since."""
        is_ours = is_per_layer(saved) and len(saved) != len(trainable) and is_per_layer(self.value)
        return Bounds(saved, self._params if is_ours else trainable, self._mechanism)

    def argument(self, params: Sequence[Tensor]) -> Tensor:
        """``clip_sum_``'s ``max_grad_norm`` for these parameters."""
        if not isinstance(self.value, list):
            return scalar(self.value)
        by_param = dict(zip(self._params, self.value, strict=True))
        if not all(param in by_param for param in params):
            raise ValueError(
                "a parameter became trainable after the per-layer bounds were set; "
                "assign max_grad_norm a list with one bound for each trainable parameter"
            )
        bounds = [by_param[param] for param in params]
        return torch.tensor(bounds, dtype=torch.float64, device="cpu")
