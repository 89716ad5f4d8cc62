"""The backward passes of marked losses, and the gradients that they give the script."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _torch_compat
from .._clipping import lines
from .._clipping.one_pass.axes import WHOLE, Axis, Lost, Owned, owners_of
from .._clipping.one_pass.call import operands
from .._clipping.one_pass.probe import is_repeatable, leaves_in, nodes, send_back
from .._clipping.one_pass.taps import RUN_SERVES_IT
from . import carried, flow, guards, powers
from .lineage import Lineage
from .marks import PICKED_SUM, Marked, Trace, Verdict, unmarked

_HOOK = (
    "a gradient hook gives an example another gradient in its batch than alone; have it use each "
    "row's own values, and mind that under a mean those shrink as the batch grows"
)


def backward(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Run a backward pass, with the verdict on its loss where the model's hooks will find it."""
    tensors = operands(args, kwargs)
    given = operands(args[:2], {k: v for k, v in kwargs.items() if k != "inputs"})
    marked = [tensor for tensor in given if type(tensor) is Marked]
    if not marked:
        with unmarked(tensors):
            return func(*args, **kwargs)
    with _torch_compat.without_subclasses():
        trace = Trace.common(marked)
        tags = [PICKED_SUM if type(tag) is Owned else tag for tag in map(trace.tags.get, marked)]
        if trace.outside and trace.written_by_numpy():
            tags.append(trace.outside.fault)
        lineage = Lineage.merged([tensor.lsops_lineage for tensor in marked])
        if len(given) == 2 and given[0].ndim and tags[0] == Axis(0) and trace.size > 1:
            lineage = lineage.scaled(powers.of_weights(given[1], trace.size))
    tags += flow.chosen(lineage.branches)
    earlier, trace.root.verdict = trace.root.verdict, Verdict(trace.covered, tags, lineage)
    try:
        with unmarked(tensors), contextlib.ExitStack() as stack:
            for clipper in guards.with_checkpoints():
                first = functools.partial(_rehearse, trace, args[0], kwargs)
                stack.enter_context(clipper.sparing_memory(first))
            func(*args, **kwargs)
            has_learners = trace.rows and trace.root.has_learners
            leaves = guards.unguarded(leaves_in(nodes(marked))) if has_learners else []
        with _torch_compat.without_subclasses():
            lost = next((tag for tag in tags if type(tag) is Lost), None)
            for leaf in (each for each in leaves if type(each) is not Marked):
                _mark_learner_s(leaf.grad, leaf, trace, lineage, lost)
    finally:
        trace.root.verdict, trace.root.sent = earlier, lineage
    return guards.after_backward(trace.rows.ticket.book) if trace.rows else None


def _rehearse(trace: Trace, losses: Any, kwargs: Mapping[str, Any]) -> bool:
    """Run a backward pass so that it leaves nothing behind. False if it is not a plain one."""
    losses, given = operands([losses], {}), kwargs.get("gradient", kwargs.get("grad_tensors"))
    is_special = kwargs.get("retain_graph") or kwargs.get("create_graph")
    if is_special or kwargs.get("inputs") is not None or not is_repeatable(nodes(losses)):
        return False
    with _torch_compat.without_subclasses():
        if any(tensor.retains_grad for tensor in (*losses, *(each for each, _ in trace.own()))):
            return False
    send_back(losses, given)
    return True


def taken(args: Sequence[Any], kwargs: Mapping[str, Any], marked: list[Marked]) -> Any:
    """By ``torch.autograd.grad``."""
    with unmarked(marked):
        grads = torch.autograd.grad(*args, **kwargs)
    with _torch_compat.without_subclasses():
        losses = [t for t in args[0] if type(t) is Marked]
        lost = next((tag for t in losses if type(tag := t.lsops_trace.tags.get(t)) is Lost), None)
        lineage = Lineage.merged([t.lsops_lineage for t in losses])
        plain = [source for source in args[1] if type(source) is not Marked]
        learners = set(map(id, guards.unguarded(plain) if losses and plain else ()))
        for grad, source in zip(grads, args[1], strict=True):
            if type(source) is Marked:
                mark(grad, source, lineage, lost)
            elif id(source) in learners:
                _mark_learner_s(grad, source, losses[0].lsops_trace, lineage, lost)
    return grads


def mark(grad: Any, source: Marked, loss: Lineage, lost: Lost | None = None) -> None:
    """A gradient has the rows of its tensor, unless its loss is ``lost``."""
    if type(grad) is Tensor and grad.shape == source.shape:
        trace = source.lsops_trace
        trace.mark(grad, lost or trace.tags.get(source), loss.of_gradient())


def _mark_learner_s(
    grad: Any, source: Tensor, trace: Trace, loss: Lineage, lost: Lost | None
) -> None:
    """The gradient of an unmarked tensor is a raw sum, unless that perturbs the rows."""
    if grad is not None and trace.rows and not loss.is_blank:
        is_rows = type(source) is Tensor and source.shape[:1] == (trace.size,)
        tag = lost or (Axis(0) if trace.size > 1 else WHOLE)
        trace.mark(grad, tag if is_rows else carried.TRAINED, loss.of_gradient())


def watched_hook(hook: Callable[[Any], Any], tensor: Marked) -> Callable[[Any], Any]:
    """A hook that changes a gradient is also run on one row's, as that would be alone."""
    trace = tensor.lsops_trace
    with _torch_compat.without_subclasses():
        tag = trace.tags.get(tensor)
    module = getattr(getattr(hook, "func", hook), "__module__", "")
    is_script_s = not str(module).startswith(("lsops.", "torch."))
    if not (
        type(tag) is Axis and trace.size > 1 and tensor.lsops_lineage.is_output and is_script_s
    ):
        return hook

    def changed(grad: Tensor) -> Any:
        new = hook(grad)
        return grad if new is None else new

    def watched(grad: Tensor | None) -> Any:
        if grad is None or not _torch_compat.accumulates():
            return hook(grad)
        new, scale = changed(grad.clone()), trace.size if trace.root.is_mean else 1
        dim, owners = owners_of(grad, tag, trace.size)
        for row in () if new.allclose(grad, 0, 0, True) else (0, trace.size - 1):
            others = (owners.examples != row).nonzero()[:, 0].to(grad.device)
            pair = new, changed(grad.index_fill(dim, others, 0) * scale) / scale
            joint, own = (each.float().index_fill(dim, others, 0) for each in pair)
            if (joint - own).norm() > max(1e-4, 4 * torch.finfo(grad.dtype).eps) * own.norm():
                raise ValueError(f"at {lines.of_function(hook)}, {_HOOK}. {RUN_SERVES_IT}")
        return new

    return watched
