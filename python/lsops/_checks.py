"""Argument checks. Each error names the argument, its value and the rule."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor

MAX_ORDER = 8
BOUNDARIES = ("periodic", "reflect")
FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def number(name: str, value: Any) -> float:
    """A Python, NumPy or one-element tensor number as a float."""
    if type(value) in (float, int):
        return float(value)
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(f"{name} must be one number, got a tensor of shape {value.shape}")
        return float(value.item())
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a real number, got {value!r}")
    return float(value)


def nonnegative(name: str, value: Any) -> float:
    result = number(name, value)
    if not 0 <= result < math.inf:
        raise ValueError(f"{name} must be finite and at least 0, got {result!r}")
    return result


def positive(name: str, value: Any) -> float:
    result = number(name, value)
    if not 0 < result < math.inf:
        raise ValueError(f"{name} must be finite and greater than 0, got {result!r}")
    return result


def chance(name: str, value: Any) -> float:
    result = number(name, value)
    if not 0 < result <= 1:
        raise ValueError(f"{name} must be greater than 0 and at most 1, got {result!r}")
    return result


def probability(name: str, value: Any) -> float:
    result = number(name, value)
    if not 0 < result < 1:
        raise ValueError(f"{name} must be greater than 0 and less than 1, got {result!r}")
    return result


def is_integer(value: Any) -> bool:
    kind = type(value)
    return kind is int or (kind is not bool and isinstance(value, numbers.Integral))


def count(name: str, value: Any, minimum: int = 1) -> int:
    if not is_integer(value) or value < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}")
    return int(value)


def integers(name: str, value: Any) -> tuple[int, ...]:
    """One integer, or a tuple or list of them, as a tuple."""
    values = value if isinstance(value, (tuple, list)) else (value,)
    if not all(is_integer(item) for item in values):
        raise TypeError(f"{name} must be an integer or a tuple of integers, got {value!r}")
    return tuple(int(item) for item in values)


def order(value: Any, most: int = MAX_ORDER) -> int:
    if type(value) is not int and isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if not (is_integer(value) and 1 <= value <= most):
        raise ValueError(f"order must be an integer from 1 to {most}, got {value!r}")
    return int(value)


def choice(name: str, value: Any, options: tuple[str, ...]) -> None:
    if value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")


def dense(name: str, tensor: Tensor, may_be_sharded: bool = False) -> None:
    """Refuse tensors whose elements are not all here, in strided memory."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"{name} is sparse or nested ({tensor.layout}); lsops needs dense tensors")
    if not may_be_sharded and type(tensor) is not Tensor and hasattr(tensor, "device_mesh"):
        raise TypeError(
            f"{name} is a DTensor; only the optimizers of lsops.optim, smooth_grad_ and "
            "private training in one pass take shards"
        )


def real_dense(name: str, tensor: Tensor, may_be_sharded: bool = False) -> None:
    dense(name, tensor, may_be_sharded)
    if tensor.dtype not in FLOATS:
        raise TypeError(f"{name} is {tensor.dtype}; expected float16, bfloat16, float32 or float64")
