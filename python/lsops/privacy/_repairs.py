"""What the engine mends in the per-example gradients of Opacus."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from opacus.grad_sample import GradSampleModuleExpandedWeights
from opacus.layers.dp_rnn import DPRNNBase
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from ._models import check_order, check_statistics


class ExpandedWeights(GradSampleModuleExpandedWeights):
    """Opacus's "ew" mode, which takes an empty batch through the plain model."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.autograd_grad_sample_hooks: list[Any] = []

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if len(x) > 0:
            return super().forward(x, *args, **kwargs)
        output = self._module(x, *args, **kwargs)
        for leaf in tree_leaves(output):
            if isinstance(leaf, Tensor) and leaf.requires_grad:
                leaf.register_hook(self._leave_no_examples)
        return output

    def _leave_no_examples(self, grad: Tensor) -> None:
        for param in self._module.parameters():
            if param.requires_grad:
                param.grad_sample = param.new_empty((0, *param.shape))  # type: ignore[attr-defined]

    def remove_hooks(self) -> None:
        while self.autograd_grad_sample_hooks:
            self.autograd_grad_sample_hooks.pop().remove()


def repair(hooks: Any) -> None:
    """Mend a model that Opacus has prepared. Its ``cleanup()`` undoes this too."""
    handles = getattr(hooks, "autograd_grad_sample_hooks", None)
    if handles is None or any(isinstance(handle, _Repaired) for handle in handles):
        return
    opacus_hooks = {handle.id for handle in handles}
    handles.append(_Repaired(hooks._module))
    # torch says this of Opacus's hook on a first layer, for which it is meant.
    warnings.filterwarnings("ignore", "Full backward hook is firing when gradients are computed")
    for layer in hooks._module.modules():
        for table in layer._forward_hooks, layer._backward_hooks:
            table.update({key: _Uncompiled(table[key]) for key in table.keys() & opacus_hooks})
        if isinstance(layer, _NormBase):  # model.train() would switch a frozen one back on
            handles.append(layer.register_forward_pre_hook(check_statistics))
        if isinstance(layer, DPRNNBase):
            handles.append(layer.register_forward_pre_hook(check_order, with_kwargs=True))
        if hasattr(layer, "ft_compute_sample_grad"):
            layer.ft_compute_sample_grad = _UnlessEmpty(layer.ft_compute_sample_grad)
        if type(layer) is nn.Conv2d:
            handles.append(layer.register_forward_hook(_Uncompiled(_store_row_major)))


class _Repaired:
    """Until removed, stops DDP from averaging the raw gradients.

    The optimizer joins the ranks' clipped sums itself, once a step. DDP's exchange would double
    the traffic, and hang where ranks split a batch into different numbers of parts.
    """

    def __init__(self, model: nn.Module) -> None:
        self._params = list(model.parameters())
        self._replicas = [m for m in model.modules() if isinstance(m, DistributedDataParallel)]
        for replica in self._replicas:
            replica.require_backward_grad_sync = False

    def remove(self) -> None:
        for replica in self._replicas:
            replica.require_backward_grad_sync = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        # This is copied with its model, whose copied parameters lack what Opacus's hooks read.
        vars(self).update(state)
        for param in self._params:
            vars(param).update(grad_sample=None, _forward_counter=0)


class _Uncompiled:
    """A hook that keeps its state on parameters, where ``torch.compile`` cannot follow it."""

    def __init__(self, hook: Callable[..., None]) -> None:
        self._hook = hook

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any) -> None:
        self._hook(*args)


class _UnlessEmpty:
    """A layer's vmapped gradient, without the call that vmap cannot make on no examples."""

    def __init__(self, gradients: Callable[..., Sequence[Tensor]]) -> None:
        self._gradients = gradients

    def __call__(self, params: list[Tensor], inputs: Tensor, backprops: Tensor) -> Sequence[Tensor]:
        if len(inputs) > 0:
            return self._gradients(params, inputs, backprops)
        return [param.new_empty((0, *param.shape)) for param in params]


def _store_row_major(layer: nn.Module, args: Any, output: Any) -> None:
    # Opacus unfolds the stored input with strides that assume this layout.
    stored = getattr(layer, "activations", None)
    if stored:
        stored[-1] = [tensor.contiguous() for tensor in stored[-1]]
