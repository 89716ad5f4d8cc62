"""What the kernels should compute, from the definitions, in NumPy float64. It calls no kernel."""

import functools
import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

# A public stream. Its counter carries into the high half after 3 blocks, and its word 2238 is 10,
# so the first 2240 draws include one from far out in the tail.
KEY = bytes(range(32))
STREAM_ID = 252708 << 32 | 7
POSITION = 2**32 - 3

_BLOCKS_AT_ONCE = 2048


def chacha20(key: bytes, stream_id: int, position: int, blocks: int) -> NDArray[np.uint32]:
    """The keystream's words from block ``position`` on, as in RFC 8439 with a 64-bit counter."""
    words = struct.unpack("<16I", b"expand 32-byte k" + key + struct.pack("<2Q", 0, stream_id))
    start = np.repeat(np.array(words, np.uint32)[:, None], blocks, axis=1)
    counters = np.arange(position, position + blocks, dtype=np.uint64)
    start[12], start[13] = counters % 2**32, counters // 2**32
    a, b, c, d = start.reshape(4, 4, blocks)
    for shift in [-1, 1] * 10:  # a shift lines up the diagonals as columns, or undoes that
        for first, second in (16, 12), (8, 7):
            a = a + b
            d = _rotated(d ^ a, first)
            c = c + d
            b = _rotated(b ^ c, second)
        b, c, d = (np.roll(row, k * shift, axis=0) for k, row in enumerate((b, c, d), 1))
    return np.ravel((np.concatenate([a, b, c, d]) + start).T)


def _rotated(words: Any, bits: int) -> Any:
    return words << bits | words >> 32 - bits


@functools.cache
def _keystream_part(companion: bool, part: int) -> NDArray[np.uint32]:
    position = (POSITION + part * _BLOCKS_AT_ONCE) % 2**64
    return chacha20(KEY, STREAM_ID | companion << 63, position, _BLOCKS_AT_ONCE)


def _keystream(first: int, blocks: int, companion: bool = False) -> NDArray[np.uint32]:
    part, skipped = divmod(first, _BLOCKS_AT_ONCE)
    parts = range(part, (first + blocks - 1) // _BLOCKS_AT_ONCE + 1)
    words = np.concatenate([_keystream_part(companion, k) for k in parts])
    return words[16 * skipped : 16 * (skipped + blocks)]


def _draw(first: int, blocks: int, mechanism: str, bits: int) -> Array:
    """What csrc/common/noise.h makes of these blocks, with ``bits`` for each element."""
    words: Any = _keystream(first, blocks).view(np.uint64 if bits == 64 else np.uint32)
    whole = words >> 1 if mechanism == "laplace" else words
    uniform = whole + 0.5
    if bits == 32 and (small := whole < 2**16).any():
        uniform[small] = whole[small] + (_keystream(first, blocks, True)[small] + 0.5) / 2**32
    uniform /= 2.0**bits
    if bits == 32:
        uniform = uniform.astype(np.float32).astype(np.float64)
    if mechanism == "laplace":
        logarithm: Array = np.log(2 * uniform)
        return np.where(words & 1, logarithm, -logarithm)
    radius = np.sqrt(-2 * np.log(uniform[::2]))
    angle = 2 * math.pi / 2.0**bits * words[1::2]
    return np.ravel(np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1))


@functools.cache
def noise(
    sizes: tuple[int, ...], mechanism: str, draws: int, bits: int, first: int = 0
) -> tuple[list[Array], int]:
    """The public stream's noise of scale 1 for a list of tensors, and its position afterwards."""
    used, noises = first, []
    for size in sizes:
        blocks = math.ceil(size * bits / 512)
        values = _draw(used, draws * blocks, mechanism, bits).reshape(draws, -1)
        noises.append(values.sum(axis=0)[:size] / math.sqrt(draws))
        used += draws * blocks
    return noises, POSITION + used


def forget() -> None:
    """Free the cached noise."""
    noise.cache_clear()
    _keystream_part.cache_clear()


def solve(x: Array, sigma: float, order: int, axis: int = 0) -> Array:
    if sigma == 0:
        return x
    n = x.shape[axis]
    eigenvalues = 1 + sigma * (2 * np.sin(math.pi / n * np.arange(n // 2 + 1))) ** (2 * order)
    spectrum = np.fft.rfft(np.moveaxis(x, axis, -1))
    return np.moveaxis(np.fft.irfft(spectrum / eigenvalues, n), -1, axis)


def whittaker(y: Array, sigma: float, weights: Array, order: int) -> Array:
    """Of one line, in which a NaN has weight 0."""
    weights = np.where(np.isnan(y), 0, weights)
    differences = np.diff(np.eye(len(y)), order, axis=0)
    matrix = np.diag(weights) + sigma * differences.T @ differences
    return np.asarray(np.linalg.solve(matrix, weights * np.nan_to_num(y)), np.float64)


def clipped_sums(
    samples: Sequence[Array], bound: float, mechanism: str, automatic: bool = False
) -> list[Array]:
    """Each tensor's sum over the examples, clipped jointly. A non-finite example is left out."""
    power = 1 if mechanism == "laplace" else 2
    norms = (np.abs(np.concatenate(samples, axis=1)) ** power).sum(axis=1) ** (1 / power)
    kept = np.isfinite(norms)
    norms = norms[kept]
    factors = bound / (norms + 0.01) if automatic else np.minimum(1, bound / (norms + 1e-6))
    return [(factors[:, None] * tensor[kept]).sum(axis=0) for tensor in samples]


def sgd(
    param: Array,
    grad: Array,
    buffer: Array | None,
    *,
    lr: float,
    momentum: float = 0,
    dampening: float = 0,
    weight_decay: float = 0,
    nesterov: bool = False,
) -> list[Array]:
    """The parameter after torch's SGD step, and its momentum buffer, which is None at first."""
    grad = grad + weight_decay * param
    if momentum == 0:
        return [param - lr * grad]
    buffer = grad if buffer is None else momentum * buffer + (1 - dampening) * grad
    return [param - lr * (grad + momentum * buffer if nesterov else buffer), buffer]


def adam(
    param: Array,
    grad: Array,
    state: Sequence[Array],
    step: int,
    *,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float = 0,
    decoupled_weight_decay: bool = False,
) -> list[Array]:
    """The parameter after torch's Adam step, and its state. A third state array means amsgrad."""
    if decoupled_weight_decay:
        param = param * (1 - lr * weight_decay)
    else:
        grad = grad + weight_decay * param
    mean = beta1 * state[0] + (1 - beta1) * grad
    square = beta2 * state[1] + (1 - beta2) * grad**2
    state = [mean, square, *(np.maximum(most, square) for most in state[2:])]
    spread = np.sqrt(state[-1] / (1 - beta2**step)) + eps
    return [param - lr * mean / (1 - beta1**step) / spread, *state]
