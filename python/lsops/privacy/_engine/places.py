"""Where the script keeps a value that it has read: in globals, attributes, items and histories.

The code shows where the value will go, and the running frame shows which objects those are.
"""

import collections
import functools
import inspect
from collections.abc import Hashable, Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any

from . import bytecode, origins
from .bytecode import Node, closure

Names = Mapping[str, Any]
_FEEDS = "update", "append", "add", "extend", "step"
_NUMERIC = {"int", "float", "abs", "round", "min", "max", "sum", "sorted", "math", "np", "numpy"}
_APART = "BUILD_TUPLE", "BUILD_MAP", "BUILD_CONST_KEY_MAP"


def value_of(node: Node, names: Names) -> Any:
    """For a chain of attributes and items, or else None. It runs none of the script's code."""
    if node.kind in ("constant", "variable"):
        return node.value if node.kind == "constant" else names.get(node.value)
    if node.kind == "attribute":
        return inspect.getattr_static(value_of(node.inputs[0], names), node.value, None)
    table, key = (value_of(each, names) for each in node.inputs) if node.kind == "item" else (0, 0)
    return dict.get(table, key) if isinstance(table, dict) and type(key) in (int, str) else None


def of(node: Node, code: CodeType, names: Names) -> Hashable:
    """For a load or a store. None for a function's own variable, and for what is worked out."""
    if node.kind in ("variable", "store"):
        is_own = node.value in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
        return None if is_own else node.value
    if node.kind in ("attribute", "STORE_ATTR"):
        owner = value_of(node.inputs[-1], names)
        return None if owner is None else (id(owner), type(owner).__name__, node.value)
    return node.slot  # a dict may not last, so it is known by its spelling


def as_fed(node: Node, names: Names) -> Hashable:
    """Not a history for its length, a meter for its count, a dict for a key, or a trainer."""
    user = node.user or Node("")
    is_counted = user.kind == "GET_ITER" or user.root in ("len", "enumerate")
    is_part = _is_named(user) and (user.kind == "item" or type(value_of(user, names)) is int)
    return None if is_counted or is_part or user.value in _FEEDS else _fed(node, names)


def _fed(node: Node, names: Names) -> Hashable:
    return "fed", node.root, id(value_of(node, names))


def filled_by(read: Node, frame: FrameType, is_direct: bool) -> Iterator[Hashable]:
    """The places that get its value in its function, or in one that is given the value.

    A method that reads, and does not give the value, fills only its own object.
    """
    stores, calls = _sinks(read) if is_direct else ([], [(read, [])] * (read.callee in _FEEDS))
    names = origins.names_of(frame) if stores or calls else {}
    yield from (of(store, frame.f_code, names) for store in stores)
    for call, positions in calls:
        callee = call.inputs[0]
        owner = callee.inputs[0] if callee.kind == "attribute" else Node("")
        if callee.value in _FEEDS and owner.value != "self" and value_of(owner, names) is not None:
            yield _fed(owner, names)
        if inspect.isfunction(function := value_of(callee, names)):
            own = collections.ChainMap({"self": value_of(owner, names)}, function.__globals__)
            given = dict(enumerate(bytecode.parameters_in(call, function.__code__)))
            for node in bytecode.variables_in(function.__code__):
                if node.value in map(given.get, positions) and not node.sources:
                    yield from (of(store, function.__code__, own) for store in _sinks(node)[0])


@functools.lru_cache(maxsize=4096)
def _sinks(read: Node) -> tuple[list[Node], list[tuple[Node, list[int]]]]:
    """The stores of its value, and the calls that get it, each with those arguments' positions."""
    stores, calls = [], []
    for node in read.function:
        if node.is_store:
            stores += [node] * _has(node.inputs[0], read)
            keys = (key for key, value in _parts(node.inputs[0]) if _has(value, read))
            variable = Node("variable", node.value)
            stores += (Node("item", None, [variable, Node("constant", key)]) for key in keys)
        elif node.kind == "call":
            positions = [at for at, each in enumerate(node.inputs[1:]) if _has(each, read)]
            calls += [(node, positions)] * bool(positions)
    return stores, calls


def results_of(reads: Sequence[Node], call: Node) -> list[Node]:
    """The call of their function, or the items of its result, that give their values."""
    returned = {key for read in reads for key in _returned(read)}
    return [call] if None in returned else [n for key in returned for n in call.parts.get(key, ())]


@functools.lru_cache(maxsize=4096)
def _returned(read: Node) -> list[Any]:
    results = [node.inputs[0] for node in read.function if node.kind == "RETURN_VALUE"]
    parts = (part for each in results for part in ((None, each), *_parts(each)))
    return [key for key, value in parts if _has(value, read)]


def _parts(display: Node) -> Iterator[tuple[Any, Node]]:
    parts = display.inputs
    if display.kind == "BUILD_TUPLE":
        yield from enumerate(parts)
    elif display.kind == "BUILD_MAP":
        pairs = zip(parts[::2], parts[1::2], strict=False)
        yield from ((key.value, value) for key, value in pairs if key.kind == "constant")
    elif display.kind == "BUILD_CONST_KEY_MAP":
        yield from zip(parts[-1].value, parts, strict=False)


def _is_named(node: Node) -> bool:
    """An attribute that is no method, or an item whose key is a text."""
    if node.kind == "attribute":
        return not (node.user and node.user.kind == "call" and node.user.inputs[0] is node)
    key = node.inputs[-1] if node.kind == "item" else node
    return key is not node and key.kind == "constant" and type(key.value) is str


def _has(number: Node, read: Node) -> bool:
    """Whether it is worked out from the read, as far as the code alone shows."""

    def operands(node: Node) -> list[Node]:
        earlier = [store.inputs[0] for store in (*node.sources, *node.carried)]
        if _is_named(node) or node.kind in _APART:
            return earlier
        is_first = node.kind == "item" or (node.kind == "call" and node.root not in _NUMERIC)
        return earlier + node.inputs[: 1 if is_first else None]

    return read in closure([number], operands)
