"""Wide matrices' gradients times a few random columns, which keeps their norms to about 13%.

An experiment only compares gradients, so it need not keep what a checkpoint is there to save.
"""

import functools

import torch
from torch import Tensor

from .scattered import Scattered
from .terms import Dense, Outer, Term, widened

_COLUMNS = 32
_WIDE = 256  # rows and columns


def is_wide(param: Tensor) -> bool:
    return param.ndim > 1 and min(param.shape[-2:]) >= _WIDE


def shape_for(param: Tensor) -> torch.Size:
    return torch.Size([*param.shape[:-1], _COLUMNS])


def of_tensor(tensor: Tensor, param: Tensor) -> Tensor:
    """For one whose last axis has whole rows of ``param``."""
    rows = widened(tensor).reshape(-1, param.shape[-1])
    return (rows @ _columns(param.shape[-1]).to(rows)).view(*tensor.shape[:-1], -1)


def of_term(term: Term | Scattered, param: Tensor) -> Term | Scattered:
    if isinstance(term, Outer):
        left, right = term.factors()
        return Outer(left, of_tensor(right, param))
    if isinstance(term, Scattered):
        return term._replace(right=of_tensor(term.right, param))
    values = term.values.flatten(1) if isinstance(term, Dense) else term.values
    return term._replace(values=of_tensor(values, param))


@functools.cache
def _columns(width: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    draws = torch.randn(width, _COLUMNS, generator=generator, dtype=torch.float32, device="cpu")
    return draws.div_(_COLUMNS**0.5)
