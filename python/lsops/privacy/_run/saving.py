"""A run's checkpoint: whole tensors under the plain model's names, for any number of ranks."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._sharding import layout
from .. import _checkpoints, _optimizer_state
from .._distributed.fsdp import checkpoints as sharded
from .._distributed.fsdp import units
from .._distributed.ranks import Ranks
from .._noise_source import NoiseSource
from .budget import Budget

_OPTIMIZER = "optimizer_state_dict"


class _Carried:
    """A budget, as the hooks on an optimizer's state take it."""

    def __init__(self, budget: Budget) -> None:
        self.accounts, self.check, self.merge = [budget.account], budget.check, budget.merge
        self._budget = budget

    def state_dict(self) -> dict[str, Any]:
        return {"account": self._budget.state_dict(), "batches": self._budget.steps}

    def seek(self, batches: int) -> None:
        """A run's draws go by its count of steps."""


def carry(optimizer: Optimizer, budget: Budget, source: NoiseSource) -> None:
    """Have the optimizer's own state hold the budget, and take in one that it was loaded with."""
    carried: Any = _Carried(budget)
    _optimizer_state.carry(optimizer, carried, source)


def copied(state: Mapping[str, Any]) -> dict[str, Any]:
    """Or later steps would change the weights, and not the budget beside them."""
    return dict(sharded.mapped(state, lambda _, tensor: tensor.clone()))


def gather(model: nn.Module, optimizer: Optimizer, budget: Budget, is_kept: bool) -> dict[str, Any]:
    """Sharded tensors come together one at a time, in the host memory of those that keep them."""

    def whole(key: str, tensor: Any) -> Any:
        if not layout.is_sharded(tensor):
            return tensor
        gathered = tensor.full_tensor()
        return gathered.cpu() if is_kept else None

    units.reshard(model)
    state = _checkpoints.gather(budget.account.accountant, model, optimizer, (None, None), {})
    state["lsops"] = {"format_version": _checkpoints.RUN_VERSION, "account": budget.state_dict()}
    return dict(sharded.mapped(state, whole))


def read(path: Any, model: nn.Module, ranks: Ranks) -> tuple[dict[str, Any], dict[str, Any]]:
    is_path = isinstance(path, (str, bytes, os.PathLike))
    if is_path and os.path.isdir(path) and (reader := sharded.reader(model, path)):
        return reader(path, {})  # type: ignore[no-any-return]
    with ranks.together():
        is_mapped = is_path and bool(units.reshard(model))  # so that a rank reads only its rows
        return _checkpoints.read(path, {"map_location": "cpu", "mmap": is_mapped})


@contextlib.contextmanager
def loaded(checkpoint: Mapping[str, Any], model: nn.Module, optimizer: Optimizer) -> Iterator[None]:
    """Load the weights and the optimizer's state, and put the old ones back after an error."""
    units.reshard(model)
    with _checkpoints.module_restored_on_failure(model):
        own = model.state_dict()
        saved = _checkpoints.renamed(checkpoint[_checkpoints.MODULE], model)
        model.load_state_dict(sharded.mapped(saved, lambda name, each: _like(own.get(name), each)))
        with _optimizer_state.restored_on_failure(optimizer):
            if checkpoint.get(_OPTIMIZER):
                _load_optimizer(optimizer, checkpoint[_OPTIMIZER])
            yield


def _load_optimizer(optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
    groups = _optimizer_state.without_account(saved["param_groups"])
    numbers = (number for group in groups for number in group["params"])
    params = (param for group in optimizer.param_groups for param in group["params"])
    owners = dict(zip(numbers, params, strict=False))  # torch refuses unequal numbers
    state = {
        number: sharded.mapped(own, functools.partial(_own_copy, owners.get(number)))
        for number, own in saved["state"].items()
    }
    optimizer.load_state_dict({"state": state, "param_groups": groups})
    if missing := optimizer.defaults.keys() - optimizer.param_groups[0].keys() - {"differentiable"}:
        raise ValueError(
            f"the saved optimizer has no {min(missing)!r}, so it is no {type(optimizer).__name__}; "
            "resume with the kind of optimizer that was saved"
        )


def _own_copy(param: Tensor | None, key: str, saved: Tensor) -> Any:
    return _like(param, saved).clone()


def _like(own: Any, saved: Any) -> Any:
    """A saved tensor, or this rank's rows of it if ``own`` is sharded."""
    is_whole = isinstance(saved, Tensor) and not layout.is_sharded(saved)
    if not (is_whole and layout.is_sharded(own) and saved.shape == own.shape):
        return saved
    mesh = layout.mesh_of(own)
    rows = -(-len(saved) // mesh.size())
    local = saved[mesh.get_local_rank() * rows :][:rows]
    return layout.sharded_like(own, local.to(torch.device(own.device)))
