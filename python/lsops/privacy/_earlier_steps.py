"""Counts the steps that another run or engine has taken on the same weights."""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _torch_compat
from .._sharding import layout
from ._accounting.account import Account, steps_in
from ._accounting.history import tally
from ._clipping.batches import is_dense
from ._clipping.model_state import parameters_in
from ._distributed.ranks import probes

_SAMPLE = 256  # values of a parameter
_PHASES = 8  # earlier runs to whose start a reset is seen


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
        with contextlib.suppress(Exception):  # its file may be closed by now
            if one is not two and (ours := probes(one)) and (theirs := probes(two)):
                return ours == theirs
        return True


class _Start(NamedTuple):
    """The samples before an optimizer's first step, and what its account held then."""

    samples: dict[int, Tensor]
    spent: Mapping[str, Any]


class _Left:
    """What an optimizer's last step has left, with the parameters by their ids.

    Attributes:
        starts: Those of the phases that have led to this one, and last its own.
        ids: Those of the parameters at its start, by their places, which may get new ones.
    """

    def __init__(self, account: Account, optimizer: Optimizer, data: Data) -> None:
        self.account, self.optimizer, self.data = account, weakref.ref(optimizer), data
        self.versions: dict[int, int] = {}
        self.samples: dict[int, Tensor] = {}
        self.starts = [_Start({}, {"runs": {}})]
        self.ids: dict[tuple[int, str], int] = {}

    def spent_on(self, model: nn.Module, is_loaded: bool) -> tuple[Mapping[str, Any] | None, bool]:
        """The steps that are in its weights, and whether some of those are just as they were left.

        A script may have pruned, averaged, merged or reset them. If it has loaded them with their
        budget, that says what they hold.
        """
        version, (*phases, (first, earlier)) = _torch_compat.version_or_zero, self.starts
        kept = {id(p) for p in model.parameters() if self.versions.get(id(p)) == version(p)}
        last = first | self.samples  # also of frozen ones, into which an adapter may be merged
        params = {self.ids.get(place, id(p)): p for place, p in _by_place(model).items()}
        now = {k: _first_values(params[k]) for k in params.keys() & last.keys()}
        back = _alike(now, first)  # which may also be because no step has moved it
        same = _alike(now, self.samples) - (back - kept)
        is_kept = bool(same or (kept and kept.isdisjoint(self.samples)))
        if is_loaded and not is_kept:
            return None, False
        undone = [spent for samples, spent in phases if _alike(now, samples) == samples.keys()]
        if undone and not is_kept:
            return max(undone, key=steps_in), False
        if is_kept or any(_is_near(now[key], last[key]) for key in now.keys() - back):
            self.account.count_spared()
            return self.account.state_dict(), is_kept
        return earlier if back & self.versions.keys() else None, False

    def starts_before(self, samples: dict[int, Tensor]) -> list[_Start]:
        """Those that the next run's samples differ from in each parameter that was trained."""
        same = (start for start in self.starts if start.samples.keys() == samples.keys())
        return [start for start in same if _alike(samples, start.samples).isdisjoint(self.versions)]


# By layer, since runs may share no more, and then by whether it was trained or frozen. An attribute
# would go into its copies and pickles.
_LAST_STEPS = weakref.WeakKeyDictionary[nn.Module, dict[bool, _Left]]()


class EarlierSteps:
    """For one optimizer."""

    _latest: ClassVar[Callable[[], _Left | None]] = staticmethod(lambda: None)

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, data: Data, account: Account
    ) -> None:
        self._model, self._account, self._own = model, account, _Left(account, optimizer, data)
        self._taken_before, self._has_warned = account.taken, False

    @property
    def taken(self) -> int:
        """How many have been added to the account, also because another rank has found them."""
        return self._account.taken - self._taken_before

    def before_step(self) -> bool:
        """Whether another has stepped since."""
        own = self._own
        if EarlierSteps._latest() is own:
            return False
        tables = filter(None, map(_LAST_STEPS.get, self._model.modules()))
        found = dict.fromkeys(left for table in tables for left in table.values())
        others = [left for left in found if left.account is not self._account]
        ours = tally(self._account.accountant.history)
        for left in others:
            theirs = tally(left.account.accountant.history)
            is_copied = not own.versions and theirs <= ours  # into the account, by the script
            is_loaded = not own.versions and self._account.shares_a_run(left.account)
            if left.optimizer() is own.optimizer():
                left.account.count_spared()
                self.take(left.account.state_dict())
            elif not is_copied:
                spent, is_kept = left.spent_on(self._model, is_loaded)
                if spent and (is_kept or left.data.may_be(own.data)):
                    self.take(spent)
                elif spent and steps_in(spent):  # as for the next client of a federation
                    self._warn("lacks, since they were on other records")
        if not own.versions:
            params = _by_place(self._model)
            own.ids = {place: id(param) for place, param in params.items()}
            first = _samples_of(params.values())
            phases = [start for left in found for start in left.starts_before(first)]
            own.starts = [*phases[-_PHASES:], _Start(first, self._account.state_dict())]
        return bool(others)

    def after_step(self, params: list[Tensor]) -> None:
        own, earlier = self._own, self._own.versions
        own.versions = earlier | dict(
            zip(map(id, params), map(_torch_compat.version_of, params), strict=True)
        )
        own.samples |= _samples_of(params[:: len(params) // 3 + 1])
        if EarlierSteps._latest() is not own or own.versions.keys() != earlier.keys():
            EarlierSteps._latest = weakref.ref(own)
            for layer in self._model.modules():
                for param in parameters_in([layer]):
                    _LAST_STEPS.setdefault(layer, {})[id(param) in own.versions] = own

    def take(self, earlier: Mapping[str, Any] | None) -> None:
        if not (earlier and steps_in(earlier)):
            return
        try:
            self._account.check(earlier)
        except ValueError:
            return self._warn("lacks, since they have another mechanism or other units")
        if self._account.take(earlier):
            self._warn("counts on top of its own")

    def _warn(self, counted: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"the model has taken private steps before, which this run's report {counted}; to "
                "go on with that run, load it, and for an unrelated one, start from new weights "
                "and a new optimizer",
                stacklevel=6,
            )


def _by_place(model: nn.Module) -> dict[tuple[int, str], Tensor]:
    """The parameters that have values, by their layer's id and their name."""
    return {
        (id(layer), name): param
        for layer in model.modules()
        for name, param in _torch_compat.parameters_of(layer).items()
        if param is not None and _has_values(param)
    }


def _has_values(param: Tensor) -> bool:
    is_plain = type(param) is nn.Parameter or param.requires_grad or layout.is_sharded(param)
    return is_plain and not nn.parameter.is_lazy(param) and is_dense(param) and not param.is_meta


def _samples_of(params: Iterable[Tensor]) -> dict[int, Tensor]:
    """By their ids, a copy of their first values. Only that shows a write through ``.data``."""
    return {id(param): _first_values(param).clone() for param in params}


def _first_values(param: Tensor) -> Tensor:
    own = layout.local(param.detach())
    if own.is_contiguous():
        return own.as_strided((min(own.numel(), _SAMPLE),), (1,))
    return own[: -(-_SAMPLE // own[0].numel())].flatten()[:_SAMPLE]


def _alike(one: dict[int, Tensor], other: dict[int, Tensor]) -> set[int]:
    """The keys whose samples are equal."""
    return {key for key in one.keys() & other.keys() if one[key].equal(other[key].to(one[key]))}


def _is_near(one: Tensor, other: Tensor) -> bool:
    """Whether two samples agree but for rounding, or correlate as new weights would not."""
    if one.shape != other.shape:
        return False
    both = torch.stack([one.cpu().double(), other.cpu().double()])
    is_alike = len(one) > 16 and both.corrcoef()[0, 1] > 4 / len(one) ** 0.5
    return bool(is_alike) or both[0].allclose(both[1], 1e-2)
