"""Checks on the autograd graph that Opacus's hooks see every use of every parameter.

A hook sees the gradient that enters its layer. A parameter that is also used elsewhere, such as a
weight reused through ``F.linear`` or in a penalty, has a gradient that no hook measures.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

_KEY = "lsops layer"


class _Call(NamedTuple):
    """One call of a hooked layer: the part of the graph from its output back to ``inputs``."""

    params: frozenset[int]
    inputs: frozenset[Any]


def _tracked(values: Any) -> list[Tensor]:
    leaves = [values] if isinstance(values, Tensor) else tree_leaves(values)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.grad_fn is not None]


def mark(layer: nn.Module, inputs: tuple[Any, Any], output: Any) -> list[Tensor]:
    """Note a layer's call on its first output, the only one that the hooks read, and return it."""
    first = _tracked(output)[:1]
    args, kwargs = inputs
    for tensor in first:
        sources = frozenset(
            t.grad_fn for value in (*args, *kwargs.values()) for t in _tracked(value)
        )
        node: Any = tensor.grad_fn
        node.metadata[_KEY] = _Call(frozenset(map(id, layer.parameters())), sources)
    return first


def covered_parameters(loss: Tensor, params: Sequence[Tensor]) -> list[Tensor]:
    """Those of ``params`` that ``loss`` depends on, if it does so only within their own layers."""
    wanted = set(map(id, params))
    found = set()
    seen = set()
    stack: list[tuple[Any, _Call | None]] = [(loss.grad_fn, None)] if loss.grad_fn else []
    while stack:
        node, call = entry = stack.pop()
        if entry in seen:
            continue
        seen.add(entry)
        if call is None or node in call.inputs:
            call = node.metadata.get(_KEY)
        leaf = getattr(node, "variable", None)
        if leaf is None:
            stack += [(child, call) for child, _ in node.next_functions if child is not None]
        elif id(leaf) in wanted:
            if call is None or id(leaf) not in call.params:
                raise ValueError(
                    f"a parameter of shape {tuple(leaf.shape)} is used outside its own layer's "
                    "forward (a reused weight, a penalty in the loss, or a layer unfrozen after "
                    "make_private), where ghost clipping cannot bound its gradient"
                )
            found.add(id(leaf))
    return [param for param in params if id(param) in found]
