"""``strategy="sharpen"``'s filter P = A^(1/2) / sqrt(A's mean eigenvalue), for a group's A.

P is a product with small matrices. A Fourier transform may pair two examples' rows, through which
one that is huge or not finite would reach the other.
"""

import functools
import math

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import _laplacian, _native
from .._ops.staging import large_empty, math_dtype
from .._sharding.layout import is_sharded
from .._smoothing import Smoothing
from ..optim._base import namer
from ._clipping.one_pass.scattered import ScatteredGradient
from ._clipping.one_pass.terms import Dense, Gradient, Outer, Rows, without_autocast

_LONGEST_AXIS = 2048  # each has a square matrix of eigenvectors
_SMALL = 128  # elements of a grid for which one product with P itself is faster

Grid = tuple[tuple[int, bool], ...]  # as from ``Smoothing.grid``


class Sharpener:
    """P on one grid. In row-major order, a tensor is (any number, *``sizes``, ``inner``)."""

    def __init__(self, smoothing: Smoothing, grid: Grid, power: int, like: Tensor) -> None:
        self.sizes, self.inner = _split(grid)
        self._bases: dict[int, Tensor] = {}  # by their axis among the sizes
        values = torch.zeros(self.sizes, dtype=torch.float64, device="cpu")
        for axis in (axis for axis, (_, is_solved) in enumerate(grid) if is_solved):
            line, self._bases[axis] = _spectrum(self.sizes[axis], smoothing.boundary)
            values.movedim(axis, -1).add_(line)
        unit = max(smoothing.sigma, 1.0)  # which keeps a huge sigma from overflowing
        values = 1 / unit + smoothing.sigma / unit * values**smoothing.order
        self._gains, self._matrix = (values / values.mean()).view(-1, 1) ** (power / 2), None
        if (size := values.numel()) <= _SMALL:
            identity = torch.eye(size, dtype=torch.float64, device="cpu")
            self._matrix = self._by_axes(identity, 1).view(size, size).to(like)
        self._bases = {axis: basis.to(like) for axis, basis in self._bases.items()}
        self._gains = self._gains.to(like)

    def __call__(self, x: Tensor, inner: int | None = None) -> Tensor:
        """P x, as a new tensor. A factor of a gradient has its own ``inner``."""
        inner, flat = inner or self.inner, x.detach().to(self._gains.dtype)
        with without_autocast(flat):
            if self._matrix is None:
                return self._by_axes(flat, inner).view(x.shape)
            return _product(self._matrix, flat, inner).view(x.shape)

    def _by_axes(self, x: Tensor, inner: int) -> Tensor:
        after = {axis: math.prod(self.sizes[axis + 1 :]) * inner for axis in self._bases}
        for axis, basis in self._bases.items():
            x = _product(basis.T, x, after[axis])
        x = x.view(-1, len(self._gains), inner).mul_(self._gains)
        for axis, basis in self._bases.items():
            x = _product(basis, x, after[axis])
        return x

    def of_terms(self, gradient: Gradient) -> Gradient:
        """P times each example's gradient. Where P acts on one factor, the other is kept."""
        gradient = gradient.padded() if isinstance(gradient, ScatteredGradient) else gradient
        result, block = Gradient(gradient.shape, gradient.dtype), math.prod(self.sizes) * self.inner
        widths = [outer.n for outer in gradient.outers]
        if any(n % block and self.inner % n for n in widths) or any(
            term.values.shape[2] % block for term in gradient.rows
        ):
            result.add(Dense(self(gradient.examples(slice(None)))))
            return result
        if gradient.dense is not None:
            result.add(Dense(self(gradient.dense)))
        for left, right in (outer.factors() for outer in gradient.outers):
            if right.shape[2] % block:
                result.add(Outer(self(left, self.inner // right.shape[2]), right))
            else:
                result.add(Outer(left, self(right)))
        for term in gradient.rows:
            result.add(Rows(term.rows, self(term.values)))
        return result.settled()


def sharpeners(optimizer: Optimizer, power: int = 1) -> dict[Tensor, Sharpener]:
    """P to this power, for each trainable parameter for which it is not the identity."""
    found, name = {}, namer(optimizer.param_groups)
    for group in optimizer.param_groups:
        smoothing = Smoothing.of(group)
        params = [p for p in group["params"] if smoothing.sigma and p.requires_grad and p.numel()]
        for param in params:
            smoothing.check([param], lambda _, param=param: name(param))  # type: ignore[misc]
            grid = smoothing.grid(param)
            if fault := _fault(smoothing, grid, param):
                raise ValueError(
                    f"cannot sharpen {name(param)}, of shape {tuple(param.shape)}: {fault}. Give "
                    "it sigma=0, or a dim and a shape that pick its spatial axes, as the groups "
                    "from lsops.optim.spatial_groups do"
                )
            found[param] = _sharpener(smoothing, grid, power, math_dtype(param.dtype), param.device)
    return found


def _fault(smoothing: Smoothing, grid: Grid, param: Tensor) -> str | None:
    (sizes, inner), row = _split(grid), math.prod(param.shape[1:])
    if not smoothing.layerwise:
        return "layerwise=False joins it with other tensors"
    if row % (math.prod(sizes) * inner):
        if inner % row:
            return "its neighbours run on from one row into the next, which ties outputs to inputs"
        if is_sharded(param):
            return "FSDP splits it along an axis that is to be sharpened"
    if (longest := max(size for size, is_solved in grid if is_solved)) > _LONGEST_AXIS:
        return f"an axis of {longest} is longer than {_LONGEST_AXIS}"
    return None


def _split(grid: Grid) -> tuple[tuple[int, ...], int]:
    """The sizes up to the last solved axis, and the product of those after it."""
    sizes = tuple(size for size, _ in grid)
    end = 1 + max(axis for axis, (_, is_solved) in enumerate(grid) if is_solved)
    return sizes[:end], math.prod(sizes[end:])


def _product(matrix: Tensor, x: Tensor, inner: int) -> Tensor:
    """``matrix`` along the axis of x that has ``inner`` elements after it."""
    out = large_empty(x.numel(), x.dtype, x.device)
    if inner == 1:
        rows, out = x.reshape(-1, len(matrix)), out.view(-1, len(matrix))
        is_done = x.is_cpu and _native.CPU.row_products(rows, matrix.T.contiguous(), out)
        return out if is_done else torch.mm(rows, matrix.T, out=out)
    lines = x.reshape(-1, len(matrix), inner)
    return torch.bmm(matrix.expand(len(lines), -1, -1), lines, out=out.view(lines.shape))


@functools.lru_cache(maxsize=64)
def _sharpener(
    smoothing: Smoothing, grid: Grid, power: int, dtype: torch.dtype, device: torch.device
) -> Sharpener:
    return Sharpener(smoothing, grid, power, torch.empty(0, dtype=dtype, device=device))


@functools.lru_cache(maxsize=16)
def _spectrum(size: int, boundary: str) -> tuple[Tensor, Tensor]:
    """The eigenvalues and eigenvectors of -L on a line."""
    identity = torch.eye(size, dtype=torch.float64, device="cpu")
    values, vectors = torch.linalg.eigh(_laplacian.power(identity, 1, (0,), boundary))
    values[0] = 0  # a constant's, which rounding would move
    return values, vectors
