"""The statistics that a run releases with its steps, and the bound that follows them."""

import itertools
import math

import numpy as np
import pytest
import torch
from run_support import as_a_whole, classify, mlp, start, table, unit_gradients
from torch import nn
from torch.testing import assert_close
from torch.utils.data import TensorDataset

from lsops import NoiseStream
from lsops.optim import LSSGD
from lsops.privacy import Plan, PrivateRun
from lsops.privacy._run.monitor import Monitor

pytestmark = pytest.mark.filterwarnings("ignore:units are worked one at a time")


def still(params, lr):
    return torch.optim.SGD(params, 0)


@pytest.mark.parametrize("loss", [classify, as_a_whole])
@pytest.mark.parametrize("units", [None, [0] * 9 + [1, 1, 2, 2, *range(3, 20)]])
@pytest.mark.parametrize("bound", [3.0, [2.0, 1.0, 2.5, 1.0]])
@pytest.mark.parametrize("mechanism", ["gaussian", "laplace"])
def test_without_noise_they_are_those_of_each_unit_alone(loss, units, bound, mechanism):
    model, data, order = mlp(), table(30), 2 if mechanism == "gaussian" else 1
    bounds = torch.tensor(bound) * (0.7 if order == 2 else 5)
    owners = torch.tensor(units or range(30))
    losses = [classify(model, data[owners == each]).mean().item() for each in owners.unique()]
    gradients = unit_gradients(model, data, loss, units=units)
    norms = torch.tensor([[part.norm(order) for part in own] for own in gradients])
    totals = norms.norm(order, dim=1)
    clipped = ((norms > bounds).any(1) if bounds.ndim else totals > bounds).double().mean().item()
    plan = {"batch_size": len(losses), "max_grad_norm": bounds.tolist(), "mechanism": mechanism}
    options = {"units": units, "part_size": 6}
    run, _, _ = start(model, still, data, loss, options, noise_multiplier=0, monitor=True, **plan)
    assert run.statistics() is None
    next(iter(run))
    found = run.statistics()
    assert 0 < clipped < 1
    assert (found.loss, found.clipped_share) == pytest.approx((sum(losses) / len(losses), clipped))
    assert math.log(found.median_grad_norm) == pytest.approx(totals.log().sign().mean().item())


def given(losses, norms, **plan):
    """A run in which each record has this loss and a gradient of this norm."""
    model = nn.Linear(1, 1, bias=False).double()
    nn.init.zeros_(model.weight)
    data = TensorDataset(norms.double()[:, None], losses.double())
    plan = Plan(**{"noise_multiplier": 1, "delta": 1e-6, "monitor": True, "steps": 250, **plan})
    optimizer, loss = still(model.parameters(), 0), lambda m, b: m(b[0])[:, 0] + b[1]
    return PrivateRun(model, optimizer, data, loss, plan, noise=NoiseStream(0)), model


LOSSES = {
    "language": lambda: 3 + 0.6 * torch.randn(5000),
    "long tail": lambda: -(torch.rand(5000).log() ** 3) / 20,
    "tiny": lambda: 1e-4 * torch.randn(5000) ** 2,
    "huge": lambda: 1e5 * torch.rand(5000),
    "negative": lambda: torch.randn(5000) - 200,
}


@pytest.mark.parametrize(("kind", "scale"), [*zip(LOSSES, [1, 30, 1e-4, 1e5, 0.1], strict=True)])
def test_with_noise_they_can_be_read_at_any_scale(kind, scale):
    losses, norms = LOSSES[kind](), scale * torch.randn(5000).exp()
    run, _ = given(losses, norms, batch_size=250, max_grad_norm=2.0 * scale)
    list(run)
    found = run.statistics()
    assert abs(found.loss - losses.mean()) < 0.25 * losses.std()
    assert found.loss_error < 0.15 * losses.std()
    assert found.clipped_share == pytest.approx(np.mean(norms.numpy() > 2 * scale), abs=0.04)
    assert found.median_grad_norm == pytest.approx(float(norms.median()), rel=0.1)


@pytest.mark.parametrize("mechanism", ["gaussian", "laplace"])
def test_the_gradient_and_the_statistics_share_one_sensitivity(mechanism, monkeypatch):
    """One unit moves each sum by at most 1, so its shift over the noise is 1 / its deviation."""
    seen = []
    monkeypatch.setattr(Monitor, "_learn", lambda self, means, noises: seen.append(means))
    plan = {"batch_size": 1, "steps": 1500, "max_grad_norm": 1.0, "mechanism": mechanism}
    run, _ = given(torch.zeros(2), torch.zeros(2), size=10**5, noise_multiplier=30, **plan)
    list(run)
    model, loss = nn.Linear(6, 60000).double(), lambda m, b: 0 * m(b[0])
    options = {"noise": NoiseStream(0)}
    plan |= {"steps": 1, "noise_multiplier": 30, "monitor": True}
    list(start(model, still, None, loss, options, **plan)[0])
    power, unit = (2, 30) if mechanism == "gaussian" else (1, 30 * math.sqrt(2))
    on_gradient = model.weight.grad.std().item() / unit
    on_statistics = torch.tensor(seen[:1500]).std(0) / unit
    assert on_gradient == pytest.approx(1.019, abs=0.004)
    assert (on_statistics**-power).sum() == pytest.approx(1 - 1.019**-power, rel=0.06)


@pytest.mark.parametrize("value", [1e300, -math.inf, math.nan])
def test_no_record_moves_a_sum_by_more_than_one(value, monkeypatch):
    seen, plan = [], {"noise_multiplier": 0, "steps": 1, "max_grad_norm": 1.0}
    monkeypatch.setattr(Monitor, "_learn", lambda self, means, noises: seen.append(means))
    values = torch.tensor([0.5, 3, 7, value], dtype=torch.float64)
    for count in 3, 4:
        list(given(values[:count], values[:count], batch_size=count, **plan)[0])
    assert (4 * torch.tensor(seen[1]) - 3 * torch.tensor(seen[0])).abs().max() <= 1 + 1e-6


def test_monitoring_changes_no_epsilon():
    reports = []
    for monitor in False, True:
        run, _, _ = start(epsilon=2.0, monitor=monitor, correlation=2)
        list(run)
        reports.append((run.report().epsilon, run.noise_multiplier))
    assert reports[0] == pytest.approx(reports[1])


@pytest.mark.parametrize("quantile", [0.5, 0.9])
@pytest.mark.parametrize("first", [1e-3, 1e3])
def test_an_adaptive_bound_follows_its_quantile(quantile, first):
    norms = 5 * torch.randn(5000).exp()
    plan = {"max_grad_norm": first, "clipping": "adaptive", "quantile": quantile}
    run, _ = given(torch.zeros(5000), norms, batch_size=250, **plan)
    assert run.max_grad_norm == first
    list(run)
    assert (norms < run.max_grad_norm).double().mean() == pytest.approx(quantile, abs=0.04)
    assert (run.report().clipping, run.report().max_grad_norm) == ("adaptive", first)


def test_a_step_clips_and_adds_noise_at_the_bound_that_was_set_before_it():
    plan = {"max_grad_norm": 1e-3, "clipping": "adaptive", "steps": 6, "noise_multiplier": 0}
    run, model = given(torch.zeros(9), torch.full((9,), 100), batch_size=9, **plan)
    bound = run.max_grad_norm
    for _ in run:
        assert model.weight.grad.item() == pytest.approx(bound)
        assert bound < (bound := run.max_grad_norm)
    model, loss = nn.Linear(6, 3000).double(), lambda m, b: 0 * m(b[0])
    run, _, _ = start(model, still, None, loss, max_grad_norm=1.0, clipping="adaptive")
    bound = 1.0
    for _ in run:
        assert model.weight.grad.std() * 10 == pytest.approx(1.5 * 1.019 * bound, rel=0.03)
        bound = run.max_grad_norm


def test_a_resumed_run_has_the_statistics_and_the_bound_of_an_unbroken_one(tmp_path):
    def begin():
        torch.manual_seed(0)
        options = {"options": {"noise": NoiseStream(0)}, "optimizer": LSSGD}
        return start(max_grad_norm=[0.1, 0.2, 0.3, 0.4], clipping="adaptive", **options)[0]

    unbroken, resumed = begin(), begin()
    list(itertools.islice(unbroken, 4))
    unbroken.save(tmp_path / "run.pt")
    resumed.load(tmp_path / "run.pt")
    assert list(resumed) == list(unbroken)
    assert resumed.statistics() == unbroken.statistics()
    assert_close(resumed.max_grad_norm, unbroken.max_grad_norm)
    damaged = resumed.state_dict()
    damaged["lsops"]["monitor"]["bound"][0] = math.nan
    with pytest.raises(ValueError, match="monitor is damaged"):
        begin().load_state_dict(damaged)


def test_what_is_missing_is_named():
    with pytest.raises(ValueError, match="monitor=True"):
        start()[0].statistics()
    with pytest.raises(ValueError, match="needs a max_grad_norm"):
        start(clipping="adaptive")
    with pytest.raises(ValueError, match="quantile must"):
        start(clipping="adaptive", max_grad_norm=1.0, quantile=50)
    run, _, _ = start(monitor=True)
    assert next(run.statistics() for _ in run).clipped_share is run.max_grad_norm is None


@pytest.mark.parametrize("size", [3500, 7500])
def test_a_public_size_that_is_off_moves_neither_the_bound_nor_the_share(size):
    norms, plan = 5 * torch.randn(5000).exp(), {"batch_size": 500, "size": size, "steps": 150}
    adaptive = {"max_grad_norm": 1.0, "clipping": "adaptive", "quantile": 0.9}
    run, _ = given(torch.zeros(5000), norms, **adaptive, **plan)
    list(run)
    assert (norms < run.max_grad_norm).double().mean().item() == pytest.approx(0.9, abs=0.04)
    run, _ = given(torch.zeros(5000), norms, max_grad_norm=1e4, noise_multiplier=0.5, **plan)
    list(run)
    assert run.statistics().clipped_share < 0.06


@pytest.mark.parametrize("factor", [1, 7])
def test_a_resume_takes_the_saved_bound_whatever_its_plan_starts_from(factor):
    first = start(max_grad_norm=20.0, clipping="adaptive")[0]
    list(itertools.islice(first, 4))
    resumed = start(max_grad_norm=factor * first.max_grad_norm, clipping="adaptive")[0]
    resumed.load_state_dict(first.state_dict())
    assert resumed.max_grad_norm == pytest.approx(first.max_grad_norm)
    assert "1.9% more" in " ".join(str(resumed.report()).split())
