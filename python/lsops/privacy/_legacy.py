"""Keeps the whole-object pickles of release 0.1 opening: their old names and states."""

import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from . import _ranks, _refusals
from ._accounting import accountants
from ._accounting.account import Account, state_without_ids
from ._accounting.ledger import Ledger
from ._clipped_sum import ClippedSum
from ._clipping.bounds import Bounds
from ._clipping.grad_sample import GradSampleClipper
from ._noise_source import NoiseSource
from ._opacus import ghost, repairs
from ._sampling import collate, loaders, samplers
from ._sampling.tickets import TicketBook


class _Plain:
    """An old object of which only the attributes are needed."""


class _Repaired:
    """The handle that gave DDP's averaging back at ``cleanup()``."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._replicas = state["_replicas"]
        for param in state.get("_params", ()):
            vars(param).update(grad_sample=None, _forward_counter=0)
        vars(self).update(state)

    def remove(self) -> None:
        for replica in self._replicas:
            replica.require_backward_grad_sync = True


class _Uncompiled:
    """One of Opacus's own hooks, on a model that goes on with them."""

    _hook: Callable[..., None]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any) -> None:
        self._hook(*args)


def _store_row_major(layer: nn.Module, args: Any, output: Any) -> None:
    stored = getattr(layer, "activations", None)
    if stored:
        stored[-1] = [tensor.contiguous() for tensor in stored[-1]]


def register(**later: dict[str, Any]) -> None:
    """Make the old names importable. ``later`` has those whose objects import this module."""
    modules: dict[str, dict[str, Any]] = {
        "_accountants": {
            "_TightPRV": accountants.TightPRV,
            "_WideRDP": accountants.WideRDP,
            "LaplaceAccountant": accountants.LaplaceAccountant,
        },
        "_bounds": {"Bounds": Bounds},
        "_ghost": {"GhostCriterion": ghost.GhostCriterion, "_watch": ghost.watch},
        "_ledger": {"Ledger": _Plain, "PoissonLedger": _Plain},
        "_loaders": {"_Collate": collate.Collate, "_PoissonLoader": loaders.PoissonLoader},
        "_models": {
            "check_statistics": _refusals.check_statistics,
            "check_order": _refusals.check_order,
        },
        "_repairs": {
            "ExpandedWeights": repairs.ExpandedWeights,
            "_UnlessEmpty": repairs.UnlessEmpty,
            "_Repaired": _Repaired,
            "_Uncompiled": _Uncompiled,
            "_store_row_major": _store_row_major,
        },
        "_samplers": {
            "Pass": _Plain,
            "PoissonSampler": samplers.PoissonSampler,
            "Shuffler": samplers.Shuffler,
        },
    }
    for name in modules.keys() | later.keys():
        path = f"{__package__}.{name}"
        module = sys.modules.setdefault(path, types.ModuleType(path))
        vars(module).update(modules.get(name, {}), **later.get(name, {}))


def _account(accountant: Any, elements: int = 0) -> Account:
    history = accountant.history
    if "_lsops_account" not in vars(accountant):
        accountant.history = []
    account, mechanism = Account.of(accountant), accountants.mechanism_of(accountant)
    account.merge(state_without_ids(history, mechanism, elements))
    return account


def _ledger(old: Any) -> Ledger:
    """The new ledger for an old one, which an engine and its optimizer share."""
    if not hasattr(old, "new"):
        sampler, is_poisson = old._sampler, isinstance(old._sampler, samplers.PoissonSampler)
        if not is_poisson:  # the loader was the script's own, and issues no tickets
            batches = torch.utils.data.BatchSampler(sampler or (), old._batch_size or 1, False)
            sampler = samplers.FixedSampler(batches, TicketBook())
            sampler.deals_out, sampler.issues_tickets = old._batch_size is not None, False
        plan = loaders.Plan(is_poisson, old._rate, old._steps_per_pass, old._batch_size or 1)
        old.new = Ledger(_account(old._accountants[0]), plan, sampler)
        old.new.accounts = list(map(_account, old._accountants))
        if getattr(sampler, "overspent", False):
            for account in old.new.accounts:
                account.doubt("there were more steps than batches from the private loader")
    new: Ledger = old.new
    return new


def engine_state(old: dict[str, Any]) -> dict[str, Any]:
    state = {**old, "_ledgers": list(map(_ledger, old["_ledgers"])), "_setups": []}
    _account(state["accountant"], state.pop("_elements"))
    return state


def optimizer_state(old: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """An optimizer's attributes, and the fields of its wiring."""
    state = dict(old)
    mechanism, stream, ledger = state.pop("_mechanism"), state.pop("_noise"), state.pop("_ledger")
    total = state["_sum"] = ClippedSum.__new__(ClippedSum)
    settings = {"strategy": state.pop("_strategy"), "bounds": state.pop("_bounds")}
    total.__setstate__({"optimizer": old["original_optimizer"], "mechanism": mechanism, **settings})
    state["_source"] = NoiseSource(stream, mechanism, False, stream.device)
    state["_source"].secure_mode = state.pop("secure_mode")
    state["_source"].streams.update(state.pop("_moved_noise"))
    return state, {
        "clipper": ghost.GhostClipper() if "_receipt" in old else GradSampleClipper(),
        "ledger": ledger and _ledger(ledger),
        "ranks": _ranks.Ranks(state.pop("_world_size")),
    }
