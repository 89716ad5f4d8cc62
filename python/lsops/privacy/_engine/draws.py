"""Keeps the global generators secret from a batch's arrival until its step.

Under a known seed, one more example would shift the draws of those after it, in the model and in
the loop alike. The generators are the process's, so only one model has them at a time.
"""

import contextlib
import secrets
import threading
from typing import ClassVar

import torch
from torch import nn

from ... import _torch_compat
from .._randomness import Generators
from . import checkpointing


class Draws:
    """Those of one model, and of the thread that trains it."""

    _holder: ClassVar[tuple["Draws", torch.device | None] | None] = None
    _borrowed: ClassVar = contextlib.ExitStack()
    _key: ClassVar = b""  # of this step
    _seeds: ClassVar[set[int]] = set()  # by which torch's generator is known to be still secret

    def __init__(self, model: nn.Module) -> None:
        self._model, self._thread = model, threading.get_ident()
        self._generators: Generators | None = None

    def _is_away(self) -> bool:
        """In a thread that fetches ahead; in the model, whose experiments set seeds; or under
        ``torch.func.grad``, where no generator's state can be written.
        """
        is_elsewhere = self._thread != threading.get_ident() or checkpointing.is_recording.get()
        return is_elsewhere or not _torch_compat.is_ordinary(torch.empty(0, device="cpu"))

    def _is_secret(self) -> bool:
        return torch.initial_seed() in self._seeds

    def before_forward(self) -> None:
        """A checkpoint repeats its draws from torch's state, so it must get no new seed."""
        self._thread = threading.get_ident()
        self.keep() if checkpointing.is_within() else self.renew()

    def renew(self) -> None:
        if not self._is_away():
            self._seed(secrets.token_bytes(32))

    def keep(self, is_draw: bool = True) -> None:
        """A seed that the script sets within a step stays, as for a fixed permutation.

        For a draw on the batch's rows it stands for a secret one, the same throughout the step.
        """
        is_held = self._holder is not None and self._holder[0] is self
        if (is_draw or not is_held) and not self._is_secret() and not self._is_away():
            Draws._key = self._key or secrets.token_bytes(32)
            self._seed(self._key + str(torch.initial_seed()).encode())

    def give_back(self) -> None:
        if self._holder and not self._is_away():
            self._put_back()
            Draws._holder, Draws._key, Draws._seeds = None, b"", set()

    def _seed(self, seed: bytes) -> None:
        self._generators = self._generators or Generators(self._model)
        device = next((param.device for param in self._model.parameters()), None)
        if self._holder != (self, device) or not self._is_secret():
            if self._holder and self._holder[0] is not self and not self._is_secret():
                with self._generators.borrowed(device):  # a new trial has seeded them all since
                    self._put_back()
            self._put_back()
            self._borrowed.enter_context(self._generators.borrowed(device))
            Draws._holder = self, device
        self._generators.seed(seed)
        self._seeds.add(torch.initial_seed())

    def _put_back(self) -> None:
        is_script_s = self._holder and not self._is_secret()
        seeded = torch.get_rng_state() if is_script_s else None  # a seed outlasts the step
        self._borrowed.close()
        if seeded is not None:
            torch.set_rng_state(seeded)
