"""The operators that give a layer's per-example gradients or their Gram matrices.

Each works in float32 or float64. It uses torch's operators for what no native kernel takes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn import grad as torch_grad

from .. import _checks, _native
from . import products
from .library import LIBRARY
from .staging import large_empty, math_dtype

_FEWEST_IN_LANES = 4  # examples; the kernel has one in each lane of its vectors
_KEPT_APART = 1 << 22  # bytes, from which NumPy asks for huge pages
_WEIGHT_GRADIENTS = (torch_grad.conv1d_weight, torch_grad.conv2d_weight, torch_grad.conv3d_weight)


class Geometry(NamedTuple):
    """A convolution. ``padding`` precedes each axis; the result's size implies what follows it."""

    kernel: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int

    def margins(self, sizes: Sequence[int], places: Sequence[int]) -> list[int]:
        """``pad``'s argument for exactly the input that the kernel reads at so many places."""
        margins: list[int] = []
        for size, count, taps, stride, before, gap in zip(sizes, places, *self[:4], strict=True):
            margins = [
                before,
                (count - 1) * stride + (taps - 1) * gap + 1 - before - size,
                *margins,
            ]
        return margins

    def padded(self, x: Tensor, places: Sequence[int]) -> Tensor:
        margins = self.margins(x.shape[2:], places)
        return functional.pad(x, margins) if any(margins) else x

    def weight_gradient(self, grad: Tensor, x: Tensor) -> Tensor:
        """torch's own, summed over the examples."""
        shape = (grad.shape[1], x.shape[1] // self.groups, *self.kernel)
        margins = self.margins(x.shape[2:], grad.shape[2:])
        fits = zip(margins[::2], margins[1::2], self.stride[::-1], strict=True)
        padding: Sequence[int] | int = self.padding
        if not all(0 <= before - after < stride for before, after, stride in fits):
            x, padding = functional.pad(x, margins), 0
        function: Any = _WEIGHT_GRADIENTS[len(self.kernel) - 1]
        found: Tensor = function(x, shape, grad, self.stride, padding, self.dilation, self.groups)
        return found


def _dtype(grad: Tensor, x: Tensor) -> torch.dtype:
    _checks.real_dense("grad", grad)
    _checks.real_dense("input", x)
    if grad.device != x.device:
        raise ValueError(f"grad is on {grad.device}, but input is on {x.device}")
    return math_dtype(torch.promote_types(grad.dtype, x.dtype))


def _plain(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.detach().to(dtype, memory_format=torch.contiguous_format).contiguous()


def _images(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """``_plain``, but a CPU's tensor may keep its channels last."""
    if tensor.is_cpu and tensor.movedim(1, -1).is_contiguous():
        return tensor.detach().to(dtype)
    return _plain(tensor, dtype)


def _empty_conv_samples(grad: Tensor, x: Tensor, *settings: object) -> Tensor:
    geometry = Geometry(*settings)  # type: ignore[arg-type]
    if not 3 <= x.ndim == grad.ndim <= 5 or any(len(each) != x.ndim - 2 for each in geometry[:4]):
        raise ValueError(
            "grad and input must have the axes (examples, channels, one to three more), and the "
            f"settings one number for each of those, got {tuple(grad.shape)} and {tuple(x.shape)}"
        )
    groups = _checks.count("groups", geometry.groups)
    if len(grad) != len(x) or grad.shape[1] % groups or x.shape[1] % groups:
        raise ValueError(
            f"grad and input must have as many examples, and channels that {groups} groups "
            f"divide, got {tuple(grad.shape)} and {tuple(x.shape)}"
        )
    if min(*geometry.kernel, *geometry.stride, *geometry.dilation) < 1 or min(geometry.padding) < 0:
        raise ValueError(f"sizes must be at least 1 and paddings at least 0, got {geometry}")
    shape = (*grad.shape[:2], x.shape[1] // groups, *geometry.kernel)
    return grad.new_empty(shape, dtype=_dtype(grad, x))


def conv_samples(grad: Tensor, x: Tensor, *settings: object) -> Tensor:
    out, geometry = _empty_conv_samples(grad, x, *settings), Geometry(*settings)  # type: ignore[arg-type]
    if not (grad.numel() and x.numel()):
        return out.zero_()
    grad, x = _images(grad, out.dtype), (_images if geometry.groups == 1 else _plain)(x, out.dtype)
    may_be_native = x.is_cpu and len(x) >= _FEWEST_IN_LANES
    if may_be_native and out.nbytes >= _KEPT_APART:
        out = large_empty(out.numel(), out.dtype, out.device, _KEPT_APART).view(out.shape)
    if may_be_native and _native.CPU.conv_grad_samples(grad, x, out, *geometry[1:4]):
        return out
    apart = geometry._replace(groups=len(x) * geometry.groups)  # each example as further groups
    found = apart.weight_gradient(grad.flatten(0, 1)[None], x.flatten(0, 1)[None])
    return found.reshape(out.shape).contiguous()


def _empty_norm_samples(
    grad: Tensor, x: Tensor, groups: int | None, *_: object
) -> tuple[Tensor, Tensor]:
    if x.ndim != 3 or grad.shape != x.shape:
        raise ValueError(
            f"grad and input must have one shape with three axes, got {tuple(grad.shape)} and "
            f"{tuple(x.shape)}"
        )
    if groups is not None and x.shape[1] % _checks.count("groups", groups):
        raise ValueError(f"groups must divide the {x.shape[1]} channels, got {groups}")
    shape, dtype = (len(x), x.shape[2 if groups is None else 1]), _dtype(grad, x)
    return x.new_empty(shape, dtype=dtype), x.new_empty(shape, dtype=dtype)


def norm_samples(
    grad: Tensor, x: Tensor, groups: int | None, eps: float, centred: bool = True
) -> tuple[Tensor, Tensor]:
    weight, bias = _empty_norm_samples(grad, x, groups)
    if not x.numel():
        return weight.zero_(), bias.zero_()
    if groups is not None and not centred:
        raise ValueError("a group norm is always centred")
    native, rest = _native.module(x), (weight, bias, groups, eps, centred)
    if native and native.norm_grad_samples(grad, x, *rest):
        return weight, bias
    grad, x = _plain(grad, weight.dtype), _plain(x, weight.dtype)
    if native and native.norm_grad_samples(grad, x, *rest):
        return weight, bias
    if groups is None:
        norm = functional.layer_norm if centred else functional.rms_norm
        return norm(x, x.shape[2:], eps=eps).mul_(grad).sum(1), grad.sum(1)
    # torch's own gradients, for one example that has the channels of all. It reads no weight.
    sizes = 1, weight.numel(), x.shape[2], len(x) * groups
    grad, x = grad.view(sizes[:3]), x.view(sizes[:3])
    _, *moments = torch.native_group_norm(x, None, None, *sizes, eps)
    backward, wanted = torch.ops.aten.native_group_norm_backward.default, [False, True, True]
    _, *found = backward(grad, x, *moments, weight.view(-1), *sizes, wanted)
    return found[0].view(weight.shape), found[1].view(weight.shape)


def _empty_grams(x: Tensor) -> Tensor:
    if x.ndim != 3:
        raise ValueError(
            f"input must have the axes (examples, positions, features), got {tuple(x.shape)}"
        )
    return x.new_empty((*x.shape[:2], x.shape[1]), dtype=_dtype(x, x))


def grams(x: Tensor) -> Tensor:
    if x.ndim == 3 and products.on_tensor_cores(x):
        return products.batched(x.detach(), x.detach().mT)
    out = _empty_grams(x)
    x = x.detach().to(out.dtype)
    return out if x.is_cpu and _native.CPU.gram_matrices(x, out) else torch.bmm(x, x.mT, out=out)


for _name, _kernel, _fake in (
    ("conv_grad_samples", conv_samples, _empty_conv_samples),
    ("norm_grad_samples", norm_samples, _empty_norm_samples),
    ("gram_matrices", grams, _empty_grams),
):
    LIBRARY.impl(_name, _kernel, "CompositeExplicitAutograd")
    LIBRARY.impl(_name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"lsops::{_name}", _fake, lib=LIBRARY)
