import pytest
import torch
from cuda_fixtures import kernel_device, math_dtype, random, stand_in_module  # noqa: F401

import reference

MECHANISMS = {"gaussian": 2, "laplace": 1}


def clip_sum(samples, bounds, mechanism="gaussian", start=None):
    sums = [
        torch.full(g.shape[1:], torch.nan if start is None else start, dtype=math_dtype(g.dtype))
        for g in samples
    ]
    sums = [total.to(samples[0].device) for total in sums]
    bounds = torch.tensor(bounds, dtype=torch.float64)
    torch.ops.lsops.clip_sum_(sums, samples, bounds, mechanism, start is not None)
    return sums


def check(samples, bounds, mechanism="gaussian", start=None):
    wide = [g.double() for g in samples]
    norms = torch.stack([g.norm(MECHANISMS[mechanism], dim=1) for g in wide])
    if not isinstance(bounds, list):
        norms = norms.norm(MECHANISMS[mechanism], dim=0).expand_as(norms)
    limits = norms.new_tensor(bounds).reshape(-1, 1)
    factors = (limits / (norms + 1e-6)).clamp(max=1).where(norms.isfinite(), 0)
    results = clip_sum(samples, bounds, mechanism, start)
    exact = all(g.dtype == torch.float64 for g in samples)
    for result, g, factor in zip(results, wide, factors, strict=True):
        terms = (factor[:, None] * g).where(factor[:, None] != 0, 0)
        bound = (1e-14 if exact else 4e-7) * (terms.abs().sum(0) + (start or 0))
        assert ((result - terms.sum(0) - (start or 0)).abs() <= bound).all()


def examples(batch, sizes, dtype, device):
    """Of widely varying norms, so that some are clipped and some are not."""
    scales = torch.logspace(-3, 1, batch, device=device)[:, None]
    return [random((batch, n), dtype, device, offset=n % 3).mul_(scales) for n in sizes]


@pytest.mark.parametrize("dtype", reference.DTYPES)
@pytest.mark.parametrize("mechanism", MECHANISMS)
@pytest.mark.parametrize("bounds", [20.0, [0.5, 1.0, 30.0, 4.0]], ids=["flat", "per_layer"])
@pytest.mark.parametrize(("batch", "start"), [(1, None), (5, 2.0), (37, None)])
def test_clipped_sum(device, dtype, mechanism, bounds, batch, start):
    check(examples(batch, [1, 7, 4200, 513], dtype, device), bounds, mechanism, start)


@pytest.mark.parametrize("start", [None, 2.0])
def test_an_empty_batch(device, start):
    (result,) = clip_sum([torch.empty(0, 1500, device=device)], 1.0, start=start)
    assert (result == (start or 0)).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_narrow_model_splits_its_batch(device, dtype):
    check(examples(777, [3, 50], dtype, device), 2.0)


def test_a_long_example_has_many_partial_norms(device):
    check(examples(2, [70_001], torch.float32, device), 2.0)


def test_spaced_and_repeated_examples(device):
    spaced = random((6, 700), torch.float32, device)[:, 4:604]
    repeated = random(40, torch.float32, device).expand(6, 40)
    check([spaced, repeated], 3.0)


@pytest.mark.parametrize("per_layer", [False, True])
def test_hundreds_of_tensors_of_mixed_dtypes(device, per_layer):
    samples = [random((3, 1 + i % 9), reference.DTYPES[i % 4], device) for i in range(360)]
    check(samples, [1.0 + i % 5 for i in range(360)] if per_layer else 10.0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("mechanism", MECHANISMS)
@pytest.mark.parametrize("value", [torch.nan, -torch.inf, 1e30])
def test_a_wild_example_is_left_out_or_clipped(device, dtype, mechanism, value):
    samples = examples(9, [600, 5], dtype, device)
    samples[0][4, 100:103] = value
    check(samples, 1.0, mechanism)


def test_one_of_many_parallel_examples_moves_the_sum_by_the_bound(device):
    samples = (3 + 0.01 * torch.randn(4096, 24)).to(device, torch.bfloat16)
    (whole,), (rest,) = clip_sum([samples], 1.0), clip_sum([samples[1:]], 1.0)
    assert 0.999 < (whole - rest).norm() <= 1 + 4096 * torch.finfo(torch.float32).eps


def test_repeats_have_the_same_bits(device):
    samples = examples(70, [2500, 10], torch.float32, device)
    first, *others = (torch.cat(clip_sum(samples, 1.0)) for _ in range(3))
    assert all(torch.equal(first, other) for other in others)


def test_three_launches_on_host(stand_in):
    before = stand_in.launches()
    clip_sum(examples(2, [4] * 161, torch.float32, "cpu"), 1.0)
    assert stand_in.launches() - before == 3
