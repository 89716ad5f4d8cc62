"""clip_sum_ against a float64 formula."""

import pytest
import torch

from lsops._ops import scalar
from reference import DTYPES

SHAPES = [(3, 5), (), (4100,), (0, 2), (2, 3, 33)]
WIDE_MODEL = [(30_000,), (7,), (5000,)]
NORMS = {"gaussian": 2, "laplace": 1}


def examples(batch, dtype=torch.float32, device="cpu", shapes=SHAPES):
    """Some are far above a bound of 1, and some far below."""
    scales = torch.logspace(-5, 1, batch)
    return [
        torch.einsum("b...,b->b...", torch.randn(batch, *s), scales).to(device, dtype)
        for s in shapes
    ]


def expected_sums(samples, bound, mechanism="gaussian"):
    rows = [s.double().reshape(len(s), s.shape[1:].numel()) for s in samples]
    norms = torch.linalg.vector_norm(torch.cat(rows, 1), NORMS[mechanism], dim=1)
    factors = (bound / (norms + 1e-6)).clamp(max=1)
    return [(factors @ row).view(s.shape[1:]) for row, s in zip(rows, samples, strict=True)]


def clip_sum(samples, bound, mechanism="gaussian"):
    wide = [torch.promote_types(s.dtype, torch.float32) for s in samples]
    sums = [s.new_full(s.shape[1:], torch.nan, dtype=d) for s, d in zip(samples, wide, strict=True)]
    bound = torch.tensor(bound, dtype=torch.float64)
    torch.ops.lsops.clip_sum_(sums, samples, bound, mechanism, accumulate=False)
    return sums


def assert_sums(found, expected, limit=2e-6):
    for a, b in zip(found, expected, strict=True):
        torch.testing.assert_close(a.double(), b.double(), rtol=0, atol=limit)


@pytest.mark.parametrize("mechanism", NORMS)
@pytest.mark.parametrize("batch", [0, 1, 2, 64, 65, 200])
@pytest.mark.parametrize("dtype", DTYPES)
def test_flat(backend, dtype, batch, mechanism):
    samples = examples(batch, dtype, backend)
    limit = 1e-14 if dtype == torch.float64 else 2e-6
    assert_sums(clip_sum(samples, 1.5, mechanism), expected_sums(samples, 1.5, mechanism), limit)


@pytest.mark.parametrize("mechanism", NORMS)
def test_per_layer(backend, mechanism):
    samples, bounds = examples(70, device=backend), [0.1, 0.2, 1.0, 1.0, 0.5]
    expected = [expected_sums([s], b, mechanism)[0] for s, b in zip(samples, bounds, strict=True)]
    assert_sums(clip_sum(samples, bounds, mechanism), expected)


@pytest.mark.parametrize("mechanism", NORMS)
def test_automatic_clipping_lengthens_short_examples_too(backend, mechanism):
    samples = torch.randn(6, 70, device=backend) * torch.logspace(-5, 2, 6, device=backend)[:, None]
    expected = 2 / (samples.double().norm(NORMS[mechanism], dim=1) + 0.01) @ samples.double()
    samples, total = torch.cat([samples, samples[:1] / 0]), samples.new_zeros(70)
    torch.ops.lsops.clip_sum_([total], [samples], torch.tensor(2.0), mechanism, automatic=True)
    assert_sums([total], [expected])


def test_mixed_dtypes_share_one_norm(backend):
    samples = [s.to(d) for s, d in zip(examples(9, device=backend), DTYPES, strict=False)]
    assert_sums(clip_sum(samples, 1.0), expected_sums(samples, 1.0))


@pytest.mark.parametrize("shapes", [SHAPES, WIDE_MODEL, [(300_000,)]])
@pytest.mark.parametrize("batch", [9, 150])
def test_accumulates_by_default(backend, set_threads, batch, shapes):
    set_threads(2)
    samples = examples(batch, device=backend, shapes=shapes)
    sums = clip_sum([s[:4] for s in samples], 1.0)
    torch.ops.lsops.clip_sum_(sums, [s[4:] for s in samples], scalar(1))
    assert_sums(sums, expected_sums(samples, 1.0))


@pytest.mark.parametrize(
    "view",
    [
        lambda s: s[::2],
        lambda s: s[:1].expand_as(s),
        lambda s: s.transpose(1, 2),
        lambda s: s.transpose(0, 2).contiguous().transpose(0, 2),
        lambda s: s[:, :, 1:],
        torch._neg_view,
    ],
)
def test_any_strides(device, view):
    samples = [view(s) for s in examples(30, device=device, shapes=[(7, 3), (200, 150)])]
    assert_sums(clip_sum(samples, 1.0), expected_sums(samples, 1.0))


@pytest.mark.parametrize("mechanism", NORMS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("poison", [float("nan"), float("inf"), -float("inf")])
def test_a_non_finite_example_contributes_zero(backend, poison, dtype, mechanism):
    samples = examples(9, dtype, backend)
    expected = expected_sums([s[:-1] for s in samples], 1.0, mechanism)
    samples[2][-1, -1] = poison
    assert_sums(clip_sum(samples, 1.0, mechanism), expected)


@pytest.mark.parametrize("mechanism", NORMS)
@pytest.mark.parametrize("value", [1e-30, 1e19, 1e30, 3e38])
def test_an_extreme_example_stays_within_the_bound(backend, value, mechanism):
    samples = [torch.full((1, 5000), value, device=backend)]
    (total,) = clip_sum(samples, 2.0, mechanism)
    assert total.double().norm(NORMS[mechanism]) <= 2 * (1 + 2e-6)
    if value <= 1e30:
        assert_sums([total], expected_sums(samples, 2.0, mechanism))


@pytest.mark.parametrize("mechanism", NORMS)
@pytest.mark.parametrize(
    ("dtype", "value", "clipped"),
    [(torch.float32, 8e35, 0.01), (torch.float32, 1e36, 0), (torch.float64, 1e154, 0.01)],
)
def test_the_documented_limit_of_clipping(backend, dtype, value, clipped, mechanism):
    samples = torch.tensor([[value, 0], [0, 0.005]], dtype=dtype, device=backend)
    (total,) = clip_sum([samples], 0.01, mechanism)
    assert total.tolist() == pytest.approx([clipped, 0.005], rel=1e-6, abs=0)


def test_a_float64_example_whose_squared_norm_overflows_adds_nothing(backend):
    samples = torch.tensor([[2e154, 0], [0, 0.005]], dtype=torch.float64, device=backend)
    assert clip_sum([samples], 0.01)[0].tolist() == [0, 0.005]


@pytest.mark.parametrize("shapes", [SHAPES, WIDE_MODEL])
def test_same_bits_at_any_thread_count(set_threads, shapes):
    samples, results = examples(301, shapes=shapes), []
    for threads in (1, 2, 5):
        set_threads(threads)
        results.append(torch.cat([total.flatten() for total in clip_sum(samples, 1.0)]))
    assert all(torch.equal(result, results[0]) for result in results)
