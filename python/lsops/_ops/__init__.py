"""The ``torch.ops.lsops`` operators. Importing this package registers them."""

from . import derivatives, lists, solve, staging
from .scalars import scalar

__all__ = ["derivatives", "lists", "scalar", "solve", "staging"]
