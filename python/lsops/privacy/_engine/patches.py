"""The places where torch shows a tensor's subclass nothing, and so is patched.

That happens at the first ``make_private``. A call without a private batch goes as it did before.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint

from ... import _torch_compat
from .._clipping.one_pass.axes import Axis
from .._clipping.one_pass.call import Call, operands, results_of
from . import checkpointing


@functools.cache
def install() -> None:
    module: Any = torch.utils.checkpoint

    class CheckpointFunction(module.CheckpointFunction):  # type: ignore[misc]
        """A reentrant checkpoint has no graph to follow. The other kind gives the same gradient."""

        @classmethod
        def apply(cls, function: Callable[..., Any], keeps_draws: bool, *args: Any) -> Any:
            if not (checkpointing.is_recording.get() or _marked(args, {})):
                return super().apply(function, keeps_draws, *args)
            options = {"use_reentrant": False, "preserve_rng_state": keeps_draws}
            return module.checkpoint(function, *args, **options)

    CheckpointFunction.__module__, CheckpointFunction.__qualname__ = (
        module.__name__,
        "CheckpointFunction",
    )
    module.CheckpointFunction = CheckpointFunction
    type(torch.autograd.Variable).__call__ = _variable  # type: ignore[method-assign, assignment]
    for kind in filter(None, _torch_compat.SCRIPT_CALLS):
        kind.__call__ = _shown(kind.__call__)


def _marked(args: Any, kwargs: Any) -> Any:
    """The class of a marked operand, if there is one."""
    return next((type(t) for t in operands(args, kwargs) if hasattr(t, "lsops_trace")), None)


def _variable(kind: type, *args: Any, **kwargs: Any) -> Any:
    made = type.__call__(kind, *args, **kwargs)
    return args[0].detach().requires_grad_(made.requires_grad) if _marked(args[:1], {}) else made


def _shown(call: Callable[..., Any]) -> Callable[..., Any]:
    def TorchScript(*args: Any, **kwargs: Any) -> Any:  # as a message names it
        return call(*args, **kwargs)

    def shown(*args: Any, **kwargs: Any) -> Any:
        kind = _marked(args, kwargs)
        if kind in (None, torch.Tensor):
            return call(*args, **kwargs)
        return kind.__torch_function__(TorchScript, (kind,), args, kwargs)

    return shown


def keeps_rows(call: Call, out: Any) -> bool:
    """Whether an opaque function gives the first and the last row what it gives them alone."""
    results, rows = results_of(out), [t for t in call.tensors if call.tag(t)]
    if any(call.tag(t) != Axis(0) for t in rows) or any(
        t.shape[:1] != (call.size,) for t in results
    ):
        return False
    with torch.no_grad():
        for row in 0, call.size - 1:
            alone = results_of(call.run({id(t): t[row : row + 1].clone() for t in rows}))
            for joint, own in zip(results, alone, strict=True):
                gap = (joint[row].float() - own[0].float()).norm()
                if gap > (1e-3 if own.itemsize > 2 else 0.05) * own.float().norm():
                    return False
    return True
