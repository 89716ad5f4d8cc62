"""The functions that make owned rows, or find them by their places.

Each rule returns None where it does not serve the call.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import indexing
from ..axes import IN_ROWS, Axis, Lost, Owned, Owners, owners_of
from ..call import Call, results_of
from ..tags import CONSTANT
from ..tracking import functions
from .rows import (
    PLACES,
    as_examples,
    examples,
    is_count,
    is_uniform,
    rows_along,
    tag_for,
    target_of,
)

_UNEVEN = Lost(
    "moves values from one example into another's places; give each example as many true places "
    "in the mask as it has values, such as one token for each patch of its images"
)
POOLED = Lost(
    "adds up entries from all the examples, as a loss that balances experts does; leave that out, "
    "or count within each example"
)


class Pick(NamedTuple):
    """``places`` have ``rows``, and find some of ``into``, which lie along a tensor's ``dim``."""

    places: Tensor
    rows: Owners
    into: Owners
    dim: int


def _found(call: Call, mask: Tensor, places: tuple[Tensor, ...]) -> list[Owned] | None:
    """The tags of the places at which a mask is true, one for each of its axes."""
    tag = call.tag(mask)
    if type(tag) not in IN_ROWS or target_of(call, mask) is not None:
        return None
    dim, into = owners_of(mask, tag, call.size)
    rows = Owners(into.examples[places[dim].cpu()])
    return [Owned(Axis(0), rows, into if own == dim else None) for own in range(mask.ndim)]


def nonzero(call: Call, out: Any) -> Any:
    if len(call.tensors) > 1 or (call.name == "where" and isinstance(out, Tensor)):
        return None
    if not isinstance(out, Tensor):
        return _found(call, call.tensors[0], out)
    tags = _found(call, call.tensors[0], out.unbind(1)) or []
    found = (tag._replace(column=own) for own, tag in enumerate(tags) if tag.into is not None)
    return tags[0] if len(tags) == 1 else next(found, None)


def columns(call: Call, out: Any) -> Any:
    """Of what ``nonzero`` has returned."""
    source, index = call.tensors[0], call.argument(1, ("dim",))
    if len(call.tensors) > 1:
        return PLACES
    axis, rows, into, column = call.tag(source)
    tags = [Owned(axis, rows, into if own == column else None) for own in range(source.shape[1])]
    if call.name == "unbind" and index in (1, -1):
        return tags
    is_column = type(index) is tuple and len(index) == 2 and index[0] in (slice(None), ...)
    is_column = is_column and call.name == "__getitem__" and type(index[1]) is int
    return tags[index[1]] if is_column else PLACES


def sort(call: Call, out: Any) -> Any:
    source, order = call.tensors[0], results_of(out)[-1]
    given = rows_along(call, source, 0)
    if given is None or source.ndim != 1 or len(call.tensors) > 1:
        return None
    rows, into = Owners(given.examples[order.cpu()], 0, given.is_ragged), target_of(call, source)
    if into is None:
        rows.keys = source.detach()[order].cpu()
    elif into.is_same(rows):  # the inverse of an order
        rows = into
    places = Owned(Axis(0), rows, given)
    return places if call.name == "argsort" else [tag_for(Axis(0), rows, into), places]


def divide(call: Call, out: Any) -> Any:
    """From a place among the tokens' choices, that of the token or the number of its choice."""
    source, count = call.tensors[0], call.argument(1, ("other",))
    into = target_of(call, source)
    if into is None or type(count) is not int or count < 1 or out.is_floating_point():
        return None
    if call.is_in_place or not into.inner or into.inner % count:
        return None
    axis, rows, *_ = call.tag(source)
    if "div" not in call.name:
        return tag_for(axis, rows)
    return Owned(axis, rows, Owners(into.examples[::count], into.inner // count, is_ragged=False))


def last_example(call: Call, out: Any) -> Any:
    """For ``batch.max()`` or ``batch[-1]``, from which a model of graphs has the batch's size."""
    into = target_of(call, call.tensors[0])
    is_size = into is not None and into.inner == 1 and isinstance(out, Tensor) and not out.ndim
    return CONSTANT if is_size and len(call.tensors) == 1 and int(out) == call.size - 1 else None


def bincount(call: Call, out: Any) -> Any:
    """How often each row is found, as the nodes of each graph or the edges of each node."""
    into = target_of(call, call.tensors[0])
    is_plain = all(target_of(call, weights) is None for weights in call.tensors[1:])
    rows = [rows_along(call, tensor, 0) for tensor in call.tensors]
    if into is None or len(out) != len(into) or not is_plain or None in rows:
        return None
    return tag_for(Axis(0), into) if rows[0].is_same(rows[-1]) else None  # type: ignore[union-attr, arg-type]


def _indexed(call: Call, source: Tensor, index: Any) -> tuple[Pick, Axis, int] | None:
    """For an index with places or a mask. Also the rows' axis in the result, and that's axes."""
    items, tags = list[Any](), dict[int, Any]()
    for item in indexing.items_of(source, index):
        if not isinstance(item, Tensor) or not call.tag(item):
            if isinstance(item, Tensor) and (item.ndim or indexing.is_mask(item)):
                return None
            items.append(item)
        elif indexing.is_mask(item):
            places = item.nonzero(as_tuple=True)
            tags.update(zip(map(id, places), _found(call, item, places) or (), strict=False))
            items += places
        else:
            tags[id(item)] = call.tag(item)
            items.append(item)
    axes = [item for item in items if item is not None]
    finding = [
        (d, t) for d, t in enumerate(axes) if getattr(tags.get(id(t)), "into", None) is not None
    ]
    tensors = [item for item in items if isinstance(item, Tensor) and item.ndim]
    if len(finding) != 1 or not all(type(tags.get(id(each))) in IN_ROWS for each in tensors):
        return None
    found = as_examples(Call(None, "", (), {}, tensors, tags, call.size, call.suspect))
    if found is None:
        return None
    (each, rows), (dim, places) = found, finding[0]
    axis, ndim = indexing.picked(each, source.detach(), tuple(items))
    if not isinstance(axis, Axis):
        return None
    rows = owners_of(places, Owned(each.tag(places), rows), call.size)[1]
    return Pick(places, rows, tags[id(places)].into, dim), Axis(axis.dim), ndim


def _has_rows(call: Call, tensor: Tensor, pick: Pick) -> bool:
    """Whether the places may read a tensor, or write to it."""
    if not call.tag(tensor):
        return tensor.shape[pick.dim] == len(pick.into) and is_uniform(tensor, pick.dim)
    rows = rows_along(call, tensor, pick.dim)
    return rows is not None and rows.is_same(pick.into)


def _read(call: Call, source: Tensor, pick: Pick, axis: Axis) -> Any:
    """The tag of what has been picked, which may itself be places."""
    if _has_rows(call, source, pick):
        return tag_for(axis, pick.rows, target_of(call, source))
    if source.ndim == 1 and is_count(call, source, pick.into):
        return Owned(axis, pick.rows, pick.into)
    if call.tag(source) or source.shape[pick.dim] != len(pick.into):
        return None
    is_owners = (source.movedim(pick.dim, -1) == pick.into.examples.to(source.device)).all()
    return Owned(axis, pick.rows, examples(call.size)) if is_owners else None


def get_item(call: Call, out: Any) -> Any:
    source, index = call.args if call.name == "__getitem__" else call.tensors[:2]
    if type(index) is int and index == -1:
        return last_example(call, out)
    is_broadcast = call.name == "masked_select" and source.shape != index.shape
    found = None if len(call.tensors) < 2 or is_broadcast else _indexed(call, source, index)
    return found and _read(call, source, *found[:2])


def _along(call: Call, is_full: bool) -> Pick | None:
    """For the arguments ``input, dim, index``. A full index has all the axes of the input."""
    index = call.argument(2, ("index",))
    dim, into = call.argument(1, ("dim",)) % max(call.tensors[0].ndim, 1), target_of(call, index)
    rows = None if into is None else rows_along(call, index, dim if is_full else 0)
    return None if into is None or rows is None else Pick(index, rows, into, dim)


def select(call: Call, out: Any) -> Any:
    """``index_select`` and ``gather``"""
    pick = _along(call, call.name == "gather") if len(call.tensors) == 2 else None
    return pick and _read(call, call.tensors[0], pick, Axis(pick.dim))


def repeat_interleave(call: Call, out: Any) -> Any:
    source, counts = call.tensors[0], call.tensors[-1]
    dim, into = (call.argument(2, ("dim",)) or 0) % out.ndim, rows_along(call, counts, 0)
    if into is None or target_of(call, counts) is not None or source.ndim != out.ndim:
        return None
    if call.argument(1, ("repeats",), counts) is not counts or source.shape[dim] != len(into):
        return None
    pick = Pick(counts, Owners(into.examples.repeat_interleave(counts.cpu())), into, dim)
    if len(call.tensors) == 1:
        return Owned(Axis(0), pick.rows, into)
    return _read(call, source, pick, Axis(dim))


def _write(call: Call, pick: Pick, value: Any, dim: int, replaces: bool) -> Any:
    """The first operand's tag, once a value with its rows along ``dim`` is at the places.

    Args:
        replaces: Nothing of a row that is written to stays.
    """
    target, count = call.tensors[0], len(pick.into)
    is_new = replaces and not call.tag(target) and target.shape[pick.dim] == count
    is_new = is_new and pick.places.numel() == count == len(pick.places.unique())
    if is_new and target.ndim == 1 and is_count(call, value, pick.rows):
        return Owned(Axis(0), pick.into, pick.rows)  # the inverse of an order
    if target_of(call, target) is not None or target_of(call, value) is not None:
        return None
    if not isinstance(value, Tensor) or not call.tag(value):
        is_own = not isinstance(value, Tensor) or dim < 0 or is_uniform(value, dim)
    else:
        rows = rows_along(call, value, dim) if dim >= 0 else None
        is_own = rows is not None and rows.is_same(pick.rows)
    if not (is_own and (is_new or _has_rows(call, target, pick))):
        return None
    return tag_for(Axis(pick.dim), pick.into) if not call.tag(target) else call.tag(target)


def scatter(call: Call, out: Any) -> Any:
    """``index_add``, ``scatter`` and their kin."""
    name, value = call.name.strip("_"), call.argument(3, ("source", "src", "tensor", "value"))
    pick = _along(call, "scatter" in name)
    if pick is None and "add" in name and out.ndim == 1 and not call.tag(call.tensors[0]):
        return POOLED
    if pick is None or len(call.tensors) > 2 + isinstance(value, Tensor):
        return None
    is_plain = name == "scatter" and out.ndim == 1 and "reduce" not in call.kwargs
    dim = pick.dim if getattr(value, "ndim", 0) else -1
    return _write(call, pick, value, dim, is_plain or name == "index_copy")


def set_item(call: Call, out: Any) -> Any:
    """Also ``index_put``."""
    target, index = call.tensors[0], call.argument(1, ("indices",))
    value, adds = call.argument(2, ("values",)), call.argument(3, ("accumulate",))
    found = _indexed(call, target, index) if len(call.tensors) > 1 else None
    if found is None:
        return None
    pick, axis, ndim = found
    dim = axis.dim - ndim + getattr(value, "ndim", 0)
    return _write(call, pick, value, dim, index is pick.places and not adds)


def masked_scatter(call: Call, out: Any) -> Any:
    """Each example must have as many places in the mask as it has values in the source."""
    target, mask, source = call.tensors[0], call.argument(1, ("mask",)), call.tensors[-1]
    axis, given = functions.aligned(call, [target, mask]), rows_along(call, source, 0)
    if axis is None or given is None or target_of(call, source) is not None:
        return _UNEVEN
    is_first = axis.dim == -out.ndim and len(out) == axis.inner * call.size
    if not is_first or Owned in (type(call.tag(target)), type(call.tag(mask))):
        return _UNEVEN
    places = mask.expand(out.shape).reshape(call.size, -1).sum(1).cpu()
    values = given.examples.bincount(minlength=call.size) * source.shape[1:].numel()
    is_in_order = bool((given.examples.diff() >= 0).all())
    return Axis(0, axis.inner) if is_in_order and torch.equal(places, values) else _UNEVEN


def join(call: Call, out: Any) -> Any:
    """``cat`` along the rows."""
    dim = call.argument(1, ("dim", "axis"), 0) % out.ndim
    tags = [tag for tag in call.tags.values() if type(tag) is Owned]
    if "out" in call.kwargs or not any(tag.axis.dim == dim for tag in tags):
        return None
    found, into = [], tags[0].into
    for tensor in call.tensors:
        rows, target = rows_along(call, tensor, dim), target_of(call, tensor)
        if into is not None and dim == out.ndim - 1 and is_count(call, tensor, into):
            rows, target = into, into  # an edge from each node to itself
        if rows is None or (target is None) != (into is None):
            return None
        if into is not None and target is not None and not into.is_same(target):
            return None
        found.append(rows)
    keys = [rows.keys for rows in found if rows.keys is not None]
    joined = Owners(torch.cat([rows.examples for rows in found]))
    joined.keys = torch.cat(keys) if len(keys) == len(found) else None
    return Owned(Axis(dim), joined, into)
