"""What a rule returns."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from ..scattered import Scattered
from ..terms import Term


class Site(NamedTuple):
    """A use of parameters on an input whose leading axes are also the result's.

    Attributes:
        weights: The operands that may be trainable.
        terms: Takes the result's gradient, the input, and for each weight whether it is wanted.
            Both tensors have a new first axis for the examples. It returns the weights' terms.
        is_flat: It only takes them ``by_position``, so a batch's own first axis will do.
    """

    input: Tensor
    weights: tuple[Tensor | None, ...]
    terms: Callable[[Tensor, Tensor, Sequence[bool]], Sequence[Term | Scattered | None]]
    is_flat: bool = False


def by_position(tensor: Tensor, features: int) -> Tensor:
    """(examples, positions, features)"""
    shape = tensor.shape
    if len(shape) == 3 and shape[2] == features:
        return tensor
    return tensor.reshape(shape[0], shape[1:].numel() // max(features, 1), features)
