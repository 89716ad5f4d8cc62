"""The objects that a script's data set, model or function holds as attributes or names."""

import functools
import types
from collections.abc import Iterable
from typing import Any

import torch

from .. import _torch_compat

_METHODS = ("__getitem__", "__call__", "forward")
_DEPTH, WIDTH = 8, 256  # a longer list or dict is data


def reachable(owners: Iterable[Any]) -> list[Any]:
    """Through attributes, closures and the globals that functions name."""
    seen: dict[int, Any] = {}
    level = list(owners)
    for _ in range(_DEPTH):
        fresh = {id(each): each for each in level if id(each) not in seen and not _is_ours(each)}
        seen |= fresh
        level = [child for each in fresh.values() for child in _named_by(each)]
    return list(seen.values())


def _is_ours(value: Any) -> bool:
    is_private = str(type(value).__module__).startswith("lsops.privacy")
    return is_private and not isinstance(value, torch.nn.Module)


def _named_by(value: Any) -> list[Any]:
    if isinstance(value, (type, types.ModuleType, torch.Tensor)):
        return []
    if isinstance(value, torch.nn.Module):  # however deep its layers are
        own = (
            each
            for layer in _torch_compat.layers_of(value)
            for each in (*vars(layer).values(), getattr(type(layer), "forward", None))
        )
        return [each for each in own if not isinstance(each, (dict, set))]
    if isinstance(value, (list, tuple, dict)):
        return (
            [] if len(value) > WIDTH else list(value.values() if isinstance(value, dict) else value)
        )
    if isinstance(value, types.FunctionType):
        named = [value.__globals__.get(name) for name in names_in(value.__code__)]
        return [*named, value.__closure__, value.__defaults__]
    if isinstance(value, types.CellType):
        return [] if value == types.CellType() else [value.cell_contents]
    if isinstance(value, (types.MethodType, types.BuiltinMethodType)):
        return [value.__self__, getattr(value, "__func__", None)]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    methods = [getattr(type(value), name, None) for name in _METHODS]
    return [*getattr(value, "__dict__", {}).values(), *methods]


def names_in(code: types.CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return [*code.co_names, *(name for each in inner for name in names_in(each))]
