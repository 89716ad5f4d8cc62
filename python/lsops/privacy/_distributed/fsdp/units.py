"""FSDP's units, the modules given to ``fully_shard``, and the whole parameters that they gather."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from .... import _torch_compat
from ...._sharding import layout

# Takes one of FSDP's hooks, the values that it is about to see, and whether they leave the unit.
Around = Callable[[Callable[[Any], Any], Any, bool], Any]


def reshard(model: nn.Module) -> list[Any]:
    """Put the shards back, which a forward pass leaves gathered in the root. Return the units."""
    units = [layer for layer in _torch_compat.layers_of(model) if isinstance(layer, FSDPModule)]
    for unit in units:
        unit.reshard()
    return units


def mesh_of(model: nn.Module) -> Any:
    """The mesh of a sharded model, or None."""
    if not reshard(model):
        return None
    return next((layout.mesh_of(p) for p in model.parameters() if layout.is_sharded(p)), None)


class _Slot(NamedTuple):
    """Where FSDP swaps a shard for the whole parameter, which is the same object every time."""

    unit: Any
    layer: nn.Module
    attribute: str
    name: str
    shard: Tensor

    def gathered(self) -> Tensor | None:
        param = getattr(self.layer, self.attribute)
        return None if layout.is_sharded(param) else param


def _slots(layer: nn.Module, prefix: str, unit: Any) -> Iterator[_Slot]:
    unit = layer if isinstance(layer, FSDPModule) else unit
    for attribute, param in layer.named_parameters(recurse=False):
        if layout.is_sharded(param):
            yield _Slot(unit, layer, attribute, prefix + attribute, param)
    for name, child in layer.named_children():
        yield from _slots(child, f"{prefix}{name}.", unit)


class Units:
    """Goes around FSDP's forward hooks, and reports each whole parameter when it first appears."""

    def __init__(
        self,
        model: nn.Module,
        around: Around,
        found: Callable[[str, Tensor, Tensor], None],
        arrive: Callable[[int], None],
    ) -> None:
        self._around, self._found, self._arrive = around, found, arrive
        self._units = reshard(model)
        self._numbers = {unit: place + 1 for place, unit in enumerate(self._units)}
        self._slots = list(_slots(model, "", None))
        self._unknown = self._slots
        self._replaced: list[tuple[dict[int, Any], int, Any]] = []

    def install(self) -> None:
        for unit in self._units:
            places = _torch_compat.fsdp_hooks(unit)
            for (table, key), own in zip(places, (self._before, self._after), strict=True):
                self._replaced.append((table, key, table[key]))
                table[key] = functools.partial(own, table[key])

    def remove(self) -> None:
        while self._replaced:
            table, key, hook = self._replaced.pop()
            table[key] = hook

    @_torch_compat.outside_compiler
    def _before(self, hook: Any, unit: nn.Module, args: Any, kwargs: Any) -> Any:
        self._arrive(self._numbers[unit])
        result = self._around(lambda both: hook(unit, *both), (args, kwargs), False)
        unknown, self._unknown = self._unknown, []
        for slot in unknown:
            if (whole := slot.gathered()) is None:
                self._unknown.append(slot)
            else:
                self._found(slot.name, whole, slot.shard)
        return result

    @_torch_compat.outside_compiler
    def _after(self, hook: Any, unit: nn.Module, args: Any, output: Any) -> Any:
        if unit is self._units[0]:
            self._arrive(-1)
        return self._around(functools.partial(hook, unit, args), output, True)

    def finish_every_backward(self) -> None:
        """Or FSDP would keep what it has prefetched, on the ranks that have more parts to come."""
        for unit in self._units:
            unit.set_is_last_backward(True)

    def reshard(self) -> None:
        self.finish_every_backward()
        for unit in self._units:
            unit.reshard()

    @contextlib.contextmanager
    def kept_gathered(self) -> Iterator[None]:
        """Undo what a backward pass or ``state_dict`` frees or gathers. The next may rely on it."""
        units = dict.fromkeys(slot.unit for slot in self._slots if slot.gathered() is not None)
        yield
        for unit in self._units:
            if unit not in units:
                unit.reshard()
        for unit in units:
            unit.unshard()
