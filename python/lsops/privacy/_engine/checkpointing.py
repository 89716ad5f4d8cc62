"""Where a call stands among a script's activation checkpoints and the engine's recordings."""

import contextlib
import contextvars
from collections.abc import Iterator

from torch.autograd.graph import saved_tensors_hooks

from ... import _torch_compat

is_recording = contextvars.ContextVar("is_recording", default=False)


@contextlib.contextmanager
def recording() -> Iterator[None]:
    token = is_recording.set(True)
    try:
        yield
    finally:
        is_recording.reset(token)


def is_within() -> bool:
    """Whether a checkpoint's function is running, for the first time or the second."""
    hooks = _torch_compat.saved_tensor_hooks()
    return hooks is not None and _torch_compat.is_checkpoint(hooks[1])


@contextlib.contextmanager
def left() -> Iterator[None]:
    """For a while, tensors are saved as if the checkpoint were not there."""
    hooks = saved_tensors_hooks(*_torch_compat.saved_tensor_hooks())  # type: ignore[misc]
    hooks.__exit__()
    try:
        with left() if is_within() else contextlib.nullcontext():
            yield
    finally:
        hooks.__enter__()
