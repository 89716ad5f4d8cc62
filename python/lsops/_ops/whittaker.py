"""The ``whittaker`` operator: its checks, its way to the kernels, and why a line failed.

With ``premultiplied``, y is the system's right side as it stands, which the derivatives need.
"""

import math

import torch
from torch import Tensor

from .. import _checks, _laplacian, _native
from . import backend, grid, staging
from .library import LIBRARY

MAX_ORDER = 3
_SMALLEST, _LARGEST = _native.CPU.whittaker_range


def result_dtype(y: Tensor) -> torch.dtype:
    return y.dtype if y.is_floating_point() else torch.get_default_dtype()


def check(y: Tensor, sigma: Tensor, weights: Tensor | None, order: int, dim: int) -> int:
    """Check all but the tensors' values, and return ``dim`` counted from the front."""
    _checks.order(order, MAX_ORDER)
    for name, tensor in ("y", y), ("sigma", sigma), ("weights", weights):
        if tensor is None:
            continue
        _checks.dense(name, tensor)
        if tensor.is_complex() or tensor.is_quantized:
            raise TypeError(f"{name} must hold real numbers, got {tensor.dtype}")
        if tensor.device != y.device and not (tensor.is_cpu and tensor.ndim == 0):
            raise ValueError(f"{name} is on {tensor.device}, but y is on {y.device}; move it there")
    if y.ndim == 0:
        raise ValueError("y must have at least one axis, got a single number")
    dim = _laplacian.axis(y.ndim, dim)
    if sigma.ndim:
        grid.aligned(sigma, y, [dim], "y")
    if weights is not None and not grid.broadcasts(weights.shape, y.shape):
        along = tuple(y.shape[dim] if axis == dim else 1 for axis in range(dim, y.ndim))
        raise ValueError(
            f"weights have shape {tuple(weights.shape)}, which does not broadcast to y's shape "
            f"{tuple(y.shape)}; weights that all lines share have the shape {along}"
        )
    return dim


def _operand(tensor: Tensor, y: Tensor) -> Tensor:
    """``tensor`` as float64 with y's shape, in memory that the kernels can address."""
    wide = tensor.to(y.device, torch.float64)
    if wide.is_neg() or wide.data_ptr() % wide.itemsize:
        wide = staging.copy(wide)
    return wide.expand_as(y)


def smooth_into(
    y: Tensor,
    out: Tensor,
    sigma: Tensor,
    weights: Tensor | None,
    order: int,
    dim: int,
    premultiplied: bool = False,
) -> None:
    """Write the solution to ``out``, a new contiguous float64 tensor like y."""
    dim = check(y, sigma, weights, order, dim)
    native = backend.of(y)
    if y.numel() == 0:
        return
    if weights is None:
        weights = out.new_ones(())
    sigmas = grid.aligned(sigma, y, [dim]) if sigma.ndim else sigma
    operands = [_operand(tensor, y) for tensor in (y, weights, sigmas)]
    shape = (math.prod(y.shape[:dim]), y.shape[dim], -1)
    lines = [tensor.reshape(shape) for tensor in (*operands, out)]
    if not native.whittaker(*lines, order, premultiplied):
        raise RuntimeError(f"lsops has no kernel for this solve on {y.device}")
    if y.is_cuda and torch.cuda.is_current_stream_capturing():
        return
    # Whatever goes wrong in a line reaches its first element, which is solved last.
    firsts = out.select(dim, 0)
    if not math.isfinite(firsts.sum().item()) and (failed := ~firsts.isfinite()).any():
        _require_range("sigma", sigma)
        _require_range("weights", weights)
        _explain(failed, operands, order, dim, premultiplied)


def _first(found: Tensor) -> tuple[int, ...]:
    """The index of the first true element."""
    position = found.flatten().to(torch.uint8).argmax()
    return tuple(int(i) for i in torch.unravel_index(position, found.shape)) if found.ndim else ()


def _element(name: str, index: tuple[int | str, ...]) -> str:
    return f"{name}[{', '.join(map(str, index))}]" if index else name


def _require_range(name: str, tensor: Tensor) -> None:
    values = tensor.double()
    bad = ~((values >= 0) & (values <= _LARGEST))
    if bad.any():
        index = _first(bad)
        raise ValueError(
            f"{_element(name, index)} must be finite, at least 0 and at most {_LARGEST:g}, "
            f"got {values[index].item()!r}"
        )


def _explain(
    failed: Tensor, operands: list[Tensor], order: int, dim: int, premultiplied: bool
) -> None:
    """Raise for the first line that failed although all weights and sigmas are in range."""
    index = _first(failed)
    y, weights, sigmas = (tensor.movedim(dim, -1)[index] for tensor in operands)
    line = _element("y", (*index[:dim], ":", *index[dim:]))
    if not premultiplied:
        weights = weights.masked_fill(y.isnan(), 0)
    points, size, sigma = int((weights >= _SMALLEST).sum()), len(y), sigmas[0].item()
    rule = f"A point counts if it is not NaN or masked, and has a weight of at least {_SMALLEST:g}"
    if points < min(order, size):
        raise ValueError(
            f"the line {line} has too few points to decide the answer: {points} of {size}, where "
            f"order {order} needs {min(order, size)}. {rule}. Leave the line out"
            + (f", or use order={points}" if points else "")
        )
    if points < size and sigma < _SMALLEST:
        raise ValueError(
            f"the line {line} has too few points to decide the answer: {points} of {size}, where "
            f"sigma {sigma!r} needs them all. {rule}. To fill gaps without smoothing, use a small "
            "sigma such as 1e-12"
        )
    if premultiplied:  # a gradient that is not finite is passed on
        return
    if (infinite := y.isinf() & (weights > 0)).any():
        at = _first(infinite)
        raise ValueError(
            f"{_element('y', (*index[:dim], *at, *index[dim:]))} is {y[at].item()}; to have it "
            "filled in, make it NaN or give it weight 0"
        )
    raise ValueError(f"the line {line} overflows float64; scale y down, or the weights and sigma")


def whittaker(
    y: Tensor,
    sigma: Tensor,
    weights: Tensor | None = None,
    order: int = 2,
    dim: int = -1,
    premultiplied: bool = False,
) -> Tensor:
    _checks.dense("y", y)
    out = staging.new_float64(y)
    smooth_into(y, out, sigma, weights, order, dim, premultiplied)
    return out.to(result_dtype(y))


def _fake(
    y: Tensor,
    sigma: Tensor,
    weights: Tensor | None = None,
    order: int = 2,
    dim: int = -1,
    premultiplied: bool = False,
) -> Tensor:
    check(y, sigma, weights, order, dim)
    return y.new_empty(y.shape, dtype=result_dtype(y))


LIBRARY.impl("whittaker", whittaker, "CompositeExplicitAutograd")
torch.library.register_fake("lsops::whittaker", _fake, lib=LIBRARY)
