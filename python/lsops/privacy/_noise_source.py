"""The noise of a private optimizer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._noise import NoiseStream
from .._ops import scalar
from ..optim._feed import Feed
from ._clipped_sum import ClippedSum

MECHANISMS = ("gaussian", "laplace")


def check_noise(noise: NoiseStream | None, secure_mode: bool) -> None:
    if noise is not None and not isinstance(noise, NoiseStream):
        raise TypeError(f"noise must be a NoiseStream or None, got {type(noise).__name__}")
    if secure_mode and noise is not None and noise._is_seeded:
        raise ValueError("secure_mode refuses a seed, but noise is a seeded NoiseStream")


class NoiseSource:
    """A mechanism and its stream. Parameters on another device get a stream derived from it."""

    _lag = 0

    def __init__(
        self, stream: NoiseStream | None, mechanism: str, secure_mode: bool, device: torch.device
    ) -> None:
        check_noise(stream, secure_mode)
        self.stream = NoiseStream(device=device) if stream is None else stream
        self.streams = {str(self.stream.device): self.stream}
        self._mechanism = mechanism
        self.secure_mode = bool(secure_mode)
        self._on(device)

    @property
    def _four_draws(self) -> bool:
        return self.secure_mode and self._mechanism == "gaussian"

    def _on(self, device: torch.device) -> NoiseStream:
        if device == self.stream.device:
            return self.stream
        name = str(device)
        if name not in self.streams:
            self.streams[name] = self.stream._child(f"noise on {name}", device)
        return self.streams[name]

    def add_to(self, tensors: list[Tensor], scale: float) -> None:
        if scale and tensors:
            state = self._on(tensors[0].device).state
            torch.ops.lsops.add_noise_(
                tensors, state, scalar(scale), self._mechanism, self._four_draws, lag=self._lag
            )

    def feed(
        self, total: ClippedSum, scale: float, gain: float, is_smooth: bool, keep_grad: bool
    ) -> Feed:
        """For an optimizer that draws the noise in its own pass."""
        streams = {total.device: self._on(total.device).state} if scale else None
        noise = streams, scale, self._mechanism, self._four_draws
        return Feed(total.of, gain, *noise, is_smooth, keep_grad, self._lag)

    def seek(self, position: int, device: torch.device, lag: int = 0) -> None:
        """Draw from a block that has never been reached, less the draws ``lag`` blocks earlier."""
        self._on(device)._move_to(position)
        self._lag = lag

    def state_dict(self) -> dict[str, Any]:
        return {name: stream.state_dict() for name, stream in self.streams.items()}

    def check(self, state: Mapping[str, Any]) -> None:
        for saved in state.values():
            NoiseStream(0).load_state_dict(saved)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in self.streams.keys() & state.keys():
            self.streams[name].load_state_dict(state[name])
