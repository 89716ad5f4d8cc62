from collections.abc import Sequence

from torch import Tensor

_Noise = tuple[Tensor, float, bool, bool]

version: str

def solve(x: Tensor, out: Tensor, sigma: float, order: int, dim: int, fft: bool, /) -> bool: ...
def smooth(tensors: Sequence[Tensor], sigma: float, order: int, layerwise: bool, /) -> bool: ...
def add_noise(tensors: Sequence[Tensor], noise: _Noise, accumulate: bool, /) -> bool: ...
def clip_sum(
    sums: Sequence[Tensor],
    grad_samples: Sequence[Tensor],
    bounds: float | Sequence[float],
    l1: bool,
    accumulate: bool,
    /,
) -> bool: ...
def sgd_step(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    momentum_buffers: Sequence[Tensor],
    first_step: Sequence[bool] | None,
    rule: tuple[float, float, float, float, bool],
    gain: float,
    noise: _Noise | None,
    sigma: float,
    order: int,
    layerwise: bool,
    check_only: bool,
    /,
) -> bool: ...
def fft_fits(sigma: float, order: int, float64: bool, /) -> bool: ...
def is_plain(tensor: Tensor, /) -> bool: ...
def keystream(out: Tensor, stream: Tensor, /) -> None: ...
def instruction_set() -> str: ...
def instruction_sets() -> list[str]: ...
def use_instruction_set(name: str, /) -> None: ...
def threads() -> int: ...
