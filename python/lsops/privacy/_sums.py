"""The one model-sized buffer of a private optimizer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _checks
from .._ops import staging

_ALIGNMENT = 16  # elements, so that each sum starts a cache line


def _layout(params: Sequence[Tensor]) -> list[tuple[int, torch.dtype, torch.device]]:
    return [(id(param), param.dtype, param.device) for param in params]


def device_of(params: Sequence[Tensor]) -> torch.device:
    """The one device of parameters that can be trained privately."""
    for param in params:
        _checks.real_dense("a parameter", param)
    devices = list(dict.fromkeys(param.device for param in params))
    if len(devices) > 1:
        raise ValueError(f"a private optimizer needs its parameters on one device, got {devices}")
    return devices[0] if devices else torch.device("cpu")


class Sums:
    """Each parameter's sum of clipped gradients, in float32 or float64.

    Attributes:
        tensors: The sums, in the order of ``params``.
        of: The same sums, by parameter.
        buffers: Their memory: one flat tensor for each dtype.
    """

    def __init__(self, params: Sequence[Tensor]) -> None:
        self.device = device_of(params)
        self.params = list(params)
        self._layout = _layout(params)
        if len(set(params)) < len(params):
            raise ValueError("a parameter is in the optimizer twice")
        self.of: dict[Tensor, Tensor] = {}
        self.buffers: list[Tensor] = []
        for dtype in dict.fromkeys(staging.math_dtype(param.dtype) for param in params):
            members = [param for param in params if staging.math_dtype(param.dtype) == dtype]
            sizes = [-(-param.numel() // _ALIGNMENT) * _ALIGNMENT for param in members]
            with torch.inference_mode(False):
                buffer = torch.zeros(sum(sizes), dtype=dtype, device=self.device)
                for param, piece in zip(members, buffer.split(sizes), strict=True):
                    self.of[param] = piece[: param.numel()].view(param.shape)
            self.buffers.append(buffer)
        self.tensors = [self.of[param] for param in params]

    def fitted_to(self, params: Sequence[Tensor]) -> "Sums":
        """These sums, or for changed parameters new ones that carry over what they can."""
        if _layout(params) == self._layout:
            return self
        sums = Sums(params)
        for param in sums.of.keys() & self.of.keys():
            sums.of[param].copy_(self.of[param])
        return sums

    def zero_(self) -> None:
        for buffer in self.buffers:
            buffer.zero_()
