"""The engine's checkpoints: Opacus's keys, in a file that loads with ``weights_only=True``."""

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.types import FileLike

from ._optimizer import PrivateOptimizer

if TYPE_CHECKING:
    from ._engine import PrivacyEngine

_FORMAT_VERSION = 1
_SCHEDULERS = ("noise_scheduler_state_dict", "grad_clip_scheduler_state_dict")


def save_checkpoint(
    self: "PrivacyEngine",
    *,
    path: FileLike,
    module: nn.Module,
    optimizer: Optimizer | None = None,
    noise_scheduler: Any = None,
    grad_clip_scheduler: Any = None,
    checkpoint_dict: Mapping[str, Any] | None = None,
    module_state_dict_kwargs: Mapping[str, Any] | None = None,
    torch_save_kwargs: Mapping[str, Any] | None = None,
) -> None:
    """Save the spent budget with the states given. The file holds no key and no raw gradient."""
    # A parameter itself, unlike its detached value, would take its raw gradients into the file.
    options: dict[str, Any] = {**(module_state_dict_kwargs or {}), "keep_vars": False}
    checkpoint = {
        **(checkpoint_dict or {}),
        "lsops": {"format_version": _FORMAT_VERSION, "elements": self._elements},
        "module_state_dict": module.state_dict(**options),
        "privacy_accountant_state_dict": self.accountant.state_dict(),
    }
    if optimizer is not None:
        checkpoint["optimizer_state_dict"] = optimizer.state_dict()
    for key, scheduler in zip(_SCHEDULERS, (noise_scheduler, grad_clip_scheduler), strict=True):
        if scheduler is not None:  # a schedule's function is code, and comes from the script
            checkpoint[key] = {k: v for k, v in scheduler.state_dict().items() if not callable(v)}
    torch.save(checkpoint, path, **(torch_save_kwargs or {}))


def load_checkpoint(
    self: "PrivacyEngine",
    *,
    path: FileLike,
    module: nn.Module,
    optimizer: Optimizer | None = None,
    noise_scheduler: Any = None,
    grad_clip_scheduler: Any = None,
    module_load_dict_kwargs: Mapping[str, Any] | None = None,
    torch_load_kwargs: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Resume from this engine's checkpoint or from Opacus's, and return its other entries."""
    options: dict[str, Any] = {"weights_only": True, **(torch_load_kwargs or {})}
    with torch.serialization.safe_globals(_numpy_numbers()):
        checkpoint: dict[str, Any] = torch.load(path, **options)
    header = checkpoint.get("lsops", {"format_version": _FORMAT_VERSION, "elements": 0})
    if header["format_version"] != _FORMAT_VERSION:
        raise ValueError(
            f"the checkpoint has format version {header['format_version']!r}, but this release "
            f"of lsops reads version {_FORMAT_VERSION}"
        )
    spent = checkpoint["privacy_accountant_state_dict"]
    accountant = self._accountant_for("laplace" if spent["mechanism"] == "laplace" else "gaussian")
    optimizer_state = checkpoint.pop("optimizer_state_dict", None)
    if isinstance(optimizer, PrivateOptimizer) and "privacy" in (optimizer_state or {}):
        optimizer._checked(optimizer_state["privacy"])
    forgotten = _steps(accountant.history) - _steps(spent["history"])

    # The budget comes first, so that no failure leaves trained weights beside an empty account.
    accountant.load_state_dict({**spent, "history": [tuple(entry) for entry in spent["history"]]})
    self.accountant, self._elements = accountant, max(self._elements, header["elements"])
    module.load_state_dict(checkpoint["module_state_dict"], **(module_load_dict_kwargs or {}))
    if optimizer is not None and optimizer_state:
        optimizer.load_state_dict(optimizer_state)
    elif optimizer is not None or optimizer_state:
        missing = "the checkpoint holds none" if optimizer else "none was given"
        warnings.warn(f"no optimizer was resumed, because {missing}", stacklevel=2)
    for key, scheduler in zip(_SCHEDULERS, (noise_scheduler, grad_clip_scheduler), strict=True):
        state = checkpoint.pop(key, None)
        if scheduler is not None and state:
            scheduler.load_state_dict(state)
    if forgotten > 0:
        warnings.warn(
            f"the checkpoint is {forgotten} steps behind this engine; epsilon no longer covers "
            "anything that was released or decided from those steps",
            stacklevel=2,
        )
    return checkpoint


def _numpy_numbers() -> list[Any]:
    """What a NumPy number is unpickled with, such as a mean accuracy or a scheduler's rate."""
    kinds = [type(np.dtype(code)) for code in "?" + np.typecodes["AllInteger"] + "efd"]
    needed = [np.float64().__reduce__()[0], np.dtype, *kinds]
    allowed = torch.serialization.get_safe_globals()  # leaving the context would forbid these
    return [item for item in needed if item not in allowed]


def _steps(history: Any) -> int:
    return sum(steps for _, _, steps in history)
