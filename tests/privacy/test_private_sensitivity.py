"""One example moves the sum, before its noise, by at most the bound."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from private_support import MECHANISMS, STRATEGIES, flat, give, parameters, private

import reference
from lsops.optim import LSSGD

EXTREMES = [math.nan, math.inf, -math.inf, 1e30, -3e38, 6e4, 1e-30, 1e-42, 0.0, 1e300]
EPS = torch.finfo(torch.float32).eps


def stepped(samples, order=1, layerwise=True, **options):
    """The clipped sum, and the parameters after a step."""
    like = {"dtype": samples[0].dtype, "device": samples[0].device}
    params = parameters(*(piece.shape[1:] for piece in samples), **like)
    give(params, samples)
    private(LSSGD(params, lr=1e-3, order=order, layerwise=layerwise), **options).step()
    return flat([param.summed_grad for param in params]), flat(params)


@settings(max_examples=250)
@given(
    dtype=st.sampled_from(reference.DTYPES),
    shapes=st.lists(st.lists(st.integers(1, 19), max_size=2), min_size=1, max_size=3),
    batch=st.integers(0, 9),
    bound=st.sampled_from([1e-4, 0.3, 1.0, 1e3]),
    per_layer=st.booleans(),
    mechanism=st.sampled_from(MECHANISMS),
    strategy=st.sampled_from(STRATEGIES),
    order=st.integers(1, 3),
    layerwise=st.booleans(),
    exponent=st.integers(-12, 38),
    extremes=st.lists(st.sampled_from(EXTREMES), max_size=3),
    seed=st.integers(0, 1000),
)
def test_adding_an_example_moves_the_sum_by_at_most_the_bound(
    device, dtype, shapes, batch, bound, per_layer, exponent, extremes, seed, **options
):
    torch.manual_seed(seed)
    samples = [torch.randn(batch + 1, *shape, dtype=torch.float64) for shape in shapes]
    added = seed % (batch + 1)
    for piece in samples:
        piece[added] *= 10.0**exponent
    for index, value in enumerate(extremes):  # in the added example, and in others
        rows = samples[index % len(samples)].view(batch + 1, -1)
        rows[(added + index // 2) % (batch + 1), (seed + index) % rows.shape[1]] = value
    samples = [piece.to(device, dtype) for piece in samples]
    others = [torch.cat([piece[:added], piece[added + 1 :]]) for piece in samples]
    bounds = [bound * (1 + index) for index in range(len(shapes))] if per_layer else bound

    with_it, updated = stepped(samples, max_grad_norm=bounds, **options)
    without, _ = stepped(others, max_grad_norm=bounds, **options)
    norm = 2 if options["mechanism"] == "gaussian" else 1
    sensitivity = torch.tensor(bounds, dtype=torch.float64).norm(norm)
    assert (with_it - without).norm(norm) <= sensitivity * (1 + 4 * (batch + 1) * EPS)
    assert updated.isfinite().all()


@pytest.mark.parametrize("value", [math.nan, math.inf, 1e30])
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_a_wild_example_is_bounded_and_the_model_stays_finite(device, mechanism, strategy, value):
    samples = [torch.randn(6, 40, device=device), torch.randn(6, 3, device=device)]
    samples[0][5, 7:20] = value
    options = {"mechanism": mechanism, "strategy": strategy, "noise_multiplier": 1.0}
    with_it, updated = stepped(samples, **options)
    without, _ = stepped([piece[:5] for piece in samples], **options)
    moved = (with_it - without).norm(2 if mechanism == "gaussian" else 1)
    assert moved == pytest.approx(1 if value == 1e30 else 0, abs=1e-5)
    assert updated.isfinite().all()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_4096_nearly_parallel_bfloat16_gradients(device, strategy):
    samples = (torch.randn(300) + 0.01 * torch.randn(4096, 300)).to(device, torch.bfloat16)
    everything, _ = stepped([samples], strategy=strategy)
    for rest in samples[1:], samples[:-1]:
        moved = (everything - stepped([rest], strategy=strategy)[0]).norm()
        # The sum has length 4096, where bfloat16's spacing is 32 and float32's 5e-4.
        assert moved == pytest.approx(1, abs=4 * 4096 * EPS)
