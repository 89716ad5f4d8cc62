"""What is refused of a sharded model. Every rank finds the same, and uses no collective for it."""

import warnings

from torch import Tensor, distributed, nn
from torch.optim import Optimizer

from .... import _sharding
from ...._sharding import layout
from ...._smoothing import Smoothing
from ..ranks import is_replica
from .units import reshard


def check(model: nn.Module, optimizer: Optimizer, mode: str, mechanism: str, strategy: str) -> None:
    units = reshard(model)
    names: dict[Tensor, str] = {p: f"parameter {name!r}" for name, p in model.named_parameters()}
    shards = [param for param in names if layout.is_sharded(param)]
    if not units and not shards:
        return
    managed = {param for unit in units for param in unit.parameters()}
    for param in shards:
        if param not in managed:
            raise NotImplementedError(
                f"{names[param]} is a DTensor that fully_shard did not make, as under tensor "
                "parallelism, which is not supported; use fully_shard alone"
            )
        layout.check(param, names.__getitem__)
    _check_options(mode, mechanism, strategy)
    if any(is_replica(layer) for layer in nn.Module.modules(model)):
        raise NotImplementedError("FSDP together with DDP is not supported; use one of them")
    if not shards:
        raise ValueError("FSDP has sharded none of the model's parameters; leave it out")
    for param, name in names.items():
        if param.requires_grad or layout.is_sharded(param):
            _check_mesh(param, name, shards[0])
    for group in getattr(optimizer, "param_groups", ()):
        params = [param for param in group["params"] if param.requires_grad]
        if not names.keys() >= set(params):
            raise ValueError(
                "the optimizer has parameters that are not the module's; make it after "
                "fully_shard, and before any forward pass, which leaves some of them gathered"
            )
        _sharding.check_smoothing(Smoothing.of(group), params, names.__getitem__)


def warn_of_earlier_steps(optimizer: Optimizer) -> None:
    """For an optimizer that comes without a budget, to an engine that has counted nothing."""
    if _sharding.any_sharded(optimizer.state):
        warnings.warn(
            "the optimizer has been stepped or loaded, but holds no budget. If it resumes a "
            "private run, that run's steps are not counted: load after make_private, since "
            "torch.distributed.checkpoint leaves the budget out before that",
            stacklevel=3,
        )


def _check_options(mode: str, mechanism: str, strategy: str) -> None:
    if mode not in ("one_pass", "ghost"):
        raise NotImplementedError(
            f"grad_sample_mode={mode!r} is not supported under FSDP; use 'one_pass'"
        )
    given = {"mechanism": (mechanism, "gaussian"), "strategy": (strategy, "noise_then_smooth")}
    for name, (value, supported) in given.items():
        if value not in (supported, "sharpen"):
            raise NotImplementedError(
                f"{name}={value!r} is not supported under FSDP, since it needs each example's "
                f"whole gradient on one rank; use {supported!r}, or DDP"
            )


def _check_mesh(param: Tensor, name: str, first: Tensor) -> None:
    if not layout.is_sharded(param):
        raise NotImplementedError(
            f"{name} is trainable, but FSDP has not sharded it; freeze it, or call fully_shard on "
            "the whole model last, without ignored_params"
        )
    mesh = layout.mesh_of(param)
    if mesh.size() != distributed.get_world_size() or mesh != layout.mesh_of(first):
        raise NotImplementedError(
            f"{name} is sharded over a subgroup of the processes, or over another mesh than the "
            "other parameters, which is not supported; give fully_shard one mesh of all of them"
        )
    if param.is_meta:
        raise ValueError(f"{name} is on the meta device; call to_empty and initialize it first")
    if param.device.type != mesh.device_type:
        raise NotImplementedError(
            f"{name} is on {param.device}, but its mesh on {mesh.device_type}: CPUOffloadPolicy "
            "is not supported"
        )
