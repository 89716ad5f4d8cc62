"""What every way of clipping must do, against one backward pass for each example."""

import pytest
import torch
from one_pass_support import example_gradients, own_batches, private, summed
from private_support import MODES, clipped_sum
from torch import nn
from torch.nn import functional as F

BOUND = 7.0  # some of the examples are above it, and some below
IMAGES = torch.randn(7, 2, 6, 6, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
LABELS = torch.arange(7) % 3


@pytest.fixture(params=MODES)
def mode(request):
    return request.param


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1),
        nn.GroupNorm(2, 4),
        nn.Tanh(),
        nn.Conv2d(4, 6, 3, stride=2, groups=2),
        nn.Flatten(),
        nn.LayerNorm(24),
        nn.Linear(24, 3),
    ).double()


def samples(model=None, rows=slice(None)):
    def losses(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    return example_gradients(model or network(), [IMAGES[rows], LABELS[rows]], losses)


def start(mode, device="cpu", model=None, loss_reduction="mean", **options):
    criterion = nn.CrossEntropyLoss(reduction=loss_reduction)
    options = {"max_grad_norm": BOUND, "loss_reduction": loss_reduction, **options}
    run = private((model or network()).to(device), mode, criterion=criterion, **options)
    run.criterion, run.device = run.criterion or criterion, device
    return run


def backward(run, rows=slice(None), images=IMAGES):
    outputs = run.model(images[rows].to(run.device))
    run.criterion(outputs, LABELS[rows].to(run.device)).backward()


def step(run, rows=slice(None), images=IMAGES):
    run.optimizer.zero_grad()
    backward(run, rows, images)
    with own_batches():
        run.optimizer.step()


def assert_sum(run, expected, bound=BOUND):
    assert (summed(run) - clipped_sum(expected, bound)).norm() < 1e-9 * BOUND


def test_the_bound_clips_some_examples_and_not_others():
    norms = torch.cat([each.flatten(1) for each in samples()], 1).norm(dim=1)
    assert norms.min() < BOUND < norms.max()


@pytest.mark.parametrize("loss_reduction", ["mean", "sum"])
def test_each_step_has_the_clipped_sum_of_its_own_batch(device, mode, loss_reduction):
    run = start(mode, device, loss_reduction=loss_reduction)
    for rows in slice(None), slice(2, 4), slice(6, 7):
        step(run, rows)
        assert_sum(run, samples(rows=rows))
    assert run.engine.steps == 3


def test_the_update_is_the_sum_over_the_expected_batch_size(mode):
    run = start(mode, optimizer=lambda params: torch.optim.SGD(params, 1))
    step(run)
    before, after = (nn.utils.parameters_to_vector(m.parameters()) for m in (network(), run.model))
    assert ((before - after) * 5 - clipped_sum(samples(), BOUND)).norm() < 1e-9 * BOUND


def test_the_parts_of_a_batch_add_up(mode):
    run = start(mode)
    for rows, is_last in (slice(3), False), (slice(3, 4), False), (slice(4, 7), True):
        run.optimizer.signal_skip_step(not is_last)
        step(run, rows)
    assert_sum(run, samples())
    assert run.engine.steps == 1


def test_zero_grad_forgets_a_backward_pass(mode):
    run = start(mode)
    backward(run, slice(3))
    step(run, slice(3, 7))
    assert_sum(run, samples(rows=slice(3, 7)))


def test_an_evaluation_adds_nothing(mode):
    run = start(mode)
    with torch.no_grad():
        assert torch.equal(run.model(IMAGES), network()(IMAGES))
    step(run, slice(3))
    assert_sum(run, samples(rows=slice(3)))


def test_frozen_parameters_are_left_out_of_the_norm(mode):
    plain, model = network(), network()
    for each in plain, model:
        each[0].requires_grad_(False)
        each[6].requires_grad_(False)
    run = start(mode, model=model, max_grad_norm=1.0)
    step(run)
    assert_sum(run, samples(plain), 1.0)


def test_a_new_bound_holds_from_the_next_step(mode):
    run = start(mode)
    step(run)
    run.optimizer.max_grad_norm = 0.25
    step(run)
    assert_sum(run, samples(), 0.25)


def test_a_batch_without_rows_adds_nothing(mode):
    run = start(mode)
    step(run)
    step(run, slice(0))
    assert not summed(run).any()


def test_a_step_without_a_backward_pass_releases_nothing(mode):
    run = start(mode)
    with pytest.raises(ValueError, match=r"backward|grad_sample|gradient"):
        run.optimizer.step()
    assert run.engine.steps == 0


def test_an_example_that_is_not_finite_is_dropped(mode):
    images = IMAGES.clone()
    images[6, 0, 0, 0] = torch.nan
    run = start(mode)
    step(run, images=images)
    assert_sum(run, samples(rows=slice(6)))
