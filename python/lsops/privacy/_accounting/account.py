"""Everything that has been spent on one data set, in a form that can be saved and merged."""

import math
import secrets
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .accountants import Accountant, mechanism_of, other_mechanism, with_history
from .history import Entry, History, Tally, count, entries, extend, tally

_UNITS = ("single records", "owners")
_WITHOUT_ID = "without id"  # the run of a file from Opacus or of format version 1
_BY_HAND = "by hand"  # starts the id of steps that a script put into the accountant itself
_ADDED = "extra"  # starts the id of other steps that no optimizer has taken here
_UNKNOWN_PAST = (
    "the optimizer resumed from a state of format version 1, which does not hold the budget "
    "that was spent; load that run's checkpoint, or its accountant's state, as well"
)
_REMOVED = "{} steps were removed from the accountant's history after they were counted"


class Account:
    """An accountant's steps, by the run that took them, and the reasons to doubt their count.

    A run is the life of one optimizer in one process, under a random id. Its count only grows, so
    two records of a run merge into the larger: loading twice counts once, and loses nothing.
    Scripts may also write to the accountant, whose history therefore stays the total. Such steps
    become a run of their own before they are saved or copied.

    Attributes:
        elements: The most noise values that one step draws.
        seeded: Whether any run had a seed; None if one was loaded that does not say.
        owners: Whether the units are owners, or the name of their column; None until that is said.
        is_dealt: Whether any run has had fixed batches, whose neighbours then hold for all.
        has_unknown_past: Whether a state was loaded that has steps, and does not say which.
        reached: For each order of shuffled epochs, the furthest that any run has come in it.
        spared: The releases that a stop for its results has spared the last run.
        taken: How many steps it has taken over from other runs on the same weights.
    """

    seeded: bool | None = False
    owners: bool | str | None = None
    is_dealt = has_unknown_past = False
    spared: Entry | None = None
    taken = 0

    def __init__(self, accountant: Accountant) -> None:
        self.accountant = accountant
        self.elements, self.reached = 0, Counter[str]()
        self._runs: dict[str, Tally] = {}
        self._doubts: dict[str, None] = {}
        self._flags: dict[str, Tensor] = {}

    @classmethod
    def of(cls, accountant: Accountant) -> "Account":
        """The one account of an accountant, which engines may share."""
        account: Account | None = vars(accountant).get("_lsops_account")
        if account is None or account.accountant is not accountant:  # as for a shallow copy
            account = vars(accountant)["_lsops_account"] = cls(accountant)
        return account

    def check_units(self, owners: bool | str) -> None:
        if self.accountant.history and owners != (self.owners or False):
            raise _other_units(self.owners, owners)

    def protect(self, owners: bool | str, is_dealt: bool) -> None:
        """Say what the coming steps protect."""
        self.check_units(owners)
        self.owners = owners
        self.is_dealt = is_dealt or (self.is_dealt and bool(self.accountant.history))

    def with_spared(self) -> Accountant:
        """The accountant whose epsilon may be claimed."""
        spared = [self.spared] if self.spared else []
        return with_history(self.accountant, [*self.accountant.history, *spared])

    def count_spared(self, but: int = 0) -> None:
        """Before another run goes on from there: an epsilon holds only for the planned steps.

        A run that resumes the stopped one takes ``but`` of them itself.
        """
        if self.spared and self.spared[2] > but:
            self._add({_new_id(_ADDED): [(*self.spared[:2], self.spared[2] - but)]})
        self.spared = None

    def shares_a_run(self, other: "Account") -> bool:
        return not self._runs.keys().isdisjoint(other._runs)

    def record(self, run: str, multiplier: float, rate: float) -> None:
        self.accountant.step(noise_multiplier=multiplier, sample_rate=rate)
        self._runs.setdefault(run, Counter())[multiplier, rate] += 1

    def doubt(self, reason: str) -> bool:
        """Note for good why epsilon does not hold, and say whether that is news."""
        is_new = reason not in self._doubts
        self._doubts[reason] = None
        return is_new

    def doubt_if(self, flag: Tensor, reason: str) -> None:
        """``doubt``, if a tensor is true. It is read when asked for, so that no step waits."""
        earlier = self._flags.get(reason)
        self._flags[reason] = flag if earlier is None else flag | earlier.to(flag.device)

    def is_doubted(self, device: torch.device, but: str) -> Tensor:
        """Whether there is a reason other than this one. It waits for no tensor."""
        found = torch.full((), bool(self._doubts), device=device)
        for reason in self._flags.keys() - {but}:
            found |= self._flags[reason].to(device).any()
        return found

    @property
    def doubts(self) -> list[str]:
        flagged = [reason for reason, flag in self._flags.items() if flag.item()]
        found = [*self._doubts, *flagged]
        is_explained = any(name.startswith((_WITHOUT_ID, _BY_HAND)) for name in self._runs)
        if self.has_unknown_past and not (is_explained or self._by_hand()):
            found.append(_UNKNOWN_PAST)
        if lost := (self._total() - tally(self.accountant.history)).total():
            found.append(_REMOVED.format(lost))
        return list(dict.fromkeys(found))

    def _total(self) -> Tally:
        total: Tally = Counter()
        for run in self._runs.values():
            total.update(run)
        return total

    def _by_hand(self) -> Tally:
        return tally(self.accountant.history) - self._total()

    def _name_steps_by_hand(self) -> None:
        if by_hand := self._by_hand():
            self._runs[_new_id(_BY_HAND)] = by_hand

    def __getstate__(self) -> dict[str, Any]:
        self._name_steps_by_hand()
        return vars(self)

    def state_dict(self) -> dict[str, Any]:
        self._name_steps_by_hand()
        return {
            "mechanism": mechanism_of(self.accountant),
            "elements": self.elements,
            "runs": {name: list(map(list, entries(run))) for name, run in self._runs.items()},
            "doubts": self.doubts,
            "seeded": self.seeded,
            "owners": self.owners or False,
            "is_dealt": self.is_dealt,
            "reached": dict(self.reached),
        }

    def check(self, state: Mapping[str, Any]) -> None:
        """Refuse a state that ``merge`` could not take in whole."""
        _check_whole(state)
        if state["mechanism"] != mechanism_of(self.accountant):
            raise other_mechanism(mechanism_of(self.accountant), state["mechanism"])
        is_open = self.owners is None and not self.accountant.history
        if steps_in(state) and not is_open and _owners_in(state) != (self.owners or False):
            raise _other_units(_owners_in(state), self.owners)

    def load(self, state: Mapping[str, Any] | None, history: History) -> None:
        """Check and merge an accountant's saved history, and the account beside it, if any."""
        state = completed(state, history, mechanism_of(self.accountant))
        self.check(state)
        self.merge(state)

    def merge(self, state: Mapping[str, Any]) -> None:
        """Take in the steps and doubts of a checked state that this account lacks."""
        self._doubts.update(dict.fromkeys(state["doubts"]))
        self.elements = max(self.elements, state["elements"])
        if not self.seeded and state.get("seeded") is not False:
            self.seeded = state.get("seeded")
        if steps_in(state):
            self.owners = _owners_in(state)
            self.is_dealt |= bool(state.get("is_dealt") or state.get("run", {}).get("dealing"))
        self.reached |= Counter(state.get("reached", {}))
        self._add(state["runs"])

    def take(self, state: Mapping[str, Any]) -> int:
        """``merge`` another run's state, and say how many steps that adds."""
        before = count(self.accountant.history)
        self.merge(state)
        self.taken += (added := count(self.accountant.history) - before)
        return added

    def join(self, state: Mapping[str, Any]) -> None:
        """``take`` another rank's state. Only the ids of optimizers are the same on all ranks."""
        runs = {name: run for name, run in state["runs"].items() if not _is_local(name)}
        runs[_new_id(_ADDED)] = entries(_local_steps(state) - _local_steps(self.state_dict()))
        self.take({**state, "runs": runs})

    def _add(self, runs: Mapping[str, History]) -> None:
        for name, run in runs.items():
            if news := tally(run) - self._runs.get(name, Counter()):
                for entry in entries(news):
                    extend(self.accountant.history, *entry)
                self._runs.setdefault(name, Counter()).update(news)


def completed(
    state: Mapping[str, Any] | None, history: History, mechanism: str, elements: int = 0
) -> dict[str, Any]:
    """A saved account, if there is one, with the steps that only the history beside it holds."""
    runs = {_WITHOUT_ID: history}
    bare = {"mechanism": mechanism, "elements": elements, "runs": runs, "doubts": []}
    _check_whole(bare)
    if state is None:
        return bare
    _check_whole(state)
    named = tally(entry for run in state["runs"].values() for entry in run)
    unnamed = [*state["runs"].get(_WITHOUT_ID, ()), *entries(tally(history) - named)]
    return {**state, "runs": {**state["runs"], _WITHOUT_ID: unnamed}}


def _check_whole(state: Mapping[str, Any]) -> None:
    try:
        is_whole = (
            all(_is_entry(*entry) for run in state["runs"].values() for entry in run)
            and all(isinstance(text, str) for text in (state["mechanism"], *state["doubts"]))
            and isinstance(state["elements"], int)
            and isinstance(_owners_in(state), (bool, str))
            and all(type(steps) is int for steps in state.get("reached", {}).values())
        )
    except (AttributeError, KeyError, TypeError):
        is_whole = False
    if not is_whole:
        raise ValueError("the saved privacy account is damaged; load an earlier checkpoint")


def steps_in(state: Mapping[str, Any]) -> int:
    return sum(map(count, state["runs"].values()))


def _new_id(kind: str) -> str:
    return f"{kind} {secrets.token_hex(8)}"


def _is_local(name: str) -> bool:
    return name.startswith((_BY_HAND, _ADDED))


def _local_steps(state: Mapping[str, Any]) -> Tally:
    return tally(entry for name, run in state["runs"].items() if _is_local(name) for entry in run)


def _owners_in(state: Mapping[str, Any]) -> Any:
    return state.get("owners", state.get("run", {}).get("has_owners", False))


def _other_units(*kinds: bool | str | None) -> ValueError:
    earlier, new = (
        f"the owners in {each!r}" if isinstance(each, str) else _UNITS[bool(each)] for each in kinds
    )
    return ValueError(
        f"the earlier steps protect {earlier}, and the new ones {new}, so the two cannot be added; "
        "use the same units"
    )


def _is_entry(multiplier: float, rate: float, steps: int) -> bool:
    return bool(0 <= multiplier < math.inf and 0 <= rate <= 1 and steps >= 0 and steps % 1 == 0)
