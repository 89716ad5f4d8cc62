"""How batches are drawn, and that each step uses exactly one."""

import copy
import itertools
import warnings

import numpy as np
import pytest
import torch
from opacus.data_loader import DPDataLoader
from opacus.utils.batch_memory_manager import BatchMemoryManager
from private_support import backward, dataset, flat, setup, steps_counted, train, weights
from scipy import stats
from torch.testing import assert_close
from torch.utils import data
from torch.utils.data import DataLoader

from lsops import NoiseStream
from lsops.privacy import PrivacyEngine

pytestmark = pytest.mark.filterwarnings("ignore:poisson_sampling")


def indices(run):
    return list(run.loader.batch_sampler)


def test_each_example_is_drawn_independently_at_the_rate():
    run = setup(loader=DataLoader(range(203), batch_size=21), noise=NoiseStream(0))
    masks = np.zeros((3000, 203))
    for mask, batch in zip(masks, (b for _ in range(300) for b in indices(run)), strict=True):
        assert len(set(batch)) == len(batch)
        mask[batch] = 1
    assert (run.loader.sample_rate, run.optimizer.expected_batch_size) == (0.1, 20)
    assert stats.binomtest(int(masks.sum()), masks.size, 0.1).pvalue > 1e-3
    assert masks.sum(1).var() == pytest.approx(203 * 0.09, rel=0.1)
    scores = (masks - 0.1) / 0.3
    assert np.abs(scores.mean(0)).max() < 4.5 / np.sqrt(3000)
    same_batch, next_batch = np.triu(scores.T @ scores, 1), scores[1:].T @ scores[:-1]
    assert max(np.abs(same_batch).max(), np.abs(next_batch).max()) < 5.5 * np.sqrt(3000)


def test_one_batch_a_pass_holds_everything():
    assert indices(setup(loader=DataLoader(range(50), batch_size=99))) == [list(range(50))]


def test_sampler_calibration_and_accountant_agree_where_rounding_would_lose_a_step():
    assert int(1 / (1 / 93)) == 92
    loader = DataLoader(dataset(93), batch_size=1)
    run = setup(loader=loader, target_epsilon=1.0, target_delta=1e-5, epochs=1)
    train(run, run.loader)
    assert (len(run.loader), run.optimizer.expected_batch_size) == (93, 1)
    assert run.engine.accountant.history == [(run.optimizer.noise_multiplier, 1 / 93, 93)]
    assert 0.995 <= run.engine.get_epsilon(1e-5) <= 1


def test_an_opacus_loader_keeps_its_rate():
    run = setup(loader=DPDataLoader(dataset(), sample_rate=0.3))
    train(run, run.loader)
    assert (run.engine.accountant.history, run.optimizer.expected_batch_size) == ([(1, 0.3, 3)], 12)


@pytest.mark.parametrize("poisson", [True, False])
@pytest.mark.parametrize("secure_mode", [False, True])
@pytest.mark.filterwarnings("ignore:.*epsilon does not hold")
def test_batches_and_noise_ignore_torch_s_seed(poisson, secure_mode):
    def start():
        generator = torch.Generator().manual_seed(0)
        loader = DataLoader(dataset(), batch_size=8, shuffle=True, generator=generator)
        return setup(
            PrivacyEngine(secure_mode=secure_mode), loader=loader, poisson_sampling=poisson
        )

    one, other = start(), start()
    copied = copy.deepcopy(one.loader)
    passes = [indices(one), indices(other), list(copied.batch_sampler), indices(one)]
    assert all(a != b for a, b in itertools.combinations(passes, 2))
    if not poisson:
        assert sorted(itertools.chain(*passes[0])) == list(range(40))
    for run in one, other:
        train(run, [dataset()[:8]])
    assert not torch.equal(weights(one), weights(other))


@pytest.mark.parametrize(
    "seeded",
    [
        lambda seed: {"noise": NoiseStream(seed)},
        lambda seed: {"noise_generator": torch.Generator().manual_seed(seed)},
    ],
)
def test_a_seed_repeats_batches_and_noise(device, seeded):
    runs = [setup(device=device, **seeded(seed)) for seed in (1, 1, 2)]
    passes = [indices(run) for run in runs]
    for run in runs:
        train(run, [dataset()[:0]])
    assert passes[0] == passes[1] != passes[2]
    assert weights(runs[0]).tolist() == weights(runs[1]).tolist() != weights(runs[2]).tolist()


def test_batches_do_not_come_from_the_noise_s_bits():
    stream = NoiseStream(0)
    run = setup(loader=DataLoader(range(400), batch_size=200), noise=stream)
    first = indices(run)[0]
    assert stream.state_dict()["position"] == 0
    assert first != np.flatnonzero(stream._words(400) < 0).tolist()


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(range(40))


@pytest.mark.parametrize("poisson", [True, False])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": data.WeightedRandomSampler([1.0] * 40, 40)}, "WeightedRandomSampler"),
        ({"sampler": data.SubsetRandomSampler(range(20))}, "SubsetRandomSampler"),
        ({"sampler": data.SequentialSampler(range(20))}, "SequentialSampler"),
        ({"sampler": data.RandomSampler(range(40), replacement=True)}, "RandomSampler"),
        ({"sampler": data.RandomSampler(range(40), num_samples=20)}, "RandomSampler"),
        ({"sampler": data.DistributedSampler(range(40), 2, 0)}, "DistributedSampler"),
        ({"sampler": [1, 2, 3]}, "list"),
        ({"batch_sampler": [[1, 2], [3]]}, "list"),
        ({"batch_size": None}, "batch_size is None"),
        ({"batch_size": 41, "drop_last": True}, "yields no batch"),
        ({"dataset": Stream()}, "IterableDataset"),
    ],
)
def test_a_loader_that_sampling_would_misread_is_refused(options, message, poisson):
    with pytest.raises(ValueError, match=message):
        setup(loader=DataLoader(**{"dataset": dataset(), **options}), poisson_sampling=poisson)


def test_fixed_batches_are_accounted_without_amplification():
    with pytest.warns(UserWarning, match="without amplification"):
        run = setup(poisson_sampling=False, target_epsilon=2.0, target_delta=1e-5, epochs=1)
    train(run, run.loader)
    assert run.engine.accountant.history == [(run.optimizer.noise_multiplier, 1.0, 5)]
    assert 1.99 <= run.engine.get_epsilon(1e-5) <= 2


def accumulate(run, batches, count):
    run.optimizer.zero_grad()
    for images, labels in itertools.islice(batches, count):
        run.criterion(run.model(images), labels).backward()
    run.optimizer.step()


def test_fixed_batches_accumulated_over_the_end_of_a_pass_count_double():
    run = setup(poisson_sampling=False)
    batches = itertools.chain(run.loader, run.loader)
    for _ in range(5):
        accumulate(run, batches, 2)
    assert run.engine.accountant.history == [(1.0, 1.0, 2), (0.5, 1.0, 1), (1.0, 1.0, 2)]


def test_skipped_steps_over_three_passes_count_triple():
    run = setup(poisson_sampling=False)
    for index in range(15):
        run.optimizer.signal_skip_step(index < 14)
    train(run, itertools.chain(*3 * [run.loader]))
    assert run.engine.accountant.history == [(1 / 3, 1.0, 1)]


def test_accumulated_batches_of_an_opacus_loader_may_all_hold_an_example():
    loader = DPDataLoader(dataset(), sample_rate=0.2)
    run = setup(loader=loader, poisson_sampling=False)
    accumulate(run, run.loader, 4)
    assert run.engine.accountant.history == [(0.25, 1.0, 1)]


def test_poisson_batches_cannot_be_accumulated():
    run = setup()
    with pytest.raises(ValueError, match="one batch in a step"):
        accumulate(run, run.loader, 2)


@pytest.mark.parametrize("signals_last", [False, True])
def test_skipped_steps_cannot_join_two_poisson_batches(signals_last):
    run = setup()
    batches = iter(run.loader)
    first = next(batches)
    run.optimizer.signal_skip_step(True)
    train(run, [first])
    backward(run, next(batches))
    if signals_last:
        run.optimizer.signal_skip_step(False)
    with pytest.raises(ValueError, match="would join two batches"):
        run.optimizer.step()
    assert steps_counted(run) == 0


def test_one_batch_can_be_split_by_hand():
    whole, split = setup(noise=NoiseStream(0)), setup(noise=NoiseStream(0))
    train(whole, whole.loader)
    for images, labels in split.loader:
        split.optimizer.signal_skip_step(True)
        train(split, [(images[:3], labels[:3]), (images[3:], labels[3:])])
    assert_close(weights(split), weights(whole), rtol=0, atol=1e-6)


def parts(run, size=2):
    manager = BatchMemoryManager(
        data_loader=run.loader, optimizer=run.optimizer, max_physical_batch_size=size
    )
    with manager as loader:
        return loader


@pytest.mark.parametrize(("mode", "workers"), [("one_pass", 0), ("one_pass", 1), ("hooks", 0)])
def test_the_memory_manager_takes_the_same_noisy_steps(mode, workers):
    def start():
        loader = DataLoader(dataset(), batch_size=2, num_workers=workers)
        return setup(loader=loader, grad_sample_mode=mode, noise=NoiseStream(0))

    whole, split = start(), start()
    batches = list(whole.loader)
    assert {1, 3} <= {len(labels) for _, labels in batches}
    train(whole, batches)
    train(split, parts(split))
    assert_close(weights(split), weights(whole), rtol=0, atol=1e-5)
    assert split.engine.accountant.history == [(1.0, 0.05, 20)]


@pytest.mark.parametrize("managed", [True, False])
@pytest.mark.filterwarnings("ignore:.*epsilon does not hold")
def test_a_pass_that_is_broken_off_leaves_nothing_in_the_next(managed):
    loader = DataLoader(dataset(), batch_size=40, num_workers=1)  # its worker signals ahead
    run = setup(loader=loader, noise_multiplier=0.0)
    train(run, itertools.islice(parts(run, 8), 2))
    with pytest.warns(UserWarning, match="parts were dropped"):
        train(run, parts(run, 8) if managed else run.loader)
    clean = setup(loader=loader, noise_multiplier=0.0)
    train(clean, [dataset()[:]])
    assert steps_counted(run) == 1
    totals = [flat(p.summed_grad for p in each.model.parameters()) for each in (run, clean)]
    assert_close(*totals, rtol=0, atol=1e-5)


@pytest.mark.filterwarnings("error::UserWarning:lsops", "error:the loader started")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_look_at_the_loader_does_not_disturb_split_batches(workers):
    run = setup(loader=DataLoader(dataset(), 8, num_workers=workers), noise=NoiseStream(0))
    for index, part in enumerate(parts(run, 3)):
        train(run, [part])
        if index % 3 == 0:
            next(iter(run.loader))
    assert steps_counted(run) == 5


@pytest.mark.filterwarnings("ignore:.*epsilon does not hold")
def test_training_on_the_original_loader_is_noticed():
    loader = DataLoader(dataset(), batch_size=8)
    run = setup(loader=loader, mechanism="laplace")
    train(run, parts(run))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        run.engine.get_epsilon(0)
    train(run, loader)
    with pytest.warns(UserWarning, match="other rows than a new batch"):
        run.engine.get_epsilon(0)
