"""Stops any other optimizer from stepping a private model on gradients that have no noise."""

import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ... import _torch_compat
from .. import _optimizer_state
from .._accounting.ledger import Ledger
from .._clipping.protocol import is_as_released
from .tickets import TicketBook

_RAW_STEP = (
    "this step applies raw gradients, with no privacy; step the optimizer that make_private "
    "returned, not the one it was given or a second one. To go on without privacy, first call "
    "cleanup() on the module that make_private returned"
)
_UNCOUNTED = (
    "the engine would not count this step; step the optimizer that make_private returned, not the "
    "private one that it was given or a second one, or first call cleanup() on the module"
)
_NO_GRADIENTS = (
    "this optimizer has nothing to apply, since a private model forms no raw .grad; step the "
    "optimizer that make_private returned, or first call cleanup() on the module that it returned"
)


class Guard:
    """Watches one model until it is disarmed.

    Args:
        is_pending: Says whether backward passes wait for the private optimizer.
    """

    def __init__(
        self, model: nn.Module, ledger: Ledger, book: TicketBook, is_pending: Callable[[], bool]
    ) -> None:
        self._model, self._ledger, self._book, self._is_pending = model, ledger, book, is_pending
        _armed().add(self)

    def disarm(self) -> None:
        _armed().discard(self)

    def _own(self, params: list[Tensor]) -> list[Tensor]:
        ids = set(map(id, self._model.parameters()))
        return [param for param in params if id(param) in ids]

    def check_step(self, params: list[Tensor]) -> None:
        """Object to the step of an optimizer that is not private, if it would use raw data."""
        own = self._own(params)
        grads = [param.grad for param in own if param.grad is not None]
        if not all(map(is_as_released, grads)):
            self._object(_RAW_STEP, "an optimizer applied raw gradients to the model")
        elif own and self._is_pending():
            raise RuntimeError(_NO_GRADIENTS)

    def check_uncounted(self, params: list[Tensor]) -> None:
        if self._own(params):
            self._object(_UNCOUNTED, "a private optimizer took steps that the engine did not count")

    def _object(self, message: str, doubt: str) -> None:
        if self._book.is_looping:
            raise RuntimeError(message)
        self._ledger.doubt(doubt)
        warnings.warn(message, stacklevel=5)


def check_uncounted(params: list[Tensor]) -> None:
    """Object to the step of a private optimizer without a ledger, on a model that has one."""
    for guard in list(_armed()):
        guard.check_uncounted(params)


@functools.cache
def _armed() -> "weakref.WeakSet[Guard]":
    """The guards, behind one hook. torch offers no other way to see an optimizer made later."""
    guards: weakref.WeakSet[Guard] = weakref.WeakSet()

    def before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling() or not guards:
            return
        parts = optimizer, *vars(optimizer).values()  # a wrapper leaves the step to what it holds
        if any(isinstance(p, Optimizer) and hasattr(p, "original_optimizer") for p in parts):
            return
        if not _optimizer_state.is_being_initialized(optimizer):
            for guard in list(guards):
                guard.check_step([p for group in optimizer.param_groups for p in group["params"]])

    _torch_compat.quiet_step_hooks.add(before_step)
    register_optimizer_step_pre_hook(before_step)
    return guards
