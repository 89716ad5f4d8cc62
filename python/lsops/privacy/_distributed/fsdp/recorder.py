"""A recorder whose every pass through the model is made by all ranks, as FSDP needs."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .... import _torch_compat
from ...._sharding import layout
from ..._clipping.one_pass.probe import nodes, probe, probed, send_back
from ..._clipping.one_pass.recorder import Outputs, Recorder, roots_of
from ..._clipping.one_pass.recording import Recording
from ..._clipping.one_pass.shared import Shared
from ..._clipping.one_pass.state import Named
from ..._clipping.one_pass.taps import Taps
from .lockstep import Lockstep, Note, Point
from .units import Units

_Value = TypeVar("_Value")


@dataclasses.dataclass(eq=False)
class _Pass:
    """A call of the model, and what has followed it.

    Attributes:
        reached: The outputs that a backward pass has reached.
        evaluations: The calls without gradients before that, or before the next call with them.
    """

    number: int
    args: tuple[Any, ...]
    kwargs: Any
    autocast: Any
    reached: set[int] = dataclasses.field(default_factory=set)
    evaluations: int = 0


class ShardedRecorder(Recorder):
    """Its terms belong to the whole parameters, whose memory is freed after their layer has run.

    Attributes:
        shard_of: The optimizer's parameter for each whole one.
        before_evaluation: The clipper's, for a forward pass without gradients.
    """

    frees_params = True
    before_evaluation: Callable[[], None]
    _taps: Taps  # of the last forward pass

    def __init__(self, model: nn.Module, lockstep: Lockstep) -> None:
        super().__init__(model)
        self.shard_of: dict[Tensor, Tensor] = {}
        self._lockstep = lockstep
        self._units = Units(model, self._around_hook, self._note_whole, self._arrive)
        self._numbers = itertools.count()
        self._passes: tuple[int, list[_Pass]] = -1, []  # the last backward pass, and its forwards
        self._latest: _Pass | None = None  # until a backward pass starts
        named = model.named_parameters()
        self.params = {
            id(p): Shared(name, param=p) for name, p in named if not layout.is_sharded(p)
        }

    def install(self) -> None:
        self._units.install()

    def remove(self) -> None:
        self._units.remove()

    def find_parameters(self, others: Sequence[Tensor] = ()) -> None:
        """``Units`` reports them as FSDP first gathers them."""

    def _note_whole(self, name: str, whole: Tensor, shard: Tensor) -> None:
        self.params.setdefault(id(whole), Shared(name, param=whole))
        self.shard_of[whole] = shard

    def by_shard(self, found: dict[Tensor, _Value]) -> dict[Tensor, _Value]:
        """Move what was found for the whole parameters to a dict by the optimizer's."""
        return {self.shard_of.get(whole, whole): found.pop(whole) for whole in list(found)}

    def unseen_use(self, param: Tensor) -> ValueError:
        wholes = (whole for whole, shard in self.shard_of.items() if shard is param)
        return super().unseen_use(next(wholes, param))

    def _arrive(self, unit: int) -> None:
        """Ranks that gathered different units would hang, or end the process."""
        is_training = self._running is not None or self.before_forward is None
        if is_training and _torch_compat.backward_id() < 0:
            self._lockstep.meet(Note(Point.OUTPUT, unit=unit))

    def _agree(self, taps: Taps | None) -> None:
        """A backward pass that one rank refuses is refused by all, before they need each other."""
        if taps is not None:
            taps.open()
        fault = taps.fault if taps else None
        if self._lockstep.any(bool(fault)):
            error: Any = self._lockstep.first_error(fault)
            if taps is not None:
                taps.refuse(error)
            raise error

    def _around_hook(self, hook: Callable[[Any], Any], values: Any, are_outputs: bool) -> Any:
        """Keep constants, and values made from parameters alone, out of FSDP's sight.

        The batch's backward pass does not go through them. FSDP would tie them to it, and would
        gather parameters in the backward passes that ``carry_back`` makes on one rank.
        """
        if self._running is None:
            return hook(values)
        hidden: dict[int, Tensor] = {}
        with _torch_compat.without_modes():
            leaves, spec = _torch_compat.flatten(values)
            for index, leaf in enumerate(leaves):
                if isinstance(leaf, Tensor) and leaf.requires_grad:
                    tag = self.params.get(id(leaf)) or self._running.tags.get(leaf)
                    if type(tag) is Shared or (tag is None and leaf.is_leaf):
                        hidden[index], leaves[index] = leaf, leaf.detach()
                    if type(tag) is Shared:
                        tag.recipe = None if are_outputs else tag.recipe  # it reads parameters
        if not hidden:
            return hook(values)
        leaves, spec = _torch_compat.flatten(hook(_torch_compat.unflatten(leaves, spec)))
        for index, leaf in hidden.items():
            is_cast = leaves[index].dtype != leaf.dtype  # by a MixedPrecisionPolicy
            leaves[index] = leaf.to(leaves[index].dtype) if is_cast else leaf
        return _torch_compat.unflatten(leaves, spec)

    def _test(
        self, recording: Recording, outputs: Outputs, holders: Named, is_unproven: bool
    ) -> None:
        """Both tests make FSDP gather, so every rank runs them if one has to."""
        taps, faults = recording.taps, []
        joint = self._lockstep.meet(
            Note(Point.OUTPUT, stores_data=bool(holders), needs_probe=is_unproven)
        )
        if joint.stores_data:
            with self._units.kept_gathered():
                faults.append(self._state.error_for(holders))
        if joint.needs_probe:
            faults.append(self._probe(recording, outputs))
        if faults:
            taps.fault = self._lockstep.first_error(taps.fault or next(filter(None, faults), None))
        self._taps = taps

    def _probe(self, recording: Recording, outputs: Outputs) -> Exception | None:
        """Zeros go back from all outputs too, so that each rank passes through the same units."""
        taps, ends = recording.taps, [tensor for tensor, _ in outputs if tensor.requires_grad]

        def send(roots: Sequence[Tensor], cotangents: Sequence[Tensor]) -> None:
            with self._units.kept_gathered():
                send_back([*roots, *ends], [*cotangents, *map(torch.zeros_like, ends)])

        graph = set(nodes(ends))
        roots = [root for root in roots_of(recording, outputs) if root[0].grad_fn in graph]
        if taps.size > 1 and roots and taps.edges:
            return probe(roots, taps.edges, taps.size, send)
        for _ in probed(taps.size):
            send([], [])
        return None

    @_torch_compat.outside_compiler
    def around(self, call: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
        if self.before_forward and self._running is None and not torch.is_grad_enabled():
            self.before_evaluation()
            if self._latest is not None:
                self._latest.evaluations += 1
        return super().around(call, args, kwargs)

    def _record(self, call: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
        kind = self._lockstep.device_type
        autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        this = self._latest = _Pass(next(self._numbers), args, kwargs, autocast)
        output = super()._record(call, args, kwargs)
        for index, tensor in enumerate(_torch_compat.tensors_in(output)):
            if tensor.grad_fn is not None:
                tensor.register_hook(
                    functools.partial(self._note_backward, this, self._taps, index)
                )
        return output

    @_torch_compat.outside_compiler
    def _note_backward(self, this: _Pass, taps: Taps, index: int, grad: Tensor) -> None:
        if _torch_compat.accumulates():
            self._latest = None
            if self._passes[0] != _torch_compat.backward_id():
                self._passes = _torch_compat.backward_id(), []
                self._units.finish_every_backward()
            if this not in self._passes[1]:
                self._passes[1].append(this)
                self._agree(taps)
            this.reached.add(index)

    def reshard(self) -> None:
        self._units.reshard()

    def forget_passes(self) -> None:
        self._passes, self._latest = (-1, []), None

    def _last_passes(self) -> list[_Pass]:
        passes = sorted(self._passes[1], key=lambda each: each.number)
        if not passes:
            raise RuntimeError(
                "the ranks split their batches into different numbers of parts, and this one "
                "cannot keep up, since its loss came from none of the model's outputs; return "
                "what the loss needs from the model's forward"
            )
        return passes

    def evaluate(self) -> None:
        """Make a forward pass without gradients, for its collectives alone."""
        last = self._last_passes()[-1]
        with torch.no_grad(), torch.autocast(*last.autocast):
            self.model(*last.args, **last.kwargs)

    def repeat(self, between: Callable[[bool], None]) -> None:
        """Make the last backward pass and its forward passes again, for their collectives alone.

        ``between`` comes before each forward pass but the first, and is told if it has gradients.
        """
        passes, ends, self._latest = self._last_passes(), [], None
        for each in passes:
            if each is not passes[0]:
                between(True)
            with torch.enable_grad(), torch.autocast(*each.autocast):
                output = super()._record(self.model, each.args, each.kwargs)
            if self._taps.fault is not None:
                raise self._taps.fault
            tensors = _torch_compat.tensors_in(output)
            once = functools.cache(functools.partial(self._agree, None))
            for index in each.reached:
                ends.append(tensors[index])
                ends[-1].register_hook(lambda grad, once=once: once())
            for _ in range(each.evaluations):
                between(False)
                self.evaluate()
        send_back(ends, list(map(torch.zeros_like, ends)))
