"""Runs units again, to find a loss that carries values from one unit to another."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import alone, batches, lines
from .one_pass.state import StoresDataError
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
    """A pass on one unit."""

    batch: Any
    seed: bytes
    loss: Tensor


def check(passes: Passes, variables: Variables, first: Done, last: Done, is_retry: bool) -> None:
    """Require the first unit's loss after the others, and the last one's before them.

    If an abandoned pass came before the first unit, that must not have mattered either.
    """
    is_same = _repeats(passes, first)
    for done in (last, first)[: 1 + is_retry]:
        is_same &= _repeats_afresh(passes, variables, done)
    error = StoresDataError(_CARRIES.format(lines.of_function(passes.loss)))
    passes.pace.agree(None if is_same else error)


def loss_under(passes: Passes, batch: Any, seed: bytes) -> Tensor:
    with passes.one(seed):
        return alone.loss_of(passes, batch).detach()


def _repeats_afresh(passes: Passes, variables: Variables, done: Done) -> bool:
    """A lazy set-up runs again only if the loss depends on a number that it has made."""
    for is_whole in False, True:
        passes.start.restore(is_whole=False)
        is_same = False
        with variables.restored(is_whole), contextlib.suppress(*_MISSES):
            is_same = _repeats(passes, done)
        passes.start.restore(is_whole=False)
        if not passes.pace.any(not is_same):
            return True
    return False


def _repeats(passes: Passes, done: Done) -> bool:
    again = loss_under(passes, batches.copied_to(done.batch, passes.device), done.seed)
    tolerance = max(16 * torch.finfo(again.dtype).eps, 0 if again.is_cpu else 1e-3)
    return torch.allclose(again, done.loss, tolerance, tolerance**2, equal_nan=True)
