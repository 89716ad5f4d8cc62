import math
import pickle

import numpy as np
import pytest
import torch
from ntk_reference import flat, jacobian, sizes, sphere
from scipy import linalg
from torch import nn
from torch.testing import assert_close

import lsops
import reference
from lsops import ntk
from optional import require

pytestmark = pytest.mark.filterwarnings("error:units are worked one at a time")

COMMON = {"radius": 0.5, "steps": 6, "batch_size": 8, "lr": 2.0, "seed": 0}
# Whole batches have a closed-form epsilon, which keeps these tests fast.
PRIVATE = {"max_grad_norm": 0.3, "delta": 1e-5, "noise_multiplier": 1.0, "batch_size": 24}


@pytest.fixture
def task():
    return ntk.ReLUNetwork(4, 8, 2, dtype=torch.float64), sphere(24, 4), torch.randn(24).double()


def train(private, *task, **options):
    if private:
        return ntk.projected_dp_sgd(*task, **{**COMMON, **PRIVATE, **options})
    return ntk.projected_sgd(*task, **{**COMMON, **options})


def recorded(private, *task, **options):
    iterates = []
    result = train(private, *task, callback=lambda _, at: iterates.append(flat(at)), **options)
    return result, torch.stack(iterates)


BOTH = pytest.mark.parametrize("private", [False, True])


@BOTH
@pytest.mark.parametrize(("sigma", "order"), [(0.0, 1), (2.0, 1), (2.0, 2)])
def test_iterates_and_their_average_stay_in_the_ball(private, sigma, order, task, device):
    net, x, y = (part.to(device) for part in task)
    centre = flat(net)
    result, iterates = recorded(private, net, x, y, sigma=sigma, order=order, lr=100.0)
    offsets = torch.cat([iterates, flat(result.model)[None]]) - centre
    distances = torch.stack([part.norm(dim=1) for part in offsets.split(sizes(net), dim=1)])
    assert distances.max() <= 0.5 + 1e-12
    assert distances.amax(1).tolist() == pytest.approx([0.5] * 3)
    assert torch.equal(flat(net), centre)


@BOTH
def test_outputs_are_the_average_and_the_last_iterate(private, task):
    average, iterates = recorded(private, *task)
    assert len(iterates) == 6
    assert_close(flat(average.model), iterates.mean(0))
    last, iterates = recorded(private, *task, output="last")
    assert torch.equal(flat(last.model), iterates[-1])


def test_the_random_output_is_any_of_the_iterates(task):
    chosen = []
    for seed in range(60):
        result, iterates = recorded(False, *task, output="random", steps=3, seed=seed)
        (index,) = (iterates == flat(result.model)).all(1).nonzero()
        chosen.append(int(index))
    assert np.bincount(chosen, minlength=3).min() >= 10


def module_of(kind, net):
    general = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 1)).double()
    module = net if "relu" in kind else general
    return ntk.linearize(module) if "linearized" in kind else module


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        ("relu", None),
        ("relu", "hooks"),
        ("linearized relu", None),
        ("general", None),
        ("linearized general", None),
    ],
)
def test_a_noiseless_step_is_the_smoothed_mean_of_clipped_gradients(kind, mode, task):
    net, x, y = task
    module = module_of(kind, net)
    if "linearized" in kind:  # away from the centre, where the expansion differs from the network
        for offset in filter(lambda param: param.requires_grad, module.parameters()):
            nn.init.normal_(offset, std=0.1)
    grads = jacobian(module, x) * (module(x).detach().reshape(-1) - y)[:, None]
    factors = (0.3 / (grads.norm(dim=1) + 1e-6)).clamp(max=1)
    assert factors.min() < factors.max() == 1
    a = linalg.block_diag(*(reference.matrix(size, 1.5) for size in sizes(module)))
    expected = flat(module) - 2 * torch.linalg.solve(torch.from_numpy(a), factors @ grads / 24)
    options = {"noise_multiplier": 0.0, "steps": 1, "radius": 1e3, "grad_sample_mode": mode}
    result = train(True, module, x, y, sigma=1.5, **options)
    assert_close(flat(result.model), expected)
    assert result.epsilon == math.inf


def test_noiseless_unclipped_private_training_is_plain_training(task):
    plain = train(False, *task, sigma=1.0, batch_size=24)
    private = train(True, *task, sigma=1.0, noise_multiplier=0.0, max_grad_norm=1e3)
    assert_close(flat(private.model), flat(plain.model))
    assert (plain.epsilon, plain.noise_multiplier) == (math.inf, 0)


@pytest.mark.parametrize("sigma", [0.0, 1.0])
def test_every_step_adds_noise_of_the_stated_size_even_on_an_empty_batch(sigma):
    net, x = ntk.ReLUNetwork(100, 200), torch.zeros(49, 100)  # 49 * (1 / 49) is below 1
    options = {"radius": 1e6, "batch_size": 1, "steps": 9, "output": "last", "sigma": sigma}
    result = train(True, net, x, torch.ones(49), noise_multiplier=5.0, **options)
    expected = 2.0 * 5.0 * 0.3 * math.sqrt(9 * lsops.variance_factor(sigma))
    assert float((flat(result.model) - flat(net)).std()) == pytest.approx(expected, rel=0.03)


def test_batches_are_poisson_and_the_sum_is_over_their_expected_size():
    """Each drawn row's clipped gradient is the same, so a step's length counts them."""
    net, x, y = nn.Linear(1, 1, bias=False), torch.ones(24, 1), torch.full((24,), 1e6)
    options = {"noise_multiplier": 0.0, "max_grad_norm": 1.0, "radius": 1e6, "lr": 7.0}
    _, iterates = recorded(True, net, x, y, batch_size=7, steps=100, **options)
    counts = torch.cat([flat(net), iterates[:, 0]]).diff()
    assert_close(counts, counts.round(), atol=1e-3, rtol=0)
    assert counts.mean() == pytest.approx(7, abs=0.7)
    assert counts.var() == pytest.approx(7 * 17 / 24, rel=0.4)


def test_epsilon_is_spent_on_the_steps_that_ran(task):
    accounting = require("dp_accounting")
    options = {"noise_multiplier": None, "epsilon": 2.0, "batch_size": 7, "steps": 100}
    result, iterates = recorded(True, *task, **options)
    assert len(iterates) == 100

    step = accounting.GaussianDpEvent(result.noise_multiplier)
    accountant = accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    accountant.compose(accounting.PoissonSampledDpEvent(7 / 24, step), 100)
    assert 1.97 < accountant.get_epsilon(1e-5) <= result.epsilon <= 2.0


@BOTH
def test_only_a_given_seed_repeats_a_run(private, task):
    def weights(seed):
        torch.manual_seed(0)
        return flat(train(private, *task, seed=seed).model)

    assert torch.equal(weights(3), weights(3))
    assert not torch.equal(weights(3), weights(4))
    assert not torch.equal(weights(None), weights(None))


def test_the_result_and_the_callback_s_model_hold_nothing_but_weights(task):
    def check(_, model):
        assert all(param.grad is None and not vars(param) for param in model.parameters())
        assert len(pickle.dumps(model)) == pytest.approx(len(pickle.dumps(task[0])), abs=50)

    check(None, train(True, *task, secure_mode=True, seed=None, callback=check).model)


@BOTH
def test_evaluation_mode_no_grad_and_column_targets_change_nothing(private, task):
    net, x, y = task
    expected = flat(train(private, net, x, y).model)
    with torch.no_grad():
        model = train(private, net.eval(), x, y[:, None]).model
    assert torch.equal(flat(model), expected)
    assert not model.training


def test_no_model_keeps_an_activation_of_the_data():
    class Keeping(nn.Linear):
        def forward(self, x):
            self.features = x.detach()
            return super().forward(x).squeeze()

    module = Keeping(4, 1)
    result = ntk.projected_dp_sgd(module, torch.randn(24, 4), torch.randn(24), **COMMON | PRIVATE)
    assert not hasattr(module, "features")
    assert not hasattr(result.model, "features")
