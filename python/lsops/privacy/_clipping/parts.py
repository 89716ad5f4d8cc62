"""Several units as one batch, in which none has a value that comes from another.

A collator never decides what a part holds. Each unit is collated alone, and the results are joined
here, so mixup or scaling by the batch's maximum cannot reach across units. Only padding is added.
"""

import copy
import dataclasses
import enum
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from . import batches, lines, packing
from .batches import Path, corner, is_aside, is_dense
from .one_pass.axes import Axis
from .unproven import Unproven

Collate = Callable[[list[Any]], Any]
_UNIQUE = type(None), bool, enum.Enum  # for which `is` cannot be followed
_PLAIN = *_UNIQUE, int, float, str


class Padding(NamedTuple):
    value: float
    is_left: bool


class Field(NamedTuple):
    """A tensor with a row for each record. ``shapes`` has each unit's own, if any is padded."""

    values: Tensor
    axis: int = 0
    shapes: list[torch.Size] | None = None
    padding: Padding | None = None

    def share(self, unit: int, start: int, count: int) -> Tensor:
        rows = self.values.narrow(self.axis, start, count)
        if self.shapes is None or self.padding is None:
            return rows
        return rows[corner(self.shapes[unit], self.padding.is_left)]

    def padded(self) -> list[int]:
        """How many places each unit's rows have gained."""
        whole = self.values.numel() // self.values.shape[self.axis]
        return [whole - shape.numel() // shape[self.axis] for shape in self.shapes or ()]


@dataclass
class Part:
    """The rows of several units, in order.

    Attributes:
        template: A collated batch, which gives the containers and the values that all units share.
        hidden: The places of values that are neither shared nor in rows, such as a list of texts.
        sizes: The places of numbers that count the records.
        optional: The places that a batch has only if one of its records has that field.
        counts: Each unit's number of rows. Equal ones are next to each other.
    """

    template: Any
    fields: dict[Path, Field]
    hidden: set[Path]
    counts: list[int]
    packed: dict[Path, packing.Packed] = dataclasses.field(default_factory=dict)
    sizes: set[Path] = dataclasses.field(default_factory=set)
    optional: set[Path] = dataclasses.field(default_factory=set)

    @classmethod
    def stacked(cls, batch: Any, counts: list[int]) -> "Part":
        """From torch's default collation, which stacks all but a dict's attributes."""
        found = batches.leaves(batch)
        fields = {p: Field(leaf) for p, leaf in found.items() if is_dense(leaf) and not is_aside(p)}
        return cls(batch, fields, found.keys() - fields.keys(), counts)

    def batch(self, device: torch.device) -> tuple[Callable[[], Any], list[tuple[Tensor, Any]]]:
        """Makes what the loss gets, and may write to; and its tensors of rows with their tags."""
        moved = {path: _sent(field.values, device) for path, field in self.fields.items()}
        moved |= packing.tensors(self.packed, device)
        tags = {path: Axis(f.axis) for path, f in self.fields.items()} | packing.tags(self.packed)
        make = functools.partial(self._filled, moved, self.packed, device, sum(self.counts))
        return make, [(moved[path], tag) for path, tag in tags.items()]

    def alone(self, unit: int, device: torch.device, times: int = 1) -> Any:
        """A copy of one unit's batch, without the padding."""
        shares = {
            path: torch.cat([field.share(unit, *self.span(unit))] * times, field.axis).to(device)
            for path, field in self.fields.items()
        }
        start, count = self.span(unit)
        records = [*range(start, start + count)] * times
        own = {path: field.of(records).trimmed() for path, field in self.packed.items()}
        return self._filled(shares | packing.tensors(own, device), own, device, count * times)

    def _filled(self, rows: dict[Path, Any], packed: Any, device: torch.device, size: int) -> Any:
        absent = {path for path, field in packed.items() if field.is_absent}

        def fill(path: Path, leaf: Any) -> Any:
            if path in absent:
                return None
            if path in self.sizes:
                return size
            if path in self.hidden:
                return _Hidden(type(leaf), batches.name_of(path))
            if path in rows or not isinstance(leaf, Tensor):
                return rows.get(path, leaf)
            return leaf.to(device, copy=True)

        batch = batches.mapped(self.template, fill)
        for path in absent & self.optional:
            batches.drop(batch, path)
        return batch

    def padded_places(self) -> dict[int, Tensor]:
        """By the length of a padded axis, which of each row's places on it are padding."""
        found, counts = {}, torch.tensor(self.counts)
        for values, axis, shapes, padding in self.fields.values():
            for dim, length in enumerate(values.shape) if shapes and padding else ():
                own = [shape[dim] for shape in shapes or ()]
                if dim != axis and min(own) < length:
                    places = torch.arange(length) >= torch.tensor(own)[:, None]
                    places = places.flip(1) if padding and padding.is_left else places
                    found[length] = places.repeat_interleave(counts, 0)
        return found

    def span(self, unit: int) -> tuple[int, int]:
        """A unit's first row, and its number of rows."""
        return sum(self.counts[:unit]), self.counts[unit]

    def of(self, units: Sequence[int]) -> "Part":
        """A copy with only some units, padded as they are here."""
        starts = [0, *itertools.accumulate(self.counts)]
        rows = torch.tensor([row for u in units for row in range(starts[u], starts[u + 1])])
        fields = {
            path: field._replace(
                values=batches.taken(field.values, field.axis, _sent(rows, field.values.device)),
                shapes=field.shapes and [field.shapes[unit] for unit in units],
            )
            for path, field in self.fields.items()
        }
        packed = {path: field.of(rows.tolist()) for path, field in self.packed.items()}
        counts = [self.counts[unit] for unit in units]
        return dataclasses.replace(self, fields=fields, counts=counts, packed=packed)


class Joiner:
    """Learns from a collator on which axis it puts the rows, and how it pads."""

    def __init__(self, collate: Collate) -> None:
        self._collate = collate
        self._axes: dict[Path, int | None] = {}  # None for a shared value, and -1 for a hidden one
        self._paddings: dict[Path, Padding] = {}
        self._packer = packing.Packer()

    def collate(self, records: Sequence[Any]) -> Any:
        """A copy of the collator's batch. It may pop keys from records, and reuse its memory."""
        batch = self._collate([copy.copy(r) if isinstance(r, (dict, list)) else r for r in records])
        batch = tuple(batch) if isinstance(batch, Iterator) else batch  # as from zip(*records)
        return batch if self._collate is default_collate else batches.mapped(batch, _copied)

    def _leaves(self, records: Sequence[Any]) -> dict[Path, Any]:
        return batches.leaves(batches.mapped(self.collate(records), batches.unpacked))

    def join(self, units: list[list[Any]], collated: list[Any]) -> Part:
        """A part, from each unit's records and their batch."""
        collated = [batches.mapped(each, batches.unpacked) for each in collated]
        triples = zip(units, collated, map(batches.leaves, collated), strict=True)
        units, collated, found = map(list, zip(*sorted(triples, key=_longest_first), strict=True))
        given = [{path for path, leaf in own.items() if leaf is not None} for own in found]
        fullest = max(range(len(units)), key=lambda unit: len(given[unit]))
        for record in units[fullest]:
            if not given[fullest] <= self._axes.keys():
                self._learn_axes(record)
        part = Part(collated[fullest], {}, set(), list(map(len, units)))
        is_uneven = any(own != given[fullest] for own in given)
        part.packed = self._packed(units, found, is_uneven)
        self._axes |= dict.fromkeys(part.packed, -1)
        part.optional = {path for own in found for path in own.keys() ^ found[fullest].keys()}
        if not part.optional <= part.packed.keys() & found[fullest].keys():
            self._give_up("the units' batches have different fields; give every record the same")
        for path in (path for path in found[fullest] if path not in part.packed):
            values = [own[path] for own in found]
            axis = self._axes.get(path, -1) if any(path in own for own in given) else None
            if axis is None or any(isinstance(value, _UNIQUE) for value in values):
                if not all(_is_same(value, values[0]) for value in values):
                    self._give_up(
                        f"{batches.name_of(path)} differs between units, and has no row for each "
                        "record; make it a tensor that has"
                    )
            elif axis < 0:
                is_size = set(map(type, values)) == {int} and values == part.counts
                (part.sizes if is_size else part.hidden).add(path)
            else:
                part.fields[path] = self._field(path, axis, values, units)
        return part

    def _packed(self, units: list[Any], found: list[Any], is_uneven: bool) -> dict[Path, Any]:
        """If a tensor has not a row for each record, the whole batch shows its layout."""
        if not is_uneven and all(
            axis is None or (axis >= 0 and leaf.shape[axis : axis + 1] == (len(records),))
            for records, own in zip(units, found, strict=True)
            for leaf, axis in ((v, self._axes.get(p, -1)) for p, v in own.items() if is_dense(v))
        ):
            return {}
        records = list(itertools.chain(*units))
        if len(records) > len(units):
            found = [self._leaves([record]) for record in records]
        ragged = {path for path, axis in self._axes.items() if axis == -1}
        return self._packer.find(found, self._leaves(records), ragged)

    def _learn_axes(self, record: Any) -> None:
        one, two = (self._leaves([record] * size) for size in (1, 2))
        if one.keys() != two.keys():
            self._give_up(
                "the batch has a list of tensors, one for each record; pad and stack them"
            )
        for path in one.keys() - self._axes.keys() - {p for p in one if one[p] is None}:
            small, large = one[path], two[path]
            self._axes[path] = None if _is_same(small, large) else -1
            if is_dense(small) and is_dense(large) and small.ndim == large.ndim:
                dims = [dim for dim in range(small.ndim) if small.shape[dim] != large.shape[dim]]
                if [(small.shape[dim], large.shape[dim]) for dim in dims] == [(1, 2)]:
                    self._axes[path] = dims[0]

    def _field(self, path: Path, axis: int, values: list[Any], units: list[list[Any]]) -> Field:
        first = values[0]
        for value, records in zip(values, units, strict=True):
            is_alike = is_dense(value) and (value.ndim, value.dtype) == (first.ndim, first.dtype)
            if not is_alike or value.shape[axis] != len(records):
                self._give_up(
                    f"{batches.name_of(path)} has not one row of one type for each record; pad "
                    "the records, and do not pack, drop or repeat them"
                )
        shapes = [value.shape for value in values]
        sizes = [shape[:axis] + shape[axis + 1 :] for shape in shapes]
        if len(set(sizes)) == 1:
            return Field(torch.cat(values, axis), axis)
        if path not in self._paddings:
            order = sorted(range(len(units)), key=lambda unit: sizes[unit].numel())
            long = next(unit for unit in reversed(order) if sizes[unit] != sizes[order[0]])
            self._learn_paddings(units[order[0]], units[long])
        if path not in self._paddings:
            self._give_up(f"{batches.name_of(path)} differs in shape between units; pad it")
        padding, shape = self._paddings[path], list(map(max, zip(*shapes, strict=True)))
        counts = list(map(len, units))
        shape[axis] = sum(counts)
        joined = first.new_full(shape, padding.value)
        for rows, value in zip(joined.split(counts, axis), values, strict=True):
            rows[corner(value.shape, padding.is_left)] = value
        return Field(joined, axis, shapes, padding)

    def _learn_paddings(self, short: list[Any], long: list[Any]) -> None:
        """A wrong guess costs only speed, since an experiment decides whether padding matters."""
        alone, both = (self._leaves(each) for each in (short, [*short, *long]))
        ways = [(start, is_left) for start in (0, len(long)) for is_left in (False, True)]
        found, misses = {}, defaultdict[Any, list[int]](list)  # fields of one shape are alike
        for path, own in alone.items():
            axis = self._axes.get(path)
            for way in ways if axis is not None and axis >= 0 else ():  # it may sort the rows
                rows, is_left = both[path].narrow(axis, way[0], len(short)), way[1]
                if rows.shape != own.shape and all(map(int.__ge__, rows.shape, own.shape)):
                    value = rows.flatten()[0 if is_left else -1].item()
                    expected = torch.full_like(rows, value)
                    expected[corner(own.shape, is_left)] = own
                    misses[rows.shape, way].append(int((rows != expected).sum()))
                    found[path, way] = rows.shape, Padding(value, is_left)
        for (path, way), (shape, padding) in found.items():
            own = {each: misses[shape, each] for each in ways}
            if way == min(ways, key=lambda each: (-own[each].count(0), each[0], sum(own[each]))):
                self._paddings.setdefault(path, padding)

    def _give_up(self, reason: str) -> NoReturn:
        raise Unproven(reason, lines.of_function(self._collate))


def _longest_first(unit: tuple[list[Any], Any, dict[Path, Any]]) -> tuple[int, list[int]]:
    """As a collator may have sorted them, for ``pack_padded_sequence``."""
    records, _, found = unit
    return len(records), [-leaf.numel() for leaf in found.values() if is_dense(leaf)]


def _copied(path: Path, leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.detach().clone().requires_grad_(leaf.requires_grad)
    return copy.copy(leaf) if isinstance(leaf, (np.ndarray, list)) else leaf


def _sent(tensor: Tensor, device: torch.device) -> Tensor:
    """CUDA takes its own copy of ordinary memory, so the host need not wait."""
    is_ordinary = device.type == "cuda" and not tensor.is_pinned()
    return tensor.to(device, non_blocking=is_ordinary, copy=True)


def _is_same(one: Any, other: Any) -> bool:
    if is_dense(one) and is_dense(other):
        return one.dtype == other.dtype and torch.equal(one, other)
    return type(one) is type(other) and isinstance(one, _PLAIN) and one == other


class _Hidden:
    """Stands for a value whose way through the loss cannot be followed. Any use ends the proof."""

    def __init__(self, kind: type, name: str) -> None:
        self._kind, self._name = kind, name

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Unproven(
            f"the loss uses {self._name}, which is not a dense tensor with a row for each record; "
            "have the data set or collate_fn make it one"
        )


_USES = "getattr getitem iter len bool contains eq ne str repr format index float array call hash"
for _name in _USES.split():
    setattr(_Hidden, f"__{_name}__", _Hidden._refuse)
