"""Follows the examples of a batch through the script's own loop.

The loader's tensors, and whatever is made from them, are ``Marked``. Each belongs to a ``Trace``,
which knows its ticket, and tags each result as a recording does within the model. Nothing is
refused here, so logging and evaluation may do anything. The verdict on a loss waits until its
backward pass reaches the private model.
"""

import contextlib
import dataclasses
import functools
import re
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _torch_compat
from .._clipping import lines
from .._clipping.one_pass import recording
from .._clipping.one_pass.axes import (
    MIXES,
    OF_THE_BATCH,
    TOTAL,
    UNKNOWN,
    WHOLE,
    Axis,
    Lost,
    Owned,
    Total,
    owners_of,
)
from .._clipping.one_pass.call import Call, operands, results_of
from .._clipping.one_pass.owned import segments
from .._clipping.one_pass.probe import is_repeatable, leaves_in, nodes, send_back
from .._clipping.one_pass.reads import READS, SIZES
from .._clipping.one_pass.tags import CONSTANT, Tags
from .._clipping.one_pass.taps import RUN_SERVES_IT, Taps
from .._clipping.one_pass.tracking.functions import aligned
from .._clipping.one_pass.tracking.products import subscripts
from .._clipping.one_pass.tracking.totals import OVER_THE_BATCH
from . import carried, checkpointing, flow, guards, patches, powers, selections
from .experiment import USES_PADDING
from .lineage import PLAIN, Lineage, Numbers, uses_odd_number
from .outside import Outside, is_same, sample_of
from .padding import Padding
from .tickets import Rows

_BACKWARD = (Tensor.backward, torch.autograd.backward)
_GRAD = Tensor.grad.__get__  # type: ignore[union-attr]
_DOTS = ("dot", "matmul", "__matmul__", "__rmatmul__")
_DRAWS = re.compile("dropout|rand|bernoulli|normal|uniform|gumbel|multinomial")
_JOINS = Lost(
    "joins values from different batches, or from different rows of one; call backward() and "
    "step() for each batch, and carry nothing from one batch into the next"
)
_PICKED_SUM = Lost(
    "joins the picked tokens or the nodes of the whole batch; first add them up for each example, "
    "with index_add"
)
_HOOK = (
    "a gradient hook gives an example another gradient in its batch than alone; have it use each "
    "row's own values, and mind that under a mean those shrink as the batch grows"
)


class Marked(Tensor):
    """A tensor that holds values from a private batch. It prints and pickles as a plain one."""

    lsops_trace: "Trace"
    lsops_lineage: Lineage

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _apply(func, args, kwargs or {})

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        with unmarked([self]):
            return repr(self)

    def __format__(self, spec: str) -> str:
        with unmarked([self]):
            return format(self, spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        with _torch_compat.without_subclasses():
            return self.detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)


@contextlib.contextmanager
def unmarked(tensors: Sequence[Tensor]) -> Iterator[None]:
    """For a while, nothing that is done with these tensors is followed."""
    marked = [tensor for tensor in tensors if type(tensor) is Marked]
    try:
        for tensor in marked:
            tensor.__class__ = Tensor  # type: ignore[assignment]
        yield
    finally:
        for tensor in marked:
            tensor.__class__ = Marked


class Verdict(NamedTuple):
    """What is known about the loss whose backward pass is running."""

    covered: frozenset[int] | None
    tags: list[Any]
    lineage: Lineage


class _Idle(Taps):
    """The loop has no parameters to tap."""

    def __init__(self, size: int) -> None:
        self.size, self.is_replay, self.calls = size, True, set()

    def refuse(self, error: Exception) -> Any:
        pass


class Trace(recording.Recording):
    """The tensors that have a row for each example of a collated batch, or for some of them.

    Attributes:
        rows: Which of a ticket's places the rows are. None if they came from no private loader.
        places: Which of the ``root`` trace's rows they are.
        covered: The root's rows that a sum over these stands for, unless it is all.
        is_used: A backward pass has gone through a forward pass on these rows.
        verdict: The root's, while a backward pass runs. ``sent`` is the last loss's lineage.
        outside: What has left the batch, if it came from a private loader.
        is_mean: The engine takes the loss for a mean over these rows.
        is_unchecked: Frozen layers have worked on their padding, where no experiment saw it.
        has_learners: They have met an unmarked tensor that needs a gradient.
        tested: What the model's calls on them have put to an experiment, and has passed so far.
    """

    makes_rows = False  # the loop's selections have traces of their own

    def __init__(self, size: int, rows: Rows | None = None, padding: Padding | None = None) -> None:
        tags = (carried.CarryingTags if rows else Tags)(size, {})
        super().__init__({}, tags, _Idle(size), may_wait=False)
        self.size, self.rows = size, rows
        self.places: Sequence[int] = range(size)
        self.covered: frozenset[int] | None = None
        self.numbers = Numbers(size)
        self.outside: Outside | None = None
        self.padding: Padding | None = None
        self.note_padding(padding)
        self.is_used = self.is_mean = self.is_unchecked = self._is_ragged = False
        self.has_learners = False
        self.tested: list[Any] = []
        self.verdict: Verdict | None = None
        self.sent = PLAIN
        self._root: Trace | None = None
        self._heir: Trace | None = None
        self._members: weakref.WeakValueDictionary[Any, Trace] | None = None
        self._born = time.perf_counter_ns()
        self._arrays: list[tuple[Tensor, int, Tensor]] = []  # with a version and a sample
        self._flags: list[tuple[Tensor, Lost]] = []
        self._suspect: Any = _Suspect(self._flags)

    @property
    def root(self) -> "Trace":
        return self._root or self

    def resolved(self) -> "Trace":
        """This trace, or the one with a ticket whose rows it has turned out to have."""
        return self if self._heir is None else self._heir.resolved()

    def note_padding(self, padding: Padding | None) -> None:
        if padding is not None and self.padding is None:
            self.padding = padding
            self.numbers.note_lengths(padding.lengths)

    def mark(self, tensor: Tensor, tag: Any, lineage: Lineage = PLAIN) -> None:
        self.tags.set(tensor, tag)
        self._claim(tensor, lineage)

    def _claim(self, tensor: Any, lineage: Lineage) -> None:
        if type(tensor) is Tensor or type(tensor) is Marked:
            tensor.__class__ = Marked
            tensor.lsops_trace, tensor.lsops_lineage = self, lineage  # type: ignore[attr-defined]

    def own(self) -> list[tuple[Tensor, Any]]:
        """Its living tensors, with their tags."""
        with _torch_compat.without_subclasses():
            found = self.tags.items()
        return [(t, tag) for t, tag in found if type(t) is Marked and t.lsops_trace is self]

    def member(self, places: Sequence[int], picked_from: "Trace | None" = None) -> "Trace":
        """The trace of these rows of the root. Those that a mask has picked still cover all."""
        root, places = self.root, tuple(places)
        if picked_from is None and places == tuple(root.places):
            return root
        if root._members is None:
            root._members = weakref.WeakValueDictionary()
        key = places, picked_from is not None
        found = root._members.get(key)
        if found is None:
            rows = root.rows and root.rows._replace(places=[root.rows.places[p] for p in places])
            padding = root.padding and root.padding.among(places)
            found = root._members[key] = Trace(len(places), rows, padding)
            found._root, found.places = root, places
            found.numbers, found.outside = root.numbers, root.outside
            covered = frozenset(picked_from.places if picked_from else places)
            found.covered = None if len(covered) == root.size else covered
            found._is_ragged = picked_from is not None and selections.is_ragged(places, covered)
        return found

    def forbid(self, tensor: Tensor, lost: Lost) -> None:
        """The verdict on the loss sees the tag."""

    def apply(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self._dispatch(func, args, kwargs)

    def tag_of_stranger(self, tensor: Tensor) -> Any:
        """For an unmarked tensor that meets these rows. None if nothing speaks against it."""
        outside = self.outside
        if tensor.requires_grad and (outside or tensor.is_leaf):  # not a generator's fakes
            self.root.has_learners = True
        if (lost := carried.fault_of(tensor)) or outside is None or self.is_used:
            return lost
        tag = outside.tag_of(tensor, self.places)
        return None if type(tag) is Lost and lines.calling_package() == "transformers" else tag

    def note_use(self, name: str = "") -> None:
        if self.rows and self.outside:
            self.outside.book.note_use(self.rows.ticket, bool(_DRAWS.search(name)))

    def note_size(self, func: Any, args: Sequence[Any], kwargs: Any, sizes: Any) -> None:
        """That of rows that the batch's values have picked is a count."""
        tensor, tag = args[0], self.tags.get(args[0])
        self.numbers.note_sizes(sizes)
        if type(tag) is Axis and self.size > 1 and not (self._is_ragged or self.is_used):
            self.numbers.sizes.note(self.size, sizes, tensor.shape, tag.dim, func, args[1:], kwargs)
        if self.outside and self.rows and self.rows.ticket.is_poisson:
            self.outside.note_look()
        if tensor.ndim and (self._is_ragged or type(tag) is Lost):
            self.numbers.note_count(len(tensor))

    def _note_read(self, call: Call, out: Any) -> None:
        tensor, outside = call.tensors[0], self.outside
        self.numbers.note_read(call.tag(tensor), out)
        is_output = getattr(tensor, "lsops_lineage", PLAIN).is_output
        is_harmless = type(out) in (bool, str) or (is_output and type(out) in (int, float))
        if outside and type(out) is not str:
            outside.note_look()
        if outside and self.size > 1 and type(out) is not str:
            outside.flow.note(call.name)
        if outside is None or self.is_used or is_harmless:
            return
        if lines.calling_package() != "transformers":
            outside.note(tensor, self.places, call.tag(tensor))
            outside.note_read(call.name, lines.here())
            outside.has_data |= not is_output
            if is_output:
                self.numbers.note_values(tensor)
        if call.name in ("numpy", "__array__"):
            version = _torch_compat.version_or_zero(tensor)
            self.root._arrays.append((tensor.detach(), version, sample_of(tensor)))

    def written_by_numpy(self) -> bool:
        """Whether an array that shares a tensor's memory has been changed."""
        return any(
            _torch_compat.version_or_zero(tensor) == version and not is_same(sample_of(tensor), own)
            for tensor, version, own in self.root._arrays
        )

    def _written_out(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Not within a checkpoint, whose second run would save other tensors."""
        is_plain = checkpointing.is_within() and func.__name__ != "__set__"
        return None if is_plain else super()._written_out(func, args, kwargs)

    def _track(self, call: Call, out: Any, kinds: set[type]) -> Any:
        if call.name in _DOTS and kinds == {Axis} and call.size > 1 and not out.ndim:
            return TOTAL if aligned(call) else MIXES
        try:
            if kinds == {Axis} and call.size > 1 and _is_sum(call, out):
                return TOTAL
            if call.name == "TorchScript" and kinds == {Axis} and call.size > 1:
                return Axis(0) if patches.keeps_rows(call, out) else UNKNOWN
            if call.name[1:] == "pack_padded_sequence" and (packed := segments.pack(call, out)):
                return packed
            tag = super()._track(call, out, kinds)
            return _PICKED_SUM if tag is TOTAL and Owned in kinds else tag
        except Exception:
            return UNKNOWN  # the call itself has succeeded, and may only be for a log

    def _tagged(self, call: Call, out: Any, tag: Any) -> Any:
        if call.name in READS:
            self._note_read(call, out)
            return out
        marked = [tensor for tensor in call.tensors if type(tensor) is Marked]
        lineage = Lineage.merged([tensor.lsops_lineage for tensor in marked])
        if type(tag) is not Axis and (found := selections.of(call, out, tag, self.places)):
            if call.name == "sort" or any(type(call.tag(t)) is Lost for t in call.tensors[1:]):
                lineage = lineage._replace(is_sorted=True)
            for result, own, places, is_picked in found:
                member = self.member(places, self if is_picked else None)
                member.mark(result, own if len(places) > 1 else WHOLE, lineage)
            if call.name != "sort":
                return out
            self._tagged(call, out[1], tag[1] if type(tag) is list else tag)
            return out
        if call.name[1:] == "pad_packed_sequence" and type(tag) is list:
            self._note_unpacking(out[0], out[1], is_batch_first=call.args[2])
        if call.name == "__getitem__" and call.axis(call.args[0]) == Axis(0):
            self._note_trimming(call.args[0], call.args[1], out)
        if self._flags:
            lineage = lineage._replace(flags=(*lineage.flags, *self._flags))
            self._flags.clear()
        outside = self.outside
        if outside and outside.fault and uses_odd_number(call, out, tag, outside.has_data):
            tag = outside.fault if lines.calling_package() != "transformers" else tag
        if outside and not self.is_used and type(tag) is not Lost:
            tag = outside.flow.fault(call.name, call.args, call.kwargs, call.size) or tag
            lineage = lineage.within(outside.flow.branches_here())
        picked_from = self._is_ragged * len(self.covered or self.root.places)
        lineage, tag = self.numbers.follow(call, out, tag, lineage, picked_from)
        super()._tagged(call, out, tag)
        is_written = call.is_in_place or "out" in call.kwargs
        for result in call.tensors[:1] if call.name == "__setitem__" else results_of(out):
            is_new = is_written or not any(result is tensor for tensor in call.tensors)
            if is_new and type(self.tags.get(result)) in OF_THE_BATCH:
                self._claim(result, lineage)
                if self.size == 1 and tag == WHOLE and selections.leaves_out_the_row(call, result):
                    self.member(()).mark(result, WHOLE, lineage)
                if type(tag) is not Axis and not (lineage.is_output or self.is_used):
                    self._note_statistic(result, call.name)
        return out

    def _note_statistic(self, tensor: Tensor, name: str) -> None:
        if self.outside and type(self.tags.get(tensor)) in (Lost, Total):
            self.outside.note_statistic(
                tensor, Lost(OVER_THE_BATCH.reason, name, line=lines.here())
            )

    def _note_unpacking(self, padded: Tensor, lengths: Tensor, is_batch_first: bool) -> None:
        """No experiment sees this padding, so each gradient is searched for a use of it."""
        is_padding = torch.arange(int(lengths.max()))[:, None] >= lengths
        root, lost = self.root, Lost(USES_PADDING, "the loss", line=lines.here())
        self.numbers.note_lengths([len(is_padding)] * bool(is_padding.any()))
        self.numbers.is_length_kept = True

        def check(grad: Tensor) -> None:
            steps = grad.transpose(0, 1) if is_batch_first else grad
            short = steps[:, is_padding[-1]]  # a ReLU on the last place would leave these nothing
            is_blank = short.shape[1] > 3 and not short.any() and steps.any()
            if root.verdict and (is_blank or steps[is_padding].any()):
                root.verdict.tags.append(lost)

        if padded.requires_grad and len(is_padding) == padded.shape[int(is_batch_first)]:
            padded.register_hook(check)

    def _note_trimming(self, source: Tensor, index: Any, out: Tensor) -> None:
        """Padding that is cut back to the batch's longest row is as a collator's would be."""
        cut = index[1] if type(index) is tuple and len(index) > 1 else None
        end = cut.stop if type(cut) is slice and out.ndim == source.ndim else None
        if (type(end) is Marked or self.numbers.is_read(end)) and len(out) == self.size > 1:
            self.note_padding(Padding.after_trimming(source, out))

    def _adopt(self, orphan: "Trace") -> None:
        for tensor, tag in orphan.own():
            self.mark(tensor, tag, tensor.lsops_lineage)  # type: ignore[attr-defined]
        orphan._heir = self
        self.root.has_learners |= orphan.has_learners
        self.note_padding(orphan.padding)
        self.numbers.take(orphan.numbers)

    @staticmethod
    def common(marked: Sequence[Marked]) -> "Trace":
        """The trace of a result of these tensors, in which each of them has a tag."""
        traces = list(dict.fromkeys(tensor.lsops_trace for tensor in marked))
        if len(traces) == 1:
            return traces[0]
        for orphan in (t for t in traces if t.rows is None and t is t.root and not t.is_used):
            for tensor in marked:  # the outputs for unmarked inputs meet the batch's labels
                other = tensor.lsops_trace
                is_log = other.is_used and not tensor.ndim
                if other.root is not orphan and other.size == orphan.size and not is_log:
                    other._adopt(orphan)
                    return Trace.common(marked)
        newest = max(traces, key=lambda trace: trace.root._born)
        family = [trace for trace in traces if trace.root is newest.root]
        covered = {place for trace in family for place in trace.covered or newest.root.places}
        whole = (t for t in family if len(t.places) == len(covered) and not t._is_ragged)
        target = next(whole, None) or newest.member(sorted(covered))
        for tensor in marked:
            trace = tensor.lsops_trace
            if trace is not target:
                tag = trace.tags.get(tensor)
                is_total = trace.root is target.root and (tag is TOTAL or tag == WHOLE)
                is_total &= trace.covered is None or not tensor.lsops_lineage.is_sorted
                is_lost = type(tag) is Lost
                target.tags.set(tensor, TOTAL if is_total else tag if is_lost else _JOINS)
        return target


class _Suspect(NamedTuple):
    """Reads a flag that is at hand. One on a device goes with the result, so that no step waits."""

    flags: list[tuple[Tensor, Lost]]

    def __call__(self, flag: Tensor, lost: Lost) -> bool:
        if flag.is_cpu:
            return bool(flag)
        self.flags.append((flag, dataclasses.replace(lost, function="the loss", line=lines.here())))
        return False


@_torch_compat.outside_compiler
def _apply(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if func in _BACKWARD:
        return _backward(func, args, kwargs)
    if func is Tensor.register_hook and len(args) == 2:
        args = args[0], _watched(args[1], args[0])
    name = recording.name_unless_blind(func)
    with _torch_compat.without_subclasses():
        if name is None or _torch_compat.backward_id() >= 0:
            if name is None and args and type(args[0]) is Marked:
                args[0].lsops_trace.note_use()
            out = func(*args, **kwargs)
            if func in SIZES and args:
                args[0].lsops_trace.note_size(func, args, kwargs, out)
            elif name is None and func == _GRAD and type(args[0]) is Marked:
                _mark_gradient(out, args[0], args[0].lsops_trace.root.sent)
            return out
        tensors = recording.sources_of(name, args, kwargs)
        marked = [tensor for tensor in tensors if type(tensor) is Marked]
        if not marked:  # one may be where no search finds it, as at the end of a slice
            return func(*args, **kwargs)
        if func is not torch.autograd.grad:
            return _follow(func, name, args, kwargs, tensors, marked)
    with unmarked(marked):
        grads = func(*args, **kwargs)
    with _torch_compat.without_subclasses():
        losses = [t for t in args[0] if type(t) is Marked]
        lost = next((tag for t in losses if type(tag := t.lsops_trace.tags.get(t)) is Lost), None)
        lineage = Lineage.merged([t.lsops_lineage for t in losses])
        for grad, source in zip(grads, args[1], strict=True):
            if type(source) is Marked:
                _mark_gradient(grad, source, lineage, lost)
            elif losses and guards.unguarded([source]):
                _mark_learner_s(grad, source, losses[0].lsops_trace, lineage, lost)
    return grads


def _mark_learner_s(
    grad: Any, source: Tensor, trace: Trace, loss: Lineage, lost: Lost | None
) -> None:
    """The gradient of an unmarked tensor is a raw sum, unless that perturbs the rows."""
    if grad is not None and trace.rows and not loss.is_blank:
        is_rows = type(source) is Tensor and source.shape[:1] == (trace.size,)
        tag = lost or (Axis(0) if trace.size > 1 else WHOLE)
        trace.mark(grad, tag if is_rows else carried.TRAINED, loss.of_gradient())


def _mark_gradient(grad: Any, source: Marked, loss: Lineage, lost: Lost | None = None) -> None:
    """A gradient has the rows of its tensor, unless its loss is ``lost``."""
    if type(grad) is Tensor and grad.shape == source.shape:
        trace = source.lsops_trace
        trace.mark(grad, lost or trace.tags.get(source), loss.of_gradient())


def _follow(
    func: Any,
    name: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    tensors: list[Tensor],
    marked: list[Marked],
) -> Any:
    last = marked[-1].lsops_trace
    last.note_use(name)
    is_refill = name.endswith("zero_") or (name == "fill_" and len(tensors) == 1)
    if is_refill and (last.is_used or last.tags.get(marked[-1]) == carried.TRAINED):
        for buffer in marked:  # of an earlier batch, which the next one fills anew
            carried.note_refill(buffer)
        return func(*args, **kwargs)
    is_mixed = any(tensor.lsops_trace is not last for tensor in marked)
    strangers = [tensor for tensor in tensors if type(tensor) is not Marked]
    judged = [] if name[1:] == "pack_padded_sequence" else strangers  # its lengths may be a list's
    if name == "copy_" and tensors[0] is not marked[0]:
        judged = judged[1:]  # its target is not read
    tags = [(tensor, tag) for tensor in judged if (tag := last.tag_of_stranger(tensor))]
    may_assemble = (is_mixed or strangers or name == "__setitem__") and not tags
    if may_assemble and (found := _assembled(name, args, kwargs, tensors, marked)):
        out = func(*args, **kwargs)
        lineage = Lineage.merged([tensor.lsops_lineage for tensor in marked])
        found[0].mark(tensors[0] if out is None else out, found[1], lineage)
        if name == "copy_" and last.rows:
            carried.note_write(out, found[1])
        return out
    trace = Trace.common(marked) if is_mixed else last
    for tensor in strangers:
        if tensor.grad_fn is not None and _is_apart(tensor, trace):
            trace.tags.set(tensor, CONSTANT)
    for tensor, tag in tags:
        trace.tags.set(tensor, tag if trace is last or type(tag) is Lost else _JOINS)
    out = trace.apply(func, args, kwargs)
    if is_mixed and type(out) is Marked and any(t.lsops_trace.size < 2 for t in marked):
        is_of_rows = all(t.lsops_trace.size for t in marked)
        out.lsops_lineage = out.lsops_lineage.scaled(powers.SUM if is_of_rows else powers.ANY)
    return out


def _assembled(
    name: str, args: Any, kwargs: Mapping[str, Any], tensors: list[Tensor], marked: list[Marked]
) -> tuple[Trace, Any] | None:
    """The trace and the tag of rows that are put back together, or copied into a buffer."""
    last = marked[-1].lsops_trace
    if name == "__setitem__":
        owner = selections.owner_of_write(args[0], args[1], args[2], marked)
        return owner and (owner, Axis(0))
    if name == "copy_" and tensors[1] is marked[-1] and tensors[0].shape == tensors[1].shape:
        return last, last.tags.get(tensors[1])
    if name not in selections.JOINS or len(marked) < len(tensors):
        return None
    settings = dict(zip(("dim", "value", "padding_side"), args[1:], strict=False)) | dict(kwargs)
    dim = settings.get("dim", settings.get("axis", settings.get("batch_first", 0)))
    dim = (
        int(not dim) if name == "pad_sequence" else dim % (marked[0].ndim + (name == "stack") or 1)
    )
    if (places := selections.joined(name, dim, marked)) is None:
        return None
    trace = last.member(places)
    if name == "pad_sequence":
        is_left = settings.get("padding_side") == "left"
        trace.note_padding(Padding.of(list(map(len, marked)), marked[0].shape[1:], is_left))
    return trace, Axis(dim)


def _watched(hook: Callable[[Any], Any], tensor: Marked) -> Callable[[Any], Any]:
    """A hook that changes a gradient is also run on one row's, as that would be alone."""
    trace = tensor.lsops_trace
    with _torch_compat.without_subclasses():
        tag = trace.tags.get(tensor)
    is_script_s = not str(getattr(hook, "func", hook).__module__).startswith(("lsops.", "torch."))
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


def _is_sum(call: Call, out: Any) -> bool:
    """Whether an L1 norm or an einsum makes a scalar with one term for each example."""
    if call.name in ("norm", "linalg_vector_norm"):
        return call.argument(1, ("p", "ord")) == 1 and not out.ndim
    if call.name != "einsum" or out.ndim or not (parsed := subscripts(call)):
        return False
    axes = zip(map(call.axis, parsed[0]), parsed[1], strict=True)
    return len({(letters[axis.dim], axis.inner) for axis, letters in axes if axis}) == 1


def _is_apart(tensor: Tensor, trace: Trace) -> bool:
    """Whether a stranger's gradient stays clear of the batch, as another model's output does."""
    if type(trace.tags.get(tensor)) is not Lost:
        return False
    own = {each.grad_fn for each, _ in trace.own()} - {None}
    return not own or own.isdisjoint(nodes([tensor]))


def _backward(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Run a backward pass, with the verdict on its loss where the model's hooks will find it."""
    tensors = operands(args, kwargs)
    given = operands(args[:2], {k: v for k, v in kwargs.items() if k != "inputs"})
    marked = [tensor for tensor in given if type(tensor) is Marked]
    if not marked:
        with unmarked(tensors):
            return func(*args, **kwargs)
    with _torch_compat.without_subclasses():
        trace = Trace.common(marked)
        tags = [_PICKED_SUM if type(tag) is Owned else tag for tag in map(trace.tags.get, marked)]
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
