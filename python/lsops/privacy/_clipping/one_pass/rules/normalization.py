"""Layers that end by scaling and shifting each feature or channel. Their terms are dense."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ....._ops.grad_samples import norm_samples
from ..terms import Dense, Term, widened
from .site import Site, by_position


def _over_features(
    input: Tensor, shape: Any, weights: tuple[Tensor | None, ...], eps: float, centred: bool
) -> Site:
    features = torch.Size([shape] if isinstance(shape, int) else shape).numel()

    def terms(grad: Tensor, x: Tensor, wanted: Sequence[bool]) -> list[Term]:
        grad, x = by_position(grad, features), by_position(x, features)
        found = norm_samples(grad, x, None, eps, centred)
        return [Dense(each) for each in found[: len(wanted)]]

    return Site(input, weights, terms, is_flat=True)


def layer_norm(
    input: Tensor,
    normalized_shape: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Site:
    return _over_features(input, normalized_shape, (weight, bias), eps, centred=True)


def rms_norm(
    input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None
) -> Site:
    if eps is None:
        eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps
    return _over_features(input, normalized_shape, (weight,), eps, centred=False)


def _by_channel(tensor: Tensor) -> Tensor:
    """(examples, each one's rows, channels, positions)"""
    return tensor.reshape(*tensor.shape[:3], tensor.shape[3:].numel())


def _per_example(tensor: Tensor) -> Dense:
    return Dense(tensor if tensor.shape[1] == 1 else tensor.sum(1))


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Site:
    def terms(grad: Tensor, x: Tensor, wanted: Sequence[bool]) -> list[Term]:
        found = norm_samples(
            _by_channel(grad).flatten(0, 1), _by_channel(x).flatten(0, 1), num_groups, eps
        )
        return [_per_example(each.view(grad.shape[:3])) for each in found]

    return Site(input, (weight, bias), terms)


def _scaled(
    input: Tensor, weights: tuple[Tensor | None, ...], factor: Callable[[Tensor], Tensor]
) -> Site:
    """For ``factor(input) * weight + bias``, with one weight and bias for each channel."""

    def terms(grad: Tensor, x: Tensor, wanted: Sequence[bool]) -> list[Term]:
        grad = widened(_by_channel(grad))
        found = [(grad * factor(widened(_by_channel(x)))).sum((1, 3)), grad.sum((1, 3))]
        return [
            Dense(each if weight is None or weight.numel() > 1 else each.sum(1))
            for each, weight in zip(found, weights, strict=False)
        ]

    return Site(input, weights, terms)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Site | None:
    if training or running_mean is None or running_var is None:
        return None
    mean, gain = running_mean[:, None].clone(), (widened(running_var)[:, None] + eps).rsqrt()
    return _scaled(input, (weight, bias), lambda x: (x - mean) * gain)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Site | None:
    if use_input_stats:
        return group_norm(input, input.shape[1], weight, bias, eps)
    return batch_norm(input, running_mean, running_var, weight, bias, eps=eps)


def prelu(input: Tensor, weight: Tensor) -> Site | None:
    return _scaled(input, (weight,), lambda x: -functional.relu(-x)) if input.ndim > 1 else None
