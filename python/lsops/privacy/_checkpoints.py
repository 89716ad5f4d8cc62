"""Checkpoints: Opacus's keys, in a file that loads with ``weights_only=True``."""

import contextlib
import pickle
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.types import FileLike

from .. import _torch_compat
from . import _files
from ._accounting.account import Account, completed, steps_in
from ._accounting.accountants import Accountant
from ._accounting.history import count
from ._optimizer_state import account_in, check_version, restored_on_failure

ENGINE_VERSION, RUN_VERSION = 2, 3  # of the format; a run adds its progress to the account
_SCHEDULERS = ("noise_scheduler_state_dict", "grad_clip_scheduler_state_dict")
_ACCOUNTANT, MODULE = "privacy_accountant_state_dict", "module_state_dict"
_WRAPPERS = re.compile(r"^((_module|module|_orig_mod)\.)+|(?<=\.)_orig_mod\.")
_OPACUS_HEADER = {"format_version": 1, "elements": 0}


def gather(
    accountant: Accountant,
    module: nn.Module,
    optimizer: Optimizer | None,
    schedulers: Sequence[Any],
    module_options: Mapping[str, Any],
) -> dict[str, Any]:
    checkpoint: dict[str, Any] = {
        "lsops": {"format_version": ENGINE_VERSION, "account": Account.of(accountant).state_dict()},
        # A parameter itself, unlike its detached value, would take its raw gradients along.
        MODULE: module.state_dict(**{**module_options, "keep_vars": False}),
        _ACCOUNTANT: accountant.state_dict(),
    }
    if optimizer is not None:
        checkpoint["optimizer_state_dict"] = optimizer.state_dict()
    for key, scheduler in zip(_SCHEDULERS, schedulers, strict=True):
        if scheduler is not None:  # a schedule's function is code, and comes from the script
            checkpoint[key] = {k: v for k, v in scheduler.state_dict().items() if not callable(v)}
    return checkpoint


def write(checkpoint: Mapping[str, Any], path: FileLike, options: Mapping[str, Any]) -> None:
    """Replace the file at ``path``, if the default load can read the new one."""
    with _files.replacing(path) as file:
        try:
            torch.save(checkpoint, file, **options)
            file.seek(0)
            is_quantized = any(t.is_quantized for t in _torch_compat.tensors_in(checkpoint))
            _load(file, {"map_location": "cpu" if is_quantized else "meta"})
        except (pickle.PickleError, AttributeError, TypeError) as error:
            found = re.search(r"GLOBAL (\S+)", str(error))
            raise ValueError(
                f"the checkpoint was not saved, since it could not be loaded again "
                f"({found[1] if found else error}); store tensors, numbers, strings, lists and "
                "dicts, or allow a class with torch.serialization.add_safe_globals"
            ) from error
        except RuntimeError as error:  # torch hides a full disk behind an error about positions
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def _load(path: FileLike, options: Mapping[str, Any]) -> Any:
    kinds = [type(np.dtype(code)) for code in "?" + np.typecodes["AllInteger"] + "efd"]
    numbers: list[Any] = [np.float64().__reduce__()[0], np.dtype, *kinds]  # such as a mean accuracy
    allowed = torch.serialization.get_safe_globals()  # leaving the context would forbid these
    with torch.serialization.safe_globals([item for item in numbers if item not in allowed]):
        return torch.load(path, **{"weights_only": True, **options})


def read(path: FileLike, options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A checkpoint of any version, or of Opacus, and its account."""
    name = getattr(path, "name", "the file") if hasattr(path, "read") else path
    try:
        checkpoint = _load(path, options)
    except Exception as error:  # a damaged file can raise nearly anything
        is_sound = "CUDA" in str(error) or "Unsupported global" in str(error)
        if is_sound or isinstance(error, MemoryError) or getattr(error, "filename", None):
            raise
        raise ValueError(f"{name} is cut off, or is not a checkpoint: {error}") from error
    return opened(checkpoint, name)


def opened(checkpoint: Any, name: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """``read``, for a checkpoint that is in memory."""
    if not isinstance(checkpoint, Mapping) or not {_ACCOUNTANT, MODULE} <= checkpoint.keys():
        raise ValueError(
            f"{name} was not written by save_checkpoint or PrivateRun.save: {_describe(checkpoint)}"
        )
    try:
        return dict(checkpoint), _account_in(checkpoint)
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"{name} is damaged; load an earlier checkpoint") from error


def _account_in(checkpoint: Mapping[str, Any]) -> Any:
    spent, header = checkpoint[_ACCOUNTANT], checkpoint.get("lsops", _OPACUS_HEADER)
    mechanism = "laplace" if spent.get("mechanism") == "laplace" else "gaussian"
    check_version("the checkpoint", header.get("format_version"), RUN_VERSION)
    if header["format_version"] > 1:
        return header["account"]
    # A script may have written Opacus's keys itself, around our accountant's or optimizer's state.
    groups = (checkpoint.get("optimizer_state_dict") or {}).get("param_groups")
    own = spent.get("account") or account_in(groups)
    if own and steps_in(own) >= count(spent["history"]):
        return own
    return completed(own, spent["history"], mechanism, header["elements"])


def _describe(content: Any) -> str:
    if not isinstance(content, Mapping):
        return f"it holds a {type(content).__name__}"
    if "param_groups" in content:
        return "it is an optimizer's state_dict; give it to optimizer.load_state_dict"
    if content and all(isinstance(value, torch.Tensor) for value in content.values()):
        return "it is a model's state_dict, with no budget; give it to module.load_state_dict"
    return f"it is a dict with the keys {list(content)[:8]}"


def restore(
    checkpoint: dict[str, Any],
    saved: Mapping[str, Any],
    accountant: Accountant,
    module: nn.Module,
    optimizer: Optimizer | None,
    schedulers: Sequence[Any],
    module_options: Mapping[str, Any],
) -> None:
    """Load everything, or on any failure nothing. The states that are used leave ``checkpoint``."""
    account, kind = Account.of(accountant), checkpoint[_ACCOUNTANT].get("mechanism")
    account.check(saved)
    if kind != accountant.mechanism():
        raise ValueError(
            f"a budget counted by {kind} cannot be loaded into an engine that counts by "
            f"{accountant.mechanism()}; make the engine with the same accountant and mechanism"
        )
    optimizer_state = checkpoint.pop("optimizer_state_dict", None)
    # Warnings come first, since a script may have made them errors.
    if (optimizer is None) == bool(optimizer_state):
        missing = "the checkpoint holds none" if optimizer else "none was given"
        warnings.warn(f"no optimizer was resumed, because {missing}", stacklevel=3)
    if (behind := count(accountant.history) - steps_in(saved)) > 0:
        warnings.warn(
            f"the checkpoint is {behind} steps behind this engine; those steps stay counted, "
            "since their results may have been seen",
            stacklevel=3,
        )
    with (
        module_restored_on_failure(module, *filter(None, schedulers)),
        contextlib.nullcontext() if optimizer is None else restored_on_failure(optimizer),
    ):
        module.load_state_dict(renamed(checkpoint[MODULE], module), **module_options)
        for key, scheduler in zip(_SCHEDULERS, schedulers, strict=True):
            state = checkpoint.pop(key, None)
            if scheduler is not None and state:
                scheduler.load_state_dict(state)
        if optimizer is not None and optimizer_state:
            optimizer.load_state_dict(optimizer_state)
        account.merge(saved)


def renamed(saved: Mapping[str, Any], module: nn.Module) -> Mapping[str, Any]:
    """A model's state under this one's names, if the two differ only in their wrappers."""
    state = module.state_dict()
    names = {*state}
    own = {_WRAPPERS.sub("", name): name for name in names}
    bare = {_WRAPPERS.sub("", name): value for name, value in saved.items()}
    if saved.keys() == names or not (len(bare) == len(saved) and len(own) == len(names)):
        return saved
    state.clear()  # it keeps the layers' versions
    state.update((own.get(name, name), value) for name, value in bare.items())
    return state


@contextlib.contextmanager
def module_restored_on_failure(module: nn.Module, *schedulers: Any) -> Iterator[None]:
    tensors = [*module.parameters(), *module.buffers()]
    kept = [tensor.detach().to("cpu", copy=True) for tensor in tensors]
    attributes = [dict(vars(scheduler)) for scheduler in schedulers]
    try:
        yield
    except BaseException:
        for tensor, value in zip(tensors, kept, strict=True):
            tensor.detach().copy_(value)
        for scheduler, own in zip(schedulers, attributes, strict=True):
            scheduler.__dict__ = own
        raise
