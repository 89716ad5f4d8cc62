"""The numbers that a script keeps outside tensors of the model, such as a running maximum."""

import contextlib
import numbers
import types
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from ... import _torch_compat
from .._reach import WIDTH, names_in
from .batches import is_dense


class _Cell:
    def __init__(self, cell: types.CellType) -> None:
        self._cell = cell

    def __getitem__(self, key: Any) -> Any:
        return self._cell.cell_contents

    def __setitem__(self, key: Any, value: Any) -> None:
        self._cell.cell_contents = value


class Variables:
    """The values that some objects' attributes, items and variables have now."""

    def __init__(self, objects: Iterable[Any]) -> None:
        self._values = [(*slot, _read(*slot)) for each in objects for slot in _slots(each)]

    def restore(self) -> contextlib.ExitStack:
        """Go back to those values. As a context, it returns to the present ones at its end."""
        stack = contextlib.ExitStack()
        for holder, key, earlier in self._values:
            with contextlib.suppress(LookupError, ValueError):  # it has been deleted
                present = _read(holder, key)
                if not (present.equal(earlier) if key is ... else present is earlier):
                    stack.callback(holder.__setitem__, key, present)
                    holder[key] = earlier
        return stack


def _read(holder: Any, key: Any) -> Any:
    return holder.clone() if key is ... else holder[key]


def _is_plain(value: Any) -> bool:
    return not isinstance(value, bool) and isinstance(value, (numbers.Number, Tensor, type(None)))


def _slots(value: Any) -> Iterator[tuple[Any, Any]]:
    """Each a holder, and a key under which it has a number, a tensor or None."""
    if isinstance(value, Tensor):
        is_plain = type(value) is Tensor and is_dense(value) and not value.is_meta
        if is_plain and not value.requires_grad and value.numel() <= WIDTH:
            yield value, ...
    elif isinstance(value, list):
        if len(value) <= WIDTH and all(map(_is_plain, value)):
            yield value, slice(None)
    elif isinstance(value, types.CellType):
        if value != types.CellType() and _is_plain(value.cell_contents):
            yield _Cell(value), 0
    elif isinstance(value, types.FunctionType):
        names = value.__globals__.keys() & names_in(value.__code__)
        yield from ((value.__globals__, n) for n in names if _is_plain(value.__globals__[n]))
    elif not isinstance(value, (type, types.ModuleType)):
        for owner in _torch_compat.layers_of(value) if isinstance(value, nn.Module) else [value]:
            table = owner if isinstance(owner, dict) else getattr(owner, "__dict__", None)
            if isinstance(table, dict) and len(table) <= WIDTH:
                yield from ((table, key) for key, item in list(table.items()) if _is_plain(item))
