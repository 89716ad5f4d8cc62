"""The solve by ``torch.fft``, for what no kernel serves.

A spectrum is real here, with one more axis than its grid: a Fourier transform's two parts, or under
``"reflect"`` a cosine transform's one.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _laplacian

_AXES_AT_ONCE = 3  # MKL and cuFFT limit the axes of one transform


def _groups(dims: Sequence[int]) -> list[Sequence[int]]:
    """``dims`` in groups that one transform takes, from the last."""
    return [dims[max(end - _AXES_AT_ONCE, 0) : end] for end in range(len(dims), 0, -_AXES_AT_ONCE)]


def _along(values: Tensor, x: Tensor, dim: int) -> Tensor:
    return values.view(-1, *(1,) * (x.ndim - 1 - dim))


def _half_step(x: Tensor, dim: int, sign: int) -> Tensor:
    """The phases of the spectrum of a line followed by its mirror image, or their inverses.

    ``conj`` would not do for those: it is lazy, and compiled code can lose its flag in an operator.
    """
    n = x.shape[dim]
    angles = math.pi / (2 * n) * torch.arange(n, dtype=torch.float64, device=x.device)
    return _along(torch.exp(sign * 1j * angles).to(x.dtype.to_complex()), x, dim)


def transform(x: Tensor, dims: Sequence[int], boundary: str) -> Tensor:
    """The spectrum of ``x``, in new memory."""
    if boundary == "reflect":
        for dim in dims:
            ring = torch.fft.rfft(_laplacian.mirrored(x, dim), dim=dim)
            x = ring.narrow(dim, 0, x.shape[dim]).mul_(_half_step(x, dim, -1)).real
        return x.contiguous()[..., None]
    last, *others = _groups(dims)
    spectrum = torch.fft.rfftn(x, dim=last)
    for group in others:
        spectrum = torch.fft.fftn(spectrum, dim=group)
    return torch.view_as_real(spectrum)


def restore(spectrum: Tensor, shape: Sequence[int], dims: Sequence[int], boundary: str) -> Tensor:
    """The tensor of this shape that has this spectrum."""
    if boundary == "reflect":
        x = spectrum[..., 0]
        for dim in dims:
            ring = torch.fft.irfft(x * _half_step(x, dim, 1), 2 * shape[dim], dim)
            x = ring.narrow(dim, 0, shape[dim])
        return x
    last, *others = _groups(dims)
    x = torch.view_as_complex(spectrum)
    for group in others:
        x = torch.fft.ifftn(x, dim=group)
    result: Tensor = torch.fft.irfftn(x, [shape[dim] for dim in last], last)
    return result


def eigenvalues(x: Tensor, dims: Sequence[int], boundary: str) -> Tensor:
    """Those of -L, to broadcast against x's spectrum without its last axis."""
    total = torch.zeros((1,) * x.ndim, dtype=torch.float64, device=x.device)
    for dim in dims:
        ring = count = x.shape[dim]
        if boundary == "reflect":
            ring *= 2
        elif dim == dims[-1]:
            count = ring // 2 + 1
        total = total + _along(_laplacian.ring_eigenvalues(ring, count, x.device), x, dim)
    return total


def normalized(x: Tensor, dims: list[int]) -> tuple[Tensor, Tensor]:
    """Each grid scaled to about 1, and by what power of two. One that is not finite is zero.

    A transform sums many values, and may pair two grids.
    """
    largest, limit = x.abs().amax(dims, keepdim=True), -math.log2(torch.finfo(x.dtype).tiny)
    scale = torch.exp2(largest.log2().floor().clamp(-limit, limit))
    scale = scale.where(largest.isfinite(), math.nan)
    return (x / scale).nan_to_num_(0), scale


def solve(x: Tensor, sigma: Tensor | float, order: int, dims: list[int], boundary: str) -> Tensor:
    """The solution in float64. A tensor ``sigma`` broadcasts against ``x``."""
    scaled, scale = normalized(x.double(), dims)
    spectrum = transform(scaled, dims, boundary)
    gain = 1 / (1 + sigma * eigenvalues(x, dims, boundary) ** order)
    result = restore(spectrum.mul_(gain[..., None]), x.shape, dims, boundary) * scale
    return torch.where(sigma == 0, x, result) if isinstance(sigma, Tensor) else result
