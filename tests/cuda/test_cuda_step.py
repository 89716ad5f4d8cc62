import pytest
import torch
from cuda_fixtures import kernel_device, math_dtype, random, stand_in_module  # noqa: F401

import lsops
import reference
from lsops._ops import scalar

ops = torch.ops.lsops
SIZES = [1, 2, 15, 4096, 4097, 33, 9001]
FILTERS = [(0, 1), (1, 1), (1e5, 1), (2, 2)]  # none, halos, carries, FFT


def stream_at(position, device):
    state = lsops.NoiseStream(7, device=device).state
    state[5] = position
    return state


def expected_noise(state, tensors, mechanism="gaussian", draws=1):
    """Each tensor's noise, and the state afterwards."""
    state, noises = state.cpu().clone(), []
    for tensor in tensors:
        dtype, total = math_dtype(tensor.dtype), 0
        for _ in range(draws):
            total += reference.draws(state, tensor.numel(), mechanism, dtype)
            state[5] += -(-tensor.numel() * dtype.itemsize // 64)
        noises.append(total.to(tensor.device) / draws**0.5)
    return noises, state


def assert_near(result, expected):
    """To the solve's accuracy, or to one rounding of a half-precision result."""
    bound = reference.tolerance(result.dtype, sigma=1) * max(1, expected.abs().max().item())
    torch.testing.assert_close(result.double(), expected, rtol=0, atol=bound)


@pytest.mark.parametrize("dtype", reference.DTYPES)
@pytest.mark.parametrize(("sigma", "order"), FILTERS[1:])
def test_smooth_in_place(device, dtype, sigma, order):
    tensors = [random(n, dtype, device, offset=n % 3) for n in SIZES]
    before = [tensor.clone() for tensor in tensors]
    ops.smooth_(tensors, scalar(sigma), order)
    for tensor, x in zip(tensors, before, strict=True):
        reference.assert_solves(tensor, x, sigma, order)


@pytest.mark.parametrize("dtype", reference.DTYPES)
@pytest.mark.parametrize(("mechanism", "draws"), [("gaussian", 1), ("gaussian", 4), ("laplace", 1)])
@pytest.mark.parametrize("accumulate", [False, True])
def test_noise_is_the_defined_one(device, dtype, mechanism, draws, accumulate):
    state = stream_at(2**32 - 100, device)  # the counter's low half overflows on the way
    tensors = [random(n, dtype, device, offset=n % 2) for n in SIZES]
    noises, after = expected_noise(state, tensors, mechanism, draws)
    expected = [x.double() * accumulate + 3 * z for x, z in zip(tensors, noises, strict=True)]
    ops.add_noise_(tensors, state, scalar(3), mechanism, draws == 4, accumulate)
    assert torch.equal(state.cpu(), after)
    for tensor, values in zip(tensors, expected, strict=True):
        assert_near(tensor, values)


@pytest.mark.parametrize("dtype", reference.DTYPES)
@pytest.mark.parametrize("draws", [1, 4])
def test_a_lag_subtracts_the_earlier_noise(device, dtype, draws):
    tensors, state = [random(n, dtype, device) for n in SIZES], stream_at(2**34 + 5, device)
    earlier, _ = expected_noise(stream_at(5, device), tensors, draws=draws)
    noises, after = expected_noise(state, tensors, draws=draws)
    ops.add_noise_(tensors, state, scalar(3), "gaussian", draws == 4, False, 2**34)
    assert torch.equal(state.cpu(), after)
    for tensor, own, other in zip(tensors, noises, earlier, strict=True):
        assert_near(tensor, 3 * (own - other))


@pytest.mark.parametrize("mechanism", ["gaussian", "laplace"])
def test_tails_take_more_bits(device, mechanism):
    state = stream_at(0, device)
    words = reference.keystream(state, 1 << 18)
    smallest = 2 * words[::2].argmin().item()
    assert words[smallest] < 2**11  # where the companion word moves a draw by far more than 1e-5
    state[5] = smallest // 16
    (expected,), _ = expected_noise(state, [out := torch.empty(16, device=device)], mechanism)
    ops.add_noise_([out], state, scalar(1), mechanism, False, False)
    torch.testing.assert_close(out.double(), expected, rtol=0, atol=2e-6)


RULES = [
    {},
    {"weight_decay": 0.1, "grad_scale": -0.5},
    {"momentum": 0.9, "dampening": 0.2},
    {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
]


def check_step(params, grads, sigma, order, rule, state=None, mechanism="gaussian", draws=1):
    """One fused step against noise, smoothing and SGD done one after another in float64."""
    momentum, first = rule.get("momentum", 0), [i % 3 == 1 for i in range(len(params))]
    buffers = [random(p.shape, p.dtype, p.device) for p in params]
    noises, options = [0] * len(params), {}
    if state is not None:
        noises, after = expected_noise(state, params, mechanism, draws)
        options = {"stream": state, "noise_scale": scalar(2), "mechanism": mechanism}
    expected = []
    for param, grad, buffer, noise, fresh in zip(
        params, grads, buffers, noises, first, strict=True
    ):
        step = reference.smoothed(grad.double() + 2 * noise, sigma, order)
        step = rule.get("grad_scale", 1) * step + rule.get("weight_decay", 0) * param.double()
        velocity = buffer.double().clone()
        if momentum:
            velocity = (
                step if fresh else momentum * velocity + (1 - rule.get("dampening", 0)) * step
            )
            step = step + momentum * velocity if "nesterov" in rule else velocity
            if fresh:
                buffer.fill_(torch.nan)
        expected += [param.double() - 0.5 * step, velocity]

    options |= {
        name: value if name == "nesterov" else scalar(value) for name, value in rule.items()
    }
    before = [grad.clone() for grad in grads]
    ops.sgd_step_(
        *(params, grads, buffers, scalar(0.5), scalar(sigma)),
        **options,
        first_step=first,
        order=order,
        secure_mode=draws == 4,
    )
    results = [tensor for pair in zip(params, buffers, strict=True) for tensor in pair]
    for result, values in zip(results, expected, strict=True):
        assert_near(result, values)
    assert all(map(torch.equal, grads, before))
    assert state is None or torch.equal(state.cpu(), after)


@pytest.mark.parametrize("dtype", reference.DTYPES)
@pytest.mark.parametrize(("sigma", "order"), FILTERS)
@pytest.mark.parametrize("rule", RULES, ids=lambda rule: "-".join(rule) or "plain")
def test_sgd_step(device, dtype, sigma, order, rule):
    params = [random(n, dtype, device, offset=n % 2) for n in SIZES]
    grads = [random(n, dtype, device) for n in SIZES]
    check_step(params, grads, sigma, order, rule)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize(("sigma", "order"), [*FILTERS, (500, 1)])
@pytest.mark.parametrize(("mechanism", "draws"), [("gaussian", 1), ("gaussian", 4), ("laplace", 1)])
def test_halos_and_carries_see_their_owners_noise(device, dtype, sigma, order, mechanism, draws):
    params = [random(n, dtype, device) for n in SIZES]
    sums = [random(n, math_dtype(dtype), device) for n in SIZES]
    check_step(params, sums, sigma, order, RULES[2], stream_at(5, device), mechanism, draws)


@pytest.mark.parametrize(("sigma", "order"), FILTERS[1:])
def test_hundreds_of_tensors_of_mixed_dtypes(device, sigma, order):
    sizes = [5000 if i % 50 == 7 else 1 + i % 40 for i in range(360)]
    params = [random(n, reference.DTYPES[i % 4], device) for i, n in enumerate(sizes)]
    grads = [torch.randn_like(param) for param in params]
    check_step(params, grads, sigma, order, RULES[3], stream_at(0, device))


@pytest.mark.parametrize(
    ("sigma", "order", "launches"), [(0, 1, 2), (1, 1, 2), (1e5, 1, 4), (1, 2, 3)]
)
def test_a_noisy_step_takes_few_launches_on_host(stand_in, sigma, order, launches):
    params = [torch.zeros(5000 if i == 0 else 3) for i in range(161)]
    grads = [torch.ones_like(param) for param in params]
    noise = {"stream": stream_at(0, "cpu"), "noise_scale": scalar(1)}
    before = stand_in.launches()
    ops.sgd_step_(params, grads, [], scalar(1), scalar(sigma), order=order, **noise)
    assert stand_in.launches() - before == launches
