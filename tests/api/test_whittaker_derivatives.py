"""``lsops.whittaker`` under autograd, torch.func and the compiler."""

import itertools

import numpy as np
import pytest
import torch
from torch import func
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import lsops
import precise

orders = pytest.mark.parametrize("order", [1, 2, 3])


def operands(device="cpu", size=7, grad=False):
    """y with gaps, sigma and weights. Each sigma is on one side of where the formula changes."""
    y = torch.randn(2, size, dtype=torch.float64, device=device)
    y[0, 3::3] = torch.nan
    sigma = y.new_tensor([3.0, 0.003])
    return [tensor.requires_grad_(grad) for tensor in (y, sigma, torch.rand_like(y) + 0.5)]


def smooth(y, sigma, weights, **options):
    return lsops.whittaker(y, sigma, weights=weights, **options)


def dense(y, sigma, weights):
    weights = torch.where(y.isnan(), 0, weights)
    differences = torch.eye(y.shape[-1], dtype=y.dtype).diff(2, 0)
    matrix = weights.diag_embed() + sigma[..., None, None] * (differences.T @ differences)
    return (matrix.inverse() @ (weights * y.nan_to_num())[..., None])[..., 0]


@orders
@pytest.mark.parametrize("size", [2, 7])
def test_gradcheck(device, order, size):
    inputs = operands(device, size, grad=True)

    def call(*tensors):
        return smooth(*tensors, order=order)

    assert gradcheck(call, inputs, check_forward_ad=True, check_batched_forward_grad=True)
    assert gradgradcheck(call, inputs, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("wanted", [0, 1, 2])
def test_gradcheck_of_one_operand_that_broadcasts(device, wanted):
    y, sigma, weights = operands(device)
    inputs = [y.T, sigma[0].cpu(), weights[0, :, None]]
    inputs[wanted].requires_grad_()
    assert gradcheck(lambda *tensors: smooth(*tensors, dim=0), inputs, check_forward_ad=True)


@pytest.mark.parametrize("modes", list(itertools.product([func.jacrev, func.jacfwd], repeat=2)))
def test_second_derivatives_in_any_modes(modes):
    inputs, every = operands(), (0, 1, 2)
    found = modes[0](modes[1](smooth, every), every)(*inputs)
    assert_close(found, func.jacrev(func.jacrev(dense, every), every)(*inputs))


@orders
@pytest.mark.parametrize("sigma", [1e-12, 1.0, 1e10])
def test_gradients_with_long_gaps_and_uneven_weights(device, order, sigma):
    random = np.random.default_rng(0)
    y, cotangent = random.normal(size=(2, 400))
    weights = 10 ** random.uniform(-6, 12, 400)
    y[:30] = y[150:300] = np.nan
    inputs = [
        torch.tensor(a, dtype=torch.float64, device=device, requires_grad=True)
        for a in (y, sigma, weights)
    ]
    smooth(*inputs, order=order).backward(torch.tensor(cotangent, device=device))
    grad_y, grad_sigma, grad_weights = (tensor.grad.cpu().numpy() for tensor in inputs)

    wanted = precise.banded(y, sigma, weights, order, cotangent) * weights * ~np.isnan(y)
    np.testing.assert_allclose(grad_y, wanted, atol=1e-11 * abs(wanted).max(), rtol=0)
    # Scaling sigma up is scaling all weights down, so one difference checks both.
    ends = [precise.banded(y, sigma * (1 + step), weights, order) for step in (1e-4, -1e-4)]
    slope, rounding = cotangent @ (ends[0] - ends[1]) / 2e-4, 1e-10 * abs(ends[0]).max()
    assert sigma * grad_sigma == pytest.approx(slope, rel=1e-6, abs=rounding)
    assert weights @ grad_weights == pytest.approx(-slope, rel=1e-6, abs=rounding)


def test_the_gradient_at_sigma_0():
    y, _, weights = operands()
    inputs = y.nan_to_num(), torch.zeros(2, dtype=torch.float64), weights
    assert_close(func.jacrev(smooth, (0, 1, 2))(*inputs), func.jacrev(dense, (0, 1, 2))(*inputs))


def test_a_sigma_that_was_first_used_in_inference_mode():
    y = torch.randn(9, requires_grad=True)
    with torch.inference_mode():
        lsops.whittaker(y, 1.2345)
    lsops.whittaker(y, 1.2345).sum().backward()
    assert_close(y.grad, torch.ones(9))  # the sum is kept


def test_float32_gradients_are_those_of_float64():
    narrow = [tensor.float().requires_grad_() for tensor in operands(size=200)]
    wide = [tensor.detach().double().requires_grad_() for tensor in narrow]
    for inputs in narrow, wide:
        smooth(*inputs)[:, 50].sum().backward()
    for found, wanted in zip(narrow, wide, strict=True):
        assert torch.equal(found.grad, wanted.grad.float())


def test_what_is_missing_has_no_effect_on_a_derivative():
    y, sigma, weights = operands()
    y[1, 2], weights[1, 2] = torch.inf, 0
    grads = func.grad(lambda *tensors: smooth(*tensors).sum(), (0, 1, 2))(y, sigma, weights)
    assert all(grad.isfinite().all() for grad in grads)
    assert not grads[0][~y.isfinite()].any()
    result, change = func.jvp(lambda v: smooth(v, sigma, weights), (y,), (y,))
    assert_close(change, result)


def test_a_gradient_that_is_not_finite_spoils_only_its_line():
    y, sigma, weights = operands(grad=True)
    cotangent = torch.ones_like(y)
    cotangent[1, 2] = torch.nan
    smooth(y, sigma, weights).backward(cotangent)
    assert y.grad.isnan().tolist() == [[False] * 7, [True] * 7]


@pytest.mark.parametrize("in_dims", [d for d in itertools.product([None, -1], repeat=3) if any(d)])
def test_vmap(device, in_dims):
    calls = [operands(device) for _ in range(3)]
    calls = [(y.T, sigma * (1 + i), w[0, :, None]) for i, (y, sigma, w) in enumerate(calls)]
    columns = zip(zip(*calls, strict=True), in_dims, strict=True)
    inputs = [torch.stack(column, -1) if dim else column[0] for column, dim in columns]
    found = func.vmap(lambda *tensors: smooth(*tensors, dim=0), in_dims)(*inputs)
    for result, call in zip(found, calls, strict=True):
        own = [a if dim else b for a, b, dim in zip(call, calls[0], in_dims, strict=True)]
        assert_close(result, smooth(*own, dim=0))


def test_vmap_does_not_lend_its_axis_to_the_weights():
    y, _, weights = operands()
    with pytest.raises(ValueError, match="weights has more axes"):
        func.vmap(lambda line: smooth(line, 1.0, weights))(y)


@pytest.mark.parametrize("weighted", [False, True])
def test_opcheck(device, weighted):
    y, sigma, weights = operands(device)
    inputs = [tensor.float().requires_grad_() for tensor in (y.nan_to_num().T, sigma, weights.T)]
    arguments = (*inputs[:2], inputs[2] if weighted else None, 3, 0)
    results = torch.library.opcheck(torch.ops.lsops.whittaker.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


def test_meta_tensors():
    y = torch.ones(3, 9, dtype=torch.int32, device="meta")
    result = lsops.whittaker(y, 2.0, weights=np.ones(9))
    assert (result.shape, result.dtype, result.is_meta) == ((3, 9), torch.float32, True)


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_one_graph_with_its_gradients(device, compiler):
    torch.compiler.reset()
    compiled = torch.compile(smooth, backend=compiler, fullgraph=True, dynamic=True)
    for size in 7, 30:
        inputs = operands(device, size, grad=True)
        results = [call(*inputs) for call in (compiled, smooth)]
        assert_close(*results)
        assert_close(*(torch.autograd.grad(z.square().sum(), inputs) for z in results))
    with pytest.raises(ValueError, match=r"weights\[0, 0\]"):
        compiled(*inputs[:2], -inputs[2])


def test_a_new_sigma_does_not_compile_again():
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled, y = torch.compile(smooth, backend=counter, fullgraph=True), operands()[0]
    for sigma in 1.0, 2.0, 3.0, 4.0:
        assert_close(compiled(y, sigma, [0.1] * 7), smooth(y, sigma, [0.1] * 7))
    assert counter.frame_count <= 2
