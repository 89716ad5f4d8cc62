"""The ``solve_grid`` operator: several axes at once, and a sigma for each line or grid."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _checks, _laplacian, _native
from . import backend, spectral, staging
from . import solve as line
from .arguments import Grids
from .library import LIBRARY

_SMALL_GRID = 64  # the most points for which a kernel multiplies by A^-1 itself


def broadcasts(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(m == 1 or m == n for m, n in pairs)


def aligned(sigma: Tensor, x: Tensor, dims: Sequence[int], name: str = "x") -> Tensor:
    """A view of ``sigma`` with x's number of axes, and length 1 along the solved ones."""
    batch = [n for dim, n in enumerate(x.shape) if dim not in dims]
    if not broadcasts(sigma.shape, batch):
        raise ValueError(
            f"sigma has shape {tuple(sigma.shape)}, which does not broadcast to {tuple(batch)}: "
            f"{name}'s shape {tuple(x.shape)} without the solved axes {tuple(dims)}"
        )
    sizes = [1] * (len(batch) - sigma.ndim) + list(sigma.shape)
    for dim in dims if x.ndim else ():
        sizes.insert(dim, 1)
    return sigma.reshape(sizes)


def _check(
    x: Tensor, sigma: Tensor, order: int, dim: Sequence[int], method: str, boundary: str
) -> list[int]:
    """Check all but sigma's values, and return the solved axes."""
    line.check_options(order, method, boundary)
    _checks.dense("sigma", sigma)
    if sigma.is_complex():
        raise TypeError(f"sigma must be real, got {sigma.dtype}")
    if sigma.device != x.device and not (sigma.is_cpu and sigma.ndim == 0):
        raise ValueError(f"sigma is on {sigma.device}, but x is on {x.device}; move it there")
    dims = _laplacian.axes(x.ndim, dim)
    aligned(sigma, x, dims)
    return dims


def checked(sigma: Tensor) -> Tensor:
    """``sigma`` as float64. A bad value is an error on the CPU, and becomes NaN elsewhere."""
    values = sigma.detach().double()
    if values.is_cpu and values.numel():
        least, most = values.aminmax()
        if least.item() >= 0 and most.item() < math.inf:
            return values
    good = (values >= 0) & (values < math.inf)
    if not values.is_cpu:  # to look would wait for the device
        return torch.where(good, values, math.nan)
    for index in (~good).nonzero()[:1].tolist():
        _checks.nonnegative(f"sigma{index}", values[tuple(index)])
    return values


def solve_into(
    x: Tensor,
    out: Tensor,
    sigma: Tensor,
    order: int,
    dim: Sequence[int],
    method: str,
    boundary: str,
) -> None:
    """Write the solution to ``out``, which has x's shape and device and its result dtype."""
    dims = _check(x, sigma, order, dim, method, boundary)
    if not (x.is_cpu or staging.has_float64(x.device)):
        return staging.on_cpu(solve_into, x, out, sigma.cpu(), order, dim, method, boundary)
    is_number = sigma.is_cpu and sigma.numel() == 1
    strength = (
        _checks.nonnegative("sigma", sigma) if is_number else aligned(checked(sigma), x, dims)
    )
    _native.CPU.require_writable("out", out.shape, out.stride())
    if x.numel() == 0:
        return
    x, out = line.real_views(x, out)
    if isinstance(strength, Tensor):
        strength = strength.reshape(*strength.shape, *(1,) * (x.ndim - strength.ndim))
    dims = [dim for dim in dims if x.shape[dim] > 1] or dims[:1]

    if isinstance(strength, float):
        if len(dims) == 1 or strength == 0:
            line.solve_into(x, out, strength, order, dims[0], method, boundary)
            return
        if _multiply(x, out, strength, order, dims, boundary):
            return
    if order > 1 or method == "fft":
        out.copy_(spectral.solve(x, strength, order, dims, boundary))
    elif len(dims) > 1:
        out.copy_(_transform_and_sweep(x, strength, dims, boundary))
    else:
        line.sweep_each(x, out, torch.as_tensor(strength), dims[0], boundary)


def _multiply(
    x: Tensor, out: Tensor, sigma: float, order: int, dims: list[int], boundary: str
) -> bool:
    """Solve by the inverse itself, if the grid is small and lies at the end of x's axes."""
    if math.prod(x.shape[dims[0] :]) > _SMALL_GRID:
        return False
    grid = tuple((x.shape[dim], dim in dims) for dim in range(dims[0], x.ndim))
    arguments = (sigma, order, True, Grids([grid], boundary == "reflect"))
    return line.solve_copy(x, out, lambda copy: backend.of(x).smooth([copy], *arguments))


def _transform_and_sweep(
    x: Tensor, sigma: Tensor | float, dims: list[int], boundary: str
) -> Tensor:
    """Order 1. Once all axes but one are transformed, each line is a solve of its own.

    With e the eigenvalue of the other axes, ``I + sigma (e - L) = (I - gain sigma L) / gain``
    for ``gain = 1 / (1 + sigma e)``.
    """
    swept, *others = dims
    x = x.to(staging.math_dtype(x.dtype))
    x, scale = (x, None) if x.is_cpu else spectral.normalized(x, dims)  # a CPU pairs no grids
    spectrum = spectral.transform(x, others, boundary)
    gain = 1 / (1 + sigma * spectral.eigenvalues(x, others, boundary))
    line.sweep_each(spectrum, spectrum, (gain * sigma)[..., None], swept, boundary)
    spectrum.mul_(torch.stack([gain.to(spectrum.dtype)] * spectrum.shape[-1], -1))
    result = spectral.restore(spectrum, x.shape, others, boundary)
    return result if scale is None else result.mul_(scale)


def solve_grid(
    x: Tensor,
    sigma: Tensor,
    order: int = 1,
    dim: Sequence[int] = (-1,),
    method: str = "auto",
    boundary: str = "periodic",
) -> Tensor:
    out = line.new_result(x)
    solve_into(x, out, sigma, order, dim, method, boundary)
    return out


def _fake(
    x: Tensor,
    sigma: Tensor,
    order: int = 1,
    dim: Sequence[int] = (-1,),
    method: str = "auto",
    boundary: str = "periodic",
) -> Tensor:
    _check(x, sigma, order, dim, method, boundary)
    return x.new_empty(x.shape, dtype=line.result_dtype(x))


LIBRARY.impl("solve_grid", solve_grid, "CompositeExplicitAutograd")
torch.library.register_fake("lsops::solve_grid", _fake, lib=LIBRARY)
