"""A checkpoint's second run, which must save the tensors that the first one did.

What a function saves depends on its operands' tags, so the second run goes through the same
recording, from the same input tensors. Otherwise torch would hand the backward pass one tensor for
another, and notice only if their shapes differ.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from .... import _torch_compat
from .taps import Taps

_NESTED = (
    "one-pass clipping cannot follow a checkpoint within another checkpoint, or within "
    "saved_tensors_hooks such as save_on_cpu; keep only one of the two"
)
_DIFFERS = (
    "one-pass clipping cannot follow a checkpoint whose second run differs from its first: it "
    "holds a private model, or reads an attribute that a later forward pass has replaced; "
    "checkpoint layers within the model, and give them their tensors as arguments"
)
_RUNNING: list[Taps] = []


def eagerly() -> Any:
    """The tracker has to see each call, so compiled code runs as it was written."""
    return torch.compiler.set_stance("force_eager")


def follow(recording: TorchFunctionMode, taps: Taps, pack: Any, unpack: Any) -> None:
    """Have the second run that these hooks' ``unpack`` may start go through the recording."""
    if isinstance(unpack, _Replay) or taps.is_replay:
        return
    taps.saves_memory = True
    hooks = saved_tensors_hooks(pack, _Replay(recording, taps, unpack))
    hooks.__exit__()
    if _torch_compat.saved_tensor_hooks() is not None and _torch_compat.is_checkpoint(unpack):
        taps.fault = ValueError(_NESTED)  # the outer hooks would give it copies of its inputs
    hooks.__enter__()  # the checkpoint takes these off again in place of its own


def note(taps: Taps, call: Hashable) -> None:
    """For a call that the recording runs in its own way. A second run may make no new one."""
    if not taps.is_replay:
        taps.calls.add(call)
    elif call not in taps.calls:
        taps.refuse(ValueError(_DIFFERS))


def is_running() -> bool:
    return bool(_RUNNING)


def refuse_call() -> None:
    """For a private model that is called in a second run, where its first had its own recording."""
    _RUNNING[-1].refuse(ValueError(_DIFFERS))


class _Replay:
    def __init__(
        self, recording: TorchFunctionMode, taps: Taps, unpack: Callable[[Any], Tensor]
    ) -> None:
        self._recording, self._taps, self._unpack = recording, taps, unpack

    def __call__(self, packed: Any) -> Tensor:
        taps = self._taps
        if taps.is_replay or _torch_compat.backward_id() < 0:
            return self._unpack(packed)
        if taps.fault is not None:
            taps.refuse(taps.fault)
        taps.is_replay = True
        _RUNNING.append(taps)
        try:
            with self._recording:
                return self._unpack(packed)
        finally:
            taps.is_replay = False
            _RUNNING.remove(taps)
