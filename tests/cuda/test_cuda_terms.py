import pytest
import torch
from cuda_fixtures import kernel_device, math_dtype, random, stand_in_module  # noqa: F401
from torch.nn import functional

import reference
from lsops import _native
from lsops._ops import products


def check_layer_norm(grad, x, centred=True):
    weight, bias = torch.ops.lsops.norm_grad_samples(grad, x, None, 0.01, centred)
    norm = functional.layer_norm if centred else functional.rms_norm
    terms = norm(x.double(), x.shape[2:], eps=0.01) * grad.double()
    assert weight.dtype == bias.dtype == math_dtype(x.dtype)
    tolerance = 16 * torch.finfo(weight.dtype).eps * grad.double().abs().sum(1)
    assert ((weight - terms.sum(1)).abs() <= 4 * tolerance).all()
    assert ((bias - grad.double().sum(1)).abs() <= tolerance).all()


@pytest.mark.parametrize("dtype", reference.DTYPES)
@pytest.mark.parametrize("centred", [True, False])
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 5, 7), (2, 130, 36), (2, 3, 1101)])
def test_a_layer_norm_s_gradients(device, dtype, centred, shape):
    check_layer_norm(random(shape, dtype, device), random(shape, dtype, device, 1), centred)


def test_a_layer_norm_on_mixed_types_and_strides(device):
    grad, x = random((2, 9, 40), torch.bfloat16, device), random((2, 9, 40), torch.float32, device)
    check_layer_norm(grad, x)
    check_layer_norm(grad[:, :1].expand_as(x), x.mT.contiguous().mT)


def test_an_example_that_is_not_finite_spoils_no_other_s_layer_norm(device):
    grad, x = (random((3, 33, 10), torch.float32, device) for _ in range(2))
    grad[1], x[1] = torch.inf, torch.nan
    found = torch.stack(torch.ops.lsops.norm_grad_samples(grad, x, None, 0.01))
    assert found.isfinite().all(2).all(0).tolist() == [True, False, True]


@pytest.mark.parametrize("shape", [(3, 1), (6, 5, 7), (3, 4096), (3, 2, 4100)])
def test_two_halves_hold_a_scaled_factor_to_16_bits(device, shape):
    x, scales = random(shape, torch.bfloat16, device, 1), torch.tensor([0.3, 0, 1e-9]).to(device)
    exact = x.double() * scales.double().repeat(len(x) // 3).view(-1, *[1] * (x.ndim - 1))
    x[1] = torch.nan
    high, excess = products.split_scaled(x, scales)
    assert torch.equal(high, exact.float().bfloat16())
    assert ((high.double() - excess.double() - exact).abs() <= 2.0**-16 * exact.abs()).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({1: torch.ones(4)}, "must divide"),
        ({1: torch.ones(3).double()}, "scales has dtype"),
        ({2: torch.ones(3, 4).bfloat16()}, "high has shape"),
        ({3: torch.ones(3, 5)}, "excess has dtype"),
    ],
)
def test_the_binding_refuses_a_split_that_does_not_fit_on_host(stand_in, change, message):
    given = [torch.ones(3, 5).bfloat16(), torch.ones(3), *torch.ones(2, 3, 5).bfloat16()]
    with pytest.raises((TypeError, ValueError), match=message):
        _native.module(given[0]).split_scaled(*(dict(enumerate(given)) | change).values())
