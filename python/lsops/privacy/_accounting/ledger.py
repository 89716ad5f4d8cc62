"""Writes one private optimizer's releases into the account."""

import copy
import os
import secrets
import warnings
from collections.abc import Mapping
from typing import Any, Protocol

from torch import Tensor

from .account import Account
from .history import count


class Sampler(Protocol):
    def position(self) -> int:
        """The batch at which a seeded run would go on."""

    def seek(self, position: int) -> None: ...


class Ledger:
    """Counts under an id of its own, so that saved states merge.

    Attributes:
        accounts: Where they are counted: a copied optimizer also reports to the original engine.
        plan: The count of steps at which a calibrated run ends, and its target epsilon.
    """

    def __init__(self, account: Account, sampler: Sampler) -> None:
        self.accounts, self._sampler = [account], sampler
        self.plan: tuple[int, float] | None = None
        self._run: tuple[int, str] | None = None

    @property
    def run(self) -> str:
        """The id under which steps are counted. A copy or a forked process has a new one."""
        if self._run is None or self._run[0] != os.getpid():
            self._run = os.getpid(), secrets.token_hex(8)
        return self._run[1]

    @run.setter
    def run(self, shared: str) -> None:
        self._run = os.getpid(), shared

    def doubt(self, reason: str) -> None:
        if any([account.doubt(reason) for account in self.accounts]):  # noqa: C419
            warnings.warn(
                f"from here on, epsilon does not hold, and is infinite: {reason}", stacklevel=2
            )

    def doubt_if(self, flag: Tensor, reason: str) -> None:
        for account in self.accounts:
            account.doubt_if(flag, reason)

    def check_room(self, others: int) -> None:
        """So many of the account's steps are another run's, and take none of the plan's."""
        if self.plan and count(self.accounts[0].accountant.history) - others >= self.plan[0]:
            raise RuntimeError(
                f"the {self.plan[0]} planned steps have spent target_epsilon={self.plan[1]:g}, so "
                "this one was not taken. Give make_private_with_epsilon the epochs or steps that "
                "the loop runs. To spend more, call it or make_private again on the same engine, "
                "with the objects that it returned"
            )

    def record(self, noise_multiplier: float, rate: float, elements: int) -> None:
        self.note_elements(elements)
        for account in self.accounts:
            account.record(self.run, noise_multiplier, rate)

    def note_elements(self, elements: int) -> None:
        for account in self.accounts:
            account.elements = max(account.elements, elements)

    def state_dict(self) -> dict[str, Any]:
        """The account, and the batch at which a seeded run goes on."""
        first, *copies = self.accounts
        for account in copies:
            first.merge(account.state_dict())
        return {"account": first.state_dict(), "batches": self._sampler.position()}

    def check(self, account: Mapping[str, Any]) -> None:
        self.accounts[0].check(account)

    def merge(self, account: Mapping[str, Any]) -> None:
        for own in self.accounts:
            own.merge(account)

    def seek(self, batches: int) -> None:
        self._sampler.seek(batches)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Ledger":
        # A copied optimizer spends the same data's budget. It reports to the same engine, and to
        # that engine's copy, in case one is being made along with it.
        twin = memo[id(self)] = copy.copy(self)
        twin._run, twin._sampler = None, copy.deepcopy(self._sampler, memo)
        copies = copy.deepcopy(self.accounts, memo)
        twin.accounts = [*self.accounts, *dict.fromkeys([copies[0], copies[-1]])]
        return twin
