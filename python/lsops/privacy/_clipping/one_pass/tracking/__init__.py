"""Where the examples of a function's operands are in its result.

The answer comes from what the function does, and never from sizes that happen to agree. ``table``
gives each function its rule, from ``functions``, ``products`` or ``losses``.
"""

from .functions import (
    NORMS,
    Rule,
    aligned,
    attention,
    cat,
    joins_examples,
    pointwise,
    running_statistics,
    stack,
    unknown,
)
from .losses import pointwise_loss
from .products import product, subscripts
from .table import CASTS, key_of, name_of, rule_for
from .totals import IN_USE, OVER_THE_BATCH, of_totals

__all__ = [
    "CASTS",
    "IN_USE",
    "NORMS",
    "OVER_THE_BATCH",
    "Rule",
    "aligned",
    "attention",
    "cat",
    "joins_examples",
    "key_of",
    "name_of",
    "of_totals",
    "pointwise",
    "pointwise_loss",
    "product",
    "rule_for",
    "running_statistics",
    "stack",
    "subscripts",
    "unknown",
]
