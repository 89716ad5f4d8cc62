"""What a private optimizer hands to a smoothing optimizer in place of ``.grad``."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor


class Feed(NamedTuple):
    """One step's gradients: ``grad_scale * (sum + noise)``.

    Attributes:
        sums: The clipped sum of each parameter to step, or None if ``.grad`` holds the gradients.
            Only an optimizer whose ``fuses_feed`` is true takes sums.
        streams: The noise stream's state on each device, or None for no noise.
        is_smooth: The gradients are smoothed already, so the step leaves smoothing out.
        keep_grad: Also leave the noisy gradient in ``.grad``, unless the optimizer is ``LSSGD``.
        lag: If not 0, the noise that lies so many blocks earlier in the stream is subtracted.
    """

    sums: Mapping[Tensor, Tensor] | None = None
    grad_scale: float = 1.0
    streams: Mapping[torch.device, Tensor] | None = None
    noise_scale: float = 0.0
    mechanism: str = "gaussian"
    secure_mode: bool = False
    is_smooth: bool = False
    keep_grad: bool = False
    lag: int = 0
