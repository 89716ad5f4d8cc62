"""Takes the terms of a script's backward passes to the clipped sum."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..._clipped_sum import ClippedSum
from ..released import is_released
from .recorder import Recorder
from .taps import RUN_SERVES_IT
from .terms import Gradient, without_autocast
from .two_passes import TwoPasses


class OnePassClipper:
    """Clips a backward pass's examples at the next step or forward pass, whichever comes first."""

    stores_examples = False

    def __init__(
        self, recorder: Recorder, is_mean: bool, doubt_if: Callable[[Tensor, str], None]
    ) -> None:
        self.recorder, self._is_mean, self._doubt_if = recorder, is_mean, doubt_if

    def attach(self, total: ClippedSum, record: Callable[..., Any]) -> None:
        """``record(call, args, kwargs)`` runs each forward pass under a recording."""
        self._total, self._added = total, 0
        self._known, self._two_passes = -1, TwoPasses(self.recorder, total, self._is_mean)
        self.recorder.before_forward, self.recorder.record = self._before_forward, record

    @contextlib.contextmanager
    def sparing_memory(self, send_back: Callable[[], bool]) -> Iterator[None]:
        """Goes around a backward pass, which ``send_back`` may first run without any effect."""
        recorder = self.recorder
        is_served = not (self.stores_examples or recorder.frees_params)
        part = recorder.next_part = self._two_passes.second(send_back) if is_served else None
        try:
            yield
        finally:
            recorder.next_part = None
        if part is not None and part.fault is None:
            self._before_forward()

    def count(self) -> int:
        return self._added + len(self.recorder.parts)

    def add(self) -> None:
        try:
            self._check_no_raw_gradient()
            if not self.count():
                raise ValueError(
                    "there are no gradients to step on; call backward() on a loss of the model's "
                    "output before each step(), and call the model itself, not its forward method"
                )
            self._add_parts()
        except BaseException:
            self.discard()
            raise
        self._added = 0

    def discard(self) -> None:
        while self.recorder.parts:
            self.recorder.parts.pop().drop()
        if self._added:
            self._total.discard()
        self._added = 0

    def _before_forward(self) -> None:
        params = self._total.everything()
        if len(params) != self._known:
            self._known = len(params)
            self.recorder.find_parameters()
        for param in params:  # an earlier step's, if zero_grad was left out
            if param.grad is not None and is_released(param.grad):
                param.grad = None
        self._total.free_if_large()
        parts = self.recorder.parts  # a refused one waits for zero_grad, or fails the step
        if parts and not any(part.fault for part in parts):
            self._total.prepare()
            try:
                with torch.no_grad():
                    self._add_parts()
            except BaseException:
                self.discard()
                raise

    def _check_no_raw_gradient(self) -> None:
        for param in self._total.params:
            if param.grad is not None and not is_released(param.grad):
                raise ValueError(f"{self.recorder.unseen_use(param)}. {RUN_SERVES_IT}")

    def _add_parts(self) -> None:
        if not self._total.params:
            raise ValueError("the optimizer has no trainable parameter")
        with without_autocast(self._total.buffers[0]):
            while self.recorder.parts:
                self._added += 1
                part = self.recorder.parts.pop(0)
                found = part.close()
                for flag, reason in part.suspicions:
                    self._doubt_if(flag, reason)
                self._add_gradients(found, part.size if self._is_mean else 1, part.size)

    def _add_gradients(self, found: dict[Tensor, Gradient], scale: int, size: int) -> None:
        self._total.add_terms(found, scale, size)
