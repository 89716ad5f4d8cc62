"""The values in a collated batch, whatever its containers."""

import copy
import dataclasses
import types
from collections import UserDict
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from ... import _torch_compat

Path = tuple[Any, ...]


class Unpacked(NamedTuple):
    """A packed sequence with a row for each record. ``mapped`` packs it again."""

    padded: Tensor
    lengths: Tensor


class Attribute(NamedTuple):
    """The key of an attribute that is none of a mapping's items or of a dataclass's fields."""

    name: str


def is_aside(path: Path) -> bool:
    return Attribute in map(type, path)


def unpacked(path: Path, leaf: Any) -> Any:
    return Unpacked(*pad_packed_sequence(leaf, True)) if type(leaf) is PackedSequence else leaf


def _children(node: Any) -> Mapping[Any, Any] | None:
    """None for a leaf. A list without tensors, such as one of names, is a leaf.

    They are all that a copy of the node would keep, so that it keeps nothing of another batch.
    """
    if isinstance(node, (Tensor, PackedSequence)):
        return None
    if (fields := _torch_compat.fields_of_graph(node)) is not None:
        return fields
    if isinstance(node, Mapping):
        return {**node, **own} if (own := _attributes(node)) else node
    if isinstance(node, (list, tuple)):
        return dict(enumerate(node)) if any(map(_holds_tensor, node)) else None
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        names = (field.name for field in dataclasses.fields(node) if hasattr(node, field.name))
        return {name: getattr(node, name) for name in names} | {
            Attribute(name): value
            for name, value in getattr(node, "__dict__", {}).items()
            if name not in node.__dataclass_fields__
        }
    return vars(node) if isinstance(node, types.SimpleNamespace) else None


def _attributes(node: Mapping[Any, Any]) -> dict[Attribute, Any]:
    """Those that are not its items under another name."""
    own = getattr(node, "__dict__", {}) if isinstance(node, MutableMapping) else {}
    items = node.data if isinstance(node, UserDict) else None
    return {
        Attribute(name): value
        for name, value in own.items()
        if not (value is None or value is items or (name in node and node[name] is value))
    }


def _holds_tensor(node: Any) -> bool:
    children = (_children(node) or {}).values()
    return isinstance(node, (Tensor, PackedSequence)) or any(map(_holds_tensor, children))


def leaves(node: Any, path: Path = ()) -> dict[Path, Any]:
    children = _children(node)
    if children is None:
        return {path: node}
    found: dict[Path, Any] = {}
    for key, child in children.items():
        found |= leaves(child, (*path, key))
    return found


def mapped(node: Any, function: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """New containers of the same kinds, around ``function(path, leaf)`` for each leaf."""
    children = _children(node)
    if children is None:
        return function(path, node)
    return rebuilt(node, {k: mapped(v, function, (*path, k)) for k, v in children.items()})


def rebuilt(node: Any, new: dict[Any, Any]) -> Any:
    """A container like this one, with other children."""
    if type(node) is Unpacked:
        return pack_padded_sequence(new[0], new[1].cpu(), True, enforce_sorted=False)
    if isinstance(node, (list, tuple)):
        return type(node)(*new.values()) if hasattr(node, "_fields") else type(node)(new.values())
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        return new
    twin, is_graph = copy.copy(node), _torch_compat.fields_of_graph(node) is not None
    for key, child in sorted(new.items(), key=lambda item: type(item[0]) is not Attribute):
        if is_graph:
            setattr(twin.stores[key[0]], key[1], child)
        elif type(key) is Attribute:  # first, since it may be where the items are kept
            vars(twin)[key.name] = child
        elif isinstance(node, Mapping):
            twin[key] = child
            if key in getattr(node, "__dict__", ()) and Attribute(key) not in new:
                vars(twin)[key] = child
        else:
            object.__setattr__(twin, key, child)
    return twin


def drop(node: Any, path: Path) -> None:
    """Take a key out of a batch that ``mapped`` has made."""
    for key in path[:-1]:
        node = (_children(node) or {})[key]
    if isinstance(node, MutableMapping) and path[-1] in node:
        del node[path[-1]]


def copied_to(batch: Any, device: torch.device) -> Any:
    """The batch on a device, in memory that a loss may write to."""

    def move(path: Path, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.detach().to(device, copy=True).requires_grad_(leaf.requires_grad)
        if not hasattr(leaf, "to"):
            return copy.copy(leaf)
        moved = (twin := copy.deepcopy(leaf)).to(device)
        return twin if moved is None else moved

    return mapped(batch, move)


def taken(tensor: Tensor, axis: int, places: Tensor) -> Tensor:
    """``index_select``, which torch lacks for one axis of wide unsigned numbers."""
    return tensor[places] if tensor.ndim == 1 else tensor.index_select(axis, places)


def corner(shape: Sequence[int], is_left: bool) -> tuple[slice, ...]:
    return tuple(slice(-size, None) if is_left and size else slice(size) for size in shape)


def is_dense(leaf: Any) -> bool:
    is_made = isinstance(leaf, Tensor) and not torch.nn.parameter.is_lazy(leaf)
    return is_made and leaf.layout is torch.strided and not leaf.is_nested


def name_of(path: Path) -> str:
    return "batch" + "".join(
        f".{key.name}" if type(key) is Attribute else f"[{key!r}]" for key in path
    )
