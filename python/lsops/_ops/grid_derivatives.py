"""Derivatives and batching of ``solve_grid``, in x and in sigma.

With y = A^-1 x and K = (-L)^order, a change of both gives dy = A^-1 (dx - dsigma K y).
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _laplacian, _torch_compat
from .derivatives import batch_first, below_autograd, wanted_for
from .grid import aligned
from .library import LIBRARY
from .solve import result_dtype

_SOLVE = torch.ops.lsops.solve_grid.default


class _Options(NamedTuple):
    order: int = 1
    dim: Sequence[int] = (-1,)
    method: str = "auto"
    boundary: str = "periodic"


def _roughness(x: Tensor, y: Tensor, sigma: Tensor, options: _Options) -> Tensor:
    """K y. It equals (x - y) / sigma, which at a large sigma magnifies y's rounding less."""
    dims = _laplacian.axes(x.ndim, options.dim)
    sigma = aligned(sigma, x, dims).to(y.device, y.dtype.to_real())
    large = sigma > (4.0 * len(dims)) ** -options.order
    differences = _laplacian.power(y, options.order, dims, options.boundary)
    return torch.where(large, (x - y) / torch.where(large, sigma, 1), differences)


class _SolveGrid(_torch_compat.SingleLevelFunction):  # type: ignore[misc]
    @staticmethod
    def forward(x: Tensor, sigma: Tensor, options: tuple[Any, ...], learns: bool) -> Any:
        # Function.apply has switched both modes off, but outer torch.func levels still need them.
        with torch.enable_grad(), _torch_compat.set_forward_mode(True):
            return below_autograd(_SOLVE, x, sigma, *options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        x, sigma, options, learns = inputs
        ctx.options = _Options(*options)
        saved = (sigma, x, output) if learns else (sigma,)
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        sigma, *solved = ctx.saved_tensors
        grad_x = _SOLVE(grads[0], sigma, *ctx.options)
        if not ctx.needs_input_grad[1]:
            return grad_x, None, None, None
        x, y = solved
        products = (grad_x.conj() * _roughness(x, y, sigma, ctx.options)).real
        totals = products.sum(_laplacian.axes(x.ndim, ctx.options.dim))
        return grad_x, -totals.sum_to_size(sigma.shape).to(sigma), None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Any:
        with _torch_compat.set_forward_mode(True):  # as in forward
            sigma, *solved = (forward_ad.unpack_dual(t, level=0).primal for t in ctx.saved_tensors)
            change = tangents[0]
            if solved:
                x, y = solved
                step = aligned(tangents[1], x, _laplacian.axes(x.ndim, ctx.options.dim))
                step = step.to(y.device, y.dtype.to_real())
                change = change - step * _roughness(x, y, sigma, ctx.options)
            return _SOLVE(change, sigma, *ctx.options)


def _autograd(x: Tensor, sigma: Tensor, *options: Any) -> Any:
    learns = wanted_for(sigma)
    if not (learns or wanted_for(x)):
        return below_autograd(_SOLVE, x, sigma, *options)
    dtype = result_dtype(x)
    # Differences of a result that was rounded to half precision would be mostly rounding.
    wide = x.to(torch.promote_types(dtype, torch.float32) if learns else dtype)
    with _torch_compat.single_level_functions():
        result = _SolveGrid.apply(wide, sigma, options, learns)
    return result.to(dtype)


def _vmap(
    info: Any, in_dims: tuple[Any, ...], x: Tensor, sigma: Tensor, *arguments: Any
) -> tuple[Tensor, int]:
    options = _Options(*arguments)
    x = x.expand(info.batch_size, *x.shape) if in_dims[0] is None else x.movedim(in_dims[0], 0)
    shape = x.shape
    dims = [dim + 1 for dim in _laplacian.axes(x.ndim - 1, options.dim)]
    if x.ndim == 1:  # a batch of scalars
        x = x[:, None]
    sigma = batch_first("sigma", sigma, in_dims[1], x.ndim - 1 - len(dims), x.device)
    return _SOLVE(x, sigma, *options._replace(dim=dims)).view(shape), 0


LIBRARY.impl("solve_grid", _autograd, "Autograd")
torch.library.register_vmap("lsops::solve_grid", _vmap, lib=LIBRARY)
