"""Where a number in the script's running code comes from, and where a read's value is kept.

An attribute, an item or a global is a place, and is known by its spelling in any function.
"""

import collections
import functools
import inspect
import numbers
import sys
from collections.abc import Hashable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np
import torch

from . import branches, bytecode
from .bytecode import Node, closure

_FEEDS = "update", "append", "add", "extend", "step"
_NUMERIC = {"int", "float", "abs", "round", "min", "max", "sum", "sorted", "math", "np", "numpy"}
_FROM_VALUES = "tensor", "as_tensor", "from_numpy", "full", "Tensor", "FloatTensor"


class Origin(NamedTuple):
    """An instruction whose result has gone into an operand outside torch.

    Attributes:
        is_float: It has done so by way of a float or an array.
        is_tensor: It has done so by way of a tensor that has no mark.
    """

    node: Node
    frame: FrameType
    is_float: bool = False
    is_tensor: bool = False


def behind(nodes: list[Node], frame: FrameType) -> Iterator[Origin]:
    at, scopes = bytecode.running(frame), {frame: names_of(frame)}
    pending, seen = [Origin(node, frame) for node in nodes], {at}
    for origin in pending:
        node, further = origin.node, list[Node]()
        if node in seen:
            continue
        yield origin
        seen.add(node)
        if origin.frame not in scopes:
            scopes[origin.frame] = names_of(origin.frame)
        value = scopes[origin.frame].get(node.root)
        if node.kind == "variable":
            is_tensor = is_unmarked(value)
            if is_tensor or _holds_numbers(value):
                origin = origin._replace(is_float=type(value) is not int)
                origin = origin._replace(is_tensor=is_tensor or origin.is_tensor)
                further = [*node.sources, *node.carried]
                pending += (Origin(*each, *origin[2:]) for each in given_for(node, origin.frame))
        elif node.kind == "call" and _is_torch_s(value):  # its arguments go into a tensor
            is_made = node.callee in _FROM_VALUES
            origin = origin._replace(is_tensor=is_made or origin.is_tensor)
            further = node.inputs[: None if is_made else 1]
        elif not _is_size(node):
            further = [*node.inputs, *_choosers(node, at)]
        pending += (origin._replace(node=each) for each in further)


def names_of(frame: FrameType) -> collections.ChainMap[str, Any]:
    """Before Python 3.13 a frame that is asked keeps a copy of its variables, tensors too."""
    own = frame.f_locals
    names = collections.ChainMap(
        own if own is frame.f_globals else dict(own), frame.f_globals, frame.f_builtins
    )
    is_copy = type(own) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and sys.getrefcount(own) <= 3:  # so the script has not taken it with locals()
        own.clear()
    return names


def given_for(variable: Node, frame: FrameType) -> Iterator[tuple[Node, FrameType]]:
    """For a parameter, the argument in the script's call, with that's frame."""
    code = frame.f_code
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    is_given = variable.value in names and not variable.sources
    caller = next(bytecode.script_frames(frame), None) if is_given else None
    if caller and (call := bytecode.running(caller)).kind == "call":
        names = names[names[0] in ("self", "cls") :][: len(call.inputs) - 1 - len(call.keywords)]
        pairs = zip((*names, *call.keywords), call.inputs[1:], strict=False)
        yield from ((node, caller) for name, node in pairs if name == variable.value)


def is_unmarked(value: Any) -> bool:
    return type(value) is torch.Tensor and not hasattr(value, "lsops_trace")


def _holds_numbers(value: Any) -> bool:
    value = value[0] if type(value) in (list, tuple) and value else value
    return isinstance(value, (numbers.Number, np.ndarray, np.generic, collections.Counter))


def _is_torch_s(value: Any) -> bool:
    is_module = type(value) is type(torch) and value.__name__.startswith("torch")
    return is_module or isinstance(value, (torch.Tensor, torch.nn.Module))


def _is_size(node: Node) -> bool:
    """Of an array, whose rows are the batch's unless they were picked."""
    return (node.kind, node.value) == ("attribute", "shape") and node.inputs[0].kind == "variable"


def _choosers(node: Node, at: Node) -> Iterator[Node]:
    """The tests that have given a number this value and not another, on the way to its use."""
    if node.kind == "choice":
        tests = [test for each in node.inputs for test in branches.tests_of(each)]
    else:
        is_store = node.kind.lower().startswith("store")
        tests = [*filter(branches.has_threshold, branches.all_tests_of(node))] if is_store else []
    return (test for test in tests if test not in branches.all_tests_of(at))


def place_of(node: Node, code: CodeType) -> Hashable:
    """None for a function's own variable, and for what is worked out."""
    if node.kind in ("variable", "store"):
        is_own = node.value in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
        return None if is_own else node.value
    if node.kind in ("attribute", "STORE_ATTR"):
        return node.inputs[-1].text, node.value
    if node.kind in ("item", "STORE_SUBSCR") and node.inputs[-1].kind == "constant":
        return node.inputs[-2].text, node.inputs[-1].text
    return None


def as_fed(node: Node) -> Hashable:
    """Not a history for its length, a progress bar, a dict for a key, or a trainer for a step."""
    user = node.user or Node("")
    key = user.inputs[-1] if user.kind == "item" else user
    is_keyed = key.kind == "constant" and type(key.value) is str
    is_counted = user.kind == "GET_ITER" or user.root in ("len", "enumerate")
    return None if is_keyed or is_counted or user.value in _FEEDS else ("fed", node.text)


@functools.lru_cache(maxsize=4096)
def fed_by(read: Node) -> list[Hashable]:
    """The objects that get its value, as in meter.update(loss.item()), but for a whole trainer."""
    calls = (n for n in read.function if n.callee in _FEEDS and n.inputs[0].kind == "attribute")
    fed = (n.inputs[0].inputs[0] for n in calls if n is read or _has(n.inputs[1:], read))
    return [("fed", each.text) for each in fed if each.value != "self"]


@functools.lru_cache(maxsize=4096)
def kept_in(read: Node, code: CodeType) -> list[Hashable]:
    """The places in which its function stores its value."""
    found = []
    for node in (each for each in read.function if each.kind.lower().startswith("store")):
        found += [place_of(node, code)] * _has(node.inputs[:1], read)
        if node.kind == "store":
            variable, items = Node("variable", node.value), _items(node.inputs[0])
            found += ((variable.text, key.text) for key, value in items if _has([value], read))
    return list(filter(None, found))


@functools.lru_cache(maxsize=4096)
def is_returned(read: Node) -> bool:
    """As its function's whole result."""
    return _has([node for node in read.function if node.kind == "RETURN_VALUE"], read)


def _items(display: Node) -> Iterator[tuple[Node, Node]]:
    parts = display.inputs
    if display.kind == "BUILD_MAP":
        yield from zip(parts[::2], parts[1::2], strict=False)
    elif display.kind == "BUILD_CONST_KEY_MAP":
        yield from zip((Node("constant", key) for key in parts[-1].value), parts, strict=False)


def _has(nodes: list[Node], read: Node) -> bool:
    """Whether one is a number that is worked out from it, as far as the code alone shows."""

    def operands(node: Node) -> list[Node]:
        if node.kind == "item" or (node.kind == "call" and node.root not in _NUMERIC):
            return node.inputs[:1]
        is_apart = node.kind == "BUILD_TUPLE" or (node.kind, node.value) == ("attribute", "shape")
        return [] if is_apart else [*node.inputs, *node.sources, *node.carried]

    return read in closure(nodes, operands)
