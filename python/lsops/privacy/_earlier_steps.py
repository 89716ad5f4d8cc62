"""Counts the steps that another run or engine has taken on the same weights."""

import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _torch_compat
from .._sharding import layout
from ._accounting.account import Account, steps_in
from ._accounting.history import tally


class _Left(NamedTuple):
    account: Account
    optimizer: "weakref.ref[Optimizer]"
    dataset: Callable[[], Any]
    param: int  # the id of one, with its version and its first values
    version: int
    values: Tensor

    def is_in(self, model: nn.Module) -> bool:
        """A write through ``.data`` leaves the version as it was."""
        param = next((each for each in model.parameters() if id(each) == self.param), None)
        if param is None or _torch_compat.version_of(param) != self.version:
            return False
        return _first_values(param).equal(self.values.to(param.device, param.dtype))


# They share nothing but the model, and an attribute would go into its copies and pickles.
_LAST_STEP: "weakref.WeakKeyDictionary[nn.Module, _Left]" = weakref.WeakKeyDictionary()


def reference_to(dataset: Any) -> Callable[[], Any]:
    """A weak one where Python allows it."""
    return weakref.ref(dataset) if hasattr(dataset, "__weakref__") else lambda: dataset


class EarlierSteps:
    """For one optimizer, on the data set of a ``reference_to`` it.

    Attributes:
        taken: How many it has added to the account.
    """

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, dataset: Callable[[], Any], account: Account
    ) -> None:
        self._model, self._optimizer, self._account = model, optimizer, account
        self._dataset, self.taken = dataset, 0
        self._has_warned = self._has_stepped = False

    def before_step(self) -> bool:
        """Whether another has taken the last step. Weights loaded since then start afresh."""
        left = _LAST_STEP.get(self._model)
        if left is None or left.account is self._account:
            return False
        is_first = not self._has_stepped  # so any steps in the account are the script's own copy
        own, theirs = (tally(each.accountant.history) for each in (self._account, left.account))
        is_continued = left.dataset() is self._dataset() and not (is_first and theirs <= own)
        if (is_continued and left.is_in(self._model)) or left.optimizer() is self._optimizer:
            self.take(left.account.state_dict())
        return True

    def after_step(self, params: list[Tensor]) -> None:
        param = params[len(params) // 4]  # a script may replace the first layer or the last
        mark = id(param), _torch_compat.version_of(param), _first_values(param).clone()
        optimizer, self._has_stepped = weakref.ref(self._optimizer), True
        _LAST_STEP[self._model] = _Left(self._account, optimizer, self._dataset, *mark)

    def take(self, earlier: Mapping[str, Any]) -> None:
        own = self._account.state_dict()
        is_alike = earlier["mechanism"] == own["mechanism"]
        if is_alike:
            self._account.merge(earlier)
        added = steps_in(self._account.state_dict()) - steps_in(own)
        self.taken += added
        if (added or not is_alike) and not self._has_warned:
            self._has_warned = True
            counted = "counts on top of its own" if is_alike else "lacks, so add the two epsilons"
            warnings.warn(
                f"the model has taken private steps before, which this run's report {counted}; to "
                "go on with that run, load it, and for an unrelated one, start from new weights "
                "and a new optimizer",
                stacklevel=4,
            )


def _first_values(param: Tensor) -> Tensor:
    own = layout.local(param.detach())
    return own.as_strided((min(own.numel(), 8),), (1,)) if own.is_contiguous() else own.new_empty(0)
