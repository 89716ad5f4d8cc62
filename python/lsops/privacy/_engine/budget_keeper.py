"""The half of the engine that reports, saves and resumes what has been spent."""

import dataclasses
import math
import warnings
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.types import FileLike

from .. import _checkpoints
from .._accounting import accountants, budget
from .._accounting.account import Account
from .._accounting.accountants import Accountant
from .._accounting.history import count
from .._accounting.ledger import Ledger
from .._distributed.fsdp import checkpoints as sharded_checkpoints
from .._report import PrivacyReport, make_report
from .pickling import CopiesWhole

_REPLACED = "the accountant was replaced after make_private; use its load_state_dict instead"


class BudgetKeeper(CopiesWhole):
    """An accountant, with a ledger for each call of ``make_private``."""

    def __init__(self, accountant: str, mechanism: str) -> None:
        self._ledgers: list[Ledger] = []
        self.accountant = accountants.create(accountant, mechanism)
        self._accountant_name = accountant
        self._accountant_options: dict[str, Any] = {}
        self._settings: dict[str, Any] = {}  # of the last make_private, as a report shows them

    @property
    def accountant(self) -> Accountant:
        return self._accountant

    @accountant.setter
    def accountant(self, accountant: Accountant) -> None:
        account = Account.of(accountant)
        for ledger in self._ledgers:
            if account not in ledger.accounts:
                for each in account, *ledger.accounts:  # for the report, and the optimizer's state
                    each.doubt(_REPLACED)
        self._accountant = accountant

    @property
    def _account(self) -> Account:
        return Account.of(self.accountant)

    @property
    def sample_rate(self) -> float | None:
        """Each example's chance to be in a batch, as of the last ``make_private``."""
        return self._settings.get("sample_rate")

    @property
    def expected_batch_size(self) -> float | None:
        """What a mean loss's sum is divided by, over all ranks."""
        return self._settings.get("expected_batch_size")

    @property
    def steps(self) -> int:
        """How many steps have been counted, those of resumed runs included."""
        return count(self.accountant.history)

    def get_epsilon(self, delta: float) -> float:
        """An upper bound on the epsilon spent so far. It is infinite where none can be claimed."""
        spent, doubts = self._epsilon(delta), self._account.doubts
        for doubt in doubts:
            warnings.warn(f"epsilon does not hold, and is infinite: {doubt}", stacklevel=2)
        return math.inf if doubts else spent

    def report(self, delta: float) -> PrivacyReport:
        """The guarantee so far, with its settings, its assumptions and every doubt."""
        found = make_report(self._epsilon(delta), delta, self.accountant, self._account.doubts)
        last: dict[str, Any] = {} if self._settings else {"seeded": found.seeded or None}
        last |= {"noise_multiplier": found.noise_multiplier} if found.steps else {}
        return dataclasses.replace(found, **{**self._settings, **last})

    def save_checkpoint(
        self,
        *,
        path: FileLike,
        module: nn.Module,
        optimizer: Optimizer | None = None,
        noise_scheduler: Any = None,
        grad_clip_scheduler: Any = None,
        checkpoint_dict: Mapping[str, Any] | None = None,
        module_state_dict_kwargs: Mapping[str, Any] | None = None,
        torch_save_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """Save the spent budget with the states given. The file holds no key and no raw gradient.

        After any failure or crash, ``path`` holds the earlier file or the new one, whole. For a
        sharded model it is a directory, and every rank makes the call.
        """
        write = sharded_checkpoints.writer(module, path, self._account) or _checkpoints.write
        schedulers = noise_scheduler, grad_clip_scheduler
        states = _checkpoints.gather(
            self.accountant, module, optimizer, schedulers, module_state_dict_kwargs or {}
        )
        write({**(checkpoint_dict or {}), **states}, path, torch_save_kwargs or {})

    def load_checkpoint(
        self,
        *,
        path: FileLike,
        module: nn.Module,
        optimizer: Optimizer | None = None,
        noise_scheduler: Any = None,
        grad_clip_scheduler: Any = None,
        module_load_dict_kwargs: Mapping[str, Any] | None = None,
        torch_load_kwargs: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Resume from this engine's checkpoint or from Opacus's, and return its other entries.

        It changes everything or nothing. The saved steps are added to those counted here.
        """
        read = sharded_checkpoints.reader(module, path) or _checkpoints.read
        checkpoint, saved = read(path, torch_load_kwargs or {})
        is_laplace = checkpoint["privacy_accountant_state_dict"].get("mechanism") == "laplace"
        accountant = self._accountant_for("laplace" if is_laplace else "gaussian")
        schedulers = noise_scheduler, grad_clip_scheduler
        options = module_load_dict_kwargs or {}
        _checkpoints.restore(checkpoint, saved, accountant, module, optimizer, schedulers, options)
        self.accountant = accountant
        return checkpoint

    def _budget_state(self) -> dict[str, Any]:
        """What has been spent, in plain values."""
        return {
            "accountant": self._accountant_name,
            "account": self._account.state_dict(),
            "options": self._accountant_options,
            "settings": self._settings,
        }

    def _resume_budget(self, state: Mapping[str, Any]) -> None:
        self._account.merge(state["account"])
        self._accountant_options, self._settings = state["options"], state["settings"]

    def _epsilon(self, delta: float) -> float:
        planned, elements = self._account.with_spared(), self._account.elements
        return budget.claim(planned, delta, elements, self._accountant_options)

    def _accountant_for(self, mechanism: str) -> Accountant:
        current = accountants.mechanism_of(self.accountant)
        if mechanism == current:
            return self.accountant
        other = accountants.create(self._accountant_name, mechanism)
        if self._ledgers or self.accountant.history:
            raise accountants.other_mechanism(current, mechanism)
        return other
