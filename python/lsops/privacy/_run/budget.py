"""What a run has spent, how far it has come, and the noise at which it meets its plan."""

import contextlib
import copy
import functools
import hashlib
import math
import secrets
import warnings
from collections.abc import Mapping
from typing import Any

from .._accounting import accountants, budget
from .._accounting.account import Account
from .._accounting.history import count
from .._plan import Plan, Schedule

_CLOSE = 0.99  # the share of the target at which an earlier noise multiplier is kept
_DEAR = 1.25  # so much more noise on all later steps is not worth the rest of one block


class Budget:
    """Counts releases in an account, and steps by the process that took them.

    Its state is the account's, with the progress under "run". Each count only grows, so two states
    merge into the larger counts, and no load gives steps back.

    Attributes:
        name: The id under which this process counts.
        order: Names the orders of shuffled epochs, so that a resumed run goes on within its epoch.
    """

    def __init__(
        self, plan: Plan, schedule: Schedule, dealt: str, owners: bool | str, shared: Account | None
    ) -> None:
        """``dealt`` is what is public of the units' order, which a shuffled epoch must keep.

        ``owners`` says whether the units are owners, or names their column.
        Given a ``shared`` account, it counts there, and the plan's epsilon covers all of that.
        """
        self._plan, self._schedule, self._is_shared = plan, schedule, shared is not None
        self.account = shared or Account.of(accountants.create("prv", plan.mechanism))
        self.name = self.order = secrets.token_hex(8)
        self._dealing = [dealt, plan.batch_size, schedule.period] * (plan.sampling == "shuffle")
        self.account.protect(owners, bool(self._dealing))
        self._taken: dict[str, int] = {}
        self._paid = -1, 0.0  # the last epoch that was counted, and at what noise
        self._multiplier: float | None = plan.noise_multiplier
        self._earlier: float | None = None  # the noise of the run that was resumed
        self._idle_until = 0

    @property
    def steps(self) -> int:
        return sum(self._taken.values())

    def noise_multiplier(self) -> float:
        """The plan's own, or that at which the remaining steps reach its epsilon."""
        if self._multiplier is None:
            self._multiplier = self._calibrated()
        return self._multiplier

    def is_idle(self) -> bool:
        """Whether the next step is one that the plan cannot pay for, and so releases nothing."""
        self.noise_multiplier()
        return self.steps < self._idle_until

    def interrupt_block(self) -> None:
        """Have the remaining steps of a block with correlated noise count as a new release."""
        if self.steps % self._schedule.period and self._plan.sampling == "poisson":
            self._pay_again()

    def _pay_again(self) -> None:
        self._paid, self._idle_until = (-1, self._paid[1]), 0
        self._multiplier, self._earlier = self._plan.noise_multiplier, self._paid[1] or None

    def count(self) -> int:
        """Count a step, before anything is made of it. No two get the same number back."""
        multiplier = self.noise_multiplier()
        if not (self._is_paid(multiplier) or self.is_idle()):
            self.account.record(self.name, multiplier, self._schedule.rate)
            self._paid = self.steps // self._schedule.period, multiplier
        self._taken[self.name] = self._taken.get(self.name, 0) + 1
        if self._dealing:
            self.account.reached[self.order] = self.steps
        return self.steps - 1

    def leave_used_order(self) -> bool:
        """Whether another run has gone further in this order, so that the epoch is paid anew."""
        order = self.order
        while self.account.reached[self.order] > self.steps:  # alike on every rank
            self.order = hashlib.sha256(self.order.encode()).hexdigest()[:16]
        if self.order != order:
            self._pay_again()
        return self.order != order

    def _is_paid(self, multiplier: float) -> bool:
        """Whether the next step lies within a shuffled epoch or a block that has been counted."""
        epoch, within = divmod(self.steps, self._schedule.period)
        return within > 0 and epoch == self._paid[0] and multiplier >= self._paid[1]

    def _releases_left(self, is_paid: bool) -> int:
        steps, _, period = self._schedule
        return -(-steps // period) - self.steps // period - is_paid if self.steps < steps else 0

    def _calibrated(self) -> float:
        plan, rate, accountant = self._plan, self._schedule.rate, self.account.accountant
        runs = self.account.state_dict()["runs"]
        names = runs if self._is_shared else self._taken
        spent = [tuple(entry) for name in names for entry in runs.get(name, ())]
        assert plan.epsilon is not None
        if self._earlier is not None:
            trial, left = copy.copy(accountant), self._releases_left(self._is_paid(self._earlier))
            trial.history = [*spent, (self._earlier, rate, left)]
            total = budget.epsilon(trial, plan.delta, self.account.elements, {})
            least = _CLOSE * plan.epsilon if left else 0  # the rest of an epoch keeps its noise
            if not self._releases_left(False) or least <= total <= plan.epsilon:
                return self._earlier
        goal: Any = {"target": plan.epsilon, "delta": plan.delta, "tolerance": None, "options": {}}
        search = functools.partial(
            budget.calibrate,
            accountant,
            rate=rate,
            elements=self.account.elements,
            earlier=spent,
            **goal,
        )
        if self._is_paid(math.inf) and (left := self._releases_left(True)):
            multiplier = search(steps=left)
            if self._is_paid(multiplier):
                return multiplier
        is_interrupted = plan.sampling == "poisson" and self.steps % self._schedule.period
        if not (is_interrupted and self._earlier):
            return search(steps=max(self._releases_left(False), 1))
        left = self._releases_left(True)
        steps, _, period = self._schedule
        without = search(steps=left) if left else search(steps=-(-steps // period), earlier=())
        with contextlib.suppress(ValueError):
            if (multiplier := search(steps=left + 1)) <= _DEAR * without:
                return multiplier
        self._idle_until = min(self.steps - self.steps % period + period, steps)
        warnings.warn(
            f"a block of correlated steps was interrupted, and epsilon has no room for another, so "
            f"its last {self._idle_until - self.steps} steps will change nothing; to lose none, "
            f"save and change layers only after a multiple of {period} steps",
            stacklevel=5,
        )
        return without

    def note_elements(self, elements: int) -> None:
        """How many draws a step makes. A block is one release of all its steps' draws."""
        steps = self._schedule.period if self._plan.sampling == "poisson" else 1
        self.account.elements = max(
            self.account.elements, steps * (elements + 4 * self._plan.monitor)
        )

    def state_dict(self) -> dict[str, Any]:
        progress = {
            "steps": dict(self._taken),
            "order": self.order,
            "dealing": self._dealing,
            "paid": list(self._paid),
        }
        return {**self.account.state_dict(), "run": progress}

    def _progress_in(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """An engine's account has none, but each of its releases is a step."""
        steps = {name: count(run) for name, run in state["runs"].items()}
        own = {"order": self.order, "dealing": self._dealing, "paid": [-1, 0.0]}
        return dict(state.get("run") or {"steps": steps, **own})

    def check(self, state: Mapping[str, Any]) -> None:
        """Refuse a state that ``merge`` could not take in whole."""
        self.account.check(state)
        try:
            saved = self._progress_in(state)
            steps, (epoch, multiplier) = saved["steps"], saved["paid"]
            is_whole = all(type(each) is int and each >= -1 for each in (*steps.values(), epoch))
            is_whole &= multiplier >= 0 and isinstance(saved["order"], str)
            dealing = saved["dealing"]
        except (AttributeError, KeyError, TypeError, ValueError):
            is_whole = False
        if not is_whole:
            raise ValueError("the saved progress of the run is damaged; load an earlier checkpoint")
        if steps and dealing != self._dealing:
            raise ValueError(
                "the saved run drew its batches in another way; resume with its sampling, and "
                "under 'shuffle' with its batch_size and the same records in the same order"
            )
        if self._dealing and _is_ahead(steps, self._taken) and _is_ahead(self._taken, steps):
            raise ValueError(
                "this run and the saved one have each taken shuffled steps that the other lacks, "
                "so a unit may have been used twice in an epoch; load into a new PrivateRun"
            )

    def merge(self, state: Mapping[str, Any]) -> None:
        """Go on after a checked state's steps, and any others that have been taken here."""
        saved = self._progress_in(state)
        self.account.merge(state)
        if _is_ahead(saved["steps"], self._taken):
            self.order, self._paid = saved["order"], tuple(saved["paid"])
            for name, steps in saved["steps"].items():
                self._taken[name] = max(steps, self._taken.get(name, 0))
            self._multiplier, self._earlier = self._plan.noise_multiplier, self._paid[1] or None
            self._idle_until = 0
            self.interrupt_block()


def _is_ahead(one: Mapping[str, int], other: Mapping[str, int]) -> bool:
    return any(steps > other.get(name, 0) for name, steps in one.items())
