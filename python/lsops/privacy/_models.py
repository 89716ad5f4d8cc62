"""Models and losses: what the engine refuses, and what it repairs in Opacus's gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from opacus.distributed import DifferentiallyPrivateDistributedDataParallel
from opacus.grad_sample import GradSampleModuleExpandedWeights
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

_DEFAULT_IGNORE_INDEX = -100


def check_layers(model: nn.Module) -> None:
    """Refuse what Opacus's validator lets through."""
    for name, layer in model.named_modules():
        where = f"{name or 'the module'} ({type(layer).__name__})"
        if isinstance(layer, (FSDPModule, FullyShardedDataParallel)):
            raise NotImplementedError(f"FSDP is not supported, but {where} is sharded; use DDP")
        if isinstance(layer, nn.DataParallel):
            raise NotImplementedError(f"DataParallel is not supported, in {where}; use DDP")
        if getattr(layer, "max_norm", None) is not None and isinstance(
            layer, (nn.Embedding, nn.EmbeddingBag)
        ):
            raise ValueError(f"{where} has a max_norm, which rewrites the rows that the data uses")
        # The validator refuses these where they have parameters to train.
        if isinstance(layer, _NormBase) and not any(p.requires_grad for p in layer.parameters()):
            keeps = layer.training and layer.track_running_stats
            if keeps or (isinstance(layer, _BatchNorm) and not layer.track_running_stats):
                raise ValueError(
                    f"{where} takes statistics over the batch, even when frozen; replace it "
                    "with GroupNorm, or keep it in eval mode with running statistics"
                )


def check_criterion(criterion: Any, loss_reduction: str, ghost: bool) -> None:
    """Refuse a loss in which one example's weight depends on the others."""
    reduction = getattr(criterion, "reduction", loss_reduction)
    if reduction != loss_reduction and (ghost or reduction in ("mean", "sum")):
        raise ValueError(
            f"the criterion's reduction must be loss_reduction, {loss_reduction!r}, "
            f"got {reduction!r}"
        )
    if reduction != "mean" or not isinstance(criterion, (nn.CrossEntropyLoss, nn.NLLLoss)):
        return
    if criterion.weight is not None:
        divisor = "the sum of the batch's class weights"
    elif criterion.ignore_index != _DEFAULT_IGNORE_INDEX and not ghost:
        divisor = "the batch's count of targets other than ignore_index"
    else:
        return
    raise ValueError(
        f"the criterion divides by {divisor}, so one example changes every other's gradient; "
        "use reduction='sum' with loss_reduction='sum', or average per-example losses yourself"
    )


def world_size(model: nn.Module) -> int:
    """How many processes train ``model`` together."""
    for layer in model.modules():
        if isinstance(
            layer, (DistributedDataParallel, DifferentiallyPrivateDistributedDataParallel)
        ):
            size = torch.distributed.get_world_size()
            if torch.distributed.get_world_size(getattr(layer, "process_group", None)) != size:
                raise NotImplementedError("DDP over a subgroup of the processes is not supported")
            return size
    return 1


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
    handles.append(_Repaired(hooks._module))
    for layer in hooks._module.modules():
        if hasattr(layer, "ft_compute_sample_grad"):
            layer.ft_compute_sample_grad = _UnlessEmpty(layer.ft_compute_sample_grad)
        if type(layer) is nn.Conv2d:
            handles.append(layer.register_forward_hook(_store_row_major))


class _Repaired:
    """Until removed, stops DDP from averaging the raw gradients.

    The optimizer joins the ranks' clipped sums itself, once a step. DDP's exchange would double
    the traffic, and hang where ranks split a batch into different numbers of parts.
    """

    def __init__(self, model: nn.Module) -> None:
        self._replicas = [m for m in model.modules() if isinstance(m, DistributedDataParallel)]
        for replica in self._replicas:
            replica.require_backward_grad_sync = False

    def remove(self) -> None:
        for replica in self._replicas:
            replica.require_backward_grad_sync = True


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
