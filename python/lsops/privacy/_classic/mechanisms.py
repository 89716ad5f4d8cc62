"""The Laplace and Gaussian mechanisms, for one release of a value of known sensitivity."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import optimize, special
from torch import Tensor

from ... import _arrays, _checks
from ..._noise import NoiseStream
from ..._ops import scalar
from .._accounting.budget import NEGLIGIBLE_DELTA
from .._noise_source import check_noise

_TAIL_MASS = 2.0**-64  # the probability that an exact draw lies beyond the samplers' range


def stream_or_new(noise: NoiseStream | None, device: torch.device | str = "cpu") -> NoiseStream:
    check_noise(noise, secure_mode=False)
    return NoiseStream(device=device) if noise is None else noise


def checked_tail_delta(epsilon: float, draws: int, limit: float = NEGLIGIBLE_DELTA) -> float:
    """The delta that the samplers' finite range adds at ``epsilon``, if it is within ``limit``."""
    added = (1 + math.exp(min(epsilon, 700))) * draws * _TAIL_MASS
    if added > limit:
        raise ValueError(
            f"epsilon {epsilon!r} cannot be guaranteed: the finite tails of {draws} draws add "
            f"{added:.2g} to delta, and at most {limit:.2g} is allowed; use a smaller epsilon"
        )
    return added


def _analytic_std(epsilon: float, delta: float) -> float:
    """Solve delta = Phi(-x) - exp(epsilon) Phi(-x - mu), where x = epsilon / mu - mu / 2.

    mu is 1 / std. In terms of Mills's ratio M, the right side is Phi(-x) (1 - M(x + mu) / M(x)),
    which neither overflows nor underflows, and one bracket of x holds every float64 delta.
    """

    def mills(x: float) -> float:
        return math.sqrt(math.pi / 2) * float(special.erfcx(x / math.sqrt(2)))

    def mu_at(x: float) -> float:
        root = math.hypot(x, math.sqrt(2) * math.sqrt(epsilon))
        return epsilon / ((root + x) / 2) if x > 0 else root - x

    def excess(x: float) -> float:
        mu = mu_at(x)
        # For a tiny mu the difference cancels; M is convex, so its tangent errs on the safe side.
        gap = 1 - mills(x + mu) / mills(x) if mu > 1e-5 else mu * (1 / mills(x) - x)
        return float(special.log_ndtr(-x)) + math.log(gap) - math.log(delta)

    x = optimize.brentq(excess, -9, 39, xtol=1e-300, maxiter=5000)
    return (1 + 1e-9) / mu_at(x)  # rounded up, past the error of the root


def gaussian_std(
    *, sensitivity: float, epsilon: float, delta: float, calibration: str = "analytic"
) -> float:
    """The standard deviation of Gaussian noise that makes one release (epsilon, delta)-private.

    Args:
        sensitivity: The largest L2 distance between the values of two neighbouring data sets.
        calibration: ``"analytic"`` gives the least noise that is enough. ``"classic"`` gives
            ``sensitivity * sqrt(2 ln(1.25 / delta)) / epsilon``, which holds only for epsilon < 1.
    """
    sensitivity = _checks.positive("sensitivity", sensitivity)
    epsilon = _checks.positive("epsilon", epsilon)
    delta = _checks.probability("delta", delta)
    _checks.choice("calibration", calibration, ("analytic", "classic"))
    if calibration == "analytic":
        std = _analytic_std(epsilon, delta)
    elif epsilon < 1:
        std = math.sqrt(2 * (math.log(1.25) - math.log(delta))) / epsilon
    else:
        raise ValueError(
            f"epsilon must be less than 1 for calibration='classic', got {epsilon!r}; "
            "use calibration='analytic'"
        )
    return _checks.positive("the std for this sensitivity and epsilon", sensitivity * std)


def gaussian_mechanism(
    value: Any,
    *,
    sensitivity: float,
    epsilon: float,
    delta: float,
    calibration: str = "analytic",
    noise: NoiseStream | None = None,
) -> Any:
    """``value`` plus Gaussian noise: one (epsilon, delta)-private release.

    Args:
        value: A real number, array or tensor, with no NaN or infinity. It is left as it was.
        sensitivity: The largest L2 distance, over all elements together, between the values of
            two neighbouring data sets. It is not enforced.
        calibration: As in :func:`gaussian_std`.
        noise: The stream to draw from; by default a new, unseeded one.

    Returns:
        The same kind of object, outside any autograd graph. Integers and bools become float64.
    """
    exact = _float64_copy(value)
    epsilon = _checks.positive("epsilon", epsilon)
    delta = _checks.probability("delta", delta)
    delta -= checked_tail_delta(epsilon, exact.numel(), delta / 2)
    std = gaussian_std(
        sensitivity=sensitivity, epsilon=epsilon, delta=delta, calibration=calibration
    )
    return _like(value, _noised(exact, "gaussian", std, noise))


def laplace_mechanism(
    value: Any, *, sensitivity: float, epsilon: float, noise: NoiseStream | None = None
) -> Any:
    """``value`` plus Laplace noise of scale ``sensitivity / epsilon``: one epsilon-private release.

    ``sensitivity`` is the largest L1 distance, over all elements together, between the values of
    two neighbouring data sets. The rest is as in :func:`gaussian_mechanism`.
    """
    exact = _float64_copy(value)
    sensitivity = _checks.positive("sensitivity", sensitivity)
    epsilon = _checks.positive("epsilon", epsilon)
    scale = _checks.positive("sensitivity / epsilon", sensitivity / epsilon)
    checked_tail_delta(epsilon, exact.numel())
    return _like(value, _noised(exact, "laplace", scale, noise))


def _float64_copy(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        _checks.dense("value", value)
        if value.is_complex():
            raise TypeError(f"value must hold real numbers, got dtype {value.dtype}")
        exact = value.detach().to(torch.float64, copy=True, memory_format=torch.contiguous_format)
    else:
        exact = torch.from_numpy(np.array(real_array("value", value), np.float64, order="C"))
    if not exact.isfinite().all():
        raise ValueError("value holds a NaN or an infinity, which no amount of noise can hide")
    return exact


def real_array(name: str, value: Any) -> NDArray[Any]:
    """``value`` as a NumPy array of real numbers, which may share its memory."""
    if isinstance(value, Tensor):
        _checks.dense(name, value)
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    array = np.asarray(value)
    if _arrays.mask(value) is not None:
        raise ValueError(f"{name} has masked values, which would count as data; fill them")
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, got dtype {array.dtype}")
    return array


def _noised(exact: Tensor, mechanism: str, scale: float, noise: NoiseStream | None) -> Tensor:
    stream = stream_or_new(noise, exact.device)
    result = exact.to(stream.device)
    torch.ops.lsops.add_noise_([result], stream.state, scalar(scale), mechanism)
    return result


def _like(value: Any, result: Tensor) -> Any:
    """Round to the caller's type. That comes after the noise, so it costs no privacy."""
    if isinstance(value, Tensor):
        return result.to(value.device, value.dtype if value.is_floating_point() else torch.float64)
    dtype = np.asarray(value).dtype
    array = result.numpy(force=True)
    if dtype.kind == "f":
        array = array.astype(dtype.newbyteorder("="), copy=False)
    if isinstance(value, np.ndarray) or array.ndim:
        return array
    return array[()] if isinstance(value, np.generic) else float(array)
