"""Skips torch's wrapper around ``step`` when it has nothing to do.

The wrapper runs the step hooks within a profiler range. Opening that range takes longer than the
kernels on a small model, and a private step would open two.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks


def _is_watched(optimizer: Optimizer) -> bool:
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or torch.autograd._profiler_enabled()
    )


def hooked(step: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate ``step`` in place of torch's wrapper, and keep ``torch.compile`` out of it."""
    watched = Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def wrapper(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return (watched if _is_watched(self) else step)(self, *args, **kwargs)

    result: Any = torch.compiler.disable(wrapper)
    result.hooked = True
    return result  # type: ignore[no-any-return]


def step(optimizer: Any) -> None:
    """``optimizer.step()``, for a class whose ``step`` has torch's wrapper and no other."""
    own = vars(optimizer).get("step")
    bare = getattr(type(optimizer).step, "__wrapped__", None)
    if bare is None or _is_watched(optimizer) or (own and not hasattr(own, "_wrapped_by_lr_sched")):
        optimizer.step()
    else:
        optimizer._opt_called = True  # all that an LR scheduler's wrapper does
        bare(optimizer)
