"""``lsops.solve``: turns what the caller has into tensors for the operator."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, overload

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from . import _arrays, _checks, _native
from ._ops import derivatives, dispatch, grid, scalar, staging
from ._ops import solve as op


class _Route(NamedTuple):
    """An operator, and its kernel for the calls that can skip the dispatcher."""

    operator: Callable[..., Tensor]
    solve: Callable[..., Tensor]
    solve_into: Callable[..., None]


_LINE = _Route(torch.ops.lsops.solve, op.solve, op.solve_into)
_GRID = _Route(torch.ops.lsops.solve_grid, grid.solve_grid, grid.solve_into)


@overload
def solve(
    x: Tensor,
    sigma: ArrayLike | Tensor = ...,
    *,
    order: int = ...,
    dim: int | Sequence[int] = ...,
    boundary: str = ...,
    method: str = ...,
    out: Tensor | None = ...,
) -> Tensor: ...


@overload
def solve(
    x: ArrayLike,
    sigma: ArrayLike | Tensor = ...,
    *,
    order: int = ...,
    dim: int | Sequence[int] = ...,
    boundary: str = ...,
    method: str = ...,
    out: NDArray[Any] | None = ...,
) -> NDArray[Any]: ...


def solve(
    x: Any,
    sigma: ArrayLike | Tensor = 1.0,
    *,
    order: int = 1,
    dim: int | Sequence[int] = -1,
    boundary: str = "periodic",
    method: str = "auto",
    out: Any = None,
) -> Any:
    """Solve ``(I + sigma (-L)^order) y = x``, where L is the second difference along ``dim``.

    Args:
        x: A tensor, or anything NumPy takes as an array. Integers and bools become floats as in
            ``torch.fft`` or ``numpy.fft``; real and imaginary parts are solved alike.
        sigma: The smoothing strength, at least 0: a number, or an array that broadcasts to x's
            shape without the solved axes. Derivatives flow to a tensor.
        order: The power of the Laplacian, from 1 to 8.
        dim: The solved axis, or a tuple for a grid, whose L is the sum of its axes'. The other
            axes are the batch.
        boundary: ``"periodic"`` joins the two ends of each axis; ``"reflect"`` leaves them free.
        method: ``"thomas"`` (order 1 only), ``"fft"``, or ``"auto"`` for the faster.
        out: Where to put the result. It may be ``x`` or overlap it. It is refused when a
            derivative is needed.

    Returns:
        ``out``, or a new contiguous tensor or array like ``x``.
    """
    order = _checks.order(order)
    is_number = type(sigma) in (float, int)
    strength = _checks.nonnegative("sigma", sigma) if is_number else _strength(sigma, x)
    route: _Route
    arguments: tuple[Any, ...]
    if isinstance(strength, float) and not isinstance(dim, (tuple, list)):
        route, arguments = _LINE, (strength, order, dim, method, boundary)
        learns, direct = False, True
    else:
        strength = strength if isinstance(strength, Tensor) else scalar(strength)
        route, arguments = _GRID, (strength, order, _checks.integers("dim", dim), method, boundary)
        learns, direct = derivatives.wanted_for(strength), dispatch.can_bypass(strength)
    if not isinstance(x, Tensor):
        if learns:
            raise TypeError("sigma needs a gradient, so x must be a tensor; or pass sigma.detach()")
        return _solve_array(x, out, route.solve_into, arguments)
    _checks.dense("x", x)
    direct = direct and dispatch.can_bypass(x)
    if out is None:
        direct = direct and not (learns or derivatives.wanted_for(x))
        return (route.solve if direct else route.operator)(x, *arguments)

    if not isinstance(out, Tensor):
        raise TypeError(f"x is a tensor, so out must be one; got {type(out).__name__}")
    _checks.dense("out", out)
    _check_out(out, x.shape, op.result_dtype(x))
    if out.device != x.device:
        raise ValueError(f"out is on {out.device}, but x is on {x.device}")
    if learns or derivatives.wanted_for(x) or derivatives.wanted_for(out):
        raise RuntimeError("solve cannot use out= when x, sigma or out needs a gradient")
    if not (direct and dispatch.can_bypass(out)) or out.is_inference():
        if not torch.compiler.is_compiling() and _has_known_strides(out):
            _native.CPU.require_writable("out", out.shape, out.stride())
        return out.copy_(route.operator(x, *arguments))
    route.solve_into(x, out, *arguments)
    torch.autograd.graph.increment_version(out)
    return out


def _strength(sigma: Any, x: Any) -> Tensor | float:
    """``sigma`` as a checked number, or as a tensor if it is an array or is being followed."""
    device = x.device if isinstance(x, Tensor) else "cpu"
    if isinstance(sigma, Tensor):
        if sigma.numel() != 1:
            return sigma
        if derivatives.wanted_for(sigma) or not dispatch.can_bypass(sigma):
            return (sigma if sigma.is_cpu else sigma.to(device)).reshape(())
    elif isinstance(sigma, (np.ndarray, list, tuple)) or getattr(sigma, "ndim", 0) > 0:
        array = np.asarray(sigma)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"sigma must hold real numbers, got dtype {array.dtype}")
        if _arrays.mask(sigma) is not None:
            raise ValueError("sigma has masked values; give each a number with sigma.filled")
        if array.size != 1:
            values = torch.from_numpy(array.astype(np.float64, order="C"))
            values = grid.checked(values)
            return (values if staging.has_float64(torch.device(device)) else values.float()).to(
                device
            )
        sigma = array.item()
    return _checks.nonnegative("sigma", sigma)


def _has_known_strides(tensor: Tensor) -> bool:
    return all(type(n) is int for n in (*tensor.shape, *tensor.stride()))


def _check_out(out: Any, shape: tuple[int, ...], dtype: Any) -> None:
    if out.shape != shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, but x has shape {tuple(shape)}")
    if out.dtype != dtype:
        raise TypeError(f"out has dtype {out.dtype}, but the result has dtype {dtype}")


def _solve_array(
    x: Any, out: Any, solve_into: Callable[..., None], arguments: tuple[Any, ...]
) -> Any:
    array = np.asarray(x)
    if _arrays.mask(x) is not None:
        raise ValueError(
            "x has masked values, which solve would smooth in as if they were data; "
            "lsops.whittaker fills them in"
        )
    dtype = _arrays.result_dtype(array)
    if dtype.char not in "efdFD":
        raise TypeError(f"x has dtype {array.dtype}; solve takes numbers up to double precision")
    if out is not None:
        if not isinstance(out, np.ndarray):
            raise TypeError(f"x is not a tensor, so out must be an array; got {type(out).__name__}")
        _check_out(out, array.shape, dtype if out.dtype.isnative else dtype.newbyteorder())
        if not out.flags.writeable:
            raise ValueError("out is read-only")
        if not out.flags.forc:
            _native.CPU.require_writable("out", (*out.shape, out.itemsize), (*out.strides, 1))

    source = _arrays.viewable(array, dtype)
    if out is not None and out.flags.carray and out.dtype.isnative:
        result = out
    elif source is array or np.may_share_memory(source, array):
        result = np.empty(array.shape, dtype)
    else:
        result = source
    solve_into(_arrays.view(source), _arrays.view(np.asarray(result)), *arguments)
    if out is None or out is result:
        return result
    out[...] = result
    return out
