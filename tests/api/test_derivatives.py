"""The values of solve's derivatives in every mode, and its other transforms."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.testing import assert_close

import lsops
import reference

N = 7


@pytest.fixture(params=[1, 3])
def case(request, device):
    """The solve, its matrix, and a point."""
    order = request.param
    inverse = torch.linalg.inv(torch.from_numpy(reference.matrix(N, 0.7, order))).to(device)
    x = torch.randn(N, dtype=torch.float64, device=device)
    return lambda v: lsops.solve(v, 0.7, order=order), inverse, x


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_gradcheck(device, dtype):
    x = torch.randn(5, 2, dtype=dtype, device=device, requires_grad=True)

    def solve(v):
        return torch.ops.lsops.solve(v, 2.0, 2, 0) * v

    assert torch.autograd.gradcheck(solve, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(solve, x, check_fwd_over_rev=True)


@pytest.mark.parametrize("jacobian", [func.jacrev, func.jacfwd])
def test_the_jacobian_is_the_inverse(case, jacobian):
    solve, inverse, x = case
    assert_close(jacobian(solve)(x), inverse)


def test_dual_tensors(case):
    solve, inverse, x = case
    with forward_ad.dual_level(), torch.no_grad():
        dual = forward_ad.make_dual(x, x.flip(0))
        assert_close(forward_ad.unpack_dual(solve(dual)).tangent, inverse @ x.flip(0))
        with pytest.raises(RuntimeError, match="gradient"):
            lsops.solve(dual, out=torch.empty_like(x))


@pytest.mark.parametrize("outer", [func.jacrev, func.jacfwd])
@pytest.mark.parametrize("middle", [func.jacrev, func.jacfwd])
@pytest.mark.parametrize("inner", [func.jacrev, func.jacfwd])
def test_third_derivatives_in_any_mix_of_modes(case, outer, middle, inner):
    solve, inverse, x = case

    def third(linear):
        return outer(middle(inner(lambda v: linear(v.sin()).pow(3).sum())))(x)

    assert_close(third(solve), third(lambda v: inverse @ v))


@pytest.mark.parametrize("batch_dim", [0, 1, 2])
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_vmap(device, batch_dim, dim):
    x = torch.randn(3, 4, 5, device=device)
    expected = torch.stack([lsops.solve(part, dim=dim) for part in x.unbind(batch_dim)])
    assert_close(torch.vmap(lambda v: lsops.solve(v, dim=dim), batch_dim)(x), expected)


def test_vmap_over_scalars_changes_nothing():
    x = torch.randn(5)
    assert torch.equal(torch.vmap(lsops.solve)(x), x)


def test_autocast_keeps_the_dtype(device):
    x = torch.randn(100, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        reference.assert_solves(lsops.solve(x), x, 1)
        reference.assert_solves(lsops.solve(x, 1e8, method="fft"), x, 1e8)


def test_meta_tensors():
    result = lsops.solve(torch.empty(3, 5, dtype=torch.int32, device="meta").T)
    assert (result.shape, result.stride(), result.dtype) == ((5, 3), (3, 1), torch.float32)
    assert result.is_meta


def test_inference_mode():
    with torch.inference_mode():
        x = torch.randn(50)
        reference.assert_solves(lsops.solve(x, out=torch.empty(50)), x, 1)
