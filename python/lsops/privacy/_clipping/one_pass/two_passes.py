"""Clips a script's backward pass without keeping all its terms, which would undo its checkpoints.

The pass runs twice, and gives up its terms for a few parameters at a time. The first takes their
norms, by which each example's bound is shared out among those groups. The second clips each group
to its share. So the bound holds even if the two passes differ, as a GPU's may in their last bits.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._clipped_sum import ClippedSum
from .gathering import Gathered
from .recorder import Recorder
from .terms import Gradient, without_autocast

_LEAST, _BYTES_EACH = 1 << 26, 4  # of terms that are worth a second pass; and for each parameter
_GROUPS = 16
_DIFFERS = (
    "under checkpoints a backward pass runs twice, and this one failed or reached other parameters "
    "the second time; have hooks and backward functions do the same each time"
)


class _Grouped(Gathered):
    """Gives ``take`` the parameters that have all their terms, whenever those fill the ``room``.

    Args:
        most: By their ids, the most terms that they have got in a pass, if that is more than one.
            A pass that raises it may have given one twice.
        undo: Is called if the part is dropped.
    """

    def __init__(
        self,
        size: int,
        room: int,
        most: dict[int, int],
        take: Callable[[dict[Tensor, Gradient]], None],
        undo: Callable[[], None],
    ) -> None:
        super().__init__(size)
        self._room, self._most, self._take, self._undo = room, most, take, undo
        self._counts = Counter[int]()
        self._whole: dict[int, int] = {}  # the bytes of those that wait

    def _add_to_parameter(self, param: Tensor, name: str, term: Any) -> None:
        key = id(param)
        super()._add_to_parameter(param, name, term)
        if key in self._gradients:
            self._counts[key] += 1
            if self._counts[key] > self._most.get(key, 1):
                self._most[key] = self._counts[key]
            if self._counts[key] == self._most.get(key, 1):
                self._whole[key] = self._gradients[key][2].nbytes()
            if sum(self._whole.values()) > self._room:
                whole, self._whole = self._whole, {}
                self._take(self._handed_over(whole))

    def close(self) -> dict[Tensor, Gradient]:
        self._take(super().close())
        return {}

    def drop(self) -> None:
        super().drop()
        self._undo()


class TwoPasses:
    """For the backward passes of one model, whose loss is a mean or a sum."""

    def __init__(self, recorder: Recorder, total: ClippedSum, is_mean: bool) -> None:
        self._recorder, self._total, self._is_mean = recorder, total, is_mean
        self._most: dict[int, int] = {}

    def second(self, send_back: Callable[[], bool]) -> Gathered | None:
        """Make the first pass if it is worth it, and give the part that the second is to fill.

        ``send_back`` runs a pass that leaves nothing behind, or says that it cannot.
        """
        recorder, total = self._recorder, self._total
        (size, nbytes), recorder.checkpointed = recorder.checkpointed, (0, 0)
        if nbytes < _LEAST or recorder.parts or not total.takes_shares:
            return None
        if nbytes < _BYTES_EACH * sum(map(Tensor.numel, total.trainable())):
            return None
        scale, form = size if self._is_mean else 1, (size, nbytes // _GROUPS, self._most)
        norms: dict[frozenset[int], Tensor] = {}

        def measure(found: dict[Tensor, Gradient]) -> None:
            group = frozenset(map(id, found))
            norms[group] = total.add_share(found, scale, size, None)

        def add(found: dict[Tensor, Gradient]) -> None:
            if (own := norms.pop(frozenset(map(id, found)), None)) is None:
                raise RuntimeError(_DIFFERS)
            total.add_share(found, scale, size, own / whole)

        total.prepare()
        for _ in range(2):  # the first may only learn which parameters have several uses
            norms.clear()
            known = dict(self._most)
            recorder.rehearsal.append(first := _Grouped(*form, measure, norms.clear))
            try:
                if not send_back():
                    return None
            finally:
                recorder.rehearsal.clear()
            with torch.no_grad(), without_autocast(total.buffers[0]):
                first.close()
            if self._most == known:
                whole = torch.stack(list(norms.values())).norm(dim=0) + 1e-6
                return _Grouped(*form, add, total.discard) if len(norms) > 1 else None
        return None
