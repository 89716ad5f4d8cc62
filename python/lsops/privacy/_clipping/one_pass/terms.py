"""A parameter's per-example gradients, in forms that are cheaper than the gradients themselves.

Every tensor here has the examples on its first axis. Norms and sums are formed in float32 or
float64, whatever the factors' type.
"""

import contextlib
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .... import _torch_compat
from ...._ops.staging import math_dtype

# Two Gram matrices take T^2 (m + n) products, and the weighted product then T m n more. The dense
# gradients take T m n, and three trips through memory.
_GRAM_SHARE = 0.6
_ROUNDOFFS = {"tf32": 2.0**-10, "bf16": 2.0**-8}
_NOTHING = contextlib.nullcontext()
_version = _torch_compat.version_of


def without_autocast(tensor: Tensor) -> Any:
    kind = "cpu" if tensor.is_cpu else tensor.device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else _NOTHING


def widened(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def _plain(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return (tensor if tensor.dtype is dtype else tensor.to(dtype)).contiguous()


def by_unit(tensor: Tensor, rows: slice, units: int) -> Tensor:
    """Some rows as so many units, each of which has its rows' positions one after another."""
    return torch.unflatten(tensor[rows], 0, (units, -1)).flatten(1, 2)


class Dense(NamedTuple):
    """Example b's gradient is ``values[b]``."""

    values: Tensor


class Outer:
    """Example b's gradient is ``left[b].T @ right[b]``, for factors of shape (B, T, m or n)."""

    def __init__(self, left: Tensor, right: Tensor) -> None:
        self.left, self.right = left, right
        (_, self.positions, self.m), self.n = left.shape, right.shape[2]

    def factors(self) -> tuple[Tensor, Tensor]:
        return self.left, self.right

    def tensors(self) -> tuple[Tensor, Tensor]:
        """What it keeps, in order to make the factors."""
        return self.left, self.right

    def of_units(self, rows: slice, units: int) -> "Outer":
        return Outer(*(by_unit(tensor, rows, units) for tensor in self.tensors()))

    def is_cheaper_than_dense(self) -> bool:
        positions = self.positions
        return positions == 1 or positions * (self.m + self.n) < _GRAM_SHARE * self.m * self.n

    def is_rank_one(self) -> bool:
        return self.positions == 1

    def dense(self) -> Tensor:
        left, right = self.factors()
        dtype = math_dtype(torch.promote_types(left.dtype, right.dtype))
        return left.to(dtype).mT @ right.to(dtype)

    def grams(self, dtype: torch.dtype, cache: dict[Any, Tensor]) -> list[Tensor]:
        """Each factor's Gram matrices. Layers that share an input share those of it."""
        keys = [(each.data_ptr(), each.shape, each.stride(), dtype) for each in self.factors()]
        for key, factor in zip(keys, self.factors(), strict=True):
            if key not in cache:
                cache[key] = gram(factor.to(dtype))
        return [cache[key] for key in keys]

    def add_to(self, total: Tensor, weights: "Weights", is_first: bool) -> None:
        left, right = self.factors()
        left, right = weights.kept(left.to(total.dtype)), weights.kept(right.to(total.dtype))
        left, right = (
            (weights.scaled(left), right) if self.m <= self.n else (left, weights.scaled(right))
        )
        matrix = total.view(self.m, self.n)
        matrix.addmm_(left.flatten(0, 1).T, right.flatten(0, 1), beta=0 if is_first else 1)


def gram(factor: Tensor) -> Tensor:
    found: Tensor = torch.ops.lsops.gram_matrices(factor)
    return found


class Rows(NamedTuple):
    """Example b's gradient has ``values[b, t]`` added to row ``rows[b, t]`` of a table."""

    rows: Tensor
    values: Tensor

    def coalesced(self, dtype: torch.dtype) -> "Rows":
        """The same gradients, in which only one of an example's entries for a row is not zero."""
        rows, order = self.rows.long().contiguous().sort(dim=1)
        size, positions = rows.shape
        first = torch.empty_like(rows).scatter_(1, order, torch.searchsorted(rows, rows))
        first += torch.arange(size, device=rows.device)[:, None] * positions
        values = self.values.to(dtype).flatten(0, 1)
        merged = values.new_zeros(values.shape).index_add_(0, first.flatten(), values)
        return Rows(rows, merged.view(self.values.shape))


Term = Dense | Outer | Rows


class Weights:
    """Each example's clipping factor, in float64. A zero drops its example, by selection."""

    def __init__(self, factors: Tensor, norms: Tensor) -> None:
        self.factors, self.norms = factors, norms
        self._scales: dict[torch.dtype, Tensor] = {}

    @functools.cached_property
    def _is_kept(self) -> Tensor | None:
        return None if self.factors.is_cpu and self.factors.all() else self.factors != 0

    def kept(self, tensor: Tensor) -> Tensor:
        if self._is_kept is None:
            return tensor
        return tensor.where(self._is_kept.view(-1, *[1] * (tensor.ndim - 1)), 0)

    def scaled(self, tensor: Tensor) -> Tensor:
        if tensor.dtype not in self._scales:
            self._scales[tensor.dtype] = self.factors.to(tensor.dtype)
        return tensor * self._scales[tensor.dtype].view(-1, *[1] * (tensor.ndim - 1))


class Gradient:
    """The terms from all uses of one parameter, or of a value that is made from parameters."""

    def __init__(self, shape: torch.Size, dtype: torch.dtype) -> None:
        self.shape, self.dtype = shape, dtype if dtype.is_complex else math_dtype(dtype)
        self.dense: Tensor | None = None  # each example's elements in order, in any shape
        self.outers: list[Outer] = []
        self.rows: list[Rows] = []
        # Terms are not copied, so their tensors' versions tell whether they still hold the values.
        self._versions: list[tuple[Tensor, int]] = []
        self._dense_version = 0

    def add(self, term: Term) -> None:
        if isinstance(term, Dense):
            values = _plain(term.values, self.dtype)
            if self.dense is None:
                self.dense, self._dense_version = values, _version(values)
            else:  # any change so far stays in the difference
                self._dense_version -= _version(self.dense)
                self.dense = values.view(self.dense.shape) + self.dense
        elif isinstance(term, Rows):
            self.rows.append(term)
            self._versions.append((term.values, _version(term.values)))
        elif term.is_cheaper_than_dense():
            self.outers.append(term)
            self._versions += [(tensor, _version(tensor)) for tensor in term.tensors()]
        else:
            self.add(Dense(term.dense()))

    def was_changed(self) -> bool:
        """Whether a term was written to since it was added. Ask once, after the last term."""
        versions, self._versions = self._versions, []
        if self.dense is not None and _version(self.dense) != self._dense_version:
            return True
        return any(_version(tensor) != version for tensor, version in versions)

    def of_units(self, rows: slice, units: int) -> "Gradient":
        """The sums over so many equal runs of these rows."""
        result = Gradient(self.shape, self.dtype)
        if self.dense is not None:
            dense = torch.unflatten(self.dense[rows], 0, (units, -1))
            result.add(Dense(dense.sum(1) if dense.shape[1] > 1 else dense))
        for outer in self.outers:
            result.add(outer.of_units(rows, units))
        for term in self.rows:
            result.add(Rows(*(by_unit(tensor, rows, units) for tensor in term)))
        return result

    def settled(self) -> "Gradient":
        """Leave dense gradients, or at most one outer product and one set of rows."""
        if len(self.outers) > 1:
            lefts, rights = zip(*(outer.factors() for outer in self.outers), strict=True)
            self.outers = [Outer(torch.cat(lefts, 1), torch.cat(rights, 1))]
        if len(self.rows) > 1:
            self.rows = [Rows(*(torch.cat(parts, 1) for parts in zip(*self.rows, strict=True)))]
        if self.rows:
            self.rows = [self.rows[0].coalesced(self.dtype)]
        is_costly = self.outers and not self.outers[0].is_cheaper_than_dense()
        if (self.outers or self.rows) and (is_costly or self.dense is not None):
            self.dense, self.outers, self.rows = self.examples(slice(None)).contiguous(), [], []
        return self

    def examples(self, some: slice) -> Tensor:
        """The gradients of some examples, whole."""
        parts = [] if self.dense is None else [self.dense[some][..., None].flatten(1)]
        for outer in self.outers:
            left, right = (factor[some].to(self.dtype) for factor in outer.factors())
            parts.append((left.mT @ right).flatten(1))
        for rows, values in self.rows:
            values = values[some].to(self.dtype)
            table = values.new_zeros((len(values), self.shape[0], values.shape[2]))
            index = rows[some, :, None].long().expand_as(values)
            parts.append(table.scatter_add_(1, index, values).flatten(1))
        return sum(parts[1:], parts[0]).view(len(parts[0]), *self.shape)

    def is_rank_one(self) -> bool:
        """Whether it is dense, or one outer product of two vectors."""
        if self.rows or len(self.outers) > (self.dense is None):
            return False
        return all(outer.is_rank_one() for outer in self.outers)

    def rank_one(self) -> tuple[Tensor | None, Tensor] | None:
        """The arguments of ``clip_outer_`` that give this gradient's norms, if there are any."""
        if self.dense is not None:
            return None, self.dense
        if not self.outers:
            return None, self.rows[0].values
        if self.rows or not self.outers[0].is_rank_one():
            return None
        left, right = self.outers[0].factors()
        return _plain(left, self.dtype), _plain(right, self.dtype)

    def squares(self, cache: dict[Any, Tensor]) -> tuple[Tensor, Tensor]:
        """Each example's squared norm by Gram matrices, and a bound on its rounding error.

        A Gram entry that sums k products is off by about sqrt(k) u times the product of the two
        vectors' lengths, for the unit roundoff u. So the squared norm is off by about
        (sqrt(m) + sqrt(n)) u S^2, where S sums |left[t]| |right[t]| over the positions. That
        matters when positions cancel, and the norm is far below S. The bound takes four times it.
        """
        outer, info = self.outers[0], torch.finfo(self.dtype)
        left, right = outer.grams(self.dtype, cache)
        squares = torch.linalg.vecdot(left.flatten(1), right.flatten(1)).double()
        lefts, rights = (each.diagonal(0, 1, 2).double() for each in (left, right))
        spread = (lefts * rights).sqrt().sum(1)
        # Products that underflow are missing from the Gram matrices.
        squares += (outer.m * rights + outer.n * lefts).sum(1) * (info.tiny * outer.positions)
        for rows, values in self.rows:
            picked = outer.left.gather(2, rows[:, None].expand(-1, outer.positions, -1))
            products = picked.to(self.dtype) * (outer.right.to(self.dtype) @ values.mT)
            lengths = torch.linalg.vector_norm(values, dim=2).double()
            squares += 2 * products.sum((1, 2)) + lengths.square().sum(1)
            spread += lengths.sum(1)
        squares = squares.clamp(min=0)
        if coarse := input_roundoff(left.device, left.dtype):
            squares = (squares.sqrt() + 4 * coarse * spread).square()
        return squares, spread.square() * (2 * info.eps * (outer.m**0.5 + outer.n**0.5))

    def add_to(self, total: Tensor, weights: Weights, is_first: bool) -> None:
        """Add the weighted terms that are not dense to ``total``, or put them there."""
        for outer in self.outers:
            outer.add_to(total, weights, is_first)
        if self.rows and is_first and not self.outers:
            total.zero_()
        for rows, values in self.rows:
            values = weights.scaled(weights.kept(values)).flatten(0, 1)
            total.view(self.shape[0], -1).index_add_(0, rows.flatten(), values)


def input_roundoff(device: torch.device, dtype: torch.dtype) -> float:
    """By how much torch's matrix products are allowed to cut their float32 operands, if at all."""
    if dtype != torch.float32:
        return 0.0
    cpu: Any = torch.backends.mkldnn
    users = (cpu.matmul, cpu.conv) if device.type == "cpu" else (torch.backends.cuda.matmul,)
    return max(_ROUNDOFFS.get(user.fp32_precision, 0.0) for user in users)
