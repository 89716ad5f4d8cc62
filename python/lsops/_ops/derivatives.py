"""Derivatives and batching of ``solve``.

A is real and symmetric, so the backward and the forward derivative are both the solve itself.
``torch.library.register_autograd`` cannot say so: it drops forward-mode tangents in silence.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _torch_compat
from .._laplacian import axis
from .library import LIBRARY

_SOLVE = torch.ops.lsops.solve.default


def wanted_for(x: Tensor) -> bool:
    """Whether backward or forward mode is following ``x``."""
    return (x.requires_grad and torch.is_grad_enabled()) or _torch_compat.has_tangent(x)


def any_wanted(tensors: list[Tensor]) -> bool:
    return torch.is_grad_enabled() and _torch_compat.any_requires_grad(tensors)


class _Solve(_torch_compat.SingleLevelFunction):  # type: ignore[misc]
    @staticmethod
    def forward(x: Tensor, options: tuple[Any, ...]) -> Any:
        # Function.apply has switched both modes off, but outer torch.func levels still need them.
        with torch.enable_grad(), _torch_compat.set_forward_mode(True):
            return below_autograd(_SOLVE, x, *options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.options = inputs[1]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return _SOLVE(grads[0], *ctx.options), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Any:
        with _torch_compat.set_forward_mode(True):  # as in forward
            return _SOLVE(tangents[0], *ctx.options)


def below_autograd(operator: Any, *arguments: Any) -> Any:
    with _torch_compat.below_autograd():
        return operator(*arguments)


def batch_first(
    name: str, tensor: Tensor, in_dim: int | None, rank: int, device: torch.device
) -> Tensor:
    """Under vmap, an operand that broadcasts to ``rank`` axes in each call, for all the calls."""
    if tensor.ndim - (in_dim is not None) > rank:
        raise ValueError(f"{name} has more axes than the {rank} that it must broadcast to")
    if in_dim is None:
        return tensor
    tensor = tensor.movedim(in_dim, 0)
    if tensor.ndim == 1:  # one number for each call, which may lie on the CPU
        tensor = tensor.to(device)
    return tensor[(slice(None), *(None,) * (rank + 1 - tensor.ndim))]


def _autograd(x: Tensor, *options: Any) -> Any:
    if not wanted_for(x):
        return below_autograd(_SOLVE, x, *options)
    with _torch_compat.single_level_functions():
        return _Solve.apply(x, options)


def _vmap(
    info: Any,
    in_dims: tuple[Any, ...],
    x: Tensor,
    sigma: float,
    order: int = 1,
    dim: int = -1,
    *options: str,
) -> tuple[Tensor, int]:
    batch_dim = in_dims[0]
    dim = axis(x.ndim - 1, dim)
    if x.ndim == 1:  # a batch of scalars
        return _SOLVE(x[:, None], sigma, order, 1, *options)[:, 0], 0
    return _SOLVE(x, sigma, order, dim + (dim >= batch_dim), *options), batch_dim


LIBRARY.impl("solve", _autograd, "Autograd")
torch.library.register_vmap("lsops::solve", _vmap, lib=LIBRARY)
