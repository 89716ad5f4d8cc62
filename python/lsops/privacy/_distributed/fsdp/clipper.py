"""One-pass clipping that leaves the sums for the ranks to form together."""

import torch
from torch import Tensor

from ..._accounting.ledger import Ledger
from ..._clipping.one_pass.clipper import OnePassClipper
from ..._clipping.one_pass.terms import Gradient, without_autocast
from .lockstep import Lockstep, Note, Point
from .recorder import ShardedRecorder
from .sums import ShardedSum


class ShardedClipper(OnePassClipper):
    """An example's terms are whole on its own rank, so its norm needs no exchange."""

    recorder: ShardedRecorder
    _total: ShardedSum

    def __init__(
        self, recorder: ShardedRecorder, is_mean: bool, ledger: Ledger, lockstep: Lockstep
    ) -> None:
        super().__init__(recorder, is_mean, ledger.doubt_if)
        self._lockstep = lockstep
        recorder.before_evaluation = self._before_evaluation

    def _add_gradients(self, found: dict[Tensor, Gradient], scale: int, size: int) -> None:
        self._total.add_terms(self.recorder.by_shard(found), scale, size)

    def _check_no_raw_gradient(self) -> None:
        super()._check_no_raw_gradient()
        for whole in self.recorder.shard_of:  # where set_requires_gradient_sync(False) leaves it
            if whole.grad is not None:
                whole.grad = None
                raise self.recorder.unseen_use(whole)

    def _before_forward(self) -> None:
        if not self._total.is_open:  # an interrupted step may have left its parts
            self._total.discard()
        try:
            super()._before_forward()
        except Exception as error:
            self._total.discard()
            self._lockstep.tell(error)
            raise
        self._meet(Note(Point.FORWARD, trains=True, is_in_batch=self._total.is_open))

    def _before_evaluation(self) -> None:
        if self._total.is_open or self.count():  # another rank may be waiting in its step
            self._meet(Note(Point.FORWARD, evaluates=True, is_in_batch=True))

    def finish(self, multiplier: float, sensitivity: float) -> None:
        """Complete the sums with the other ranks.

        Until the last one has worked all parts of its batch, this rank repeats its own last
        passes with them, and takes nothing from those.
        """
        total = self._total
        note = Note(Point.RELEASE, is_in_batch=True, elements=total.elements)
        note = note._replace(multiplier=multiplier, sensitivity=sensitivity)

        def between(trains: bool) -> None:
            self._meet(note._replace(point=Point.FORWARD, trains=trains, evaluates=not trains))

        try:
            while (joint := self._meet(note)).point != Point.RELEASE:
                if joint.evaluates:
                    self.recorder.evaluate()
                else:
                    self.recorder.repeat(between)
        finally:
            total.discard()
            self.recorder.forget_passes()

    def _meet(self, note: Note) -> Note:
        """Compare notes, and scatter if any rank has parts for that, or the batch is complete."""
        total = self._total
        # What a rank keeps gathered may depend on its number of parts, and is stale after a step.
        self.recorder.reshard()
        try:
            joint = self._lockstep.meet(
                note._replace(has_sums_due=total.is_due, rounds=total.rounds)
            )
            is_due = joint.has_sums_due or (joint.point == Point.RELEASE and not total.rounds)
            if is_due and not joint.evaluates:  # an evaluating rank may not have opened its sums
                total.prepare()
                with torch.no_grad(), without_autocast(total.buffers[0]):
                    total.scatter(self._lockstep.group)
        except BaseException:
            total.discard()
            self.discard()
            raise
        return joint
