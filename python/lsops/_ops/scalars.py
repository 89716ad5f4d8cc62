"""Numbers as the 0-dim float64 CPU tensors that the list operators take."""

import functools
from typing import Any

import torch
from torch import Tensor

from .._torch_compat import is_traced


def scalar(value: Any) -> Tensor:
    """``value`` as such a tensor, which may be shared and must not be changed."""
    if type(value) in (float, int) and not is_traced():
        return _constant(value)
    return _computed(value)


def _computed(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach().cpu().double().reshape(())
    # A product keeps the number symbolic; a constructor would recompile at each new value.
    product: Tensor = torch.ones((), dtype=torch.float64, device="cpu") * value
    return product


@functools.lru_cache(maxsize=64)
def _constant(value: float) -> Tensor:
    with torch.inference_mode(False):  # a later call may have to save it for a backward pass
        return torch.scalar_tensor(value, dtype=torch.float64, device="cpu")
