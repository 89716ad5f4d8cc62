"""Which tests in a script's function decide what a batch's loss is, or whether it gets a step.

Python copies a short tail into both ways of a test, so no ``if`` can be told by its shape. What
counts is whether the other way also comes to the call that is seen to train on the batch.
"""

import functools
from collections.abc import Iterable, Mapping
from types import CodeType

from .._clipping import lines
from .bytecode import Node, closure

_COUNTS = {"sum", "count_nonzero", "numel", "len"}
_STEPS, _LOGS = ("backward", "step"), ("print", "info", "write")
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}


def names_in(nodes: Iterable[Node]) -> set[str]:
    return {each.value for each in nodes if each.kind in ("attribute", "variable")}


@functools.lru_cache(maxsize=4096)
def tests_of(node: Node) -> dict[Node, Node]:
    """Those that decide whether it runs, each with its other way."""
    copies = (n for n in node.function if n.line == node.line and n.text == node.text)
    return _forks(copies, node)


@functools.lru_cache(maxsize=4096)
def all_tests_of(node: Node) -> list[Node]:
    """With those that decide whether these run, as the first half of an ``or`` does."""
    return closure(tests_of(node), tests_of)


@functools.lru_cache(maxsize=4096)
def choosing(node: Node, training: Node | None) -> list[Node]:
    """Of those, the ones whose other way trains too, and is no guard that gives the batch up.

    Args:
        training: The function's call that runs the backward pass. None if it has ended by then.
    """
    function = node.function
    training = training or next((each for each in function if each.kind == "YIELD_VALUE"), None)
    if training is None:
        ends = _returns(node)
        goals = [each for each in ends if each.inputs and each.inputs[0].kind != "constant"] or ends
    else:
        alike = (each for each in function if each.callee and each.callee == training.callee)
        goals = [training, *(each for each in alike if training not in _leading_to([each], each))]
    trains = _leading_to(goals, training)

    def counted(node: Node) -> Iterable[Node]:
        return (test for test, other in tests_of(node).items() if other in trains)

    return closure(counted(node), counted)


@functools.lru_cache(maxsize=4096)
def setting(store: Node) -> list[Node]:
    """Of its tests, those that are no guard which ends the loop, or leaves out the step."""
    if not (store.function and (first := min((t.place for t in tests_of(store)), default=0))):
        return []
    goes_on, later = _going_on(store), store.function[first:]
    work = [n.inputs[0] for n in later if n.kind == "POP_TOP" and n.place < store.place]
    work = [n for n in work if n.callee not in _LOGS] + [n for n in later if n.callee in _STEPS]
    is_guard = {test for call in work if call.callee for test in tests_of(call)}

    def counted(node: Node) -> Iterable[Node]:
        return (t for t, other in tests_of(node).items() if other in goes_on and t not in is_guard)

    return closure(counted(store), counted)


def _going_on(node: Node) -> set[Node]:
    """The instructions that may come to the next turn of its innermost loop, or else return."""
    loops = {n: own for (n, _), own in _loops(node.function[0]).items() if node.place in own}
    last = min((own.stop for own in loops.values()), default=0)
    return _leading_to([n for n, own in loops.items() if own.stop == last] or _returns(node), node)


def skipping_line(reads: Mapping[CodeType, set[Node]], steps: Mapping[CodeType, Node]) -> str:
    """That of a test of a read which may have left out the step, if no other test may have."""
    found = []
    for code in reads.keys() & steps.keys():
        step, later = steps[code], closure(reads[code], _forward)
        goes_on = _going_on(step)
        for test, other in _forks([step], step).items():
            if any(n in reads[code] and n.kind != "FOR_ITER" for n in closure([test], _deciding)):
                found.append(lines.text(code.co_filename, test.line or 0))
            elif other in goes_on and test in later:
                found.append("")
    return found[0] if found and all(found) else ""


@functools.lru_cache(maxsize=4096)
def has_threshold(test: Node) -> bool:
    """The other tests leave out work that would add nothing."""
    flag = test
    while flag.kind in ("test", "TO_BOOL") and flag.inputs:
        flag = flag.inputs[0]
    stores = (s for s in flag.sources if s.inputs and s.inputs[0].kind == "COMPARE_OP")
    flags = (s for s in flag.carried if s.inputs[0].kind == "constant")  # as after a warm-up
    choosers = (each for store in flags for each in setting(store))
    parts = closure([test, *stores, *choosers], lambda node: node.inputs)
    return any(map(_is_threshold, parts)) and names_in(parts).isdisjoint(("any", "all"))


def _is_threshold(node: Node) -> bool:
    if node.kind != "COMPARE_OP" or node.value not in _MIRRORED:
        return False
    is_mirrored = node.inputs[0].kind == "constant"
    sign, end = _MIRRORED[node.value] if is_mirrored else node.value, node.inputs[is_mirrored - 1]
    if end.kind != "constant" or not isinstance(end.value, (int, float)):
        return True
    is_for_nothing = 0 <= end.value < 1e-4 if sign in (">", "<=") else end.value == 1
    is_count = names_in(closure([node], lambda each: each.inputs + each.sources)) & _COUNTS
    return not is_for_nothing or (sign[0] == "<" and not is_count)


def _returns(node: Node) -> list[Node]:
    return [each for each in node.function if each.kind in ("RETURN_VALUE", "RETURN_CONST")]


def _forward(node: Node) -> Iterable[Node]:
    return (each for each in node.ways if each.place > node.place)


def _deciding(node: Node) -> list[Node]:
    """With the tests that choose among a variable's values, as for a flag."""
    own = (test for each in node.sources for test in tests_of(each) if test not in tests_of(node))
    return [*node.inputs, *node.sources, *own]


def _forks(goals: Iterable[Node], within: Node) -> dict[Node, Node]:
    """The tests that have a way to one of these, each with its other way."""
    leading, turns = _leading_to(goals, within), _turns(within)
    tests = (each for each in within.function if each.kind == "test" and each in leading)
    return {t: way for t in tests for way in t.ways if way not in leading or (t, way) in turns}


def _leading_to(goals: Iterable[Node], within: Node | None) -> set[Node]:
    """The instructions that may come to one, without a new turn of a loop around ``within``."""
    cut = _turns(within)
    return set(closure(goals, lambda node: (n for n in node.before if (n, node) not in cut)))


def _turns(within: Node | None) -> set[tuple[Node, Node]]:
    loops = _loops(within.function[0]) if within and within.function else {}
    return {edge for edge, places in loops.items() if within and within.place in places}


@functools.lru_cache(maxsize=256)
def _loops(first: Node) -> dict[tuple[Node, Node], range]:
    """For each jump back, the places of its loop. That of a ``continue`` overlaps a longer one."""
    reached = closure([first], lambda node: node.ways)
    edges = [(node, way) for node in reached for way in node.ways if way.place <= node.place]
    return {
        (node, way): range(
            way.place, 1 + max(n.place for n, w in edges if way.place <= w.place <= node.place)
        )
        for node, way in edges
    }
