"""Batches drawn from a secure stream."""

from collections.abc import Iterator, Sized
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from opacus.data_loader import CollateFnWithEmpty, DPDataLoader
from opacus.utils.uniform_sampler import (
    DistributedUniformWithReplacementSampler,
    UniformWithReplacementSampler,
)
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from .. import _checks
from .._noise import NoiseStream

_WORDS_PER_BLOCK = 8
_POISSON = (UniformWithReplacementSampler, DistributedUniformWithReplacementSampler)
_LOADER_OPTIONS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
)


class PoissonSampler(UniformWithReplacementSampler):
    """Yields ``steps`` batches a pass; each holds each index of ``shard`` with chance ``rate``.

    Empty batches are yielded too, so that every rank takes every step.
    """

    def __init__(self, shard: range, rate: float, steps: int, stream: NoiseStream) -> None:
        self.num_samples, self.sample_rate, self.steps = len(shard), rate, steps
        self._shard, self._stream = shard, stream
        self.passes = self.drawn = 0
        self._pass_start = self._steps_in_pass = self._unused = 0
        self.overspent = False  # whether a step has come with no new batch left for it

    def __iter__(self) -> Iterator[list[int]]:
        self.passes += 1
        self._pass_start, self._steps_in_pass = self.drawn, 0
        last_chosen = int(self.sample_rate * 2**64) - 1 - 2**63  # the words are signed
        for _ in range(self.steps):
            chosen = np.flatnonzero(self._stream._words(self.num_samples).numpy() <= last_chosen)
            self.drawn += 1
            self._unused += 1
            yield (chosen * self._shard.step + self._shard.start).tolist()

    def set_epoch(self, epoch: int) -> None:
        """For scripts that call it on a distributed sampler: every pass is new without it."""

    def count_step(self) -> None:
        self._steps_in_pass += 1
        self._unused -= 1
        self.overspent |= self._unused < 0

    def position(self) -> int:
        """How many batches have been used; a loader's workers draw ahead of that."""
        if not self._steps_in_pass:
            return self.drawn
        return min(self.drawn, self._pass_start + self._steps_in_pass)

    def seek(self, position: int) -> None:
        _seek(self._stream, position, self.num_samples)
        self.drawn = self._pass_start = position
        self._steps_in_pass = 0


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


class _Collate(CollateFnWithEmpty):
    """Opacus's collation, which can then shape an empty batch before it has seen a full one."""

    def __init__(self, loader: DataLoader[Any], batch_first: bool) -> None:
        collate = loader.collate_fn
        if isinstance(collate, CollateFnWithEmpty):
            collate = collate.wrapped_collator_fn
        super().__init__(collate, batch_first=batch_first)
        self._dataset: Dataset[Any] = loader.dataset

    def __call__(self, batch: list[Any]) -> Any:
        if len(batch) == 0 and self.first_batch is None:
            super().__call__([self._dataset[0]])
        return super().__call__(batch)


class _PoissonLoader(DPDataLoader):
    def __init__(self, loader: DataLoader[Any], sampler: PoissonSampler, batch_first: bool) -> None:
        self.sample_rate = sampler.sample_rate
        self.distributed = sampler._shard.step > 1
        DataLoader.__init__(
            self,
            loader.dataset,
            batch_sampler=sampler,
            collate_fn=_Collate(loader, batch_first),
            **_options(loader),
        )


@dataclass(frozen=True)
class Sampling:
    """A loader, with the one rate and step count that calibration and accounting go by."""

    loader: DataLoader[Any]
    sampler: PoissonSampler | Shuffler | None
    rate: float
    steps: int
    batch_size: int  # expected, over all ranks


def plan(
    loader: DataLoader[Any],
    noise: NoiseStream,
    *,
    poisson: bool,
    world_size: int,
    batch_first: bool,
) -> Sampling:
    """The private counterpart of ``loader``. Its randomness is independent of the noise itself."""
    _check_loader(loader, poisson, world_size)
    dataset = cast(Sized, loader.dataset)
    steps = len(loader)
    rate, batch_size = 1 / steps, len(dataset) // steps
    if isinstance(loader.batch_sampler, _POISSON):
        rate = _checks.positive("sample_rate", loader.batch_sampler.sample_rate)
        if rate != 1 / steps:
            batch_size = max(1, int(len(dataset) * rate))
    rank = torch.distributed.get_rank() if world_size > 1 else 0
    stream = noise._child(f"batches of rank {rank}")
    if poisson:
        sampler = PoissonSampler(range(rank, len(dataset), world_size), rate, steps, stream)
        private = _PoissonLoader(loader, sampler, batch_first)
        return Sampling(private, sampler, rate, steps, batch_size)
    batches = loader.batch_sampler
    shuffler = None
    if isinstance(batches, BatchSampler) and isinstance(batches.sampler, RandomSampler):
        shuffler = Shuffler(dataset, stream)
        loader = DataLoader(
            loader.dataset,
            batches.batch_size,
            sampler=shuffler,
            drop_last=batches.drop_last,
            collate_fn=loader.collate_fn,
            **_options(loader),
        )
    return Sampling(loader, shuffler, 1.0, steps, batch_size)


def _options(loader: DataLoader[Any]) -> dict[str, Any]:
    return {name: getattr(loader, name) for name in _LOADER_OPTIONS}


def _check_loader(loader: DataLoader[Any], poisson: bool, world_size: int) -> None:
    if not isinstance(loader, DataLoader):
        raise TypeError(f"data_loader must be a DataLoader, got {type(loader).__name__}")
    if isinstance(loader.dataset, IterableDataset):
        raise ValueError("data_loader has an IterableDataset, which cannot be sampled by index")
    batches = loader.batch_sampler
    if batches is None:
        raise ValueError("data_loader must form batches, but its batch_size is None")
    size = len(cast(Sized, loader.dataset))
    if size == 0 or len(loader) == 0:
        raise ValueError(f"data_loader yields no batch from its {size} examples")
    sampler = batches.sampler if type(batches) is BatchSampler else batches
    if not _covers_evenly(sampler, size, world_size):
        raise ValueError(
            f"data_loader has a {type(sampler).__name__} that private sampling would ignore: it "
            "draws every example of the dataset with the same chance. Use a loader with a "
            "batch_size alone, on a torch.utils.data.Subset for a part of the data"
        )
    if not poisson and world_size > 1:
        # The padding of DistributedSampler repeats examples of the first batch in the last.
        sharded = isinstance(sampler, DistributedSampler)
        if not sharded or (len(loader) == 1 and len(sampler) * world_size > size):  # type: ignore[arg-type]
            raise ValueError(
                "with poisson_sampling=False, data_loader needs a DistributedSampler that gives "
                "no example to two ranks in one step"
            )


def _covers_evenly(sampler: Any, size: int, world_size: int) -> bool:
    kind = type(sampler)
    if kind is DistributedSampler:
        return bool(sampler.num_replicas == world_size and len(sampler.dataset) == size)
    if kind is SequentialSampler:
        return len(sampler) == size
    if kind in (RandomSampler, Shuffler):
        return not sampler.replacement and len(sampler) == len(sampler.data_source) == size
    if kind is PoissonSampler:
        return bool(sampler._shard.stop == size)
    if kind in _POISSON:
        return getattr(sampler, "total_size", sampler.num_samples) == size
    return False
