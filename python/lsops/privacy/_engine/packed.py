"""A ``PackedSequence`` that is given to the model is packed anew within the recording.

So its rows are followed, and its padding is tested, like those of any padded input.
"""

from collections.abc import Callable
from typing import Any

from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from .._clipping import batches
from .._clipping.batches import Path
from .._clipping.one_pass.axes import MIXES, WHOLE, Axis, Lost, Owned
from .marks import Marked
from .padding import Padding


def opened(call: Callable[..., Any], arguments: Any) -> tuple[Callable[..., Any], tuple[Any], Any]:
    """A call that takes no packed sequence, with its arguments."""

    def repacking(given: dict[Path, Any]) -> Any:
        def fill(path: Path, old: Any) -> Any:
            if type(old) is not PackedSequence:
                return given[path]
            padded, lengths = given[path]
            return pack_padded_sequence(padded, lengths, True, old.sorted_indices is None)

        args, kwargs = batches.mapped(arguments, fill)
        return call(*args, **kwargs)

    leaves = batches.leaves(arguments).items()
    return repacking, ({p: _padded(v) if type(v) is PackedSequence else v for p, v in leaves},), {}


def _padded(packed: PackedSequence) -> tuple[Any, Any]:
    padded, lengths = pad_packed_sequence(packed, batch_first=True)
    if type(packed.data) is not Marked:
        return padded, lengths
    trace = packed.data.lsops_trace
    tag = trace.tags.get(packed.data)
    if type(tag) is Owned and tag.rows.packing and tag.rows.packing[1].equal(packed.batch_sizes):
        order = tag.rows.packing[0].examples
        order = order if packed.unsorted_indices is None else order[packed.unsorted_indices.cpu()]
        trace, tag = trace.member([trace.places[row] for row in order.tolist()]), Axis(0)
        trace.note_padding(Padding.of(lengths.tolist(), padded.shape[2:], is_left=False))
    elif tag != WHOLE and type(tag) is not Lost:
        tag = MIXES
    for tensor in padded, lengths:
        trace.mark(tensor, tag, packed.data.lsops_lineage)
    return padded, lengths
