"""Products with a weight matrix."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ....._ops.staging import math_dtype
from ..scattered import Scattered
from ..terms import Dense, Outer, Term
from .site import Site, by_position


def _terms(
    inputs_first: bool, features: int, grad: Tensor, x: Tensor, wanted: Sequence[bool]
) -> list[Term | None]:
    grad = by_position(grad, features)
    weight = bias = None
    if wanted[0]:
        x = x if x.ndim == 3 else x.reshape(*grad.shape[:2], x.shape[-1])
        weight = Outer(x, grad) if inputs_first else Outer(grad, x)
    if wanted[1]:
        bias = Dense(grad if grad.shape[1] == 1 else grad.sum(1, dtype=math_dtype(grad.dtype)))
    return [weight, bias]


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Site | None:
    features = weight.shape[0] if weight.ndim == 2 else 1
    if bias is not None and (bias.numel() != features or bias.shape[:-1].numel() > 1):
        return None
    return Site(input, (weight, bias), functools.partial(_terms, False, features), True)


def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, **options: Any) -> Site | None:
    if input.shape not in (mat2.shape[1:], (1, mat2.shape[1])) or any(
        isinstance(value, torch.Tensor) or value != 1 for value in options.values()
    ):
        return None
    return Site(mat1, (mat2, input), functools.partial(_terms, True, mat2.shape[1]), True)


def matmul(input: Tensor, other: Tensor | None = None, **options: Any) -> Site | None:
    if other is None or other.ndim != 2 or options:
        return None
    return Site(input, (other, None), functools.partial(_terms, True, other.shape[1]))


def stacked(input: Tensor, weight: Tensor, matrices: Tensor) -> Site:
    """For products with a stack of matrices, whose numbers ``matrices`` has for the input's rows.

    They are in the order of ``by_position``, and are repeated if they are fewer.
    """

    def terms(grad: Tensor, x: Tensor, wanted: Sequence[bool]) -> list[Scattered]:
        term = Scattered.of(Outer(by_position(x, x.shape[-1]), by_position(grad, grad.shape[-1])))
        return [term._replace(blocks=matrices.repeat(len(term.blocks) // max(len(matrices), 1)))]

    return Site(input, (weight,), terms)
