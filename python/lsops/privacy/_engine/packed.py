"""A ``PackedSequence`` that is given to the model is packed anew within the recording.

So its rows are followed, and its padding is tested, like those of any padded input.
"""

from collections.abc import Callable
from typing import Any

from .._clipping import batches
from .._clipping.one_pass.axes import MIXES, WHOLE, Axis, Lost, Owned
from .marks import Marked
from .padding import Padding


def opened(call: Callable[..., Any], arguments: Any) -> tuple[Callable[..., Any], Any, Any]:
    """A call that takes no packed sequence, with its arguments."""

    def repacking(*given: Any) -> Any:
        args, kwargs = batches.mapped(given, lambda path, leaf: leaf)
        return call(*args, **kwargs)

    return repacking, batches.mapped(arguments, _unpacked), {}


def _unpacked(path: batches.Path, packed: Any) -> Any:
    found = batches.unpacked(path, packed)
    if found is packed or type(packed.data) is not Marked:
        return found
    trace = packed.data.lsops_trace
    tag = trace.tags.get(packed.data)
    if type(tag) is Owned and tag.rows.packing and tag.rows.packing[1].equal(packed.batch_sizes):
        order = tag.rows.packing[0].examples
        order = order if packed.unsorted_indices is None else order[packed.unsorted_indices.cpu()]
        trace, tag = trace.member([trace.places[row] for row in order.tolist()]), Axis(0)
        trace.note_padding(Padding.of(found.lengths.tolist(), found.padded.shape[2:], False))
    elif tag != WHOLE and type(tag) is not Lost:
        tag = MIXES
    for tensor in found:
        trace.mark(tensor, tag, packed.data.lsops_lineage)
    return found
