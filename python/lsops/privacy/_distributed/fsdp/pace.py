"""Keeps a run's passes in step over the ranks of a sharded model, each of which gathers weights."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._clipping.one_pass.terms import without_autocast
from ..._clipping.passes import Pace
from . import units
from .lockstep import Lockstep, OtherUnits
from .recorder import ShardedRecorder
from .sums import ShardedSum


class ShardedPace(Pace):
    is_sharded = True
    recorder: ShardedRecorder

    def __init__(self, model: nn.Module, total: ShardedSum) -> None:
        self._lockstep, self._total = Lockstep(units.mesh_of(model)), total
        super().__init__(ShardedRecorder(model, self._lockstep))

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        self.recorder.reshard()  # an evaluation leaves the root gathered
        self.recorder.install()
        try:
            yield
        finally:
            self.recorder.remove()

    def any(self, flag: bool) -> bool:
        return self._lockstep.any(flag)

    def first(self, error: Exception | None) -> Exception | None:
        try:
            has_error = self.any(error is not None)
        except OtherUnits:  # the error has cut this rank's pass short, and now the others' too
            has_error = self.any(True)
        return next(filter(None, self._lockstep.gather(error))) if has_error else None

    def stand_for(self, params: Sequence[Tensor]) -> dict[Tensor, Tensor]:
        wanted = set(params)
        return {whole: shard for whole, shard in self.recorder.shard_of.items() if shard in wanted}

    def after_pass(self, has_failed: bool) -> None:
        model: Any = self.recorder.model
        if has_failed and hasattr(model, "reset_iter_state"):  # from torch 2.13 on
            model.reset_iter_state()
        self.recorder.reshard()

    def after_round(self) -> None:
        self._total.prepare()
        self._total.open_with_zeros()
        with torch.no_grad(), without_autocast(self._total.buffers[0]):
            self._total.scatter(self._lockstep.group, takes_lone_row=True)
