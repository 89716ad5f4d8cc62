"""A function's instructions as a graph of values and tests.

The source would not do: ``%%time`` and ``exec`` keep none, and a file may be edited while it runs.
The graph has no edge from one turn of a loop to the next.
"""

import bisect
import dis
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

_VARIABLES = re.compile("(LOAD|STORE)_(?:FAST|NAME|GLOBAL|DEREF|CLOSURE)")
_FILLS = re.compile("(LIST|SET|MAP|DICT)_(APPEND|ADD|EXTEND|UPDATE|MERGE)")
_GIVES_NONE = re.compile("STORE|DELETE|POP|JUMP|END_|SETUP_F|NOP|NOT_T|RESUME|MAKE_CELL|COPY_F")
_TAKES_ONE = re.compile("ATTR|METHOD|SPECIAL|ITER|UNPACK|WITH|DUP")
_ENDS = re.compile("RETURN_(VALUE|CONST)|RAISE_|RERAISE")
_PREFIXES = "EXTENDED_ARG", "KW_NAMES", "PRECALL"
_ROTATIONS = {"ROT_TWO": 2, "ROT_THREE": 3, "ROT_FOUR": 4}
_KINDS = {
    "constant": "LOAD_CONST|LOAD_SMALL_INT|LOAD_COMMON_CONSTANT",
    "attribute": "LOAD_ATTR|LOAD_METHOD",
    "call": "CALL(?!_INTRINSIC)",
    "test": ".*JUMP.*_IF_",
}
_DEEPER = 16  # than the scan knows the stack to be, as within an exception's handler


@dataclass(eq=False, repr=False)
class Node:
    """An instruction. Its ``kind`` is "variable", one of ``_KINDS``, or else Python's name for it.

    Attributes:
        inputs: Its operands, of which a call's first is the function. ``user`` has it as one.
        sources: For a variable, the instructions that may have set it.
        tests: Those that decide whether it runs, and whose ways meet again or both give a result.
        decides: For a test, all that only one of its ways leads to.
        skips: A test's ways neither meet nor raise, as with ``continue``.
        function: All the instructions.
    """

    kind: str
    value: Any = None
    inputs: list["Node"] = field(default_factory=list)
    user: "Node | None" = None
    sources: list["Node"] = field(default_factory=list)
    tests: list["Node"] = field(default_factory=list)
    decides: list["Node"] = field(default_factory=list)
    skips: bool = False
    function: list["Node"] = field(default_factory=list)

    @property
    def root(self) -> Any:
        """The variable with which a chain of attributes, items and calls starts."""
        return self.value if self.kind == "variable" else self.inputs and self.inputs[0].root

    def behind(self, through_variables: bool) -> Iterator["Node"]:
        found, seen = [self], {self}
        for node in found:
            yield node
            inner = node.inputs + node.sources * through_variables
            found += (each for each in dict.fromkeys(inner) if each not in seen)
            seen.update(inner)


def running(frame: FrameType) -> Node:
    offsets, nodes = _graph(frame.f_code)
    return nodes[bisect.bisect_right(offsets, frame.f_lasti) - 1]


@dataclass
class _State:
    stack: list[Node]
    stores: dict[str, list[Node]]

    def copy(self, change: int = 0) -> "_State":
        stack = self.stack + [Node("")] * change
        return _State(stack[: len(self.stack) + change], dict(self.stores))

    def join(self, other: "_State") -> None:
        for depth in range(-min(len(self.stack), len(other.stack)), 0):
            first, second = self.stack[depth], other.stack[depth]
            if first is not second:
                first.user = second.user = self.stack[depth] = Node("choice", None, [first, second])
        for name, own in other.stores.items():
            self.stores[name] = list(dict.fromkeys(own + self.stores.get(name, [])))

    def take(self, node: Node, count: int) -> None:
        for _ in range(count):
            if (operand := self.stack.pop()).kind != "PUSH_NULL" and operand not in node.inputs[:1]:
                node.inputs.insert(0, operand)
                operand.user = node

    def run(self, step: dis.Instruction, effect: int) -> Node:
        """Python gives only the change in the stack's depth, so names say how much is taken."""
        op, stack, count = step.opname, self.stack, step.arg or 0
        stack[:0] = [Node("")] * (_DEEPER + max(-effect, 0) - len(stack))
        node = Node(next((k for k, ops in _KINDS.items() if re.match(ops, op)), op), step.argval)
        if ways := _VARIABLES.findall(op):  # from Python 3.13 on, there may be two
            for way, name in zip(ways, step.argval if ways[1:] else [step.argval], strict=True):
                node = Node("variable" if way == "LOAD" else "store", name)
                if way == "LOAD":
                    node.sources = self.stores.get(name, [])
                    stack += [node] * (1 if ways[1:] else effect)
                else:
                    self.take(node, 1)
                    self.stores[name] = [node]
        elif op == "COPY":
            stack.append(stack[-count])
        elif op == "SWAP":
            stack[-1], stack[-count] = stack[-count], stack[-1]
        elif op in _ROTATIONS:
            stack.insert(1 - _ROTATIONS[op], stack.pop())
        elif _FILLS.match(op):
            self.take(stack[effect - count], -effect)
        elif _GIVES_NONE.match(op) or _ENDS.match(op):
            self.take(node, 1 if op == "RETURN_VALUE" else -effect)
            if op.startswith("STORE") and node.inputs[1:] and (name := node.inputs[1].root):
                self.stores[name] = [*self.stores.get(name, ()), node]  # into an item
        else:
            taken = max(1 - effect, bool(_TAKES_ONE.search(op)))
            self.take(node, taken)
            stack += [node] * (taken + effect)
        return node


@functools.lru_cache(maxsize=256)
def _graph(code: CodeType) -> tuple[list[int], list[Node]]:
    """The instructions in order, each with the offset at which it starts."""
    steps: list[tuple[dis.Instruction, int]] = []
    offsets, owed = list[int](), 0
    for step in dis.get_instructions(code):
        offsets += [step.offset] * (len(offsets) == len(steps))
        owed += dis.stack_effect(step.opcode, step.arg, jump=False)
        if step.opname not in _PREFIXES:
            steps.append((step, owed))
            owed = 0
    state, is_reached = _State([], {}), True
    nodes, ways, waiting = list[Node](), list[list[int]](), dict[int, list[_State]]()
    for place, (step, effect) in enumerate(steps):
        for other in waiting.pop(place, ()):
            state.stack = state.stack if is_reached else other.stack
            state.join(other)
            is_reached = True
        ways.append([])
        if step.opcode in (*dis.hasjrel, *dis.hasjabs) and step.argval > step.offset:
            ways[-1].append(target := bisect.bisect_right(offsets, step.argval) - 1)
            change = dis.stack_effect(step.opcode, step.arg, jump=True)
            waiting.setdefault(target, []).append(state.copy(change))
        nodes.append(state.run(step, effect))
        is_jump = step.opname.startswith("JUMP") and nodes[-1].kind != "test"
        is_reached = not (is_jump or _ENDS.match(step.opname))
        ways[-1] += [place + 1] * is_reached
    _find_tests(nodes, ways)
    return offsets, nodes


def _find_tests(nodes: list[Node], ways: list[list[int]]) -> None:
    """A set of instructions is a number's bits. Two more say how the ways from there may end."""
    ahead, gives_result, goes_on = [0] * (len(nodes) + 1), 1 << len(nodes), 2 << len(nodes)
    for place, node in reversed(list(enumerate(nodes))):
        node.function, reached = nodes, [ahead[way] for way in ways[place]]
        if node.kind == "RETURN_VALUE" and node.inputs[0].kind != "constant":
            reached.append(gives_result)
        if len(reached) < 1 + (node.kind == "test") and "RAISE" not in node.kind:
            reached.append(goes_on)
        ahead[place] = functools.reduce(int.__or__, reached, 1 << place)
        if node.kind == "test":
            only, has_met = reached[0] ^ reached[1], reached[0] & reached[1] & ~goes_on
            node.decides = [each for bit, each in enumerate(nodes) if only >> bit & 1]
            node.skips = not has_met and min(reached) >= gives_result
            for each in node.decides if has_met else ():
                each.tests.append(node)
