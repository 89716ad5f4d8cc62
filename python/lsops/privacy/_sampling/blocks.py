"""Poisson sampling over blocks of steps, within which the noise is correlated."""

import math
from collections.abc import Hashable

import numpy as np

from ..._noise import NoiseStream
from . import draws


class Blocks:
    """Draws one batch for a block, and deals each of its units to one of the block's steps.

    Step j of n gets the noise sqrt(n - j) (z_j - z_(j-1)). The block is then one release, provided
    that its steps follow each other and each element gets its own earlier draw back. So a block
    that is interrupted is never continued: its remaining steps become a new one.

    Args:
        length: The steps in a whole block. With 1, this is plain Poisson sampling.
        rate: A unit's chance to be in a whole block.
        shard: The units that this process draws from.
    """

    def __init__(
        self, length: int, rate: float, steps: int, shard: range, stream: NoiseStream
    ) -> None:
        self.length, self._rate, self._steps = length, rate, steps
        self._shard, self._stream = shard, stream
        self.restart(0, None)

    def restart(self, step: int, layout: Hashable) -> None:
        """Begin a block at ``step``. ``layout`` is what decides which element gets which draw."""
        self._first, self._next = step, (step, layout)
        self._dealt: dict[int, draws.Indices] = {}

    def continues(self, step: int, layout: Hashable) -> bool:
        return self.length == 1 or (step, layout) == self._next

    def advance(self) -> None:
        self._next = self._next[0] + 1, self._next[1]

    def _around(self, step: int) -> range:
        start = step - step % self.length
        return range(max(start, min(self._first, step)), min(start + self.length, self._steps))

    def noise(self, step: int) -> tuple[float, bool]:
        """The factor on a step's noise, and whether the last step's draw is subtracted."""
        block = self._around(step)
        return math.sqrt(block.stop - step), step > block.start

    def chosen(self, step: int) -> draws.Indices:
        """A step's units. Steps are asked for in order, and a block's first one draws anew."""
        block = self._around(step)
        if step > block.start:
            draws.seek(self._stream, step)
            return self._dealt[step]
        rate = self._rate * (len(block) / self.length)
        units = draws.poisson(self._stream, step, self._shard, rate)
        if len(block) == 1:
            return units
        places = draws.uniform(self._stream, len(units), len(block))
        ends = np.bincount(places, minlength=len(block)).cumsum()
        shares = np.split(units[places.argsort(kind="stable")], ends[:-1])
        self._dealt = dict(zip(block[1:], shares[1:], strict=True))
        return shares[0]
