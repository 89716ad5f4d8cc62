"""Cryptographic noise streams."""

import hashlib
import os
import secrets
import struct
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _checks, _native, _torch_compat
from ._ops import scalar

_FORMAT_VERSION = 1
_POSITION = 5  # the state is four words of key, the stream id and the position


class NoiseStream:
    """A ChaCha20 stream of Gaussian and Laplace noise.

    Without a seed the key comes from the operating system, ``torch.manual_seed`` has no effect,
    and a fork, a copy or an unpickled stream gets a new key. The key is in no ``state_dict``,
    pickle or ``repr``.

    Args:
        seed: Any integer, for tests and studies only: whoever knows it can subtract the noise.
            One seed gives each GPU index and each ``torch.distributed`` rank different draws.
        device: Where the draws are made.
    """

    def __init__(self, seed: int | None = None, *, device: torch.device | str = "cpu") -> None:
        if seed is not None and not _checks.is_integer(seed):
            raise TypeError(f"seed must be an integer or None, got {seed!r}")
        self._seed = None if seed is None else int(seed)
        self._device = _native.resolve(device)
        if self._seed is None:
            key = secrets.token_bytes(32)
            _UNSEEDED.add(self)
        else:
            key = hashlib.sha256(f"lsops noise {self._seed:x}".encode()).digest()
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        rank = torch.distributed.get_rank() if distributed else 0
        words = [*struct.unpack("<4q", key), rank << 16 | (self._device.index or 0), 0]
        with torch.inference_mode(False):
            self._state = torch.tensor(words, dtype=torch.int64, device=self._device)

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def _is_seeded(self) -> bool:
        return self._seed is not None

    @property
    def state(self) -> Tensor:
        """The ``stream`` argument of the ``torch.ops.lsops`` operators, which advance it.

        It holds the key: never save, log or copy it.
        """
        return self._state

    def normal(
        self,
        shape: int | Sequence[int],
        std: float | Tensor = 1.0,
        *,
        dtype: torch.dtype | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Independent draws from N(0, std^2), in ``out`` or in a new tensor."""
        return self._draw("gaussian", shape, "std", std, dtype, out)

    def laplace(
        self,
        shape: int | Sequence[int],
        scale: float | Tensor = 1.0,
        *,
        dtype: torch.dtype | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Independent draws with density exp(-|x| / scale) / (2 scale)."""
        return self._draw("laplace", shape, "scale", scale, dtype, out)

    def _draw(
        self,
        mechanism: str,
        shape: Any,
        scale_name: str,
        scale: float | Tensor,
        dtype: torch.dtype | None,
        out: Tensor | None,
    ) -> Tensor:
        if not torch.compiler.is_compiling():
            scale = _checks.nonnegative(scale_name, scale)
            if _torch_compat.is_vmapped():
                raise RuntimeError("under vmap a batch would share one draw; draw outside it")
        sizes = (shape,) if _checks.is_integer(shape) else tuple(shape)
        if out is None:
            out = torch.empty(sizes, dtype=dtype, device=self._device)
        elif not isinstance(out, Tensor):
            raise TypeError(f"out must be a tensor, got {type(out).__name__}")
        elif out.shape != sizes:
            raise ValueError(f"out has shape {tuple(out.shape)}, but shape is {sizes}")
        elif dtype is not None and out.dtype != dtype:
            raise TypeError(f"out has dtype {out.dtype}, but dtype is {dtype}")
        torch.ops.lsops.add_noise_([out], self._state, scalar(scale), mechanism, False, False)
        return out

    def _words(self, count: int) -> Tensor:
        """The next ``count`` int64 words of a CPU stream's keystream."""
        words = torch.empty(count, dtype=torch.int64, device="cpu")
        _native.CPU.keystream(words, self._state)
        return words

    def _skip_to(self, position: int) -> None:
        """Put a seeded CPU stream at a block. An unseeded one goes on with fresh words."""
        if self._seed is not None:
            self._move_to(position)

    def _move_to(self, position: int) -> None:
        """Put any stream at a block. The caller sees to it that no block is released twice."""
        if self._device.type == "cpu":
            self._state.numpy()[_POSITION] = position
        else:
            self._state[_POSITION].fill_(position)  # an assignment would wait for the device

    def _child(self, name: str, device: torch.device | str = "cpu") -> "NoiseStream":
        """An independent stream, which is repeatable if this one is."""
        if self._seed is None:
            return NoiseStream(device=device)
        digest = hashlib.sha256(f"lsops child {self._seed:x} {name}".encode()).digest()
        return NoiseStream(int.from_bytes(digest, "little"), device=device)

    def state_dict(self) -> dict[str, Any]:
        """The position of a seeded stream; an unseeded one has nothing to resume."""
        position = None if self._seed is None else int(self._state[_POSITION])
        return {"format_version": _FORMAT_VERSION, "position": position}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume a seeded stream. An unseeded one goes on with fresh noise."""
        version = state_dict.get("format_version")
        if version != _FORMAT_VERSION or "position" not in state_dict:
            raise ValueError(
                f"expected a NoiseStream state of format version {_FORMAT_VERSION}, "
                f"got version {version!r} with keys {list(state_dict)}"
            )
        if self._seed is not None and state_dict["position"] is not None:
            self._state[_POSITION] = _checks.count("position", state_dict["position"], minimum=0)

    def __getstate__(self) -> dict[str, Any]:
        return {"seed": self._seed, "device": str(self._device), **self.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        NoiseStream.__init__(self, state["seed"], device=state["device"])
        self.load_state_dict(state)

    def __repr__(self) -> str:
        kind = "unseeded" if self._seed is None else "seeded"
        return f"NoiseStream({kind}, device='{self._device}')"


_UNSEEDED: "weakref.WeakSet[NoiseStream]" = weakref.WeakSet()


def _rekey_after_fork() -> None:
    for stream in list(_UNSEEDED):
        if stream.device.type == "cpu":  # a forked child cannot use CUDA at all
            # In place, for whoever holds the tensor.
            stream.state.numpy()[:4] = struct.unpack("<4q", secrets.token_bytes(32))


os.register_at_fork(after_in_child=_rekey_after_fork)
