"""Finds the axes of a model's weights that run across an image or a signal."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

_CONVOLUTIONS = {
    getattr(torch, f"{kind}{n}d") for kind in ("conv", "conv_transpose") for n in "123"
}
_MOVES_AXES = ("permute", "transpose", "movedim", "moveaxis", "swapaxes", "swapdims", "matmul")


def spatial_groups(model: nn.Module, /, *args: Any, **kwargs: Any) -> list[dict[str, Any]]:
    """Param groups in which only a model's spatial axes are smoothed or sharpened, with free ends.

    They are the axes of each convolution's kernel, and of the flattened maps or images that a
    linear layer reads. Those groups take the optimizer's sigma, and the last has all other
    parameters at sigma 0. To find them, ``model(*args, **kwargs)`` runs once in evaluation mode.
    Only shapes matter, so give it a batch of zeros, with the channels before the spatial axes.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if not (args or kwargs):
        raise TypeError(
            "spatial_groups needs an input for the model, such as torch.zeros(1, 3, 32, 32)"
        )
    params = dict(model.named_parameters())  # by name, since FSDP swaps them for the pass
    finder, modes = _Finder(model), {layer: layer.training for layer in model.modules()}
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor) and value.ndim >= 4:
            finder.maps[value] = value.shape
    try:
        model.eval()
        with torch.no_grad(), torch.compiler.set_stance("force_eager"), finder:
            model(*args, **kwargs)
    finally:
        for layer, mode in modes.items():
            layer.training = mode
    members: dict[tuple[int, ...], list[Tensor]] = {}
    for name, param in params.items():
        members.setdefault(finder.grids.get(name, ()), []).append(param)
    rest = members.pop((), [])
    if not members:
        warnings.warn(
            "no weight of this model was seen to have spatial axes, so all get sigma 0. If a "
            "linear layer reads images, pass them as (examples, channels, height, width) and "
            "flatten them in the model, or give its group a shape and a dim",
            stacklevel=2,
        )
    groups: list[dict[str, Any]] = [
        {
            "params": alike,
            "shape": (-1, *grid),
            "dim": tuple(range(1, len(grid) + 1)),
            "boundary": "reflect",
        }
        for grid, alike in members.items()
    ]
    return [*groups, {"params": rest, "sigma": 0.0}] if rest else groups


class _Finder(TorchFunctionMode):
    """Follows maps of the shape (examples, channels, *places) until a linear layer reads them.

    Attributes:
        maps: For each tensor that holds maps, flattened or not, their shape.
        grids: By a weight's name, the spatial sizes that its last elements have.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._model = model
        self.maps = WeakTensorKeyDictionary()
        self.grids: dict[str, tuple[int, ...]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        if not isinstance(out, Tensor):
            return out
        given = [*args, *(kwargs or {}).values()]
        given = list(given[0]) if given and isinstance(given[0], list | tuple) else given
        shape = next((self.maps[x] for x in given if isinstance(x, Tensor) and x in self.maps), ())
        if func in _CONVOLUTIONS or func is functional.linear:
            weight = args[1] if len(args) > 1 else kwargs["weight"]
            if func in _CONVOLUTIONS:
                grid, self.maps[out] = weight.shape[2:], out.shape
            else:
                grid = shape[2:] if out.ndim == 2 else ()
            for name, param in self._model.named_parameters() if max(grid, default=0) > 1 else ():
                if param is weight:
                    self.grids.setdefault(name, tuple(grid))
        elif shape and not any(name in getattr(func, "__name__", "") for name in _MOVES_AXES):
            if out.ndim == len(shape):
                self.maps[out] = out.shape
            elif out.shape == (shape[0], shape[1:].numel()):
                self.maps[out] = shape
        return out
