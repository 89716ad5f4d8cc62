"""Checks on the autograd graph that Opacus's hooks see every use of every parameter.

A hook sees the gradient that enters its layer. A parameter that is also used elsewhere, such as a
weight reused through ``F.linear`` or in a penalty, has a gradient that no hook measures.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from opacus.grad_sample import GradSampleHooksFastGradientClipping
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

_KEY = "lsops layer"


@dataclass(eq=False)
class _Call:
    """One call of a hooked layer: the part of the graph from its output back to ``inputs``."""

    params: set[int]
    inputs: list[Any]
    exclusive: bool  # its norms cannot take in another call's gradient


def _tracked(values: Sequence[Any]) -> list[Tensor]:
    if not all(isinstance(value, Tensor) for value in values):
        values = tree_leaves(values)
    return [value for value in values if isinstance(value, Tensor) and value.grad_fn is not None]


def mark(layer: nn.Module, inputs: Sequence[Any], output: Any) -> list[Tensor]:
    """Note a layer's call on its first output, the only one that the hooks read, and return it."""
    first = _tracked([output])[:1]
    for tensor in first:
        node: Any = tensor.grad_fn
        node.metadata[_KEY] = _Call(
            set(map(id, layer.parameters())),
            [source.grad_fn for source in _tracked(inputs)],
            type(layer) in GradSampleHooksFastGradientClipping.NORM_SAMPLERS,
        )
    return first


def covered_parameters(loss: Tensor, params: Sequence[Tensor]) -> list[Tensor]:
    """Those of ``params`` that ``loss`` depends on, if it does so only within their own layers."""
    wanted = set(map(id, params))
    found: dict[int, _Call] = {}
    seen = set()
    stack: list[tuple[Any, _Call | None]] = [(loss.grad_fn, None)] if loss.grad_fn else []
    while stack:
        node, call = entry = stack.pop()
        if entry in seen:
            continue
        seen.add(entry)
        if call is None or node in call.inputs:
            call = node.metadata.get(_KEY)
        children = node.next_functions
        stack += [(child, call) for child, _ in children if child is not None]
        if children or (key := id(getattr(node, "variable", None))) not in wanted:
            continue
        if call is None or key not in call.params or _clash(found.setdefault(key, call), call):
            raise ValueError(
                f"a parameter of shape {tuple(node.variable.shape)} is used outside its own "
                "layer's forward (a reused weight, a penalty in the loss, or a layer unfrozen "
                "after make_private), where ghost clipping cannot bound its gradient"
            )
    return [param for param in params if id(param) in found]


def _clash(one: _Call, other: _Call) -> bool:
    return one is not other and (one.exclusive or other.exclusive)
