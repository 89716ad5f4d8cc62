"""Terms of which the examples have any number of rows each, at a cost linear in all the rows."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .... import _torch_compat
from ...._ops.staging import float64
from .axes import Owners
from .terms import Dense, Gradient, Outer, Rows, Term, Weights

_GROWTH = 1.4  # the most by which padding lengthens a run of rows


class Scattered(NamedTuple):
    """Row j adds ``outer(left[j], right[j])`` to matrix ``blocks[j]`` of example ``examples[j]``.

    Without ``left``, it adds ``right[j]`` to that row of a table. The numbers are on the CPU.
    """

    examples: Tensor
    blocks: Tensor
    left: Tensor | None
    right: Tensor

    @classmethod
    def of(cls, term: Term) -> "Scattered":
        """The same gradients, all in the first block unless they are a table's."""
        left, right = term.factors() if isinstance(term, Outer) else (None, term.values)
        right = right.reshape(len(right), 1, -1) if isinstance(term, Dense) else right
        examples = torch.arange(len(right), device="cpu").repeat_interleave(right.shape[1])
        blocks = term.rows.flatten().long().cpu() if isinstance(term, Rows) else examples * 0
        return cls(
            examples, blocks, None if left is None else left.flatten(0, 1), right.flatten(0, 1)
        )

    def at(self, index: Tensor) -> "Scattered":
        there = index.to(self.right.device)
        left = None if self.left is None else self.left[there]
        return Scattered(self.examples[index], self.blocks[index], left, self.right[there])

    def form(self) -> tuple[int, int]:
        return 0 if self.left is None else self.left.shape[1], self.right.shape[1]

    def padded(self, size: int) -> Outer | Rows:
        """For one matrix or table. Zeros give each example as many rows as the one with most."""
        examples, order = self.examples.sort(stable=True)
        steps = torch.arange(len(order), device="cpu") - torch.searchsorted(examples, examples)
        length, device = int(steps.max()) + 1, self.right.device
        places = torch.empty_like(order).index_copy_(0, order, examples * length + steps).to(device)
        first, right = (
            each.new_zeros((size * length, *each.shape[1:]))
            .index_copy_(0, places, each)
            .unflatten(0, (size, length))
            for each in (self.blocks.to(device) if self.left is None else self.left, self.right)
        )
        return Rows(first, right) if self.left is None else Outer(first, right)

    def segments(self) -> Iterator[tuple[Tensor, Tensor, Outer]]:
        """The rows of each example and block, with those of about equally many as one term."""
        assert self.left is not None
        keys, order = (self.blocks * (self.examples.max() + 1) + self.examples).sort(stable=True)
        counts = keys.unique_consecutive(return_counts=True)[1]
        starts, classes = counts.cumsum(0) - counts, (counts.log() / math.log(_GROWTH)).int()
        for each in classes.unique():
            count, start = counts[classes == each, None], starts[classes == each, None]
            steps = torch.arange(int(count.max()), device="cpu")
            index = order[start + steps.minimum(count - 1)]  # its own last row pads a segment
            there = index.flatten().to(self.right.device)
            left, right = (f.index_select(0, there) for f in (self.left, self.right))
            left.index_fill_(0, (steps >= count).flatten().nonzero()[:, 0].to(left.device), 0)
            outer = Outer(left.view(*index.shape, -1), right.view(*index.shape, -1))
            yield self.examples[index[:, 0]], self.blocks[index[:, 0]], outer


def regrouped(term: Term | Scattered, rows: Owners, size: int) -> Dense | Scattered:
    """From a term that has each row as an example, that of the rows' owners."""
    if isinstance(term, Outer) and not term.is_cheaper_than_dense():
        term = Dense(term.dense())
    if isinstance(term, Dense) and len(rows) > 1:
        values = term.values.to(torch.promote_types(term.values.dtype, torch.float32))
        total = values.new_zeros((size, *values.shape[1:]))
        return Dense(total.index_add_(0, rows.examples.to(values.device), values))
    term = term if isinstance(term, Scattered) else Scattered.of(term)
    return term._replace(examples=rows.examples[term.examples])


class ScatteredGradient(Gradient):
    """Takes over from a parameter's plain gradient, at its first scattered term."""

    def __init__(self, plain: Gradient, size: int, device: torch.device) -> None:
        super().__init__(plain.shape, plain.dtype)
        self._plain, self._size, self._device = plain, size, device
        self._terms: list[Scattered] = []

    def add(self, term: Term | Scattered) -> None:
        if not isinstance(term, Scattered):
            self._plain.add(term)
        elif len(term.examples):
            self._terms.append(term)
            self._versions += [(t, _torch_compat.version_of(t)) for t in term[2:] if t is not None]

    def nbytes(self) -> int:
        factors = (t for term in self._terms for t in term[2:] if t is not None)
        return self._plain.nbytes() + sum(factor.nbytes for factor in factors)

    def was_changed(self) -> bool:
        return super().was_changed() or self._plain.was_changed()

    def of_units(self, rows: slice, units: int) -> Gradient:
        span = range(self._size)[rows]
        result = ScatteredGradient(self._plain.of_units(rows, units), units, self._device)
        for term in self._terms:
            if len(span) < self._size:
                is_in = (term.examples >= span.start) & (term.examples < span.stop)
                term = term.at(is_in.nonzero()[:, 0])
            result.add(term._replace(examples=(term.examples - span.start) * units // len(span)))
        return result

    def settled(self) -> Gradient:
        """Leave one term, or plain ones where the terms differ in form or take more memory."""
        plain = self._plain
        terms = [*self._terms, *map(Scattered.of, plain.outers), *map(Scattered.of, plain.rows)]
        forms = {term.form() for term in terms}
        held = sum(len(term.examples) * sum(term.form()) for term in terms)
        if plain.dense is not None or len(forms) != 1 or self._size * self.shape.numel() <= held:
            return self.padded()
        terms.sort(key=lambda term: int(term.blocks[0]))
        columns: Any = zip(*terms, strict=True)
        whole = Scattered(*(c[0] if len(c) == 1 or c[0] is None else torch.cat(c) for c in columns))
        if whole.left is None:  # one row for each example and row of the table
            keys, inverse = (whole.blocks * self._size + whole.examples).unique(return_inverse=True)
            values = whole.right.new_zeros((len(keys), whole.right.shape[1]), dtype=self.dtype)
            values.index_add_(0, inverse.to(values.device), whole.right.to(self.dtype))
            whole = Scattered(keys % self._size, keys // self._size, None, values)
        else:
            left, right = Outer(whole.left[None], whole.right[None]).narrowed({}).factors()
            whole = whole._replace(left=left[0], right=right[0])
        self._terms, self._plain = [whole], Gradient(self.shape, self.dtype)
        return self

    def padded(self) -> Gradient:
        """The same as a plain gradient, settled. A stack of matrices is made dense."""
        plain, features = self._plain, self.shape[1:].numel()
        if not self._terms or any(
            m * n != self.shape.numel() and (m, n) != (0, features)
            for m, n in map(Scattered.form, self._terms)
        ):
            plain = Gradient(self.shape, self.dtype)
            plain.add(Dense(self.examples(slice(None))))
            return plain
        for term in self._terms:
            plain.add(term.padded(self._size))
        return plain.settled()

    def examples(self, some: slice) -> Tensor:
        span, plain = range(self._size)[some], self._plain
        if len(span) < self._size:
            return self.of_units(some, len(span)).examples(slice(None))
        device = self._device
        total = torch.zeros((self._size, self.shape.numel()), dtype=self.dtype, device=device)
        for term in self._terms:
            parts: Any = [(term.examples, term.blocks, term.right)]
            if term.left is not None:
                parts = ((*where, outer.dense().flatten(1)) for *where, outer in term.segments())
            for examples, blocks, values in parts:
                table = total.view(-1, values.shape[1])
                index = examples * (len(table) // self._size) + blocks
                table.index_add_(0, index.to(device), values.to(self.dtype))
        total = total.view(self._size, *self.shape)
        is_blank = plain.dense is None and not plain.outers and not plain.rows
        return total if is_blank else total.add_(plain.examples(some))

    def is_rank_one(self) -> bool:
        return False

    def rank_one(self) -> None:
        return None

    def squares(self, cache: dict[Any, Tensor]) -> tuple[Tensor, Tensor]:
        (term,) = self._terms
        found = float64(term.right.new_zeros((2, self._size)))
        if term.left is None:
            lengths = float64(term.right).norm(dim=1)
            found[0].index_add_(0, term.examples.to(found.device), lengths.square())
        for examples, _, outer in () if term.left is None else term.segments():
            found.index_add_(1, examples.to(found.device), torch.stack(self._squares_of(outer)))
        return found[0], found[1]

    def _squares_of(self, outer: Outer) -> tuple[Tensor, Tensor]:
        """A sum of T products is off by about sqrt(T) u S, as ``Outer.squares`` explains."""
        if outer.is_cheaper_than_dense():
            return outer.squares(outer.measures(self.dtype, {}))
        left, right = (float64(factor).norm(dim=2) for factor in outer.factors())
        spread = (left * right).sum(1)
        norms = float64(outer.dense()).norm(dim=(1, 2)) + outer.roundoff(self.dtype) * spread
        error = outer.sum_roundoff(self.dtype, outer.positions) * spread
        return norms.square(), error * (2 * norms + error)

    def add_to(self, total: Tensor, weights: Weights, is_first: bool) -> None:
        ((examples, blocks, left, right),) = self._terms
        factors = weights.factors[examples.to(weights.factors.device)]
        if is_first:
            total.zero_()
        if left is None:
            own = Weights(factors, factors)
            total.view(-1, right.shape[1]).index_add_(
                0, blocks.to(total.device), own.scaled(own.kept(right))
            )
            return
        matrices = total.view(-1, left.shape[1], right.shape[1])
        numbers, counts = (each.tolist() for each in blocks.unique_consecutive(return_counts=True))
        for number, count, end in zip(numbers, counts, itertools.accumulate(counts), strict=True):
            run = slice(end - count, end)
            outer = Outer(left[run, None], right[run, None])
            outer.add_to(matrices[number], Weights(factors[run], factors[run]), False)
