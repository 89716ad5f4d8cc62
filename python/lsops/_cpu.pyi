from collections.abc import Sequence

from torch import Tensor

from ._ops.arguments import AdamRule, Grids, Noise, Operands, SgdRule, Source

version: str
whittaker_range: tuple[float, float]

def solve(
    x: Tensor,
    out: Tensor,
    sigma: float,
    order: int,
    dim: int,
    fft: bool,
    reflect: bool = False,
    sigmas: Tensor | None = None,
    /,
) -> bool: ...
def whittaker(
    y: Tensor, weights: Tensor, sigmas: Tensor, out: Tensor, order: int, premultiplied: bool, /
) -> bool: ...
def smooth(
    tensors: Sequence[Tensor],
    sigma: float,
    order: int,
    layerwise: bool,
    grids: Grids | None = None,
    /,
) -> bool: ...
def add_noise(tensors: Sequence[Tensor], noise: Noise, accumulate: bool, /) -> bool: ...
def clip_sum(
    sums: Sequence[Tensor],
    grad_samples: Sequence[Tensor],
    bounds: float | Sequence[float],
    l1: bool,
    accumulate: bool,
    automatic: bool,
    /,
) -> bool: ...
def sgd_step(
    operands: Operands, source: Source, rule: SgdRule, check_only: bool = False
) -> bool: ...
def adam_step(
    operands: Operands, source: Source, rule: AdamRule, check_only: bool = False
) -> bool: ...
def fft_fits(sigma: float, order: int, float64: bool, /) -> bool: ...
def reach(sigma: float, order: int, float64: bool, /) -> float: ...
def is_plain(tensor: Tensor, /) -> bool: ...
def require_writable(name: str, shape: Sequence[int], strides: Sequence[int], /) -> None: ...
def keystream(out: Tensor, stream: Tensor, /) -> None: ...
def instruction_set() -> str: ...
def instruction_sets() -> list[str]: ...
def use_instruction_set(name: str, /) -> None: ...
def threads() -> int: ...
def conv_grad_samples(
    grad: Tensor,
    x: Tensor,
    out: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    /,
) -> bool: ...
def norm_grad_samples(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    groups: int | None,
    eps: float,
    centred: bool,
    /,
) -> bool: ...
def gram_matrices(x: Tensor, out: Tensor, /) -> bool: ...
def row_products(x: Tensor, matrix: Tensor, out: Tensor, /) -> bool: ...
def clip_outer(
    sums: Sequence[Tensor | None],
    lefts: Sequence[Tensor | None],
    rights: Sequence[Tensor],
    factors: Tensor,
    others: Tensor | None,
    bound: float,
    scale: float,
    accumulate: bool,
    automatic: bool,
    group: int,
    norms: Tensor | None,
    /,
) -> bool: ...
