"""What a run requires of its arguments, before it changes anything."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader, IterableDataset

from ... import _torch_compat
from .._clipping.model_state import BATCH_NORM, parameters_in
from .._distributed.fsdp import refusals as fsdp_refusals
from .._distributed.ranks import is_replica
from .._plan import Plan
from .._release import check_optimizer

_OF_OUTPUTS = (nn.MSELoss.__module__, nn.functional.__name__)  # the homes of torch's losses


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside the wrappers of DDP and ``torch.compile``."""
    inner = model.get_submodule("module") if is_replica(model) else _torch_compat.compiled_by(model)
    return model if inner is None else unwrapped(inner)


def check(
    model: nn.Module, optimizer: Optimizer, dataset: Any, loss: Any, plan: Plan, collate_fn: Any
) -> None:
    if not isinstance(plan, Plan):
        raise TypeError(f"plan must be a lsops.privacy.Plan, got {type(plan).__name__}")
    if not callable(loss) or getattr(loss, "__module__", None) in _OF_OUTPUTS:
        raise TypeError(
            f"loss must be a function of (model, batch), got {type(loss).__name__}; for example, "
            "lambda model, batch: cross_entropy(model(batch[0]), batch[1], reduction='none')"
        )
    if not (collate_fn is None or callable(collate_fn)):
        raise TypeError(f"collate_fn must be a function or None, got {type(collate_fn).__name__}")
    _check_dataset(dataset)
    _check_model(model)
    check_optimizer(optimizer, plan.strategy)
    fsdp_refusals.check(model, optimizer, "one_pass", plan.mechanism, plan.strategy)
    stepped = {p for group in optimizer.param_groups for p in group["params"] if p.requires_grad}
    if stepped.isdisjoint(model.parameters()):
        raise ValueError(
            "the optimizer has none of the model's trainable parameters; make it from "
            "model.parameters(), after the model is complete"
        )


def _check_dataset(dataset: Any) -> None:
    if isinstance(dataset, DataLoader):
        raise TypeError("the run draws its own batches, so give it loader.dataset, not the loader")
    is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if isinstance(dataset, (IterableDataset, str)) or not is_indexed:
        raise TypeError(
            "dataset must have a length and give a record for each index, so that it can be "
            f"sampled, got {type(dataset).__name__}; load it without streaming"
        )
    if isinstance(dataset, Mapping) and 0 not in dataset:
        raise TypeError(f"dataset has the keys {list(dataset)[:8]}; give a sequence of records")
    if hasattr(dataset, "iloc"):
        raise TypeError("dataset is a table of pandas; give table.to_dict('records'), or tensors")
    if type(dataset) is tuple and len(dataset) == 2 and all(hasattr(x, "shape") for x in dataset):
        raise TypeError("dataset is a pair of arrays; give TensorDataset(x, y), or list(zip(x, y))")
    if not len(dataset):
        raise ValueError("dataset has no records")


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    fresh = []
    for name, layer in model.named_modules():
        if isinstance(layer, FullyShardedDataParallel):
            raise NotImplementedError("the first FSDP is not supported; use fully_shard")
        if _torch_compat.Interceptor.on(layer):
            raise ValueError(
                "the model is under a PrivacyEngine; call cleanup() on what make_private returned, "
                "and give the run the plain model"
            )
        own: list[Any] = [*parameters_in([layer]), *_torch_compat.buffers_of(layer).values()]
        if any(map(nn.parameter.is_lazy, own)):
            raise ValueError(
                f"the layer {name!r} has no weights yet; call the model once on made-up data, and "
                "then make the optimizer"
            )
        if isinstance(layer, BATCH_NORM) and layer.running_mean is not None:
            is_unset = not layer.running_mean.any() and bool((layer.running_var == 1).all())
            fresh += [name] * is_unset
    if fresh:
        warnings.warn(
            f"BatchNorm uses its stored statistics in a private step, and {fresh[0]!r} has none "
            "yet, so it will not normalize; use GroupNorm, or first run the model on public data",
            stacklevel=4,
        )
