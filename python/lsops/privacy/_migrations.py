"""Opens whole-object pickles of releases 0.1 and 0.2, whose private classes no longer exist.

The attribute names in this file are those releases', and so never change.
"""

import functools
import importlib
import json
import math
import os
import pickle
import sys
import types
import zipfile
from collections.abc import Callable
from typing import IO, Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from .. import _torch_compat
from ._accounting import accountants
from ._accounting.account import Account, completed
from ._accounting.history import entries, tally

_PRIVATE = ("lsops.privacy.", "lsops._torch_compat.", "opacus.")
_RESULTS = ("AuditResult", "LinearClassifier", "PrivacyReport")
_ON_PARAMETERS = (
    "grad_sample",
    "summed_grad",
    "_current_grad_sample",
    "_forward_counter",
    "_norm_sample",
)
_ON_HOOKED_LAYERS = ("activations", "max_batch_len", "ft_compute_sample_grad")
_ON_MODELS = ("_call_impl", "zero_grad", "_lsops_one_pass")
_LOADER_OPTIONS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "generator",
    "prefetch_factor",
    "persistent_workers",
)


def load_pickle(path: str | os.PathLike[str] | IO[bytes], *, map_location: Any = None) -> Any:
    """Open whole objects that release 0.1 or 0.2 wrote with ``torch.save`` or ``pickle.dump``.

    The result has the file's structure, with a plain object for each private one, also within
    lists, tuples, dicts and the attributes of your own objects. **Nothing in it trains privately**
    until the model, the optimizer and the loader have been through ``make_private`` again, which
    resumes the budget from the optimizer. Like any unpickling, this runs code: open only files
    that you trust.

    ================================== =========================================================
    in the file                        in the result
    ================================== =========================================================
    a wrapped model, or its hooks      the plain model, with only your own hooks
    a private optimizer, ``DPLSSGD``   the inner optimizer. Its state holds the spent budget, the
                                       doubts and a seeded run's position. Its attribute
                                       ``privacy_settings`` has ``noise_multiplier``,
                                       ``max_grad_norm`` and ``PrivateOptimizer``'s other keywords
    an engine or an accountant         the account, a dict for ``engine.accountant.load_state_dict``
    a private loader                   a ``DataLoader`` of the same data, collation and length. If
                                       you gave ``make_private`` a ``sample_rate``, give it again
    ghost mode's criterion             your own criterion
    a scheduler of Opacus's            its ``state_dict()``
    any other scheduler                itself, on the inner optimizer
    ``LinearClassifier``, and the like itself
    ================================== =========================================================

    Opacus need not be installed, unless the model has its layers, such as ``DPLSTM``.

    Args:
        path: A file's name, or a binary file that can seek.
        map_location: As for ``torch.load``. It has no effect on a file from ``pickle.dump``.
    """
    if isinstance(path, (str, os.PathLike)):
        with open(path, "rb") as file:
            return load_pickle(file, map_location=map_location)
    try:
        content = _read(path, map_location)
    except (pickle.UnpicklingError, EOFError) as error:
        raise ValueError(f"the file is cut off, or is not a pickle: {error}") from error
    try:
        return _Migration().plain(content)
    except LookupError as error:
        raise ValueError(
            "the file has private objects that are not of release 0.1 or 0.2; open it with "
            "torch.load or pickle.load"
        ) from error


class _Gone:
    """The last of Python's finders of modules, which says why a plain load of such a file fails."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> None:
        if name.startswith(f"{__package__}._"):
            raise ModuleNotFoundError(
                f"No module named {name!r}. Open a pickle of release 0.1 or 0.2 with "
                "lsops.privacy.load_pickle",
                name=name,
            )


def serve_plain_loads(package: types.ModuleType) -> None:
    """Have new pickles name public classes, old results open, and other old files say why not."""
    for name in package.__all__:
        if isinstance(kind := getattr(package, name), type):
            kind.__module__ = package.__name__
    for name in "_audit", "_convex":
        sys.modules[f"{package.__name__}.{name}"] = package
    sys.meta_path.append(_Gone)


class _Record:
    """Stands for a private class or function. An instance keeps what was pickled, and no more."""

    args: tuple[Any, ...]
    fields: dict[str, Any]

    def __new__(cls, *args: Any) -> "_Record":
        record = super().__new__(cls)
        record.args, record.fields = args, {}
        return record

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.fields = state

    def __getitem__(self, name: str) -> Any:
        return self.fields[name]

    def __contains__(self, name: str) -> bool:
        return name in self.fields

    def __call__(self) -> None:
        """A hook must be callable to be unpickled."""


def _is_record(value: Any) -> bool:
    if isinstance(value, functools.partial):
        return _is_record(value.func)
    return issubclass(value if isinstance(value, type) else type(value), _Record)


def _is_private(module: str, name: str) -> bool:
    is_kept = name in _RESULTS or module == __package__ or module.startswith("opacus.layers.")
    return f"{module}.".startswith(_PRIVATE) and not is_kept


def _method(owner: Any, name: str) -> Any:
    return _Record if _is_record(owner) else getattr(owner, name)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == __package__ or (name in _RESULTS and module.startswith("lsops.privacy")):
            return getattr(importlib.import_module("lsops.privacy"), name)
        if not _is_private(module, name):
            found = super().find_class(module, name)
            bases = found.__mro__ if isinstance(found, type) else ()
            if not any(_is_private(base.__module__, base.__name__) for base in bases):
                return _method if found is getattr else found
        return type(name, (_Record,), {})


def _read(file: IO[bytes], map_location: Any) -> Any:
    start = file.tell()
    is_archive = file.read(2) == b"PK"
    if is_archive and not zipfile.is_zipfile(file):
        raise EOFError("the archive has no end")
    file.seek(start)
    if not is_archive:
        first = _Unpickler(file).load()
        if type(first) is not int or first != torch.serialization.MAGIC_NUMBER:
            return first
        file.seek(start)  # torch's format from before archives
    module = types.ModuleType("records")
    vars(module).update(Unpickler=_Unpickler, load=pickle.load)
    return torch.load(file, map_location, pickle_module=module, weights_only=False)


class _Migration:
    """Replaces the records in what was unpickled. Objects that were one stay one."""

    def __init__(self) -> None:
        self._done: dict[int, tuple[Any, Any]] = {}  # an original is held, to keep its id unique
        self._accounts: dict[_Record, Account] = {}

    def plain(self, value: Any) -> Any:
        if isinstance(value, (str, bytes, int, float, types.ModuleType, types.FunctionType)):
            return value
        if isinstance(value, type):
            return None if _is_record(value) else value
        if id(value) in self._done:
            return self._done[id(value)][1]
        if isinstance(value, _Record):
            return self._replace(value)
        if isinstance(value, tuple):
            items = [self.plain(item) for item in value]
            is_same = all(new is old for new, old in zip(items, value, strict=True))
            return value if is_same else getattr(value, "_make", type(value))(items)
        self._done[id(value)] = value, value
        self._mend(value)
        return value

    def _mend(self, value: Any) -> None:
        if isinstance(value, nn.Module):
            _remove_hooks(value)
        elif isinstance(value, Tensor):
            for name in _ON_PARAMETERS:
                vars(value).pop(name, None)
        elif isinstance(value, (list, dict)):
            for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
                if (new := self.plain(item)) is not item:
                    value[key] = new
        if isinstance(attributes := getattr(value, "__dict__", None), dict):
            self.plain(attributes)

    def _replace(self, record: _Record) -> Any:
        inner = _inner(record)
        if inner is None:
            self._done[id(record)] = record, None  # for a cycle of private objects
            result = self._rebuild(record)
        else:
            result = self.plain(inner)
        self._done[id(record)] = record, result
        if "original_optimizer" in record:
            self._leave_budget(record, result)
        return result

    def _rebuild(self, record: _Record) -> Any:
        if "accountant" in record:
            return self._engine_account(record)
        if "history" in record:
            return self._account(record).state_dict()
        if "batch_sampler" in record:
            return _loader(record, self.plain)
        if "data_source" in record:
            return RandomSampler(self.plain(record["data_source"]))
        if "sample_rate" in record and "steps" in record:
            return _dealt_batches(record)
        return self.plain(
            {name: item for name, item in record.fields.items() if name != "optimizer"}
        )

    def _account(self, accountant: _Record) -> Account:
        if accountant not in self._accounts:
            self._accounts[accountant] = _account(accountant)
        return self._accounts[accountant]

    def _ledger_accounts(self, ledger: _Record) -> list[Account]:
        """Where a ledger counted: a copied optimizer also reported to the original engine."""
        if "accounts" in ledger:
            return [self._account(account["accountant"]) for account in ledger["accounts"]]
        accounts = [self._account(accountant) for accountant in ledger["_accountants"]]
        if ledger["_sampler"] is not None and ledger["_sampler"].fields.get("overspent"):
            for account in accounts:
                account.doubt("there were more steps than batches from the private loader")
        return accounts

    def _engine_account(self, engine: _Record) -> dict[str, Any]:
        account = self._account(engine["accountant"])
        account.elements = max(account.elements, engine.fields.get("_elements", 0))
        for ledger in engine.fields.get("_ledgers", ()):
            if account not in self._ledger_accounts(ledger):
                account.doubt("the accountant was replaced after make_private")
        return account.state_dict()

    def _leave_budget(self, private: _Record, inner: Any) -> None:
        if "_wiring" in private:
            ledger, total, source = private["_wiring"].args[1], private["_sum"], private["_source"]
            settings = {name: total[name] for name in ("bounds", "mechanism", "strategy")}
            streams, secure_mode = source["streams"], source["secure_mode"]
        else:  # release 0.1
            ledger, secure_mode = private["_ledger"], private["secure_mode"]
            settings = {name: private[f"_{name}"] for name in ("bounds", "mechanism", "strategy")}
            streams = {str(private["_noise"].device): private["_noise"], **private["_moved_noise"]}
        inner.privacy_settings = {
            "noise_multiplier": private["_noise_multiplier"],
            "max_grad_norm": settings.pop("bounds")["value"],
            "expected_batch_size": private["expected_batch_size"],
            "loss_reduction": private["loss_reduction"],
            "secure_mode": secure_mode,
            **settings,
        }
        if ledger is None:
            return
        first, *copies = self._ledger_accounts(ledger)
        for account in copies:
            first.merge(account.state_dict())
        params = [param for group in inner.param_groups for param in group["params"]]
        first.elements = max(first.elements, sum(p.numel() for p in params if p.requires_grad))
        noise = {device: stream.state_dict() for device, stream in streams.items()}
        budget = {**first.state_dict(), "batches": _batches_drawn(ledger), "noise": noise}
        inner.param_groups[0]["privacy_account"] = json.dumps(budget)


def _inner(record: _Record) -> Any:
    """What a wrapper of a model, an optimizer, a criterion, a collator or a sampler holds."""
    held = {**record.fields, **record.fields.get("_modules", {})}
    names = "original_optimizer", "criterion", "wrapped_collator_fn", "_module", "module", "batches"
    return next((held[name] for name in names if name in held), None)


def _remove_hooks(module: nn.Module) -> None:
    attributes = vars(module)
    if _torch_compat.remove_hooks(module, _is_record):
        for name in _ON_HOOKED_LAYERS:
            attributes.pop(name, None)
    attributes.pop("autograd_grad_sample_hooks", None)
    for name in _ON_MODELS:
        if _is_record(attributes.get(name)):
            del attributes[name]
    if isinstance(module, DistributedDataParallel):
        module.require_backward_grad_sync = True


def _account(old: _Record) -> Account:
    mechanism = "laplace" if type(old).__name__ == "LaplaceAccountant" else "gaussian"
    account = Account.of(accountants.create("prv", mechanism))
    kept = old.fields.get("_lsops_account")
    if kept is None or kept["accountant"] is not old:
        account.merge(completed(None, old["history"], mechanism))
        return account
    runs = {name: entries(run) for name, run in kept["_runs"].items()}
    by_hand = tally(old["history"]) - tally(entry for run in runs.values() for entry in run)
    runs["by hand"] = [*runs.get("by hand", ()), *entries(by_hand)]  # its id in that release
    account.merge(
        {
            "elements": kept["elements"],
            "runs": runs,
            "doubts": [*kept["_doubts"], *(why for why, flag in kept["_flags"].items() if flag)],
            "seeded": kept.fields.get("seeded", False),
        }
    )
    account.accountant.history = list(old["history"])  # less what the script has removed
    account.has_unknown_past = kept["_has_unknown_past"]
    return account


def _batches_drawn(ledger: _Record) -> Any:
    if ledger["_sampler"] is not None and "drawn" in ledger["_sampler"]:
        return ledger["_sampler"]["drawn"]
    return ledger["_fixed_batches" if "_fixed_batches" in ledger else "_batches"]


def _dealt_batches(poisson: _Record) -> BatchSampler:
    """Shuffled batches, as many in an epoch as a Poisson sampler drew, if any size gives that."""
    size = poisson.fields.get("total_size") or poisson["num_samples"]
    size, steps = poisson["shard"].stop if "shard" in poisson else size, poisson["steps"]
    order, batch_size = RandomSampler(range(size)), math.ceil(size / steps)
    if math.ceil(size / batch_size) == steps or size < steps:
        return BatchSampler(order, batch_size, drop_last=False)
    return BatchSampler(order, size // steps, drop_last=True)


def _loader(old: _Record, plain: Callable[[Any], Any]) -> DataLoader[Any]:
    options = {name: plain(old[name]) for name in ("dataset", "collate_fn", *_LOADER_OPTIONS)}
    batches = plain(old["batch_sampler"])
    if type(batches) is not BatchSampler:
        return DataLoader(batch_sampler=batches, **options)
    size, drop_last = batches.batch_size, batches.drop_last
    return DataLoader(batch_size=size, sampler=batches.sampler, drop_last=drop_last, **options)
