"""Unmarked tensors that a private batch has changed, and that a later one must not depend on.

The note is on their memory, which ``.data`` and views share.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, UntypedStorage

from .._clipping.one_pass.axes import Lost, Total
from .._clipping.one_pass.probe import leaves_in, nodes
from .._clipping.one_pass.tags import Tags, memory_of

_LEFT = Lost(
    "has left values of a whole batch in a tensor that this loss depends on, so one example "
    "changes the gradients of others; carry nothing from one batch into the next",
    "a write to a view or to .data",
)
TRAINED = Lost(
    "has trained a parameter that this loss depends on, on the raw gradients of a private batch; "
    "build it anew and freeze it, or put it in the module and the optimizer that make_private gets",
    "another optimizer, or an update by hand,",
)


class CarryingTags(Tags):
    """Those of a private batch."""

    def overwrite(self, tensor: Tensor, tag: Any) -> None:
        super().overwrite(tensor, tag)
        note_write(tensor, tag)

    def set_result(self, tensor: Tensor, tag: Any, first: Any) -> None:
        """torch does not show ``unmarked.data = tensor``, which gives that this memory."""
        super().set_result(tensor, tag, first)
        if type(tag) in (Lost, Total) and memory_of(tensor) is not memory_of(first):
            note_write(tensor, tag)


def note_write(tensor: Tensor, tag: Any) -> None:
    if type(tag) in (Lost, Total):
        memory_of(tensor).lsops_carried = (
            TRAINED if getattr(tag, "reason", "") == TRAINED.reason else _LEFT
        )


def note_refill(tensor: Tensor) -> None:
    unmark(tensor)
    memory = memory_of(tensor)
    is_noted = hasattr(memory, "lsops_carried") and isinstance(memory, UntypedStorage)
    if is_noted and tensor.is_contiguous() and tensor.nbytes == memory.nbytes():
        del memory.lsops_carried


def note_step(params: Iterable[Tensor]) -> None:
    """For an optimizer that is not private. It gets plain tensors, for its fused functions."""
    for param in params:
        if hasattr(param.grad, "lsops_trace") and not hasattr(param, "lsops_trace"):
            memory_of(param).lsops_carried = TRAINED
            unmark(param.grad)


def unmark(tensor: Any) -> None:
    del tensor.lsops_trace, tensor.lsops_lineage
    tensor.__class__ = Tensor


def fault_of(tensor: Tensor) -> Lost | None:
    sources = leaves_in(nodes([tensor])) if tensor.grad_fn else [tensor]
    return next(filter(None, (getattr(memory_of(t), "lsops_carried", None) for t in sources)), None)
