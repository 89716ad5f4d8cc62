"""The rules for losses, which keep a row for each example or sum over them."""

from typing import Any

from torch.nn import functional

from ..axes import MIXES, TOTAL, Axis, Lost
from ..call import Call
from .functions import Result, aligned, pointwise


def pointwise_loss(call: Call, out: Any) -> Result:
    if call.name == "gaussian_nll_loss" and len(call.tensors) == 3:
        x, _, variance = call.tensors
        if (own := call.axis(variance)) and variance.shape == x.shape[:-1]:  # one for each row
            call = call.assuming(variance, own._replace(dim=own.dim - 1))
    if aligned(call) is None:
        return MIXES
    if out.ndim:
        return pointwise(call, out)
    is_weighted = call.name in ("l1_loss", "mse_loss") and len(call.tensors) > 2
    return MIXES if is_weighted and call.kwargs.get("reduction") != "sum" else TOTAL


def row_loss(call: Call, out: Any) -> Result:
    """For a loss of each row of its operands, whose last axis holds classes or features."""
    axes = set(map(call.axis, call.tensors)) - {None}
    axis = axes.pop()
    if axes or axis is None or axis.dim or call.tensors[0].ndim < 2:
        return MIXES
    if call.name == "multilabel_soft_margin_loss" and aligned(call) is None:  # it broadcasts
        return MIXES
    return axis if out.ndim else TOTAL


def ctc_loss(call: Call, out: Any) -> Result:
    scores, *others = call.tensors
    axis = call.axis(scores)
    if call.func is not functional.ctc_loss or scores.ndim != 3 or axis is None or axis.dim != 1:
        return MIXES
    each = Axis(0, axis.inner)
    if any(call.axis(t) not in (None, each) for t in others) or (
        others[0].ndim < 2 and call.axis(others[0])
    ):
        return MIXES
    return each if out.ndim else TOTAL


def class_loss(call: Call, out: Any) -> Result:
    scores, target = call.tensors[:2]
    axis, is_soft = call.axis(scores), target.ndim == scores.ndim
    if axis is None or axis.dim == min(1, scores.ndim - 1) or any(map(call.axis, call.tensors[2:])):
        return MIXES
    each = Axis(max(axis.dim - 1, 0), axis.inner)
    if call.axis(target) not in (None, axis if is_soft else each):
        return MIXES
    if out.ndim:
        return each
    if is_soft or call.argument(6, ("reduction",), "mean") == "sum":
        return TOTAL
    if len(call.tensors) > 2:
        return Lost(
            "divides by the sum of the batch's class weights, so one example changes every "
            "other's gradient; use reduction='sum' with loss_reduction='sum'"
        )
    ignored = call.argument(4, ("ignore_index",), -100)
    if target.is_cpu and target.numel() and ignored < int(target.min()):  # the usual case, at once
        return TOTAL
    counts = call.split(target != ignored, each).flatten(1).sum(1)
    return _TOKEN_MEAN if call.suspect((counts != counts[0]).any(), _TOKEN_MEAN) else TOTAL


_TOKEN_MEAN = Lost(
    "divides by the batch's count of targets, which differs between examples, so one example "
    "changes every other's gradient; do not give the model labels, and take the loss from "
    "lsops.privacy.sequence_cross_entropy"
)
