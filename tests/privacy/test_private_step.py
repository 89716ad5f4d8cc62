"""What one private step computes."""

import weakref

import one_pass_support
import pytest
import torch
from opacus.optimizers import DPOptimizer
from private_support import (
    MECHANISMS,
    STRATEGIES,
    clipped_sum,
    flat,
    give,
    parameters,
    private,
    random_samples,
    smooth_each,
    zero_samples,
)
from torch.testing import assert_close

import reference
from lsops import NoiseStream
from lsops.optim import LSSGD, LSAdam
from lsops.privacy import DPLSSGD

SHAPES = [(7, 9), (1,), (2, 3, 5)]


class Unfused(LSSGD):
    """A subclass, which finds the noisy gradient in ``.grad``."""


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize(
    "rule",
    [
        {},
        {"momentum": 0.9, "dampening": 0.1},
        {"momentum": 0.5, "nesterov": True, "maximize": True},
    ],
)
@pytest.mark.parametrize("accumulated", [1, 3])
def test_no_noise_and_sigma_0_equals_opacus(device, rule, reduction, accumulated):
    shapes = [*SHAPES, ()]
    ours, theirs = parameters(*shapes, device=device), parameters(*shapes, device=device)
    rule = {"lr": 0.1, "weight_decay": 0.01, **rule}
    privacy = {"noise_multiplier": 0.0, "max_grad_norm": 9.5, "expected_batch_size": 4}
    optimizers = (
        DPLSSGD(ours, sigma=0, loss_reduction=reduction, **rule, **privacy),
        DPOptimizer(torch.optim.SGD(theirs, **rule), loss_reduction=reduction, **privacy),
    )
    for _ in range(5):
        batches = [random_samples(ours, 3 + i) for i in range(accumulated)]
        for params, optimizer in zip((ours, theirs), optimizers, strict=True):
            optimizer.zero_grad()
            for param, *pieces in zip(params, *batches, strict=True):
                pieces = [piece.clone() for piece in pieces]
                param.grad_sample = pieces if accumulated > 1 else pieces[0]
            optimizer.step()
    assert_close(ours, theirs)
    assert_close([p.summed_grad for p in ours], [p.summed_grad for p in theirs])


@pytest.mark.parametrize("order", [1, 3])
@pytest.mark.parametrize("bound", [2.0, [2.0, 0.1, 50.0]])
@pytest.mark.parametrize("inner", [LSSGD, Unfused])
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_the_step_is_its_definition(device, mechanism, strategy, inner, bound, order):
    params = parameters(*SHAPES, device=device)
    samples = random_samples(params)
    optimizer = private(
        inner(params, lr=0.5, sigma=2.0, order=order),
        noise_multiplier=0.7,
        max_grad_norm=bound,
        expected_batch_size=4,
        mechanism=mechanism,
        strategy=strategy,
        noise=NoiseStream(3, device=device),
    )
    give(params, samples)
    optimizer.step()

    twin = NoiseStream(3, device=device)
    scale = 0.7 * torch.tensor(bound).norm(2 if mechanism == "gaussian" else 1).item()
    draw = twin.normal if mechanism == "gaussian" else twin.laplace
    noise = flat([draw(shape, scale) for shape in SHAPES])
    if strategy == "smooth_then_noise":
        smooth = [smooth_each(piece, 2.0, order) for piece in samples]
        expected = clipped_sum(smooth, bound, mechanism) + noise
    else:
        rings = (clipped_sum(samples, bound, mechanism) + noise).split([p.numel() for p in params])
        expected = flat([reference.smoothed(ring, 2.0, order) for ring in rings])
    assert_close(flat(params), -0.5 * expected / 4, rtol=1e-5, atol=1e-5)


def test_strategy_2_gives_each_group_its_own_smoothing(device):
    params = parameters((6,), (5,), (4,), (3,), device=device)
    groups = [{"params": params[:3], "layerwise": False}, {"params": params[3:], "sigma": 5.0}]
    optimizer = private(LSSGD(groups, lr=1), strategy="smooth_then_noise")
    samples = random_samples(params)
    give(params, [samples[0], None, *samples[2:]])
    optimizer.step()
    joined = torch.cat([samples[0], torch.zeros_like(samples[1]), samples[2]], dim=1)
    expected = clipped_sum([smooth_each(joined, 1.0), smooth_each(samples[3], 5.0)], 1.0)
    assert_close(flat(params), -expected, rtol=1e-5, atol=1e-6)


def test_strategy_2_smooths_a_large_batch_in_parts(monkeypatch):
    params = parameters((100_000,))
    samples = random_samples(params, 7)
    solve, rows = torch.ops.lsops.solve, []
    monkeypatch.setattr(torch.ops.lsops, "solve", lambda x, *a: rows.append(len(x)) or solve(x, *a))
    give(params, samples)
    private(LSSGD(params, lr=1), strategy="smooth_then_noise").step()
    assert (max(rows), sum(rows)) == (2, 7)
    assert_close(flat(params), -clipped_sum([smooth_each(samples[0], 1.0)], 1.0), rtol=0, atol=1e-7)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_lsadam_smooths_once(device, strategy):
    ours, theirs = parameters((20,), device=device), parameters((20,), device=device)
    inner = LSAdam(ours, lr=0.1, sigma=2.0)
    optimizer, adam = private(inner, strategy=strategy), torch.optim.Adam(theirs, lr=0.1)
    for _ in range(3):
        (samples,) = random_samples(ours)
        give(ours, [samples])
        optimizer.step()
        if strategy == "smooth_then_noise":
            grad = clipped_sum([smooth_each(samples, 2.0)], 1.0)
        else:
            grad = reference.smoothed(clipped_sum([samples], 1.0), 2.0)
        theirs[0].grad = grad.to(theirs[0])
        adam.step()
    assert_close(ours, theirs)
    assert inner._feed is None


@pytest.mark.parametrize("inner", [LSSGD, Unfused])
def test_mixed_dtypes_and_layouts_keep_their_logical_order(device, inner):
    weight = torch.zeros(4, 3, 2, 2, device=device).to(memory_format=torch.channels_last)
    params = [
        torch.nn.Parameter(weight),
        *parameters((9,), dtype=torch.bfloat16, device=device),
        *parameters((8,), (0, 3), dtype=torch.float64, device=device),
    ]
    samples = random_samples(params)
    samples[0] = samples[0].transpose(0, 2).contiguous().transpose(0, 2)
    give(params, samples)
    private(inner(params, lr=1)).step()
    rings = clipped_sum(samples, 1.0).split([param.numel() for param in params])
    for param, ring, error in zip(params, rings, (1e-6, 4e-3, 1e-7, 0), strict=True):
        assert_close(flat([param]), -reference.smoothed(ring, 1.0), rtol=0, atol=error)
    assert [p.summed_grad.dtype for p in params] == 2 * [torch.float32] + 2 * [torch.float64]


def test_only_an_unfused_step_leaves_a_gradient(device):
    for inner in LSSGD, torch.optim.SGD:
        (param,) = params = parameters((50,), device=device)
        give(params, random_samples(params))
        param.grad = torch.ones_like(param)
        private(inner(params, lr=1), noise_multiplier=1.0).step()
        assert param.grad is None if inner is LSSGD else torch.equal(param.grad, -param)


@pytest.mark.parametrize("inner", [LSSGD, LSAdam, torch.optim.SGD])
def test_a_raw_gradient_is_never_applied(device, inner):
    def run(raw):
        params = parameters((30,), (30,), (30,), device=device)
        optimizer = private(inner(params, lr=1), noise_multiplier=1.0, noise=NoiseStream(0))
        give(params, random_samples(params))
        optimizer.step()  # leaves sums that the next step must not reuse
        before = [param.detach().clone() for param in params]
        give(params, [zero_samples(params)[0], None, random_samples(params)[2]])
        for param in params:
            param.grad = torch.full_like(param, raw)
        params[2].requires_grad_(False)
        with pytest.warns(UserWarning, match="noise alone"):
            optimizer.step()
        assert not params[1].summed_grad.any()
        return [param - start for param, start in zip(params, before, strict=True)]

    torch.manual_seed(0)
    _, without_samples, frozen = run(1e6)
    torch.manual_seed(0)
    assert torch.equal(without_samples, run(0.0)[1])
    assert without_samples.std() > 0.1
    assert not frozen.any()


@pytest.mark.filterwarnings("error")
def test_an_unused_parameter_draws_no_warning():
    params = parameters((3,), (3,))
    optimizer = private(torch.optim.SGD(params, lr=1), noise_multiplier=1.0)
    for _ in range(2):
        optimizer.zero_grad(set_to_none=False)
        give(params, [torch.ones(1, 3), None])
        optimizer.step()
    assert params[1].all()


def test_noise_alone_when_only_a_frozen_parameter_has_examples():
    params = parameters((30,), (30,))
    give(params, [None, random_samples(params)[1]])
    optimizer = private(LSSGD(params, lr=1), noise_multiplier=1.0)
    params[1].requires_grad_(False)
    optimizer.step()
    assert params[0].all()
    assert not params[1].any()
    optimizer.zero_grad()
    assert params[1].grad_sample is None


def test_the_sum_buffer_is_reused_and_follows_the_parameters():
    params = parameters((5,), (6,))
    optimizer = private(LSSGD(params[:1], lr=1, sigma=0), max_grad_norm=100.0)

    def step():
        optimizer.zero_grad()
        give(params, [torch.ones(1, *param.shape, dtype=param.dtype) for param in params])
        optimizer.step()
        return params[0].summed_grad

    assert step() is step()
    optimizer.add_param_group({"params": params[1:], "lr": 2})
    params[0].data = params[0].data.double()
    assert step().dtype == torch.float64
    assert flat(params).tolist() == 5 * [-3] + 6 * [-2]


def test_per_layer_bounds_stay_with_their_parameters():
    params = parameters((1,), (1,), (1,))
    params[0].requires_grad_(False)
    optimizer = private(LSSGD(params, lr=1), max_grad_norm=[2.0, 3.0])
    params[1].requires_grad_(False)
    give(params, 3 * [torch.full((1, 1), 100.0)])
    optimizer.step()
    assert flat(params).tolist() == pytest.approx([0, 0, -3])
    params[0].requires_grad_(True)
    give(params, 3 * [torch.ones(1, 1)])
    with pytest.raises(ValueError, match="became trainable"):
        optimizer.step()


def test_one_pass_mode_holds_no_large_sum_during_the_forward_pass():
    model = torch.nn.Linear(2048, 2048)
    run, inputs = one_pass_support.private(model), [torch.randn(3, 2048)]
    first = one_pass_support.clipped(run, inputs)
    storage = weakref.ref(model.weight.summed_grad.untyped_storage())
    model(*inputs)
    assert storage() is None
    assert torch.equal(one_pass_support.clipped(run, inputs), first)
