"""Tensors in which a collator lays the records' rows end to end: bags, and graphs as one graph."""

import dataclasses
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .batches import Path, corner, is_dense, name_of
from .one_pass.axes import Axis, Lost, Owned, Owners
from .one_pass.owned.rows import PLACES

_RECORDS: Path = (None,)  # in place of a tensor's path
_OUTSIDE = Lost(
    "gives an example places that lie outside its own rows; number each one's rows from 0",
    "collate_fn",
)


class Packed(NamedTuple):
    """``values`` has the tensor of each record, collated alone, with these ``lengths``.

    Attributes:
        into: The values number the rows of this tensor, or the records. So in a batch, each
            record's are raised by the count of those before it.
        has_start: A zero comes first, for one record as for many, as before the ends of their rows.
        shapes: Each record's own, if zeros pad its other axes or if some have none.
    """

    values: Tensor
    lengths: list[int]
    axis: int
    into: Path | None = None
    has_start: bool = False
    shapes: Sequence[torch.Size | None] = ()

    def of(self, records: Sequence[int]) -> "Packed":
        shares = self.values.split(self.lengths, self.axis)
        values = torch.cat([shares[record] for record in records], self.axis)
        lengths, shapes = ([own[r] for r in records if own] for own in (self.lengths, self.shapes))
        return self._replace(values=values, lengths=lengths, shapes=shapes)  # type: ignore[arg-type]

    @property
    def is_absent(self) -> bool:
        return bool(self.shapes) and not any(self.shapes)

    @property
    def is_uneven(self) -> bool:
        return set(self.lengths) != {1} or None in self.shapes

    @property
    def is_padded(self) -> bool:
        shares = zip(self.values.split(self.lengths, self.axis), self.shapes, strict=False)
        return any(share.numel() and share.shape != own for share, own in shares)

    def trimmed(self) -> "Packed":
        """Without the padding that none of its records needs."""
        shape = [max(sizes) for sizes in zip(*filter(None, self.shapes), strict=True)]
        shape[self.axis : self.axis + 1] = [sum(self.lengths)] * bool(shape)
        return self._replace(values=self.values[corner(shape, False)]) if shape else self

    def for_each_row(self, numbers: Sequence[int]) -> Tensor:
        """A number of each record's, in a shape that broadcasts to ``values``."""
        given = (torch.tensor(each, device="cpu") for each in (numbers, self.lengths))
        rows = torch.repeat_interleave(*given).to(self.values)
        return rows.view(len(rows), *[1] * (self.values.ndim - 1 - self.axis))


class Packer:
    """Finds out how a collator packs. Where a batch leaves that open, it goes by earlier ones."""

    def __init__(self) -> None:
        self._into: dict[Path, Path | None] = {}

    def find(
        self,
        alone: Sequence[Mapping[Path, Any]],
        batch: Mapping[Path, Any],
        ragged: Collection[Path] = (),
    ) -> dict[Path, Packed]:
        """The batch's tensors that are made of the records' own, and not of one row of each.

        Those that are known to be ``ragged`` count even if they happen to have one row of each.
        """
        fields, found = {}, {}
        for path, whole in batch.items():
            field = _fit(whole, [own.get(path) for own in alone])
            if field and (path in ragged or not field.shapes or field.is_uneven):
                fields[path] = field
        for path, field in fields.items():
            for into in self._into.get(path, _likely(fields, field)), None, _RECORDS, *fields:
                own = field._replace(into=into)
                is_known = into in (None, _RECORDS, *fields)
                if is_known and torch.allclose(_joined(fields, own), batch[path], 0, 0, True):
                    self._into[path], found[path] = into, own
                    if not _is_outside(fields, own):
                        break
        used = {*ragged, *(field.into for field in found.values())}
        return {
            path: field
            for path, field in found.items()
            if field.into in (None, _RECORDS, *found)
            and (field.into is not None or path in used or field.is_uneven)
        }


def _likely(fields: Mapping[Path, Packed], field: Packed) -> Path | None:
    """Edges number the nodes, although no batch shows that if only its first graph has any."""
    is_edges = (field.axis, field.values.shape[:-1], field.values.dtype) == (1, (2,), torch.int64)
    nodes = (
        path for path, own in fields.items() if is_edges and own is not field and all(own.lengths)
    )
    return max(nodes, key=lambda path: sum(fields[path].lengths), default=None)


def _fit(whole: Any, shares: list[Any]) -> Packed | None:
    given = [share for share in shares if share is not None]
    if not (given and is_dense(whole) and all(map(is_dense, given))):
        return None
    if any((share.dtype, share.ndim) != (whole.dtype, whole.ndim) for share in given):
        return None
    for axis in range(whole.ndim):
        lengths = [0 if share is None else share.shape[axis] for share in shares]
        if whole.shape[axis] == len(shares) and max(lengths) == 1:  # zeros may stand for none
            lengths = [1 if share is None else n for share, n in zip(shares, lengths, strict=True)]
        is_within = all(all(map(int.__le__, share.shape, whole.shape)) for share in given)
        if sum(lengths) == whole.shape[axis] and is_within:
            values, shapes = torch.zeros_like(whole), [getattr(s, "shape", None) for s in shares]
            is_plain = True
            for rows, share in zip(values.split(lengths, axis), shares, strict=True):
                is_plain &= share is not None and share.shape == rows.shape
                if share is not None:
                    rows[corner(share.shape, False)] = share
            return Packed(values, lengths, axis, shapes=() if is_plain else shapes)
        if set(lengths) == {2} and whole.shape == (len(shares) + 1,):
            return Packed(torch.stack(shares)[:, 1], [1] * len(shares), 0, has_start=True)
    return None


def _extents(fields: Mapping[Path, Packed], field: Packed) -> list[int]:
    """For each record, the number of things that its places choose from."""
    return [1] * len(field.lengths) if field.into == _RECORDS else fields[field.into or ()].lengths


def _joined(fields: Mapping[Path, Packed], field: Packed) -> Tensor:
    values = field.values.clone()
    if field.into is not None and values.dtype in (torch.int32, torch.int64):
        values += field.for_each_row([0, *itertools.accumulate(_extents(fields, field))][:-1])
    return torch.nn.functional.pad(values, (1, 0)) if field.has_start else values


def _is_outside(fields: Mapping[Path, Packed], field: Packed) -> bool:
    if field.into is None:
        return False
    ends = field.for_each_row(_extents(fields, field)) + field.has_start
    return bool(((field.values < 0) | (field.values >= ends)).any())


def tensors(fields: Mapping[Path, Packed], device: torch.device) -> dict[Path, Tensor]:
    return {path: _joined(fields, field).to(device) for path, field in fields.items()}


def tags(fields: Mapping[Path, Packed]) -> dict[Path, Owned | Lost]:
    def owners(lengths: list[int]) -> Owners:
        is_plain = set(lengths) == {1}
        examples = torch.repeat_interleave(torch.tensor(lengths, device="cpu"))
        return Owners(examples, int(is_plain), not is_plain)

    found: dict[Path, Owned | Lost] = {}
    for path, field in fields.items():
        found[path] = tag = Owned(Axis(field.axis), owners(field.lengths))
        tag.rows.shapes, tag.rows.name = field.shapes, name_of(path)
        if field.is_padded:
            tag.rows.piece = (0, 2), None
        if field.into is not None:
            rows = owners(_extents(fields, field))
            found[path] = tag._replace(into=rows)
            if field.has_start or _is_outside(fields, field):
                lost = PLACES if field.has_start else _OUTSIDE
                found[path] = dataclasses.replace(lost, starts=rows if tag.rows.inner else None)
    return found
