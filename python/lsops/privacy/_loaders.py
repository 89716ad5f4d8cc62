"""A data loader's private counterpart."""

from collections.abc import Sized
from dataclasses import dataclass
from typing import Any, cast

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
from ._samplers import PoissonSampler, Shuffler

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


class _Collate(CollateFnWithEmpty):
    """Opacus's collation, which can then shape an empty batch before it has seen a full one."""

    def __init__(self, loader: DataLoader[Any], batch_first: bool) -> None:
        collate: Any = loader.collate_fn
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
        self.distributed = sampler.shard.step > 1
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
    fixed_size: int | None = None  # of one rank's batches, if each pass deals out the examples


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
    return Sampling(loader, shuffler, 1.0, steps, batch_size, getattr(batches, "batch_size", None))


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
        return bool(sampler.shard.stop == size)
    if kind in _POISSON:
        return bool(getattr(sampler, "total_size", sampler.num_samples) == size)
    return False
