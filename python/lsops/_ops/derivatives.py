"""Derivatives and batching of ``solve``. Every private torch name that they need is in this file.

A is real and symmetric, so the backward and the forward derivative are both the solve itself.
``torch.library.register_autograd`` cannot say so: it drops forward-mode tangents in silence.
"""

from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from .library import LIBRARY
from .solve import axis

_SOLVE = torch.ops.lsops.solve.default


def wanted_for(x: Tensor) -> bool:
    """Whether backward or forward mode is following ``x``."""
    if x.requires_grad and torch.is_grad_enabled():
        return True
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None


def any_wanted(tensors: list[Tensor]) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(tensors)


def is_traced() -> bool:
    """Whether something watches the dispatcher, so that a call must not go around it."""
    return (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
    )


def is_vmapped() -> bool:
    levels = torch._C._functorch.get_interpreter_stack() or ()
    return any(level.key() == torch._C._functorch.TransformType.Vmap for level in levels)


def is_ordinary(x: Tensor) -> bool:
    """Whether ``x`` is just its memory: no subclass, and no lazy zero or wrapper."""
    return (
        type(x) in (Tensor, torch.nn.Parameter)
        and torch._C._has_storage(x)
        and not (x.is_meta or x._is_zerotensor())
    )


class _Solve(_SingleLevelFunction):
    @staticmethod
    def forward(x: Tensor, options: tuple[Any, ...]) -> Any:
        # Function.apply has switched both modes off, but outer torch.func levels still need them.
        with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
            return _below_autograd(x, options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.options = inputs[1]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return _SOLVE(grads[0], *ctx.options), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Any:
        with forward_ad._set_fwd_grad_enabled(True):  # as in forward
            return _SOLVE(tangents[0], *ctx.options)


def _below_autograd(x: Tensor, options: tuple[Any, ...]) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return _SOLVE(x, *options)


def _autograd(x: Tensor, *options: Any) -> Any:
    if not wanted_for(x):
        return _below_autograd(x, options)
    with enable_single_level_autograd_function():
        return _Solve.apply(x, options)  # type: ignore[attr-defined]


def _vmap(
    info: Any,
    in_dims: tuple[Any, ...],
    x: Tensor,
    sigma: float,
    order: int = 1,
    dim: int = -1,
    method: str = "auto",
) -> tuple[Tensor, int]:
    batch_dim = in_dims[0]
    dim = axis(x.ndim - 1, dim)
    if x.ndim == 1:  # a batch of scalars
        return _SOLVE(x[:, None], sigma, order, 1, method)[:, 0], 0
    return _SOLVE(x, sigma, order, dim + (dim >= batch_dim), method), batch_dim


LIBRARY.impl("solve", _autograd, "Autograd")
torch.library.register_vmap("lsops::solve", _vmap, lib=LIBRARY)
