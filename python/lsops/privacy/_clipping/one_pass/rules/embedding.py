"""Lookups in a table."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..terms import Rows, Term
from .site import Site, by_position


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Site | None:
    if max_norm is not None or scale_grad_by_freq:  # both look at the whole batch
        return None
    count, features = len(weight), weight.shape[1:].numel()

    def terms(grad: Tensor, index: Tensor, wanted: Sequence[bool]) -> list[Term]:
        rows, values = by_position(index, 1)[..., 0] % count, by_position(grad, features)
        if padding_idx is not None:
            values = values.masked_fill((rows == padding_idx % count)[..., None], 0)
        return [Rows(rows, values)]

    return Site(input, (weight,), terms)


def get_item(table: Tensor, index: Any) -> Site | None:
    is_rows = isinstance(index, Tensor) and index.dtype in (torch.int32, torch.int64)
    if not is_rows or table.ndim < 2 or index.device != table.device:
        return None
    return embedding(index, table)
