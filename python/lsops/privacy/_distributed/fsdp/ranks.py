"""The processes that train one model together under FSDP."""

from typing import Any

from torch import nn

from ...._noise import NoiseStream
from ..._accounting.ledger import Ledger
from ..._clipped_sum import ClippedSum
from ..._noise_source import NoiseSource
from ..ranks import Ranks
from . import units
from .clipper import ShardedClipper
from .lockstep import Lockstep
from .recorder import ShardedRecorder
from .sums import ShardedSum


def ranks_of(model: nn.Module) -> Ranks:
    mesh = units.mesh_of(model)
    return Ranks.of(model) if mesh is None else ShardedRanks(mesh)


class ShardedRanks(Ranks):
    """Each rank samples its own share of the data, and adds noise to its own rows of the sum."""

    Sum = ShardedSum

    def __init__(self, mesh: Any) -> None:
        super().__init__(mesh.size())
        self._mesh = mesh

    def make_clipper(self, model: nn.Module, is_mean: bool, ledger: Ledger) -> ShardedClipper:
        self._lockstep = Lockstep(self._mesh)
        recorder = ShardedRecorder(model, self._lockstep)
        self._clipper = ShardedClipper(recorder, is_mean, ledger, self._lockstep)
        return self._clipper

    def own_stream(self, noise: NoiseStream | None, label: str) -> NoiseStream | None:
        # A stream that was seeded before the process group existed is the same on every rank.
        return noise and noise._child(f"noise of rank {self.rank} of {self.size}{label}")

    def tell(self, error: BaseException) -> None:
        if isinstance(error, Exception):
            self._lockstep.tell(error)

    def before_release(self, multiplier: float, sensitivity: float, ledger: Ledger | None) -> None:
        assert ledger is not None
        self._clipper.finish(multiplier, sensitivity)
        self.share_earlier_steps(ledger.accounts[0])  # which each has sought in its own rows

    def release(
        self, total: ClippedSum, source: NoiseSource, noise_scale: float, ledger: Ledger | None
    ) -> float:
        # Not in the update's own pass, since the halos that the neighbours get must hold it.
        source.add_to(total.buffers, noise_scale)
        self._share_doubts(total, ledger)
        return 0.0
