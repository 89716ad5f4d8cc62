"""Works a number of the script's out again, as for a batch of twice the size.

It does only Python's plain arithmetic. All else is taken at the value that it has now.
"""

import contextlib
import functools
import inspect
import itertools
import math
import numbers
from collections.abc import Callable
from operator import add, floordiv, mul, sub, truediv
from types import FrameType
from typing import Any

import numpy as np
import torch

from . import bytecode, origins
from .bytecode import Node

_OPERATORS: dict[str, Any] = {"+": add, "-": sub, "*": mul, "/": truediv, "//": floordiv, "**": pow}
_FUNCTIONS = int, float, min, max, pow, math.sqrt, math.log, math.prod, np.sqrt, np.log, np.prod


class Sizes:
    """Those that the loop has asked for, by the script's calls."""

    def __init__(self) -> None:
        self._asked: dict[Node, tuple[int, Any, Callable[[], Any]]] = {}

    def note(self, rows: int, size: Any, shape: torch.Size, dim: int, *call: Any) -> None:
        """For a tensor that has so many rows along ``dim``, and the function with its settings."""
        for frame in itertools.islice(bytecode.script_frames(), 1):
            doubled = functools.partial(_doubled, shape, dim, *call)
            self._asked[bytecode.running(frame)] = rows, size, doubled

    def power_of(self, number: float, rows: int) -> float | None:
        """That of ``rows`` in the running call's number, if its code shows that it has one."""
        for frame in itertools.islice(bytecode.script_frames(), bool(self._asked)):
            for node in bytecode.running(frame).inputs:
                with contextlib.suppress(Exception):
                    now, doubled = self._values(node, frame, rows)
                    if _is_number(now) and now == number != doubled:
                        return round(math.log2(abs(doubled / now)), 5)
        return None

    def _values(self, node: Node, frame: FrameType, rows: int) -> tuple[Any, Any]:
        """Now, and with twice the rows."""
        if node in self._asked:
            own, size, doubled = self._asked[node]
            if own != rows:
                raise ArithmeticError
            return size, doubled()
        if node.kind == "constant":
            return node.value, node.value
        if node.kind == "variable":
            return self._of_variable(node, frame, rows)
        pairs = [self._values(each, frame, rows) for each in node.inputs]
        now, doubled = (_result(node, *values) for values in zip(*pairs, strict=True))
        return now, doubled

    def _of_variable(self, node: Node, frame: FrameType, rows: int) -> tuple[Any, Any]:
        value = origins.names_of(frame)[node.value]
        stored = [(each.inputs[0], frame) for each in node.sources[: len(node.sources) == 1]]
        for source, scope in (*stored, *origins.given_for(node, frame)) * _is_number(value):
            with contextlib.suppress(LookupError):
                now, doubled = self._values(source, scope, rows)
                return value, doubled if _is_number(now) and now == value else value
        return value, value


def _doubled(shape: torch.Size, dim: int, func: Any, args: Any, kwargs: Any) -> Any:
    sizes = [size * (1 + (axis == dim)) for axis, size in enumerate(shape)]
    return func(torch.empty(sizes, device="meta"), *args, **kwargs)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real)


def _result(node: Node, first: Any, *rest: Any) -> Any:
    """It runs none of the script's code."""
    is_plain = all(_is_number(each) or type(each) is torch.Size for each in rest)
    if node.kind == "BUILD_SLICE":
        return slice(first, *rest)
    if node.kind == "BINARY_SLICE" and type(first) is torch.Size:
        return first[slice(*rest)]
    if node.kind == "attribute":
        return inspect.getattr_static(first, node.value, None)
    if node.kind == "item" and type(first) in (torch.Size, tuple, list, dict):
        return first[rest[0]]
    if node.kind == "call" and is_plain and any(first is each for each in _FUNCTIONS):
        return first(*rest)
    if node.kind == "operator" and is_plain and _is_number(first):
        return _OPERATORS[node.value](first, *rest)
    raise LookupError
