"""Half-precision factors, which a GPU multiplies as they are, and terms that are joined."""

import pytest
import torch
from one_pass_support import Net, clipped, private
from run_support import classify, definition, one_step, table
from torch import nn
from torch.utils.checkpoint import checkpoint

import lsops
from conftest import needs_gpu
from lsops._ops import spectral
from lsops.privacy._clipping import summation

BOUND = 1e-3


def moved(x, grad, layers=1, is_autocast=False):
    """The clipped sum for layers that have this input and gradient, and the unclipped one."""
    net = nn.ModuleList(nn.Linear(x.shape[2], grad.shape[2], bias=False) for _ in range(layers))
    model = Net(lambda m, x: sum(layer(x) for layer in m.net), net=net)
    dtype = torch.float32 if is_autocast else x.dtype
    run = private(model.to("cuda", dtype), max_grad_norm=BOUND, loss_reduction="sum")

    def losses(model, inputs):
        with torch.autocast("cuda", x.dtype, enabled=is_autocast):
            return (model(inputs[0]) * inputs[1]).sum((1, 2))

    exact = (grad.double().mT @ x.double()).flatten(1).repeat(1, layers)
    return clipped(run, [x.to("cuda", dtype), grad.cuda()], losses), exact


@needs_gpu
@pytest.mark.parametrize("layers", [1, 3])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("gap", [2.0**-7, 2.0**-5, 2.0**-3])
def test_the_bound_holds_where_a_scaled_factor_would_round_the_wrong_way(gap, dtype, layers):
    """Two positions that nearly cancel, many times over, in features that all round alike."""
    signs = torch.tensor([1.0, -1.0]).repeat(16)[None, :, None]
    x, moves = torch.ones(1, 32, 96), []
    for value in 1 + torch.arange(0, 128, 16) / 128:
        grad = (signs * value + gap * (signs > 0)).expand(1, 32, 64)
        found, _ = moved(x.to(dtype), grad.to(dtype), layers)
        moves.append(float(found.norm()) / BOUND)
    assert 0.25 < min(moves) <= max(moves) <= 1.001


@needs_gpu
@pytest.mark.parametrize("common", [0, 1])
@pytest.mark.parametrize(
    ("positions", "inputs", "outputs", "layers"),
    [(128, 768, 3072, 1), (1024, 2048, 1536, 1), (64, 64, 50257, 1), (16, 32, 32, 3)],
)
def test_an_ordinary_gradient_is_clipped_at_most_1_percent_harder(
    positions, inputs, outputs, layers, common
):
    x = (torch.randn(1, positions, inputs) + common * torch.randn(inputs)).bfloat16()
    found, exact = moved(x, torch.randn(1, positions, outputs).bfloat16(), layers, True)
    length = float(found.norm()) / BOUND
    assert 0.99 <= length <= 1.001
    assert (found / length / BOUND - exact[0] / exact.norm()).norm() < 1e-4


@needs_gpu
@pytest.mark.parametrize(("positions", "width"), [(4, 16), (1500, 3), (1500, 1200)])
def test_an_example_that_is_not_finite_is_dropped_from_small_and_large_terms(positions, width):
    x, grad = (torch.randn(3, positions, width).bfloat16() for _ in range(2))
    x[1, 0, 0] = torch.inf
    found, exact = moved(x, grad, 1 if width > 16 else 2)
    expected = sum(BOUND * each / each.norm() for each in exact[::2])
    assert (found - expected).norm() < 0.01 * BOUND


def test_terms_of_equal_shape_are_joined_without_mixing_them(device):
    def forward(m, x):
        x = x.view(len(x), 2, 3).repeat(1, 1, 4)
        for layer in m.layers:
            x = layer(x).tanh() + x
        return x.sum(1)

    model = Net(forward, layers=nn.ModuleList(nn.Linear(12, 12) for _ in range(4))).double()
    data = table()
    expected = definition(model, data, classify, 0.1)
    found = one_step(model.to(device), data, classify, 0.1, part_size=5)
    assert (found.total.cpu() - expected).norm() < 1e-9
    assert not found.warnings


@pytest.mark.parametrize("units", [None, [row // 3 for row in range(40)]])
def test_a_part_with_checkpoints_is_worked_in_slices(device, monkeypatch, units):
    def loss(model, batch):
        sizes.append(len(batch[0]))
        return classify(lambda x: checkpoint(model, x, use_reentrant=False), batch)

    monkeypatch.setattr(summation, "_LEAST_ROOM", 1)
    model = nn.Sequential(nn.Linear(6, 24), nn.Tanh(), nn.Linear(24, 3)).double()
    data, sizes = table(40), []
    expected = definition(model, data, classify, 0.1, units=units)
    found = one_step(model.to(device), data, loss, 0.1, units=units)
    assert (found.total.cpu() - expected).norm() < 1e-9
    assert not found.warnings
    assert 4 <= max(sizes) <= 12


@needs_gpu
@pytest.mark.parametrize("size", [1e30, torch.nan])
def test_a_transform_that_pairs_grids_carries_nothing_between_examples(size, monkeypatch):
    def paired(x, *settings):
        return transform(x + x.flip(0) - x.flip(0), *settings)

    x, transform = torch.randn(2, 12, 12), spectral.transform
    expected = lsops.solve(x[0], 1.0, dim=(0, 1))
    x[1] *= size
    monkeypatch.setattr(spectral, "transform", paired)
    torch.testing.assert_close(lsops.solve(x.cuda(), 1.0, dim=(1, 2))[0].cpu(), expected)
