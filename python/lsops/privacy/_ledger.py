"""Ties an optimizer's steps to the way its batches are drawn, and to an accountant."""

import copy
from typing import Any

from opacus.accountants import IAccountant

from ._sampling import PoissonSampler, Sampling, Shuffler

_ONE_BATCH = (
    "Poisson sampling allows one batch in a step, since an example could be drawn for two; "
    "for a larger batch, raise the loader's batch size and use BatchMemoryManager"
)


class Ledger:
    """Counts one optimizer's steps, and refuses those that the count would not cover."""

    def __init__(self, accountant: IAccountant, sampling: Sampling) -> None:
        self._accountants = [accountant]
        self._rate, self._steps_per_pass = sampling.rate, sampling.steps
        self._sampler = sampling.sampler
        self._batches = 0
        self._pass = 0
        self._split_batch: int | None = None  # the draw whose parts are being accumulated

    def begin_part(self) -> bool:
        """Before a skip signal or a step: say whether the loader has started over since the last.

        The signals and partial sums of a pass that was broken off belong to no batch of the next.
        """
        if not isinstance(self._sampler, PoissonSampler):
            return False
        if self._sampler.passes != self._pass:
            self._pass, self._split_batch = self._sampler.passes, None
            return True
        if self._split_batch not in (None, self._sampler.drawn):
            raise ValueError(f"signal_skip_step would join two batches, but {_ONE_BATCH}")
        return False

    def signal(self, do_skip: bool) -> None:
        if isinstance(self._sampler, PoissonSampler):
            self._split_batch = self._sampler.drawn if do_skip else None

    def check(self, batches: int) -> None:
        if batches > 1 and isinstance(self._sampler, PoissonSampler):
            raise ValueError(f"{batches} batches were accumulated, but {_ONE_BATCH}")

    def record(self, noise_multiplier: float, batches: int) -> None:
        if isinstance(self._sampler, PoissonSampler):
            self._sampler.count_step()
        else:
            # Batches that were accumulated over the end of a pass may repeat an example.
            start = self._batches % self._steps_per_pass
            noise_multiplier /= (start + batches - 1) // self._steps_per_pass + 1
        self._batches += batches
        self._split_batch = None
        for accountant in self._accountants:
            accountant.step(noise_multiplier=noise_multiplier, sample_rate=self._rate)

    def position(self) -> int:
        """The batch at which a resumed run goes on."""
        if isinstance(self._sampler, PoissonSampler):
            return self._sampler.position()
        return self._batches

    def seek(self, position: int) -> None:
        if isinstance(self._sampler, PoissonSampler):
            self._sampler.seek(position)
        else:
            passes = -(-position // self._steps_per_pass)  # a loader resumes with a whole pass
            position = passes * self._steps_per_pass
            if isinstance(self._sampler, Shuffler):
                self._sampler.seek(passes)
        self._batches, self._split_batch = position, None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Ledger":
        # A copied optimizer spends the same data's budget. It reports to the same engine, and to
        # that engine's copy, in case one is being made along with it.
        twin = copy.copy(self)
        twin._accountants = [*self._accountants, copy.deepcopy(self._accountants[-1], memo)]
        twin._sampler = copy.deepcopy(self._sampler, memo)
        return twin
