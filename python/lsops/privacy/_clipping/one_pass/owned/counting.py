"""Reads of the whole batch that turn out only to count picked rows, as ``if mask.any():`` does."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...unproven import Unproven
from ..axes import Owned
from ..call import Call


@dataclass(eq=False)
class Suspect:
    """A read that is a ``fault``, unless the rows that it has counted are then picked.

    Attributes:
        masks: The one that it has tested, and those made from that.
        lengths: The numbers that it has read, and that no rows have had yet.
        needs_split: They are the examples' own, and so may be labels that only equal some counts.
        is_loop: It has listed the experts that get rows, so the next pick will do.
        is_script_s: No library has made it.
        rows: For a branch, those that alone would have gone otherwise.
    """

    fault: Unproven
    masks: list[Tensor] = field(default_factory=list)
    lengths: set[int] = field(default_factory=set)
    needs_split: bool = False
    is_loop: bool = False
    is_script_s: bool = True
    rows: list[int] = field(default_factory=list)

    def is_cleared_by(self, call: Call, out: Any, made: list[Owned]) -> bool:
        """For a call whose results have these owned rows."""
        if self.is_loop or any(mask is tensor for mask in self.masks for tensor in call.tensors):
            if isinstance(out, Tensor) and out.dtype == torch.bool:
                self.masks.append(out)
            return bool(made)
        if not self.lengths or (self.needs_split and "split" not in call.name):
            return False
        self.lengths -= {len(tag.rows) for tag in made}
        return not self.lengths
