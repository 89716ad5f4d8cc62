"""Finds in a model's source what it does with a count that it has just read from the batch.

No number can report its own uses: ``len`` drops a subclass, and ``1.0 / n`` never asks it. Each
use that is not known here is ``OTHER``, and so is a read whose source cannot be found.
"""

import ast
import enum
import functools
import itertools
import linecache
import sys
import traceback
from collections.abc import Iterator
from types import CodeType
from typing import Any

from ... import lines

Use = enum.Enum("Use", "LIBRARY SHAPE EMPTINESS BREAK LOOP PACKING OTHER")
Place = tuple[int, int] | None  # of the count in a tuple, and that's length

_NAMES = "torch lsops transformers peft torch_geometric bitsandbytes flash_attn einops"
_LIBRARIES = set(_NAMES.split())
_PASSING = {"__torch_function__", "handle_torch_function", "__len__", "__iter__"}
_READERS = {"len", "size", "shape", "numel", "item", "tolist", "unbind", "num_nodes", "num_edges"}
_FILLED = {"zeros", "ones", "empty", "full", "rand", "randn", "arange"}
_SHAPED = {"view", "reshape", "expand", "broadcast_to", "repeat", "unflatten", "split", "degree"}
_SIZES = {"size", "shape", "dim_size", "num_nodes", "minlength", "output_size"}
_EMPTINESS = {(ast.Eq, 0), (ast.NotEq, 0), (ast.Gt, 0), (ast.LtE, 0), (ast.Lt, 1), (ast.GtE, 1)}
_MIRRORED: dict[type, type] = {ast.Lt: ast.Gt, ast.Gt: ast.Lt, ast.LtE: ast.GtE, ast.GtE: ast.LtE}


def of_read(place: Place = None, are_counts: bool = True) -> frozenset[Use]:
    """For the torch function that is running. A check is left to experiments, as ``LIBRARY`` is.

    Args:
        are_counts: If not, it gives a list of which only the length is a count.
    """
    stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    outer = itertools.dropwhile(lambda frame: frame.f_code.co_name not in _PASSING, stack)
    for depth, frame in enumerate(f for f in outer if f.f_code.co_name not in _PASSING):
        if lines.package_of(frame) not in _LIBRARIES:
            where = frame.f_code, frame.f_lasti, frame.f_lineno
            return _at(frame.f_code.co_filename, *where, depth > 0, place, are_counts)
    return frozenset({Use.LIBRARY})


@functools.lru_cache(maxsize=4096)
def _at(
    file: str, code: CodeType, offset: int, line: int, is_inner: bool, place: Place, counts: bool
) -> frozenset[Use]:
    nodes = _nodes_in("".join(linecache.getlines(file)))
    on_line = [each for each in nodes if each.lineno <= line <= each.end_lineno]
    if sys.version_info >= (3, 11):
        place_in_file = next(itertools.islice(code.co_positions(), offset // 2, None))
        found = [each for each in on_line if _is_at(each, *place_in_file)]
    else:
        found = [each for each in on_line if _name(each) in _READERS and not _is_called(each)]
    is_inner = is_inner and not any(_name(each) in ("num_nodes", "num_edges") for each in found)
    if is_inner or any(map(_is_check, on_line)):
        return frozenset({Use.LIBRARY})
    if any(map(_decides_break, on_line)):
        return frozenset({Use.BREAK})
    if not (found or counts):  # Python iterates over a tensor
        found = [each for each in on_line if isinstance(each, ast.For) and each.lineno == line]
    uses = (_Flow(counts).of(each.iter if type(each) is ast.For else each, place) for each in found)
    return frozenset(itertools.chain(*uses) if found else {Use.OTHER})


@functools.lru_cache(maxsize=16)
def _nodes_in(source: str) -> list[Any]:
    """All that have a position, each with its ``parent``."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:
        return []
    for node in nodes:
        for child in ast.iter_child_nodes(node):
            child.parent = node  # type: ignore[attr-defined]
    return [node for node in nodes if hasattr(node, "lineno")]


def _is_at(node: Any, first: Any, last: Any, start: Any, end: Any) -> bool:
    """In a chain over several lines, Python starts a method's position at its name."""
    is_same = (node.end_lineno, node.end_col_offset) == (last, end)
    is_same &= node.lineno != first or node.col_offset == start
    return is_same and type(node) in (ast.Call, ast.Attribute, ast.For)


def _name(node: Any) -> str:
    node = getattr(node, "func", node)
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


def _is_called(node: Any) -> bool:
    return type(node) is ast.Name or getattr(node.parent, "func", None) is node


def _is_check(node: Any) -> bool:
    guard = node.parent
    if type(guard) is ast.If and guard.test is node:
        return type(guard.body[0]) is ast.Raise
    return type(node) in (ast.Assert, ast.Raise)


def _decides_break(node: Any) -> bool:
    """Such a test skips later work too, and not only that on the rows that it has counted."""
    guard = node.parent
    is_test = type(guard) is ast.If and guard.test is node
    return is_test and ast.Break in map(type, (*guard.body, *guard.orelse))


def _literal(node: Any) -> Any:
    """A number or a slice of numbers. None for anything else."""
    try:
        if type(node) is ast.Slice:
            return slice(*(e and ast.literal_eval(e) for e in (node.lower, node.upper, node.step)))
        return value if type(value := ast.literal_eval(node)) is int else None
    except (ValueError, TypeError):
        return None


class _Flow:
    """Follows a value through expressions and local names, and into its file's functions."""

    def __init__(self, are_counts: bool) -> None:
        self._are_counts, self._seen = are_counts, set[Any]()

    def of(self, node: Any, place: Place, is_exact: bool = True) -> Iterator[Use]:
        if (node, place, is_exact) in self._seen or any(map(_is_check, _around(node))):
            return
        self._seen.add((node, place, is_exact))
        parent, emptiness = node.parent, Use.EMPTINESS if is_exact else Use.OTHER
        emptiness = Use.BREAK if any(map(_decides_break, _around(node))) else emptiness
        callee = _name(getattr(parent, "parent", None))  # if it is given by a keyword
        match parent:
            case ast.Expr():
                pass
            case ast.Assign() | ast.AnnAssign() | ast.NamedExpr():
                for target in getattr(parent, "targets", None) or [parent.target]:  # type: ignore[union-attr]
                    yield from self._stored(target, place, is_exact)
                if type(parent) is ast.NamedExpr:
                    yield from self.of(parent, place, is_exact)
            case ast.For() if not self._are_counts:
                yield Use.LOOP
            case ast.Call() if _name(parent) in ("int", "list", "tuple", "Size"):
                yield from self.of(parent, place, is_exact)
            case ast.Call() if _name(parent) in ("print", "debug", "info", "warning"):
                pass
            case ast.FormattedValue() | ast.JoinedStr():
                yield from self.of(parent, None, False)
            case ast.Call(_, args) if node in args and (own := _parameter(parent, node)):
                yield from self._stored(own, place, is_exact)
            case _ if not self._are_counts:
                yield Use.OTHER
            case ast.For() | ast.comprehension() if parent.iter is node:
                yield from self._stored(parent.target, place, is_exact)
            case ast.If() | ast.While() | ast.comprehension() | ast.UnaryOp(op=ast.Not()):
                yield emptiness
            case ast.IfExp() if parent.test is node:
                yield emptiness
            case ast.BoolOp():
                yield emptiness
                yield from self.of(parent, place, is_exact)
            case ast.Compare(left, [op], [right]):
                kind = type(op) if left is node else _MIRRORED.get(type(op), type(op))
                number = _literal(right if left is node else left)
                yield emptiness if (kind, number) in _EMPTINESS else Use.OTHER
            case ast.Subscript(value, index) if value is node:
                own, key = (
                    [k == place[0] for k in range(place[1])] if place else [],
                    _literal(index),
                )
                if (
                    not own
                    or key is None
                    or True in (own[key] if type(key) is slice else [own[key]])
                ):
                    yield from self.of(parent, None, is_exact)
            case ast.Tuple(items) | ast.List(items):
                is_flat = place is None and ast.Starred not in map(type, items)
                inner = (items.index(node), len(items)) if is_flat else None
                yield from self.of(parent, inner, is_exact)
            case ast.Starred() | ast.BinOp(op=ast.Add() | ast.Mult()):
                yield from self.of(parent, None, False)
            case ast.keyword(name) if name in _SIZES or callee in ("rearrange", "repeat"):
                yield Use.SHAPE
            case ast.keyword("lengths") if callee == "pack_padded_sequence":
                yield Use.PACKING
            case ast.Call(_, args) if node in args:
                yield from self._given(parent, args.index(node), place, is_exact)
            case _:
                yield Use.OTHER

    def _given(self, call: Any, position: int, place: Place, is_exact: bool) -> Iterator[Use]:
        name, is_iterated = _name(call), getattr(call.parent, "iter", None) is call
        is_function = _name(getattr(call.func, "value", call.func)) in ("torch", name)
        if name in ("enumerate", "zip") and is_iterated:
            inner = (position, len(call.args)) if name == "zip" else (1, 2)
            yield from self.of(call, None if place else inner, is_exact)
        elif name == "arange" and any(type(each.parent) is ast.Compare for each in _copies(call)):
            yield Use.OTHER  # as for a capacity
        elif name in ("tensor", "new_tensor") and _ends_offsets(call):
            yield Use.SHAPE
        elif name.removeprefix("new_") in _FILLED:
            yield Use.OTHER if position and name.endswith("full") else Use.SHAPE
        elif name in _SHAPED and (position or not is_function):
            yield Use.SHAPE
        elif (name, position) == ("pack_padded_sequence", 1):
            yield Use.PACKING
        elif not (name == "len" and place):
            yield Use.OTHER

    def _stored(self, target: Any, place: Place, is_exact: bool) -> Iterator[Use]:
        if type(target) in (ast.Tuple, ast.List):
            items = target.elts
            if place and ast.Starred not in map(type, items) and len(items) == place[1]:
                items = [items[place[0]]]
            elif place and place[0] == 0 and len(items) <= place[1]:
                items = items[:1]
            for item in items:
                own = item.value if type(item) is ast.Starred else item
                yield from self._stored(own, None, is_exact)
        elif type(target) in (ast.Name, ast.arg):
            for each in _namesakes(target):
                if type(each.ctx) is ast.Load:
                    yield from self.of(each, place, is_exact)
                elif type(each.parent) is ast.AugAssign:
                    yield Use.OTHER
        else:
            yield Use.OTHER


def _around(node: Any) -> Iterator[Any]:
    while hasattr(node, "parent"):
        yield node
        node = node.parent


def _namesakes(name: Any) -> list[Any]:
    """In its function, or in the whole file if the name may be seen outside that."""
    outer = [each.parent for each in _around(name)]
    scope = next((each for each in outer if type(each) in (ast.FunctionDef, ast.Lambda)), outer[-1])
    if any(type(each) in (ast.Global, ast.Nonlocal) for each in ast.walk(scope)):
        scope = outer[-1]
    text = _name(name) or name.arg
    return [each for each in ast.walk(scope) if type(each) is ast.Name and each.id == text]


def _parameter(call: Any, argument: Any) -> Any:
    """The name that an argument gets, in a plain function of the same file."""
    module = [*_around(call)][-1].parent
    found = [each for each in module.body if getattr(each, "name", "") == _name(call)]
    if type(call.func) is not ast.Name or ast.Starred in map(type, call.args) or len(found) != 1:
        return None
    is_plain = type(found[0]) is ast.FunctionDef and not found[0].decorator_list
    names = [*found[0].args.posonlyargs, *found[0].args.args] if is_plain else []
    return dict(zip(call.args, names, strict=False)).get(argument)


def _ends_offsets(node: Any) -> bool:
    """As in ``offsets.diff(append=end)``, whose result the tracker checks by its values."""
    call = node.parent.parent
    return _name(call) == "diff" or (_name(call) == "cat" and _name(call.parent) == "diff")


def _copies(node: Any) -> list[Any]:
    targets = node.parent.targets if type(node.parent) is ast.Assign else ()
    return [node, *(each for t in targets if type(t) is ast.Name for each in _namesakes(t))]
