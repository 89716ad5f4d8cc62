"""Tests by experiment what the tracker cannot see: what shapes and padding do to a gradient."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _torch_compat
from .._randomness import drawn_state
from . import alone, batches, lines, together
from .one_pass.terms import input_roundoff, widened, without_autocast
from .parts import Part
from .passes import TRIAL, Passes
from .steady import steady
from .unproven import Unproven

_MOST_PADDED = 2  # units in the experiment on a new shape
_FIRST_REPEAT = 64  # parts, after which all is tested again; then four times as many, and so on
_DIFFERS = "a unit's gradient in its batch is {:.2%} off its gradient alone"
_PADDING = (
    "; if padding does that, pad on the right and mask it in the model and the loss, or pad all "
    "records to one length. Use neither the batch's size nor a draw that its rows share"
)
_SIZE = (
    "; use neither the batch's size nor a row's place in it, and draw each row's random numbers "
    "with torch's own generator"
)
_OTHER_DRAWS = (
    "the loss or the model draws from Python's or NumPy's generator, once for all the rows; draw "
    "with torch, a value for each row"
)
_WRITES = "the loss writes to its batch, and then takes a new branch; change a clone"


class Tolerance(NamedTuple):
    """Relative errors that rounding explains.

    It can also flip a ReLU or a maximum, which moves a gradient by up to ``kink``, but no loss.
    """

    gradient: float
    kink: float
    loss: float


_TOLERANCES = {  # by the unit roundoff
    2.0**-53: Tolerance(1e-5, 1e-5, 0.0),  # such models still do some work in float32
    2.0**-24: Tolerance(1e-4, 3e-2, 1e-5),
    2.0**-10: Tolerance(4e-3, 1e-1, 1e-3),
    2.0**-8: Tolerance(3e-2, 2e-1, 4e-3),
}


class Prover:
    """Gives a part's gradients, after an experiment if the part is of a kind not yet tested."""

    def __init__(self, passes: Passes) -> None:
        self._passes = passes
        self._parts, self._repeat_at = 0, _FIRST_REPEAT
        self.forget()

    def forget(self) -> None:
        self._most_rows = 0
        self._most_padding: dict[Any, int] = {}  # by the part's shapes
        self._branches: set[Any] = set()

    def rows_of(self, part: Part) -> together.Rows:
        passes, pace = self._passes, self._passes.pace
        self._parts += 1
        if self._parts == self._repeat_at:  # trained weights may show what fresh ones did not
            self._repeat_at *= 4
            self.forget()
        padded = [field.padded() for field in part.fields.values() if field.shapes]
        kind, padding = _kind(part), sum(map(max, padded))
        is_larger = pace.any(sum(part.counts) > self._most_rows)
        if is_larger or pace.any(padding > self._most_padding.get(kind, -1)):
            # A few units, padded as in the part, show what its shape does at little cost.
            if is_larger or pace.any(not self._passes_test(part.of(_few(part, padded)))):
                self._test_whole(part)
            self._most_padding[kind] = max(padding, self._most_padding.get(kind, -1))
        versions = _versions(part)
        with passes.one():
            rows = together.rows_of(passes, part, self._branches)
        if pace.any(bool(rows.branches)):
            is_intact = versions == _versions(part)
            pace.agree(None if is_intact else Unproven(_WRITES, lines.of_function(passes.loss)))
            self._test_whole(part)
            line, _ = next(iter(rows.branches.keys() - self._branches), ("", None))
            pace.agree(Unproven("a branch depends on the whole batch", line) if line else None)
        return rows

    def _test_whole(self, part: Part) -> None:
        is_shown = self._passes_test(part)
        self._most_rows = max(self._most_rows, sum(part.counts)) if is_shown else 0

    def _passes_test(self, part: Part) -> bool:
        """Compare some units with themselves alone. False if none has a gradient to compare."""
        passes, pace = self._passes, self._passes.pace
        may_widen = _roundoff(passes, part) < 2.0**-11
        with passes.one(TRIAL), steady(sum(part.counts), passes.device, may_widen):
            drawn = drawn_state()
            rows = together.rows_of(passes, part.of(range(len(part.counts))), self._branches)
            has_drawn = drawn != drawn_state()
        pace.agree(Unproven(_OTHER_DRAWS, lines.of_function(passes.loss)) if has_drawn else None)
        search, failure = _Search(part, rows), None
        for unit in pace.in_turn(search):
            with passes.one(TRIAL), steady(1, passes.device, may_widen):
                found = alone.gradient_of(passes, part.batch(passes.device, unit or 0)[0])
            if unit is not None and (failure := self._compare(part, rows, search, unit, *found)):
                search.stop()
        pace.agree(failure)
        self._branches.update(rows.branches)
        return search.is_shown

    def _compare(
        self,
        part: Part,
        rows: together.Rows,
        search: "_Search",
        unit: int,
        loss: Tensor,
        reference: Mapping[Tensor, Tensor],
    ) -> Unproven | None:
        start, count = part.span(unit)
        own = slice(start, start + count)
        squares = torch.zeros(3, dtype=torch.float64, device=loss.device)
        with torch.no_grad(), without_autocast(loss):
            for param in reference.keys() | rows.gradients.keys():
                theirs = ours = loss.new_zeros(())
                if param in reference:
                    theirs = widened(reference[param])
                if param in rows.gradients:
                    ours = rows.gradients[param].of_units(own, 1).examples(slice(None))[0] / count
                norms = [torch.linalg.vector_norm(each) for each in (ours, theirs, ours - theirs)]
                squares += torch.stack([norm.double() for norm in norms]).square()
        *sizes, gap = (size if size < math.inf else 0.0 for size in squares.sqrt().tolist())
        if not any(sizes):  # neither would add anything to the sum
            return None
        search.note_gradient(unit)
        error = gap / max(sizes) if all(sizes) else 1.0
        roundoff = _roundoff(self._passes, part, with_products=True)
        tolerance = next(each for least, each in _TOLERANCES.items() if roundoff <= least)
        is_level = math.isclose(rows.losses[own].double().mean(), loss, rel_tol=tolerance.loss)
        if error <= (tolerance.kink if is_level else tolerance.gradient):
            return None
        cure = _PADDING if any(field.shapes for field in part.fields.values()) else _SIZE
        line = lines.of_function(self._passes.loss)
        return Unproven(_DIFFERS.format(error) + cure, line, is_final=error > tolerance.kink)


class _Search:
    """The units to compare: from each of some lists, the first that has a gradient.

    Attributes:
        is_shown: Each list has had one.
    """

    def __init__(self, part: Part, rows: together.Rows) -> None:
        units = range(len(part.counts))
        owners = [unit for unit, count in enumerate(part.counts) for _ in range(count)]
        self._lists: list[Sequence[int]] = [units[::-1], units]
        self._lists += [[owners[row] for row in each] for each in rows.branches.values()]
        for field in part.fields.values():
            if padded := field.padded():
                self._lists.append(_descending(padded, len(padded)))
        self._tried: dict[int, bool] = {}
        self.is_shown = True

    def note_gradient(self, unit: int) -> None:
        self._tried[unit] = True

    def stop(self) -> None:
        self._lists = []

    def __iter__(self) -> Iterator[int]:
        while self._lists:
            for unit in self._lists.pop():
                if unit not in self._tried:
                    self._tried[unit] = False
                    yield unit
                if self._tried[unit]:
                    break
            else:
                self.is_shown = False


def _descending(padded: list[int], count: int) -> list[int]:
    """The most padded units."""
    units = (unit for unit, amount in enumerate(padded) if amount)
    return sorted(units, key=padded.__getitem__, reverse=True)[:count]


def _few(part: Part, padded: list[list[int]]) -> list[int]:
    units = {*itertools.chain(*(_descending(each, _MOST_PADDED) for each in padded))}
    return sorted(units if len(units) > 1 else units | {0, len(part.counts) - 1})


def _kind(part: Part) -> tuple[Any, ...]:
    """All of a part's form but its number of rows."""
    return tuple(
        (
            path,
            f.values.shape[: f.axis],
            f.values.shape[f.axis + 1 :],
            f.padding and repr(f.padding),
        )
        for path, f in part.fields.items()
    )


def _versions(part: Part) -> list[int]:
    return [_torch_compat.version_or_zero(field.values) for field in part.fields.values()]


def _roundoff(passes: Passes, part: Part, with_products: bool = False) -> float:
    """That of the coarsest weights, or of half-precision inputs."""
    weights = [*passes.model.parameters(), *passes.pace.stand_for(passes.params)]
    dtypes = {tensor.dtype for tensor in weights if tensor.is_floating_point()}
    inputs = (leaf for leaf in batches.leaves(part.template).values() if isinstance(leaf, Tensor))
    dtypes |= {tensor.dtype for tensor in inputs} & {torch.float16, torch.bfloat16}
    found = [min(torch.finfo(dtype).eps / 2, 2.0**-8) for dtype in dtypes]
    if with_products and torch.float32 in dtypes:
        found.append(input_roundoff(passes.device, torch.float32))
        if passes.device.type == "cuda" and any(tensor.ndim > 2 for tensor in weights):
            found.append(2.0**-10)  # cuDNN's convolutions take TF32 unless told otherwise
    return max(found)
