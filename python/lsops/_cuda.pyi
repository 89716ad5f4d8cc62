from torch import Tensor

from ._cpu import adam_step as adam_step
from ._cpu import add_noise as add_noise
from ._cpu import clip_sum as clip_sum
from ._cpu import fft_fits as fft_fits
from ._cpu import is_plain as is_plain
from ._cpu import norm_grad_samples as norm_grad_samples
from ._cpu import sgd_step as sgd_step
from ._cpu import smooth as smooth
from ._cpu import solve as solve
from ._cpu import version as version
from ._cpu import whittaker as whittaker

def split_scaled(x: Tensor, scales: Tensor, high: Tensor, excess: Tensor, /) -> bool: ...
def runtime_version() -> int: ...
def driver_version() -> int: ...
def device_problem() -> str: ...
