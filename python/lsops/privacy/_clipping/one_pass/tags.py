"""What is known about the tensors of one forward pass."""

import weakref
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .... import _torch_compat
from .axes import OF_THE_BATCH, TOTAL, WHOLE, Axis, Lost, Owned, locate

CONSTANT = object()  # for a tensor that needs a gradient, but not for the model's parameters
_UNSEEN = Lost(
    "made a tensor out of one-pass clipping's sight; make it from torch functions within the "
    "model's forward, without TorchScript, a custom autograd function of parameters or reentrant "
    "checkpointing"
)
_WRITTEN = Lost(
    "changed a tensor that shares its memory with another, in a way that may mix the examples; "
    "make a new tensor, with torch.cat, torch.stack or torch.where",
    "a write in place",
)
_EARLIER = Lost(
    "kept values from its batch, which this one uses, so its examples would change the gradients "
    "of others; start from a fresh state, or give the model the state as an argument",
    "an earlier forward pass",
)
_base_of = _torch_compat.base_of


class Tags:
    """Tags by tensor. It keeps no tensor alive, and leaves nothing on one.

    Args:
        earlier: By its id, the memory that holds values from earlier batches.

    Attributes:
        memories: By its id, the memory that holds values from this batch.
        written: The ids of that which got them by a write in place.
        has_rows: Some tensor has had owned rows.
    """

    def __init__(self, size: int, earlier: Mapping[int, Any]) -> None:
        self._size, self._earlier = size, earlier
        self.memories: dict[int, weakref.ref[Any]] = {}
        self.written: set[int] = set()
        self.has_rows = False
        self._tags: dict[int, tuple[weakref.ref[Tensor], Any]] = {}
        # By memory: why a write has mixed it, or the stride of the examples written to a constant.
        self._spoiled: dict[int, tuple[weakref.ref[Any], Lost]] = {}
        self._filled: dict[int, tuple[weakref.ref[Any], int]] = {}

    def set(self, tensor: Tensor, tag: Any) -> None:
        self._tags[id(tensor)] = weakref.ref(tensor), tag
        if type(tag) is Owned:
            self.has_rows = True

    def items(self) -> list[tuple[Tensor, Any]]:
        """The living tensors that have been given a tag, with the one that they have now."""
        living = [reference() for reference, _ in list(self._tags.values())]
        return [(tensor, self.get(tensor)) for tensor in living if tensor is not None]

    def set_result(self, tensor: Tensor, tag: Any, first: Any) -> None:
        """``set``, for the result of a function whose first operand is ``first``."""
        self._tags[id(tensor)] = weakref.ref(tensor), tag
        if type(tag) is not Axis:
            self.has_rows |= type(tag) is Owned
            if type(tag) not in OF_THE_BATCH:
                return
        # That operand's memory is noted already, or is a constant from which the batch picks.
        base = _base_of(tensor)
        if base is None or not (
            base is first or (isinstance(first, Tensor) and base is _base_of(first))
        ):
            memory = memory_of(tensor)
            self.memories[id(memory)] = weakref.ref(memory)

    def note_write(self, tensor: Tensor) -> None:
        """Values from the batch have been written to its memory."""
        memory = memory_of(tensor)
        self.note_memory(memory)
        self.written.add(id(memory))

    def note_memory(self, memory: Any) -> None:
        self.memories[id(memory)] = weakref.ref(memory)

    def get(self, tensor: Tensor) -> Any:
        """The tensor's tag, or None for a constant."""
        if self._spoiled and (lost := _find(self._spoiled, tensor)):
            return lost
        reference, tag = self._tags.get(id(tensor), (None, None))
        is_known = reference is not None and reference() is tensor
        if is_known and type(tag) in OF_THE_BATCH:
            return tag
        if self._filled and (step := _find(self._filled, tensor)) is not None:
            return self._located(tensor, step) or _WRITTEN
        tag = tag if is_known else self._of_stranger(tensor)
        return None if tag is CONSTANT else tag

    def _of_stranger(self, tensor: Tensor) -> Any:
        """For a tensor that no function has returned within this forward pass."""
        memory = memory_of(tensor)
        reference = self.memories.get(id(memory))
        is_alias = reference is not None and reference() is memory
        if not is_alias and id(memory) in self._earlier:
            return _EARLIER
        if not is_alias and tensor.grad_fn is None:
            return None
        # As from Variable, or from a custom autograd function that returns its input.
        if is_alias or _base_of(tensor) is not None:
            for reference, tag in reversed(self._tags.values()):
                other = reference()
                if other is not None and memory_of(other) is memory and other.is_set_to(tensor):
                    self.set(tensor, tag)
                    return tag
        maker = "a function" if tensor.grad_fn is None else type(tensor.grad_fn).__name__
        return Lost(_UNSEEN.reason, maker)

    def overwrite(self, tensor: Tensor, tag: Any) -> None:
        """``set``, for a tensor that was changed in place, and so for all that share its memory."""
        base, memory = _base(tensor), memory_of(tensor)
        if type(tag) in OF_THE_BATCH:
            self.note_write(tensor)
        reference, known = self._tags.get(id(base), (None, None))
        known = known if reference and reference() is base and known is not CONSTANT else None
        self.set(tensor, tag)
        if isinstance(tag, Axis) and tag.dim >= 0 and not tensor.stride(tag.dim):
            tag = _WRITTEN  # the rows are one, as after expand
        if isinstance(tag, Axis):
            step = tag.inner * tensor.stride(tag.dim) if tag.dim >= 0 else 0
            step = step if self._located(tensor, step) == tag else 0
            lifted = tag if base is tensor else self._located(base, step)
            if base is tensor or (lifted and known in (None, lifted)):
                self.set(base, lifted)
                self._filled[id(memory)] = weakref.ref(memory), step
                return
        if isinstance(tag, Lost) or base is not tensor:
            lost = tag if isinstance(tag, Lost) else _WRITTEN
            self._spoiled[id(memory)] = weakref.ref(memory), lost
        elif tag is TOTAL or type(tag) is Owned:
            self._filled[id(memory)] = weakref.ref(memory), 0

    def assign(self, tensor: Tensor, value: Tensor) -> None:
        """For ``tensor.data = value``."""
        tag = self.get(value)
        if isinstance(tag, OF_THE_BATCH):
            self.note_write(value)
            if tag != self.get(tensor):
                self.set(tensor, _WRITTEN)

    def _located(self, tensor: Tensor, step: int) -> Axis | None:
        if self._size < 2:
            return WHOLE
        return locate(tensor, int(tensor.storage_offset()), step, self._size)


def _base(tensor: Tensor) -> Tensor:
    base = _base_of(tensor)
    return tensor if base is None else base


def memory_of(tensor: Tensor) -> Any:
    """What views, ``detach()`` and ``.data`` have in common."""
    try:
        return tensor.untyped_storage()
    except (RuntimeError, ValueError):  # it is sparse, lazy, or one of torch.func's wrappers
        return _base(tensor)


def _find(table: dict[int, tuple[weakref.ref[Any], Any]], tensor: Tensor) -> Any:
    memory = memory_of(tensor)
    entry = table.get(id(memory))
    return entry[1] if entry is not None and entry[0]() is memory else None
