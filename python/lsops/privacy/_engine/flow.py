"""Finds in the script's source whether what it has read from a batch can reach a running call.

Nothing follows a value through NumPy or Python. But a call can get it only from an expression that
holds the read, or from a name that such an expression has gone into. So a log is free whatever it
does, and so is a constant wherever it comes from.
"""

import ast
import contextlib
import functools
import itertools
import linecache
import re
import sys
import traceback
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch

from .._clipping import lines
from .._clipping.one_pass.axes import Lost

_LIBRARIES = {"torch", "lsops", "transformers", "accelerate", "lightning", "pytorch_lightning"}
_PASSING = "lsops.", "torch._tensor", "torch.overrides", "torch._dynamo"
_SCOPES = ast.FunctionDef, ast.Lambda, ast.Module
_GUARD = re.compile(r" 0$|None$|\bis(nan|inf|finite)\(")  # a loop tests these to leave work out
Site = tuple[CodeType, int, int]  # with an instruction's offset and line


def stack() -> dict[Site, FrameType]:
    """The script's running calls, innermost first."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    own = (frame for frame in frames if lines.package_of(frame) not in _LIBRARIES)
    return {(frame.f_code, frame.f_lasti, frame.f_lineno): frame for frame in own}


def is_script_s() -> bool:
    """Whether the script has called the running method of a tensor, and not a library."""
    names = (str(f.f_globals.get("__name__")) for f, _ in traceback.walk_stack(sys._getframe()))
    return next(n for n in names if not n.startswith(_PASSING)).split(".")[0] not in _LIBRARIES


class Search:
    """From reads to the running call. The calls that they all lie within play no part."""

    def __init__(self, reads: Mapping[tuple[Site, ...], Lost]) -> None:
        now = stack()
        ended = {site: lost for read, lost in reads.items() for site in read if site not in now}
        running = [site for site in now if not all(site in read for read in reads)]
        self._ended = {_node_at(site): lost for site, lost in ended.items()}
        self._running = {_node_at(site): now[site] for site in running}
        self._frames = {_scopes(node)[0]: frame for node, frame in self._running.items() if node}
        self._files = {code.co_filename for code, _, _ in (*ended, *running)}

    def reaching(self, operands: Collection[Any]) -> Lost | None:
        """A read that an operand may come from. With no source, any but a literal may."""
        is_blind = None in (*self._ended, *self._running)
        own = [getattr(each, "value", None) for each in _parts(next(iter(self._running), None))]
        written = [row[0] for row in lines.literals() if row] if is_blind else own
        if all(type(each) in (int, float) and each in written for each in operands):
            return None
        return next(iter(self._ended.values()), None) if is_blind else self._find([*self._running])

    def deciding(self) -> Lost | None:
        """A read on which a branch around the call depends."""
        choices = (n.body for each in self._running for n in _parts(each) if type(n) is ast.IfExp)
        return self._find([test for node in (*self._running, *choices) for test in _tests(node)])

    def _find(self, nodes: list[Any]) -> Lost | None:
        """A variable that now holds a marked tensor ends the search, as its tag speaks for it."""
        pairs = (pair for node in self._ended for pair in itertools.pairwise(_around(node)))
        # A loop around the read has got its item before that, as from a progress bar.
        seen = {up.iter for node, up in pairs if type(up) is ast.For and node in up.body}
        for node in (each for each in nodes if not _is_width(each)):
            if lost := next(filter(None, map(self._ended.get, _around(node))), None):
                return lost
            if node not in seen and not _is_settled(self._value(node)):
                seen.add(node)
                stored = (_parsed(f)[1].get(key, ()) for f in self._files for key in _keys(node))
                nodes += itertools.chain(_parts(node), *stored)
        return None

    def _value(self, node: Any) -> Any:
        if type(node) is ast.Subscript:
            owner, key = self._value(node.value), getattr(node.slice, "value", None)
            items = dict(enumerate(owner[:8])) if type(owner) in (list, tuple) else owner
            return items.get(key) if isinstance(items, dict) else None
        frame = self._frames.get(_scopes(node)[0]) if type(node) is ast.Name else None
        return frame and frame.f_locals.get(node.id, frame.f_globals.get(node.id))


def _is_settled(value: Any) -> bool:
    return isinstance(value, ModuleType) or (
        torch.is_tensor(value) and "lsops_trace" in vars(value)
    )


def _is_width(node: Any) -> bool:
    """Such as ``x.shape[-1]``, which is no count of rows."""
    is_shape = type(node) is ast.Subscript and getattr(node.value, "attr", "") == "shape"
    return is_shape and ast.unparse(node.slice).lstrip("-") in "123"


def _parts(node: Any) -> list[Any]:
    """Without the operators and contexts, which all trees share."""
    return [each for each in ast.iter_child_nodes(node) if each._fields] if node else []


def _around(node: Any) -> list[Any]:
    return [node, *_around(getattr(node, "parent", None))] if node else []


def _scopes(node: Any) -> list[Any]:
    return [each for each in _around(node) if isinstance(each, _SCOPES)]


def _tests(node: Any) -> Iterator[Any]:
    """Those that decide whether it runs."""
    for inner, outer in itertools.pairwise(_around(node)):
        if type(outer) in (ast.If, ast.IfExp, ast.While) and inner is not outer.test:
            parts = outer.test.values if type(outer.test) is ast.BoolOp else [outer.test]
            yield from (each for each in parts if not _GUARD.search(ast.unparse(each)))


@functools.lru_cache(maxsize=4096)
def _keys(node: Any) -> list[Any]:
    """What a variable, an attribute or a function's result is known by. The first is its own."""
    is_called = getattr(getattr(node, "parent", None), "func", None) is node
    if type(node) is ast.Attribute:
        return [node.attr + "()"] if is_called else [node.attr, node.attr + "()"]
    name = node.id if type(node) is ast.Name else node.arg if type(node) is ast.arg else "self"
    own = [] if name == "self" else [(scope, name) for scope in _scopes(node)]
    return own + [name + "()"] * is_called


def _last_name(node: Any) -> str:
    return ast.unparse(node).split(".")[-1]


@functools.lru_cache(maxsize=64)
def _parsed(file: str) -> tuple[list[Any], dict[Any, list[Any]]]:
    """A file's expressions and statements, outer ones first, and what goes into each key."""
    nodes: list[Any] = []
    with contextlib.suppress(SyntaxError):
        nodes += ast.walk(ast.parse("".join(linecache.getlines(file))))
    calls, stored = defaultdict[str, list[Any]](list), defaultdict[Any, list[Any]](list)
    shared: list[str] = []
    for node in nodes:
        for part in _parts(node):
            part.parent = node
        if type(node) is ast.Call:
            calls[_last_name(node.func)] += *node.args, *node.keywords
        shared += node.names if type(node) in (ast.Global, ast.Nonlocal) else ()

    def store(target: Any, *values: Any) -> None:
        for key in _keys(target)[: None if getattr(target, "id", "") in shared else 1]:
            stored[key] += *values, *_tests(target)
        if type(target) is ast.Attribute:  # a call of its owner may use it
            stored[_last_name(target.value) + "()"] += values
        if type(target) is ast.Subscript:
            store(target.value, *values, target.slice)
        for each in _parts(target) if type(target) in (ast.Tuple, ast.List, ast.Starred) else ():
            store(each, *values)

    for node in nodes:
        match node:
            case ast.Assign(targets, value):
                for target in targets:
                    store(target, value)
            case ast.AugAssign() | ast.AnnAssign() | ast.NamedExpr() if node.value:
                store(node.target, node.value)
            case ast.For() | ast.comprehension():
                store(node.target, node.iter)
            case ast.Expr(ast.Call(ast.Attribute(owner), args, keywords)):  # such as append
                store(owner, *args, *keywords)
            case ast.arg():
                store(node, *calls[getattr(_scopes(node)[0], "name", "")])
            case ast.Return() | ast.Yield():
                stored[getattr(_scopes(node)[0], "name", "") + "()"] += node, *_tests(node)
    return [node for node in nodes if isinstance(node, (ast.expr, ast.stmt))], stored


@functools.lru_cache(maxsize=4096)
def _node_at(site: Site) -> Any:
    """The expression that an instruction works out; before Python 3.11, its whole statement."""
    code, offset, line = site
    found: Any = None
    place: tuple[Any, ...] = line, line, None, None
    if sys.version_info >= (3, 11):
        place = next(itertools.islice(code.co_positions(), offset // 2, None))
    first, last, start, end = place
    for node in _parsed(code.co_filename)[0] if first and last else ():
        if start is None:
            is_around = node.lineno <= line <= node.end_lineno and isinstance(node, ast.stmt)
        else:
            is_around = (node.lineno, node.col_offset) <= (first, start)
            is_around &= (last, end) == (node.end_lineno, node.end_col_offset)
        found = node if is_around else found
    is_target = type(getattr(found, "ctx", None)) is ast.Store
    return found.parent if is_target else getattr(found, "test", getattr(found, "iter", found))
