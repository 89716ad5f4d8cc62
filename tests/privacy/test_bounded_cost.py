"""Accounting and sampling stay right, and small, at sizes where the plain methods do not."""

import tracemalloc

import numpy as np
import pytest
from counting import Counting
from opacus.accountants.analysis import rdp
from scipy import fft, stats
from test_accounting import DELTA, spent
from torch.utils.data import DataLoader

from lsops import NoiseStream
from lsops.privacy._accounting import accountants, budget, gaussian, loss_distribution
from lsops.privacy._sampling import loaders
from reference import googles_epsilon


def traced(function):
    """The result, and the most bytes that Python and numpy held for it."""
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def calls(monkeypatch, owner, name):
    seen, original = [], getattr(owner, name)

    def counted(*args, **kwargs):
        seen.append(args or kwargs)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, counted)
    return seen


def test_2000_multipliers_take_bounded_work_and_are_within_2_percent(monkeypatch):
    multipliers = np.geomspace(3.0, 1.5, 2000)
    steps = calls(monkeypatch, loss_distribution, "_one_step")
    ours = spent([(float(z), 0.01, 1) for z in multipliers])
    assert len(steps) <= 200
    assert sum(len(grid) for _, _, grid in steps) <= 2**24
    # Runs of 100 steps at their mean variance of the loss, which is off by far less than 0.1%.
    means = np.log1p(np.expm1(multipliers**-2).reshape(20, 100).mean(1)) ** -0.5
    exact = googles_epsilon([(z, 0.01, 100) for z in means], spacing=2e-4)
    assert exact <= ours <= 1.02 * exact


@pytest.mark.parametrize(
    "history",
    [
        [(z, 0.05, 20) for z in (0.7, 0.8, 1.0, 1.5, 3.0)],
        [(12.0, 0.5, 1000)],
        [(2.0, rate, 10) for rate in (0.01, 0.1, 0.5, 0.9, 1.0)],
    ],
)
def test_the_grid_of_fixed_size_agrees_with_dp_accounting(history, monkeypatch):
    monkeypatch.setattr(loss_distribution, "_LARGEST_GRID", 2**16)
    exact = googles_epsilon(history, spacing=5e-4)
    assert exact <= spent(history) <= 1.01 * exact


def test_rounding_to_levels_never_raises_a_multiplier_or_lowers_a_rate():
    generator = np.random.default_rng(0)
    history = [(z, q, 1) for z, q in generator.uniform([0.5, 0.01], [5, 0.2], (300, 2)).tolist()]
    levels = gaussian.rounded(history, 32)
    assert len(levels) <= 40
    assert sum(steps for *_, steps in levels) == 300
    for z, q, _ in history:  # the steps that are at least as costly as this one
        before, after = (sum(n for a, b, n in h if a <= z and b >= q) for h in (history, levels))
        assert after >= before


@pytest.mark.parametrize("history", [[(0.6, 0.1, 500)], [(1.1, 0.01, 100)], [(9.0, 0.01, 100)]])
def test_the_narrowed_search_finds_the_best_renyi_order(history):
    best = gaussian.renyi_epsilon(history, DELTA, gaussian._ORDERS)
    assert gaussian.renyi_epsilon(history, DELTA) == best


@pytest.mark.filterwarnings("ignore:these steps spend")
@pytest.mark.parametrize("target", [1e-3, 1e3])
def test_extreme_targets_take_few_evaluations_on_small_grids(target, monkeypatch):
    trials = calls(monkeypatch, budget, "epsilon")
    orders = calls(monkeypatch, rdp, "_compute_log_a_for_frac_alpha")
    grids = calls(monkeypatch, fft, "rfft")
    options = {"tolerance": None, "delta": DELTA, "rate": 0.5, "steps": 100, "elements": 10}
    z = budget.calibrate(
        accountants.create("prv", "gaussian"), target=target, **options, options={}
    )
    assert len(trials) <= 10
    assert len(orders) <= 250  # each is slow at this rate; one full search has 90
    assert all(len(grid) <= 2**21 for (grid,) in grids)
    assert 0.99 * target < spent([(z, 0.5, 100)]) <= target or z < 0.4


def batches(size, rate):
    loader = DataLoader(range(size), 256)
    plan = loaders.plan(loader, poisson=True, world_size=1, sample_rate=rate)
    return loaders.private_loader(loader, plan, range(size), NoiseStream(0), False).batch_sampler


def test_a_batch_of_1e8_rows_takes_the_memory_of_the_batch():
    sampler = iter(batches(10**8, 256e-8))
    batch, peak = traced(lambda: next(sampler))
    assert peak < 200_000
    drawn = [batch, *(next(sampler) for _ in range(399))]
    sizes = np.array(list(map(len, drawn)))
    assert stats.binomtest(int(sizes.sum()), 400 * 10**8, 256e-8).pvalue > 1e-3
    assert 1e-3 < stats.chi2.cdf(((sizes - 256) ** 2).sum() / 256, 400) < 1 - 1e-3
    assert stats.kstest(np.concatenate(drawn) / 1e8, "uniform").pvalue > 1e-3


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_every_subset_has_its_poisson_chance(rate):
    sampler = batches(3, rate)
    subsets = [sum(1 << i for i in batch) for _ in range(4000 // len(sampler)) for batch in sampler]
    sizes = np.array([bin(subset).count("1") for subset in range(8)])
    expected = len(subsets) * rate**sizes * (1 - rate) ** (3 - sizes)
    assert stats.chisquare(np.bincount(subsets, minlength=8), expected).pvalue > 1e-3


def test_tickets_do_not_pile_up():
    run = Counting(copies=True, size=4, batch=2)
    for _ in range(30):
        list(run.loader)
        run.train(run.loader)
    epochs = run.loader.batch_sampler.book.epochs
    assert len(epochs) <= 2
    assert sum(len(epoch.queue) for epoch in epochs) <= 2
