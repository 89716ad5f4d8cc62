"""The rules for matrix products, ``einsum`` and their kin, which give each axis a letter."""

import string
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..axes import MIXES, UNKNOWN, Axis
from ..call import Call
from .functions import Result, aligned


def subscripts(call: Call) -> tuple[list[Tensor], list[str], str] | None:
    """The operands of a product, and a letter for each axis of theirs and of the result."""
    if call.name == "einsum":
        return _einsum_subscripts(call)
    if any(isinstance(call.kwargs.get(name), Tensor) for name in ("out", "alpha", "beta")):
        return None
    left, right = call.tensors[:2] if call.name == "tensordot" else call.tensors[-2:]
    if call.name == "outer":
        return [left, right], ["m", "n"], "mn"
    if call.name == "tensordot":
        return _tensordot_subscripts(left, right, call.argument(2, ("dims",), 2))
    left, right = (right, left) if call.name == "__rmatmul__" else (left, right)
    batch = string.ascii_uppercase[: max(left.ndim, right.ndim, 2) - 2]
    rows, columns = "m" * (left.ndim > 1), "n" * (right.ndim > 1)
    letters = [(batch + rows + "k")[-left.ndim :], (batch + "k" + columns)[-right.ndim :]]
    return [left, right], letters, batch + rows + columns


def _tensordot_subscripts(
    left: Tensor, right: Tensor, dims: Any
) -> tuple[list[Tensor], list[str], str] | None:
    if isinstance(dims, int):
        dims = range(-dims, 0), range(dims)
    if not all(isinstance(each, Sequence) for each in dims):
        return None
    first, second = string.ascii_lowercase[: left.ndim], list(string.ascii_uppercase[: right.ndim])
    for ours, theirs in zip(*dims, strict=True):
        second[theirs] = first[ours]
    both = first + "".join(second)
    return [left, right], [first, both[left.ndim :]], "".join(c for c in both if both.count(c) == 1)


def _einsum_subscripts(call: Call) -> tuple[list[Tensor], list[str], str] | None:
    if not isinstance(call.args[0], str):
        return None
    inputs, arrow, result = call.args[0].replace(" ", "").partition("->")
    if not arrow:
        result = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    terms = inputs.split(",")
    hidden = [t.ndim - len(s) + 3 for t, s in zip(call.tensors, terms, strict=True) if "..." in s]
    spare = "".join(c for c in string.ascii_letters if c not in inputs)[: max(hidden, default=0)]
    letters = [
        term.replace("...", spare[len(spare) - (tensor.ndim - len(term) + 3) :])
        for tensor, term in zip(call.tensors, terms, strict=True)
    ]
    return call.tensors, letters, result.replace("...", spare)


def product(call: Call, out: Any) -> Result:
    parsed = subscripts(call)
    if parsed is None:
        return UNKNOWN
    operands, letters, result = parsed
    found = {
        (names[axis.dim], axis.inner)
        for tensor, names in zip(operands, letters, strict=True)
        if (axis := call.axis(tensor)) is not None
    }
    if len(operands) < len(call.tensors) and (added := aligned(call, call.tensors[:1])):
        found.add((result[added.dim], added.inner))
    if len(found) > 1:
        return MIXES
    letter, inner = found.pop()
    return Axis(result.index(letter), inner) if letter in result else MIXES


def cdist(call: Call, out: Any) -> Result:
    """As the product of the first operand and the second one's transpose."""
    found = set()
    for tensor, own in zip(call.tensors, (-2, -1), strict=True):
        if axis := aligned(call, [tensor]):
            if axis.dim == -1:
                return MIXES
            found.add(Axis(out.ndim + (own if axis.dim == -2 else axis.dim), axis.inner))
    return found.pop() if len(found) == 1 else MIXES
