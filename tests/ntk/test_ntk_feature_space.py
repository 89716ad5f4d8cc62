import numpy as np
import pytest
import torch
from ntk_reference import flat, jacobian, least_squares_in_balls, sizes, sphere
from scipy import optimize
from torch import nn
from torch.nn.utils import vector_to_parameters
from torch.testing import assert_close

import reference
from lsops import ntk


def module_of(kind):
    if kind == "general":
        return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double()
    net = ntk.ReLUNetwork(3, 6, 2, dtype=torch.float64)
    net.layers[0].requires_grad_(kind != "partly frozen")
    return net


KINDS = pytest.mark.parametrize("kind", ["relu", "partly frozen", "general"])


@KINDS
def test_linearized_model_is_the_first_order_expansion(kind):
    module, x = module_of(kind), sphere(9, 3)
    linear, rows = ntk.linearize(module), jacobian(module, x)
    assert_close(linear(x), module(x))
    offset = torch.randn_like(flat(module))
    vector_to_parameters(offset, [p for p in linear.parameters() if p.requires_grad])
    assert_close(linear(x).reshape(-1), module(x).reshape(-1) + rows @ offset)
    assert_close(jacobian(linear, x), rows)


def test_linearization_error_falls_with_width():
    """On the ball's surface, in the direction that changes the outputs most."""
    x, errors = sphere(32, 6, torch.float32), []
    for width in 16, 128, 1024:
        total = 0.0
        for _ in range(3):
            net = ntk.ReLUNetwork(6, width, 2)
            linear = ntk.linearize(net)
            grads = torch.autograd.grad(net(x).sum(), list(net.parameters()))
            with torch.no_grad():
                for weight, offset, grad in zip(
                    net.parameters(), linear.offsets.parameters(), grads, strict=True
                ):
                    weight += offset.copy_(2 * grad / grad.norm())
                total += float((net(x) - linear(x)).abs().mean())
        errors.append(total)
    assert errors[0] > 2 * errors[1] > 4 * errors[2] > 0


def projected(offset, radius, sigma, order=1):
    param = nn.Parameter(torch.zeros_like(offset))
    ball = ntk.Ball([param], radius)
    param.data.copy_(offset)
    ball.project_(sigma, order=order)
    return param.detach()


@pytest.mark.parametrize(("sigma", "order"), [(0, 1), (1, 1), (50, 1), (2, 3)])
@pytest.mark.parametrize("shape", [(), (2,), (3, 5)])
def test_projection_is_scipys_nearest_point_in_the_smoothing_norm(sigma, order, shape, device):
    offset = torch.randn(shape, dtype=torch.float64)
    offset *= 2 / offset.norm()
    root = np.linalg.cholesky(reference.matrix(offset.numel(), sigma, order)).T
    root /= np.linalg.norm(root, 2)
    best = least_squares_in_balls(root, root @ offset.numpy().ravel(), [offset.numel()], 1.0)
    found = projected(offset.to(device), 1.0, sigma, order)
    assert found.reshape(-1).tolist() == pytest.approx(best.x, abs=1e-4)


@pytest.mark.parametrize("excess", [1 + 1e-7, 1.001, 3.9, 1e6])
@pytest.mark.parametrize("sigma", [1e-9, 1.0, 1e4])
def test_float32_projection_of_a_long_tensor_matches_the_spectral_solution(excess, sigma):
    offset = torch.randn(50_000) + 0.1
    radius = float(offset.double().norm()) / excess
    spectrum = np.fft.fft(offset.double().numpy(), norm="ortho")
    a = 1 + sigma * 4 * np.sin(np.pi * np.arange(50_000) / 50_000) ** 2
    k = optimize.brentq(lambda k: radius / np.linalg.norm(spectrum * a / (a + k)) - 1, 0, 1e12)
    expected = np.fft.ifft(spectrum * a / (a + k), norm="ortho").real
    assert np.linalg.norm(projected(offset, radius, sigma).numpy() - expected) < 1e-5 * radius


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_lengths_neither_underflow_nor_overflow(scale):
    found = projected(torch.tensor([3.0, 4.0]) * scale, scale, 0.0)
    assert (found / scale).tolist() == pytest.approx([0.6, 0.8])


def test_each_tensor_has_its_own_ball_and_is_smoothed_in_logical_order():
    inside, outside = nn.Parameter(torch.randn(4)), nn.Parameter(torch.randn(5, 3).T)
    ball, centre, offset = ntk.Ball([inside, outside], 1.0), outside.clone(), torch.randn(3, 5)
    with torch.no_grad():
        inside += 0.25
        outside += offset
    before = inside.clone()
    ball.project_(2.0)
    assert torch.equal(inside, before)
    assert_close(outside - centre, projected(offset, 1.0, 2.0))
    assert ball.distances() == pytest.approx([0.5, 1.0])


def problem(kind, radius):
    module, x, y = module_of(kind), sphere(20, 3), torch.randn(20, dtype=torch.float64)
    target = y - module(x).detach().reshape(-1)
    return module, x, y, least_squares_in_balls(jacobian(module, x), target, sizes(module), radius)


@KINDS
@pytest.mark.parametrize("batch_size", [None, 10])
def test_least_loss_is_scipys_optimum(kind, batch_size):
    module, x, y, best = problem(kind, 1.5)
    least = ntk.least_loss(module, x, y, radius=1.5, batch_size=batch_size)
    assert least.loss == pytest.approx(best.fun, rel=1e-6)
    assert least.loss == pytest.approx((least.model(x).reshape(-1) - y).square().mean().item() / 2)
    assert all(part.norm() <= 1.5 + 1e-12 for part in flat(least.model).split(sizes(module)))
    assert least.lower_bound == pytest.approx(best.fun, rel=1e-4)


@pytest.mark.parametrize("steps", [1, 3, 10])
def test_an_unfinished_search_brackets_the_optimum(steps):
    module, x, y, best = problem("relu", 1.5)
    least = ntk.least_loss(module, x, y, radius=1.5, steps=steps)
    assert 0 < least.lower_bound < best.fun < least.loss


def test_least_loss_without_any_gradient_is_the_loss_at_the_centre():
    module = nn.Linear(2, 1, bias=False)
    module.unused = nn.Parameter(torch.ones(3))
    least = ntk.least_loss(module, torch.zeros(4, 2), torch.ones(4), radius=1)
    assert (least.loss, least.lower_bound) == (0.5, 0.5)


@pytest.mark.parametrize("sigma", [0.0, 1.0])
def test_projected_descent_reaches_scipys_optimum_on_the_balls_surface(sigma):
    module, x, y, best = problem("relu", 0.3)
    assert np.linalg.norm(best.x) == pytest.approx(0.3 * np.sqrt(3))
    options = {"radius": 0.3, "steps": 300, "batch_size": 20, "lr": 1.0, "output": "last"}
    trained = ntk.projected_sgd(ntk.linearize(module), x, y, sigma=sigma, seed=0, **options)
    assert flat(trained.model).tolist() == pytest.approx(best.x, abs=1e-4)


def test_average_of_projected_sgd_nears_scipys_optimum():
    module, x, y, best = problem("general", 0.3)
    linear = ntk.linearize(module)
    model = ntk.projected_sgd(linear, x, y, radius=0.3, steps=600, batch_size=10, lr=0.1, seed=0)
    before, after = ((f(x)[:, 0] - y).square().mean() / 2 for f in (linear, model.model))
    assert 0 <= after - best.fun < 0.05 * (before - best.fun)
