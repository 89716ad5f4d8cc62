"""Ties an optimizer's steps to the way its batches are drawn, and to an accountant."""

import copy
import warnings
from typing import Any

from opacus.accountants import IAccountant

from ._loaders import Sampling
from ._samplers import Pass, PoissonSampler, Shuffler

_ONE_BATCH = (
    "Poisson sampling allows one batch in a step, since an example could be drawn for two; "
    "for a larger batch, raise the loader's batch size and use BatchMemoryManager"
)


class Ledger:
    """Counts one optimizer's steps, each as a release that holds every example."""

    def __init__(self, accountant: IAccountant, sampling: Sampling) -> None:
        self._accountants = [accountant]
        self._rate, self._steps_per_pass = sampling.rate, sampling.steps
        self._sampler: Any = sampling.sampler
        self._batch_size = sampling.fixed_size
        self._batches = 0

    def begin_part(self) -> bool:
        """Before a skip signal or a step: say whether the loader has started over."""
        return False

    def signal(self, do_skip: bool) -> None:
        """Note a skip signal."""

    def check(self, batches: int) -> None:
        """Refuse so many accumulated batches, if the count would not cover them."""

    def record(self, noise_multiplier: float, batches: int, rows: int) -> None:
        """Count a step on ``rows`` clipped gradients, from at least ``batches`` batches."""
        repeats = batches
        if self._batch_size is not None:  # a pass holds an example once
            batches = max(batches, -(-rows // self._batch_size))
            start = self._batches % self._steps_per_pass
            repeats = (start + batches - 1) // self._steps_per_pass + 1
        self._batches += batches
        for accountant in self._accountants:
            accountant.step(noise_multiplier=noise_multiplier / repeats, sample_rate=self._rate)

    def doubt(self, accountant: IAccountant) -> str | None:
        """Why ``accountant``'s epsilon would not cover these steps, if there is a reason."""
        if any(accountant is own for own in self._accountants):
            return None
        return "the accountant was replaced after make_private; use its load_state_dict instead"

    def position(self) -> int:
        """The batch at which a resumed run goes on."""
        return self._batches

    def seek(self, position: int) -> None:
        passes = -(-position // self._steps_per_pass)  # a loader resumes with a whole pass
        self._batches = passes * self._steps_per_pass
        if isinstance(self._sampler, Shuffler):
            self._sampler.seek(passes)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Ledger":
        # A copied optimizer spends the same data's budget. It reports to the same engine, and to
        # that engine's copy, in case one is being made along with it.
        twin = copy.copy(self)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        twin._accountants = [*self._accountants, twin._accountants[-1]]
        return twin


class PoissonLedger(Ledger):
    """Counts steps that each use one sampled batch, and refuses those that use more."""

    _sampler: PoissonSampler
    _pass: Pass | None = None
    _split_batch: int | None = None  # the batch of that pass whose parts are being accumulated

    def begin_part(self) -> bool:
        current = self._sampler.current
        current.in_use = True
        if current is not self._pass:
            self._pass, self._split_batch = current, None
            return True
        if self._split_batch not in (None, current.drawn):
            raise ValueError(f"signal_skip_step would join two batches, but {_ONE_BATCH}")
        return False

    def signal(self, do_skip: bool) -> None:
        self._split_batch = self._sampler.current.drawn if do_skip else None

    def check(self, batches: int) -> None:
        if batches > 1:
            raise ValueError(f"{batches} batches were accumulated, but {_ONE_BATCH}")

    def record(self, noise_multiplier: float, batches: int, rows: int) -> None:
        if self._sampler.drawn and rows > self._sampler.largest:
            warnings.warn(
                "this step clipped more gradients than any batch had examples, so one example may "
                "count several times and epsilon does not hold; every trainable layer must see "
                "one row for each example, in the dimension that batch_first names",
                stacklevel=2,
            )
        self._sampler.count_step()
        self._split_batch = None
        super().record(noise_multiplier, batches, rows)

    def doubt(self, accountant: IAccountant) -> str | None:
        if not self._sampler.overspent:
            return super().doubt(accountant)
        return (
            "there were more steps than batches from the loader that make_private returned, and "
            "each step needs a new one of those"
        )

    def position(self) -> int:
        return self._sampler.position()

    def seek(self, position: int) -> None:
        self._sampler.seek(position)
        self._split_batch = None
