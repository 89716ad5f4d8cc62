"""Differentially private training for PyTorch, and Laplacian smoothing."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from . import optim
from ._info import __version__, build_info
from ._noise import NoiseStream
from ._smooth import smooth_grad_
from ._solve import solve
from ._variance import variance_factor
from ._whittaker import whittaker

if TYPE_CHECKING:
    from . import ntk as ntk
    from . import privacy as privacy

__all__ = [
    "NoiseStream",
    "__version__",
    "build_info",
    "optim",
    "smooth_grad_",
    "solve",
    "variance_factor",
    "whittaker",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("privacy", "ntk"):  # on first use, because they take a while to import
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
