"""The Adam sinks, joined rings and channels_last, against torch's Adam in float64."""

import pytest
import torch
from cuda_fixtures import kernel_device, math_dtype, random, stand_in_module  # noqa: F401
from test_cuda_step import FILTERS, assert_near, expected_noise, stream_at

import reference
from lsops._ops import scalar, staging

ops = torch.ops.lsops
SHAPES = [(1, 1, 1, 1), (13, 71, 3, 3), (2, 3, 5, 1), (16, 16, 4, 4)]
STATE = ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"]
RULES = {
    "adam": {"weight_decay": 0.1},
    "adamw": {"weight_decay": 0.1, "decoupled_weight_decay": True, "maximize": True},
    "amsgrad": {"amsgrad": True},
}


def tensors(dtype, device, channels_last=False, shapes=SHAPES):
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return [random(shape, dtype, device).contiguous(memory_format=layout) for shape in shapes]


def check_adam(params, grads, sigma, order, rule, noisy=False, layerwise=True):
    states = [
        [torch.rand_like(param) + 0.5 for param in params] for _ in STATE[: 2 + ("amsgrad" in rule)]
    ]
    steps = [torch.tensor(float(index % 4)) for index in range(len(params))]
    options = {name: value for name, value in rule.items() if isinstance(value, bool)}
    options.pop("amsgrad", None)
    sums, kept = [grad.double() for grad in grads], []
    if noisy:
        stream, kept = stream_at(9, params[0].device), [torch.empty_like(p) for p in params]
        noises, after = expected_noise(stream, params)
        sums = [total + 2 * z.view(total.shape) for total, z in zip(sums, noises, strict=True)]
        options |= {"stream": stream, "noise_scale": scalar(2), "noisy_grads": kept}

    twins = [param.to(torch.float64, copy=True) for param in params]
    twin = torch.optim.Adam(twins, lr=0.5, betas=(0.8, 0.9), eps=0.01, foreach=False, **rule)
    for index, grad in enumerate(reference.all_smoothed(sums, sigma, order, layerwise)):
        twins[index].grad = 0.25 * grad
        own = [kind[index].to(torch.float64, copy=True) for kind in states]
        twin.state[twins[index]].update(zip(STATE, own, strict=False), step=steps[index].clone())
    twin.step()

    numbers = map(scalar, (0.5, sigma, 0.8, 0.9, 0.01, rule.get("weight_decay", 0), 0.25))
    operands = params, grads, *[*states, []][:3], steps
    ops.adam_step_(*operands, *numbers, order=order, layerwise=layerwise, **options)
    for index, expected in enumerate(twins):
        assert_near(params[index], expected)
        for name, kind in zip(STATE, states, strict=False):
            assert_near(kind[index], twin.state[expected][name])
    for found, total in zip(kept, sums, strict=False):
        assert_near(found, 0.25 * total)
    assert not noisy or torch.equal(stream.cpu(), after)


@pytest.mark.parametrize("dtype", reference.DTYPES)
@pytest.mark.parametrize(("sigma", "order"), FILTERS[1::2])
@pytest.mark.parametrize("rule", RULES)
def test_adam_step(device, dtype, sigma, order, rule):
    check_adam(tensors(dtype, device), tensors(dtype, device), sigma, order, RULES[rule])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize(("sigma", "order"), FILTERS)
def test_a_noisy_step_keeps_its_gradient(device, dtype, sigma, order):
    params, sums = tensors(dtype, device), tensors(math_dtype(dtype), device)
    check_adam(params, sums, sigma, order, RULES["adamw"], noisy=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
@pytest.mark.parametrize(
    ("last_params", "last_grads"), [(True, True), (True, False), (False, True)]
)
def test_channels_last(device, dtype, last_params, last_grads):
    params, grads = tensors(dtype, device, last_params), tensors(dtype, device, last_grads)
    check_adam(params, grads, 1, 1, RULES["amsgrad"], noisy=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("sigma", [1, 1e5])
def test_one_joined_ring(device, dtype, sigma):
    params, grads = tensors(dtype, device, channels_last=True), tensors(dtype, device)
    check_adam(params, grads, sigma, 1, RULES["adam"], noisy=True, layerwise=False)


@pytest.mark.parametrize("layerwise", [True, False])
@pytest.mark.parametrize("sigma", [1, 1e3])
def test_smoothing_channels_last_in_place(device, sigma, layerwise):
    values = tensors(torch.float32, device, channels_last=True)
    expected = reference.all_smoothed(values, sigma, 1, layerwise)
    ops.smooth_(values, scalar(sigma), 1, layerwise)
    for found, wanted in zip(values, expected, strict=True):
        assert_near(found, wanted)


@pytest.mark.parametrize("sizes", [[1, 1], [1 + i % 5 for i in range(260)]], ids=["2", "260"])
def test_a_ring_joined_from_tiny_tensors(device, sizes):
    values = tensors(torch.float32, device, shapes=sizes)
    expected = reference.all_smoothed(values, 30, 1, layerwise=False)
    ops.smooth_(values, scalar(30), 1, False)
    assert_near(torch.cat(values), torch.cat(expected))


@pytest.mark.parametrize(("layerwise", "launches"), [(True, 2), (False, 4)])
def test_no_layout_is_staged_on_host(stand_in, monkeypatch, layerwise, launches):
    monkeypatch.delattr(staging, "copy")
    params, means, squares, kept = (tensors(torch.float32, "cpu", True) for _ in range(4))
    grads, steps = tensors(torch.float32, "cpu"), [torch.zeros(()) for _ in params]
    numbers = map(scalar, (0.5, 1, 0.8, 0.9, 0.01))
    noise = {"stream": stream_at(0, "cpu"), "noise_scale": scalar(1), "noisy_grads": kept}
    before = stand_in.launches()
    ops.adam_step_(params, grads, means, squares, [], steps, *numbers, layerwise=layerwise, **noise)
    assert stand_in.launches() - before == launches
