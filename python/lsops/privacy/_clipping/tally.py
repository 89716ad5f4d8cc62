"""Each unit's loss and norm in the open step. They have no noise, so only a monitor reads them."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Tally:
    """Its lists hold tensors with one value for each unit, in no particular order.

    Args:
        power: That of the norm in which gradients are clipped.

    Attributes:
        excesses: The norm over the bound; with per-layer bounds, the largest such ratio.
    """

    def __init__(self, power: int) -> None:
        self.power = power
        self.clear()

    def clear(self) -> None:
        self.losses: list[Tensor] = []
        self.norms: list[Tensor] = []
        self.excesses: list[Tensor] = []

    def add_norms(self, found: Sequence[tuple[Tensor, float]]) -> None:
        """For some units, the norms of each set of parameters that has a bound, with that bound."""
        norms, bounds = zip(*found, strict=True)
        stacked = torch.stack(norms)
        self.norms.append(torch.linalg.vector_norm(stacked, self.power, dim=0))
        self.excesses.append((stacked.T / stacked.new_tensor(bounds)).amax(1))

    def add_examples(self, samples: Sequence[Tensor], bounds: float | list[float]) -> None:
        """The same, from the gradients themselves."""
        rows = (each[..., None].flatten(1) for each in samples)
        wide = torch.promote_types(torch.float32, samples[0].dtype)
        norms = [torch.linalg.vector_norm(each.to(wide), self.power, dim=1) for each in rows]
        if isinstance(bounds, list):
            self.add_norms(list(zip(norms, bounds, strict=True)))
        else:
            self.add_norms([(torch.linalg.vector_norm(torch.stack(norms), self.power, 0), bounds)])
