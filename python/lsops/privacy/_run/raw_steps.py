"""Sees a script step a run's optimizer by itself, on gradients that have no noise."""

import functools
import warnings
from typing import Any

from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from .._accounting.account import Account
from .._clipping.released import is_as_released
from .._optimizer_state import is_being_initialized

_RAW_STEP = (
    "the script stepped the run's optimizer on gradients that have no noise; the run takes its own "
    "steps, so remove backward() and step(), and train on public data with another optimizer"
)


def watch(optimizer: Optimizer, account: Account) -> RemovableHandle:
    """Between the run's updates, since a hook would cost the optimizer its fused pass."""
    return optimizer.register_step_pre_hook(functools.partial(_doubt_raw_step, account))


def _doubt_raw_step(account: Account, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    grads = (param.grad for group in optimizer.param_groups for param in group["params"])
    is_raw = any(grad is not None and not is_as_released(grad) for grad in grads)
    if is_raw and not is_being_initialized(optimizer) and account.doubt(_RAW_STEP):
        warnings.warn(f"from here on, epsilon is infinite: {_RAW_STEP}", stacklevel=4)
