"""Runs a model's forward passes under a recording, and keeps what their backward passes leave."""

import functools
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from .... import _torch_compat
from . import replay
from .axes import IN_ROWS, WHOLE, Axis, Lost, Owned
from .gathering import Gathered
from .probe import REENTRANT, probe, users_of_leaves
from .reads import Reading
from .recording import Recording
from .shared import Shared
from .singly import Singly
from .state import Named, State
from .tags import CONSTANT, Tags, memory_of
from .taps import Taps, refusal

Outputs = list[tuple[Tensor, Any]]  # each with its tag
Judge = Callable[[Taps, Gathered], None]  # sees a backward pass reach a forward pass

_SECOND_BACKWARD = (
    "a backward() went through a forward pass whose examples an earlier one has clipped already; "
    "add the losses, and call backward() once"
)

_UNSEEN_INSIDE = (
    "uses it in a way that torch does not show; write that with torch functions, without a custom "
    "autograd function or TorchScript, and checkpoint with use_reentrant=False"
)
_OUTSIDE = (
    "used it outside the model's call, as a penalty in the loss does, or some direct calls of a "
    "layer; call the model itself, move the use into its forward, or use weight_decay"
)


class Recorder:
    """What is kept of a model from one forward pass to the next.

    Attributes:
        parts: What backward passes have left since they were last taken.
        before_forward: The clipper's, which takes the parts so that their memory is free.
        record: Makes the recording of a script's call of the model, and runs it.
        after_backward: Is called when a backward pass that has left a part is over.
        checkpointed: The rows, and ``Taps.checkpointed``, of the passes since it was last reset.
        next_part: The one that the coming backward pass is to fill, if not a plain one.
    """

    frees_params = False  # as in ``Taps``
    record: Callable[..., Any]

    def __init__(self, model: nn.Module) -> None:
        _without_hub_kernels(model)
        self.model = model
        self.parts: list[Gathered] = []
        self.before_forward: Callable[[], None] | None = None
        self.after_backward: Callable[[], None] | None = None
        self.params: dict[int, Shared] = {}
        self.checkpointed, self.rehearsal = (0, 0), list[Gathered]()
        self.next_part: Gathered | None = None
        self._backward = -1
        self._running: Recording | None = None
        self._unseen: dict[int, str] | None = None
        self._proven: set[tuple[Any, ...]] = set()  # uses of parameters that passed the probe
        self._state: Any = None
        # The memory that holds values from earlier batches, and from the last one.
        self._earlier: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._last: dict[int, weakref.ref[Any]] = {}

    def install(self) -> None:
        """Go on the model's layers. Its own call comes to ``around``, which needs no more."""

    def remove(self) -> None:
        """Undo ``install``."""

    def find_parameters(self, others: Sequence[Tensor] = ()) -> None:
        """Follow the model's parameters, and any others that a loss uses."""
        named = [*(("the loss's parameter", p) for p in others), *self.model.named_parameters()]
        self.params = {id(param): Shared(name, param=param) for name, param in named}

    def unseen_use(self, param: Tensor) -> ValueError:
        """The error for a parameter that has a ``.grad``."""
        self.find_parameters([tag.param for tag in self.params.values() if tag.param is not None])
        tag = self.params.get(id(param))
        users = self._unseen or {}
        function = users.get(id(param), users.get(REENTRANT))
        lost = Lost(_UNSEEN_INSIDE, function) if function else Lost(_OUTSIDE, "a function")
        return refusal(tag.name if tag else f"a parameter of shape {tuple(param.shape)}", lost)

    @_torch_compat.outside_compiler
    def around(self, call: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
        if self.before_forward is None or not torch.is_grad_enabled():
            return call(*args, **kwargs)
        if replay.is_running():
            replay.refuse_call()
        if self._running is not None:
            return call(*args, **kwargs)
        self.before_forward()
        return self._record(call, args, kwargs)

    def _record(self, call: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
        return self.record(call, args, kwargs)

    def enter(self, recording: Reading, tensor: Tensor, tag: Any) -> None:
        """Give an input its tag."""
        memory = memory_of(tensor)
        recording.tags.set(tensor, WHOLE if type(tag) is Owned and recording.taps.size < 2 else tag)
        recording.note_input(tag, bool(self._singly.methods))
        if tag is not CONSTANT:
            recording.tags.note_memory(memory)
        self._earlier.pop(id(memory), None)  # it may only have had the batch's size

    def run(self, recording: Recording, call: Callable[[], Any]) -> Any:
        """One forward pass, whose faults are left in its taps."""
        self._running = recording
        try:
            singly = self._singly.installed(recording) if self._singly.methods else nullcontext()
            with replay.eagerly(), singly, recording:
                output = call()
            self._examine(recording, output)
            if nbytes := recording.taps.checkpointed:
                self.checkpointed = recording.taps.size, self.checkpointed[1] + nbytes
        finally:
            self._running = None
            recording.taps.edges.clear()  # or the graph would hold itself
            recording.reduced.clear()
        return output

    def begin(self, size: int, judge: Judge | None = None) -> tuple[Tags, Taps]:
        """What the recording of a forward pass on so many rows needs."""
        if self._state is None:  # a copy's model is not whole until now
            self._state, self._singly = State(self.model), Singly(self.model)
        taps = Taps(size, functools.partial(self._open_part, judge))
        taps.frees_params, taps.rehearsal = self.frees_params, self.rehearsal
        for key, reference in self._last.items():
            if (memory := reference()) is not None:
                self._earlier[key] = memory
        tags = Tags(size, self._earlier)
        self._last = tags.memories
        return tags, taps

    def _examine(self, recording: Recording, output: Any) -> None:
        """Check the outputs, and by experiment each use of a parameter when it first appears."""
        taps, tensors = recording.taps, _torch_compat.tensors_in(output)
        outputs = [(tensor, recording.tags.get(tensor)) for tensor in tensors]
        for tensor, tag in outputs:
            if type(tag) is Lost and not tag.only:  # by a write to its memory, or out of sight
                recording.forbid(tensor, tag)
        uses = {(getattr(axis, "axis", axis), *use) for _, _, _, axis, *use in taps.edges}
        if self._unseen is None:
            self._unseen = users_of_leaves(tensors)
        holders = self._state.holders(recording.tags, self.params.values())
        is_unproven = taps.size > 1 and not uses <= self._proven and REENTRANT not in self._unseen
        self._test(recording, outputs, holders, is_unproven)
        if taps.fault is None and is_unproven:
            self._proven |= uses

    def _test(
        self, recording: Recording, outputs: Outputs, holders: Named, is_unproven: bool
    ) -> None:
        """Leave in the taps what is wrong with the model's state, or with uses not yet probed."""
        taps = recording.taps
        if holders and taps.fault is None:
            taps.fault = self._state.error_for(holders)
        if is_unproven and taps.fault is None:
            taps.fault = probe(roots_of(recording, outputs), taps.edges, taps.size)

    def _open_part(self, judge: Judge | None, taps: Taps) -> Gathered:
        """The forward passes that one backward pass goes through are views of the same examples."""
        backward, part = _torch_compat.backward_id(), taps.part
        if backward != self._backward or not self.parts:
            self._backward = backward
            if part is None or not self.parts or part is not self.parts[-1]:
                is_sketch = taps.is_trial and taps.saves_memory
                self.parts.append(self.next_part or Gathered(taps.size, is_sketch))
                self.next_part = None
                if self.after_backward is not None:
                    _torch_compat.after_backward(self.after_backward)
        current = self.parts[-1]
        if part is not current:
            current.suspicions += taps.suspicions
            if part is not None and (part.is_closed or part in self.parts):
                taps.fault = ValueError(_SECOND_BACKWARD)
            elif taps.size != current.size:
                taps.fault = ValueError(
                    f"one backward() went through forward passes on {current.size} and {taps.size} "
                    "rows, which cannot be views of the same examples; to work a batch in parts, "
                    "call backward() after each"
                )
        if judge is not None:
            judge(taps, current)
        return current


def _without_hub_kernels(model: nn.Module) -> None:
    """On a GPU, ``from_pretrained`` replaces layers by kernels that no tracker can see into."""
    for layer in model.modules():
        if hasattr(type(layer), "reset_kernels") and layer.use_kernels:
            layer.use_kernels = False  # type: ignore[assignment]


def roots_of(recording: Recording, outputs: Outputs) -> list[tuple[Tensor, Axis | Owned]]:
    """The last tensors that have a row for each example, from which the probe starts."""
    tagged = (*outputs, *recording.reduced)
    return [
        (tensor, tag) for tensor, tag in tagged if type(tag) in IN_ROWS and tensor.requires_grad
    ]
