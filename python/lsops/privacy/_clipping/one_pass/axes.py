"""What is known about how a tensor depends on the examples of the batch."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Axis(NamedTuple):
    """Index j along ``dim`` belongs to example ``j // inner % batch size``, and to no other."""

    dim: int
    inner: int = 1


WHOLE = Axis(-1)  # in a batch of one, everything belongs to that example


@dataclass(eq=False)
class Owners:
    """The example that each of some rows belongs to. They are the rows that it would have alone.

    Attributes:
        examples: On the CPU.
        inner: As in ``Axis``, if the rows are known to lie like that.
        is_ragged: The batch's values have decided their number.
        piece: If they were cut from the batch by their place in it: which of how many pieces they
            are, and the calls that they have gone through.
        keys: The values by which they were sorted.
        packing: For a packed sequence's steps, the sequences and its ``batch_sizes``.
        shapes: For the batch's field ``name``, if some examples lack it or it is padded: the one
            that each has alone. Padded rows count as a ``piece``, which only ``singly`` takes.
    """

    examples: Tensor
    inner: int = 0
    is_ragged: bool = True
    piece: tuple[tuple[int, int], Any] | None = None
    keys: Tensor | None = None
    packing: "tuple[Owners, Tensor] | None" = None
    shapes: Sequence[torch.Size | None] = ()
    name: str = ""

    def __len__(self) -> int:
        return len(self.examples)

    def is_same(self, other: "Owners") -> bool:
        return self is other or torch.equal(self.examples, other.examples)


class Owned(NamedTuple):
    """Rows that each have an owner, which lie along ``axis`` as if each were an example.

    Attributes:
        into: The values are places among these rows, each that of a row with the same owner. They
            depend on the other examples, and so may serve only as an index.
        column: In what ``nonzero`` returns, the one that has those places.
    """

    axis: Axis
    rows: Owners
    into: Owners | None = None
    column: int | None = None


@dataclass(frozen=True)
class Total:
    """A sum or a mean of terms that each depend on one example, as a loss may be."""


@dataclass(frozen=True)
class Lost:
    """It may mix the examples. No gradient may pass through it.

    Attributes:
        reason: Completes a sentence that starts with the function's name, and gives the cure.
        parameter: The name of the one that the function took, if it took one.
        line: Where the script called the function.
        only: All of it is this one example's, which is known to the calls that ``singly`` makes.
        starts: It is made from the places among these rows at which each example's begin.
    """

    reason: str
    function: str = ""
    parameter: str = ""
    line: str = field(default="", compare=False)
    only: Owners | None = None
    starts: Owners | None = None


IN_ROWS = (Axis, Owned)
OF_THE_BATCH = (*IN_ROWS, Total, Lost)
TOTAL = Total()
MIXES = Lost(
    "mixes or reorders the examples of the batch; keep each example in its own row, apart from "
    "the others. If the inputs' first axis is not the examples', set batch_first=False. Give an "
    "input that all examples share, such as positions or a mask, a first axis of size 1"
)
UNKNOWN = Lost(
    "is a function that one-pass clipping cannot follow; write it with other torch functions"
)


def by_example(tensor: Tensor, axis: Axis, size: int) -> Tensor:
    """``tensor`` with a new first axis for the examples, and each one's share in the old place."""
    if axis.dim < 0:
        return tensor[None]
    dim, inner = axis
    if dim == 0 and tensor.shape[0] == size * inner:
        return torch.unflatten(tensor, 0, (size, inner)) if inner > 1 else tensor.unsqueeze(1)
    split = torch.unflatten(tensor, dim, (-1, size, inner))
    return split.movedim(dim + 1, 0).flatten(dim + 1, dim + 2)


def owners_of(tensor: Tensor, tag: Axis | Owned, size: int) -> tuple[int, Owners]:
    """The axis that has the examples, with an owner for each index along it."""
    dim, inner = tag.axis if isinstance(tag, Owned) else tag
    length = tensor.shape[dim]
    if isinstance(tag, Owned) and length == len(tag.rows):
        return dim, tag.rows
    places = torch.arange(length, device="cpu") // inner
    if isinstance(tag, Owned):
        return dim, Owners(tag.rows.examples[places % len(tag.rows)], 0, tag.rows.is_ragged)
    return dim, Owners(places % size, inner, is_ragged=False)


def share_of(tensor: Tensor, tag: Axis | Owned, size: int, example: int) -> Tensor:
    """What the tensor would be for one example alone."""
    if isinstance(tag, Axis):
        return by_example(tensor, tag, size)[example]
    dim, rows = owners_of(tensor, tag, size)
    own = tensor.index_select(dim, (rows.examples == example).nonzero()[:, 0].to(tensor.device))
    if rows.piece and rows.shapes:
        return own[tuple(map(slice, rows.shapes[example] or [0]))]
    if tag.into is None:
        return own
    before = torch.nn.functional.pad((tag.into.examples == example).cumsum(0), (1, 0))
    return before.to(own)[own]


def locate(view: Tensor, offset: int, step: int, size: int) -> Axis | None:
    """The examples' axis in a view, if element n of memory is example ``n // step % size``'s."""
    return _locate(view.shape, view.stride(), offset, step, size)


@functools.lru_cache(maxsize=4096)
def _locate(shape: Any, strides: Any, offset: int, step: int, size: int) -> Axis | None:
    if step == 0 or offset // step % size:
        return None
    found, spread = None, offset % step
    for dim, (length, stride) in enumerate(zip(shape, strides, strict=True)):
        if length <= 1 or stride % (step * size) == 0:
            continue
        if stride * length <= step:
            spread += stride * (length - 1)
        elif found is None and step % stride == 0 and stride * length % (step * size) == 0:
            found = Axis(dim, step // stride)
            spread += step - stride
        else:
            spread += stride * (length - 1)
    return found if spread < step else None
