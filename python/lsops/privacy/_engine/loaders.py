"""A data loader's private counterpart."""

import copy
import warnings
from collections.abc import Sized
from dataclasses import dataclass
from typing import Any, cast

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from ... import _checks, _torch_compat
from ..._noise import NoiseStream
from .._randomness import Generators
from .collation import Collate, Fetching, plain_dataset
from .samplers import FixedSampler, PoissonSampler
from .tickets import TicketBook

_OPACUS_S = ("UniformWithReplacementSampler", "DistributedUniformWithReplacementSampler")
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


@dataclass(frozen=True)
class Sampling:
    """The one rate, step count and divisor that sampling, calibration and accounting go by."""

    is_poisson: bool
    rate: float
    steps: int  # in an epoch
    batch_size: float  # expected, over all ranks


def plan(
    loader: DataLoader[Any],
    *,
    poisson: bool,
    world_size: int,
    sample_rate: float | None = None,
    expected_batch_size: float | None = None,
) -> Sampling:
    """How to sample the data of ``loader``. The last two arguments replace the loader's own."""
    _check_loader(loader, poisson, world_size)
    size, steps = len(cast(Sized, loader.dataset)), len(loader)
    rate, batch_size = 1 / steps, float(size // steps)
    sampler: Any = loader.batch_sampler
    if isinstance(sampler, PoissonSampler) or type(sampler).__name__ in _OPACUS_S:
        rate = _checks.positive("sample_rate", sampler.sample_rate)
        if rate != 1 / steps:
            batch_size = max(1, int(size * rate))
    if expected_batch_size is not None:
        batch_size = _checks.positive("expected_batch_size", expected_batch_size)
    if not poisson:
        if sample_rate is not None:
            raise ValueError("sample_rate needs poisson_sampling=True; fixed batches have no rate")
        return Sampling(False, 1.0, steps, _tidy(batch_size))
    if sample_rate is None and expected_batch_size is None:
        return Sampling(True, rate, steps, _tidy(batch_size))
    if sample_rate is None and batch_size > size:
        raise ValueError(
            f"expected_batch_size must be at most the {size} examples, got {batch_size:g}"
        )
    rate = batch_size / size if sample_rate is None else _checks.chance("sample_rate", sample_rate)
    batch_size = size * rate if expected_batch_size is None else batch_size
    return Sampling(True, rate, max(1, round(1 / rate)), _tidy(batch_size))


def dealing(loader: DataLoader[Any], sampling: Sampling, rank: int) -> dict[str, Any]:
    """What the ranks must agree on for their fixed batches to hold no example twice."""
    batches = _own_batches(loader)
    sampler = getattr(batches, "sampler", None)
    name = "seed, shuffle and epoch in DistributedSampler, and each its own rank"
    if sampling.is_poisson or not isinstance(sampler, DistributedSampler):
        return {name: None}
    return {name: (sampler.shuffle and (sampler.seed + sampler.epoch,), sampler.rank - rank)}


def _tidy(size: float) -> float:
    return int(size) if size % 1 == 0 else size


def warn_of_rounding(loader: DataLoader[Any], sampling: Sampling) -> None:
    """Warn if a whole number of steps in an epoch has cut the batch size by a tenth or more."""
    size = len(cast(Sized, loader.dataset))
    asked = min(loader.batch_size or 0, size)
    if sampling.is_poisson and size * sampling.rate < 0.9 * asked:
        warnings.warn(
            f"the sampling rate is 1 / len(data_loader) = {sampling.rate:.3g}, so the expected "
            f"batch is {size * sampling.rate:.4g} of the {size} examples, not {asked}; pass "
            f"sample_rate={asked / size:.3g} for that",
            stacklevel=3,
        )


def private_loader(
    loader: DataLoader[Any],
    sampling: Sampling,
    shard: range,
    stream: NoiseStream,
    book: TicketBook,
    batch_first: bool,
) -> DataLoader[Any]:
    """A loader that samples this rank's share of the data, and marks its batches."""
    dataset = plain_dataset(loader.dataset)
    own = getattr(loader.collate_fn, "wrapped_collator_fn", loader.collate_fn)  # in Opacus's
    generators = Generators(dataset, own)
    fetching, collate = (
        Fetching(dataset, generators, book.blank()),
        Collate(own, generators, int(not batch_first)),
    )
    if sampling.is_poisson:
        if type(loader).__iter__ is not DataLoader.__iter__:
            warnings.warn(
                f"Poisson sampling builds a new loader, without {type(loader).__name__}.__iter__; "
                "move what that does into collate_fn, or wrap the loader that make_private returns",
                stacklevel=3,
            )
        poisson = PoissonSampler(shard, sampling.rate, sampling.steps, stream, book)
        options = {name: getattr(loader, name) for name in _LOADER_OPTIONS}
        private = DataLoader(fetching, batch_sampler=poisson, collate_fn=collate, **options)
        private.sample_rate = sampling.rate
        return private
    batches = _own_batches(loader)
    if isinstance(batches, PoissonSampler):
        raise ValueError(
            "poisson_sampling=False needs a loader of fixed batches, not a private one"
        )
    # A copy keeps a subclass, with whatever its constructor and its __iter__ do.
    private, fixed = copy.copy(loader), FixedSampler(batches, stream, book)
    vars(private).update(dataset=fetching, batch_sampler=fixed, collate_fn=collate)
    _torch_compat.forget_workers(private)
    return private


def _own_batches(loader: DataLoader[Any]) -> Any:
    batches = loader.batch_sampler
    return batches.batches if isinstance(batches, FixedSampler) else batches


def _check_loader(loader: DataLoader[Any], poisson: bool, world_size: int) -> None:
    if not isinstance(loader, DataLoader):
        raise TypeError(f"data_loader must be a DataLoader, got {type(loader).__name__}")
    if isinstance(plain_dataset(loader.dataset), IterableDataset):
        raise ValueError("data_loader has an IterableDataset, which cannot be sampled by index")
    batches = _own_batches(loader)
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
    if kind is RandomSampler:
        return not sampler.replacement and len(sampler) == len(sampler.data_source) == size
    if kind is PoissonSampler:
        return bool(sampler.shard.stop == size)
    if kind.__name__ in _OPACUS_S:
        return bool(getattr(sampler, "total_size", sampler.num_samples) == size)
    return False
