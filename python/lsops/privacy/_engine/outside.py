"""Values that leave torch, or lose their mark, and then come back into the loop.

An unmarked tensor is the batch's if it is a copy of one of those. Any other tensor or number is
refused if a read of the batch can have gone into it.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ... import _torch_compat
from .._clipping import lines
from .._clipping.batches import is_dense
from .._clipping.one_pass.axes import WHOLE, Axis, Lost
from . import flow

_SAMPLE = 512  # elements, by which a copy is known
_CURE = "stay with torch's functions, or move the work into the data set"
UNMARKED = Lost(
    "gets inputs that are not the tensors of the private loader's batch, nor copies of them, so "
    "they may mix the examples. NumPy, lists and torch.tensor(x) drop a batch's mark; "
    f"{_CURE}",
    "the model",
)
COMES_BACK = (
    "takes values of the batch out of torch, and the loop then uses or branches on what was read, "
    f"which may be a statistic or a count over the whole batch; {_CURE}"
)


class _Read(NamedTuple):
    lost: Lost
    places: Sequence[int]
    is_statistic: bool


class _Copy(NamedTuple):
    sample: Tensor
    shape: torch.Size
    places: Sequence[int]
    tag: Any


class Outside:
    """What has left one batch, or one part of it.

    Attributes:
        is_opaque: It holds texts or objects, from which the loop has to make tensors itself.
        is_given: A model has been given its marked tensors.
    """

    def __init__(self, book: Any, serial: int, size: int) -> None:
        self.book, self.serial, self.size = book, serial, size
        self._copies: list[_Copy] = []
        self._statistics: list[tuple[Tensor, Lost]] = []
        self.reads: dict[tuple[flow.Site, ...], _Read] = {}
        self.is_opaque = self.is_given = False
        book.arrivals.append(self)

    def note(self, tensor: Tensor, places: Sequence[int], tag: Any) -> None:
        """Remember a tensor whose rows are the batch's at these places."""
        if tensor.ndim and tensor.layout is torch.strided:
            self._copies.append(_Copy(sample_of(tensor), tensor.shape, places, tag))

    def note_statistic(self, tensor: Tensor, lost: Lost) -> None:
        """A constructor reads out of sight, so a value of the whole batch is known by its copy."""
        if is_dense(tensor) and tensor.dtype != torch.bool and tensor.numel() <= _SAMPLE:
            self._statistics.append((tensor.detach().clone(), lost))

    def note_read(self, name: str, places: Sequence[int], is_statistic: bool) -> None:
        if self.size > 1 and flow.is_script_s():
            lost = Lost(COMES_BACK, name, line=lines.here())
            self.reads[tuple(flow.stack())] = _Read(lost, places, is_statistic)

    def fault(self, operands: Sequence[Any], places: Sequence[int]) -> Lost | None:
        """For the running call on these rows, and those of its operands that have no mark.

        What was read from one example may be used on that one.
        """
        reads = {k: r for k, r in self.reads.items() if len(places) > 1 or r.places != places}
        if not reads or lines.calling_package() == "transformers":
            return None
        found = operands and flow.Search({k: r.lost for k, r in reads.items()}).reaching(operands)
        statistics = {sites: read.lost for sites, read in reads.items() if read.is_statistic}
        return found or (flow.Search(statistics).deciding() if statistics else None)

    def _copied(self, tensor: Tensor) -> _Copy | None:
        for copy in self._copies[::-1]:
            is_flat = copy.tag == Axis(0) and tensor.shape[:1] == copy.shape[:1]
            fits = tensor.shape == copy.shape or (is_flat and tensor.numel() == copy.shape.numel())
            if fits and is_same(sample_of(tensor), copy.sample):
                return copy
        base = _torch_compat.base_of(tensor)  # of which it may be a view that keeps the rows
        if base is None or not (base.ndim and tensor.ndim) or len(base) != len(tensor):
            return None
        found = self._copied(base) if base.stride(0) == tensor.stride(0) else None
        return found if found and found.tag in (Axis(0), WHOLE) else None

    def tag_of(self, tensor: Tensor, places: Sequence[int]) -> Any:
        """For an unmarked tensor that meets these rows. None is a constant's."""
        if isinstance(tensor, nn.Parameter) or tensor.grad_fn:
            return None
        for own, lost in self._statistics:
            if own.shape == tensor.shape and is_same(tensor, own) and not _is_plain(tensor, True):
                return lost
        if (copy := self._copied(tensor)) and list(copy.places) == list(places):
            return None if not self.reads and _is_plain(tensor, True) else copy.tag
        fault = self.fault([tensor], places)
        return None if fault and _is_plain(tensor) else fault

    def judge(self, inputs: Sequence[Tensor]) -> Lost | None:
        """Why a model's unmarked inputs cannot be taken for this batch's."""
        copies = [copy for copy in map(self._copied, inputs) if copy]
        tags = [copy.tag for copy in copies]
        if self.reads:
            tags += (self.tag_of(tensor, range(self.size)) for tensor in inputs)
        lost = next((tag for tag in tags if type(tag) is Lost), None)
        return lost or (None if copies or self.is_opaque or self.is_given else UNMARKED)


def sample_of(tensor: Tensor) -> Tensor:
    """Elements from all rows and columns, since their stride divides the length of no axis."""
    count = tensor.numel()
    step = count // _SAMPLE + 1
    while count and math.gcd(step, count) > 1:
        step += 1
    return tensor.detach().reshape(-1)[::step].clone()


def is_same(one: Tensor, other: Tensor) -> bool:
    """Up to a cast."""
    other = other.to(one)
    return torch.allclose(one, other, 2e-7 * one.is_floating_point(), 0, equal_nan=True)


def is_odd(number: Any) -> bool:
    """Whether it has more digits than a script's constants do."""
    if not (isinstance(number, float) and 1e-100 < abs(number) < 1e100):
        return False
    return not math.isclose(float(f"{number:.4g}"), number, rel_tol=2e-7)


def _is_plain(tensor: Tensor, may_be_round: bool = False) -> bool:
    """Zeros or ones, an order of places, or a square mask such as a causal one."""
    if tensor.layout is not torch.strided or not tensor.numel():
        return not tensor.numel()
    flat = tensor.flatten()
    if (flat == flat[0]).all():
        return not is_odd(flat[0].item()) if may_be_round else flat[0].item() in (0, 1)
    if tensor.dtype == torch.int64 and len(flat) in tensor.shape:
        return flat.sort().values.tolist() == list(range(len(flat)))
    is_square = tensor.ndim > 1 and tensor.shape[-1] == tensor.shape[-2]
    return is_square and torch.equal(tensor[..., 1:, 1:], tensor[..., :-1, :-1])
