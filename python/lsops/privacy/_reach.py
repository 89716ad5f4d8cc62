"""The objects that a script's data set, model or function holds as attributes or names."""

import functools
import sys
import types
from collections.abc import Iterable
from typing import Any

import torch

from .. import _torch_compat

_METHODS = ("__getitem__", "__call__", "forward")
_DEPTH, WIDTH = 10, 256  # a longer list or dict is data
_TORCHS = frozenset(vars(torch.nn.Module()))  # the attributes of every layer


def reachable(owners: Iterable[Any]) -> list[Any]:
    """Through attributes, closures, the globals that functions name, and the script's classes."""
    seen: dict[int, Any] = {}
    level = list(owners)
    for _ in range(_DEPTH):
        fresh = {id(each): each for each in level if id(each) not in seen and _is_wanted(each)}
        seen |= fresh
        level = [child for each in fresh.values() for child in _named_by(each)]
    return list(seen.values())


def _is_wanted(value: Any) -> bool:
    if isinstance(value, (type, types.ModuleType)):
        return is_scripts(value)
    is_apart = str(type(value).__module__).startswith(("lsops.privacy", "torch.distributed.fsdp"))
    return isinstance(value, torch.nn.Module) or not is_apart


def is_scripts(value: type | types.ModuleType) -> bool:
    """Whether a class or a module is no library's."""
    name = str(value.__module__ if isinstance(value, type) else value.__name__)
    if (package := name.partition(".")[0]) in ("torch", "lsops"):
        return False
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package not in sys.stdlib_module_names and "-packages" not in file


def _named_by(value: Any) -> list[Any]:
    if isinstance(value, (types.ModuleType, torch.Tensor)):
        return []
    if isinstance(value, type):
        return [each for base in value.__mro__ if is_scripts(base) for each in _members(base)]
    if isinstance(value, torch.nn.Module):  # however deep its layers are
        return [each for layer in _torch_compat.layers_of(value) for each in _held_by(layer)]
    if isinstance(value, (list, tuple, dict)):
        items = () if len(value) > WIDTH else value.values() if isinstance(value, dict) else value
        is_own = is_scripts(type(value))  # as a data set may be
        return [*items, *attributes_of(value).values(), type(value)] if is_own else [*items]
    if isinstance(value, types.FunctionType):
        names = names_in(value.__code__)
        named = [value.__globals__.get(name) for name in names]
        for module in named:  # also those that this adds
            if isinstance(module, types.ModuleType) and is_scripts(module):
                named += [each for name in names if _is_new(each := vars(module).get(name), named)]
        defaults = *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
        return [*named, *(value.__closure__ or ()), *defaults]
    if isinstance(value, types.CellType):
        return [] if value == types.CellType() else [value.cell_contents]
    if isinstance(value, (types.MethodType, types.BuiltinMethodType)):
        return [value.__self__, getattr(value, "__func__", None)]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, property):
        return [value.fget]
    methods = [getattr(type(value), name, None) for name in _METHODS]
    return [*attributes_of(value).values(), *methods, type(value)]


def attributes_of(value: Any) -> dict[str, Any]:
    """Without asking its ``__getattr__``, which may raise anything."""
    found = vars(value) if type(value).__dictoffset__ else None
    return found if isinstance(found, dict) else {}


def _is_new(value: Any, known: list[Any]) -> bool:
    return all(value is not each for each in known)


def _held_by(layer: torch.nn.Module) -> list[Any]:
    own = [each for name, each in vars(layer).items() if name not in _TORCHS]
    forward = getattr(type(layer), "forward", None)
    return [*own, *_torch_compat.buffers_of(layer).values(), forward, type(layer)]


def _members(base: type) -> list[Any]:
    found = vars(base).values()
    return [base, *(m.__func__ if type(m) in (staticmethod, classmethod) else m for m in found)]


def names_in(code: types.CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return [*code.co_names, *(name for each in inner for name in names_in(each))]
