"""Ghost clipping, in which autograd forms the clipped sum and the kernels do the rest.

The first backward pass gives each example's norm, and the second the gradient of the losses
weighted by their clipping factors. That is a clipped sum only if the norms cover the whole
gradient and nothing else reaches ``.grad``, so both are checked at every step.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from opacus.utils.fast_gradient_clipping_utils import (
    DPLossFastGradientClipping,
    DPTensorFastGradientClipping,
)
from torch import Tensor, nn
from torch._compile import _disable_dynamo

from .. import _checks
from . import _coverage
from ._optimizer import PrivateOptimizer

_HALVES = (torch.float16, torch.bfloat16)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def check(model: nn.Module, mechanism: str, strategy: str, clipping: str) -> None:
    for name, value, supported in (
        ("mechanism", mechanism, "gaussian"),
        ("strategy", strategy, "noise_then_smooth"),
        ("clipping", clipping, "flat"),
    ):
        if value != supported:
            raise ValueError(
                f"ghost clipping knows only the L2 norm of each whole raw gradient, so it needs "
                f"{name}={supported!r}, got {value!r}"
            )
    for param in model.parameters():
        if param.requires_grad:
            _check_precision(param)
    for name, layer in model.named_modules():
        if not any(param.requires_grad for param in layer.parameters(recurse=False)):
            continue
        if isinstance(layer, _CONVOLUTIONS) and layer.padding_mode != "zeros":
            feature = f"padding_mode={layer.padding_mode!r}"
        elif getattr(layer, "scale_grad_by_freq", False):
            feature = "scale_grad_by_freq"
        elif isinstance(layer, nn.EmbeddingBag):
            feature = "EmbeddingBag"
        elif "forward" in vars(layer):
            feature = "a replaced forward"
        else:
            continue
        raise ValueError(f"ghost clipping computes wrong norms for {feature}, in {name!r}")


def _check_precision(tensor: Tensor) -> None:
    if tensor.dtype in _HALVES or torch.is_autocast_enabled(tensor.device.type):
        raise ValueError(
            "ghost clipping does not bound a sum formed in half precision or under autocast; "
            "use float32, or grad_sample_mode='hooks'"
        )


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _watch(layer: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
    if not layer.training:
        return
    inputs = [value for value in (*args, *kwargs.values()) if value is not None]
    for tensor in _coverage.mark(layer, inputs, output):
        _check_precision(tensor)
        if len(inputs) > 1 and hasattr(layer, "ft_compute_sample_grad"):
            raise ValueError(
                f"ghost clipping would measure {type(layer).__name__} on its first argument "
                f"alone, but it was given {len(inputs)}"
            )


class _Receipt(NamedTuple):
    """What the criterion's backward left."""

    bound: float
    rows: int
    grads: dict[Tensor, tuple[Tensor, int]]  # each parameter's, with its version


class GhostOptimizer(PrivateOptimizer):
    """Takes the clipped sum from ``.grad``, as its criterion left it."""

    _receipt: _Receipt | None = None

    @_disable_dynamo  # torch 2.11 cannot trace a change to an optimizer's attribute
    def zero_grad(self, set_to_none: bool = True) -> None:
        self._receipt = None
        super().zero_grad(set_to_none)

    def _is_untouched(self) -> bool:
        """Whether ``.grad`` holds what the criterion left there, and no step has used it."""
        if self._receipt is None:
            return False
        for param in self.params:
            grad, version = self._receipt.grads.get(param, (None, 0))
            if param.grad is not grad or (grad is not None and grad._version != version):
                return False
        return True

    def _add_examples(self, everything: Sequence[Tensor]) -> tuple[float, int]:
        if self._receipt is None or not self._is_untouched():
            raise ValueError(
                "in ghost mode, each step needs one backward() of the criterion that make_private "
                "returned, and nothing else may write to .grad: other gradients are not clipped"
            )
        bound, rows, grads = self._receipt
        params = [param for param in self._sums.params if param in grads]
        for param in params:
            _checks.dense("a gradient", grads[param][0])
        if not self._unreleased:
            self._sums.zero_()
        if params:
            totals = [self._sums.of[param] for param in params]
            torch._foreach_add_(totals, [grads[param][0] for param in params])
        self._receipt = None
        return bound, rows

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_receipt": None}


def _checked_operator(name: str) -> Callable[..., "GhostLoss"]:
    def operator(self: "GhostLoss", *other: Any) -> "GhostLoss":
        for term in other:
            tracked = isinstance(term, Tensor) and term.requires_grad
            if tracked and term.shape != self.loss_per_sample.shape:
                raise ValueError(
                    "ghost clipping cannot clip a term that the whole batch shares; give one for "
                    f"each example, not the shape {tuple(term.shape)}, or use weight_decay"
                )
        result = getattr(DPTensorFastGradientClipping, name)(self, *other)
        return GhostLoss(self.module, self.optimizer, result.loss_per_sample, self.loss_reduction)

    return operator


class GhostLoss(DPTensorFastGradientClipping):
    """Per-example losses, whose ``backward()`` leaves the clipped sum in ``.grad``."""

    optimizer: Any
    __add__ = _checked_operator("__add__")
    __sub__ = _checked_operator("__sub__")
    __rsub__ = _checked_operator("__rsub__")
    __mul__ = _checked_operator("__mul__")
    __truediv__ = _checked_operator("__truediv__")
    __neg__ = _checked_operator("__neg__")

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(self) -> None:
        hooks, optimizer, losses = self.module, self.optimizer, self.loss_per_sample
        if optimizer._is_untouched():
            raise ValueError(
                "ghost clipping cannot accumulate gradients; call step() after each backward(), "
                "with BatchMemoryManager for a larger batch"
            )
        if optimizer.max_grad_norms is not None:
            raise ValueError("ghost clipping needs one max_grad_norm, got a list")
        _check_precision(losses)
        optimizer._receipt = None
        params = optimizer.params
        for param in params:
            param.grad = param._norm_sample = None
        bound = hooks.max_grad_norm = optimizer.max_grad_norm
        if losses.numel():
            norms = hooks.per_sample_gradient_norms = self._measure(params)
            hooks.disable_hooks()
            try:
                losses.backward((bound / (norms + 1e-6)).clamp(max=1.0).to(losses))
            finally:
                hooks.enable_hooks()
        else:  # some of Opacus's norms fail on an empty batch, whose sum is zero anyway
            hooks.per_sample_gradient_norms = losses.detach()
            _forget_forward(hooks._module)
        grads = {p: (p.grad, p.grad._version) for p in params if p.grad is not None}
        optimizer._receipt = _Receipt(bound, losses.numel(), grads)

    def _measure(self, params: Sequence[Tensor]) -> Tensor:
        """Each example's norm, from the first backward pass."""
        losses = self.loss_per_sample
        used = _coverage.covered_parameters(losses, params)
        total = losses.mean() if self.loss_reduction == "mean" else losses.sum()
        total.backward(retain_graph=True)
        measured = set(map(id, used))
        for param in params:
            hooked = param._backward_hooks or param._post_accumulate_grad_hooks
            if param.grad is not None and (hooked or id(param) not in measured):
                raise _coverage.unmeasured(param)
            param.grad = None
        return _norms(used, losses)


def _forget_forward(model: nn.Module) -> None:
    for layer in model.modules():
        if layer._backward_hooks:
            vars(layer).pop("activations", None)
    for param in model.parameters():
        param._forward_counter = 0  # type: ignore[attr-defined]


def _norms(params: Sequence[Any], losses: Tensor) -> Tensor:
    for param in params:
        if param._norm_sample is None:
            raise ValueError(
                f"ghost clipping found no norms for a parameter of shape {tuple(param.shape)}; "
                "a Linear layer's input must have two or three dimensions"
            )
        if param._norm_sample.shape != losses.shape:
            raise ValueError(
                f"ghost clipping needs one loss for each example, {len(param._norm_sample)} here, "
                f"got losses of shape {tuple(losses.shape)}; for flattened tokens, pass "
                "shape=(batch size, length, classes) to the criterion"
            )
    if not params:
        return torch.zeros_like(losses)
    norms: Tensor = torch.stack([param._norm_sample for param in params]).norm(dim=0)
    return norms


class GhostCriterion(DPLossFastGradientClipping):
    def __init__(self, hooks: Any, optimizer: Any, criterion: Any, loss_reduction: str) -> None:
        super().__init__(hooks, optimizer, criterion, loss_reduction)
        for layer in hooks.iterate_submodules(hooks._module):
            if layer._backward_hooks and _watch not in layer._forward_hooks.values():
                handle = layer.register_forward_hook(_watch, prepend=True, with_kwargs=True)
                hooks.autograd_grad_sample_hooks.append(handle)

    def __call__(self, *args: Any, shape: Any = None, **kwargs: Any) -> GhostLoss:
        try:
            losses = super().__call__(*args, shape=shape, **kwargs).loss_per_sample
        finally:
            self.criterion.reduction = self.loss_reduction
        if losses.ndim > 1:  # several terms for each example, as from MSELoss
            terms = losses.movedim(0 if self.module.batch_first else 1, 0).flatten(1)
            losses = terms.mean(1) if self.loss_reduction == "mean" else terms.sum(1)
        return GhostLoss(self.module, self.optimizer, losses, self.loss_reduction)
