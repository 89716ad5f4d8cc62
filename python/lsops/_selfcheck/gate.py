"""The short check that a GPU must pass before it clips or adds noise for a private step."""

import threading

import torch

from .. import _native
from .._torch_compat import uncompiled
from . import answers, cases
from .verdict import judge

_TRUSTED_DEVICE_TYPES = ("cpu",)

_lock = threading.Lock()
_mismatches: dict[torch.device, list[str]] = {}  # of each device that has been checked


def require_sound(device: torch.device) -> None:
    """Raise unless the noise and clip kernels give known answers on this GPU.

    They are run once for each GPU in a process, on a stream of their own. The CPU is not checked.
    """
    if device.type not in _TRUSTED_DEVICE_TYPES and _mismatches.get(device) != []:
        _require_sound(device)


@uncompiled
def _require_sound(device: torch.device) -> None:
    device = _native.resolve(device)
    with _lock:
        if device not in _mismatches:
            _mismatches[device] = _check(device) if _native.has_kernels(device) else []
    if found := _mismatches[device]:
        raise RuntimeError(
            f"lsops refuses to take private steps on {device}: its kernels gave wrong results in "
            f"{len(found)} of its self-check's cases, so privacy would not hold. The first is "
            f"{found[0]}. Train on the CPU, and report the output of `python -m lsops check`"
        )


def _is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _check(device: torch.device) -> list[str]:
    if _is_capturing(device):
        raise RuntimeError(
            f"lsops checks its kernels before the first private step on {device}, and cannot do so "
            "inside a CUDA graph capture; take one step before capturing"
        )
    try:
        every_case = [case for part in cases.private_parts().values() for case in part]
        return judge(every_case, device).mismatches
    finally:
        answers.forget()
