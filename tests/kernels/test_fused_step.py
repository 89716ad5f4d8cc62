"""The list operators against the reference, and fused against their parts on the same stream."""

import pytest
import torch

import lsops
import reference
from lsops._ops import scalar
from reference import DTYPES

ops = torch.ops.lsops
SHAPES = [(), (2,), (3, 11), (0,), (300,), (8449,), (135, 128)]
FILTERS = [(0, 1), (1, 1), (500, 1), (1e6, 1), (1, 2), (2, 3), (1e14, 2)]


def tensors(dtype, device, batch=()):
    return [torch.randn(batch + shape, device=device).to(dtype) for shape in SHAPES]


def clones(values):
    return [value.clone() for value in values]


@pytest.mark.parametrize(("sigma", "order"), FILTERS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_smooth(backend, dtype, sigma, order):
    values = tensors(dtype, backend)
    expected = [reference.smoothed(value, sigma, order) for value in values]
    ops.smooth_(values, scalar(sigma), order)
    reference.assert_all_close(values, expected, dtype)


@pytest.mark.parametrize(("sigma", "order"), FILTERS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_sgd_step(backend, dtype, sigma, order):
    params, grads, buffers = (tensors(dtype, backend) for _ in range(3))
    new_buffers = [
        0.5 * b.double() + 0.75 * (-0.25 * reference.smoothed(g, sigma, order) + 0.125 * p.double())
        for p, g, b in zip(params, grads, buffers, strict=True)
    ]
    new_params = [p.double() - 0.1 * b for p, b in zip(params, new_buffers, strict=True)]
    rule = map(scalar, (0.1, sigma, 0.5, 0.25, 0.125, 0.25))
    ops.sgd_step_(params, grads, buffers, *rule, maximize=True, order=order)
    reference.assert_all_close(params + buffers, new_params + new_buffers, dtype)


@pytest.mark.parametrize("layerwise", [True, False])
@pytest.mark.parametrize(
    ("mechanism", "secure_mode"), [("gaussian", False), ("gaussian", True), ("laplace", False)]
)
@pytest.mark.parametrize(("sigma", "order"), FILTERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_private_step_equals_its_parts(
    backend, dtype, sigma, order, mechanism, secure_mode, layerwise
):
    params, samples = tensors(dtype, backend), tensors(dtype, backend, batch=(3,))
    sums = tensors(torch.promote_types(dtype, torch.float32), backend)
    stream, twin = (lsops.NoiseStream(0, device=backend).state for _ in range(2))

    expected, grads = clones(params), clones(sums)
    ops.clip_sum_(grads, samples, scalar(0.5), mechanism, False)
    ops.add_noise_(grads, twin, scalar(0.25), mechanism, secure_mode)
    ops.smooth_(grads, scalar(sigma), order, layerwise)
    ops.sgd_step_(expected, grads, [], scalar(1), scalar(0))

    numbers = map(scalar, (0.5, 0.5, 1, sigma))
    options = {"mechanism": mechanism, "secure_mode": secure_mode, "layerwise": layerwise}
    ops.private_step_(params, samples, sums, [], stream, *numbers, order=order, **options)
    assert torch.equal(stream, twin)
    if backend == "cpu":
        assert all(map(torch.equal, params, expected))
    reference.assert_all_close(params, expected, dtype)


@pytest.mark.parametrize(("mechanism", "scale"), [("gaussian", 10), ("laplace", 14)])
def test_per_layer_bounds_set_the_noise(device, mechanism, scale):
    params = [torch.zeros(n, device=device) for n in (100, 50)]
    samples, expected = [param[None].clone() for param in params], clones(params)
    stream, twin = (lsops.NoiseStream(0, device=device).state for _ in range(2))
    numbers = torch.tensor([3.0, 4.0]), scalar(2), scalar(1), scalar(0)
    ops.private_step_(params, samples, clones(params), [], stream, *numbers, mechanism=mechanism)
    ops.add_noise_(expected, twin, scalar(scale), mechanism)
    assert torch.equal(torch.cat(params), -torch.cat(expected))


def test_hundreds_of_tensors_of_mixed_dtypes(backend):
    values = [torch.randn(i * 7 % 90, device=backend).to(DTYPES[i % 4]) for i in range(400)]
    before = clones(values)
    ops.smooth_(values, scalar(1))
    for value, x in zip(values, before, strict=True):
        reference.assert_solves(value, x, 1)


def test_a_step_has_the_same_bits_at_any_thread_count(set_threads):
    grads, results = [torch.randn(n) for n in (200_001, 5, 70_000)], []
    for threads in (1, 2, 5):
        set_threads(threads)
        params = [torch.zeros_like(grad) for grad in grads]
        noise = {"stream": lsops.NoiseStream(0).state, "noise_scale": scalar(1)}
        ops.sgd_step_(params, grads, [], scalar(1), scalar(3), **noise)
        results.append(torch.cat(params))
    assert all(torch.equal(result, results[0]) for result in results)
