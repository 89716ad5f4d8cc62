"""Finds in the script's source whether a number, or a branch, comes from a read of the batch.

A round number or a weight on a whole loss looks like any constant, and a branch leaves no trace in
a tensor. It follows a function's own variables and no more, so that a log raises no false alarm.
"""

import ast
import collections
import functools
import itertools
import linecache
import math
import numbers
import re
import sys
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch

from .._clipping import lines
from .._clipping.one_pass.axes import Lost
from .._clipping.one_pass.owned.uses import nodes_in

_LIBRARIES = {"torch", "lsops", "transformers", "accelerate", "lightning", "pytorch_lightning"}
_PASSING = "lsops.", "torch._tensor", "torch.overrides", "torch._dynamo"
_SCOPES = ast.FunctionDef, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp
_ARITHMETIC = re.compile(
    "[ri]?(add|sub|mul|(true_?|floor_?)?div|pow|mod|clamp|clip|([gl][te]|eq)$)"
)
_FEEDS = "update", "append", "add", "extend", "step"
# A branch counts if it has a threshold. A loop tests for nothing to leave out work that adds none.
_THRESHOLD = re.compile(r" [<>]=? ")
_FOR_NOTHING = re.compile(r"> (0|0\.0|\S+e-\d+)$|>= 1$|^0(\.0)? < |\b(any|all)\(")
_GIVES_UP = re.compile(r"\b(raise|break|continue|assert)\b|exit\(")
_DECIDES = re.compile(r"\b(continue|return( None)?)$|(step|backward)\(", re.MULTILINE)
_REASON = (
    "reads a statistic or a count over the whole batch out of torch, and line {} then uses it or "
    "branches on it; use each example's own values, as tensors, and test for no rows by any()"
)


class Flow:
    """The reads of one batch, by the script's calls that they were made in."""

    def __init__(self) -> None:
        self._reads: dict[CodeType, dict[Any, tuple[Lost, bool]]] = {}

    def note(self, name: str) -> None:
        """What a library reads, such as a distribution's check of its arguments, stays there."""
        stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        caller = next(f for f in stack if not str(f.f_globals.get("__name__")).startswith(_PASSING))
        if lines.package_of(caller) in _LIBRARIES:
            return
        lost = Lost(_REASON, name, line=lines.here())
        for depth, frame in enumerate(_frames()):
            if (node := _node_of(frame)) is not None:
                self._reads.setdefault(frame.f_code, {})[node] = lost, depth == 0

    def fault(self, name: str, args: Any, kwargs: Any, size: int) -> Lost | None:
        """For a running call on so many rows. Neither a shape nor their number is a statistic."""
        if not self._reads:
            return None
        kind = numbers.Real if _ARITHMETIC.match(name.strip("_")) else (float, np.floating)
        given = [each for each in (*args, *kwargs.values()) if isinstance(each, kind)]
        given = [each for each in given if each not in (size, 1 / (size or 1))]
        has_odd = any(map(is_odd, given))
        for depth, frame in enumerate(_frames()):
            if frame.f_code in self._reads and (node := _node_of(frame)) is not None:
                parts = _parts(node)[: None if depth == 0 else has_odd] if given else []
                nodes = parts + _tests(node)
                if nodes and (lost := self._find(nodes, frame, node, has_odd)):
                    reason = lost.reason.format(frame.f_lineno)
                    return Lost(reason, lost.function, line=lost.line)
        return None

    def _find(self, nodes: list[Any], frame: FrameType, running: Any, has_odd: bool) -> Lost | None:
        """A helper that reads may only log, so its result counts only if it is a float or array.

        So may an object, as in meter.update(loss.item()), which counts only for an odd number.
        """
        reads, seen = self._reads[frame.f_code], {running}
        names = collections.ChainMap(frame.f_locals, frame.f_globals)
        fed = {_receiver(n): own[0] for n, own in reads.items() if has_odd and n is not running}
        pending = [(node, False) for node in nodes]
        for node, is_number in pending:
            if node in seen or _is_size(node):
                continue
            lost, is_direct = reads.get(node, (None, False))
            if lost and (is_direct or is_number):
                return lost
            if fed and _text(node) in fed and not _is_only_counted(node):
                return fed[_text(node)]
            seen.add(node)
            if type(node) is ast.Name and _holds_numbers(names.get(node.id)):
                pending += ((each, type(names[node.id]) is not int) for each in _sources(node))
            elif type(node) is ast.Call and _is_torch_s(names.get(_root(node))):
                pending.append((node.func, False))  # its arguments go into a tensor
            else:
                pending += ((each, is_number) for each in _parts(node))
        return None


def deciding_line() -> str:
    """The running line, if a test of what it reads decides whether the batch gets a step."""
    nodes = map(_node_of, itertools.islice(_frames(), 2))  # the test may be in a helper
    return lines.here() if any(node and _decides(node) for node in nodes) else ""


@functools.lru_cache(maxsize=4096)
def _decides(read: Any) -> bool:
    branches = (each for each in ast.walk(_around(read)[-1]) if type(each) is ast.If)
    pending = [each.test for each in branches if _DECIDES.search(_text(each))]
    for node in pending:
        inner = _sources(node) if type(node) is ast.Name else _parts(node)
        pending += (each for each in inner if each not in pending)
    return read in pending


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


def _is_size(node: Any) -> bool:
    """Of an array, whose rows are the batch's unless they were picked."""
    return getattr(node, "attr", "") == "shape" and type(node.value) is ast.Name


def _is_only_counted(node: Any) -> bool:
    """As a history is for its length, or a progress bar for its items."""
    return type(node.parent) is ast.For or _root(node.parent) in ("len", "enumerate")


def _root(node: Any) -> str:
    inner = getattr(node, "func", None) or getattr(node, "value", None)
    return _root(inner) if isinstance(inner, ast.AST) else getattr(node, "id", "")


@functools.lru_cache(maxsize=4096)
def _parts(node: Any) -> list[Any]:
    return [each for each in ast.iter_child_nodes(node) if hasattr(each, "lineno") or each._fields]


def _around(node: Any) -> list[Any]:
    """The node and those that hold it, up to its function."""
    is_last = isinstance(node, _SCOPES) or not hasattr(node, "parent")
    return [node] if is_last else [node, *_around(node.parent)]


@functools.lru_cache(maxsize=4096)
def _text(node: Any) -> str:
    return ast.unparse(node)


@functools.lru_cache(maxsize=4096)
def _receiver(node: Any) -> str:
    """The object that its statement feeds, unless that is a whole trainer or module."""
    call = next((each.value for each in _around(node) if type(each) is ast.Expr), None)
    method: Any = getattr(call, "func", None)
    return _text(method.value).removesuffix("self") if getattr(method, "attr", "") in _FEEDS else ""


@functools.lru_cache(maxsize=4096)
def _tests(node: Any) -> list[Any]:
    """Those that decide whether it runs, unless the other way gives up the batch."""
    found: list[Any] = []
    for inner, outer in itertools.pairwise(_around(node)):
        if type(outer) in (ast.If, ast.IfExp) and inner is not outer.test:
            ways = (outer.body, outer.orelse) if type(outer) is ast.If else ()
            others = (each for way in ways if inner not in way for each in way)
            if not any(_GIVES_UP.search(_text(each)) for each in others):
                found += outer.test.values if type(outer.test) is ast.BoolOp else [outer.test]
    return [t for t in found if _THRESHOLD.search(_text(t)) and not _FOR_NOTHING.search(_text(t))]


@functools.lru_cache(maxsize=4096)
def _sources(name: Any) -> list[Any]:
    """What has gone into a variable above this use, since it was last set for sure."""
    found: list[Any] = []
    around = _around(name)
    stores = (each for each in ast.walk(around[-1]) if type(getattr(each, "ctx", 0)) is ast.Store)
    own: Any = (s for s in stores if _root(s) == name.id and _around(s)[-1] is around[-1])
    for target in sorted(own, key=lambda each: (each.lineno, each.col_offset)):
        setter = next(each for each in _around(target)[1:] if type(each) is not ast.Tuple)
        value = getattr(setter, "value", None) or getattr(setter, "iter", None)
        if type(setter) is ast.Assign and type(target.parent) is ast.Tuple:
            value = dict(zip(target.parent.elts, getattr(value, "elts", ()), strict=False)).get(
                target
            )
        is_before = setter not in around and target.lineno <= name.lineno
        if value and (is_before or (type(setter) is not ast.Assign and setter in around)):
            is_whole = type(setter) is ast.Assign and type(target) is ast.Name
            found = [] if is_whole and setter.parent in around else found
            found += value, *_parts(target)[1:], *_tests(setter)
    return found


def _node_of(frame: FrameType) -> Any:
    return _node_at(frame.f_code.co_filename, frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=4096)
def _node_at(file: str, code: CodeType, offset: int) -> Any:
    """The expression that an instruction works out, if there is a source with columns."""
    if sys.version_info < (3, 11):
        return None
    linecache.checkcache(file)
    first, last, start, end = next(itertools.islice(code.co_positions(), offset // 2, None))
    found = None
    for node in nodes_in("".join(linecache.getlines(file))):
        is_same = (node.end_lineno, node.end_col_offset) == (last, end)
        if is_same and start is not None and (node.lineno, node.col_offset) <= (first, start):
            found = node
    return getattr(found, "test", found)
