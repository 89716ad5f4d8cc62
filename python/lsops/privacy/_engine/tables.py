"""Unsaved buffers that a model makes anew for a longer input, as under dynamic rotary scaling."""

import contextlib
import operator
from collections.abc import Iterator, Sequence

from torch import nn

from ... import _torch_compat


def layers_with_tables(model: nn.Module) -> list[nn.Module]:
    return list(filter(_torch_compat.unsaved_buffers_of, model.modules()))


class Tables:
    """Those of some layers, before a forward pass."""

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        self._layers = [
            (each, dict(vars(each)), dict(_torch_compat.buffers_of(each))) for each in layers
        ]

    def are_new(self) -> bool:
        return any(
            any(map(operator.is_not, _torch_compat.buffers_of(layer).values(), buffers.values()))
            for layer, _, buffers in self._layers
        )

    @contextlib.contextmanager
    def put_back(self) -> Iterator[None]:
        """So that a row which is run alone gets the table for its own length."""
        now = Tables([layer for layer, _, _ in self._layers])
        try:
            self._restore()
            yield
        finally:
            now._restore()

    def _restore(self) -> None:
        for layer, attributes, buffers in self._layers:
            vars(layer).update(attributes)
            _torch_compat.buffers_of(layer).update(buffers)
