"""Per-example gradients that are stored in ``p.grad_sample``, for scripts that read or set it."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _checks, _torch_compat
from .._clipped_sum import ClippedSum
from .one_pass.clipper import OnePassClipper
from .one_pass.terms import Gradient

_Batch = tuple[list[Tensor], list[Tensor]]  # parameters, and their per-example gradients


class DenseClipper(OnePassClipper):
    """Makes the tracker's terms dense when a backward pass ends, and clips what the step finds."""

    stores_examples = True

    def attach(self, total: ClippedSum, record: Callable[..., Any]) -> None:
        super().attach(total, record)
        self._stored = GradSampleClipper(total)
        self._written: set[Tensor] = set()
        self.recorder.after_backward = self._after_backward

    @_torch_compat.outside_compiler
    def _after_backward(self) -> None:
        self._before_forward()

    def _add_gradients(self, found: dict[Tensor, Gradient], scale: int, size: int) -> None:
        if self._added == 1:
            self._clear()
        for param in {*self._total.params, *found}:
            if param in found:
                gradient = found.pop(param)
                samples = gradient.examples(slice(None))  # new, unless the terms were dense
                samples = samples.mul_(scale) if gradient.dense is None else samples * scale
                samples = samples.to(param.dtype)
            else:  # which this pass has not used
                samples = torch.zeros_like(param).expand(size, *param.shape).clone()
            earlier = getattr(param, "grad_sample", None)
            pieces = [*_pieces(earlier), samples]
            self._written.add(param)
            param.grad_sample = pieces if len(pieces) > 1 else samples  # type: ignore[attr-defined]

    def add(self) -> None:
        super().add()
        self._stored.add()

    def discard(self) -> None:
        self._added = 0  # the sum has nothing of them yet
        super().discard()
        self._clear()

    def _clear(self) -> None:
        while self._written:
            self._written.pop().grad_sample = None  # type: ignore[attr-defined]


class GradSampleClipper:
    """Clips whatever is in ``grad_sample``: a tensor, or a list of them for several passes."""

    stores_examples = True

    def __init__(self, total: ClippedSum) -> None:
        self._total = total

    def batches(self) -> list[Tensor]:
        """One parameter's gradients from each backward pass that waits for a step."""
        for param in self._total.everything():
            samples = getattr(param, "grad_sample", None)
            if found := [p for p in _pieces(samples) if isinstance(p, Tensor) and not _is_used(p)]:
                return found
        return []

    def count(self) -> int:
        return len(self.batches())

    def add(self) -> None:
        total = self._total
        batches = _batches(total.params)
        if not batches and all(getattr(p, "grad_sample", None) is None for p in total.everything()):
            raise ValueError(
                "no parameter has a grad_sample: run backward() on a model from "
                "PrivacyEngine.make_private, or set p.grad_sample to "
                "the per-example gradients, for example from torch.func"
            )
        for batch in batches:
            _check(*batch)
        if not batches:
            total.open_with_zeros()
        for params, samples in batches:
            total.add_examples(params, samples)
            for piece in samples:
                piece.lsops_is_used = True  # type: ignore[attr-defined]

    def discard(self) -> None:
        for param in self._total.everything():
            param.grad_sample = None  # type: ignore[attr-defined]


def _check(params: list[Tensor], samples: list[Tensor]) -> None:
    """What ``clip_sum_`` checks, before any of several calls, and with the parameter's name."""
    for param, piece in zip(params, samples, strict=True):
        _checks.real_dense("grad_sample", piece)
        if piece.ndim == 0 or piece.shape[1:] != param.shape:
            raise ValueError(
                f"the grad_sample of {_name(param)} must have the shape (batch size, "
                f"*parameter shape), got {tuple(piece.shape)} for {tuple(param.shape)}"
            )
        if piece.device != param.device:
            raise ValueError(
                f"grad_sample is on the device {piece.device}, but its parameter on {param.device}"
            )
        if len(piece) != len(samples[0]):
            raise ValueError(
                f"the grad_sample of {_name(param)} has batch size {len(piece)}, but that of "
                f"{_name(params[0])} has {len(samples[0])}; give each one gradient for each example"
            )


def _name(param: Tensor) -> str:
    return f"a parameter of shape {tuple(param.shape)}"


def _is_used(samples: Tensor) -> bool:
    return hasattr(samples, "lsops_is_used")


def _pieces(samples: Any) -> list[Tensor]:
    return [] if samples is None else samples if isinstance(samples, list) else [samples]


def _batches(params: Sequence[Tensor]) -> list[_Batch]:
    """Each batch that backward passes have left in ``grad_sample``, if any parameter has one."""
    owners, found, dropped = [], [], False
    for param in params:
        samples = getattr(param, "grad_sample", None)
        if samples is None:
            dropped = dropped or param.grad is not None
            continue
        for piece in _pieces(samples):
            if not isinstance(piece, Tensor):
                raise TypeError(
                    f"grad_sample must be a tensor or a list of them, got {type(piece).__name__}"
                )
            if piece.is_meta:  # the operators would only trace, and leave the last step's sums
                raise ValueError("grad_sample is on the meta device, and holds no values")
            if _is_used(piece):
                raise ValueError(
                    "these per-example gradients were already used in a step; "
                    "call zero_grad() and compute new ones before each step()"
                )
        owners.append(param)
        found.append(_pieces(samples))
    if dropped and owners:
        warnings.warn(
            "a parameter has a .grad but no grad_sample, so it is trained on noise alone",
            stacklevel=2,
        )
    counts = set(map(len, found))
    if len(counts) > 1:
        raise ValueError(
            f"the parameters hold different numbers of accumulated batches, {sorted(counts)}, so "
            "their examples cannot be matched"
        )
    return [(owners, list(samples)) for samples in zip(*found, strict=True)]
