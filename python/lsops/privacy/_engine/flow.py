"""Finds in the script's code whether a number, or a branch, comes from a read of the batch.

A round number or a weight on a whole loss looks like any constant, and a branch leaves no trace in
a tensor. It follows a function's own variables and no more, so that a log raises no false alarm.
"""

import collections
import functools
import itertools
import math
import numbers
import re
import sys
import traceback
from collections.abc import Hashable, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch

from .._clipping import lines
from .._clipping.one_pass.axes import Lost
from . import bytecode
from .bytecode import Node

_LIBRARIES = {"torch", "lsops", "transformers", "accelerate", "lightning", "pytorch_lightning"}
_PASSING = "lsops.", "torch._tensor", "torch.overrides", "torch._dynamo"
_ARITHMETIC = re.compile(
    "[ri]?(add|sub|mul|(true_?|floor_?)?div|pow|mod|clamp|clip|([gl][te]|eq)$)"
)
_FEEDS = "update", "append", "add", "extend", "step"
_COUNTS = {"sum", "count_nonzero", "numel", "len"}
_SIZES = {"len", "size", "shape", "numel"}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
_REASON = (
    "reads a statistic or a count over the whole batch out of torch, and line {} then uses it or "
    "branches on it; use each example's own values, as tensors, and test for no rows by any()"
)


class Flow:
    """The reads of one batch, by the script's calls that they were made in."""

    def __init__(self) -> None:
        self._reads: dict[CodeType, dict[Node, tuple[Lost, bool]]] = {}

    def note(self, name: str) -> None:
        """What a library reads, such as a distribution's check of its arguments, stays there."""
        stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        caller = next(f for f in stack if not str(f.f_globals.get("__name__")).startswith(_PASSING))
        if lines.package_of(caller) in _LIBRARIES:
            return
        lost = Lost(_REASON, name, line=lines.here())
        for depth, frame in enumerate(_frames()):
            self._reads.setdefault(frame.f_code, {})[bytecode.running(frame)] = lost, depth == 0

    def fault(self, name: str, args: Any, kwargs: Any, size: int) -> Lost | None:
        """For a running call on so many rows. Neither a shape nor their number is a statistic."""
        if not self._reads:
            return None
        kind = numbers.Real if _ARITHMETIC.match(name.strip("_")) else (float, np.floating)
        given = [each for each in (*args, *kwargs.values()) if isinstance(each, kind)]
        given = [each for each in given if each not in (size, 1 / (size or 1))]
        has_odd = any(map(is_odd, given))
        for depth, frame in enumerate(_frames()):
            if frame.f_code in self._reads:
                node = bytecode.running(frame)
                parts = node.inputs[: None if depth == 0 else has_odd] if given else []
                nodes = parts + (_choosers(node) if parts else _thresholds(node))
                if nodes and (lost := self._find(nodes, frame, node, has_odd)):
                    reason = lost.reason.format(frame.f_lineno)
                    return Lost(reason, lost.function, line=lost.line)
        return None

    def _find(self, nodes: list[Node], frame: FrameType, at: Node, has_odd: bool) -> Lost | None:
        """A helper that reads may only log, so its result counts only if it is a float or array.

        So may an object, as in meter.update(loss.item()), which counts only for an odd number.
        """
        reads = self._reads[frame.f_code]
        fed = {_receiver(n): own[0] for n, own in reads.items() if has_odd and n is not at}
        for node, is_number in _numbers_behind(nodes, frame, at):
            lost, is_direct = reads.get(node, (None, False))
            if lost and (is_direct or is_number):
                return lost
            if fed and _text(node) in fed and not _is_only_counted(node):
                return fed[_text(node)]
        return None


def _numbers_behind(nodes: list[Node], frame: FrameType, at: Node) -> Iterator[tuple[Node, bool]]:
    """What has gone into them outside torch, and whether by way of a float or an array."""
    names = collections.ChainMap(frame.f_locals, frame.f_globals)
    pending, seen = [(node, False) for node in nodes], {at}
    for node, is_number in pending:
        if node in seen:
            continue
        yield node, is_number
        seen.add(node)
        if node.kind == "variable" and _holds_numbers(names.get(node.value)):
            pending += ((each, type(names[node.value]) is not int) for each in node.sources)
        elif node.kind == "call" and _is_torch_s(names.get(node.root or "")):
            pending.append((node.inputs[0], False))  # its arguments go into a tensor
        elif not _is_size(node):
            pending += ((each, is_number) for each in node.inputs + _choosers(node))


def site() -> Node | None:
    """The script's running call."""
    return next(map(bytecode.running, _frames()), None)


def may_be_size(number: float) -> bool:
    """Whether the running call's number may be worked out from a shape, and not a setting.

    A size that comes from another function is whole, and its reciprocal is mostly odd.
    """
    for frame in itertools.islice(_frames(), 1):
        at = bytecode.running(frame)
        if _names(node for node, _ in _numbers_behind(at.inputs, frame, at)) & _SIZES:
            return True
    return (is_odd(number) or number % 1 == 0) and not is_written(number)


def is_written(*values: Any) -> bool:
    """Whether the running script has these numbers as a constant, or one's root or reciprocal."""
    literals = _literals()
    if len(values) > 2:  # Python keeps a list of so many in one piece
        rows = (each for each in literals if len(each) == len(values))
        return any(all(map(_is_near, values, each)) for each in rows)
    scalars = [each[0] for each in literals if len(each) == 1]
    forms = [[v, *((1 / v, v * v, 1 / v / v) if is_odd(v) else ())] for v in values]
    return all(any(_is_near(form, each) for form in own for each in scalars) for own in forms)


def _literals() -> list[tuple[float, ...]]:
    """The numbers and rows of numbers in the script's running code, and its global constants."""
    frames = [frame for frame in _frames() if "-packages" not in frame.f_code.co_filename]
    codes = [bytecode.running(frame).function for frame in frames]
    found = [node.value for code in codes for node in code if node.kind == "constant"]
    stored = {node.value for code in codes for node in code if node.kind == "store"}
    for frame in frames:  # a notebook runs each statement by itself
        found += map(frame.f_globals.get, {*filter(str.isupper, frame.f_code.co_names)} - stored)
    rows = (each if type(each) is tuple else (each,) for each in found)
    return [row for row in rows if all(type(each) in (int, float) for each in row)]


def _is_near(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=4e-7)


def deciding_line() -> str:
    """The running line, if a test of what it reads decides whether the batch gets a step."""
    frames = itertools.islice(_frames(), 2)  # the test may be in a helper
    return lines.here() if any(_decides(bytecode.running(frame)) for frame in frames) else ""


@functools.lru_cache(maxsize=4096)
def _decides(read: Node) -> bool:
    tests = (each for each in read.function if each.decides and read in each.behind(True))
    steps = [n for n in read.function if n.kind == "attribute" and n.value in ("step", "backward")]
    return any(test.skips or any(test in each.tests for each in steps) for test in tests)


def is_odd(number: Any) -> bool:
    """Whether it has more digits than a script's constants do."""
    if not (isinstance(number, float) and 1e-100 < abs(number) < 1e100):
        return False
    return not math.isclose(float(f"{number:.4g}"), number, rel_tol=2e-7)


def _frames() -> Iterator[FrameType]:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return (frame for frame in frames if lines.package_of(frame) not in _LIBRARIES)


def _holds_numbers(value: Any) -> bool:
    value = value[0] if type(value) in (list, tuple) and value else value
    return isinstance(value, (numbers.Number, np.ndarray, np.generic))


def _is_torch_s(value: Any) -> bool:
    is_module = type(value) is type(torch) and value.__name__.startswith("torch")
    return is_module or isinstance(value, (torch.Tensor, torch.nn.Module))


def _is_size(node: Node) -> bool:
    """Of an array, whose rows are the batch's unless they were picked."""
    return (node.kind, node.value) == ("attribute", "shape") and node.inputs[0].kind == "variable"


def _is_only_counted(node: Node) -> bool:
    """As a history is for its length, or a progress bar for its items."""
    user = node.user
    return user is not None and (user.kind == "GET_ITER" or user.root in ("len", "enumerate"))


def _names(nodes: Iterable[Node]) -> set[str]:
    return {each.value for each in nodes if each.kind in ("attribute", "variable")}


@functools.lru_cache(maxsize=4096)
def _text(node: Node) -> Hashable:
    return node.kind, repr(node.value), *map(_text, node.inputs)


@functools.lru_cache(maxsize=4096)
def _receiver(node: Node) -> Hashable:
    """The object that its statement feeds, unless that is a whole trainer or module."""
    while node.user is not None and node.user.kind != "POP_TOP":
        node = node.user
    method = node.inputs[0] if node.kind == "call" and node.inputs else node
    is_fed = method.kind == "attribute" and method.value in _FEEDS
    return _text(method.inputs[0]) if is_fed and method.inputs[0].value != "self" else None


def _choosers(node: Node) -> list[Node]:
    """The tests that give it one value or another. Python may copy it into each of their ways."""
    if node.kind != "choice":
        started = next((each for each in node.inputs if each.function), node)
        return _thresholds(node) + [test for test in node.tests if test not in started.tests]
    while (user := node.user) is not None and user.kind == "choice":
        node = user
    tests = (test for each in node.behind(False) for test in each.tests)
    return [test for test in tests if user not in test.decides]


@functools.lru_cache(maxsize=4096)
def _thresholds(node: Node) -> list[Node]:
    """Among the tests that decide whether it runs. The others leave out work that adds nothing."""
    found = list(node.tests)
    for test in found:
        found += (each for each in test.tests if each not in found)
    return [
        test
        for test in found
        if any(map(_is_threshold, test.behind(False)))
        and _names(test.behind(False)).isdisjoint(("any", "all"))
    ]


def _is_threshold(node: Node) -> bool:
    if node.kind != "COMPARE_OP" or node.value not in _MIRRORED:
        return False
    is_mirrored = node.inputs[0].kind == "constant"
    sign, end = _MIRRORED[node.value] if is_mirrored else node.value, node.inputs[is_mirrored - 1]
    if end.kind != "constant" or not isinstance(end.value, (int, float)):
        return True
    is_for_nothing = 0 <= end.value < 1e-4 if sign in (">", "<=") else end.value == 1
    return not is_for_nothing or (sign[0] == "<" and _COUNTS.isdisjoint(_names(node.behind(True))))
