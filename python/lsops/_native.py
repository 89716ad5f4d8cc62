"""Finds the native module for a device."""

from typing import Any

import torch  # before the native modules, so that they bind to torch's OpenMP runtime
from torch import Tensor

from . import _cpu

CPU = _cpu


def module(tensor: Tensor) -> Any:
    """The module whose kernels run where ``tensor`` is."""
    if tensor.is_cpu:
        return CPU
    raise RuntimeError(f"lsops has no kernels for the device {tensor.device}")


def resolve(device: torch.device | str) -> torch.device:
    """``device`` as its tensors report it, if there are kernels for it."""
    device = torch.device(device)
    if device.type == "cpu":
        return torch.device("cpu")
    raise RuntimeError(f"lsops has no kernels for the device {device}")


def cuda_status() -> str:
    return "not built"
