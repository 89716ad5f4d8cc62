"""Derivatives and batching of ``whittaker``, in y, sigma and the weights.

With K = D^T D and A = W + sigma K, a change of all three gives
``dz = A^-1 (W dy + dW (y - z) - dsigma K z)``. A is symmetric, and A^-1 alone is the operator with
``premultiplied``, so each order of derivative is made of the operator again.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _laplacian, _torch_compat
from .derivatives import batch_first, below_autograd, wanted_for
from .grid import aligned
from .library import LIBRARY
from .whittaker import check, result_dtype

_WHITTAKER = torch.ops.lsops.whittaker.default


class _Options(NamedTuple):
    order: int = 2
    dim: int = -1
    premultiplied: bool = False


class _System:
    """The terms of dz. z is needed only for those of sigma and the weights."""

    def __init__(
        self, options: _Options, y: Tensor, sigma: Tensor, weights: Tensor, z: Tensor | None = None
    ) -> None:
        self._order, self._dim, self._premultiplied = options
        self._y, self._sigma, self._z = y, sigma, y if z is None else z
        self._known = y.isfinite()
        self._weights = self.present(weights)

    def present(self, values: Tensor) -> Tensor:
        """``values``, with 0 where y is missing."""
        return values if self._premultiplied else torch.where(self._known, values, 0)

    def solve(self, right: Tensor) -> Any:
        return _WHITTAKER(right, self._sigma, self._weights, self._order, self._dim, True)

    def through_y(self, values: Tensor) -> Tensor:
        return values if self._premultiplied else self._weights * values

    def through_weights(self) -> Tensor:
        return -self._z if self._premultiplied else self.present(self._y - self._z)

    def through_sigma(self) -> Tensor:
        """-K z. Where sigma outweighs a point, its residual over sigma has the less rounding."""
        residual = self._weights * self.through_weights()
        if self._premultiplied:
            residual = residual + self._y
        sigma = aligned(self._sigma, self._y, [self._dim])
        light = self._weights < 4**self._order * sigma
        differences = _laplacian.penalty(self._z, self._order, self._dim)
        return -torch.where(light, residual / torch.where(light, sigma, 1), differences)


class _Whittaker(_torch_compat.SingleLevelFunction):  # type: ignore[misc]
    @staticmethod
    def forward(y: Tensor, sigma: Tensor, weights: Tensor, options: _Options, learns: bool) -> Any:
        # Function.apply has switched both modes off, but outer torch.func levels still need them.
        with torch.enable_grad(), _torch_compat.set_forward_mode(True):
            return below_autograd(_WHITTAKER, y, sigma, weights, *options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        *saved, ctx.options, ctx.learns = inputs
        if ctx.learns:
            saved.append(output)
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        _, sigma, weights, *_ = saved = ctx.saved_tensors
        system = _System(ctx.options, *saved)
        solved = system.solve(grads[0])
        grad_y = grad_sigma = grad_weights = None
        if ctx.needs_input_grad[0]:
            grad_y = system.through_y(solved)
        if ctx.needs_input_grad[1]:
            totals = (solved * system.through_sigma()).sum(ctx.options.dim)
            grad_sigma = totals.sum_to_size(sigma.shape)
        if ctx.needs_input_grad[2]:
            grad_weights = (solved * system.through_weights()).sum_to_size(weights.shape)
        return grad_y, grad_sigma, grad_weights, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Any:
        with _torch_compat.set_forward_mode(True):  # as in forward
            saved = [forward_ad.unpack_dual(t, level=0).primal for t in ctx.saved_tensors]
            system = _System(ctx.options, *saved)
            change = system.through_y(system.present(tangents[0]))
            if ctx.learns:
                step = aligned(tangents[1], change, [ctx.options.dim])
                change = change + step * system.through_sigma()
                change = change + tangents[2] * system.through_weights()
            return system.solve(change)


def _autograd(y: Tensor, sigma: Tensor, weights: Tensor | None = None, *arguments: Any) -> Any:
    learns = wanted_for(sigma) or (weights is not None and wanted_for(weights))
    if not (learns or wanted_for(y)):
        return below_autograd(_WHITTAKER, y, sigma, weights, *arguments)
    options = _Options(*arguments)
    options = options._replace(dim=check(y, sigma, weights, options.order, options.dim))
    if weights is None:
        weights = torch.ones((), dtype=torch.float64, device=y.device)
    # Differences of a result that was rounded to float32 would be mostly rounding.
    wide = [tensor.to(y.device, torch.float64) for tensor in (y, sigma, weights)]
    with _torch_compat.single_level_functions():
        result = _Whittaker.apply(*wide, options, learns)
    return result.to(result_dtype(y))


def _vmap(
    info: Any,
    in_dims: tuple[Any, ...],
    y: Tensor,
    sigma: Tensor,
    weights: Tensor | None = None,
    *arguments: Any,
) -> tuple[Tensor, int]:
    options = _Options(*arguments)
    y = y.expand(info.batch_size, *y.shape) if in_dims[0] is None else y.movedim(in_dims[0], 0)
    rank = y.ndim - 1  # in one call
    if rank == 0:
        raise ValueError("y must have at least one axis in each call, got a single number")
    sigma = batch_first("sigma", sigma, in_dims[1], rank - 1, y.device)
    if weights is not None:
        weights = batch_first("weights", weights, in_dims[2], rank, y.device)
    dim = _laplacian.axis(rank, options.dim) + 1
    return _WHITTAKER(y, sigma, weights, *options._replace(dim=dim)), 0


LIBRARY.impl("whittaker", _autograd, "Autograd")
torch.library.register_vmap("lsops::whittaker", _vmap, lib=LIBRARY)
