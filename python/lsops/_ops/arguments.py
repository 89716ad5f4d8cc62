"""Reads the list operators' arguments into what the native modules take.

Each operator first offers its tensors to the native module as they are. That checks everything,
and then either does the work or returns False with nothing changed; only then are copies staged.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from .. import _checks
from . import derivatives

Number = Tensor | float  # a float where the call has skipped the dispatcher
Halos = Sequence[tuple[Tensor, Tensor]]  # for each tensor of a call, what lies before and after it


class Noise(NamedTuple):
    stream: Tensor
    scale: float
    laplace: bool
    secure_mode: bool
    lag: int = 0


class Operands(NamedTuple):
    """A step's tensors. ``states`` has one list for each state tensor of the update rule."""

    params: list[Tensor]
    grads: list[Tensor]
    states: list[list[Tensor]]
    noisy_grads: list[Tensor] | None = None


class Grids(NamedTuple):
    """For each tensor, its axes from the first solved one on, as (size, whether it is solved)."""

    axes: list[tuple[tuple[int, bool], ...]]
    reflect: bool


class Source(NamedTuple):
    """How a step turns ``grads`` into the gradient that its update rule sees."""

    grad_scale: float
    maximize: bool
    noise: Noise | None
    sigma: float
    order: int
    layerwise: bool
    grids: Grids | None = None


class SgdRule(NamedTuple):
    lr: float
    momentum: float
    dampening: float
    weight_decay: float
    nesterov: bool
    first_step: list[bool] | None

    def between_halos(self, index: int) -> "SgdRule":
        """The rule for one parameter and its two halos."""
        return SgdRule(*self[:-1], [self.first_step[index]] * 3) if self.first_step else self


class AdamRule(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled: bool
    steps_taken: list[float]

    def between_halos(self, index: int) -> "AdamRule":
        return AdamRule(*self[:-1], [self.steps_taken[index]] * 3)


def number(name: str, value: Number | None, default: float = 0.0) -> float:
    if value is None:
        return default
    if isinstance(value, float):
        return value
    if not value.is_cpu or value.numel() != 1:
        raise ValueError(
            f"{name} must be one number on the CPU, "
            f"got a tensor of shape {tuple(value.shape)} on {value.device}"
        )
    return float(value.item())


def is_laplace(mechanism: str) -> bool:
    _checks.choice("mechanism", mechanism, ("gaussian", "laplace"))
    return mechanism == "laplace"


def optional_noise(
    stream: Tensor | None, noise_scale: Number | None, mechanism: str, secure_mode: bool, lag: int
) -> Noise | None:
    if (stream is None) != (noise_scale is None):
        raise ValueError("stream and noise_scale must be given together")
    laplace = is_laplace(mechanism)
    if stream is None:
        return None
    return Noise(stream, number("noise_scale", noise_scale), laplace, secure_mode, lag)


def require_no_grad(changed: list[Tensor]) -> None:
    if derivatives.any_wanted(changed):
        raise RuntimeError(
            "lsops' in-place operators have no derivative; "
            "call them under torch.no_grad() on tensors that require grad"
        )
