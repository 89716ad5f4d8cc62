"""The loader's rate and divisor, its data set, and its subclasses."""

import pytest
import torch
from counting import doubts, no_warnings
from private_support import dataset, setup, train, weights
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from lsops import NoiseStream
from lsops.privacy import PrivacyEngine


def test_the_loader_s_data_set_passes_for_the_given_one():
    data = dataset()
    own = setup(loader=DataLoader(data, 8)).loader.dataset
    own.name = "given"
    assert (len(own), own.tensors, data.name) == (40, data.tensors, "given")
    assert torch.equal(next(iter(DataLoader(own, 40)))[0], data.tensors[0])


def test_public_constants_hide_the_number_of_examples():
    results = []
    for size in 19, 20, 21:
        constants = {"sample_rate": 0.5, "expected_batch_size": 10}
        run = setup(loader=DataLoader(dataset(size), 10), noise=NoiseStream(0), **constants)
        next(iter(run.loader))
        train(run, [dataset()[:0]])
        results.append((weights(run).tolist(), run.engine.accountant.history, len(run.loader)))
    assert results[0] == results[1] == results[2]


def test_a_batch_size_that_rounding_cuts_warns():
    loader = DataLoader(dataset(569), 500)
    with pytest.warns(UserWarning, match=r"284.5 of the 569 examples, not 500.*sample_rate=0.879"):
        assert setup(loader=loader).engine.expected_batch_size == 284
    with no_warnings():
        assert setup(loader=loader, expected_batch_size=500).engine.sample_rate == 500 / 569


def test_steps_can_stand_for_epochs():
    options = {"target_epsilon": 2.0, "target_delta": 1e-5, "sample_rate": 0.25}
    runs = [
        setup(PrivacyEngine(accountant="rdp"), **options, **each)
        for each in ({"steps": 8}, {"epochs": 2})
    ]
    assert runs[0].optimizer.noise_multiplier == runs[1].optimizer.noise_multiplier
    with pytest.raises(TypeError, match="exactly one of epochs and steps"):
        setup(**options, steps=8, epochs=2)


class Doubling(DataLoader):
    def __iter__(self):
        return ((2 * x, y) for x, y in super().__iter__())


@pytest.mark.filterwarnings("ignore:poisson_sampling")
def test_a_shuffling_subclass_is_kept_with_fixed_batches():
    run = setup(loader=Doubling(dataset(), 8, shuffle=True), poisson_sampling=False)
    batches = list(run.loader)
    seen, expected = torch.cat([x for x, _ in batches]).flatten(), 2 * dataset()[:][0].flatten()
    assert torch.equal(seen.sort().values, expected.sort().values)
    assert not torch.equal(seen, expected)
    train(run, batches)
    assert doubts(run.engine) == []


def test_a_subclass_whose_batches_poisson_sampling_would_change_warns():
    with pytest.warns(UserWarning, match="Doubling.__iter__"):
        setup(loader=Doubling(dataset(), 8))


def test_a_batch_that_fails_to_load_costs_only_itself():
    class Flaky(torch.utils.data.Dataset):
        def __len__(self):
            return 40

        def __getitem__(self, index):
            return dataset()[index + 40 * (index == 7)]

    run = setup(loader=DataLoader(Flaky(), 8), noise=NoiseStream(1))
    failures = 0
    for _ in range(3):
        batches = iter(run.loader)
        for _ in range(5):
            try:
                train(run, [next(batches)])
            except IndexError:
                failures += 1
    assert 0 < failures == 15 - run.engine.steps
    assert doubts(run.engine) == []


def collate_a_slice(rows):
    return default_collate(rows[::1])


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("collate", [None, collate_a_slice])
def test_rows_of_tensors_are_the_batches_that_single_fetches_give(collate, workers, monkeypatch):
    data = Subset(Subset(dataset(), range(39, 0, -1)), [-1, *range(20)])

    def batches(data):
        loader = DataLoader(data, 1, collate_fn=collate, num_workers=workers)
        return list(setup(loader=loader, noise=NoiseStream(0)).loader)

    expected = batches([data[index] for index in range(len(data))])
    if collate is None:
        monkeypatch.delattr(TensorDataset, "__getitem__")
    torch.testing.assert_close(batches(data), expected, rtol=0, atol=0)
