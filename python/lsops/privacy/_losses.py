"""Losses in which no example's weight depends on the others."""

import torch
from torch import Tensor
from torch.nn import functional

from .. import _checks, _torch_compat


def sequence_cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    shift: bool = False,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """The cross entropy, averaged over each example's own targets and then over the examples.

    The usual loss divides by the whole batch's count of targets. That lets one example change
    every other's gradient, which clipping does not bound. An example with no target has loss 0.

    Args:
        logits: Of shape (examples, *positions, classes).
        labels: Class indices of shape (examples, *positions).
        shift: Whether each position predicts the next one's label, as in a causal language model
            whose labels are its inputs.
        reduction: Over the examples: "mean", "sum", or "none" for one loss each.
    """
    _checks.choice("reduction", reduction, ("mean", "sum", "none"))
    with _torch_compat.without_subclasses():  # or an engine takes the loop to know these lengths
        fits, shape = logits.shape[:-1] == labels.shape, labels.shape
    if not fits or labels.ndim < 1 + shift:
        raise ValueError(
            "logits must have the shape (examples, positions, classes), and labels the same "
            f"without classes, got {tuple(logits.shape)} and {tuple(labels.shape)}"
        )
    if labels.dtype == torch.uint8:  # in which -100 would be 156
        labels = labels.long()
    if shift:  # moving the labels spares a copy of the logits
        labels = functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    losses = functional.cross_entropy(
        logits.flatten(0, -2).to(torch.promote_types(logits.dtype, torch.float32)),
        labels.flatten(),
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        reduction="none",
    )
    rows = shape[0], shape[1:].numel()
    each = losses.view(rows).sum(1) / (labels != ignore_index).reshape(rows).sum(1).clamp(min=1)
    return each if reduction == "none" else each.mean() if reduction == "mean" else each.sum()
