"""Every private name of Opacus that lsops uses. One that is gone raises an error that says so."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import opacus
from torch import Tensor, nn

# The engine's methods that Opacus calls and we don't, so that an override would be ignored.
UNCALLED_METHODS = ("_prepare_optimizer", "_prepare_data_loader", "_prepare_criterion")


def lost(name: str) -> RuntimeError:
    return RuntimeError(
        f"Opacus {opacus.__version__} has no {name}, which lsops needs to keep training private; "
        "install opacus>=1.6,<1.7"
    )


def _get(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        raise lost(name) from None


def module_of(hooks: Any) -> nn.Module:
    module: nn.Module = _get(hooks, "_module")
    return module


def handles_of(hooks: Any) -> list[Any]:
    """The handles of the hooks that compute per-example gradients."""
    handles: list[Any] = _get(hooks, "autograd_grad_sample_hooks")
    return handles


def is_hooked(model: nn.Module) -> bool:
    return any("autograd_grad_sample_hooks" in vars(part) for part in model.modules())


def is_used(samples: Tensor) -> bool:
    return hasattr(samples, "_processed")


def mark_used(samples: Iterable[Tensor]) -> None:
    for piece in samples:
        piece._processed = True  # type: ignore[attr-defined]


def note_skipped(optimizer: Any, is_skipped: bool) -> None:
    """Scripts written for Opacus read this to step their schedulers once a batch."""
    optimizer._is_last_step_skipped = is_skipped


def accountant_of(hook: Callable[..., Any]) -> Any:
    """The accountant whose ``get_optimizer_hook_fn`` made this hook."""
    if "Accountant.get_optimizer_hook_fn" not in getattr(hook, "__qualname__", ""):
        return None
    return inspect.getclosurevars(hook).nonlocals.get("self")


def swap_call_count(param: Tensor, count: int) -> int:
    """Set how many of its layer's calls the hooks still expect, and return the earlier number."""
    earlier: int = vars(param).get("_forward_counter", 0)
    vars(param)["_forward_counter"] = count
    return earlier


def take_inputs(layer: nn.Module) -> list[Tensor] | None:
    """What the forward hook has just stored."""
    stored = vars(layer).pop("activations", None)
    return stored[-1] if stored else None


def put_inputs(layer: nn.Module, inputs: list[Tensor], rows: int) -> None:
    """Set up the backward hook's next call."""
    vars(layer).update(activations=[inputs], max_batch_len=rows)


def packed_rows(layer: nn.Module) -> int | None:
    """The batch size of a packed sequence, as a recurrent layer has told its cell."""
    return vars(layer).get("max_batch_len")


def partial_samples(param: Tensor) -> Tensor | None:
    """The per-example gradients from the calls that this backward pass has seen so far."""
    return vars(param).get("_current_grad_sample")


def drop_partial_samples(param: Tensor) -> None:
    vars(param).pop("_current_grad_sample", None)
    swap_call_count(param, 0)


def take_norms(param: Tensor) -> Tensor | None:
    norms: Tensor | None = vars(param).pop("_norm_sample", None)
    return norms


def vmapped_gradient(layer: nn.Module) -> Callable[..., Any] | None:
    return vars(layer).get("ft_compute_sample_grad")


def set_vmapped_gradient(layer: nn.Module, function: Callable[..., Any]) -> None:
    vars(layer)["ft_compute_sample_grad"] = function
