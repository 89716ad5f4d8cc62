"""The numbers that a script keeps outside tensors of the model, such as a running maximum."""

import argparse
import contextlib
import functools
import numbers
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ... import _torch_compat
from .._reach import WIDTH, attributes_of, is_scripts, names_in
from .batches import is_dense
from .model_state import is_equal, is_identical

_NUMERIC = numbers.Number, Tensor, np.ndarray, tuple, list, dict  # or may hold numbers
_HOLDERS = dict, types.SimpleNamespace, argparse.Namespace  # threads may share a library's others
_ABSENT = object()


class _Place(NamedTuple):
    """``read`` gives its values by their keys. The key ``...`` is for a copy of its contents."""

    read: Callable[[], dict[Any, Any]]
    write: Callable[[Any, Any], None]


_Note = list[tuple[_Place, dict[Any, Any]]]


class Variables:
    """Some objects' attributes, items and variables, without the tensors that ``layers`` hold."""

    def __init__(self, objects: Sequence[Any], layers: Iterable[nn.Module] = ()) -> None:
        tables = (t for each in layers for t in (vars(each), _torch_compat.buffers_of(each)))
        held = {id(value) for table in tables for value in table.values() if is_dense(value)}
        self._places = [place for each in objects if id(each) not in held for place in _in(each)]
        self._tensors = list(filter(_is_small, objects))
        self._noted: _Note = []

    @contextlib.contextmanager
    def noted(self) -> Iterator[None]:
        self.note()
        try:
            yield
        finally:
            self._noted = []

    def note(self) -> None:
        """Remember the values that they have now."""
        self._noted = [(place, place.read()) for place in self._places]
        self._versions = list(map(_torch_compat.version_or_zero, self._tensors))

    def have_changed(self) -> bool:
        """It goes by the tensors' versions, so as not to wait for a device."""
        plain = [each for each in self._noted if not isinstance(each[1].get(...), Tensor)]
        versions = list(map(_torch_compat.version_or_zero, self._tensors))
        return versions != self._versions or any(_changes(plain))

    def restore(self, is_whole: bool = True) -> None:
        """Go back to the noted values. Unless ``is_whole``, leave flags and objects as they are."""
        for place, key, earlier, value in _changes(self._noted):
            if is_whole or (isinstance(value, _NUMERIC) and not isinstance(value, bool)):
                place.write(key, earlier)

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Return to the present values at the end."""
        present = [(place, place.read()) for place in self._places]
        try:
            yield
        finally:
            for place, key, earlier, value in _changes(present):
                if not (earlier is False and value is True):  # as a signal's handler sets a flag
                    place.write(key, earlier)


def _changes(since: _Note) -> list[tuple[_Place, Any, Any, Any]]:
    """Each with its place, its key, the earlier value and the present one."""
    return [
        (place, key, earlier.get(key, _ABSENT), value)
        for place, earlier in since
        if not is_identical([*(now := place.read()), *now.values()], [*earlier, *earlier.values()])
        for key, value in (dict.fromkeys(earlier, _ABSENT) | now).items()
        if _differ(key, earlier.get(key, _ABSENT), value)
    ]


def _differ(key: Any, earlier: Any, value: Any) -> bool:
    if key is not ...:
        return value is not earlier
    if isinstance(value, list):
        return not is_identical(earlier, value)
    if isinstance(value, Tensor):
        return earlier.shape == value.shape and not is_equal(earlier, value)
    return bool(earlier.shape == value.shape and earlier.tobytes() != value.tobytes())


def _in(value: Any) -> Iterator[_Place]:
    if isinstance(value, Tensor):
        if _is_small(value):
            yield _contents(value, functools.partial(_clone, value))
    elif isinstance(value, np.ndarray):
        if value.size <= WIDTH and value.flags.writeable:
            yield _contents(value, value.copy)
    elif isinstance(value, list):
        if len(value) <= WIDTH and all(map(_is_plain, value)):
            yield _contents(value, value.copy)
    elif isinstance(value, types.CellType):
        if value != types.CellType() and _is_plain(value.cell_contents):
            yield _attributes(value, ["cell_contents"])
    elif isinstance(value, types.FunctionType):
        table = value.__globals__
        if names := [n for n in names_in(value.__code__) if _is_plain(table.get(n, _ABSENT))]:
            yield _items(table, lambda: {name: table[name] for name in names if name in table})
    elif isinstance(value, (type, types.ModuleType)):
        if names := [n for n, own in vars(value).items() if n[:2] != "__" and _is_plain(own)]:
            yield _attributes(value, names)
    elif isinstance(value, nn.Module):
        for layer in _torch_compat.layers_of(value):
            yield _items(vars(layer), vars(layer).copy)
            if type(buffers := _torch_compat.buffers_of(layer)) is dict and buffers:
                yield _items(buffers, buffers.copy)
    elif isinstance(value, _HOLDERS) or callable(value) or is_scripts(type(value)):
        own = value if isinstance(value, dict) else attributes_of(value)
        if len(own) <= WIDTH:
            yield _items(own, functools.partial(dict, own))


def _is_small(value: Any) -> bool:
    is_plain = type(value) is Tensor and is_dense(value) and not value.is_meta
    return is_plain and not value.requires_grad and value.numel() <= WIDTH


def _clone(tensor: Tensor) -> Tensor:
    """A library that shards may free its memory, which would crash a read."""
    return tensor.clone() if tensor.untyped_storage().nbytes() else tensor.new_empty(0)


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, _NUMERIC)


def _contents(holder: Any, copy: Callable[[], Any]) -> _Place:
    def write(key: Any, value: Any) -> None:
        with torch.inference_mode(isinstance(holder, Tensor) and holder.is_inference()):
            holder[slice(None) if isinstance(holder, list) else key] = value

    return _Place(lambda: {...: copy()}, write)


def _items(table: dict[Any, Any], read: Callable[[], dict[Any, Any]]) -> _Place:
    def write(key: Any, value: Any) -> None:
        if value is _ABSENT:
            del table[key]
        else:
            table[key] = value

    return _Place(read, write)


def _attributes(holder: Any, names: list[str]) -> _Place:
    def read() -> dict[str, Any]:
        with contextlib.suppress(AttributeError, ValueError):  # one has been deleted
            return {name: getattr(holder, name) for name in names}
        return {}

    def write(name: str, value: Any) -> None:
        setattr(holder, name, None if value is _ABSENT else value)

    return _Place(read, write)
