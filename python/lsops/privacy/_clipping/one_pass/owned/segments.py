"""The functions that are told where runs of rows end, by numbers that count over the whole batch.

Those have no owner. So each rule checks by their values that every row is treated as its own
example's data say, and returns None otherwise.
"""

from typing import Any

import torch
from torch import Tensor

from ..axes import UNKNOWN, WHOLE, Axis, Lost, Owned, Owners
from ..call import Call
from ..tags import CONSTANT
from ..tracking.table import rule_for
from .rows import examples, rows_along, tag_for, target_of

BATCH_SIZES = Lost(
    "counts the sequences of the batch that reach each step; use each sequence's own length, and "
    "torch's own recurrent layers",
    "a packed sequence's batch_sizes",
)
NOT_SORTED = Lost(
    "is given runs of rows that do not follow from each token's own choice of an expert; sort the "
    "tokens by their experts, and drop none for a capacity"
)
_ACROSS = Lost(
    "is given bags that do not each lie within one example; give it ids with a row for each "
    "example, or have collate_fn make the offsets",
    "embedding_bag",
)


def _plain_rows(call: Call, tensor: Tensor, dim: int = 0) -> Owners | None:
    return rows_along(call, tensor, dim) if target_of(call, tensor) is None else None


def runs(ends: Tensor, count: int) -> Tensor:
    """The run that each of so many rows is in."""
    return torch.searchsorted(ends.cpu().long(), torch.arange(count, device="cpu"), right=True)


def _are_examples(rows: Owners | None, ends: Tensor, size: int) -> bool:
    if rows is None or ends.shape != (size,) or (ends.diff() < 0).any():
        return False
    return torch.equal(runs(ends, len(rows)), rows.examples)


def experts_of(call: Call) -> Tensor | None:
    """For a grouped product, each row's matrix, if the rows were sorted by just that number."""
    if len(call.tensors) != 3:
        return None
    x, weight, ends = call.tensors
    if (x.ndim, weight.ndim) != (2, 3) or call.argument(2, ("offs",)) is not ends:
        return None
    experts = runs(ends, len(x))
    if (ends.diff() < 0).any() or (experts >= len(weight)).any():
        return None
    rows = None if call.size < 2 else _plain_rows(call, x)
    is_own = rows is not None and rows.keys is not None and bool((rows.keys == experts).all())
    return experts if (is_own and call.tag(ends)) or call.tag(x) == WHOLE else None


def grouped(call: Call, out: Any) -> Any:
    is_sound = experts_of(call) is not None and not call.tag(call.tensors[1])
    return tag_for(Axis(0), _plain_rows(call, call.tensors[0])) if is_sound else None  # type: ignore[arg-type]


def split(call: Call, out: Any) -> Any:
    """Sorted rows, cut into one run for each expert."""
    rows, lengths = _plain_rows(call, call.tensors[0]), [len(each) for each in out]
    if rows is None or rows.keys is None or sum(lengths) != len(rows) or len(call.tensors) > 1:
        return None
    experts = runs(torch.tensor(lengths, device="cpu").cumsum(0), len(rows))
    if isinstance(call.argument(1, ()), int) or not (rows.keys == experts).all():
        return None
    pairs = zip(rows.examples.split(lengths), rows.keys.split(lengths), strict=True)
    return [Owned(Axis(0), Owners(own, keys=keys)) for own, keys in pairs]


def bags(call: Call, out: Any) -> Any:
    """For ``composites.bag_of``: one bag for each example, or those whose starts it has given."""
    (ids, offsets), count = call.tensors, call.args[2]
    rows, into = _plain_rows(call, ids), target_of(call, offsets)
    if rows is None:
        return None if type(call.tag(ids)) is Lost else _ACROSS
    owners = rows_along(call, offsets, 0) if into is not None and into.is_same(rows) else None
    if owners is None and count == call.size:
        owners = examples(count)
    if owners is None or len(owners) != count or (out >= count).any() or (out < 0).any():
        return _ACROSS
    is_own = torch.equal(owners.examples[out.cpu()], rows.examples)
    return Owned(Axis(0), rows, owners) if is_own else _ACROSS


def starts_in(call: Call) -> Owners | None:
    """The rows whose starts all the call's operands from the batch are, or are made from."""
    found = [
        tag.into if type(tag) is Owned and tag.rows.inner == 1 else getattr(tag, "starts", None)
        for tag in call.tags.values()
    ]
    return None if None in found else found[0]


def lengths(call: Call, out: Any) -> Any:
    """Differences of starts, which are each example's number of rows."""
    rows = starts_in(call)
    if rows is None or out.shape != (call.size,) or call.is_in_place:
        return None
    return Axis(0) if (out.cpu() == rows.examples.bincount(minlength=call.size)).all() else None


def reduced(call: Call, out: Any) -> Any:
    """``segment_reduce``, with a segment for each example."""
    starts = call.kwargs.get("offsets")
    if call.kwargs.get("axis") or (starts is not None and starts[0].any()):
        return None
    ends = call.argument(2, ("lengths",)).cumsum(0) if starts is None else starts[1:]
    return Axis(0) if _are_examples(_plain_rows(call, call.tensors[0]), ends, call.size) else None


def steps_of(sequences: Owners, batch_sizes: Tensor) -> Owners:
    """The rows of a packed sequence."""
    is_live = torch.arange(len(sequences), device="cpu") < batch_sizes[:, None]
    owners = sequences.examples.expand(is_live.shape)[is_live]
    return Owners(owners, packing=(sequences, batch_sizes.clone()))


def pack(call: Call, out: Any) -> Any:
    x, lengths, batch_first = call.args
    sequences = _plain_rows(call, x, 0 if batch_first else 1)
    given = sequences if not call.tag(lengths) else _plain_rows(call, lengths)
    if sequences is None or given is None or not given.is_same(sequences):
        return None
    return [Owned(Axis(0), steps_of(sequences, out[1])), BATCH_SIZES]


def unpack(call: Call, out: Any) -> Any:
    data, batch_sizes, batch_first = call.args[:3]
    rows = _plain_rows(call, data)
    if rows is None or rows.packing is None or len(call.tensors) > 2:
        return None
    sequences, own = rows.packing
    tags = [tag_for(Axis(dim), sequences) for dim in (0 if batch_first else 1, 0)]
    return tags if torch.equal(own, batch_sizes) else None


def shorter(call: Call) -> list[int]:
    """The examples that ``unpack`` may have padded to the batch's longest, the shortest first."""
    sequences, batch_sizes = call.tag(call.tensors[0]).rows.packing
    start = len(sequences) if call.args[4] > len(batch_sizes) else int(batch_sizes[-1])
    return list(sequences.examples[start:].flip(0).tolist())


def first_batch_size(call: Call, out: Any) -> Any:
    """It is the number of sequences."""
    source, index = call.args
    return (
        CONSTANT if type(index) is int and not index and call.tag(source) is BATCH_SIZES else None
    )


def ctc_loss(call: Call, out: Any) -> Any:
    """With all the examples' targets one after another."""
    targets, lengths = call.argument(1, ("targets",)), call.argument(3, ("target_lengths",))
    ends = torch.as_tensor(lengths).cumsum(0)
    if targets.ndim != 1 or not _are_examples(_plain_rows(call, targets), ends, call.size):
        return None
    others = {key: tag for key, tag in call.tags.items() if key != id(targets)}
    is_plain = all(type(tag) is Axis for tag in others.values())
    return rule_for(call.func)(call.retagged(others, call.size), out) if is_plain else None


def attention(call: Call, out: Any) -> Any:
    """FlashAttention's operator for sequences of any lengths, one for each example."""
    queries, keys, values, *starts = call.tensors[:5]
    if len(starts) != 2 or any(map(call.tag, call.tensors[5:])):
        return None
    pairs = zip((queries, keys, values), (starts[0], starts[1], starts[1]), strict=True)
    if not all(
        not own[0] and _are_examples(_plain_rows(call, x), own[1:], call.size) for x, own in pairs
    ):
        return None
    return [tag_for(Axis(0), _plain_rows(call, queries)), *[UNKNOWN] * (len(out) - 1)]  # type: ignore[arg-type]
