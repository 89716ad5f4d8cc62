"""``lsops.whittaker``: turns what the caller has into tensors for the operator."""

import math
from typing import Any, overload

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.masked import MaskedTensor

from . import _arrays, _checks
from ._ops import derivatives, dispatch, scalar
from ._ops import whittaker as op


@overload
def whittaker(
    y: Tensor,
    sigma: ArrayLike | Tensor,
    *,
    order: int = ...,
    weights: ArrayLike | Tensor | None = ...,
    dim: int = ...,
) -> Tensor: ...


@overload
def whittaker(
    y: ArrayLike,
    sigma: ArrayLike | Tensor,
    *,
    order: int = ...,
    weights: ArrayLike | Tensor | None = ...,
    dim: int = ...,
) -> NDArray[Any]: ...


def whittaker(
    y: Any,
    sigma: ArrayLike | Tensor,
    *,
    order: int = 2,
    weights: ArrayLike | Tensor | None = None,
    dim: int = -1,
) -> Any:
    """The z that minimizes ``sum(weights * (z - y)^2) + sigma * sum(diff(z, order)^2)``.

    This is the Whittaker smoother, and at order 2 the Hodrick-Prescott filter.

    Args:
        y: A tensor, or anything NumPy takes as an array of real numbers. A NaN or a masked value
            has weight 0, and is filled in.
        sigma: The smoothing strength, from 0 to 1e100: a number, or an array that broadcasts to
            y's shape without ``dim``.
        order: The order of the differences, from 1 to 3.
        weights: From 0 to 1e100, in an array that broadcasts to y's shape. The default is 1.
        dim: The smoothed axis. The other axes are the batch.

    Returns:
        A new contiguous tensor or array like ``y``. Derivatives flow to every tensor argument.

    Raises:
        ValueError: With the index of a sigma or a weight that is out of range, of an infinity that
            has weight, or of a line that has too few points to decide the answer.
    """
    order = _checks.order(order, op.MAX_ORDER)
    if not _checks.is_integer(dim):
        raise TypeError(f"dim must be one integer, got {dim!r}")
    device = y.device if isinstance(y, Tensor) else "cpu"
    strength = _operand("sigma", sigma, device, math.nan)
    if strength.ndim and strength.numel() == 1:
        strength = strength.reshape(())
    weights = None if weights is None else _operand("weights", weights, device, 0)
    arguments = (strength, weights, order, int(dim))
    given = [strength] if weights is None else [strength, weights]

    if isinstance(y, Tensor):
        y = _operand("y", y, device, math.nan)
        direct = all(dispatch.can_bypass(t) and not derivatives.wanted_for(t) for t in (y, *given))
        return (op.whittaker if direct else torch.ops.lsops.whittaker)(y, *arguments)
    if any(derivatives.wanted_for(tensor) for tensor in given):
        raise TypeError("sigma or weights need a gradient, so y must be a tensor; or detach them")
    values, dtype = _read("y", y, math.nan)
    result = np.empty(values.shape)
    op.smooth_into(values, _arrays.view(result), *arguments)
    return result.astype(dtype, copy=False)


def _operand(name: str, value: Any, device: torch.device | str, masked: float) -> Tensor:
    """``value`` as a dense tensor, with ``masked`` for the elements that are."""
    if isinstance(value, MaskedTensor):
        value = torch.where(value.get_mask(), value.get_data(), masked)
    if isinstance(value, Tensor):
        _checks.dense(name, value)
        return value
    if type(value) in (float, int):
        return scalar(_checks.nonnegative(name, value))
    if torch.compiler.is_compiling() and not isinstance(value, np.ma.MaskedArray):
        return torch.as_tensor(value, dtype=torch.float64, device=device)
    return _read(name, value, masked)[0].to(device)


def _read(name: str, value: Any, masked: float) -> tuple[Tensor, np.dtype[Any]]:
    """An array's values in float64, and the dtype that a result for it has."""
    array = np.asarray(value)
    dtype = _arrays.result_dtype(array)
    if dtype.char not in "efd":
        raise TypeError(f"{name} must hold real numbers up to double precision, got {array.dtype}")
    if (mask := _arrays.mask(value)) is not None:
        array = np.where(mask, masked, array)
    return _arrays.view(_arrays.viewable(array, np.float64)), dtype
