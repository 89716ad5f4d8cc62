"""The ``solve`` operator: its checks, its choice of method and its way to the kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _checks, _laplacian, _native
from . import backend, spectral, staging
from .library import LIBRARY

_COMPLEX = (torch.complex64, torch.complex128, torch.complex32)


def result_dtype(x: Tensor) -> torch.dtype:
    dtype = x.dtype
    if dtype in _checks.FLOATS or dtype in _COMPLEX:
        return dtype
    if dtype.is_floating_point or x.is_quantized:
        raise TypeError(f"x is {dtype}; solve takes float16, bfloat16, float32 and float64")
    return torch.get_default_dtype()


def new_result(x: Tensor) -> Tensor:
    _checks.dense("x", x)
    return torch.empty_like(x, dtype=result_dtype(x), memory_format=torch.contiguous_format)


def check_options(order: int, method: str, boundary: str) -> None:
    _checks.order(order)
    _checks.choice("method", method, ("auto", "thomas", "fft"))
    if boundary != "periodic":
        _checks.choice("boundary", boundary, _checks.BOUNDARIES)
    if method == "thomas" and order != 1:
        raise ValueError(f"method 'thomas' serves order 1 only, got order {order}; use 'fft'")


def real_views(x: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
    """Both in one real dtype and with at least one axis. Complex parts become a last axis."""
    if x.dtype != out.dtype:
        x = x.to(out.dtype)
    if x.ndim == 0:
        x, out = x[None], out[None]
    if not x.is_complex():
        return x, out
    if out.is_conj():  # A is real, so it commutes with conjugation
        x, out = x.conj(), out.conj()
    return torch.view_as_real(x.resolve_conj()), torch.view_as_real(out)


def solve_into(
    x: Tensor, out: Tensor, sigma: float, order: int, dim: int, method: str, boundary: str
) -> None:
    """Write the solution to ``out``, which has x's shape and device and its result dtype."""
    if not (x.is_cpu or staging.has_float64(x.device)):
        return staging.on_cpu(solve_into, x, out, sigma, order, dim, method, boundary)
    check_options(order, method, boundary)
    dim = _laplacian.axis(x.ndim, dim)
    native = backend.of(x)
    x, out = real_views(x, out)
    # Where both methods apply, the sweeps measured faster at every length and sigma.
    fft = method == "fft" or order > 1
    reflect = boundary == "reflect"
    if fft and reflect:
        _native.CPU.require_writable("out", out.shape, out.stride())
        ring = _laplacian.mirrored(x, dim)
        solve_into(ring, ring, sigma, order, dim, method, "periodic")
        out.copy_(ring.narrow(dim, 0, x.shape[dim]))
    elif native.solve(x, out, sigma, order, dim, fft, reflect):
        pass
    elif fft and not native.fft_fits(sigma, order, x.dtype == torch.float64):
        out.copy_(spectral.solve(x, sigma, order, [dim], boundary))
    else:
        _solve_staged(x, out, sigma, order, dim, fft, reflect)


def sweep_each(x: Tensor, out: Tensor, sigma: Tensor, dim: int, boundary: str) -> None:
    """Order 1 on real tensors, with a float64 ``sigma`` that has length 1 along ``dim``."""
    sigmas = staging.copy(sigma.expand_as(x.narrow(dim, 0, 1)))
    arguments = (0.0, 1, dim, False, boundary == "reflect", sigmas)
    if not backend.of(x).solve(x, out, *arguments):
        _solve_staged(x, out, *arguments)


def solve_copy(x: Tensor, out: Tensor, kernel: Callable[[Tensor], bool]) -> bool:
    """Run an in-place kernel on a plain copy of x. If it declines, x is as it was."""
    suits = not _same_memory(x, out) and staging.is_plain(out)
    staged = out if suits else out.new_empty(out.shape)
    served = kernel(staged.copy_(x))
    if served and staged is not out:
        out.copy_(staged)
    return served


def _solve_staged(x: Tensor, out: Tensor, *arguments: Any) -> None:
    """For tensors that the kernels cannot use where they lie."""
    if not solve_copy(x, out, lambda copy: backend.of(x).solve(copy, copy, *arguments)):
        raise RuntimeError(f"lsops has no kernel for this solve on {x.device}")


def _same_memory(a: Tensor, b: Tensor) -> bool:
    first, second = a.untyped_storage(), b.untyped_storage()
    start = max(first.data_ptr(), second.data_ptr())
    return start < min(first.data_ptr() + first.nbytes(), second.data_ptr() + second.nbytes())


def solve(
    x: Tensor,
    sigma: float,
    order: int = 1,
    dim: int = -1,
    method: str = "auto",
    boundary: str = "periodic",
) -> Tensor:
    out = new_result(x)
    solve_into(x, out, sigma, order, dim, method, boundary)
    return out


def _fake(
    x: Tensor,
    sigma: float,
    order: int = 1,
    dim: int = -1,
    method: str = "auto",
    boundary: str = "periodic",
) -> Tensor:
    check_options(order, method, boundary)
    _laplacian.axis(x.ndim, dim)
    if type(sigma) is float:  # a symbolic one is checked when the kernel runs
        _checks.nonnegative("sigma", sigma)
    return x.new_empty(x.shape, dtype=result_dtype(x))


LIBRARY.impl("solve", solve, "CompositeExplicitAutograd")
torch.library.register_fake("lsops::solve", _fake, lib=LIBRARY)
