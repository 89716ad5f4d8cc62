"""Reads and makes the tags of owned rows, and puts a call on them to the ordinary rules."""

import itertools
from typing import Any

import torch
from torch import Tensor

from .. import indexing
from ..axes import IN_ROWS, MIXES, TOTAL, Axis, Lost, Owned, Owners, owners_of
from ..call import Call, results_of
from ..tags import CONSTANT
from ..tracking.table import CASTS, rule_for

PLACES = Lost(
    "computes with places in the batch, which depend on the other examples, as an expert's "
    "capacity does; use them only as indices, and count within each example"
)
_MEAN = Lost(
    "divides by the batch's count of picked rows, so one example changes every other's gradient; "
    "keep reduction='none', and average within each example"
)
BY_PLACE = Lost(
    "pairs picked rows with a constant by their place, which depends on the other examples; "
    "apply the constant before the rows are picked"
)
_CAPACITY = Lost(
    "cuts the joined rows of several examples by their place, as an expert's capacity or a shift "
    "along joined sequences does; keep all the rows, or pad, and cut within each example"
)
LIKE = {f"{kind}_like" for kind in ("zeros", "ones", "empty", "full", "rand", "randn")}
_MOVES = {*CASTS, "repeat", "tile", "flip", "stack", "cat", "pin_memory"}


def rows_along(call: Call, tensor: Any, dim: int) -> Owners | None:
    """The owners of a tensor's rows, if they lie along this axis."""
    tag = call.tag(tensor)
    if type(tag) not in IN_ROWS or not tensor.ndim:
        return None
    if type(tag) is Owned and len(tag.rows) == 1:  # all of it is one example's
        tag = tag._replace(axis=Axis(dim % tensor.ndim))
    found, rows = owners_of(tensor, tag, call.size)
    return rows if found == dim % tensor.ndim else None


def target_of(call: Call, tensor: Any) -> Owners | None:
    """The rows among which a tensor's values are places."""
    tag = call.tag(tensor)
    return tag.into if type(tag) is Owned else None


def examples(size: int) -> Owners:
    """One row for each."""
    return Owners(torch.arange(size, device="cpu"), 1, is_ragged=False)


def is_uniform(tensor: Tensor, dim: int) -> bool:
    if tensor.shape[dim] < 2 or not tensor.stride(dim):
        return True
    return bool((tensor == tensor.narrow(dim, 0, 1)).all())


def is_count(call: Call, tensor: Any, rows: Owners) -> bool:
    """Whether it is a constant that numbers the rows along its last axis."""
    if not isinstance(tensor, Tensor) or tensor.is_floating_point() or call.tag(tensor):
        return False
    numbers = torch.arange(len(rows), device=tensor.device)
    return tensor.shape[-1:] == numbers.shape and bool((tensor == numbers).all())


def tag_for(axis: Axis, rows: Owners, into: Owners | None = None) -> Axis | Owned:
    if rows.inner and into is None:
        return Axis(axis.dim, axis.inner * rows.inner)
    return Owned(axis if len(rows) > 1 else Axis(axis.dim), rows, into)


def as_axis(tensor: Tensor, tag: Any, size: int) -> Axis | None:
    """The plain tag of rows that happen to be equally many for each example, and in order."""
    if type(tag) is not Owned or tag.into is not None or tag.rows.piece:
        return tag if type(tag) is Axis else None
    dim, rows = owners_of(tensor, tag, size)
    axis = Axis(dim, len(rows) // size)
    is_even = axis.inner and not len(rows) % size
    return axis if is_even and rows.is_same(owners_of(tensor, axis, size)[1]) else None


def joined(call: Call, out: Any) -> Axis | Owned | None:
    """The tag from ``cat`` or ``stack`` of pieces, or of tensors that are each one example's."""
    if call.name not in ("stack", "cat", "concat", "concatenate") or "out" in call.kwargs:
        return None
    dim, is_stack, found = call.argument(1, ("dim", "axis"), 0) % out.ndim, call.name == "stack", []
    for tensor in call.tensors:
        tag, length = call.tag(tensor), 1 if is_stack else tensor.numel() and tensor.shape[dim]
        rows = getattr(tag, "only", None)
        if type(tag) is Owned and tag.rows.piece:
            rows = tag.rows if is_stack else rows_along(call, tensor, dim)
        if rows is None or len(rows) not in (1, length):
            return None
        found.append(rows.examples.expand(length))
    tag = Owned(Axis(dim), Owners(torch.cat(found)))
    return as_axis(out, tag, call.size) or tag


def regular(call: Call) -> Call | None:
    """The call with ``as_axis`` for all its owned rows, if they allow it."""
    tags = dict(call.tags)
    for tensor in call.tensors:
        if type(tag := call.tag(tensor)) is Owned:
            tags[id(tensor)] = as_axis(tensor, tag, call.size)
    return None if None in tags.values() else call.retagged(tags, call.size)


def as_examples(call: Call) -> tuple[Call, Owners] | None:
    """The call as if each row were an example, if all its operands have the same rows."""
    tags = dict(call.tags)
    given = [(t, tags[id(t)]) for t in call.tensors if type(tags.get(id(t))) in IN_ROWS]
    if any(type(tag) is Owned and tag.rows.piece for _, tag in given):
        return None
    first = given[0][1]
    if all(type(tag) is Owned and tag.rows.is_same(first.rows) for _, tag in given):
        found = [(tag.axis, tag.rows) for _, tag in given]
    else:
        each = (owners_of(tensor, tag, call.size) for tensor, tag in given)
        found = [(Axis(dim), rows) for dim, rows in each]
        if not all(rows.is_same(found[0][1]) for _, rows in found):
            return None
    tags.update((id(tensor), axis) for (tensor, _), (axis, _) in zip(given, found, strict=True))
    return call.retagged(tags, max(len(found[0][1]), 2)), found[0][1]


def row_by_row(call: Call, out: Any) -> Any:
    """The tag of a function that treats each row on its own."""
    found, rule = as_examples(call), rule_for(call.func)
    if found is None:
        return MIXES
    each, rows = found
    if call.name in LIKE and len(call.tensors) == 1:
        return tag_for(each.tag(call.tensors[0]), rows) if rows.is_ragged else CONSTANT
    into = _passed_on(call, out)
    if isinstance(into, Lost):
        return into
    is_sum = call.name in ("sum", "nansum") or call.kwargs.get("reduction") == "sum"
    if call.kwargs.get("reduction") == "mean" and not out.ndim:
        return _MEAN
    if call.name == "__getitem__" and _has_limit(each, len(rows)):
        return _CAPACITY
    if call.name == "__setitem__":
        return lifted(each, out, indexing.written(each)[0], rows)
    is_blind = len(rows) < 2 and rule in (indexing.view, indexing.get_item)  # strides say nothing
    tag = MIXES if is_blind and len(call.tensors) == 1 else rule(each, out)
    if tag is MIXES and len(rows) < 2:
        tag = [_among_few(result, len(rows)) for result in results_of(out)]
    if tag is TOTAL and not is_sum:
        return _MEAN
    return lifted(each, out, tag, rows, into)


def _has_limit(each: Call, count: int) -> bool:
    """Whether a slice keeps only so many rows, even if there happen to be no more."""
    source, index = each.args
    axis = each.axis(source)
    items = [item for item in indexing.items_of(source, index) if item is not None]
    item = items[axis.dim] if axis and axis.dim < len(items) else None
    return type(item) is slice and item != slice(None) and source.shape[axis.dim] == count  # type: ignore[union-attr]


def _among_few(result: Tensor, count: int) -> Axis | Lost:
    """One example has all of the result, or it is empty. So any axis will do."""
    if count in result.shape:
        return Axis(result.shape.index(count))
    return Axis(0) if count and result.ndim else MIXES


def _passed_on(call: Call, out: Any) -> Owners | Lost | None:
    """Among which rows the result's values are places."""
    targets = [target_of(call, tensor) for tensor in call.tensors]
    if all(target is None for target in targets):
        return None
    first, rule = targets[0], rule_for(call.func)
    is_moved = call.name in _MOVES or rule in (indexing.view, indexing.get_item)
    is_compared = call.name.strip("_") in ("eq", "ne") and len(targets) == 2
    if first is None or not all(each is not None and each.is_same(first) for each in targets):
        return PLACES
    if is_compared and not call.is_in_place:
        return None
    is_index = all(each.dtype in (torch.int32, torch.int64) for each in results_of(out))
    is_picked = rule is indexing.get_item and len(targets) > 1
    return first if is_moved and is_index and not is_picked else PLACES


def lifted(each: Call, out: Any, tag: Any, rows: Owners, into: Owners | None = None) -> Any:
    """A result's tag, from that which it has with the rows as examples."""
    if type(tag) is list:
        return [lifted(each, out, own, rows, into) for own in tag]
    if type(tag) is Lost or tag is None:
        return tag
    if _pairs_by_place(each, out, len(rows)):
        return BY_PLACE
    return tag_for(tag, rows, into) if type(tag) is Axis else tag


def _pairs_by_place(each: Call, out: Any, count: int) -> bool:
    """Whether a constant has a value for each row, as a rule that would take it so shows."""
    rule, may_be_longer = rule_for(each.func), each.name.startswith(("gather", "scatter"))
    axes = {(t.shape[axis.dim], axis.inner) for t in each.tensors if (axis := each.axis(t))}
    others = [tensor for tensor in each.tensors if count > 1 and not each.tag(tensor)]
    for tensor, (extent, inner) in itertools.product(others, axes):
        for dim, length in enumerate(tensor.shape):
            if tensor.stride(dim) and (length == extent or (may_be_longer and length > extent)):
                assumed = each.assuming(tensor, Axis(dim, inner))
                is_paired = each.name == "__setitem__" or type(rule(assumed, out)) is not Lost
                if is_paired and not is_uniform(tensor, dim):
                    return True
    return False
