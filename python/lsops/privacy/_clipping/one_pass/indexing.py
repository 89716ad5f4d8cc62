"""Where the examples are after a view or an index, and after a write through one."""

import numbers
from typing import Any

import torch
from torch import Tensor

from .... import _torch_compat
from .axes import MIXES, Axis, Lost, locate
from .call import Call

_SELECTS = Lost(
    "mixes or reorders the examples of the batch, since a mask picks entries from all their rows; "
    "keep the shape, with torch.where or masked_fill"
)


def _through(call: Call, source: Tensor, axis: Axis, function: Any) -> list[Axis | Lost]:
    """Apply a view to a tensor without memory, and read the answer from the strides."""
    model = torch.empty(source.shape, dtype=source.dtype, device="meta")
    views, step = function(model), axis.inner * model.stride(axis.dim)
    return [
        (view.itemsize == model.itemsize and locate(view, _offset(view), step, call.size)) or MIXES
        for view in ([views] if isinstance(views, Tensor) else views)
    ]


def _in_memory(source: Tensor, axis: Axis, view: Tensor, size: int) -> Axis | None:
    """The quicker way, where the source's own strides keep the examples apart."""
    base, step = _torch_compat.base_of(view), axis.inner * source.stride(axis.dim)
    is_view = base is not None and (base is source or base is _torch_compat.base_of(source))
    if is_view and view.dtype is source.dtype and locate(source, 0, step, size) == axis:
        offset = int(view.storage_offset() - source.storage_offset())
        return locate(view, offset, step, size) if view.numel() else None
    return None


def _offset(view: Tensor) -> int:
    return int(view.storage_offset()) if view.numel() else 0  # an empty slice may start anywhere


def view(call: Call, out: Any) -> list[Axis | Lost] | Lost:
    source, axis = call.tensors[0], call.axis(call.tensors[0])
    if axis is None or any(map(call.axis, call.tensors[1:])):
        return MIXES
    if call.name == "unsqueeze_":
        return [Axis(axis.dim + (call.argument(1, ("dim",)) % out.ndim <= axis.dim), axis.inner)]
    if call.is_in_place:  # the shape that it had is gone
        return Lost("changes a tensor's shape in place; use the function without the underscore")
    if type(out) is Tensor and (found := _in_memory(source, axis, out, call.size)):
        return [found]
    return _through(call, source, axis, lambda model: call.run({id(source): model}))


def items_of(source: Tensor, index: Any) -> list[Any]:
    """An index as a list, with the ellipsis written out."""
    is_sequence = isinstance(index, tuple) or (
        isinstance(index, list)  # torch reads a short list as a tuple, unless it is all numbers
        and len(index) < 32
        and not all(isinstance(item, numbers.Number) for item in index)
    )
    items = list(index) if is_sequence else [index]
    items = [torch.tensor(item) if isinstance(item, (list, range)) else item for item in items]
    items = [item if _is_basic(item) else torch.as_tensor(item) for item in items]
    used = sum(_width(item) for item in items if item is not ...)
    rest = [slice(None)] * (source.ndim - used)
    return [part for item in items for part in (rest if item is ... else [item])]


def _is_basic(item: Any) -> bool:
    return item is None or item is ... or isinstance(item, slice) or type(item) is int


def is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8)


def _width(item: Any) -> int:
    return 0 if item is None else item.ndim if is_mask(item) else 1


def counting(rows: Tensor, length: int) -> Axis | None:
    """The axis along which a constant index counts up to ``length``, as ``arange`` does."""
    for dim, size in enumerate(rows.shape):
        if size and length and not size % length and not is_mask(rows):
            numbers = torch.arange(size, device=rows.device) // (size // length)
            if (rows.movedim(dim, -1) == numbers).all():
                return Axis(dim, size // length)
    return None


def picked(call: Call, source: Tensor, index: Any) -> tuple[Axis | Lost | None, int]:
    """The examples' axis in ``source[index]``, and how many axes that has."""
    basic: list[Any] = []
    picks: dict[int, Tensor] = {}  # the index tensors, by their axis after the slicing
    for item in items_of(source, index):
        is_tensor = isinstance(item, Tensor)
        if is_mask(item) and (not item.ndim or call.axis(item)):
            return _SELECTS, 0
        if is_tensor and item.ndim:
            for _ in range(_width(item)):  # a mask stands for one list of places for each axis
                place = sum(not isinstance(each, int) for each in basic)
                picks[place] = item.flatten() if is_mask(item) else item
                basic.append(slice(None))
        else:
            basic.append(0 if is_tensor else item)
    sliced = torch.empty(source.shape, device="meta")[tuple(basic)]
    axis: Axis | Lost | None = call.axis(source)
    if isinstance(axis, Axis):
        (axis,) = _through(call, source, axis, lambda model: model[tuple(basic)])
    if not picks or isinstance(axis, Lost):
        return axis, sliced.ndim

    depth = max(item.ndim for item in picks.values())
    start = min(picks) if max(picks) - min(picks) < len(picks) else 0
    ndim = sliced.ndim - len(picks) + depth
    found = {(own, item.ndim) for item in picks.values() if (own := call.axis(item))}
    if axis is not None and axis.dim not in picks:
        dim = axis.dim - sum(other < axis.dim for other in picks)
        return MIXES if found else Axis(dim + depth * (dim >= start), axis.inner), ndim
    if axis is not None:
        rows = picks[axis.dim]
        count = None if call.tag(rows) else counting(rows, sliced.shape[axis.dim])
        if count is None:
            return MIXES, ndim
        found.add((Axis(count.dim, count.inner * axis.inner), rows.ndim))
    places = {Axis(start + depth - rank + own.dim, own.inner) for own, rank in found}
    return (MIXES if len(places) > 1 else places.pop() if places else None), ndim


def get_item(call: Call, out: Any) -> Any:
    source, index = call.args
    if all(map(_is_basic, index if isinstance(index, tuple) else [index])):
        return view(call, out)
    return picked(call, source, index)[0] or MIXES


def written(call: Call) -> tuple[Axis | Lost, Axis | None]:
    """For ``target[index] = value``: the target's axis after it, and the value's from the end."""
    target, index, value = call.args
    own, given = call.axis(target), call.axis(value) if isinstance(value, Tensor) else None
    if is_mask(index):
        mask = call.axis(index)
        is_row = not isinstance(value, Tensor) or value.ndim <= target.ndim - index.ndim
        if mask:
            return mask if is_row and given is None and own in (None, mask) else MIXES, None
        if own and own.dim < index.ndim and is_row and given is None:  # as masked_fill does
            return own, None
    if own is None and given is None:  # as in zeros[arange(size), labels] = 1
        own = Axis(0) if target.shape[:1] == (call.size,) else None
    elif own is None:  # try each axis of a buffer that is being filled
        fits = (dim for dim, length in enumerate(target.shape) if length % call.size == 0)
        for dim in fits:
            candidate = Axis(dim, given.inner)  # type: ignore[union-attr]
            if isinstance(written(call.assuming(target, candidate))[0], Axis):
                own = candidate
                break
    if own is None:
        return MIXES, None
    place, ndim = picked(call.assuming(target, own), target, index)
    if not isinstance(place, Axis):
        return MIXES, None
    from_end = Axis(place.dim - ndim, place.inner)
    if given is not None and Axis(given.dim - value.ndim, given.inner) != from_end:
        return MIXES, None
    return own, from_end
