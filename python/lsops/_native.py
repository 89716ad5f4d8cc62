"""Finds the native module for a device. The CUDA one is loaded on first use."""

import functools
import importlib
import warnings
from typing import Any

import torch  # before the native modules, so that they bind to torch's OpenMP runtime
from torch import Tensor

from . import _cpu

CPU = _cpu


def module(tensor: Tensor) -> Any:
    """The module whose kernels run where ``tensor`` is, or None after one warning."""
    return CPU if tensor.is_cpu else _module_for("cuda" if tensor.is_cuda else tensor.device.type)


def has_kernels(device: torch.device) -> bool:
    return device.type == "cpu" or _module_for(device.type) is not None


def resolve(device: torch.device | str) -> torch.device:
    """``device`` as its tensors report it."""
    device = torch.device(device)
    if device.type == "cpu":
        return torch.device("cpu")
    device = device if device.index is not None else torch.empty(0, device=device).device
    _module_for(device.type)
    return device


@functools.cache
def _module_for(kind: str) -> Any:
    reason = "there are none for it"
    if kind == "meta":
        raise RuntimeError("lsops has no kernels for the device meta")
    if kind == "cuda":
        try:
            return _cuda()
        except _NoCudaError as error:
            reason = error.reason
    warnings.warn(
        f"on {kind} devices lsops uses torch's operators, with noise from the CPU, so its solves "
        f"and steps are slower than with its own kernels: {reason}",
        stacklevel=2,
    )
    return None


def cuda_status() -> str:
    """The CUDA version of the kernels if they can run, or else why not and what to do."""
    try:
        return f"available (CUDA {_release(_cuda().runtime_version())})"
    except _NoCudaError as error:
        return error.reason


def cuda_versions() -> str:
    """The CUDA versions that a bug report needs. It raises if the kernels cannot run."""
    native = _cuda()
    return (
        f"lsops built for CUDA {_release(native.runtime_version())}, torch for "
        f"{torch.version.cuda}, driver for {_release(native.driver_version())}"
    )


class _NoCudaError(RuntimeError):
    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return (
            f"lsops cannot use its CUDA kernels: {self.reason}. It uses torch's operators instead"
        )


def _release(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


@functools.cache
def _cuda() -> Any:
    try:
        native = importlib.import_module("._cuda", __package__)
    except ModuleNotFoundError:
        raise _NoCudaError(
            "not built; reinstall lsops with LSOPS_CUDA=ON and nvcc 12.1 or later on PATH"
        ) from None
    except ImportError as error:
        raise _NoCudaError(f"not loadable ({error}); reinstall lsops on this machine") from error

    runtime, driver = native.runtime_version(), native.driver_version()
    built = f"built for CUDA {_release(runtime)}"
    if driver == 0:
        raise _NoCudaError(
            f"{built}, but there is no NVIDIA driver; install one, or give the container the GPU"
        )
    if problem := native.device_problem():
        if driver < runtime:  # not always too old: minor releases are compatible
            raise _NoCudaError(
                f"{built}, but the driver supports only CUDA {_release(driver)} ({problem}); "
                "update it, or reinstall lsops with an nvcc no newer than that"
            )
        raise _NoCudaError(f"{built}, but {problem}; check nvidia-smi and CUDA_VISIBLE_DEVICES")
    if torch.version.cuda is None:
        raise _NoCudaError(
            f"{built}, but torch {torch.__version__} was not; install a CUDA build of torch"
        )
    return native
