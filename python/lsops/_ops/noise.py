"""The ``add_noise_`` operator."""

import torch
from torch import Tensor

from . import backend, staging
from .arguments import Noise, Number, is_laplace, number, require_no_grad
from .dispatch import list_operator


@list_operator("add_noise_")
def add_noise(
    tensors: list[Tensor],
    stream: Tensor,
    scale: Number,
    mechanism: str = "gaussian",
    secure_mode: bool = False,
    accumulate: bool = True,
    lag: int = 0,
) -> None:
    require_no_grad(tensors)
    native = backend.of(stream)
    noise = Noise(stream, number("scale", scale), is_laplace(mechanism), secure_mode, lag)
    if not native.add_noise(tensors, noise, accumulate):
        with staging.writable(tensors) as staged:
            native.add_noise(staged, noise, accumulate)
    torch.autograd.graph.increment_version([*tensors, stream])
