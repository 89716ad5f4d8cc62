"""Ties an optimizer's steps to the way its batches are drawn, and to an accountant."""

import copy
from typing import Any

from opacus.accountants import IAccountant

from ._sampling import PoissonSampler, Sampling

_ONE_BATCH = (
    "Poisson sampling allows one batch in a step, since an example could be drawn for two; "
    "for a larger batch, raise the loader's batch size and use BatchMemoryManager"
)


class Ledger:
    """Counts one optimizer's steps, and refuses those that the count would not cover."""

    def __init__(self, accountant: IAccountant, sampling: Sampling) -> None:
        self._accountants = [accountant]
        self._rate, self._steps_per_pass = sampling.rate, sampling.steps
        self._sampler: PoissonSampler | None = sampling.sampler
        self._batches = 0
        self._signalled_pass = 0
        self._open_batch: int | None = None

    def check(self, batches: int) -> None:
        if self._sampler is not None and batches > 1:
            raise ValueError(f"{batches} batches were accumulated, but {_ONE_BATCH}")

    def record(self, noise_multiplier: float, batches: int) -> None:
        if self._sampler is None:
            # Batches that were accumulated over the end of a pass may repeat an example.
            start = self._batches % self._steps_per_pass
            noise_multiplier /= (start + batches - 1) // self._steps_per_pass + 1
        else:
            self._sampler.count_step()
        self._batches += batches
        for accountant in self._accountants:
            accountant.step(noise_multiplier=noise_multiplier, sample_rate=self._rate)

    def signal(self, do_skip: bool) -> bool:
        """Note a skip signal, and say whether earlier ones are left from an abandoned pass."""
        if self._sampler is None:
            return False
        stale = self._sampler.passes != self._signalled_pass
        if not stale and self._open_batch not in (None, self._sampler.drawn):
            raise ValueError(f"signal_skip_step would join two batches, but {_ONE_BATCH}")
        self._signalled_pass = self._sampler.passes
        self._open_batch = self._sampler.drawn if do_skip else None
        return stale

    def position(self) -> int:
        """The batch at which a resumed run goes on."""
        return self._batches if self._sampler is None else self._sampler.position()

    def seek(self, position: int) -> None:
        self._batches, self._open_batch = position, None
        if self._sampler is not None:
            self._sampler.seek(position)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Ledger":
        # A copied optimizer spends the same data's budget. It reports to the same engine, and to
        # that engine's copy, in case one is being made along with it.
        twin = copy.copy(self)
        twin._accountants = [*self._accountants, copy.deepcopy(self._accountants[-1], memo)]
        twin._sampler = copy.deepcopy(self._sampler, memo)
        return twin
