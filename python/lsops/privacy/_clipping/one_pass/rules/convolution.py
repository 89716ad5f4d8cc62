"""Convolutions in one to three dimensions, and their transposes."""

import itertools
import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ....._ops.grad_samples import Geometry, conv_samples
from ....._ops.staging import math_dtype
from ..terms import Dense, Outer, Term, Weights, gram
from .site import Site


class Patches(Outer):
    """The outer product of a convolution's result gradient and the patches of its input.

    Both tensors have the axes (examples, each one's rows, channels, *places). The patches are
    several times the input's size, and slow to gather on a CPU, so they are avoided or not kept.
    """

    def __init__(self, grad: Tensor, x: Tensor, geometry: Geometry) -> None:
        self._grad, self._x, self._geometry = grad, x, geometry
        self._places, self._taps = grad.shape[3:], math.prod(geometry.kernel)
        self.positions = grad.shape[1] * self._places.numel()
        self.m, self.n = grad.shape[2], x.shape[2] // geometry.groups * self._taps

    def tensors(self) -> tuple[Tensor, Tensor]:
        return self._grad, self._x

    def like(self, *tensors: Tensor) -> "Patches":
        return Patches(tensors[0], tensors[1], self._geometry)

    def form(self) -> Hashable:
        return super().form(), self._geometry

    def _left(self) -> Tensor:
        return self._grad.flatten(3).mT.flatten(1, 2)

    def _steps(self, strides: Sequence[int]) -> tuple[list[int], list[int]]:
        """For an input with these strides, those from place to place and from tap to tap."""
        _, stride, _, dilation, _ = self._geometry
        return [list(map(operator.mul, strides, each)) for each in (stride, dilation)]  # type: ignore[return-value]

    def factors(self) -> tuple[Tensor, Tensor]:
        x = self._geometry.padded(self._x.flatten(0, 1), self._places)
        places, taps = self._steps(x.stride()[2:])
        shape = (len(x), *self._places, x.shape[1], *self._geometry.kernel)
        patches = x.as_strided(shape, (x.stride(0), *places, x.stride(1), *taps))
        return self._left(), patches.reshape(len(self._x), self.positions, self.n)

    def is_cheaper_than_dense(self) -> bool:
        return self._geometry.groups == 1 and super().is_cheaper_than_dense()

    def is_rank_one(self) -> bool:
        return False  # its factors are not at hand

    def dense(self) -> Tensor:
        each, is_large = self._grad.shape[1], self.m > self._places.numel()
        if each > 1 and is_large and self._geometry.groups == 1:  # patches take less memory
            return super().dense()
        found = conv_samples(self._grad.flatten(0, 1), self._x.flatten(0, 1), *self._geometry)
        return found if each == 1 else found.unflatten(0, (-1, each)).sum(1)

    def grams(self, dtype: torch.dtype, cache: dict[Any, Any]) -> list[Tensor]:
        each, sizes = self._x.shape[1], self._x.shape[3:]
        if sizes.numel() ** 2 > 4 * self._taps * self._places.numel() ** 2:
            return [gram(factor, dtype) for factor in self.factors()]
        # Two patches' inner product sums that of two pixels over the taps.
        pairs = gram(self._x.flatten(3).mT.flatten(1, 2), dtype)
        margins = self._geometry.margins(sizes, self._places)
        pairs = functional.pad(pairs.view(-1, *(each, *sizes) * 2), [*margins, 0, 0, *margins])
        first, second = pairs.stride()[1 : 2 + len(sizes)], pairs.stride()[2 + len(sizes) :]
        (places, taps), (other_places, other_taps) = self._steps(first[1:]), self._steps(second[1:])
        shape = (*self._geometry.kernel, len(pairs), *(each, *self._places) * 2)
        strides = pairs.stride(0), first[0], *places, second[0], *other_places
        shifted = pairs.as_strided(shape, (*map(operator.add, taps, other_taps), *strides))
        if shifted.is_cpu:  # where torch sums over such strides five times as slowly
            patches = shifted.new_zeros(shape[len(sizes) :])
            for tap in itertools.product(*map(range, self._geometry.kernel)):
                patches += shifted[tap]
        else:
            patches = shifted.sum(tuple(range(len(sizes))))
        return [gram(self._left(), dtype), patches.view(-1, self.positions, self.positions)]

    def add_to(self, total: Tensor, weights: Weights, is_first: bool) -> None:
        if not total.is_cpu:  # cuDNN may pick an algorithm with more rounding than a product has
            super().add_to(total, weights, is_first)
            return
        grad, x = (weights.kept(each.to(total.dtype)) for each in (self._grad, self._x))
        found = self._geometry.weight_gradient(weights.scaled(grad).flatten(0, 1), x.flatten(0, 1))
        total.copy_(found) if is_first else total.add_(found)


def _each(value: Any, count: int) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (int(value),)
    return values * count if len(values) == 1 else values


def _site(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, is_transposed: bool
) -> Site:
    is_batched = input.ndim == weight.ndim

    def terms(grad: Tensor, x: Tensor, wanted: Sequence[bool]) -> list[Term | None]:
        grad, x = (grad, x) if is_batched else (grad[:, None], x[:, None])
        # A transposed convolution is a convolution's backward pass, with the roles exchanged.
        patches = Patches(x, grad, geometry) if is_transposed else Patches(grad, x, geometry)
        axes, dtype = (1, *range(3, grad.ndim)), math_dtype(grad.dtype)
        return [patches, Dense(grad.sum(axes, dtype=dtype)) if wanted[1] else None]

    return Site(input, (weight, bias), terms)


def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Site:
    kernel = tuple(weight.shape[2:])
    dilation = _each(dilation, len(kernel))
    if isinstance(padding, str):  # an odd total of "same" has its extra at the end
        reaches = (gap * (size - 1) for gap, size in zip(dilation, kernel, strict=True))
        padding = [reach // 2 if padding == "same" else 0 for reach in reaches]
    stride, padding = _each(stride, len(kernel)), _each(padding, len(kernel))
    return _site(input, weight, bias, Geometry(kernel, stride, padding, dilation, groups), False)


def transposed(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Site:
    kernel = tuple(weight.shape[2:])
    stride, padding, dilation = (_each(each, len(kernel)) for each in (stride, padding, dilation))
    return _site(input, weight, bias, Geometry(kernel, stride, padding, dilation, groups), True)
