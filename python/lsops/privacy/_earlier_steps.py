"""Counts the steps that another run or engine has taken on the same weights."""

import warnings
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _torch_compat
from ._accounting.account import Account, steps_in


class _Left(NamedTuple):
    account: Account
    optimizer: "weakref.ref[Optimizer]"
    dataset: int
    versions: dict[int, int]  # by the parameters' ids


# They share nothing but the model, and an attribute would go into its copies and pickles.
_LAST_STEP: "weakref.WeakKeyDictionary[nn.Module, _Left]" = weakref.WeakKeyDictionary()


class EarlierSteps:
    """For one optimizer, on the data set that has this ``id``.

    Attributes:
        taken: How many it has added to the account.
    """

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, dataset: int, account: Account
    ) -> None:
        self._model, self._optimizer, self._account = model, optimizer, account
        self._dataset, self._has_warned, self.taken = dataset, False, 0

    def before_step(self) -> bool:
        """Whether another has taken the last step. Weights loaded since then start afresh."""
        left = _LAST_STEP.get(self._model)
        if left is None or left.account is self._account:
            return False
        is_kept = bool(left.versions.items() & _versions(self._model.parameters()).items())
        if (is_kept and left.dataset == self._dataset) or left.optimizer() is self._optimizer:
            self.take(left.account.state_dict())
        return True

    def after_step(self, params: list[Tensor]) -> None:
        optimizer = weakref.ref(self._optimizer)
        _LAST_STEP[self._model] = _Left(self._account, optimizer, self._dataset, _versions(params))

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


def _versions(params: Iterable[Tensor]) -> dict[int, int]:
    return {id(param): _torch_compat.version_of(param) for param in params}
