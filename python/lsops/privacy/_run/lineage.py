"""Follows the steps that others take on a run's weights: another run's, and a script's own."""

import functools
import warnings
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from ... import _torch_compat
from .._accounting.account import Account, steps_in
from .._clipping.released import is_as_released
from .._optimizer_state import is_being_initialized

_RAW_STEP = (
    "the script stepped the run's optimizer on gradients that have no noise; the run takes its own "
    "steps, so remove backward() and step(), and train on public data with another optimizer"
)


class _Left(NamedTuple):
    account: Account
    optimizer: "weakref.ref[Optimizer]"
    dataset: int
    versions: list[int]


# Two runs share nothing but the model, and an attribute would go into its copies and pickles.
_LAST_STEP: "weakref.WeakKeyDictionary[nn.Module, _Left]" = weakref.WeakKeyDictionary()


class Lineage:
    def __init__(
        self, model: nn.Module, optimizer: Optimizer, dataset: Any, account: Account
    ) -> None:
        self._model, self._optimizer, self._account = model, optimizer, account
        self._dataset, self._has_warned = id(dataset), False
        self._watch: RemovableHandle | None = None

    def _versions(self) -> list[int]:
        groups = self._optimizer.param_groups
        return [_torch_compat.version_of(param) for group in groups for param in group["params"]]

    def before_step(self) -> bool:
        """Whether another run has taken the last step. Weights loaded since then start afresh."""
        left = _LAST_STEP.get(self._model)
        if left is None or left.account is self._account:
            return False
        is_continued = (left.dataset, left.versions) == (self._dataset, self._versions())
        if is_continued or left.optimizer() is self._optimizer:
            self.take(left.account.state_dict())
        return True

    def before_update(self) -> None:
        if self._watch is not None:  # a hook would cost the optimizer its fused pass
            self._watch.remove()

    def after_update(self) -> None:
        hook = functools.partial(_doubt_raw_step, self._account)
        self._watch = self._optimizer.register_step_pre_hook(hook)
        optimizer = weakref.ref(self._optimizer)
        _LAST_STEP[self._model] = _Left(self._account, optimizer, self._dataset, self._versions())

    def take(self, earlier: Mapping[str, Any]) -> None:
        own = self._account.state_dict()
        is_alike = earlier["mechanism"] == own["mechanism"]
        if is_alike:
            self._account.merge(earlier)
        is_news = not is_alike or steps_in(self._account.state_dict()) > steps_in(own)
        if is_news and not self._has_warned:
            self._has_warned = True
            counted = "counts on top of its plan" if is_alike else "lacks, so add the two epsilons"
            warnings.warn(
                f"the model has taken private steps before, which this run's report {counted}; to "
                "go on with that run, load it, and for an unrelated one, start from new weights "
                "and a new optimizer",
                stacklevel=4,
            )


def _doubt_raw_step(account: Account, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    grads = (param.grad for group in optimizer.param_groups for param in group["params"])
    is_raw = any(grad is not None and not is_as_released(grad) for grad in grads)
    if is_raw and not is_being_initialized(optimizer) and account.doubt(_RAW_STEP):
        warnings.warn(f"from here on, epsilon is infinite: {_RAW_STEP}", stacklevel=4)
