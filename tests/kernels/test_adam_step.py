"""adam_step_ against Adam's equations in float64, on the reference's smoothed gradients."""

import pytest
import torch

import lsops
import reference
from lsops._ops import scalar
from reference import DTYPES

ops = torch.ops.lsops
SHAPES = [(), (3, 11), (0,), (300,), (130, 200)]
NUMBERS = {"lr": 0.1, "beta1": 0.75, "beta2": 0.875, "eps": 0.01, "weight_decay": 0.125}
STEPS = [0, 1, 2, 9, 5000]


def arguments(device, dtype=torch.float32, amsgrad=True, sigma=1.0):
    def tensors(draw=torch.randn, offset=0):
        return [(draw(shape, device=device) + offset).to(dtype) for shape in SHAPES]

    return {
        "params": tensors(),
        "grads": tensors(),
        "exp_avgs": tensors(),
        "exp_avg_sqs": tensors(torch.rand, 0.5),
        "max_exp_avg_sqs": tensors(torch.rand, 0.5) if amsgrad else [],
        "steps": [torch.tensor(float(step)) for step in STEPS],
        "sigma": scalar(sigma),
        **{name: scalar(value) for name, value in NUMBERS.items()},
    }


def written(given):
    names = ("params", "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs")
    return [tensor for name in names for tensor in given[name]]


def by_the_book(given, grads, decoupled):
    """What ``written(given)`` should hold after a step on these float64 gradients."""
    lr, beta1, beta2, eps, decay = NUMBERS.values()
    params, firsts, seconds, largest = [], [], [], []
    for i, (grad, taken) in enumerate(zip(grads, STEPS, strict=True)):
        param = given["params"][i].double()
        grad = grad if decoupled else grad + decay * param
        firsts.append(beta1 * given["exp_avgs"][i].double() + (1 - beta1) * grad)
        seconds.append(second := beta2 * given["exp_avg_sqs"][i].double() + (1 - beta2) * grad**2)
        if given["max_exp_avg_sqs"]:
            largest.append(second := second.maximum(given["max_exp_avg_sqs"][i].double()))
        mean, square = firsts[-1] / (1 - beta1 ** (taken + 1)), second / (1 - beta2 ** (taken + 1))
        params.append(param - lr * decoupled * decay * param - lr * mean / (square.sqrt() + eps))
    return params + firsts + seconds + largest


@pytest.mark.parametrize(("amsgrad", "decoupled"), [(False, False), (False, True), (True, False)])
@pytest.mark.parametrize(("sigma", "order"), [(0, 1), (1, 1), (1e6, 1), (1, 2), (2, 3), (1e14, 2)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_adam_step(backend, dtype, sigma, order, amsgrad, decoupled):
    given = arguments(backend, dtype, amsgrad, sigma)
    grads = [-0.25 * reference.smoothed(grad, sigma, order) for grad in given["grads"]]
    expected = by_the_book(given, grads, decoupled)
    options = {"grad_scale": scalar(0.25), "maximize": True, "order": order}
    ops.adam_step_(**given, **options, decoupled_weight_decay=decoupled)
    reference.assert_all_close(written(given), expected, dtype)
    assert given["steps"] == [step + 1 for step in STEPS]


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("mechanism", ["gaussian", "laplace"])
@pytest.mark.parametrize(("sigma", "order"), [(0, 1), (1, 1), (1, 2), (2, 3), (1e14, 2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_noise_comes_before_smoothing(backend, dtype, sigma, order, mechanism, keep):
    given = arguments(backend, dtype, sigma=sigma)
    wide = torch.promote_types(dtype, torch.float32)
    given["grads"] = [grad.to(wide) for grad in given["grads"]]
    stream = lsops.NoiseStream(0, device=backend).state
    twin, noisy = stream.clone(), []
    for grad in given["grads"]:
        draws = reference.draws(twin, grad.numel(), mechanism, wide) if grad.numel() else grad
        noisy.append(0.25 * (grad.double() + 0.5 * draws.view(grad.shape).to(backend)))
        twin[5] += -(-grad.nbytes // 64)
    expected = by_the_book(given, [-reference.smoothed(g, sigma, order) for g in noisy], False)

    kept = [torch.full_like(param, torch.nan) for param in given["params"]] if keep else None
    noise = {"stream": stream, "noise_scale": scalar(0.5), "mechanism": mechanism}
    options = {"grad_scale": scalar(0.25), "maximize": True, "order": order}
    ops.adam_step_(**given, **noise, **options, noisy_grads=kept)
    reference.assert_all_close(written(given), expected, dtype)
    assert torch.equal(stream, twin)
    if keep:
        reference.assert_all_close(kept, noisy, dtype)


def test_a_nan_reaches_amsgrads_maximum(backend):
    given = arguments(backend, sigma=0)
    given["grads"][3][7] = torch.nan
    ops.adam_step_(**given)
    assert given["max_exp_avg_sqs"][3].isnan().nonzero().tolist() == [[7]]


def test_the_same_bits_at_any_thread_count(set_threads):
    grads, results = [torch.randn(n) for n in (200_001, 5, 70_000)], []
    for threads in (1, 2, 5):
        set_threads(threads)
        params, *moments = ([torch.zeros_like(grad) for grad in grads] for _ in range(3))
        steps, numbers = [torch.zeros(()) for _ in grads], map(scalar, (1, 3, 0.9, 0.99, 0.1))
        noise = {"stream": lsops.NoiseStream(0).state, "noise_scale": scalar(1)}
        ops.adam_step_(params, grads, *moments, [], steps, *numbers, layerwise=False, **noise)
        results.append(torch.cat(params))
    assert results[0].all()
    assert all(torch.equal(result, results[0]) for result in results)


def last(change):
    return lambda values, given: [*values[:-1], change(values[-1], given)]


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        *(
            (name, lambda *_, value=value: scalar(value), ValueError, f"{name} must be finite")
            for name in NUMBERS
            for value in (-1.0, torch.nan, *[1.0] * name.startswith("beta"))
        ),
        *(
            (name, lambda values, _: values[:2], ValueError, f"{name} has length 2")
            for name in ("grads", "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs", "steps")
        ),
        ("steps", last(lambda step, _: -step), ValueError, "steps must be finite"),
        ("steps", last(lambda step, _: step.expand(2)), ValueError, "steps must be one number"),
        ("exp_avgs", last(lambda x, _: x.double()), TypeError, "float64"),
        ("exp_avg_sqs", last(lambda x, _: x[1:]), ValueError, "shape"),
        ("exp_avg_sqs", last(lambda _, given: given["exp_avgs"][-1]), ValueError, "overlap"),
        ("exp_avgs", last(lambda x, _: x.to("meta")), ValueError, "device"),
        ("noisy_grads", lambda _, given: given["grads"], ValueError, "overlap"),
        ("noisy_grads", lambda _, given: [], ValueError, "noisy_grads has length 0"),
    ],
)
def test_a_bad_step_changes_nothing(device, name, spoil, error, message):
    given = arguments(device)
    stream = lsops.NoiseStream(0, device=device).state
    watched = [*written(given), *given["steps"], stream]
    before = [tensor.clone() for tensor in watched]
    given[name] = spoil(given.get(name), given)
    with pytest.raises(error, match=message):
        ops.adam_step_(**given, stream=stream, noise_scale=scalar(1))
    assert all(map(torch.equal, watched, before))
