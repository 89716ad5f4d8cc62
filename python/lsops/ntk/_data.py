"""Checks on data and on the modules that read it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from .. import _checks, _torch_compat
from ._network import ReLUNetwork


def check_rows(name: str, x: Tensor) -> None:
    """Refuse anything but a finite tensor with at least one row."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    _checks.dense(name, x)
    if x.ndim == 0 or x.numel() == 0:
        raise ValueError(f"{name} must hold at least one row, got shape {tuple(x.shape)}")
    if not torch.isfinite(x).all():
        raise ValueError(f"{name} must be finite, but holds a NaN or an infinity")


def check_pair(x: Tensor, other: Tensor | None) -> None:
    """Check the two arguments of a kernel."""
    check_rows("x", x)
    if other is None:
        return
    check_rows("other", other)
    if x.shape[1:] != other.shape[1:]:
        raise ValueError(
            "x and other must have rows of one shape, "
            f"got shapes {tuple(x.shape)} and {tuple(other.shape)}"
        )
    if (x.dtype, x.device) != (other.dtype, other.device):
        raise TypeError(
            "x and other must have one dtype and device, "
            f"got {x.dtype} on {x.device} and {other.dtype} on {other.device}"
        )


def checked_targets(module: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """``y`` as a vector in the dtype of the module's output, which must be one number a row."""
    check_rows("x", x)
    check_rows("y", y)
    if y.shape not in ((len(x),), (len(x), 1)):
        raise ValueError(
            f"y must hold one number for each of x's {len(x)} rows, got shape {tuple(y.shape)}"
        )
    output = first_output(module, x)
    if output.shape not in ((), (1,), (1, 1)):
        raise ValueError(
            f"the module must give one number a row, got shape {tuple(output.shape)} for one row"
        )
    return y.detach().to(output).reshape(-1)


def checked_batch_size(batch_size: int, rows: int) -> int:
    if _checks.count("batch_size", batch_size) > rows:
        raise ValueError(f"batch_size must be at most the {rows} rows of x, got {batch_size}")
    return int(batch_size)


def first_output(module: nn.Module, x: Tensor) -> Tensor:
    if isinstance(module, ReLUNetwork):
        module._check(x)  # so that an error names the whole shape
    with torch.no_grad(), evaluating(module):
        output = module(x[:1])
    if not isinstance(output, Tensor):
        raise TypeError(f"the module must return one tensor, got {type(output).__name__}")
    return output


def check_unhooked(module: nn.Module) -> None:
    """What an engine, ours or Opacus's, has put on a model does not survive ``torch.func``."""
    for part in module.modules():
        if _torch_compat.Interceptor.on(part) or getattr(part, "autograd_grad_sample_hooks", None):
            raise ValueError(
                f"{type(module).__name__} carries a privacy engine's hooks; load its state_dict "
                "into a new module, or call to_standard_module() on what make_private returned"
            )


def trainable(module: nn.Module) -> dict[str, Tensor]:
    params: dict[str, Tensor] = {
        name: param for name, param in module.named_parameters() if param.requires_grad
    }
    if not params:
        raise ValueError(f"{type(module).__name__} has no parameter that requires a gradient")
    return params


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Evaluation mode, in which a row's output depends on neither chance nor the other rows."""
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode
