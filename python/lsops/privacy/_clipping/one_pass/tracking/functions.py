"""The rules for functions that work on each element, along some axes, or on the last axes."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .. import indexing
from ..axes import MIXES, TOTAL, UNKNOWN, Axis, Lost, Total
from ..call import Call

Result = Axis | Total | Lost | list[Axis | Lost]
Rule = Callable[[Call, Any], Result]


def aligned(call: Call, operands: Sequence[Tensor] | None = None) -> Axis | None:
    """The axis that the operands share under broadcasting, counted from the end, if they do."""
    found = set()
    for tensor in call.tensors if operands is None else operands:
        if type(axis := call.tags.get(id(tensor))) is Axis:
            found.add((axis.dim - tensor.ndim, axis.inner))
    return Axis(*found.pop()) if len(found) == 1 else None


def _first(out: Any) -> Tensor:
    tensor: Tensor = out if isinstance(out, Tensor) else out[0]
    return tensor


def pointwise(call: Call, out: Any) -> Result:
    axis = aligned(call)
    if axis is None or (call.name == "where" and not isinstance(out, Tensor)):
        return MIXES
    return Axis(axis.dim + _first(out).ndim, axis.inner)


def along(position: int, default: Any = None, is_sum: bool = False) -> Rule:
    """For a function that works along the axes in its argument ``dim``, or along all."""

    def rule(call: Call, out: Any) -> Result:
        dims = call.argument(position, ("dim", "dims", "axis"), default)
        is_pair = isinstance(call.argument(1, ("other",)), Tensor) and isinstance(out, Tensor)
        if is_pair and call.name in ("max", "min"):
            return pointwise(call, out)
        if not isinstance(dims, (int, Sequence, type(None))):
            dims = operator.index(dims)
        ndim, axis = max(tensor.ndim for tensor in call.tensors), aligned(call)
        if dims is None or isinstance(dims, bool) or dims in ((), []):
            dims = range(ndim)
        elif call.name == "flip" and len(call.args) > 2:
            dims = call.args[1:]
        dims = {dim % ndim for dim in ([dims] if isinstance(dims, int) else dims)}
        if axis is None:
            return MIXES
        dim = axis.dim + ndim
        if dim in dims:
            return TOTAL if is_sum else MIXES
        if _first(out).ndim < ndim:
            dim -= sum(other < dim for other in dims)
        if "scatter" in call.name and out.shape[dim] != call.tensors[1].shape[axis.dim]:
            return MIXES  # the index reaches only some rows
        return Axis(dim, axis.inner)

    return rule


def quantile(call: Call, out: Any) -> Result:
    """A list of levels gives the result a new first axis."""
    levels = call.argument(1, ("q",))
    if isinstance(levels, Tensor) and call.axis(levels):
        return MIXES
    if getattr(levels, "ndim", 0) == 0:
        return along(2)(call, out)
    axis = along(2)(call, out[0])
    return Axis(axis.dim + 1, axis.inner) if type(axis) is Axis else axis


def softmax(call: Call, out: Any) -> Result:
    """Without ``dim``, torch picks one by the number of axes."""
    if call.argument(1, ("dim", "axis")) is not None:
        return along(1)(call, out)
    axis = call.axis(call.tensors[0])
    return axis if axis and axis.dim != (out.ndim not in (1, 3)) else MIXES


def leading(count: int | Callable[[Call], int], shared: int = 1) -> Rule:
    """For a function of the last ``count`` axes of its first ``shared`` operands."""

    def rule(call: Call, out: Any) -> Result:
        axes = set(map(call.axis, call.tensors[:shared])) - {None}
        used = count if isinstance(count, int) else count(call)
        if len(axes) != 1 or any(map(call.axis, call.tensors[shared:])):
            return MIXES
        axis: Axis = axes.pop()  # type: ignore[assignment]
        return axis if axis.dim < call.tensors[0].ndim - used else MIXES

    return rule


def broadcast(count: int) -> Rule:
    """For a function of its operands' last ``count`` axes, whose other axes broadcast."""

    def rule(call: Call, out: Any) -> Result:
        axis, ndim = aligned(call), max(tensor.ndim for tensor in call.tensors)
        return Axis(axis.dim + ndim, axis.inner) if axis and axis.dim < -count else MIXES

    return rule


def pad(call: Call, out: Any) -> Result:
    axis, amounts = call.axis(call.tensors[0]), call.argument(1, ("pad",))
    if axis is None or any(map(call.axis, call.tensors[1:])):
        return MIXES
    start = 2 * (out.ndim - 1 - axis.dim)
    return MIXES if any(amounts[start : start + 2]) else axis


def diag_embed(call: Call, out: Any) -> Result:
    dims = call.argument(2, ("dim1",), -2), call.argument(3, ("dim2",), -1)
    return leading(1)(call, out) if min(d % out.ndim for d in dims) == out.ndim - 2 else UNKNOWN


def one_hot(call: Call, out: Any) -> Result:
    if call.argument(1, ("num_classes",), -1) == -1:
        return Lost("takes its width from the batch's largest label; give it num_classes")
    return leading(0)(call, out)


def solve(call: Call, out: Any) -> Result:
    """torch takes the second operand for vectors if its shape allows."""
    matrices, right = call.tensors[:2]
    is_vector = right.ndim == 1 or right.shape == matrices.shape[:-1]
    is_paired = call.axis(matrices) and right.ndim > 1
    return (broadcast(2) if not is_vector else leading(2, 1 + bool(is_paired)))(call, out)


def new(call: Call, out: Any) -> Any:
    """The tensor only lends its type and device to a constant."""
    return None if len(call.tensors) == 1 else UNKNOWN


def by_index(call: Call, out: Any) -> Result:
    """For ``index_add`` and its kin, whose list of places must be a constant."""
    if call.axis(call.argument(2, ("index",))) is not None:
        return MIXES
    return along(1)(call, out)


def all_but_first(call: Call) -> int:
    return call.tensors[0].ndim - 1


def normalized_axes(call: Call) -> int:
    shape = call.argument(1, ("normalized_shape",))
    return 1 if isinstance(shape, int) else len(shape)


def batch_norm(call: Call, out: Any) -> Result:
    is_frozen = call.func is functional.batch_norm and not call.argument(5, ("training",))
    axis = call.axis(call.tensors[0])
    if not is_frozen or axis is None or axis.dim == 1 or any(map(call.axis, call.tensors[1:])):
        return MIXES
    return axis


def instance_norm(call: Call, out: Any) -> Result:
    records = call.argument(1, ("running_mean",)) is not None
    if call.func is not functional.instance_norm:
        return UNKNOWN
    if records and call.argument(5, ("use_input_stats",), True):
        return MIXES
    return leading(all_but_first)(call, out)


# For each, its argument that has it update the running statistics.
NORMS: dict[Any, str] = dict.fromkeys((functional.batch_norm, torch.batch_norm), "training")
NORMS |= dict.fromkeys((functional.instance_norm, torch.instance_norm), "use_input_stats")


def running_statistics(call: Call) -> list[Tensor]:
    """Those that one of ``NORMS`` writes to."""
    first = 3 if call.func in (torch.batch_norm, torch.instance_norm) else 1
    kept = call.argument(first, ("running_mean",)), call.argument(first + 1, ("running_var",))
    writes = call.argument(5, (NORMS[call.func],), call.func is functional.instance_norm)
    return [tensor for tensor in kept if writes and tensor is not None]


def joins_examples(call: Call) -> bool:
    """Whether ``cat`` works along the examples' axis."""
    axis, ndim = aligned(call), max(tensor.ndim for tensor in call.tensors)
    dim = call.argument(1, ("dim", "axis"), int(call.name == "hstack" and ndim > 1))
    return axis is not None and (axis.dim - dim) % ndim == 0


def cat(call: Call, out: Any) -> Result:
    if joins_examples(call) and not all(call.axis(t) or not t.numel() for t in call.tensors):
        return MIXES
    return pointwise(call, out)


def side_by_side(call: Call, out: Any) -> Result:
    """``dstack`` gives a vector a new first axis."""
    is_kept = call.name != "dstack" or all(tensor.ndim > 1 for tensor in call.tensors)
    return leading(all_but_first, len(call.tensors))(call, out) if is_kept else MIXES


def stack(call: Call, out: Any) -> Result:
    axis = aligned(call)
    if axis is None:
        return MIXES
    dim = axis.dim + out.ndim - 1
    return Axis(dim + (call.argument(1, ("dim", "axis"), 0) % out.ndim <= dim), axis.inner)


def repeat_interleave(call: Call, out: Any) -> Result:
    axis, repeats = call.axis(call.tensors[0]), call.argument(1, ("repeats",))
    dim = 0 if call.tensors[0].ndim == 1 else call.argument(2, ("dim",))
    if axis is None or dim is None or any(map(call.axis, call.tensors[1:])):
        return MIXES
    if dim % out.ndim != axis.dim:
        return axis
    return Axis(axis.dim, axis.inner * repeats) if isinstance(repeats, int) else MIXES


def index_select(call: Call, out: Any) -> Result:
    (source, index), dim = call.tensors[:2], call.argument(1, ("dim",)) % out.ndim
    items = *[slice(None)] * dim, index if index.ndim else index[None]
    return indexing.picked(call, source, items)[0] or MIXES


def gather(call: Call, out: Any) -> Result:
    source, index = map(call.axis, call.tensors[:2])
    if call.tensors[0].ndim != out.ndim:  # it has no dim, or no axes
        return MIXES
    if source is None and index is not None and call.name == "gather":
        return index
    result = along(1 if call.name == "gather" else 2)(call, out)
    is_cut = isinstance(result, Axis) and out.shape[result.dim] != call.tensors[0].shape[result.dim]
    return MIXES if is_cut else result


def attention(call: Call, out: Any) -> Result:
    return broadcast(3 if call.kwargs.get("enable_gqa") else 2)(call, out)


def flash_attention(call: Call, out: Any) -> Result:
    """The operands have the axes (sequences, tokens, heads, features)."""
    axis = leading(3, shared=3)(call, out)
    return [axis, *[UNKNOWN] * (len(out) - 1)] if isinstance(axis, Axis) else axis


def searchsorted(call: Call, out: Any) -> Result:
    is_shared = call.tensors[0].ndim == 1 and not any(map(call.axis, call.tensors[::2]))
    return pointwise(call, out) if is_shared else leading(1, shared=2)(call, out)


def unknown(call: Call, out: Any) -> Result:
    return UNKNOWN
