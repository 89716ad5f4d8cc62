"""Counts the steps that another run or engine has taken on the same weights."""

import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _torch_compat
from .._sharding import layout
from ._accounting.account import Account, steps_in
from ._accounting.history import tally
from ._clipping.model_state import parameters_in
from ._distributed.ranks import probes


class Data(NamedTuple):
    """A data set, which it keeps alive only where Python allows no weak reference."""

    get: Callable[[], Any]
    size: int

    @classmethod
    def of(cls, dataset: Any) -> "Data":
        is_weak = hasattr(dataset, "__weakref__")
        get = weakref.ref(dataset) if is_weak else lambda: dataset
        return cls(get, len(dataset))

    def may_be(self, other: "Data") -> bool:
        """Unless its length or its records show otherwise, since a script may make it again."""
        one, two = self.get(), other.get()
        if self.size != other.size:
            return False
        return one is two or one is None or two is None or probes(one) == probes(two)


class _Left:
    """What an optimizer's last step has left, with the parameters by their ids."""

    def __init__(self, account: Account, optimizer: Optimizer, data: Data) -> None:
        self.account, self.optimizer, self.data = account, weakref.ref(optimizer), data
        self.versions: dict[int, int] = {}
        self.samples: dict[int, Tensor] = {}

    def is_in(self, model: nn.Module) -> bool:
        """Whether any parameter is as it was. Only a sample shows a write through ``.data``."""
        version, samples = _torch_compat.version_or_zero, self.samples
        kept = [p for p in model.parameters() if self.versions.get(id(p)) == version(p)]
        same = [_first_values(p).equal(samples[id(p)].to(p)) for p in kept if id(p) in samples]
        return any(same) if same else bool(kept)


# By layer, since runs may share no more. An attribute would go into its copies and pickles.
_LAST_STEPS: "weakref.WeakKeyDictionary[nn.Module, _Left]" = weakref.WeakKeyDictionary()


class EarlierSteps:
    """For one optimizer.

    Attributes:
        taken: How many it has added to the account.
    """

    _latest: ClassVar[Callable[[], _Left | None]] = staticmethod(lambda: None)

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, data: Data, account: Account
    ) -> None:
        self._model, self._account, self._own = model, account, _Left(account, optimizer, data)
        self.taken, self._has_warned = 0, False

    def before_step(self) -> bool:
        """Whether another has stepped since. Weights that were loaded meanwhile start afresh."""
        own = self._own
        if EarlierSteps._latest() is own:
            return False
        found = dict.fromkeys(map(_LAST_STEPS.get, self._model.modules()))
        others = [left for left in found if left and left.account is not self._account]
        for left in others:
            ours, theirs = (tally(each.account.accountant.history) for each in (own, left))
            is_copied = not own.versions and theirs <= ours  # into the account, by the script
            is_continued = not is_copied and left.is_in(self._model) and left.data.may_be(own.data)
            if is_continued or left.optimizer() is own.optimizer():
                self.take(left.account.state_dict())
        return bool(others)

    def after_step(self, params: list[Tensor]) -> None:
        own, earlier = self._own, self._own.versions
        own.versions = dict(
            zip(map(id, params), map(_torch_compat.version_of, params), strict=True)
        )
        some = params[:: len(params) // 3 + 1]
        own.samples = {id(param): _first_values(param).clone() for param in some}
        if EarlierSteps._latest() is not own or own.versions.keys() != earlier.keys():
            EarlierSteps._latest = weakref.ref(own)
            for layer in self._model.modules():
                if not own.versions.keys().isdisjoint(map(id, parameters_in([layer]))):
                    _LAST_STEPS[layer] = own

    def take(self, earlier: Mapping[str, Any] | None) -> None:
        if not (earlier and steps_in(earlier)):
            return
        before = steps_in(self._account.state_dict())
        try:
            self._account.check(earlier)
        except ValueError:
            counted = "lacks, since they have another mechanism or other units"
        else:
            self._account.merge(earlier)
            self.taken += (added := steps_in(self._account.state_dict()) - before)
            counted = "counts on top of its own" * bool(added)
        if counted and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"the model has taken private steps before, which this run's report {counted}; to "
                "go on with that run, load it, and for an unrelated one, start from new weights "
                "and a new optimizer",
                stacklevel=5,
            )


def _first_values(param: Tensor) -> Tensor:
    own = layout.local(param.detach())
    return own.as_strided((min(own.numel(), 8),), (1,)) if own.is_contiguous() else own.new_empty(0)
