"""The operators that smooth a list of tensors: ``smooth_``, and the optimizers' steps.

With ``halos``, which no schema has, each tensor is a shard, and is solved in one line with its two.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from .. import _checks
from .._smoothing import Smoothing, geometry
from . import backend, clip, staging
from .arguments import (
    AdamRule,
    Grids,
    Halos,
    Number,
    Operands,
    SgdRule,
    Source,
    number,
    optional_noise,
    require_no_grad,
)
from .dispatch import list_operator


@list_operator("smooth_")
def smooth(
    tensors: list[Tensor],
    sigma: Number,
    order: int = 1,
    layerwise: bool = True,
    dim: Sequence[int] | None = None,
    shape: Sequence[int] | None = None,
    boundary: str = "periodic",
    *,
    halos: Halos | None = None,
) -> None:
    if halos is not None:
        for tensor, (left, right) in zip(tensors, halos, strict=True):
            smooth([left, tensor, right], sigma, order, False, boundary=boundary)
        return
    if not tensors:
        return
    require_no_grad(tensors)
    strength = number("sigma", sigma)
    shaped = _shaped(strength, order, layerwise, dim, shape, boundary)
    grids = None if shaped is None else _grids(shaped, tensors, "tensors")
    if not backend.of(tensors[0]).smooth(tensors, strength, order, layerwise, grids):
        results = (shaped or Smoothing(strength, order, layerwise)).solve(tensors)
        for tensor, result in zip(tensors, results, strict=True):
            tensor.copy_(result)
    torch.autograd.graph.increment_version(tensors)


@list_operator("sgd_step_")
def sgd_step(
    params: list[Tensor],
    grads: list[Tensor],
    momentum_buffers: list[Tensor],
    lr: Number,
    sigma: Number,
    momentum: Number | None = None,
    dampening: Number | None = None,
    weight_decay: Number | None = None,
    grad_scale: Number | None = None,
    nesterov: bool = False,
    maximize: bool = False,
    first_step: list[bool] | None = None,
    order: int = 1,
    layerwise: bool = True,
    stream: Tensor | None = None,
    noise_scale: Number | None = None,
    mechanism: str = "gaussian",
    secure_mode: bool = False,
    dim: Sequence[int] | None = None,
    shape: Sequence[int] | None = None,
    boundary: str = "periodic",
    lag: int = 0,
    *,
    after_checks: Callable[[], None] | None = None,
    halos: Halos | None = None,
) -> None:
    rule = SgdRule(
        lr=number("lr", lr),
        momentum=number("momentum", momentum),
        dampening=number("dampening", dampening),
        weight_decay=number("weight_decay", weight_decay),
        nesterov=nesterov,
        first_step=first_step,
    )
    source = Source(
        grad_scale=number("grad_scale", grad_scale, 1.0),
        maximize=maximize,
        noise=optional_noise(stream, noise_scale, mechanism, secure_mode, lag),
        sigma=number("sigma", sigma),
        order=order,
        layerwise=layerwise,
    )
    shaped = _shaped(source.sigma, order, layerwise, dim, shape, boundary)
    operands = Operands(params, grads, [momentum_buffers])
    _update("sgd_step", operands, source, shaped, rule, halos, after_checks)


@list_operator("adam_step_")
def adam_step(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    max_exp_avg_sqs: list[Tensor],
    steps: list[Tensor],
    lr: Number,
    sigma: Number,
    beta1: Number,
    beta2: Number,
    eps: Number,
    weight_decay: Number | None = None,
    grad_scale: Number | None = None,
    decoupled_weight_decay: bool = False,
    maximize: bool = False,
    order: int = 1,
    layerwise: bool = True,
    stream: Tensor | None = None,
    noise_scale: Number | None = None,
    mechanism: str = "gaussian",
    secure_mode: bool = False,
    noisy_grads: list[Tensor] | None = None,
    dim: Sequence[int] | None = None,
    shape: Sequence[int] | None = None,
    boundary: str = "periodic",
    lag: int = 0,
    *,
    halos: Halos | None = None,
) -> None:
    if not params and not grads:
        return
    if (params or grads)[0].is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "adam_step_ counts its steps on the CPU, so a CUDA graph would repeat this step's "
            "bias correction; give LSAdam or LSAdamW capturable=True"
        )
    require_no_grad(steps)
    rule = AdamRule(
        lr=number("lr", lr),
        beta1=number("beta1", beta1),
        beta2=number("beta2", beta2),
        eps=number("eps", eps),
        weight_decay=number("weight_decay", weight_decay),
        decoupled=decoupled_weight_decay,
        steps_taken=[number("each of steps", step) for step in steps],
    )
    source = Source(
        grad_scale=number("grad_scale", grad_scale, 1.0),
        maximize=maximize,
        noise=optional_noise(stream, noise_scale, mechanism, secure_mode, lag),
        sigma=number("sigma", sigma),
        order=order,
        layerwise=layerwise,
    )
    states = [exp_avgs, exp_avg_sqs, max_exp_avg_sqs]
    shaped = _shaped(source.sigma, order, layerwise, dim, shape, boundary)
    _update("adam_step", Operands(params, grads, states, noisy_grads), source, shaped, rule, halos)
    for step, taken in zip(steps, rule.steps_taken, strict=True):
        step.fill_(taken + 1)


@list_operator("private_step_")
def private_step(
    params: list[Tensor],
    grad_samples: list[Tensor],
    sums: list[Tensor],
    momentum_buffers: list[Tensor],
    stream: Tensor,
    max_grad_norm: Tensor,
    noise_multiplier: Number,
    lr: Number,
    sigma: Number,
    momentum: Number | None = None,
    dampening: Number | None = None,
    weight_decay: Number | None = None,
    grad_scale: Number | None = None,
    nesterov: bool = False,
    maximize: bool = False,
    first_step: list[bool] | None = None,
    order: int = 1,
    layerwise: bool = True,
    mechanism: str = "gaussian",
    secure_mode: bool = False,
    dim: Sequence[int] | None = None,
    shape: Sequence[int] | None = None,
    boundary: str = "periodic",
) -> None:
    bounds = clip.bounds_of(max_grad_norm)
    for bound in bounds if isinstance(bounds, list) else [bounds]:
        _checks.positive("max_grad_norm", bound)
    multiplier = _checks.nonnegative("noise_multiplier", noise_multiplier)
    sgd_step(
        params,
        sums,
        momentum_buffers,
        lr=lr,
        sigma=sigma,
        momentum=momentum,
        dampening=dampening,
        weight_decay=weight_decay,
        grad_scale=grad_scale,
        nesterov=nesterov,
        maximize=maximize,
        first_step=first_step,
        order=order,
        layerwise=layerwise,
        stream=stream,
        noise_scale=multiplier * clip.sensitivity(bounds, mechanism),
        mechanism=mechanism,
        secure_mode=secure_mode,
        dim=dim,
        shape=shape,
        boundary=boundary,
        after_checks=lambda: clip.clip_sum(
            sums, grad_samples, max_grad_norm, mechanism, accumulate=False
        ),
    )


def _shaped(
    sigma: float,
    order: int,
    layerwise: bool,
    dim: Sequence[int] | None,
    shape: Sequence[int] | None,
    boundary: str,
) -> Smoothing | None:
    """The smoothing, unless it is that of flattened rings."""
    if dim is None and shape is None and boundary == "periodic":
        return None
    given = {"layerwise": layerwise, "dim": dim, "shape": shape, "boundary": boundary}
    return Smoothing(sigma, order, layerwise, **geometry(given))


def _grids(smoothing: Smoothing, tensors: list[Tensor], name: str) -> Grids:
    smoothing.check(tensors, lambda index: f"{name}[{index}]")
    return Grids(list(map(smoothing.grid, tensors)), smoothing.boundary == "reflect")


def _update(
    name: str,
    operands: Operands,
    source: Source,
    shaped: Smoothing | None,
    rule: SgdRule | AdamRule,
    halos: Halos | None,
    after_checks: Callable[[], None] | None = None,
) -> None:
    """Take a step by the native function ``name``."""
    params, grads, states, noisy_grads = operands
    if not params and not grads:
        return
    changed = [*params, *(noisy_grads or ())]
    for tensors in states:
        changed += tensors
    if source.noise is not None:
        changed.append(source.noise.stream)
    require_no_grad(changed)
    kernel = getattr(backend.of((params or grads)[0]), name)
    if halos is None:
        _run(kernel, operands, source, shaped, rule, after_checks)
    else:
        # All are made first, since each kernel leaves the interpreter's caches cold.
        for padded, own in _between_halos(operands, rule, halos):
            _run(kernel, padded, source, shaped, own)
    torch.autograd.graph.increment_version(changed)


def _between_halos(
    operands: Operands, rule: SgdRule | AdamRule, halos: Halos
) -> list[tuple[Operands, SgdRule | AdamRule]]:
    """Each shard's operands and rule. Its halos are stepped too, into memory that is dropped."""
    params, grads, states, noisy_grads = operands
    written = [params, *states, noisy_grads or []]

    @functools.cache
    def spares(left: int, right: int, dtype: torch.dtype) -> list[list[Tensor]]:
        new = functools.partial(params[0].new_zeros, dtype=dtype)
        return [[new(left), new(right)] if tensors else [] for tensors in written]

    found = []
    for index, (left, right) in enumerate(halos):
        ends = spares(left.numel(), right.numel(), params[index].dtype)
        own, *kept, noisy = [
            pair and [pair[0], tensors[index], pair[1]]
            for tensors, pair in zip(written, ends, strict=True)
        ]
        padded = Operands(own, [left, grads[index], right], kept, noisy or None)
        found.append((padded, rule.between_halos(index)))
    return found


def _run(
    kernel: Callable[..., bool],
    operands: Operands,
    source: Source,
    shaped: Smoothing | None,
    rule: SgdRule | AdamRule,
    after_checks: Callable[[], None] | None = None,
) -> None:
    if shaped is not None:
        source = source._replace(grids=_grids(shaped, operands.params, "params"))
    if after_checks is not None:
        kernel(operands, source, rule, check_only=True)
        after_checks()
    if not kernel(operands, source, rule):
        smoothing = shaped or Smoothing(source.sigma, source.order, source.layerwise)
        _update_in_stages(kernel, operands, source, smoothing, rule)


def _update_in_stages(
    kernel: Callable[..., bool],
    operands: Operands,
    source: Source,
    smoothing: Smoothing,
    rule: SgdRule | AdamRule,
) -> None:
    """For a step that a module declines: the noise, the smoothing and the rule, on plain copies."""
    pairs = zip(operands.grads, operands.params, strict=True)
    grads = [staging.copy(grad, staging.math_dtype(param.dtype)) for grad, param in pairs]
    if source.noise is not None:
        is_drawn = backend.of(grads[0]).add_noise(grads, source.noise, True)
        assert is_drawn, "every module takes plain tensors"
    for kept, grad in zip(operands.noisy_grads or (), grads, strict=False):
        torch.mul(grad, source.grad_scale, out=kept)
    if source.sigma:
        smooth(grads, *dataclasses.astuple(smoothing))
    with ExitStack() as stack:
        params, *states = (
            stack.enter_context(staging.writable(tensors))
            for tensors in (operands.params, *operands.states)
        )
        plain = source._replace(noise=None, sigma=0.0)
        if not kernel(Operands(params, grads, states), plain, rule):
            raise RuntimeError(f"lsops has no kernel for this update on {params[0].device}")
