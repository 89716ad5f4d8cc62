"""Optimizers that smooth the gradient."""

from ._adam import LSAdam, LSAdamW
from ._scheduler import SigmaScheduler
from ._sgd import LSSGD
from ._spatial import spatial_groups

__all__ = ["LSSGD", "LSAdam", "LSAdamW", "SigmaScheduler", "spatial_groups"]
