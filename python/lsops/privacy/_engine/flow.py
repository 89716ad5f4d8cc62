"""Finds in the script's code whether a number, or a branch, comes from a read of the batch.

A round number or a weight on a whole loss looks like any constant, and a branch leaves no trace in
a tensor. It follows a function's own variables and no more, so that a log raises no false alarm.
"""

import collections
import dataclasses
import functools
import itertools
import numbers
import re
import sys
import traceback
from collections.abc import Hashable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np
import torch

from .._clipping import lines
from .._clipping.one_pass.axes import Lost
from . import branches, bytecode
from .bytecode import Node, script_frames
from .constants import is_odd

_PASSING = "lsops.", "torch._tensor", "torch.overrides", "torch._dynamo"
_ARITHMETIC = re.compile(
    "[ri]?(add|sub|mul|(true_?|floor_?)?div|pow|mod|clamp|clip|([gl][te]|eq)$)"
)
_FEEDS = "update", "append", "add", "extend", "step"
_SIZES = {"len", "size", "shape", "numel"}
_REASON = (
    "reads a statistic or a count over the whole batch out of torch, and line {} then uses it or "
    "branches on it; use each example's own values, as tensors, and test for no rows by any()"
)


class Branch(NamedTuple):
    """A call that a test of a read has led to. It is a fault unless that was only a guard."""

    code: CodeType
    node: Node
    test: Node
    lost: Lost


class Flow:
    """The reads of one batch, by the script's calls that they were made in."""

    def __init__(self) -> None:
        self._reads: dict[CodeType, dict[Node, tuple[Lost, bool]]] = {}
        self._looks: dict[CodeType, set[Node]] = {}

    def note_look(self) -> None:
        """At any read of the batch's values, or of a size that chance has given it."""
        for code, node in _running().items():
            self._looks.setdefault(code, set()).add(node)

    def skipping_line(self) -> str:
        """Within a later batch's step, the test that has kept this one from its own, if any."""
        return branches.skipping_line(self._looks, _running()) if self._looks else ""

    def note(self, name: str) -> None:
        """What a library reads, such as a distribution's check of its arguments, stays there."""
        stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        caller = next(f for f in stack if not str(f.f_globals.get("__name__")).startswith(_PASSING))
        if lines.package_of(caller) in bytecode.LIBRARIES:
            return
        lost = Lost(_REASON, name, line=lines.here())
        is_direct = True
        for code, node in _running().items():
            self._reads.setdefault(code, {})[node] = lost, is_direct
            is_direct &= code.co_name in ("<genexpr>", "<listcomp>")

    def fault(self, name: str, args: Any, kwargs: Any, size: int) -> Lost | None:
        """For a running call on so many rows. Neither a shape nor their number is a statistic."""
        if not self._reads:
            return None
        kind = numbers.Real if _ARITHMETIC.match(name.strip("_")) else (float, np.floating)
        given = [each for each in (*args, *kwargs.values()) if isinstance(each, kind)]
        given = [each for each in given if each not in (size, 1 / (size or 1))]
        has_odd = any(map(is_odd, given))
        for depth, frame in enumerate(script_frames() if given else ()):
            if frame.f_code in self._reads and (depth == 0 or has_odd):
                at = bytecode.running(frame)
                started = next((each for each in at.inputs if each.function), at)
                picks = [*branches.tests_of(at).keys() - branches.tests_of(started).keys()]
                nodes = [*at.inputs, *picks] if depth == 0 else at.inputs[:1]  # the function alone
                if lost := self._find(nodes, frame, has_odd):
                    return lost
        return None

    def branches_here(self) -> Iterator[Branch]:
        """Those that the running call is in."""
        for frame in script_frames() if self._reads else ():
            if frame.f_code in self._reads:
                at = bytecode.running(frame)
                for test in filter(branches.has_threshold, branches.all_tests_of(at)):
                    if lost := self._find([test], frame, has_odd=False):
                        yield Branch(frame.f_code, at, test, lost)

    def _find(self, nodes: list[Node], frame: FrameType, has_odd: bool) -> Lost | None:
        """A helper that reads may only log, so its result counts only if it is a float or array.

        So may an object, as in meter.update(loss.item()), which counts only for an odd number.
        """
        reads, at = self._reads[frame.f_code], bytecode.running(frame)
        fed = {_receiver(n): own[0] for n, own in reads.items() if has_odd and n is not at}
        for node, is_number in _numbers_behind(nodes, frame):
            lost, is_direct = reads.get(node, (None, False))
            lost = lost if is_direct or is_number else None
            if lost := lost or (fed.get(node.text) if fed and not _is_counted(node) else None):
                return dataclasses.replace(lost, reason=lost.reason.format(frame.f_lineno))
        return None


def chosen(found: Sequence[Branch]) -> Iterator[Lost]:
    """Within the call of ``backward``, the faults among a loss's branches."""
    training = _running() if found else {}
    return (b.lost for b in found if b.test in branches.choosing(b.node, training.get(b.code)))


def _numbers_behind(nodes: list[Node], frame: FrameType) -> Iterator[tuple[Node, bool]]:
    """What has gone into them outside torch, and whether by way of a float or an array."""
    names, at = collections.ChainMap(frame.f_locals, frame.f_globals), bytecode.running(frame)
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
            pending += ((each, is_number) for each in (*node.inputs, *_choosers(node, at)))


def _choosers(node: Node, at: Node) -> Iterator[Node]:
    """The tests that have given a number this value and not another, on the way to its use."""
    if node.kind == "choice":
        tests = [test for each in node.inputs for test in branches.tests_of(each)]
    else:
        is_store = node.kind.lower().startswith("store")
        tests = [*filter(branches.has_threshold, branches.all_tests_of(node))] if is_store else []
    return (test for test in tests if test not in branches.all_tests_of(at))


def site() -> Node | None:
    """The script's running call."""
    return next(map(bytecode.running, script_frames()), None)


def may_be_size(number: float) -> bool:
    """Whether the running call's number may be worked out from a shape, and not a setting.

    A size that comes from another function is whole, and its reciprocal is mostly odd.
    """
    for frame in itertools.islice(script_frames(), 1):
        parts = [node for node, _ in _numbers_behind(bytecode.running(frame).inputs, frame)]
        if branches.names_in(parts) & _SIZES:
            return True
        given = [node.value for node in parts if node.kind == "constant"]
        given += map(frame.f_globals.get, filter(str.isupper, branches.names_in(parts)))
        if any(type(each) in (int, float) and each == number for each in given):
            return False
    return is_odd(number) or number % 1 == 0


def _running() -> dict[CodeType, Node]:
    return {frame.f_code: bytecode.running(frame) for frame in script_frames()}


def _holds_numbers(value: Any) -> bool:
    value = value[0] if type(value) in (list, tuple) and value else value
    return isinstance(value, (numbers.Number, np.ndarray, np.generic))


def _is_torch_s(value: Any) -> bool:
    is_module = type(value) is type(torch) and value.__name__.startswith("torch")
    return is_module or isinstance(value, (torch.Tensor, torch.nn.Module))


def _is_size(node: Node) -> bool:
    """Of an array, whose rows are the batch's unless they were picked."""
    return (node.kind, node.value) == ("attribute", "shape") and node.inputs[0].kind == "variable"


def _is_counted(node: Node) -> bool:
    """As a history is for its length, or a progress bar for its items."""
    user = node.user
    return user is not None and (user.kind == "GET_ITER" or user.root in ("len", "enumerate"))


@functools.lru_cache(maxsize=4096)
def _receiver(node: Node) -> Hashable:
    """The object that its statement feeds, unless that is a whole trainer or module."""
    while node.user is not None and node.user.kind != "POP_TOP":
        node = node.user
    is_fed = node.callee in _FEEDS and node.inputs[0].kind == "attribute"
    receiver = node.inputs[0].inputs[0] if is_fed else None
    return receiver.text if receiver and receiver.value != "self" else None
