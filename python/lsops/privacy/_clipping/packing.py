"""Tensors in which a collator lays the records' rows end to end: bags, and graphs as one graph."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .batches import Path, is_dense
from .one_pass.axes import Axis, Lost, Owned, Owners

_RECORDS: Path = (None,)  # in place of a tensor's path
_OUTSIDE = Lost(
    "gives an example places that lie outside its own rows; number each one's rows from 0",
    "collate_fn",
)


class Packed(NamedTuple):
    """``shares`` has the tensor of each record, collated alone.

    Attributes:
        into: The values number the rows of this tensor, or the records. So each share is raised by
            the count of those before it.
    """

    shares: list[Tensor]
    axis: int
    into: Path | None = None

    def lengths(self) -> list[int]:
        return [share.shape[self.axis] for share in self.shares]

    def of(self, records: Sequence[int]) -> "Packed":
        return self._replace(shares=[self.shares[record] for record in records])


class Packer:
    """Finds out how a collator packs. Where a batch leaves that open, it goes by earlier ones."""

    def __init__(self) -> None:
        self._into: dict[Path, Path | None] = {}

    def find(
        self, alone: Sequence[Mapping[Path, Any]], batch: Mapping[Path, Any]
    ) -> dict[Path, Packed]:
        """The batch's tensors that are made of the records' own, and not of one row of each."""
        fits = (
            (path, _fit(whole, [own.get(path) for own in alone])) for path, whole in batch.items()
        )
        fields, found = {path: field for path, field in fits if field}, {}
        for path, field in fields.items():
            for into in self._into.get(path), None, *fields, _RECORDS:
                if into in (None, _RECORDS, *fields):
                    fields[path] = field._replace(into=into)
                    if torch.allclose(_joined(fields, path), batch[path], 0, 0, equal_nan=True):
                        self._into[path] = into
                        found[path] = fields[path]
                        break
        used = {field.into for field in found.values()}
        return {
            path: field
            for path, field in found.items()
            if field.into in (None, _RECORDS, *found)
            and (field.into is not None or path in used or set(field.lengths()) != {1})
        }


def _fit(whole: Any, shares: list[Any]) -> Packed | None:
    if is_dense(whole) and all(is_dense(each) and each.dtype == whole.dtype for each in shares):
        for axis in range(whole.ndim):
            rest = {(t.ndim, t.shape[:axis] + t.shape[axis + 1 :]) for t in (whole, *shares)}
            if len(rest) == 1 and sum(Packed(shares, axis).lengths()) == whole.shape[axis]:
                return Packed(shares, axis)
    return None


def _extents(fields: Mapping[Path, Packed], field: Packed) -> list[int]:
    """For each record, the number of things that its places choose from."""
    return [1] * len(field.shares) if field.into == _RECORDS else fields[field.into or ()].lengths()


def _joined(fields: Mapping[Path, Packed], path: Path) -> Tensor:
    field = fields[path]
    if field.into is None or field.shares[0].dtype not in (torch.int32, torch.int64):
        return torch.cat(field.shares, field.axis)
    starts = itertools.accumulate(_extents(fields, field), initial=0)
    return torch.cat(list(map(torch.add, field.shares, starts)), field.axis)


def tensors(fields: Mapping[Path, Packed], device: torch.device) -> dict[Path, Tensor]:
    return {path: _joined(fields, path).to(device) for path in fields}


def tags(fields: Mapping[Path, Packed]) -> dict[Path, Owned | Lost]:
    def owners(lengths: list[int]) -> Owners:
        is_plain = set(lengths) == {1}
        examples = torch.repeat_interleave(torch.tensor(lengths, device="cpu"))
        return Owners(examples, int(is_plain), not is_plain)

    found: dict[Path, Owned | Lost] = {}
    for path, field in fields.items():
        found[path] = tag = Owned(Axis(field.axis), owners(field.lengths()))
        if field.into is not None:
            extents = _extents(fields, field)
            pairs = zip(field.shares, extents, strict=True)
            is_outside = any(((share < 0) | (share >= extent)).any() for share, extent in pairs)
            found[path] = _OUTSIDE if is_outside else tag._replace(into=owners(extents))
    return found
