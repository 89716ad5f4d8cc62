"""A Poisson batch, collated as parts that each fit the device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

Part = dict[str, Any]


@dataclass(frozen=True)
class InParts:
    """A ``collate_fn``. Each part has at most ``size`` examples, and is padded on its own."""

    collator: Callable[[list[Any]], Mapping[str, Any]]
    size: int

    def __call__(self, examples: Sequence[Any]) -> list[Part]:
        starts = range(0, len(examples), self.size)
        return [self._collate(examples[start : start + self.size]) for start in starts]

    def _collate(self, examples: Any) -> Part:
        part = dict(self.collator(examples))
        if not rows_in(part):
            raise ValueError(
                f"data_collator gave no tensor, only {list(part)}; tokenize the examples, and set "
                "remove_unused_columns=False if the model's forward does not name its inputs"
            )
        if rows_in(part) != len(examples):
            raise ValueError(
                "data_collator must give one row for each example, since rows are clipped; use "
                "one that pads, and does not pack, flatten, drop or repeat examples"
            )
        return part


def rows_in(part: Part) -> int:
    return next((len(x) for x in part.values() if isinstance(x, Tensor) and x.ndim), 0)
