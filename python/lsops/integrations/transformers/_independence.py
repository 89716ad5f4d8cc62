"""A check that an example's loss is the same alone as in a part with others.

One-pass clipping sees only the model's call. This also sees the collator, the padding and the loss.
"""

import pickle
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...privacy._clipping.one_pass.terms import input_roundoff
from ._batches import Part, rows_in

_EXAMPLES = 8
_SMALL_LOSS = 0.1  # below this, the tolerance is no longer relative


def probes(dataset: Any) -> list[int]:
    """Indices spread over the data set, which may be sorted by length or by label."""
    return sorted(set(np.linspace(0, len(dataset) - 1, _EXAMPLES).astype(int).tolist()))


def tolerance_for(model: nn.Module, is_half: bool, device: torch.device) -> float:
    """By how much rounding may change a loss when the example is padded."""
    is_gpu = device.type != "cpu"
    has_convolutions = is_gpu and any(param.ndim > 2 for param in model.parameters())  # in TF32
    if is_half or has_convolutions or input_roundoff(device, torch.float32):
        return 0.05
    return 1e-3 if is_gpu else 1e-4


def collated(loader: Any, places: Sequence[int]) -> Part:
    """The one part that the loader would make of these few indices."""
    fetch = getattr(loader.dataset, "__getitems__", None)
    part: Part = loader.collate_fn(fetch(places) if fetch else [loader.dataset[p] for p in places])[
        0
    ]
    return part


@torch.no_grad()
def check(loader: Any, losses_of: Callable[[Part], Tensor], tolerance: float) -> None:
    places, before = probes(loader.dataset), _generators()
    alone, again = ({place: collated(loader, [place]) for place in places} for _ in range(2))
    if any(_shapes(alone[place]) != _shapes(again[place]) for place in places):
        return  # it crops at random, so no example can be compared
    is_random = _generators() != before or not all(_equal(alone[p], again[p]) for p in places)
    places.sort(key=lambda place: sum(shape.numel() for shape in _shapes(alone[place]).values()))
    parts = -(-len(places) // loader.collate_fn.size)
    pairs = []
    for group in (places[start::parts] for start in range(parts)):  # short ones with long ones
        part = collated(loader, group)
        if len(group) == 1 or (is_random and not _is_in_rows(part)):
            continue
        for row, (place, loss) in enumerate(zip(group, losses_of(part), strict=True)):
            example = _cut_out(part, row, alone[place]) if is_random else alone[place]
            pairs.append((losses_of(example).item(), loss.item()))
    finite = [pair for pair in pairs if np.isfinite(pair).all()]
    gap = sum(abs(own - joint) for own, joint in finite)
    if gap > tolerance * sum(max(abs(own), _SMALL_LOSS) for own, _ in finite):
        raise ValueError(
            "an example's loss changes with the others in its batch, so clipping would not bound "
            "its influence. Pad on the right, with an attention_mask and labels of -100, or pad "
            "every example to one length; and let neither data_collator nor compute_loss_func mix "
            "examples or divide by a total over the batch"
        )


def _generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))  # noqa: NPY002


def _shapes(part: Part) -> dict[str, torch.Size]:
    return {name: value.shape for name, value in part.items() if isinstance(value, Tensor)}


def _equal(part: Part, other: Part) -> bool:
    return all(torch.equal(part[name], other[name]) for name in _shapes(part))


def _is_in_rows(part: Part) -> bool:
    return all(isinstance(x, Tensor) and x.shape[:1] == (rows_in(part),) for x in part.values())


def _cut_out(part: Part, row: int, like: Part) -> Part:
    """One row without the padding that its neighbours caused. It keeps its random masks."""
    return {name: part[name][row:][tuple(map(slice, x.shape))] for name, x in like.items()}
