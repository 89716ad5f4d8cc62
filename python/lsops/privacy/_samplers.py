"""Indices drawn from a secure stream."""

from collections.abc import Iterator, Sized
from dataclasses import dataclass

import numpy as np
from opacus.utils.uniform_sampler import UniformWithReplacementSampler
from torch.utils.data import RandomSampler

from .._noise import NoiseStream

_WORDS_PER_BLOCK = 8


@dataclass(eq=False)
class Pass:
    """One iteration over a sampler."""

    state: str = "running"  # then "finished" or "abandoned"
    drawn: int = 0
    steps: int = 0
    in_use: bool = False  # an optimizer has had a step or a skip signal from it


class PoissonSampler(UniformWithReplacementSampler):
    """Yields ``steps`` batches a pass; each holds each index of ``shard`` with chance ``rate``.

    Empty batches are yielded too, so that every rank takes every step.

    Attributes:
        current: The pass that training draws from.
        drawn, largest: How many batches there have been, and the size of the largest.
        overspent: Whether a step has come with no new batch left for it.
    """

    def __init__(self, shard: range, rate: float, steps: int, stream: NoiseStream) -> None:
        self.num_samples, self.sample_rate, self.steps = len(shard), rate, steps
        self.shard, self._stream = shard, stream
        self.current = Pass("abandoned")
        self.drawn = self.largest = self._unused = 0
        self.overspent = False

    def __iter__(self) -> Iterator[list[int]]:
        earlier, this = self.current, Pass()
        try:
            for _ in range(self.steps):
                self.current = this
                yield self._draw()
            this.state = "finished"
        finally:
            if this.state == "running":
                this.state = "abandoned"
            # A look at the loader in the middle of an epoch does not end that epoch, whose last
            # batches may be waiting in the loader's workers.
            peek = (earlier.state, this.state) == ("finished", "abandoned")
            if self.current is this and not this.in_use and (peek or earlier.state == "running"):
                self.current = earlier

    def _draw(self) -> list[int]:
        last_chosen = int(self.sample_rate * 2**64) - 1 - 2**63  # the words are signed
        chosen = np.flatnonzero(self._stream._words(self.num_samples).numpy() <= last_chosen)
        self.largest = max(self.largest, len(chosen))
        self.current.drawn += 1
        self.drawn += 1
        self._unused += 1
        indices: list[int] = (chosen * self.shard.step + self.shard.start).tolist()
        return indices

    def set_epoch(self, epoch: int) -> None:
        """For scripts that call it on a distributed sampler: every pass is new without it."""

    def count_step(self) -> None:
        self.current.steps += 1
        self._unused -= 1
        self.overspent |= self._unused < 0

    def position(self) -> int:
        """How many batches have been used; a loader's workers draw ahead of that."""
        ahead = self.current.drawn - self.current.steps if self.current.steps else 0
        return self.drawn - max(ahead, 0)

    def seek(self, position: int) -> None:
        _seek(self._stream, position, self.num_samples)
        self.drawn = position
        self.current.drawn = self.current.steps = 0


class Shuffler(RandomSampler):
    """Yields the indices in a new order at each pass."""

    def __init__(self, dataset: Sized, stream: NoiseStream) -> None:
        super().__init__(dataset)
        self._stream = stream

    def __iter__(self) -> Iterator[int]:
        yield from self._stream._words(len(self.data_source)).argsort().tolist()

    def seek(self, passes: int) -> None:
        _seek(self._stream, passes, len(self.data_source))


def _seek(stream: NoiseStream, draws: int, words: int) -> None:
    """Put a seeded stream after ``draws`` draws of ``words`` words; an unseeded one stays fresh."""
    position = draws * -(-words // _WORDS_PER_BLOCK)
    stream.load_state_dict({**stream.state_dict(), "position": position})
