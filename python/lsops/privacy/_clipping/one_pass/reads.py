"""A recording with the loss inside, which also sees values leave torch for Python."""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .... import _torch_compat
from .. import lines
from ..steady import FixedDraws
from ..unproven import Unproven
from .axes import IN_ROWS, OF_THE_BATCH, TOTAL, Axis, Lost, Owned, Owners, Total, share_of
from .call import Call
from .owned import segments
from .owned.counting import Suspect
from .recording import Recording
from .shared import Shared
from .tags import Tags
from .taps import Taps
from .tracking.totals import IN_USE

_NAMES = """
    item tolist numpy equal allclose is_nonzero __array__ __dlpack__ __bool__ __int__ __index__
    __float__ __complex__ __contains__ __format__ __reduce_ex__
"""
READS = set(_NAMES.split())
SIZES = {Tensor.size, Tensor.numel, Tensor.__len__, torch.numel, Tensor.shape.__get__}  # type: ignore[attr-defined]
_VARY_IN_SIZE = {"masked_select", "nonzero", "argwhere", "unique", "unique_consecutive", "bincount"}
_HOLDS_FOR_EACH = {("all", True), ("is_all_true", True), ("any", False), ("is_any_true", False)}
_FEW = 8  # rows of a unit, up to which each number is tested, and then each power of two
_ARITHMETIC = {"mul", "rmul", "imul", "div", "truediv", "itruediv", "rdiv", "pow", "lerp"}
_BACKWARD = {torch.autograd.grad, torch.autograd.backward, Tensor.backward}
_GOES_BACK = (
    "the loss takes a gradient of its own, as a gradient penalty or an adversarial example does; "
    "one pass serves only a loss without one"
)
_LEAVES = (
    "a value of the whole batch goes to Python, where it could change every unit's gradient; keep "
    "it a tensor with a row for each record, and branch with torch.where"
)
_COUNTED = Lost(
    "sums over the batch in a pass that uses the batch's number of picked rows, or its longest "
    "sequence; return a loss for each example, and take their mean outside the model"
)

Branch = tuple[str, Hashable]  # a line, and the value that it read


class Reading(Recording):
    """A read is sound if each row alone would have given the same value.

    Hugging Face's models also pick a shortcut by the whole batch, such as no mask where nothing is
    padded. Those branches are left to an experiment.

    Args:
        known: The branches that have passed it.
        before: Sees each call before it runs.

    Attributes:
        fault: The first read that is not sound. The pass goes on, as other ranks may need.
        branches: For each branch that is not known, the rows that alone would have gone otherwise.
        layers: The results of the first ``keeps`` layers that have more than features in a row.
        summed_at: The line of the last sum or mean over the batch.
        counts: The branches that stand for a number of owned rows, which dropout may change.
        routes: Other branches that it may change.
        unit_sizes: How many examples each unit has, if that may be more than one.
        draws: Those of an experiment, which are told when the rows are not the examples.
    """

    def __init__(
        self,
        params: Mapping[int, Shared],
        tags: Tags,
        taps: Taps,
        known: Collection[Any],
        before: Callable[[Any, Sequence[Any], Mapping[str, Any]], None] | None,
        may_wait: bool = True,
    ) -> None:
        super().__init__(params, tags, taps, may_wait)
        self._known, self._before = known, before
        self._recipes: dict[int, tuple[Tensor, Call]] = {}  # of the values of the whole batch
        self._sized: dict[int, Tensor] = {}  # those whose shape comes from the batch's values
        self.fault: Unproven | None = None
        self.branches: dict[Branch, list[int]] = {}
        self.summed_at = ""
        self.unit_sizes: Sequence[int] = ()
        self.counts: set[Branch] = set()
        self.routes: set[Branch] = set()
        self._suspects: list[Suspect] = []
        self.draws: FixedDraws | None = None
        self._steps: list[Any] = []
        self._repeated: set[Any] = set()
        self.keeps, self.layers = 0, list[tuple[Tensor, Axis]]()

    @property
    def program(self) -> int:
        """Stands for the calls on the batch, with the rough size of their constant factors.

        It changes when a script switches a term of its loss on, or raises its weight.
        """
        return hash((tuple(self._steps), frozenset(self._repeated)))

    @functools.cached_property
    def _tested(self) -> dict[tuple[str, bool], int]:
        """By line, for units with rows and without, a bit for each threshold that has passed."""
        found: dict[tuple[str, bool], int] = defaultdict(int)
        for branch in self._known:
            if type(branch) is tuple and type(span := branch[1]) is range:
                found[branch[0], span.start > 0] |= (1 << span.stop) - (1 << span.start)
        return found

    def forget(self) -> None:
        """Free what was kept for reads, once the forward pass is over."""
        self.fault = self.fault or next((each.fault for each in self._suspects), None)
        self._suspects = []
        self._recipes, self._sized, self.keeps, self.layers = {}, {}, 0, []

    def _dispatch(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self._before is not None:
            self._before(func, args, kwargs)
        if func in SIZES and args:
            self._read_size(*args[:2])
        elif func is Tensor.data_ptr and type(self.tags.get(args[0])) in OF_THE_BATCH:
            self._assume(range(self.taps.size))  # a kernel that torch does not see may work on it
        elif func is Tensor.__getitem__ or func is Tensor.__setitem__:
            self._read_slices(args[1])
        elif func in _BACKWARD:
            self.fault = self.fault or Unproven(_GOES_BACK, lines.here())
        return super()._dispatch(func, args, kwargs)

    def attempt(self, call: Callable[[], Any]) -> tuple[Any, bool]:
        """A call's result, and whether it has kept the examples apart. If not, it is forgotten."""
        kept = self.fault, [*self._suspects], {**self.branches}, {*self.counts}
        out = call()
        with _torch_compat.without_modes():
            kinds = {type(self.tags.get(each)) for each in _torch_compat.tensors_in(out)}
        if kinds.issubset(IN_ROWS) and (self.fault, self._suspects) == kept[:2]:
            return out, True
        self.fault, self._suspects, self.branches, self.counts = kept
        return out, False

    @contextlib.contextmanager
    def within(self, only: Owners) -> Iterator[None]:
        """Goes around a method that is called for one example."""
        try:
            self._only = only
            with self._for_any_rows():
                yield
        finally:
            self._only = None

    def _read_size(self, tensor: Tensor, dim: Any = None) -> None:
        if id(tensor) in self._sized:
            self._end(getattr(self.tags.get(tensor), "line", ""))  # where the examples were mixed
        elif self.tags.has_rows and type(tag := self.tags.get(tensor)) is Owned:
            is_other = type(dim) is int and tensor.ndim and dim % tensor.ndim != tag.axis.dim
            if tag.rows.is_ragged and not is_other:
                self._count(tag.rows)

    def _count(self, rows: Owners) -> None:
        """A threshold shows in the units with none, the fewest and the most of such rows.

        Each number between a unit's and the batch's is tested once. Other uses are only sampled.
        """
        if self.taps.is_replay:
            return
        line = lines.here()
        unit_sizes = torch.tensor(self.unit_sizes or [1] * self.taps.size, device="cpu")
        units = torch.repeat_interleave(unit_sizes)
        own = units[rows.examples].bincount(minlength=len(units))[units].tolist()
        is_shared = len(rows) > max(own)
        for count in {min(own), min(filter(None, own), default=0), max(own)}:
            some = [row for row, each in enumerate(own) if each == count]
            sizes = len(rows).bit_length(), count.bit_length(), min(count, _FEW)
            self._assume(some, (is_shared, *sizes), line)
            between = (1 << len(rows)) - (1 << count)
            if between & ~self._tested[line, count > 0]:
                self._assume(some, range(count, len(rows)), line)

    def _assume(self, rows: Sequence[int], count: Hashable = None, line: str = "") -> None:
        """The running line is sound only if these rows are as they would be alone.

        ``count`` stands for a size that the whole batch has decided, if the line uses one.
        """
        if rows and not self.taps.is_replay:
            branch = line or lines.here(), count
            if count is not None:
                self.counts.add(branch)
            if branch not in self._known:
                self.branches[branch] = list(rows)

    def _for_any_rows(self) -> contextlib.AbstractContextManager[Any]:
        return super()._for_any_rows() if self.draws is None else self.draws.for_any_rows()

    def _read_slices(self, index: Any) -> None:
        for item in index if type(index) is tuple else (index,):
            for end in (item.start, item.stop, item.step) if type(item) is slice else ():
                if isinstance(end, Tensor):
                    self._dispatch(Tensor.item, (end,), {})

    def _tagged(self, call: Call, out: Any, tag: Any) -> Any:
        if tag is TOTAL and self.counts and out.requires_grad:
            tag = _COUNTED
        elif call.name == "unbind" and _lists_experts(call, tag):
            if not self.taps.is_replay:
                self._loop(call)
            return tuple(each.clone() for each in out)  # as constants
        elif type(tag) is list and call.name.lstrip("_") == "pad_packed_sequence":
            self._assume(segments.shorter(call), "the longest")
        tags = tag if type(tag) is list else (tag,)
        made = [] if type(tag) is Axis else [each for each in tags if type(each) is Owned]
        for suspect in tuple(self._suspects):
            if suspect.is_cleared_by(call, out, made):
                self._suspects.remove(suspect)
                if not suspect.is_loop:
                    self._count(made[0].rows)
        if self._only and call.name in READS and call.tensors[0].is_floating_point():
            self._end()  # it is no image's size, and might be kept for the next example
            self.taps.fault = ValueError(str(self.fault))
        elif call.size > 1 and not self.taps.is_replay:
            if call.name in READS:
                self._read(call, out)
            elif type(tag) in (Lost, Total):
                self._note(call, out, tag)
        if len(self.layers) < self.keeps and type(tag) is Axis and getattr(out, "ndim", 0) > 2:
            self.layers += [(out, tag)] * any(type(each) is Shared for each in call.tags.values())
        steps: list[Any] = [call.name]
        if call.name.strip("_") in _ARITHMETIC:
            steps += [_magnitude(each) for each in call.args if id(each) not in call.tags]
        # These calls are made once for each expert that has got a token.
        has_rows = self.tags.has_rows and Owned in map(type, call.tags.values())
        if made or has_rows or self._only or call.name == "__getitem__":
            self._repeated.add(tuple(steps))
        else:
            self._steps += steps
        return super()._tagged(call, out, tag)

    def _note(self, call: Call, out: Any, tag: Any) -> None:
        if tag is TOTAL and any(map(call.axis, call.tensors)):
            self.summed_at = lines.here()
        if isinstance(out, Tensor) and call.is_in_place:
            self._recipes.pop(id(out), None)
        elif isinstance(out, Tensor) and not any(out is tensor for tensor in call.tensors):
            self._recipes[id(out)] = out, call
        if type(tag) is Lost and (_varies(call) or any(id(t) in self._sized for t in call.tensors)):
            results = out if isinstance(out, tuple) else (out,)
            self._sized.update((id(each), each) for each in results if isinstance(each, Tensor))

    def _read(self, call: Call, value: Any) -> None:
        if self.fault or self._holds_for_each(call, value):
            return
        is_trusted = lines.calling_package() == "transformers"
        if is_trusted and call.name == "__format__":
            return  # for the message of a check
        branch = (lines.here(), value) if isinstance(value, int) else None
        if branch in self._known:
            return
        try:
            rows = [row for row in range(call.size) if not _is(self._alone(call, row), value)]
        except (KeyError, IndexError, RuntimeError, TypeError, ValueError):
            self._end()
            return
        if rows and branch and is_trusted:
            self.branches[branch] = rows
        elif rows and type(value) is bool and (mask := self._mask_behind(call)) is not None:
            self._suspects.append(Suspect(Unproven(_LEAVES, lines.here()), [mask]))
        elif type(value) is list and all(type(each) is int for each in value):
            is_own = type(call.tag(call.tensors[0])) in IN_ROWS
            self._suspects.append(
                Suspect(Unproven(_LEAVES, lines.here()), [], {*value} - {0}, is_own)
            )
        elif rows:
            self._end()

    def _loop(self, call: Call) -> None:
        """Over the experts in use. It is tested on the rows that alone would use fewer."""
        line, experts = lines.here(), call.tensors[0]
        self._suspects.append(Suspect(Unproven(_LEAVES, line), is_loop=True))
        if (branch := (line, "fewer")) not in self._known:
            try:
                made = self._recipes[id(experts)][1]
                rows = [r for r in range(call.size) if self._alone(made, r).shape != experts.shape]
            except (KeyError, IndexError, RuntimeError):
                rows = list(range(call.size))
            self.branches |= {branch: rows} if rows else {}
            self.routes.add(branch)

    def _mask_behind(self, call: Call) -> Tensor | None:
        """For ``if mask.any():``, which reads the number of the rows that the mask then picks."""
        (tensor, *others), tag = call.tensors, call.tag(call.tensors[0])
        if type(tag) in IN_ROWS or others:
            return tensor if tensor.dtype == torch.bool and not others else None
        return self._mask_behind(self._recipes[id(tensor)][1])

    def _holds_for_each(self, call: Call, value: Any) -> bool:
        """Whether it reads a true ``all`` or a false ``any`` of the rows."""
        _, source = self._recipes.get(id(call.tensors[0]), (None, None))
        if source is None or type(value) is not bool or not source.axis(source.tensors[0]):
            return False
        return (source.name.strip("_"), value) in _HOLDS_FOR_EACH

    def _alone(self, call: Call, row: int) -> Any:
        """What a call would have given on one row."""
        swaps = {}
        for tensor in call.tensors:
            tag = call.tag(tensor)
            if type(tag) in IN_ROWS:
                swaps[id(tensor)] = share_of(tensor, tag, call.size, row)
            elif type(tag) in OF_THE_BATCH:
                swaps[id(tensor)] = self._alone(self._recipes[id(tensor)][1], row)
        with torch.no_grad():
            return call.run(swaps)

    def _end(self, line: str = "") -> None:
        self.fault = self.fault or Unproven(_LEAVES, line or lines.here())


def _lists_experts(call: Call, tag: Any) -> bool:
    """For a loop over those that have got a token, which is as ``if mask.any():`` for each."""
    is_in_use = type(tag) is Lost and tag.reason == IN_USE.reason
    return is_in_use and call.tensors[0].dtype is torch.int64


def _magnitude(value: Any) -> int | None:
    if isinstance(value, Tensor) and value.is_cpu and value.numel() == 1:
        value = value.item()
    return math.frexp(value)[1] if isinstance(value, (int, float)) and value else None


def _varies(call: Call) -> bool:
    """Whether the operands' values decide the result's shape."""
    if call.name == "__getitem__":
        return any(each.dtype == torch.bool and call.tag(each) for each in call.tensors[1:])
    return call.name in _VARY_IN_SIZE or (call.name == "where" and len(call.args) == 1)


def _is(one: Any, other: Any) -> bool:
    return isinstance(other, (int, float)) and one == other
