"""The solve against the long-double reference, on every set of kernels."""

import functools

import numpy as np
import pytest
import scipy.linalg
import torch

import lsops
import reference
from reference import DTYPES, assert_solves

WIDE = [torch.float32, torch.float64]
SCHEMES = [("thomas", 1), ("fft", 1), ("fft", 2)]
SIGMAS = [0, 1e-30, 1e-6, 0.3, 1, 30, 1000, 1001, 1e4, 1e6, 1e8]
EDGES = [n + d for n in (512, 896, 3584, 4096, 7168, 8192, 12288, 16384) for d in (-1, 0, 1)]


def four_rows(n, dtype, device):
    """Random, constant, smooth and one spike."""
    rows = torch.zeros(4, n, dtype=torch.float64)
    rows[0].normal_()
    rows[1] = 0.7
    rows[2] = torch.cos(torch.arange(n) * (2 * torch.pi / max(n, 1))) + 0.3
    rows[3, -1:] = 3
    return rows.to(device, dtype)


@pytest.mark.parametrize(("method", "order"), SCHEMES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_short_length(backend, dtype, method, order):
    for n in range(301):
        sigma = (1, 0.2, 40, 3000)[n % 7 % 4]
        x = four_rows(n, dtype, backend)
        assert_solves(lsops.solve(x, sigma, order=order, method=method), x, sigma, order)


@pytest.mark.parametrize(("method", "order"), SCHEMES)
@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize("sigma", [1, 1e5])
def test_lengths_around_tile_edges(backend, dtype, sigma, method, order):
    for n in EDGES:
        x = torch.randn(2, n, dtype=dtype, device=backend)
        result = lsops.solve(x, sigma, order=order, method=method)
        assert_solves(result, x, sigma, order)
        assert_solves(
            lsops.solve(y := x.clone(), sigma, order=order, method=method, out=y), x, sigma, order
        )


@pytest.mark.parametrize(("method", "order"), [("thomas", 1), *(("fft", k) for k in range(1, 9))])
@pytest.mark.parametrize("dtype", WIDE)
def test_every_sigma_and_order(backend, dtype, method, order):
    for n in (2, 29, 250, 9001):
        x = four_rows(n, dtype, backend)
        for sigma in SIGMAS:
            assert_solves(lsops.solve(x, sigma, order=order, method=method), x, sigma, order)


@pytest.mark.parametrize(("method", "order"), SCHEMES)
@pytest.mark.parametrize("dtype", WIDE)
def test_long_rows_at_large_sigma(device, dtype, method, order):
    x = four_rows(2**18, dtype, device)
    for sigma in (1000, 1e4, 1e8):
        assert_solves(lsops.solve(x, sigma, order=order, method=method), x, sigma, order)


@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize("sigma", [1e40, 1.7e308])
@pytest.mark.parametrize("n", [5, 100, 20000])
def test_enormous_sigma_gives_the_mean(backend, dtype, sigma, n):
    x = four_rows(n, dtype, backend)
    assert_solves(lsops.solve(x, sigma), x, sigma)


@pytest.mark.parametrize(("method", "order"), SCHEMES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_any_axis(backend, dtype, method, order):
    shapes = [(3, 1, 40), (2, 7, 3), (1, 5, 1100), (2, 33, 17), (1, 600, 45), (2, 1100, 2)]
    for shape in [*shapes, (1, 1537, 33), (1, 40, 1100)]:
        x = torch.randn(shape, device=backend).to(dtype)
        # The FFT takes a block of the whole reach for each ring, however short.
        many_blocks = (method, order, shape) == ("fft", 1, (1, 40, 1100))
        for sigma in (0, 2, 900) if many_blocks else (0, 2, 900, 1e5):
            options = {"order": order, "method": method, "dim": 1}
            assert_solves(lsops.solve(x, sigma, **options), x, sigma, order, dim=1)
            lsops.solve(y := x.clone(), sigma, out=y, **options)
            assert_solves(y, x, sigma, order, dim=1)


@pytest.mark.parametrize("n", [2, 3, 8, 31, 33, 64])
def test_many_short_rows(backend, n):
    x = torch.randn(3001, n, device=backend)
    assert_solves(lsops.solve(x, 2), x, 2)


@pytest.mark.parametrize("method", ["thomas", "fft"])
@pytest.mark.parametrize("sigma", [0, 0.5, 100, 1e8])
def test_agrees_with_scipy(method, sigma):
    rows = four_rows(1000, torch.float64, "cpu").numpy()
    column = reference.matrix(1000, sigma)[:, 0]
    expected = scipy.linalg.solve_circulant(column, rows, baxis=-1, outaxis=-1)
    limit = 16 * np.finfo(float).eps * (1 + 4 * sigma) * np.abs(rows).max()
    assert np.abs(lsops.solve(rows, sigma, method=method) - expected).max() <= limit


@pytest.mark.parametrize(("method", "order"), SCHEMES)
@pytest.mark.parametrize("scale", [1e-28, 1e38])
def test_extreme_scales(backend, scale, method, order):
    for n in (20, 100, 9000):
        x = four_rows(n, torch.float32, backend).clamp(-1.5, 1.5) * scale
        for sigma in (1, 900, 1e5):
            assert_solves(lsops.solve(x, sigma, order=order, method=method), x, sigma, order)


@pytest.mark.parametrize(("method", "order"), SCHEMES)
@pytest.mark.parametrize("sigma", [1, 1e8, 1e14])
def test_extreme_scales_in_float64(backend, sigma, method, order):
    scales = torch.tensor([1e307, 1e307, 1e-280, 0], dtype=torch.float64, device=backend)
    for n in (20, 100, 9000):
        x = four_rows(n, torch.float64, backend).clamp(-1.5, 1.5) * scales[:, None]
        assert_solves(lsops.solve(x, sigma, order=order, method=method), x, sigma, order)


def assert_smooths(rows, sigma, order):
    result = rows.clone()
    torch.ops.lsops.smooth_(list(result), torch.tensor(sigma, dtype=torch.float64), order)
    assert_solves(result, rows, sigma, order)


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("dtype", WIDE)
def test_a_steps_short_lengths_and_tile_edges(backend, dtype, order):
    for n in [*range(1, 70), 255, 256, 257, *(8448 * k + d for k in (2, 3) for d in (-1, 0, 1))]:
        assert_smooths(four_rows(n, dtype, backend), (1, 0.2, 60, 3000)[n % 7 % 4], order)


@pytest.mark.parametrize("dtype", WIDE)
def test_a_steps_recurrence_at_order_2(backend, dtype):
    """Slow waves and constants are where its rounding adds up."""
    waves = torch.cos(torch.arange(2000) * torch.linspace(0, 0.5, 20)[:, None])
    rows = torch.cat([waves * (1 + torch.rand(20, 1)), waves.sign(), torch.rand(20, 1) + 0 * waves])
    for sigma in (1e-300, 1e-30, 1e-6, 0.3, 1, 7, 33, 50, 63, 64, 65):
        for scale in (1e-27, 1, 5e37):
            assert_smooths(rows.to(backend, dtype) * scale, sigma, 2)


@pytest.mark.parametrize(("method", "order"), SCHEMES)
@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("n", [3, 20, 64, 9000])
def test_a_poisoned_line_leaves_the_others_alone(backend, n, dim, poison, method, order):
    solve = functools.partial(lsops.solve, order=order, method=method, dim=dim)
    x = torch.randn((n, 37) if dim == 0 else (37, n), device=backend)
    clean = solve(x).movedim(dim, -1)
    x.movedim(dim, -1)[4, -1] = poison
    result = solve(x).movedim(dim, -1)
    others = torch.arange(37) != 4
    assert torch.equal(result[others], clean[others])
    assert not result[4].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_value_survives_sigma_zero(backend, dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=backend).view(dtype)
    torch.testing.assert_close(lsops.solve(x, 0), x, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_rounded_once(backend, dtype):
    scales = torch.logspace(-8, 4, 13, device=backend)[:, None]
    x = (torch.randn(13, 5000, device=backend) * scales).to(dtype)
    assert torch.equal(lsops.solve(x), lsops.solve(x.float()).to(dtype))


@pytest.mark.parametrize(("method", "order"), SCHEMES)
@pytest.mark.parametrize("sigma", [1, 1e5])
@pytest.mark.parametrize("shape", [(1, 300_007, 1), (3000, 50, 1), (1, 2000, 130)])
def test_same_bits_at_any_thread_count(set_threads, shape, sigma, method, order):
    x = torch.randn(shape)
    results = []
    for threads in (1, 2, 5):
        set_threads(threads)
        results.append(lsops.solve(x, sigma, order=order, method=method, dim=1))
    assert all(torch.equal(result, results[0]) for result in results)
