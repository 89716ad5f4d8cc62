"""What follows from A being a symmetric circulant whose rows sum to one."""

import torch
from hypothesis import given
from hypothesis import strategies as st

import lsops
from reference import assert_solves

lengths = st.integers(1, 400) | st.integers(4000, 20000)
sigmas = st.floats(0, 10) | st.floats(10, 1e4)
schemes = st.just(("thomas", 1)) | st.tuples(st.just("fft"), st.integers(1, 8))
seeds = st.integers(0, 2**32)


def setting(n, sigma, scheme, seed, device):
    generator = torch.Generator().manual_seed(seed)
    x, y = torch.rand(2, n, dtype=torch.float64, generator=generator).to(device) * 2 - 1
    return x, y, lambda v: lsops.solve(v, sigma, method=scheme[0], order=scheme[1])


def assert_near(a, b, limit=3e-13):
    assert (a - b).abs().max() <= limit


@given(lengths, sigmas, schemes, seeds, st.floats(-1, 1))
def test_linear(device, n, sigma, scheme, seed, factor):
    x, y, solve = setting(n, sigma, scheme, seed, device)
    assert_near(solve(x + factor * y), solve(x) + factor * solve(y))


@given(lengths, sigmas, schemes, seeds)
def test_symmetric(device, n, sigma, scheme, seed):
    x, y, solve = setting(n, sigma, scheme, seed, device)
    assert_near((solve(x) * y).mean(), (x * solve(y)).mean())


@given(lengths, sigmas, schemes, seeds)
def test_keeps_the_mean(device, n, sigma, scheme, seed):
    x, _, solve = setting(n, sigma, scheme, seed, device)
    assert_near(solve(x).mean(), x.mean())


@given(lengths, sigmas, schemes, seeds, st.integers(-5000, 5000))
def test_commutes_with_a_roll(device, n, sigma, scheme, seed, shift):
    x, _, solve = setting(n, sigma, scheme, seed, device)
    assert_near(solve(x.roll(shift)), solve(x).roll(shift))


@given(lengths, sigmas, st.sampled_from(["thomas", "fft"]), seeds)
def test_maximum_principle_at_order_one(device, n, sigma, method, seed):
    x, _, solve = setting(n, sigma, (method, 1), seed, device)
    assert_near(solve(x), solve(x).clamp(x.min(), x.max()), 1e-13)


@given(st.lists(st.integers(1, 50), min_size=1, max_size=3), sigmas, schemes, seeds, st.data())
def test_any_shape_matches_the_reference(device, shape, sigma, scheme, seed, data):
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    x = torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device)
    result = lsops.solve(x, sigma, method=scheme[0], order=scheme[1], dim=dim)
    assert_solves(result, x, sigma, scheme[1], dim)
