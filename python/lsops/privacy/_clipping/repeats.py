"""Runs units again, to find a loss that carries values from one unit to another."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import alone, lines
from .model_state import Snapshot
from .one_pass.replay import eagerly
from .one_pass.state import StoresDataError
from .parts import Part
from .passes import Passes
from .variables import Variables

_CARRIES = (
    "the same unit got another loss the second time, so the model or the loss at {} carries "
    "values from call to call, by which one unit would change others' gradients; start each call "
    "from a fresh state, make constants before training, change counters and schedules between "
    "steps, and draw from the global generator of torch, NumPy or Python"
)
_MISSES = LookupError, AttributeError, TypeError  # of a loss that lacks a value which it has kept


class Done(NamedTuple):
    """A pass on one unit. ``batch`` makes a new copy of that."""

    batch: Callable[[], Any]
    seed: bytes
    loss: Tensor


def check(passes: Passes, variables: Variables, done: Sequence[Done], is_retry: bool) -> None:
    """Require the first unit's loss after the others, and the last one's before them.

    What an abandoned pass has left must not have mattered to any of them either.
    """
    with _undone(passes, variables):
        is_same = _repeats(passes, done[0])
    _check_afresh(passes, variables, done if is_retry else done[-1:], is_same)


def check_part(passes: Passes, variables: Variables, part: Part) -> None:
    """The tracker sees no count of calls or rows, and no longest length, so try a short unit."""
    if not passes.pace.any(variables.have_changed()):
        return

    def work(times: int) -> Done:
        batch = functools.partial(part.alone, len(part.counts) - 1, passes.device, times)
        with _undone(passes, variables):
            return Done(batch, seed, loss_under(passes, batch(), seed))

    seed = passes.spare_seed()
    with eagerly():
        _check_afresh(passes, variables, [alone.with_two_rows(passes, work)], True)


def loss_under(passes: Passes, batch: Any, seed: bytes) -> Tensor:
    with passes.one(seed):
        return alone.loss_of(passes, batch).detach()


def _check_afresh(
    passes: Passes, variables: Variables, done: Sequence[Done], is_same: bool
) -> None:
    """A lazy set-up runs again only if the loss depends on a number that it has made."""
    for each in done:
        for is_whole in False, True:
            is_alike = False
            with _undone(passes, variables), contextlib.suppress(*_MISSES):
                passes.start.restore(is_whole=False)
                variables.restore(is_whole)
                is_alike = _repeats(passes, each)
            if not passes.pace.any(not is_alike):
                break
        is_same &= is_alike
    error = None if is_same else StoresDataError(_CARRIES.format(lines.of_function(passes.loss)))
    passes.pace.agree(error)


@contextlib.contextmanager
def _undone(passes: Passes, variables: Variables) -> Iterator[None]:
    model = Snapshot(passes.start.layers)
    with variables.kept():
        yield
    model.restore(is_whole=False)


def _repeats(passes: Passes, done: Done) -> bool:
    again = loss_under(passes, done.batch(), done.seed)
    tolerance = max(16 * torch.finfo(again.dtype).eps, 0 if again.is_cpu else 1e-3)
    return torch.allclose(again, done.loss, tolerance, tolerance**2, equal_nan=True)
