"""Joined rings and tensors that are not contiguous: the results, and that nothing is staged."""

import itertools

import pytest
import torch

import lsops
import reference
from lsops._ops import scalar, staging, step
from reference import DTYPES

ops = torch.ops.lsops
FILTERS = [(0, 1), (1, 1), (1e6, 1), (1, 2), (2, 3)]
# Slabs shorter and longer than a tile, with fewer and more channels and positions than lanes.
SHAPES = [
    (5, 3, 7, 7),
    (7,),
    (9, 512, 3, 3),
    (0, 4, 2, 2),
    (2, 2050, 3, 3),
    (70, 37, 2, 5),
    (4, 32, 1, 3),
    (6, 1, 3, 3),
    (),
    (3, 20, 2, 3, 4),
    (1, 3, 80, 80),
    (40, 30),
]


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if x.ndim > 2 else x.t().contiguous().t()


def tensors(dtype, device, layout=channels_last):
    return [layout(torch.randn(shape, device=device).to(dtype)) for shape in SHAPES]


@pytest.fixture
def unstaged(backend, monkeypatch):
    """On the CPU, a staged copy is an error."""
    if backend == "cpu":
        monkeypatch.setattr(staging, "copy", None)
        monkeypatch.setattr(step, "Smoothing", None)
    return backend


@pytest.mark.parametrize("layerwise", [True, False])
@pytest.mark.parametrize(("sigma", "order"), FILTERS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_smooth(unstaged, dtype, sigma, order, layerwise):
    values = tensors(dtype, unstaged)
    expected = reference.all_smoothed(values, sigma, order, layerwise)
    ops.smooth_(values, scalar(sigma), order, layerwise)
    reference.assert_all_close(values, expected, dtype)


@pytest.mark.parametrize("layerwise", [True, False])
@pytest.mark.parametrize(("sigma", "order"), FILTERS)
@pytest.mark.parametrize(
    ("dtype", "param_layout", "grad_layout"),
    [
        (torch.float32, channels_last, channels_last),
        (torch.float32, torch.clone, channels_last),
        (torch.float64, channels_last, torch.clone),
        (torch.bfloat16, channels_last, torch.clone),
        (torch.float32, torch.clone, torch.clone),
    ],
)
def test_noisy_sgd_step(unstaged, dtype, param_layout, grad_layout, sigma, order, layerwise):
    params, buffers = (tensors(dtype, unstaged, param_layout) for _ in range(2))
    grads = tensors(torch.promote_types(dtype, torch.float32), unstaged, grad_layout)
    stream, twin = (lsops.NoiseStream(0, device=unstaged).state for _ in range(2))
    noisy = [grad.clone(memory_format=torch.contiguous_format) for grad in grads]
    ops.add_noise_(noisy, twin, scalar(0.25))
    smooth = reference.all_smoothed(noisy, sigma, order, layerwise)
    new_buffers = [0.5 * b.double() + 0.5 * g for b, g in zip(buffers, smooth, strict=True)]
    new_params = [p.double() - 0.1 * b for p, b in zip(params, new_buffers, strict=True)]

    options = {"order": order, "layerwise": layerwise, "noise_scale": scalar(0.25)}
    numbers = map(scalar, (0.1, sigma, 0.5, 0.5))
    ops.sgd_step_(params, grads, buffers, *numbers, stream=stream, **options)
    reference.assert_all_close(params + buffers, new_params + new_buffers, dtype)
    assert torch.equal(stream, twin)


@pytest.mark.parametrize("layerwise", [True, False])
def test_adam_gives_every_layout_the_same_step(unstaged, layerwise):
    def stepped(layout):
        torch.manual_seed(0)
        params, grads, first, kept = (tensors(torch.float64, unstaged, layout) for _ in range(4))
        second, largest = ([x * x for x in tensors(torch.float64, unstaged, layout)] for _ in "ab")
        steps, numbers = [torch.ones(()) for _ in SHAPES], map(scalar, (0.1, 2, 0.5, 0.5, 0.1))
        noise = {"stream": lsops.NoiseStream(0, device=unstaged).state, "noise_scale": scalar(1)}
        options = {"layerwise": layerwise, "noisy_grads": kept, **noise}
        ops.adam_step_(params, grads, first, second, largest, steps, *numbers, **options)
        return params + first + second + largest + kept

    reference.assert_all_close(stepped(channels_last), stepped(torch.clone), torch.float64)


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_noise_follows_row_major_order(unstaged, dtype, accumulate):
    values = tensors(dtype, unstaged)
    plain = [x.clone(memory_format=torch.contiguous_format) for x in values]
    for some in (values, plain):
        stream = lsops.NoiseStream(0, device=unstaged).state
        ops.add_noise_(some, stream, scalar(1), accumulate=accumulate)
    assert all(map(torch.equal, values, plain))


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (3, 1, 3, 3), (300, 1, 300, 1)])
def test_every_order_of_the_axes(device, shape):
    for order, gap in itertools.product(itertools.permutations(range(4)), (1, 2)):
        memory = torch.randn(*shape[:-1], shape[-1] * gap, dtype=torch.float64, device=device)
        param = memory[..., ::gap].permute(order)
        grad, buffer = torch.randn_like(param), param.new_zeros(param.shape)
        expected = [param - reference.smoothed(grad, 1), reference.smoothed(grad, 1)]
        ops.sgd_step_([param], [grad], [buffer], scalar(1), scalar(1), scalar(0.5))
        reference.assert_all_close([param, buffer], expected, torch.float64)


@pytest.mark.parametrize("dtypes", [DTYPES, [torch.float32, torch.bfloat16]])
def test_a_joined_ring_of_mixed_dtypes(backend, dtypes):
    values = [
        torch.randn(i * 7 % 90, device=backend).to(dtypes[i % len(dtypes)]) for i in range(600)
    ]
    expected = reference.all_smoothed(values, 3, 1, layerwise=False)
    ops.smooth_(values, scalar(3), 1, False)
    for value, smooth in zip(values, expected, strict=True):
        reference.assert_all_close([value], [smooth], value.dtype)


def test_the_same_bits_at_any_thread_count(set_threads):
    values, results = tensors(torch.float32, "cpu"), {}
    for threads, order, layerwise in itertools.product((1, 2, 5), (1, 2), (True, False)):
        set_threads(threads)
        copies = [x.clone() for x in values]
        ops.smooth_(copies, scalar(3), order, layerwise)
        assert all(map(torch.equal, copies, results.setdefault((order, layerwise), copies)))
