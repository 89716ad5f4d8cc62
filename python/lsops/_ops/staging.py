"""Copies for the tensors that the kernels cannot work on where they lie."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _native

# A chunk of examples fits a CPU's cache, and is worth a GPU's launches.
_CPU_CHUNK_ELEMENTS = 1 << 18
_GPU_CHUNK_ELEMENTS = 1 << 26
_HUGE_BYTES = 1 << 25  # from which glibc maps new pages for every allocation
_CACHE_LINE = 64


def math_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type of sums, noise and arithmetic."""
    return torch.float64 if dtype == torch.float64 else torch.float32


@functools.cache
def has_float64(device: torch.device) -> bool:
    """Apple's GPUs have not."""
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def float64(tensor: Tensor) -> Tensor:
    """In that type, and on the CPU if its own device lacks it."""
    return (tensor if tensor.is_cpu or has_float64(tensor.device) else tensor.cpu()).double()


def on_cpu(solve_into: Callable[..., None], x: Tensor, out: Tensor, *arguments: Any) -> None:
    """A solve for a device without float64, which its transforms and its sigmas need."""
    _native.module(x)  # to say so
    _native.CPU.require_writable("out", out.shape, out.stride())
    result = torch.empty(out.shape, dtype=out.dtype, device="cpu")
    solve_into(x.cpu(), result, *arguments)
    out.copy_(result)


def is_plain(tensor: Tensor) -> bool:
    """torch's operators, which serve a device without kernels, take any tensor."""
    native = _native.module(tensor)
    return native is None or bool(native.is_plain(tensor))


def plain(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """``tensor`` if it is contiguous, aligned and of ``dtype``, or else such a copy."""
    if dtype in (None, tensor.dtype) and is_plain(tensor):
        return tensor
    return copy(tensor, dtype)


def copy(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return tensor.new_empty(tensor.shape, dtype=dtype).copy_(tensor)


def large_empty(
    count: int, dtype: torch.dtype, device: torch.device, least: int = _HUGE_BYTES
) -> Tensor:
    """A flat tensor that is cheap to touch for the first time.

    NumPy asks Linux for huge pages, and torch does not. Ordinary ones take six times as long. From
    ``least`` bytes on it lies outside the heap, which would otherwise grow and shrink around it.
    """
    size = count * dtype.itemsize
    if device.type != "cpu" or size < least:
        return torch.empty(count, dtype=dtype, device=device)
    raw = np.empty(max(size, _HUGE_BYTES) + _CACHE_LINE, np.uint8)
    return torch.from_numpy(raw[-raw.ctypes.data % _CACHE_LINE :][:size]).view(dtype)


def new_float64(like: Tensor) -> Tensor:
    """A contiguous result of this shape: no view, and as cheap to touch as ``large_empty``."""
    if like.is_cpu and like.numel() * 8 >= _HUGE_BYTES:
        return torch.from_numpy(np.empty(like.shape))
    return like.new_empty(like.shape, dtype=torch.float64)


@contextmanager
def writable(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Plain stand-ins for ``tensors``, written back on the way out."""
    staged = [plain(tensor) for tensor in tensors]
    yield staged
    for tensor, stand_in in zip(tensors, staged, strict=True):
        if stand_in is not tensor:
            tensor.copy_(stand_in)


def example_chunks(grad_samples: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """The batch, a few examples at a time, so that no copy grows with it. Yields at least once."""
    batch = len(grad_samples[0])
    elements = sum(samples.numel() for samples in grad_samples)
    limit = _CPU_CHUNK_ELEMENTS if grad_samples[0].is_cpu else _GPU_CHUNK_ELEMENTS
    step = max(1, limit * batch // max(elements, 1))
    for start in range(0, max(batch, 1), step):
        yield [samples[start : start + step] for samples in grad_samples]


def plain_chunks(
    grad_samples: Sequence[Tensor], dtypes: Sequence[torch.dtype]
) -> Iterator[list[Tensor]]:
    """``example_chunks`` as plain tensors of these dtypes. Each overwrites the one before."""
    buffers: dict[int, Tensor] = {}
    for chunk in example_chunks(grad_samples):
        for index, (samples, dtype) in enumerate(zip(chunk, dtypes, strict=True)):
            if index in buffers:
                chunk[index] = buffers[index][: len(samples)].copy_(samples)
            elif (staged := plain(samples, dtype)) is not samples:
                chunk[index] = buffers[index] = staged
        yield chunk
