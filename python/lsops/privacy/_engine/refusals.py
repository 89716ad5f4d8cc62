"""The options, models and losses that the engine refuses, because its guarantee would not hold."""

from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from ... import _checks
from .._clipping.bounds import is_per_layer
from .._clipping.model_state import BATCH_NORM
from .._clipping.one_pass.state import stores_data
from .._distributed.ranks import Ranks
from . import carried
from .marks import Marked


def check_subclass(engine: Any) -> None:
    """A subclass that was written for Opacus would lose its own clipping or sampling in silence."""
    for part in "model", "optimizer", "data_loader", "criterion":
        if hasattr(engine, f"_prepare_{part}"):
            raise NotImplementedError(
                f"{type(engine).__name__} overrides _prepare_{part}, which this engine would not "
                "call; override make_private, and adjust its arguments or its results"
            )


def check_options(clipping: str, max_grad_norm: Any, rand_on_empty: bool) -> None:
    if clipping == "adaptive":
        raise ValueError("clipping='adaptive' needs a PrivateRun; here, use a clip scheduler")
    _checks.choice("clipping", clipping, ("flat", "per_layer"))
    if is_per_layer(max_grad_norm) != (clipping == "per_layer"):
        raise ValueError(
            "max_grad_norm must be a list with clipping='per_layer' and a number with 'flat', "
            f"got {max_grad_norm!r} with {clipping!r}"
        )
    if rand_on_empty:
        raise ValueError(
            "rand_on_empty is refused: a made-up example in place of an empty batch lets one real "
            "example move the sum by twice the bound"
        )


def has_statistics(layer: nn.Module) -> bool:
    return hasattr(layer, "track_running_stats")


def check_layers(model: nn.Module) -> None:
    for name, layer in model.named_modules():
        where = f"{name or 'the module'} ({type(layer).__name__})"
        if isinstance(layer, FullyShardedDataParallel):
            raise NotImplementedError(
                f"the first FSDP is not supported, in {where}; use fully_shard"
            )
        if isinstance(layer, nn.DataParallel):
            raise NotImplementedError(f"DataParallel is not supported, in {where}; use DDP")
        if getattr(layer, "max_norm", None) is not None and isinstance(
            layer, (nn.Embedding, nn.EmbeddingBag)
        ):
            raise ValueError(f"{where} has a max_norm, which rewrites the rows that the data uses")
        is_public = name.endswith("weight_fake_quant") or "FixedQParams" in type(layer).__name__
        if getattr(layer, "observer_enabled", False) and not is_public:
            raise ValueError(
                f"{where} records the range of the data, without noise; calibrate it on public "
                "data, and call its disable_observer()"
            )
        if isinstance(layer, DistributedDataParallel) and layer.static_graph:
            raise NotImplementedError("DDP with static_graph=True is not supported")
        if has_statistics(layer):
            check_statistics(layer)


def check_unhooked(model: nn.Module) -> None:
    if any(getattr(layer, "autograd_grad_sample_hooks", None) for layer in model.modules()):
        raise ValueError(
            "the model has Opacus's hooks; call their cleanup(), or pass their wrapper"
        )


def check_not_sharded(model: nn.Module) -> None:
    """For a model that ``make_private`` found whole."""
    if any(isinstance(layer, FSDPModule) for layer in model.modules()):
        raise RuntimeError(
            "fully_shard was called after make_private, and has replaced the parameters that it "
            "made private; call fully_shard first, then make the optimizer, and then make_private"
        )


def check_ranks(ranks: Ranks) -> None:
    if ranks.is_apart:
        raise RuntimeError(
            "there are other ranks, and each would step and count on its own; wrap the model in "
            "DDP first, and give that to make_private. Under Lightning, use one device. For a "
            "separate model on each rank, use lsops.privacy.PrivateRun"
        )


def check_statistics(layer: nn.Module) -> None:
    """Refuse a normalization layer that mixes examples."""
    tracks, is_batch_norm = layer.track_running_stats, isinstance(layer, BATCH_NORM)
    if not tracks and getattr(layer, "running_mean", None) is not None and not is_batch_norm:
        raise ValueError(
            f"{layer} goes on recording statistics of the data, since it has their buffers; build "
            "it anew with track_running_stats=False"
        )
    if (layer.training and tracks) or (is_batch_norm and not tracks):
        raise ValueError(
            f"{layer} takes statistics over the batch, even when frozen; replace it with "
            "GroupNorm, or keep it in eval mode, with running statistics, after each train(). "
            "lsops.privacy.PrivateRun does that by itself"
        )


def check_buffers(model: nn.Module) -> None:
    """Refuse what the loop has stored in the model, outside any recording."""
    for name, buffer in model.named_buffers():
        if (type(buffer) is Marked or carried.fault_of(buffer)) and name in model.state_dict():
            raise stores_data(name, buffer)


def check_criterion(criterion: Any, loss_reduction: str) -> None:
    """Refuse a loss in which one example's weight depends on the others."""
    given = getattr(criterion, "reduction", loss_reduction)
    reduction = "mean" if given == "batchmean" else given
    if reduction != loss_reduction and reduction in ("mean", "sum"):
        raise ValueError(
            f"the criterion's reduction must be loss_reduction, {loss_reduction!r}, got {given!r}"
        )
    is_weighted = (
        isinstance(criterion, (nn.CrossEntropyLoss, nn.NLLLoss)) and criterion.weight is not None
    )
    if reduction == "mean" and is_weighted:
        raise ValueError(
            "the criterion divides by the sum of the batch's class weights, so one example changes "
            "every other's gradient; use reduction='sum' with loss_reduction='sum', or average "
            "per-example losses yourself"
        )
