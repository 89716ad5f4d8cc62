"""The numbers by which a loop scales a batch's tensors. Tags say nothing of those.

A number that depends on the whole batch lets one example change every other's gradient: a value
that was read with ``item()``, the length to which the batch was padded, or its count of rows.
"""

import math
import numbers
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._clipping import lines
from .._clipping.one_pass.axes import TOTAL, WHOLE, Axis, Lost
from .._clipping.one_pass.call import Call
from .outside import is_odd

UNSURE = frozenset({"unsure"})
_PRODUCTS = {"mul", "rmul", "imul", "multiply"}
_QUOTIENTS = {"div", "truediv", "itruediv", "true_divide", "divide"}
_SMALL_COUNT = 10  # up to this, a count that was read is too likely to equal a constant
_LARGE = 1 << 20  # elements
_CONSTANTS = (math.pi, math.log(2), math.log(2 * math.pi), math.log(2 * math.pi) / 2)
_READ = Lost(
    "uses a number that was read from the whole batch, so one example changes every other's "
    "gradient; take such statistics within each example"
)
_COUNT = "divides by a count over the whole batch; divide each example's loss by its own"
_LENGTH = (
    "divides by the length to which the batch is padded, which its longest example decides; "
    "divide by each example's own length, or pad all examples to one length. If the number is a "
    "constant, give it as a tensor"
)


class Lineage(NamedTuple):
    """What has gone into a tensor.

    Attributes:
        reductions: How its terms were joined over the batch: "sum", "mean", or "unsure" if a
            factor may have turned one into the other.
        factor: What the total has been multiplied by since, and ``divisor`` the last divisor.
        suspects: Numbers that are the batch's, unless an earlier batch shows them to be constants.
        flags: Faults whose presence only a device knows.
        is_sorted: The batch's values have decided the order of its rows.
        is_output: It comes from the model.
    """

    reductions: frozenset[str] = frozenset()
    factor: float = 1.0
    divisor: float = 1.0
    suspects: tuple[tuple[Any, Lost], ...] = ()
    flags: tuple[tuple[Tensor, Lost], ...] = ()
    is_sorted: bool = False
    is_output: bool = False

    @staticmethod
    def merged(all_: Sequence["Lineage"]) -> "Lineage":
        found = list({id(each): each for each in all_ if each is not PLAIN}.values())
        if len(found) < 2:
            return found[0] if found else PLAIN
        scales = {(each.factor, each.divisor) for each in found}
        return Lineage(
            frozenset().union(*(each.reductions for each in found)),
            *(scales.pop() if len(scales) == 1 else (1.0, 1.0)),
            tuple(dict.fromkeys(suspect for each in found for suspect in each.suspects)),
            tuple({id(flag): flag for each in found for flag in each.flags}.values()),
            any(each.is_sorted for each in found),
            any(each.is_output for each in found),
        )


PLAIN = Lineage()


class Numbers:
    """Those of one batch.

    Attributes:
        is_length_kept: The model's outputs have a padded axis too.
        constants: The divisors that were seen not to be the batch's.
        knows_lengths: The loop may have them from a list or a text, and not only from a shape.
    """

    def __init__(self, size: int) -> None:
        self._size, self.knows_lengths = size, False
        self._asked: set[int] = set()
        self._lengths: set[int] = set()
        self._values: list[float] = []
        self._counts: set[float] = set()
        self._ends: set[int] = set()
        self.is_length_kept = False
        self.constants: set[Any] = set()

    def note_lengths(self, lengths: Collection[int]) -> None:
        """Those to which the batch is padded. A loop may shift them by one."""
        self._lengths |= {each - shift for each in lengths for shift in (0, 1)} - {0, 1}

    def note_sizes(self, sizes: Any) -> None:
        """Those that the loop has asked for. Without one, it cannot divide by a length."""
        self._asked.update(sizes if isinstance(sizes, tuple) else (sizes,))

    def take(self, other: "Numbers") -> None:
        """Those of unmarked inputs that have turned out to be this batch's."""
        self.is_length_kept |= other.is_length_kept
        self.knows_lengths = True

    def _knows(self, lengths: set[Any]) -> bool:
        asked = self._asked - {self._size, 0}
        is_asked = (not size % (n + shift) for size in asked for n in lengths for shift in (0, 1))
        return bool(lengths) and (self.knows_lengths or any(is_asked))

    def note_read(self, tag: Any, value: Any) -> None:
        self.knows_lengths |= type(value) not in (bool, str, float)
        if tag is not TOTAL and type(tag) is not Lost:
            return
        if type(value) is float:
            self._values.append(value)
        if type(value) is int:
            self._ends.add(value)
        if tag is TOTAL and type(value) in (int, float) and value > _SMALL_COUNT:
            self._counts.add(value)

    def note_values(self, tensor: Tensor) -> None:
        """The usual statistics of outputs that have gone to NumPy or a list."""
        if tensor.is_floating_point() and 1 < tensor.numel() < _LARGE:
            own = tensor.detach().float()
            found = own.mean(), own.sum(), own.abs().max(), own.std(), own.std(correction=0)
            self._values += torch.stack(found).tolist()

    def is_read(self, end: Any) -> bool:
        """Whether the end of a slice may be a number that was read from the batch."""
        return type(end) is int and end in self._ends

    def follow(
        self, call: Call, out: Any, tag: Any, lineage: Lineage, is_ragged: bool
    ) -> tuple[Lineage, Any]:
        """The lineage and the tag of a call's result."""
        if not isinstance(out, Tensor):
            return lineage, tag
        if type(tag) is Lost:
            return lineage, tag
        name = call.name.strip("_")
        given = [float(each) for each in call.args if isinstance(each, numbers.Real)]
        if self._values and any(map(self._was_read, (*given, *_others(call)))):
            return lineage, _READ
        has_length = bool(self._lengths) and (self.is_length_kept or not out.requires_grad)
        if name in _PRODUCTS or name in _QUOTIENTS:
            number = given[0] if given else None
            divisor = number and (number if name in _QUOTIENTS else round(1 / number, 6))
            if divisor and divisor % 1 == 0 and divisor != call.size:
                may_be_length = has_length or divisor > _SMALL_COUNT
                is_length = may_be_length and self._knows(
                    {divisor, divisor / call.size} & self._lengths
                )
                reason = _COUNT if divisor in self._counts else _LENGTH if is_length else None
                lineage = self._suspecting(lineage, call, divisor, reason)
            if out.requires_grad:
                lineage = _scaled(lineage, call, tag, number, name in _QUOTIENTS)
        elif name == "mean" or (tag is TOTAL and any(map(call.axis, call.tensors))):
            is_mean = _is_mean(name, call)
            for length in _vanished(call, out, tag) if is_mean and has_length else ():
                reason = _LENGTH if length in self._lengths else None
                lineage = self._suspecting(lineage, call, length, reason)
            is_first = tag is TOTAL and any(map(call.axis, call.tensors))
            if is_first and (is_ragged or (out.requires_grad and not lineage.reductions)):
                kind = UNSURE if "dot" in name or "matmul" in name else {("sum", "mean")[is_mean]}
                lineage = lineage._replace(reductions=frozenset(kind))
        return lineage, tag

    def _was_read(self, number: Any) -> bool:
        """The very object that was read, or one too odd to be near it or its root by chance."""
        if any(number is value for value in self._values):
            return bool(number)
        return is_odd(number) and any(
            math.isclose(each, value, rel_tol=2e-5, abs_tol=2e-5 * (abs(value) > 0.01))
            for value in self._values
            for each in (number, 1 / number, number**2, 1 / number**2)
        )

    def _suspecting(self, lineage: Lineage, call: Call, number: float, reason: Any) -> Lineage:
        key = call.name, number
        if reason is None:
            self.constants.add(key)
            return lineage
        lost = Lost(reason, call.name, line=lines.here())
        return lineage._replace(suspects=(*lineage.suspects, (key, lost)))


def uses_odd_number(call: Call, out: Any, tag: Any) -> bool:
    """Whether an operand may be a statistic of the batch. A factor on a whole loss is a weight."""
    name = call.name.strip("_")
    is_weight = tag is TOTAL and (name in _PRODUCTS or name in _QUOTIENTS) and out.requires_grad
    given, known = (*call.args, *call.kwargs.values()), (1 / call.size, *_CONSTANTS)
    found = (n for n in given if isinstance(n, np.floating) or (is_odd(n) and not is_weight))
    return any(not any(math.isclose(number, each) for each in known) for number in found)


def _others(call: Call) -> list[Any]:
    """The keywords' values, and those of constant tensors that hold one number."""
    small = (t for t in call.tensors if call.tag(t) is None and t.is_cpu and t.numel() == 1)
    return [*call.kwargs.values(), *(t.item() for t in small if t.is_floating_point())]


def _is_mean(name: str, call: Call) -> bool:
    """For a function that joins the examples' terms."""
    is_sum = call.kwargs.get("reduction") == "sum" or call.kwargs.get("size_average") is False
    return not (is_sum or name in ("sum", "nansum", "dot", "matmul"))


def _vanished(call: Call, out: Tensor, tag: Any) -> set[int]:
    """The lengths of an example's axes that a mean has gone over."""

    def lengths(tensor: Tensor, axis: Any) -> set[int]:
        own = {size for dim, size in enumerate(tensor.shape) if dim != getattr(axis, "dim", -1)}
        return own | {getattr(axis, "inner", 1)}

    source = call.tensors[call.name in ("cross_entropy", "nll_loss")]
    return lengths(source, call.tag(source)) - lengths(out, tag)


def _scaled(
    lineage: Lineage, call: Call, tag: Any, number: float | None, is_divisor: bool
) -> Lineage:
    if number is None:  # a constant tensor may hold anything, but an example's own values are safe
        is_own = all(type(call.tag(tensor)) is Axis for tensor in call.tensors)
        return lineage if is_own else lineage._replace(reductions=UNSURE)
    if not number or not math.isfinite(number) or tag == WHOLE:
        return lineage
    factor, size = 1 / number if is_divisor else number, call.size
    may_divide = _is_whole(1 / (factor * size)) or (
        not is_divisor
        and float(f"{factor * size:.3g}") == round(factor * size, 12)
        and factor < 0.1
    )
    if may_divide and ("sum" in lineage.reductions or tag is not TOTAL):
        return lineage._replace(reductions=UNSURE)
    if _is_whole(factor / size) and "sum" not in lineage.reductions:
        lineage = lineage._replace(reductions=UNSURE)
    if tag is not TOTAL:
        return lineage
    return lineage._replace(factor=lineage.factor * factor, divisor=number if is_divisor else 1.0)


def _is_whole(number: float) -> bool:
    return round(number) != 0 and math.isclose(number, round(number), rel_tol=1e-7)
