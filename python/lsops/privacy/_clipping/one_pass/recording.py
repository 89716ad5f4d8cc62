"""The torch function mode under which one forward pass runs."""

import contextlib
import dataclasses
import functools
import types
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .... import _torch_compat
from .. import lines
from . import indexing, replay
from .axes import IN_ROWS, MIXES, TOTAL, WHOLE, Axis, Lost, Owned, Owners
from .call import Call, operands, results_of
from .composites import COMPOSITES
from .meeting import Meeting, Unsupported
from .owned import following, rows, segments
from .probe import users_of_leaves
from .shared import Shared
from .tags import CONSTANT, Tags
from .taps import Taps, joined, refusal
from .tracking import functions
from .tracking.table import key_of, name_of, rule_for
from .tracking.totals import OVER_THE_BATCH, of_totals

# Their results hold no values of their operands.
_BLIND_NAMES = """
    size dim numel nelement stride is_contiguous is_floating_point is_complex data_ptr __len__
    __hash__ __set__ __repr__ new_zeros new_ones new_empty requires_grad_ register_hook
    retain_grad
"""
_BLIND = set(_BLIND_NAMES.split())
# Only the first operand's values go into the result; the others give a type or a shape.
_TEMPLATES = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_OPENED = "multi_head_attention_forward triplet_margin_with_distance_loss linear_cross_entropy"
_WRITTEN_OUT = {*COMPOSITES, *filter(None, map(vars(functional).get, _OPENED.split())), _SET_DATA}


@functools.lru_cache(maxsize=4096)
def name_unless_blind(func: Any) -> str | None:
    name = name_of(func)
    is_property = getattr(func, "__name__", "") == "__get__"
    is_blind = rule_for(func) is functions.unknown if is_property else name in _BLIND
    return None if is_blind and func != _SET_DATA else name


def sources_of(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The operands whose values go into the result."""
    return operands(args, kwargs)[: 1 if name in _TEMPLATES else None]


@functools.cache
def _opened(func: Any) -> Any:
    """A copy of a function of ``torch.nn.functional`` whose inner calls a mode gets to see."""
    tests = dict.fromkeys(("has_torch_function", "has_torch_function_variadic"), lambda *_: False)
    return types.FunctionType(func.__code__, func.__globals__ | tests, None, func.__defaults__)


class Recording(_torch_compat.FunctionMode):
    """Tags the result of every torch function, and hands those with parameters to a ``Meeting``.

    Attributes:
        reduced: The tensors that were summed over the batch, as for a loss, with their axes.
        makes_rows: Whether a mask or a sort of the batch gives owned rows.
    """

    makes_rows = True

    def __init__(
        self, params: Mapping[int, Shared], tags: Tags, taps: Taps, may_wait: bool
    ) -> None:
        super().__init__()
        self.tags, self.taps, self._params = tags, taps, params
        self._only: Owners | None = None  # the example for which a method is being called
        self._suspect = functools.partial(_suspect, taps, may_wait)  # a method would make a cycle
        self._latest = ""  # the parameter that was used last
        self.reduced: list[tuple[Tensor, Axis | Owned]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():  # the compiler must not keep what depends on identities
            return _uncompiled(self, func, args, kwargs or {})
        return self._dispatch(func, args, kwargs or {})

    def _dispatch(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name = name_unless_blind(func)
        if name is None:
            return func(*args, **kwargs)
        hooks = _torch_compat.saved_tensor_hooks()
        if hooks is not None:
            replay.follow(self, self.taps, *hooks)
        if func in _WRITTEN_OUT:
            replay.note(self.taps, name)
            out = self._written_out(func, args, kwargs)
            if out is not None or name == "__set__":
                return out

        tensors = sources_of(name, args, kwargs)
        tags, kinds = {}, set()
        for tensor in tensors:
            tag = self._params.get(id(tensor)) or self.tags.get(tensor)
            if tag is not None and (type(tag) is not Shared or _is_followed(tensor)):
                tags[id(tensor)] = tag
                kinds.add(type(tag))
        if not kinds:
            return self._constant(func(*args, **kwargs))
        call = Call(func, name, args, kwargs, tensors, tags, self.taps.size, self._suspect)
        if Lost in kinds and any(getattr(tag, "only", None) for tag in tags.values()):
            return self._singly(call, kinds, hooks is not None)
        out, tag = self._run(call, kinds, hooks is not None)
        return out if kinds == {Shared} else self._tagged(call, out, tag)

    def _singly(self, call: Call, kinds: set[type], is_checkpointed: bool) -> Any:
        """For a call on tensors that each belong to one example."""
        tag, *others = given = {each for each in call.tags.values() if type(each) is not Shared}
        only = getattr(tag, "only", None)
        if others or not (only is self._only or self.taps.is_replay):
            out = call.func(*call.args, **call.kwargs)
            faults = (each for each in given if type(each) is Lost and not each.only)
            return self._tagged(call, out, rows.joined(call, out) or next(faults, MIXES))
        tags = {key: WHOLE if own == tag else own for key, own in call.tags.items()}
        call = call.retagged(tags, 1)
        with self._for_any_rows():
            out, found = self._run(call, kinds - {Lost} | {Axis}, is_checkpointed, only)
        return self._tagged(call, out, tag if found == WHOLE else found)

    def _run(
        self, call: Call, kinds: set[type], is_checkpointed: bool, only: Owners | None = None
    ) -> tuple[Any, Any]:
        """The call's result, and that's tag."""
        func, name, tensors, tags = call.func, call.name, call.tensors, call.tags
        is_batch = kinds != {Shared}
        if (
            is_checkpointed
            and not kinds.isdisjoint((Shared, Lost))
            and any(map(_is_followed, tensors))
        ):
            replay.note(self.taps, (name, *(_outline(tags.get(id(each))) for each in tensors)))
        if is_batch and func in functions.NORMS:
            for tensor in functions.running_statistics(call):
                self.tags.overwrite(tensor, dataclasses.replace(MIXES, function=name))
        if Shared in kinds:
            self._latest = next(tag.name for tag in tags.values() if type(tag) is Shared)
            meeting = Meeting(self.tags, self.taps, only)
            if is_batch:
                return self._with_parameters(meeting, call, kinds)
            with self._for_any_rows():  # all examples share its dropout, which depends on none
                return meeting.alone(call), None
        if Owned not in kinds:
            out = func(*call.args, **call.kwargs)
            return out, self._track(call, out, kinds)
        is_first = call.is_in_place and id(tensors[0]) not in tags  # while that is a constant
        tag = self._track(call, tensors[0], kinds) if is_first else None
        with self._for_any_rows():
            out = func(*call.args, **call.kwargs)
        return out, tag if is_first else self._track(call, out, kinds)

    def _constant(self, out: Any) -> Any:
        for tensor in results_of(out):
            if _is_followed(tensor):
                self.tags.set(tensor, CONSTANT)
        return out

    def _for_any_rows(self) -> contextlib.AbstractContextManager[Any]:
        """Goes around a call whose random numbers need not be one row for each example."""
        return contextlib.nullcontext()

    def _track(self, call: Call, out: Any, kinds: set[type]) -> Any:
        if Owned in kinds and (results_of(out) or call.name == "__setitem__"):
            tag = following.follow(call, out, kinds)
            if type(tag) is Call:
                tag = self._track(tag, out, kinds - {Owned} | {Axis})
        else:
            tag = self._by_axes(call, out, kinds)
            first = tag[0] if type(tag) is list and tag else tag
            if type(first) is Axis and type(out) is Tensor:
                return first
            if type(first) is Lost and call.size > 1 and self.makes_rows:
                tag = following.made(call, out, kinds) or tag
        if tag is TOTAL and type(TOTAL) not in kinds and not self.taps.is_replay:
            self.reduced += [(t, own) for t in call.tensors if type(own := call.tag(t)) in IN_ROWS]
        return tag

    def _by_axes(self, call: Call, out: Any, kinds: set[type]) -> Any:
        if Lost in kinds:
            if call.name in rows.LIKE and len(call.tensors) == 1:
                return CONSTANT
            return next(tag for tag in call.tags.values() if type(tag) is Lost)
        if call.size < 2:
            return None if call.name in ("new", "new_tensor") and len(call.tensors) == 1 else WHOLE
        if call.name == "__setitem__":
            return indexing.written(call)[0] if type(TOTAL) not in kinds else of_totals(call)
        if not results_of(out):
            return None
        if type(TOTAL) in kinds:
            return of_totals(call)
        return rule_for(call.func)(call, out)

    def _with_parameters(self, meeting: Meeting, call: Call, kinds: set[type]) -> tuple[Any, Any]:
        try:
            out, tag = self._meet(meeting, call, kinds)
        except Unsupported as error:
            # The operands stay in the graph, but no gradient will get as far as them.
            out, tag = call.func(*call.args, **call.kwargs), error.args[0]
            return out, tag if tag.function else dataclasses.replace(tag, parameter=self._latest)
        if type(tag) is Lost and isinstance(out, Tensor) and not out.requires_grad:
            out = joined(out)
        return out, tag

    def _meet(self, meeting: Meeting, call: Call, kinds: set[type]) -> tuple[Any, Any]:
        is_grouped = key_of(call.func) in following.GROUPED
        if is_grouped and type(call.tag(call.tensors[0])) is not Lost:
            return meeting.grouped(call)
        if Lost in kinds:
            raise Unsupported(next(tag for tag in call.tags.values() if type(tag) is Lost))
        if type(TOTAL) in kinds:
            is_penalty = kinds.isdisjoint(IN_ROWS)
            raise Unsupported(Lost(_PENALTY) if is_penalty else OVER_THE_BATCH)
        return meeting.with_rows(call) if Owned in kinds else meeting.with_batch(call)

    def _tagged(self, call: Call, out: Any, tag: Any) -> Any:
        if type(tag) is Axis and type(out) is Tensor and id(out) not in map(id, call.tensors):
            self.tags.set_result(out, tag, call.tensors[0])  # the usual case, without the loop
            return out
        results = call.tensors[:1] if call.name == "__setitem__" else results_of(out)
        for index, result in enumerate(results):
            own = tag[index] if type(tag) is list else tag
            if type(own) is Lost and not own.only:
                if not own.line and (own is not segments.BATCH_SIZES or len(results) < 2):
                    function = own.function or call.name
                    own = dataclasses.replace(own, function=function, line=lines.here())
                if result.requires_grad:
                    self.forbid(result, own)
            if not any(result is tensor for tensor in call.tensors):
                self.tags.set_result(result, own, call.tensors[0])
            elif call.is_in_place or "out" in call.kwargs:
                self._note_write(call, result, own)
        return out

    def _note_write(self, call: Call, result: Tensor, tag: Any) -> None:
        is_view = rule_for(call.func) is indexing.view  # only its shape has changed
        # A view that mixes examples harms its base once it is written to.
        if tag != call.tag(result) or (type(tag) is Lost and not is_view):
            self.tags.overwrite(result, tag)
        elif not is_view:
            self.tags.note_write(result)

    def forbid(self, tensor: Tensor, lost: Lost) -> None:
        """Refuse a backward pass through ``tensor``, in the name of a parameter behind it."""
        if not self._latest:  # any that was used, was used out of sight
            unseen = (self._params.get(key) for key in users_of_leaves([tensor]))
            self._latest = next((tag.name for tag in unseen if tag), "")
        self.taps.forbid(tensor, refusal(lost.parameter or self._latest or "the parameters", lost))

    def _written_out(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if func == _SET_DATA:
            self.tags.assign(*args)
            return func(*args)
        mask = kwargs.get("attn_mask")
        if mask is not None and mask.ndim == 2 and type(self.tags.get(mask)) is Axis:
            kwargs = {**kwargs, "attn_mask": mask.clone()}  # it only had the batch's size
        with self:
            return (COMPOSITES.get(func) or _opened(func))(*args, **kwargs)


@_torch_compat.outside_compiler
def _uncompiled(recording: Recording, *call: Any) -> Any:
    return recording._dispatch(*call)


_PENALTY = (
    "joins a value made from parameters to a sum over the batch, as a penalty does; use "
    "weight_decay, or apply the value to each example's output"
)


def _outline(tag: Any) -> Any:
    """What of a tag decides how a call with parameters is run."""
    return tag.name if type(tag) is Shared else tag if type(tag) is Axis else type(tag)


def _suspect(taps: Taps, may_wait: bool, flag: Tensor, lost: Lost) -> bool:
    if _is_at_hand(flag) or may_wait:
        return bool(flag)
    taps.suspicions.append((flag, f"the model's loss {lost.reason}"))
    return False


def _is_at_hand(flag: Tensor) -> bool:
    return flag.is_cpu


def _is_followed(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()
