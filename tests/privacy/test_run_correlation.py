"""Noise that is correlated over blocks of steps: the sampler, the covariance and the count."""

import functools
import itertools

import numpy as np
import pytest
import torch
from run_support import block_covariance, counting, flat, start, table
from scipy import stats
from torch import nn
from torch.testing import assert_close

from lsops import NoiseStream
from lsops.optim import LSSGD, LSAdam
from lsops.privacy import Plan, PrivateRun, epsilon_for
from lsops.privacy._accounting import correlation
from lsops.privacy._classic.audit import epsilon_lower_bound
from lsops.privacy._sampling.blocks import Blocks
from lsops.privacy._sampling.draws import Units

pytestmark = pytest.mark.filterwarnings("ignore:units are worked one at a time")
PLAIN = functools.partial(LSSGD, sigma=0)


def noise_only(optimizer=PLAIN, options=None, **plan):
    """A run without gradients, and its steps' noise over the multiplier, from the weights."""
    model, options = nn.Linear(6, 6000).double(), {"noise": NoiseStream(0), **(options or {})}
    run, _, _ = start(model, optimizer, None, lambda m, b: 0 * m(b[0]), options, **plan)

    def steps():
        before = flat(model)
        for _ in run:
            yield (before - (before := flat(model))) * 10 / (0.01 * run.noise_multiplier)

    return run, model, steps()


@pytest.mark.parametrize("secure_mode", [False, True])
@pytest.mark.parametrize("optimizer", [PLAIN, torch.optim.SGD], ids=["fused", "torch"])
def test_the_measured_covariance_gives_each_step_a_sensitivity_of_one(optimizer, secure_mode):
    options = {"noise": None, "secure_mode": True} if secure_mode else {}
    _, _, steps = noise_only(optimizer, options, steps=11, correlation=4)
    covariance = torch.stack(list(steps)).cov()
    assert_close(covariance, block_covariance([4, 4, 3]), rtol=0.04, atol=0.2)
    # A shift of 1 at step j is this many standard deviations of the joint noise.
    assert_close(covariance.inverse().diag().sqrt(), torch.ones(11).double(), rtol=0.02, atol=0)


@pytest.mark.parametrize("optimizer", [LSSGD, LSAdam])
def test_the_fused_pass_draws_what_the_separate_one_does(optimizer):
    separate, found = type("Separate", (optimizer,), {}), []
    for kind in optimizer, separate:
        torch.manual_seed(0)
        run, model, _ = start(optimizer=kind, options={"noise": NoiseStream(1)}, correlation=3)
        assert len(list(run)) == 8
        found.append(flat(model))
    assert_close(*found)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_block_deals_one_poisson_batch_evenly_to_its_steps(workers):
    plan = {"batch_size": 40, "steps": 42, "correlation": 4}
    _, steps = counting(400, plan, noise=NoiseStream(0), num_workers=workers)
    used = torch.stack(list(steps)).round()
    blocks = used[:40].view(10, 4, 400)
    assert blocks.sum(1).max() == used[40:].sum(0).max() == 1
    assert stats.binomtest(int(blocks.sum()), 4000, 0.4).pvalue > 1e-3
    assert stats.binomtest(int(used[40:].sum()), 400, 0.2).pvalue > 1e-3
    assert stats.chisquare(blocks.sum((0, 2))).pvalue > 1e-3
    assert len(blocks.sum(2).unique()) > 10  # the sizes are not balanced, which would couple units


def test_an_owner_is_dealt_with_all_their_records():
    plan = {"batch_size": 5, "steps": 4, "correlation": 4}
    _, steps = counting(60, plan, units=[place // 3 for place in range(60)])
    used = torch.stack(list(steps)).view(4, 20, 3) * 3
    assert_close(used.sum(0), torch.ones(20, 3).double())
    assert_close(used, used[..., :1].expand(-1, -1, 3))


def test_a_block_counts_as_one_step_at_its_rate():
    run, _, _ = start(data=table(400), steps=10, correlation=4)
    counts = [sum(entry[2] for entry in run.report().history) for _ in run]
    assert counts == [1, 1, 1, 1, 2, 2, 2, 2, 3, 3]
    expected = epsilon_for(noise_multiplier=1.5, sample_rate=0.1, steps=3, delta=1e-5)
    report = run.report()
    assert report.epsilon == pytest.approx(expected)
    assert (report.steps, report.correlation, run.correlation) == (10, 4, 4)
    assert run.state_dict()["lsops"]["account"]["elements"] == 4 * 243


def freeze_bias(run, model):
    model.bias.requires_grad_(False)


def reload(run, model):
    run.load_state_dict(run.state_dict())


@pytest.mark.parametrize("interrupt", [freeze_bias, reload])
def test_an_interrupted_block_goes_on_as_a_new_one(interrupt):
    run, model, steps = noise_only(steps=8, correlation=4)
    found = list(itertools.islice(steps, 2))
    interrupt(run, model)
    covariance = torch.stack([*found, *steps])[:, :36000].cov()
    expected = torch.block_diag(block_covariance([4])[:2, :2], block_covariance([2, 4]))
    assert_close(covariance, expected, rtol=0.04, atol=0.2)
    assert run.report().history == ((1.5, 1.0, 3),)


def test_a_failed_step_and_a_break_go_on_within_the_block():
    failures = [ZeroDivisionError]

    def loss(model, x):
        if run.steps == 2 and failures:
            raise failures[0]
        return model(x)

    model = nn.Linear(40, 1, bias=False)
    plan = Plan(noise_multiplier=0, delta=1e-5, batch_size=10, steps=4, correlation=4)
    run = PrivateRun(model, torch.optim.SGD(model.parameters(), 10.1), torch.eye(40), loss, plan)
    before = flat(model)
    next(iter(run))
    with pytest.raises(ZeroDivisionError):
        list(run)
    failures.clear()
    assert list(run) == [3, 4]
    assert_close(before - flat(model), torch.ones(40).double(), rtol=1e-5, atol=0)
    assert run.report().history == ((0, 1.0, 1),)


@pytest.mark.parametrize("by_optimizer", [False, True])
@pytest.mark.parametrize("saved_at", [5, 8])
def test_a_resumed_run_meets_its_epsilon_and_counts_the_new_block(saved_at, by_optimizer):
    plan = {"data": table(400), "epsilon": 2.0, "steps": 24, "correlation": 4}
    first, _, optimizer = start(**plan)
    list(itertools.islice(first, saved_at))
    run, _, own = start(**plan)
    if by_optimizer:
        own.load_state_dict(optimizer.state_dict())
    else:
        run.load_state_dict(first.state_dict())
    assert list(run) == list(range(saved_at + 1, 25))
    assert sum(entry[2] for entry in run.report().history) == 6 + (saved_at == 5)
    assert 1.98 <= run.report().epsilon <= 2


def test_the_rest_of_a_last_block_that_cannot_be_paid_for_changes_nothing():
    plan = {"epsilon": 2.0, "steps": 8, "correlation": 4}
    first, _, _ = start(**plan)
    list(itertools.islice(first, 6))
    run, model, _ = start(**plan)
    run.load_state_dict(first.state_dict())
    before = flat(model)
    with pytest.warns(UserWarning, match="its last 2 steps will change nothing"):
        assert list(run) == [7, 8]
    assert torch.equal(flat(model), before)
    assert run.report().epsilon == first.report().epsilon <= 2


@pytest.mark.parametrize(("length", "steps"), [(1, 9), (4, 12), (5, 13), (7, 7)])
def test_the_calculated_error_is_that_of_the_covariance(length, steps):
    lengths = [length] * (steps // length) + [steps % length] * (steps % length > 0)
    sums = torch.ones(steps, steps).tril().double()
    expected = (sums @ block_covariance(lengths) @ sums.T).diag().mean().sqrt()
    assert correlation.summed_noise(length, steps) == pytest.approx(float(expected))


@pytest.mark.parametrize(("epsilon", "epochs"), [(8.0, 2), (0.5, 30)])
def test_auto_takes_the_least_error(epsilon, epochs):
    def error(length):
        run, _, _ = start(data=table(60), epsilon=epsilon, epochs=epochs, correlation=length)
        return run.noise_multiplier * correlation.summed_noise(run.correlation, len(run))

    assert error("auto") <= 1.01 * min(map(error, range(1, 7)))


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"correlation": 5}, "give at most 4"),
        ({"correlation": 0}, "correlation must"),
        ({"correlation": "best"}, "auto"),
        ({"correlation": "auto"}, "give epsilon"),
        ({"correlation": 2, "sampling": "shuffle"}, "needs sampling='poisson'"),
        ({"correlation": 2, "mechanism": "laplace"}, "mechanism='gaussian'"),
    ],
)
def test_a_correlation_that_cannot_be_served_is_named(plan, message):
    with pytest.raises(ValueError, match=message):
        start(**plan)


def audited(sigma):
    """The lower bound and the claim, for 500,000 canaries that a coin puts into one block."""
    canaries, length, guesses = 500_000, 4, 3000
    included = torch.from_numpy(np.random.default_rng(0).random(canaries) < 0.5)
    data, model = included.nonzero(), nn.Embedding(canaries, 2)
    plan = Plan(
        epsilon=2.0,
        delta=1e-6,
        batch_size=len(data) // length,
        steps=length,
        correlation=length,
        max_grad_norm=1.0,
        strategy="sharpen" if sigma else "noise_then_smooth",
    )
    nn.init.zeros_(model.weight)
    optimizer = LSSGD(model.parameters(), 1, sigma=sigma, dim=1, boundary="reflect")
    loud = torch.tensor([100.0, -100.0])  # the direction that sharpening lengthens
    run = PrivateRun(model, optimizer, data, lambda m, x: m(x) * loud, plan, noise=NoiseStream(0))
    moves = torch.stack([-model.weight.detach().double() @ loud.double() for _ in run])
    released = moves.diff(dim=0, prepend=0 * moves[:1])
    scores = torch.linalg.solve(block_covariance([length]), torch.ones(length).double()) @ released
    ranked = included[scores.argsort()]
    correct = int((~ranked[: guesses // 2]).sum() + ranked[-guesses // 2 :].sum())
    return epsilon_lower_bound(canaries, guesses, correct, 1e-6, 0.95), run.report().epsilon


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("sigma", [0, 10], ids=["plain", "sharpened"])
def test_the_audit_passes_and_catches_a_unit_that_is_dealt_to_two_steps(monkeypatch, sigma):
    found, claimed = audited(sigma)
    assert 0.3 < found < claimed
    chosen, last = Blocks.chosen, {}

    def twice(self, step):
        last[step] = chosen(self, step)
        return np.concatenate([last[step], last.get(step - 1, last[step][:0])])

    monkeypatch.setattr(Blocks, "chosen", twice)
    assert audited(sigma)[0] > claimed == pytest.approx(2, rel=0.01)


def test_an_interrupt_while_a_step_is_drawn_loses_no_unit(monkeypatch):
    model, draw, calls = nn.Linear(40, 1, bias=False), Units.draw, itertools.count()

    def interrupted(*args):
        if next(calls) == 2:
            raise KeyboardInterrupt
        return draw(*args)

    monkeypatch.setattr(Units, "draw", interrupted)
    plan = Plan(noise_multiplier=0, delta=1e-5, batch_size=10, steps=4, correlation=4)
    optimizer, before = torch.optim.SGD(model.parameters(), 10.1), flat(model)
    run = PrivateRun(model, optimizer, torch.eye(40), lambda m, x: m(x), plan)
    with pytest.raises(KeyboardInterrupt):
        list(run)
    assert list(run) == [3, 4]
    assert_close(before - flat(model), torch.ones(40).double(), rtol=1e-5, atol=0)


def test_a_longer_plan_with_one_block_trains_on():
    first, _, _ = start(data=table(400), epsilon=0.5, steps=3)
    list(first)
    run, model, _ = start(data=table(400), epsilon=2.0, steps=40, correlation=40)
    run.load_state_dict(first.state_dict())
    before = flat(model)
    list(run)
    assert not torch.equal(flat(model), before)
    assert 1.98 <= run.report().epsilon <= 2
