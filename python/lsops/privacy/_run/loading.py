"""Fetches and collates a step's records, here or in workers."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate

from ..._noise import NoiseStream
from .._clipping.batches import taken
from .._clipping.parts import Collate, Joiner, Part
from .._clipping.summation import Piece
from .._clipping.unproven import Unproven
from .._randomness import Generators, new_seed
from .._sampling.draws import Draw, Indices

_UNEVEN = "torch's default collation cannot stack the records; give a collate_fn that pads them"


class Job(NamedTuple):
    """The records of a part, with its units' ``counts``, or else of one unit's piece."""

    label: tuple[Any, ...]
    rows: Indices
    counts: list[int] | None = None
    share: float = 1.0
    is_last: bool = True


def jobs_of(step: int, draw: Draw, part_size: int, piece_size: int) -> tuple[list[Job], list[Job]]:
    """The parts, and the pieces of the units that are too long for one or would be alone in it.

    Where a unit is cut depends on nothing but its own length.
    """
    rows, counts = draw
    if 1 < len(counts) <= len(rows) <= part_size and counts[-1] <= piece_size:  # the usual case
        return [Job((step, 0), rows, counts.tolist())], []
    starts = np.append(0, counts.cumsum())
    short = int(counts.searchsorted(min(part_size, piece_size), "right"))
    parts, lone, first = [], [], 0
    while first < short:
        end = min(int(starts.searchsorted(starts[first] + part_size, "right")) - 1, short)
        if end - first > 1:
            own = rows[starts[first] : starts[end]]
            parts.append(Job((step, first), own, counts[first:end].tolist()))
        else:
            lone.append(first)
        first = end
    pieces = []
    for unit in (*lone, *range(short, len(counts))):
        own = rows[starts[unit] : starts[unit + 1]]
        for start in range(0, len(own), piece_size):
            some, is_last = own[start : start + piece_size], start + piece_size >= len(own)
            pieces.append(Job((step, unit, start), some, None, len(some) / len(own), is_last))
    return parts, pieces


class Fetcher(Dataset[Any]):
    """Does jobs. It asks for one record at a time, since a data set's batches may mix them."""

    def __init__(self, dataset: Any, collate: Collate | None, noise: NoiseStream | None) -> None:
        self._dataset, self._noise = dataset, noise
        self._is_default = collate is None or collate is default_collate
        self._joiner = Joiner(collate or default_collate)
        self._table = _table_of(dataset) if self._is_default else None
        self._generators, self._jobs = Generators(dataset, collate), 0

    def __getitem__(self, job: Job) -> Part | Piece | Unproven:
        if self._table is not None:
            batch = self._table(torch.from_numpy(job.rows))
            return _piece(job, batch) if job.counts is None else Part.stacked(batch, job.counts)
        self._jobs += 1
        found = self._fetch(job)
        if self._jobs.bit_count() == 1 and self._generators.search():
            return self._fetch(job)  # it drew from a generator that it made under a known seed
        return found

    def _fetch(self, job: Job) -> Part | Piece | Unproven:
        with self._generators.borrowed():
            self._generators.seed(new_seed(self._noise, ("records", job.label)))
            if job.counts is not None:
                return self._part(job.rows.tolist(), job.counts)
            records = [self._dataset[row] for row in job.rows.tolist()]
            try:
                return _piece(job, self._joiner.collate(records))
            except RuntimeError as error:
                if not self._is_default:
                    raise
                raise ValueError(f"{_UNEVEN} ({error})") from error

    def _part(self, rows: list[int], counts: list[int]) -> Part | Unproven:
        records = (self._dataset[row] for row in rows)
        if self._is_default:
            fetched = list(records)
            if not _have_same_keys(fetched):  # it would take the first one's
                return Unproven("the records have different keys; give each the same")
            try:
                return Part.stacked(default_collate(fetched), counts)
            except (RuntimeError, TypeError, KeyError) as error:
                return Unproven(f"{_UNEVEN} ({error})")
        units, collated = [], []
        for count in counts:
            units.append(list(itertools.islice(records, count)))
            collated.append(self._joiner.collate(units[-1]))
        try:
            return self._joiner.join(units, collated)
        except Unproven as error:
            return Unproven(*error.args)
        except Exception as error:  # each unit alone is all that the collator has to serve
            return Unproven(f"collate_fn fails on several units: {error!r}; have it pad them")


def _piece(job: Job, batch: Any) -> Piece:
    return Piece(batch, job.rows.tolist(), job.share, job.is_last)


def _have_same_keys(records: Sequence[Any]) -> bool:
    first = records[0]
    if isinstance(first, Mapping):
        is_same = all(isinstance(each, Mapping) and each.keys() == first.keys() for each in records)
        return is_same and all(_have_same_keys([each[key] for each in records]) for key in first)
    if isinstance(first, (tuple, list)) and all(isinstance(r, (tuple, list)) for r in records):
        return all(map(_have_same_keys, zip(*records, strict=False)))
    return True


def _table_of(dataset: Any) -> Callable[[Tensor], Any] | None:
    """For records that are rows of tensors, what gathers their default batch in one call each."""
    if type(dataset) is Subset and (table := _table_of(dataset.dataset)):
        own, size = dataset.indices, len(dataset.dataset)  # type: ignore[arg-type]
        places = np.asarray(own.cpu() if isinstance(own, Tensor) else own)
        if places.dtype.kind in "iu" and np.all((-size <= places) & (places < size)):
            return _Gather(table, torch.from_numpy(places.astype(np.int64) % size))
    tensors = dataset.tensors if type(dataset) is TensorDataset else [dataset]
    is_plain = all(
        type(t) is Tensor and t.layout is torch.strided and not t.is_nested for t in tensors
    )
    return _Gather(dataset) if is_plain else None


@dataclass(frozen=True)
class _Gather:
    source: Any
    places: Tensor | None = None

    def __call__(self, rows: Tensor) -> Any:
        if self.places is not None:
            return self.source(self.places[rows])
        if isinstance(self.source, Tensor):
            rows = rows.to(self.source.device, non_blocking=self.source.is_cuda)
            return taken(self.source.detach(), 0, rows)
        return [_Gather(tensor)(rows) for tensor in self.source.tensors]


class Loader:
    """The ``Source`` of one step after another. A step that fails gets the same units again.

    Args:
        draw: Draws a step's records.
    """

    def __init__(
        self,
        fetcher: Fetcher,
        draw: Callable[[int], Draw],
        steps: int,
        piece_size: int,
        workers: dict[str, Any],
    ) -> None:
        self._fetcher, self._draw, self._steps = fetcher, draw, steps
        self._piece_size, self._workers = piece_size, workers
        self._drawn: dict[int, Draw] = {}
        self._step = 0
        self.close()

    def close(self) -> None:
        """End the workers."""
        self._pool: DataLoader[Any] | None = None
        self._results: Iterator[Any] = iter(())
        self._next: tuple[int, int] | None = None  # the step and part size that they have come to

    def forget(self) -> None:
        """For a run that has been resumed."""
        self.close()
        self._drawn.clear()

    def at(self, step: int) -> "Loader":
        self._drawn.pop(step - 1, None)
        self._step = step
        return self

    @property
    def units(self) -> int:
        """How many the present step has."""
        return len(self._drawn[self._step].counts)

    def _jobs(self, step: int, part_size: int) -> tuple[list[Job], list[Job]]:
        if step not in self._drawn:
            self._drawn[step] = self._draw(step)
        return jobs_of(step, self._drawn[step], part_size, self._piece_size)

    def split(self, part_size: int) -> tuple[Iterator[Part | Unproven], Iterator[Piece]]:
        parts, pieces = self._jobs(self._step, part_size)
        results: Iterator[Any] = map(self._fetcher.__getitem__, (*parts, *pieces))
        if self._workers["num_workers"] and (parts or pieces):
            results = self._from_workers(part_size, len(parts) + len(pieces))
        elif self._next == (self._step, part_size):
            self._next = self._step + 1, part_size
        return itertools.islice(results, len(parts)), results

    def _from_workers(self, part_size: int, count: int) -> Iterator[Any]:
        if self._next != (self._step, part_size):
            if self._pool is None:
                own = {"collate_fn": _as_it_is, "generator": torch.Generator(), "sampler": self}
                options: Any = own | self._workers
                self._pool = DataLoader(self._fetcher, None, persistent_workers=True, **options)
            self._next = self._step, part_size
            self._results = iter(self._pool)
        self._next = None
        for _ in range(count):  # a variable would keep the workers alive after ``close``
            yield next(self._results)
        self._next = self._step + 1, part_size

    def __iter__(self) -> Iterator[Job]:
        """As the workers' sampler, all jobs from where they are to go on."""
        assert self._next is not None
        first, size = self._next
        steps = range(first, self._steps)
        return (job for step in steps for kind in self._jobs(step, size) for job in kind)

    def piece(self, rows: Sequence[int]) -> Any:
        found: Any = self._fetcher[Job((self._step, "piece", *rows), np.array(rows))]
        return found.batch

    def spare_part(self) -> Part | Unproven:
        found: Any = self._fetcher[Job((self._step, "spare"), np.zeros(2, np.int64), [1, 1])]
        return found  # type: ignore[no-any-return]


def _as_it_is(result: Any) -> Any:
    return result
