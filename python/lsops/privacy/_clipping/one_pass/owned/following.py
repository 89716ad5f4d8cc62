"""Which rule a call on owned rows gets."""

import dataclasses
from collections.abc import Callable
from typing import Any

from ..axes import Axis, Lost, Owned, Total
from ..call import Call
from ..tracking.table import key_of
from ..tracking.totals import OVER_THE_BATCH
from . import pieces, places, segments
from .rows import BY_PLACE, regular, row_by_row

_Rule = Callable[[Call, Any], Any]
GROUPED = ("grouped_mm", "transformers.grouped_mm_fallback")


def _table(*entries: tuple[str, _Rule]) -> dict[str, _Rule]:
    return {name: rule for names, rule in entries for name in names.split()}


_BY_PLACES = _table(
    ("nonzero argwhere where", places.nonzero),
    ("sort argsort", places.sort),
    ("floordiv floor_divide div mod remainder", places.divide),
    ("bincount", places.bincount),
    ("histc", lambda call, out: places.POOLED),
    ("max", places.last_example),
    ("getitem masked_select", places.get_item),
    ("index_select gather", places.select),
    ("repeat_interleave", places.repeat_interleave),
    ("index_add index_copy index_fill index_reduce", places.scatter),
    ("scatter scatter_add scatter_reduce", places.scatter),
    ("setitem index_put", places.set_item),
    ("masked_scatter", places.masked_scatter),
    ("unbind split split_with_sizes tensor_split chunk", pieces.cut),
    ("cat concat concatenate", places.join),
    ("pack_padded_sequence", segments.pack),
)
_BY_COUNTS = _table(
    (" ".join(GROUPED), segments.grouped),
    ("split split_with_sizes", segments.split),
    ("diff sub subtract", segments.lengths),
    ("segment_reduce", segments.reduced),
    ("bag_of", segments.bags),
    ("pad_packed_sequence", segments.unpack),
    ("getitem", segments.first_batch_size),
    ("ctc_loss", segments.ctc_loss),
    ("flash_attn._flash_attn_varlen_forward", segments.attention),
)


def made(call: Call, out: Any, kinds: set[type]) -> Any:
    """The tag from a function that makes or moves owned rows, or None for any other call."""
    name = key_of(call.func)
    found = _BY_COUNTS[name](call, out) if name in _BY_COUNTS else None
    if found is None and name in _BY_PLACES and kinds.isdisjoint((Lost, Total)):
        return _BY_PLACES[name](call, out)
    return found


def follow(call: Call, out: Any, kinds: set[type]) -> Any:
    """The tag from a call with owned rows. It is another call if they are all in plain order."""
    if any(type(tag) is Owned and tag.rows.piece for tag in call.tags.values()):
        return pieces.follow(call, out)
    if any(type(tag) is Owned and tag.column is not None for tag in call.tags.values()):
        return places.columns(call, out)
    if (found := made(call, out, kinds)) is not None:
        return found
    if Lost in kinds:
        return next(tag for tag in call.tags.values() if type(tag) is Lost)
    if Total in kinds:
        return OVER_THE_BATCH
    if Axis in kinds and (plain := regular(call)):
        return plain
    found = row_by_row(call, out)
    if type(found) is Lost and (starts := segments.starts_in(call)) is not None:
        return dataclasses.replace(found, starts=starts)
    tags = found if type(found) is list else [found]
    is_lost = any(type(tag) is Lost and tag is not BY_PLACE for tag in tags)
    return (is_lost and regular(call)) or found
