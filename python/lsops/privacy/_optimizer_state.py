"""The ``state_dict`` of a private optimizer. It holds no key and nothing drawn from the data.

Format version 2 is the inner optimizer's state, with these entries under "privacy": ``mechanism``,
``strategy``, ``noise_multiplier``, ``max_grad_norm``, ``noise`` (a seeded stream's position),
``batches`` (a seeded loader's) and ``account``. Version 1 has no account.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .. import _checks
from .._sharding import layout
from ._accounting.ledger import Ledger
from ._clipped_sum import ClippedSum
from ._clipping.bounds import Bounds
from ._noise_source import NoiseSource

FORMAT_VERSION = 2
# The account is also in the first param group, as text, with "noise" and "batches". That survives
# being loaded into a plain optimizer before make_private, and tools that keep only "state" and
# "param_groups". The live group has the key too, with None, since torch.distributed.checkpoint
# loads only the keys that it finds there.
_IN_GROUP = "privacy_account"
_WATCHER = "_lsops_watcher"


def check_version(name: str, version: Any, newest: int = FORMAT_VERSION) -> None:
    if version not in range(1, newest + 1):
        raise ValueError(
            f"{name} has format version {version!r}, but this release of lsops reads versions 1 "
            f"to {newest}; upgrade lsops"
        )


def pack(
    total: ClippedSum, source: NoiseSource, ledger: Ledger | None, noise_multiplier: float
) -> dict[str, Any]:
    state = total.optimizer.state_dict()
    bounds = total.bounds.value
    state["privacy"] = {
        "format_version": FORMAT_VERSION,
        "mechanism": total.mechanism,
        "strategy": total.strategy,
        "noise_multiplier": noise_multiplier,
        "max_grad_norm": list(bounds) if isinstance(bounds, list) else bounds,
        "noise": source.state_dict(),
        **(ledger.state_dict() if ledger else {"account": None, "batches": None}),
    }
    if ledger:
        state["param_groups"][0][_IN_GROUP] = _as_text(ledger, source)
    return state


def _as_text(ledger: Ledger, source: NoiseSource) -> str:
    own = ledger.state_dict()
    return json.dumps({**own["account"], "batches": own["batches"], "noise": source.state_dict()})


def account_in(groups: list[dict[str, Any]] | None) -> dict[str, Any] | None:
    text = groups[0].get(_IN_GROUP) if groups else None
    return None if text is None else dict(json.loads(text))


def budget_text(optimizer: Optimizer) -> str | None:
    """What an optimizer's state would carry."""
    watcher, own = _watcher_of(optimizer), optimizer.param_groups[0].get(_IN_GROUP)
    return own if watcher is None else _as_text(watcher.ledger, watcher.source)


def leave_budget(optimizer: Optimizer, text: str) -> None:
    optimizer.param_groups[0][_IN_GROUP] = text


def without_account(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{**groups[0], _IN_GROUP: None}, *groups[1:]]


def _take_account(optimizer: Optimizer, ledger: Ledger, source: NoiseSource) -> None:
    """Move the account from an optimizer's param groups into the ledger, and resume the streams."""
    account = account_in(optimizer.param_groups)
    if account is not None:
        ledger.check(account)
        ledger.merge(account)
        source.load_state_dict(account.get("noise", {}))
        if "batches" in account:
            ledger.seek(_checks.count("batches", account["batches"], minimum=0))
    optimizer.param_groups[0][_IN_GROUP] = None


class _Watcher:
    """The hooks by which an inner optimizer saves and loads the account of its newest ledger."""

    def __init__(self, optimizer: Optimizer, ledger: Ledger, source: NoiseSource) -> None:
        self.ledger, self.source = ledger, source
        vars(optimizer)[_WATCHER] = self  # which, like the hooks, no copy or pickle gets
        optimizer.register_state_dict_post_hook(self._put, prepend=True)
        optimizer.register_load_state_dict_pre_hook(self._check)
        optimizer.register_load_state_dict_post_hook(self._take, prepend=True)

    def _put(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        if state["param_groups"][0].get(_IN_GROUP) is None:
            state["param_groups"][0][_IN_GROUP] = _as_text(self.ledger, self.source)

    def _check(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        if account := account_in(state.get("param_groups")):
            self.ledger.check(account)

    def _take(self, optimizer: Optimizer) -> None:
        _take_account(optimizer, self.ledger, self.source)


def _watcher_of(optimizer: Optimizer) -> _Watcher | None:
    return vars(optimizer).get(_WATCHER)


def carry(optimizer: Optimizer, ledger: Ledger, source: NoiseSource) -> None:
    """Take in an account that the optimizer was loaded with, and have its own state hold it."""
    _take_account(optimizer, ledger, source)
    watcher = _watcher_of(optimizer) or _Watcher(optimizer, ledger, source)
    watcher.ledger, watcher.source = ledger, source


def spent_by(optimizer: Optimizer) -> dict[str, Any] | None:
    """The account of the run or the engine that has had the optimizer last in this process."""
    watcher = _watcher_of(optimizer)
    return None if watcher is None else dict(watcher.ledger.state_dict()["account"])


def is_being_initialized(optimizer: Optimizer) -> bool:
    """Whether a step is the one by which ``torch.distributed.checkpoint`` makes the state appear.

    That has zeros for gradients and a learning rate of 0, and so reads nothing of the data.
    """
    if optimizer.state:
        return False
    for group in optimizer.param_groups:
        lr = group.get("lr")
        if (isinstance(lr, Tensor) and not lr.is_cpu) or lr != 0:
            return False
    params = [param for group in optimizer.param_groups for param in group["params"]]
    if any(param.requires_grad and param.grad is None for param in params):
        return False
    return not any(param.grad is not None and layout.local(param.grad).any() for param in params)


def load(
    state: dict[str, Any], total: ClippedSum, source: NoiseSource, ledger: Ledger | None
) -> float | None:
    """Load all of a state or none, and return its noise multiplier, if it has one."""
    saved = state.pop("privacy", None)
    if not (
        isinstance(state.get("param_groups"), list) and isinstance(state.get("state"), Mapping)
    ):
        raise ValueError(f"expected an optimizer's state_dict, got the keys {list(state)[:8]}")
    if saved is not None:
        multiplier, bounds = _checked(saved, total, source)
        if ledger and saved.get("account"):
            ledger.check(saved["account"])
    with restored_on_failure(total.optimizer):
        total.optimizer.load_state_dict(state)
    if saved is None:
        return None
    if ledger and saved.get("account"):
        ledger.merge(saved["account"])
    elif ledger and saved["batches"]:
        for account in ledger.accounts:
            account.has_unknown_past = True
    if ledger and saved["batches"] is not None:
        ledger.seek(saved["batches"])
    total.bounds = bounds
    source.load_state_dict(saved["noise"])
    return multiplier


def _checked(
    saved: Mapping[str, Any], total: ClippedSum, source: NoiseSource
) -> tuple[float, Bounds]:
    """The noise multiplier and the bounds of a saved state that fits this optimizer."""
    version = saved.get("format_version") if isinstance(saved, Mapping) else None
    check_version("the optimizer's state", version)
    for name, value in ("mechanism", total.mechanism), ("strategy", total.strategy):
        if saved.get(name) != value:
            raise ValueError(
                f"the saved {name} is {saved.get(name)!r}, but this optimizer's is {value!r}"
            )
    if missing := {"noise_multiplier", "max_grad_norm", "noise", "batches"} - saved.keys():
        raise ValueError(f"the optimizer's saved state is damaged: it lacks {sorted(missing)}")
    source.check(saved["noise"])
    if saved["batches"] is not None:
        _checks.count("batches", saved["batches"], minimum=0)
    multiplier = _checks.nonnegative("noise_multiplier", saved["noise_multiplier"])
    return multiplier, total.bounds.loaded(saved["max_grad_norm"], total.trainable())


@contextlib.contextmanager
def restored_on_failure(optimizer: Optimizer) -> Iterator[None]:
    """torch loads a state by replacing these two, and may fail after that."""
    state, groups = optimizer.state, optimizer.param_groups
    try:
        yield
    except BaseException:
        optimizer.state, optimizer.param_groups = state, groups
        raise
