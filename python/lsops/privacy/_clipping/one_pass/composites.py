"""Torch functions written out in others, which one-pass clipping can follow.

Each takes the function's own arguments, and returns None to leave the call as it is.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils import rnn
from torch.overrides import handle_torch_function, has_torch_function

State = tuple[Tensor, ...]
Cell = Callable[[Tensor, Tensor, State], State]  # of the input's and the state's projections


def _lstm(from_input: Tensor, from_state: Tensor, state: State) -> State:
    admit, keep, new, emit = (from_input + from_state).chunk(4, -1)
    memory = keep.sigmoid() * state[1] + admit.sigmoid() * new.tanh()
    return emit.sigmoid() * memory.tanh(), memory


def _gru(from_input: Tensor, from_state: Tensor, state: State) -> State:
    ours, theirs = from_input.chunk(3, -1), from_state.chunk(3, -1)
    reset, keep = (ours[0] + theirs[0]).sigmoid(), (ours[1] + theirs[1]).sigmoid()
    new = (ours[2] + reset * theirs[2]).tanh()
    return (new + keep * (state[0] - new),)


def _tanh(from_input: Tensor, from_state: Tensor, state: State) -> State:
    return ((from_input + from_state).tanh(),)


def _relu(from_input: Tensor, from_state: Tensor, state: State) -> State:
    return ((from_input + from_state).relu(),)


def _one_step(
    cell: Cell,
    input: Tensor,
    hx: Any,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Any:
    state = tuple(hx) if cell is _lstm else (hx,)
    state = cell(
        functional.linear(input, w_ih, b_ih), functional.linear(state[0], w_hh, b_hh), state
    )
    return state if cell is _lstm else state[0]


def _one_direction(
    cell: Cell,
    x: Tensor,
    state: State,
    weights: Sequence[Tensor],
    is_reversed: bool,
    is_live: Tensor | None,
) -> tuple[Tensor, State]:
    """``weights`` has two matrices, then perhaps two biases, then perhaps a projection.

    A sequence's state stays as it is at the steps where ``is_live`` is false.
    """
    b_ih, b_hh = weights[2:4] if len(weights) >= 4 else (None, None)
    steps, outputs = functional.linear(x, weights[0], b_ih).unbind(), []
    if is_live is not None:  # so that a constant state has the sequences' rows too
        state = tuple(torch.where(is_live[0], each, each) for each in state)
    for place in range(len(steps))[:: -1 if is_reversed else 1]:
        new = cell(steps[place], functional.linear(state[0], weights[1], b_hh), state)
        if len(weights) % 2:
            new = functional.linear(new[0], weights[-1]), new[1]
        pairs = zip(new, state, strict=True)
        state = new if is_live is None else tuple(torch.where(is_live[place], *p) for p in pairs)
        outputs.append(state[0])
    return torch.stack(outputs[::-1] if is_reversed else outputs), state


def _recurrence(cell: Cell, *args: Any, **kwargs: Any) -> Any:
    if kwargs:
        return None
    if isinstance(args[3], bool):
        return _unrolled(cell, None, *args)
    length = len(args[1])  # with one step more, this is not taken for padding to the longest
    x, lengths = rnn.pad_packed_sequence(rnn.PackedSequence(*args[:2]), total_length=length + 1)
    x = x[:length]
    is_live = (torch.arange(len(x), device=x.device)[:, None] < lengths.to(x.device))[..., None]
    output, *state = _unrolled(cell, is_live, x, *args[2:], False)
    return rnn.pack_padded_sequence(output, lengths).data, *state


def _unrolled(cell: Cell, is_live: Tensor | None, *args: Any) -> Any:
    x, hx, weights, _, layers, dropout, is_training, is_bidirectional, batch_first = args
    starts = list(zip(*(each.unbind() for each in (hx if cell is _lstm else [hx])), strict=True))
    count, ends = len(weights) // len(starts), list[State]()
    x = x.transpose(0, 1) if batch_first else x
    for layer in range(layers):
        x = functional.dropout(x, dropout, is_training) if layer and dropout else x
        outputs = []
        for is_reversed in (False, True)[: 1 + is_bidirectional]:
            own = weights[len(ends) * count :][:count]
            output, state = _one_direction(cell, x, starts[len(ends)], own, is_reversed, is_live)
            outputs.append(output)
            ends.append(state)
        x = torch.cat(outputs, -1) if is_bidirectional else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*ends, strict=True))


def _broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    shape = torch.broadcast_shapes(*(tensor.shape for tensor in tensors))
    return tuple(tensor if tensor.shape == shape else tensor.expand(shape) for tensor in tensors)


def _bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    out = torch.einsum("...i,oij,...j->...o", input1, weight, input2)
    return out if bias is None else out + bias


def _masked_fill(input: Tensor, mask: Tensor, value: Any) -> Tensor | None:
    """``masked_fill`` takes no value with axes, and so no learned one for each example."""
    is_learned = isinstance(value, Tensor) and value.requires_grad
    return torch.where(mask, value, input) if is_learned else None


def _masked_fill_(input: Tensor, mask: Tensor, value: Any) -> Tensor | None:
    result = _masked_fill(input, mask, value)
    return None if result is None else input.copy_(result)


def _set_item(target: Tensor, index: Any, value: Any) -> Tensor | None:
    """A learned value that is put wherever a mask is true."""
    is_learned = isinstance(value, Tensor) and value.requires_grad
    if not (is_learned and isinstance(index, Tensor) and index.dtype == torch.bool):
        return None
    rest = target.ndim - index.ndim
    if value.ndim > rest or index.shape != target.shape[: index.ndim]:
        return None
    return target.copy_(torch.where(index[(..., *[None] * rest)].to(target.device), value, target))


def bag_of(ids: Tensor, offsets: Tensor, count: int) -> Tensor:
    """The bag that each entry is in, of so many."""
    if has_torch_function((ids, offsets)):
        return handle_torch_function(bag_of, (ids, offsets), ids, offsets, count)
    places = torch.arange(len(ids), device=ids.device)
    return torch.searchsorted(offsets.long().contiguous(), places, right=True) - 1


def _embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    mode: str = "mean",
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    **options: Any,
) -> Tensor | None:
    is_valid = input.ndim == (2 if offsets is None else 1) and mode in ("sum", "mean", "max")
    if input.is_nested or not is_valid or (per_sample_weights is not None and mode != "sum"):
        return None
    rows, padding = functional.embedding(input, weight, **options), options.get("padding_idx")
    rows = rows if per_sample_weights is None else rows * per_sample_weights[..., None]
    is_used = (input != (-1 if padding is None else padding % weight.shape[0]))[..., None]
    rows = rows if padding is None else rows.where(is_used, -torch.inf if mode == "max" else 0)
    if offsets is None:
        counts = is_used.sum(1)
        pooled = rows.max(1).values if mode == "max" else rows.sum(1)
    else:
        size = offsets.shape[0] - include_last_offset
        bags, blank = bag_of(input, offsets, size), rows.new_zeros((size, weight.shape[1]))
        counts = input.new_zeros((size, 1)).index_add(0, bags, is_used.to(input.dtype))
        if mode == "max":
            index = bags[:, None].expand_as(rows)
            pooled = (blank - torch.inf).scatter_reduce(0, index, rows, "amax")
        else:
            pooled = blank.index_add(0, bags, rows)
    if mode == "sum":
        return pooled
    return pooled.where(counts > 0, 0) if mode == "max" else pooled / counts.clamp(min=1)


def _new_full(
    input: Tensor, size: Any, fill_value: Any, requires_grad: bool = False, **options: Any
) -> Tensor:
    """The result holds nothing of ``input``, but the value may come from the batch."""
    value = fill_value.detach() if isinstance(fill_value, Tensor) else fill_value
    return input.new_empty(size, **options).fill_(value).requires_grad_(requires_grad)


_CELLS = {"lstm": _lstm, "gru": _gru, "rnn_tanh": _tanh, "rnn_relu": _relu}
COMPOSITES: dict[object, Callable[..., Any]] = {
    **{getattr(torch, name): functools.partial(_recurrence, f) for name, f in _CELLS.items()},
    torch.lstm_cell: functools.partial(_one_step, _lstm),
    torch.gru_cell: functools.partial(_one_step, _gru),
    torch.rnn_tanh_cell: functools.partial(_one_step, _tanh),
    torch.rnn_relu_cell: functools.partial(_one_step, _relu),
    torch.broadcast_tensors: _broadcast_tensors,
    torch.bilinear: _bilinear,
    torch.masked_fill: _masked_fill,
    Tensor.masked_fill: _masked_fill,
    Tensor.masked_fill_: _masked_fill_,
    Tensor.new_full: _new_full,
    Tensor.__setitem__: _set_item,
    functional.embedding_bag: _embedding_bag,
}
