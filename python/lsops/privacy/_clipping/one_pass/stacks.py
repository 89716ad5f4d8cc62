"""The norms and the weighted sums of many parameters' gradients, in few calls.

A small term takes less time to copy than a call takes to make, so small ones are joined: dense
gradients side by side, and outer products of one shape as further examples.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .... import _torch_compat
from ...._ops.outer import raised
from ...._ops.staging import float64
from .terms import SMALL, Gradient, Weights

_SMALL_ON_CPU = 1 << 12  # elements
_LARGEST = 8 * SMALL  # of a stack


class Stack(NamedTuple):
    """The gradient of some parameters as one, and the form that each had."""

    params: list[Tensor]
    gradient: Gradient
    form: Hashable


def of(gradients: dict[Tensor, Gradient]) -> Iterator[Stack]:
    """It empties ``gradients``. Large ones stay alone, and in order."""
    found: list[tuple[Hashable, list[Tensor]]] = []
    growing: dict[Hashable, tuple[list[Tensor], int]] = {}
    for param, gradient in gradients.items():
        form, size = gradient.form()
        if form is None or size > (_SMALL_ON_CPU if param.is_cpu else SMALL):
            found.append((form, [param]))
            continue
        params, taken = growing.get(form, ([], 0))
        if not params or taken + size > _LARGEST:
            params, taken = [], 0
            found.append((form, params))
        params.append(param)
        growing[form] = params, taken + size
    return (Stack(params, _joined([*map(gradients.pop, params)]), form) for form, params in found)


def _joined(members: list[Gradient]) -> Gradient:
    first = members[0]
    if len(members) == 1:
        return first
    whole = Gradient(torch.Size([sum(each.shape.numel() for each in members)]), first.dtype)
    if first.dense is not None:
        whole.dense = torch.cat([each.dense_rows() for each in members], 1)
    else:
        columns = zip(*(each.outers[0].tensors() for each in members), strict=True)
        whole.outers = [first.outers[0].like(*map(torch.cat, columns))]
    return whole


def squares(stacks: Iterable[Stack], size: int) -> Tensor:
    """Each example's squared norm, raised where rounding could have lowered it much."""
    cache: dict[Any, Any] = {}
    found, norms, measured = [], [], defaultdict(list)  # squared norms above their errors
    for _, gradient, form in stacks:
        if gradient.dense is not None:
            norms.append(torch.linalg.vector_norm(gradient.dense_rows(), dim=1))
        elif form is None:
            found.append(torch.stack(gradient.squares(cache)))
        else:
            outer = gradient.outers[0]
            measured[form].append((outer, outer.measures(gradient.dtype, cache)))
    for alike in measured.values():
        outers, measures = zip(*alike, strict=True)
        found.append(torch.stack(outers[0].squares(torch.cat(measures))))
    if norms:
        exact = float64(torch.cat(norms)).square_()
        found.append(torch.stack([exact, torch.zeros_like(exact)]))
    return raised(*torch.cat(found, 1).view(2, -1, size).sum(1))


def add(
    stacks: list[Stack], into: Mapping[Tensor, Tensor], weights: Weights, is_first: bool
) -> None:
    """Add the weighted examples to the sums, or put them there. It frees each term that is done."""
    while stacks:
        params, gradient, _ = stacks.pop(0)
        totals = [into[param] for param in params]
        if len(totals) == 1:
            gradient.add_to(totals[0], weights, is_first)
            continue
        if gradient.dense is None:
            sums = gradient.outers[0].sums(weights, gradient.dtype).flatten()
        else:
            sums = weights.kept(gradient.dense).T @ weights.like(gradient.dense)
        combine = _torch_compat.foreach_copy_ if is_first else _torch_compat.foreach_add_
        combine(totals, list(_torch_compat.split_like(sums, totals)))
