"""The terms that one backward pass leaves."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .... import _torch_compat
from . import sketches
from .scattered import Scattered, ScatteredGradient
from .shared import Shared, carry_back
from .terms import Gradient, Term, without_autocast

_HOOKED = (
    "{!r} has a gradient hook, which would never run, since one-pass clipping forms no raw "
    "gradient; remove it, and to mask a weight, multiply it by the mask in the model's forward"
)
_CHANGED = (
    "the input or the result's gradient of the layer of {!r} was changed in place between its "
    "backward pass and the step, so its gradient cannot be formed; have backward functions and "
    "hooks return a new tensor, and change only a clone of a batch or an activation"
)


class Gathered:
    """The per-example gradients of one part of a batch, over all its views.

    Attributes:
        fault: Why they may not be released.
        suspicions: Faults whose presence only a device knows, with their descriptions.
    """

    def __init__(self, size: int, is_sketch: bool = False) -> None:
        self.size, self._is_sketch = size, is_sketch
        self.fault: Exception | None = None
        self.suspicions: list[tuple[Tensor, str]] = []
        self.is_closed = False
        self._gradients: dict[int, tuple[Tensor, str, Gradient]] = {}  # by the parameter's id
        self._shared: dict[Shared, tuple[Tensor, Gradient]] = {}

    def add(self, value: Tensor, tag: Shared, term: Term | Scattered) -> None:
        """Take a term of a parameter, or of a value made from parameters."""
        if tag.param is not None:
            self._add_to_parameter(tag.param, tag.name, term)
        elif tag.origin and tag.is_intact(value) and (own := tag.origin[2](term)) is not None:
            self.add(*tag.origin[:2], own)
        else:
            if not self._shared:  # the script may change the weights before the step
                _torch_compat.after_backward(self._carry_back)
            _, gradient = self._shared.get(tag, (value, None))
            self._shared[tag] = value, self._with(gradient, value, term)

    def _add_to_parameter(self, param: Tensor, name: str, term: Term | Scattered) -> None:
        if not param.requires_grad:  # it was frozen after the forward pass
            return
        _, name, gradient = self._gradients.get(id(param), (param, name, None))
        if gradient is None and _torch_compat.has_hooks(param):
            self.fault = ValueError(_HOOKED.format(name))
        if self._is_sketch and sketches.is_wide(param):
            gradient = gradient or Gradient(sketches.shape_for(param), param.dtype)
            term = sketches.of_term(term, param)
        self._gradients[id(param)] = param, name, self._with(gradient, param, term)

    def _with(self, gradient: Gradient | None, like: Tensor, term: Any) -> Gradient:
        gradient = gradient or Gradient(like.shape, like.dtype)
        if type(term) is Scattered and type(gradient) is Gradient:
            gradient = ScatteredGradient(gradient, self.size, like.device)
        gradient.add(term)
        return gradient

    def carry(self, value: Tensor, tag: Shared, examples: Callable[[slice], Tensor]) -> None:
        """Take the examples' gradients of a shared value to its sources."""
        with torch.no_grad(), without_autocast(value):
            for found in carry_back(value, tag, examples, self.size):
                self.add(*found)

    @_torch_compat.outside_compiler
    def _carry_back(self) -> None:
        try:
            while self._shared:
                tag, (value, gradient) = next(iter(self._shared.items()))
                if gradient.was_changed():
                    raise RuntimeError(_CHANGED.format(tag.name))
                self.carry(value, tag, gradient.examples)
                del self._shared[tag]
        except Exception as error:
            self.fault = error
            raise

    def close(self) -> dict[Tensor, Gradient]:
        """Hand over each parameter's gradient. No more terms are taken."""
        self.is_closed = True
        if self._shared and self.fault is None:  # of a backward pass that did not end
            self._carry_back()
        if self.fault is not None:
            raise type(self.fault)(*self.fault.args)
        return self._handed_over([*self._gradients])

    def _handed_over(self, keys: Iterable[int]) -> dict[Tensor, Gradient]:
        found = [*map(self._gradients.pop, keys)]
        for _, name, gradient in found:
            if gradient.was_changed():
                raise RuntimeError(_CHANGED.format(name))
        return {param: gradient for param, _, gradient in found}

    def drop(self) -> None:
        self._shared, self._gradients = {}, {}
