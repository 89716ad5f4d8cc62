"""Which units, and which of their records, each step gets."""

import hashlib
import math
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..._noise import NoiseStream

Indices: TypeAlias = NDArray[np.int64]
_BLOCKS_PER_BATCH = 1 << 28  # of a seeded stream, so that a resumed run finds any batch


def seek(stream: NoiseStream, number: int) -> None:
    stream._skip_to(number * _BLOCKS_PER_BATCH)


def poisson(stream: NoiseStream, number: int, shard: range, rate: float) -> Indices:
    """Batch ``number``, which has each index of ``shard`` with chance ``rate``.

    The gaps between chosen indices are geometric, so the work follows the batch's size.
    """
    seek(stream, number)
    if rate == 1:
        return np.arange(shard.start, shard.stop, shard.step)
    mean = len(shard) * rate
    count = math.ceil(mean + 4 * math.sqrt(mean)) + 1
    places = np.array([-1.0])
    while places[-1] < len(shard):
        uniform = (stream._words(count).numpy().view(np.uint64) + 0.5) * 2.0**-64
        gaps = np.floor(np.log(uniform) / math.log1p(-rate)) + 1
        places = np.concatenate([places, places[-1] + gaps.cumsum()])
    chosen = places[1 : places.searchsorted(len(shard))].astype(np.int64)
    return chosen * shard.step + shard.start


def uniform(stream: NoiseStream, count: int, choices: int) -> Indices:
    """Independent numbers below ``choices``, from where the stream stands."""
    return (stream._words(count).numpy().view(np.uint64) % np.uint64(choices)).astype(np.int64)


def shuffled(name: str, size: int) -> Indices:
    """The order that goes by a name, on any machine. Accounting does not rely on its secrecy."""
    words = np.frombuffer(hashlib.shake_128(name.encode()).digest(8 * size), "<u8")
    return words.argsort(kind="stable")


class Draw(NamedTuple):
    """The records of a step's units, one unit after another, and how many each has, ascending."""

    rows: Indices
    counts: Indices


class Units:
    """The records of each owner. Without owners, each record is a unit.

    Attributes:
        owners: Each record's unit, numbered in the order in which they first appear.
        mean_rows: What a unit brings to a step, on average.
    """

    def __init__(self, records: int, owners: Any, max_records: int | None, views: int) -> None:
        self._cap, self._views = max_records or records, views
        self.owners = None if owners is None else _numbered(owners, records)
        self._size, self.mean_rows = records, float(views)
        if self.owners is not None:
            self._records = self.owners.argsort(kind="stable")
            self._counts = np.bincount(self.owners)
            self._starts, self._size = self._counts.cumsum() - self._counts, len(self._counts)
            self.mean_rows *= float(self._counts.clip(max=self._cap).mean())
        elif max_records is not None:
            raise ValueError("max_records caps the records of one owner; give the run its units")

    def __len__(self) -> int:
        return self._size

    def draw(self, chosen: Indices, stream: NoiseStream) -> Draw:
        if self.owners is None:
            return Draw(chosen.repeat(self._views), np.full(len(chosen), self._views))
        chosen = chosen[self._counts[chosen].argsort(kind="stable")]
        whole = self._counts[chosen]
        counts = whole.clip(max=self._cap)
        firsts = counts.cumsum() - counts
        places = np.arange(counts.sum()) - firsts.repeat(counts)
        if len(capped := np.flatnonzero(whole > counts)):
            generator = np.random.default_rng(stream._words(4).numpy().view(np.uint64))
            for unit in capped:
                picks = generator.choice(whole[unit], self._cap, replace=False)
                places[firsts[unit] :][: self._cap] = np.sort(picks)
        rows = self._records[self._starts[chosen].repeat(counts) + places]
        return Draw(rows.repeat(self._views), counts * self._views)


def _numbered(owners: Any, records: int) -> Indices:
    is_table = isinstance(owners, (dict, set)) or hasattr(owners, "columns")
    if is_table or isinstance(owners, (str, bytes)) or not isinstance(owners, Iterable):
        raise TypeError(
            "units must be a sequence with each record's owner, such as one column of ids, "
            f"got {type(owners).__name__}"
        )
    numbers: dict[Any, int] = {}
    found = []
    for place, owner in enumerate(_plain(owners)):
        owner = _plain(owner)  # tensors would each be an owner of their own
        owner = tuple(map(_plain, owner)) if isinstance(owner, (list, tuple)) else owner
        if _is_missing(owner):
            raise ValueError(f"units[{place}] is {owner!r}; give each record its owner")
        found.append(numbers.setdefault(owner, len(numbers)))
    if len(found) != records:
        raise ValueError(
            f"units must have an owner for each of {records} records, got {len(found)}"
        )
    return np.array(found, np.int64)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _is_missing(owner: Any) -> bool:
    if isinstance(owner, tuple):
        return any(map(_is_missing, owner))
    if owner is None or isinstance(owner, str):
        return not (owner and owner.strip())
    return (owner == owner) is not True  # NaN, and the missing values of pandas
