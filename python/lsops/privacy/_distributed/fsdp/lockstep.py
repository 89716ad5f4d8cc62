"""The points at which the ranks compare notes, so that their collectives always pair up.

A rank's batch decides whether it probes the model, how many parts it has, and whether its step is
refused. FSDP needs every rank in every pass, so at each such point they exchange a few numbers.
"""

import enum
from typing import Any, NamedTuple

import torch
from torch import distributed

from .... import _torch_compat
from ..ranks import Ranks


class Point(enum.IntEnum):
    FORWARD = 0  # before a forward pass
    OUTPUT = 1  # after one, within one, or where its backward pass begins
    RELEASE = 2  # in the step, with the whole batch clipped


class Note(NamedTuple):
    """What a rank says. The numbers from ``unit`` on must be the same on all that give them."""

    point: Point
    has_error: bool = False
    flag: bool = False  # for ``any``
    has_sums_due: bool = False
    stores_data: bool = False
    needs_probe: bool = False
    trains: bool = False  # its forward pass has gradients
    evaluates: bool = False  # its forward pass has none, and comes within a batch
    unit: int = 0  # from 1 on, the one that it is about to gather, or -1 at the root's end
    rounds: int = 0
    is_in_batch: bool = False
    elements: int = 0
    multiplier: float = 0.0
    sensitivity: float = 0.0


_OUT_OF_STEP = (
    "the ranks are out of step, so their batches were dropped; under FSDP every rank must run the "
    "same loop, and take the step of every batch, even of an empty one"
)
_EVALUATES = (
    "one rank called the model without gradients while another began a part of its batch, so their "
    "batches were dropped; make that call in every part, or after step()"
)
_OTHER_UNITS = (
    "the ranks' batches go through different sharded layers, as when only some have images, so "
    "FSDP cannot gather them; call fully_shard only on the layers that every batch goes through, "
    "and leave the others to its call on the whole model"
)
_SETTINGS = {
    "elements": "trainable parameters",
    "multiplier": "noise_multiplier",
    "sensitivity": "max_grad_norm",
}


class OtherUnits(RuntimeError):
    """Some rank has come to a unit that another has not."""


class Lockstep:
    def __init__(self, mesh: Any) -> None:
        self.group, self.device_type = mesh.get_group(), mesh.device_type
        ranks = Ranks(mesh.size())
        self.gather, self.first_error = ranks.gather, ranks.first_error
        self._devices = torch.get_device_module(self.device_type)
        self._stream = self._devices.Stream()  # so that a note waits for no layer's work

    def meet(self, note: Note) -> Note:
        """The ranks' notes as one: the earliest point, and each flag that any has raised.

        Every rank raises an error if one has, or if they disagree.
        """
        least, most = self._extremes(note)
        if most.has_error:
            raise self.first_error(None) or RuntimeError(_OUT_OF_STEP)
        if least.unit != most.unit:
            raise OtherUnits(_OTHER_UNITS)
        points = {least.point, most.point}
        is_apart = (least.rounds, least.is_in_batch) != (most.rounds, most.is_in_batch)
        if most.trains and most.evaluates:
            raise RuntimeError(_EVALUATES)
        if is_apart or (len(points) > 1 and Point.OUTPUT in points):
            raise RuntimeError(_OUT_OF_STEP)
        for field, name in _SETTINGS.items() if least.point == Point.RELEASE else ():
            if getattr(least, field) != getattr(most, field):
                raise ValueError(
                    f"the ranks' {name} differ at this step, so its batches were dropped; "
                    "change them on every rank alike"
                )
        return most._replace(point=Point(int(least.point)))

    def any(self, flag: bool) -> bool:
        return bool(self.meet(Note(Point.OUTPUT, flag=flag)).flag)

    def tell(self, error: Exception) -> None:
        """Have the other ranks raise this error too, at the next point that they come to."""
        self._extremes(Note(Point.RELEASE, has_error=True))
        self.first_error(error)

    def _extremes(self, note: Note) -> tuple[Note, Note]:
        values = [[-float(each) for each in note], [float(each) for each in note]]
        with _torch_compat.without_modes(), self._devices.stream(self._stream):
            both = torch.tensor(values, dtype=torch.float64, device=self.device_type)
            distributed.all_reduce(both, distributed.ReduceOp.MAX, self.group)
            negated, most = both.tolist()
        return Note(*(-each for each in negated)), Note(*most)
