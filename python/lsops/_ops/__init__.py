"""The ``torch.ops.lsops`` operators. Importing this package registers them."""

from . import (
    clip,
    derivatives,
    dispatch,
    grad_samples,
    grid,
    grid_derivatives,
    noise,
    outer,
    solve,
    staging,
    step,
    whittaker,
    whittaker_derivatives,
)
from .scalars import scalar

__all__ = [
    "clip",
    "derivatives",
    "dispatch",
    "grad_samples",
    "grid",
    "grid_derivatives",
    "noise",
    "outer",
    "scalar",
    "solve",
    "staging",
    "step",
    "whittaker",
    "whittaker_derivatives",
]
