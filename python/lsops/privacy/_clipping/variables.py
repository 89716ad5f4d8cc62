"""The numbers that a script keeps outside tensors of the model, such as a running maximum."""

import argparse
import contextlib
import functools
import numbers
import operator
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from ... import _torch_compat
from .._reach import WIDTH, is_scripts, names_in
from .batches import is_dense
from .model_state import is_equal

_PLAIN = numbers.Number, Tensor, np.ndarray, type(None)
_HOLDERS = dict, types.SimpleNamespace, argparse.Namespace  # threads may share a library's others


class _Place(NamedTuple):
    """``write`` takes what ``read`` gave, and says whether it had to change anything."""

    read: Callable[[], Any]
    write: Callable[[Any], bool]


class Variables:
    """Some objects' attributes, items and variables, without the tensors that ``layers`` hold."""

    def __init__(self, objects: Iterable[Any], layers: Iterable[nn.Module] = ()) -> None:
        tables = (
            table for each in layers for table in (vars(each), _torch_compat.buffers_of(each))
        )
        held = {id(value) for table in tables for value in table.values() if is_dense(value)}
        self._places = [place for each in objects if id(each) not in held for place in _in(each)]
        self._values: list[Any] = []

    @contextlib.contextmanager
    def noted(self) -> Iterator[None]:
        """Remember the values that they have now."""
        self._values = [place.read() for place in self._places]
        try:
            yield
        finally:
            self.forget()

    def forget(self) -> None:
        self._values = []

    def restore(self) -> contextlib.ExitStack:
        """Go back to the noted values. As a context, it returns to the present ones at its end."""
        stack = contextlib.ExitStack()
        present = [place.read() for place in self._places]
        for place, earlier, value in zip(self._places, self._values, present, strict=False):
            if place.write(earlier):
                stack.callback(place.write, value)
        return stack


def _in(value: Any) -> Iterator[_Place]:
    if isinstance(value, Tensor):
        is_plain = type(value) is Tensor and is_dense(value) and not value.is_meta
        if is_plain and not value.requires_grad and value.numel() <= WIDTH:
            yield _Place(value.clone, functools.partial(_write_tensor, value))
    elif isinstance(value, list):
        if len(value) <= WIDTH and all(isinstance(each, _PLAIN) for each in value):
            yield _Place(value.copy, functools.partial(_write_list, value))
    elif isinstance(value, types.CellType):
        if value != types.CellType() and isinstance(value.cell_contents, _PLAIN):
            yield _attributes(value, ["cell_contents"])
    elif isinstance(value, types.FunctionType):
        table = value.__globals__
        if names := [name for name in names_in(value.__code__) if _has_plain(table, name)]:
            yield _items(table, lambda: {name: table[name] for name in names if name in table})
    elif isinstance(value, (type, types.ModuleType)):
        names = [name for name in vars(value) if name[:2] != "__" and _has_plain(vars(value), name)]
        yield from [_attributes(value, names)] if names else ()
    elif isinstance(value, nn.Module):
        for layer in _torch_compat.layers_of(value):
            yield _items(vars(layer), vars(layer).copy)
            if type(buffers := _torch_compat.buffers_of(layer)) is dict and buffers:
                yield _items(buffers, buffers.copy)
    elif isinstance(value, _HOLDERS) or callable(value) or is_scripts(type(value)):
        own = value if isinstance(value, dict) else getattr(value, "__dict__", None)
        if isinstance(own, dict) and len(own) <= WIDTH:
            yield _items(own, functools.partial(dict, own))


def _has_plain(table: Mapping[str, Any], name: str) -> bool:
    return name in table and isinstance(table[name], _PLAIN)


def _write_tensor(tensor: Tensor, value: Tensor) -> bool:
    if differs := tensor.shape == value.shape and not is_equal(tensor, value):
        tensor.copy_(value)
    return differs


def _write_list(items: list[Any], values: list[Any]) -> bool:
    if differs := len(items) != len(values) or any(map(operator.is_not, items, values)):
        items[:] = values
    return differs


def _items(table: dict[Any, Any], read: Callable[[], dict[Any, Any]]) -> _Place:
    def write(values: dict[Any, Any]) -> bool:
        present = read()
        for key in present.keys() - values.keys():
            del table[key]
        for key in (changed := _changed(present, values)):
            table[key] = values[key]
        return bool(changed) or len(present) != len(values)

    return _Place(read, write)


def _attributes(holder: Any, names: list[str]) -> _Place:
    def read() -> dict[str, Any]:
        with contextlib.suppress(AttributeError, ValueError):  # it has been deleted
            return {name: getattr(holder, name) for name in names}
        return {}

    def write(values: dict[str, Any]) -> bool:
        for name in (changed := _changed(read(), values)):
            setattr(holder, name, values[name])
        return bool(changed)

    return _Place(read, write)


def _changed(present: dict[Any, Any], values: dict[Any, Any]) -> list[Any]:
    return [key for key, value in values.items() if key not in present or present[key] is not value]
