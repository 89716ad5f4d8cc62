import math

import numpy as np
import pytest
import torch
from ntk_reference import flat, jacobian, sphere
from torch import nn
from torch.nn.utils import prune
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

from lsops import ntk


def network(features=5, width=7, depth=2):
    return ntk.ReLUNetwork(features, width, depth, dtype=torch.float64)


@pytest.mark.parametrize("depth", [1, 2, 5])
def test_network_follows_its_formula(depth):
    net, x = network(depth=depth), sphere(6, 5)
    *hidden, last = (p.detach().numpy() for p in net.parameters())
    g = x.numpy().T
    for weight in hidden:
        g = np.maximum(weight @ g, 0) / math.sqrt(7)
    assert len(hidden) == depth
    assert_close(net(x), torch.from_numpy(last @ g)[0])


def test_weights_are_standard_normal_and_come_from_the_generator_alone():
    before = torch.get_rng_state()
    a, b = (ntk.ReLUNetwork(100, 200, 2, generator=torch.Generator().manual_seed(1)) for _ in "ab")
    assert torch.equal(torch.get_rng_state(), before)
    assert torch.equal(flat(a), flat(b))
    for weight in a.parameters():
        assert abs(weight.detach().square().mean() - 1) < 4 * math.sqrt(2 / weight.numel())


@pytest.mark.parametrize("depth", [1, 2, 4])
@pytest.mark.parametrize("max_memory", [1 << 28, 5000])
def test_layerwise_kernel_equals_the_jacobian_product(depth, max_memory, device, monkeypatch):
    monkeypatch.setattr("lsops.ntk._empirical._jacobians", None)
    net = network(depth=depth).to(device)
    x, other = sphere(11, 5).to(device), 3 * sphere(8, 5).to(device)
    left, right = jacobian(net, x), jacobian(net, other)
    assert_close(ntk.empirical_kernel(net, x, max_memory=max_memory), left @ left.T)
    assert_close(ntk.empirical_kernel(net, x, other, max_memory=max_memory), left @ right.T)


def test_frozen_layers_add_nothing():
    net, x = network(), sphere(4, 5)
    net.layers[1].requires_grad_(False)
    rows = jacobian(net, x)
    assert_close(ntk.empirical_kernel(net, x), rows @ rows.T)


def test_a_subclass_gets_the_kernel_of_its_own_forward():
    class Doubled(ntk.ReLUNetwork):
        def forward(self, x):
            return 2 * super().forward(x)

    net, x = Doubled(5, 7).double(), sphere(4, 5)
    rows = jacobian(net, x)
    assert_close(ntk.empirical_kernel(net, x), rows @ rows.T)


def test_a_swapped_layer_is_not_taken_for_a_plain_one():
    net, x = network(), sphere(4, 5)
    net.layers[0] = nn.Linear(5, 7).double()
    rows = jacobian(net, x)
    assert_close(ntk.empirical_kernel(net, x), rows @ rows.T)


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("max_memory", [1 << 28, 14_000])
def test_any_module_has_its_kernel_in_evaluation_mode(outputs, max_memory):
    layers = nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3), nn.Tanh(), nn.Dropout(), nn.Flatten()
    module = nn.Sequential(*layers, nn.Linear(12, outputs)).double()
    x = torch.randn(17, 2, 5, dtype=torch.float64)
    square = ntk.empirical_kernel(module, x, max_memory=max_memory)
    wide = ntk.empirical_kernel(module, x[:5], x, max_memory=max_memory)
    assert all(part.training for part in module.modules())

    rows = jacobian(module.eval(), x).view(17, outputs, -1)
    expected = torch.einsum("iap,jbp->ijab", rows, rows).squeeze((2, 3))
    assert_close(square, expected)
    assert_close(wide, expected[:5])


def peak_bytes(function):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    return np.cumsum([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]).max()


@pytest.mark.parametrize("layerwise", [True, False])
def test_memory_stays_under_the_bound(layerwise):
    net, x = ntk.ReLUNetwork(20, 128 if layerwise else 24, 3), sphere(300, 20, torch.float32)
    module = net if layerwise else nn.Sequential(net)
    allowed = 600_000 + 300 * 300 * 4
    assert peak_bytes(lambda: ntk.empirical_kernel(module, x, max_memory=600_000)) <= allowed
    assert peak_bytes(lambda: ntk.empirical_kernel(module, x)) > allowed


def test_a_large_kernel_fits_the_default_bound():
    net, x = ntk.ReLUNetwork(784, 1024, 3), torch.randn(2000, 784)
    assert 4 * 2000**2 < peak_bytes(lambda: ntk.empirical_kernel(net, x)) < 1 << 28


@pytest.mark.parametrize("depth", [1, 3])
def test_empirical_kernel_nears_the_closed_form_like_one_over_root_width(depth):
    x = sphere(12, 6, torch.float32) * torch.linspace(0.5, 2, 12)[:, None]
    limit = ntk.infinite_width_kernel(x, depth=depth)
    widths, errors = [32, 128, 512], []
    for width in widths:
        kernels = [ntk.empirical_kernel(ntk.ReLUNetwork(6, width, depth), x) for _ in range(40)]
        errors.append((torch.stack(kernels) - limit).square().mean().sqrt())
    assert np.polyfit(np.log(widths), np.log(errors), 1)[0] == pytest.approx(-0.5, abs=0.1)


def test_closed_form_has_the_known_values():
    x = torch.tensor([[2.0, 0], [0, 1], [-1, 0], [0, 0]], dtype=torch.float64)
    assert ntk.infinite_width_kernel(x[:1], x, depth=1)[0].tolist() == pytest.approx(
        [4, 1 / math.pi, 0, 0]
    )
    for depth in 2, 7:  # no gain: every layer halves
        assert ntk.infinite_width_kernel(x, depth=depth)[0, 0] == 4 * (depth + 1) / 2**depth


def test_closed_form_is_the_same_in_blocks(monkeypatch):
    x = sphere(9, 4)
    whole = ntk.infinite_width_kernel(x, depth=2)
    monkeypatch.setattr("lsops.ntk._limit._BLOCK", 20)
    assert_close(ntk.infinite_width_kernel(x, depth=2), whole)


@pytest.mark.parametrize("ridge", [0.0, 1e-30, 0.3])
@pytest.mark.parametrize("features", [4, 30])  # a singular kernel, and a regular one
@pytest.mark.parametrize("targets", [(), (2,)])
def test_kernel_regression_equals_least_squares_on_the_features(ridge, features, targets):
    x, new, y = sphere(10, features), sphere(3, features), torch.randn(10, *targets).double()
    stacked = np.vstack([x, math.sqrt(ridge) * np.eye(features)])
    padded = np.concatenate([y, np.zeros((features, *targets))])
    expected = new @ torch.from_numpy(np.linalg.lstsq(stacked, padded, rcond=1e-10)[0])
    assert_close(ntk.kernel_regression(x @ x.T, y, new @ x.T, ridge=ridge), expected)


def test_a_repeated_row_gets_the_mean_of_its_targets_in_float32():
    x = sphere(5, 8, torch.float32)[[0, 1, 2, 3, 4, 0]]
    kernel = ntk.empirical_kernel(ntk.ReLUNetwork(8, 64), x)
    fitted = ntk.kernel_regression(kernel, torch.arange(6), kernel)
    assert_close(fitted, torch.tensor([2.5, 1, 2, 3, 4, 2.5]), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "edit",
    [
        lambda net: prune.random_unstructured(net.layers[1], "weight", 0.5),
        lambda net: setattr(net.layers[2], "weight", net.layers[1].weight),
        lambda net: net.register_forward_hook(lambda layer, args, out: 10 * out),
    ],
    ids=["pruned", "tied", "hooked"],
)
def test_an_edited_network_has_the_kernel_of_its_gradients(edit):
    net, x = ntk.ReLUNetwork(3, 16, 3).double(), torch.randn(5, 3).double()
    edit(net)
    grads = [torch.autograd.grad(net(row[None]).sum(), [*net.parameters()]) for row in x]
    rows = torch.stack([torch.cat([each.flatten() for each in own]) for own in grads])
    assert_close(ntk.empirical_kernel(net, x), rows @ rows.T)
