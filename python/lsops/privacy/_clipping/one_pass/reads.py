"""A recording with the loss inside, which also sees values leave torch for Python."""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import lines
from ..unproven import Unproven
from .axes import OF_THE_BATCH, TOTAL, Axis, Lost
from .call import Call
from .recording import Recording
from .shared import Shared
from .tags import Tags
from .taps import Taps

_NAMES = """
    item tolist numpy equal allclose is_nonzero __array__ __dlpack__ __bool__ __int__ __index__
    __float__ __complex__ __contains__ __format__ __reduce_ex__
"""
READS = set(_NAMES.split())
_SIZES = {Tensor.size, Tensor.numel, Tensor.__len__, torch.numel, Tensor.shape.__get__}  # type: ignore[attr-defined]
_VARY_IN_SIZE = {"masked_select", "nonzero", "argwhere", "unique", "unique_consecutive", "bincount"}
_HOLDS_FOR_EACH = {("all", True), ("is_all_true", True), ("any", False), ("is_any_true", False)}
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

Branch = tuple[str, int]  # a line, and the value that it read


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
        program: The calls on the batch, with the rough size of their constant factors. It changes
            when a script switches a term of its loss on, or raises its weight.
        summed_at: The line of the last sum or mean over the batch.
    """

    def __init__(
        self,
        params: Mapping[int, Shared],
        tags: Tags,
        taps: Taps,
        known: Container[Any],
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
        self.program: list[Any] = []
        self.keeps, self.layers = 0, list[tuple[Tensor, Axis]]()

    def forget(self) -> None:
        """Free what was kept for reads, once the forward pass is over."""
        self._recipes, self._sized, self.keeps, self.layers = {}, {}, 0, []

    def _dispatch(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self._before is not None:
            self._before(func, args, kwargs)
        if self._sized and func in _SIZES and args and id(args[0]) in self._sized:
            self._end()
        elif func is Tensor.__getitem__ or func is Tensor.__setitem__:
            self._read_slices(args[1])
        elif func in _BACKWARD:
            self.fault = self.fault or Unproven(_GOES_BACK, lines.here())
        return super()._dispatch(func, args, kwargs)

    def _read_slices(self, index: Any) -> None:
        for item in index if type(index) is tuple else (index,):
            for end in (item.start, item.stop, item.step) if type(item) is slice else ():
                if isinstance(end, Tensor):
                    self._dispatch(Tensor.item, (end,), {})

    def _tagged(self, call: Call, out: Any, tag: Any) -> Any:
        if type(tag) is not Axis and not self.taps.is_replay:
            if call.name in READS:
                self._read(call, out)
            elif type(tag) in OF_THE_BATCH:
                self._note(call, out, tag)
        if len(self.layers) < self.keeps and type(tag) is Axis and getattr(out, "ndim", 0) > 2:
            self.layers += [(out, tag)] * any(type(each) is Shared for each in call.tags.values())
        self.program.append(call.name)
        if call.name.strip("_") in _ARITHMETIC:
            self.program += (_magnitude(each) for each in call.args if call.tag(each) is None)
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
        branch = (lines.here(), value) if isinstance(value, int) else None
        if branch in self._known:
            return
        try:
            rows = [row for row in range(call.size) if not _is(self._alone(call, row), value)]
        except (KeyError, IndexError, RuntimeError, TypeError, ValueError):
            self._end()
            return
        if rows and branch and lines.calling_package() == "transformers":
            self.branches[branch] = rows
        elif rows:
            self._end()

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
            if type(tag) is Axis:
                swaps[id(tensor)] = call.split(tensor, tag)[row]
            elif type(tag) in OF_THE_BATCH:
                swaps[id(tensor)] = self._alone(self._recipes[id(tensor)][1], row)
        with torch.no_grad():
            return call.run(swaps)

    def _end(self) -> None:
        self.fault = self.fault or Unproven(_LEAVES, lines.here())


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
