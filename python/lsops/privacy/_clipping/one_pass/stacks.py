"""The norms and the weighted sums of many parameters' gradients, in few calls.

A small term takes less time to copy than a call takes to make, so small ones are joined: dense
gradients side by side, and outer products of one shape as further examples.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .... import _torch_compat
from ...._ops.outer import raised
from ...._ops.staging import float64
from .terms import SMALL, Gradient, Outer, Weights

_SMALL_ON_CPU = 1 << 12  # elements
_LARGEST = 8 * SMALL  # of a stack


def _stacks(gradients: Mapping[Tensor, Gradient]) -> list[list[Tensor]]:
    """The parameters, in lists that are worked together. Large ones stay alone, and in order."""
    found: list[list[Tensor]] = []
    growing: dict[Hashable, tuple[list[Tensor], int]] = {}
    for param, gradient in gradients.items():
        form, size = gradient.form()
        if form is None or size > (_SMALL_ON_CPU if param.is_cpu else SMALL):
            found.append([param])
            continue
        params, taken = growing.get(form, ([], 0))
        if not params or taken + size > _LARGEST:
            params, taken = [], 0
            found.append(params)
        params.append(param)
        growing[form] = params, taken + size
    return found


def _side_by_side(gradients: list[Gradient]) -> Tensor:
    rows = [each.dense_rows() for each in gradients]
    return torch.cat(rows, 1) if len(rows) > 1 else rows[0]


def _joined(gradients: list[Gradient]) -> Outer:
    first, *others = outers = [each.outers[0] for each in gradients]
    columns = zip(*(outer.tensors() for outer in outers), strict=True)
    return first.like(*map(torch.cat, columns)) if others else first


def squares(gradients: Mapping[Tensor, Gradient], size: int) -> Tensor:
    """Each example's squared norm, raised where rounding could have lowered it much."""
    found = torch.cat(list(_squares(gradients)), 1)
    return raised(*found.view(2, -1, size).sum(1))


def _squares(gradients: Mapping[Tensor, Gradient]) -> Iterator[Tensor]:
    """Squared norms above their errors. Each has the examples once for each of some terms."""
    cache: dict[Any, Any] = {}
    norms, measured = [], defaultdict(list)
    for params in _stacks(gradients):
        first, *_ = members = [gradients[param] for param in params]
        if first.dense is not None:
            norms.append(torch.linalg.vector_norm(_side_by_side(members), dim=1))
        elif (form := first.form()[0]) is None:
            yield torch.stack(first.squares(cache))
        else:
            measured[form].append((first, _joined(members).measures(first.dtype, cache)))
    for alike in measured.values():
        (first, *_), measures = zip(*alike, strict=True)
        yield torch.stack(first.outers[0].squares(torch.cat(measures)))
    if norms:
        exact = float64(torch.cat(norms)).square_()
        yield torch.stack([exact, torch.zeros_like(exact)])


def add(
    gradients: dict[Tensor, Gradient],
    into: Mapping[Tensor, Tensor],
    weights: Weights,
    is_first: bool,
) -> None:
    """Add the weighted examples to the sums, or put them there. It frees each term that is done."""
    for params in _stacks(gradients):
        members, totals = [gradients.pop(p) for p in params], [into[p] for p in params]
        if len(params) == 1:
            members[0].add_to(totals[0], weights, is_first)
            continue
        if members[0].dense is None:
            sums = _joined(members).sums(weights, members[0].dtype).flatten()
        else:
            rows = weights.kept(_side_by_side(members))
            sums = rows.T @ weights.like(rows)
        pieces = sums.split([total.numel() for total in totals])
        combine = _torch_compat.foreach_copy_ if is_first else _torch_compat.foreach_add_
        combine(totals, list(map(Tensor.view_as, pieces, totals)))
