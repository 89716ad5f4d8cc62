"""Rows that are cut from the batch by their places, as for a list of images or to save memory.

Where a cut falls depends on the other examples. So all the pieces must go through the same calls,
with no other operands than pieces, and then be put back in their order.
"""

import dataclasses
from typing import Any

from ..axes import MIXES, Axis, Lost, Owned, Owners
from ..call import Call, swapped
from ..tracking.table import CASTS
from .rows import joined, row_by_row, rows_along, target_of

CUT = Lost(MIXES.reason, "a cut along the examples")
_PADDED = Lost(
    "uses rows that are both laid end to end and padded to the batch's largest; pad them all to "
    "one size, or give each example one padded row"
)


def cut(call: Call, out: Any) -> Any:
    """``unbind``, ``split`` and their kin."""
    source, is_unbind = call.tensors[0], call.name == "unbind"
    rows = rows_along(call, source, 0) if target_of(call, source) is None else None
    dim = call.argument(1 if is_unbind else 2, ("dim",), 0) % source.ndim
    if rows is None or dim or len(out) < 2 or not out[0].ndim or len(call.tensors) > 1:
        return None
    shares, calls = rows.examples.split([1 if is_unbind else len(each) for each in out]), object()
    return [
        Owned(Axis(0), Owners(own, 0, rows.is_ragged, ((place, len(out)), calls)))
        for place, own in enumerate(shares)
    ]


def follow(call: Call, out: Any) -> Any:
    """The tag from a call of which an operand is a piece."""
    tags = list(map(call.tag, call.tensors))
    found = [tag.rows.piece for tag in tags if type(tag) is Owned and tag.rows.piece]
    if any(type(tag) is Owned and tag.rows.piece and tag.rows.shapes for tag in tags):
        return tags[0] if call.name in CASTS and len(tags) == 1 else _PADDED
    if len(found) < len(tags) or call.is_in_place or "out" in call.kwargs:
        return CUT
    places, calls = zip(*found, strict=True)
    if len(set(places)) > 1:
        is_in_order = list(places) == [(place, len(places)) for place in range(len(places))]
        is_alike = all(each == calls[0] for each in calls)
        return (is_in_order and is_alike and joined(call, out)) or CUT
    plain = {
        key: tag._replace(rows=dataclasses.replace(tag.rows, piece=None))
        for key, tag in call.tags.items()
    }
    tag = row_by_row(call.retagged(plain, call.size), out)
    tag = tag[0] if type(tag) is list and len(tag) == 1 else tag
    if type(tag) is not Owned:
        return CUT
    known = dict(zip(map(id, call.tensors), calls, strict=True))
    arguments = [swapped(each, known) for each in (*call.args, *call.kwargs.values())]
    piece = places[0], (call.func, arguments, list(call.kwargs))
    return tag._replace(rows=dataclasses.replace(tag.rows, piece=piece))
