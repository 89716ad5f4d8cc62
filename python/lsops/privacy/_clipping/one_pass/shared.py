"""Values made from parameters alone, such as a normalized weight or a table of positions.

All examples share such a value, so an ordinary backward pass through it would add their gradients
up. It is cut from the graph where it meets the batch. Each example's gradient of it is taken there,
and carried back to the parameters by a batched backward pass.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from .... import _torch_compat
from ...._ops.staging import large_empty
from .call import Call
from .rules.site import Site
from .terms import Dense, Term


@dataclass(eq=False)
class Source:
    """Where a shared value's graph ends: at a parameter, or at a rule's use of no example's input.

    Attributes:
        edge: Where the gradient of ``tensor`` as it was made arrives, whatever is written to it.
        params: For a rule, its weights; None for those that are not trained.
        before: For a linear layer whose input is a shared value too: that, its tag, and the weight.
    """

    tensor: Tensor
    edge: GradientEdge
    params: Sequence[Tensor | None]
    name: str
    call: Call
    version: int
    site: Site | None = None
    before: "tuple[Tensor, Shared, Tensor] | None" = None

    def terms(self, grad: Tensor) -> "Iterator[tuple[Tensor, Shared, Term]]":
        """From each example's gradient of the whole tensor, the terms of what has made it."""
        found: Sequence[Any] = [Dense(grad)]
        if self.site is not None:
            x = self.site.input
            if self.before is not None:  # a short text reaches few rows of a table of positions
                value, tag, weight = self.before
                grad, x = grad.reshape(len(grad), -1, len(weight)), x.reshape(-1, x.shape[-1])
                rows = grad.any(2).any(0).nonzero()[:, 0]
                whole = large_empty(len(grad) * x.numel(), x.dtype, x.device).zero_()
                whole = whole.view(len(grad), *x.shape)
                grad, x = grad.index_select(1, rows), x[rows]
                whole.index_copy_(1, rows, (grad @ weight.to(grad.dtype)).to(x.dtype))
                yield value, tag, Dense(whole)
            x = x.expand(len(grad), *x.shape)
            found = self.site.terms(grad, x, [param is not None for param in self.params])
        for param, term in zip(self.params, found, strict=True):
            if param is not None and grad.numel():
                yield param, Shared(self.name, param=param), term


@dataclass(eq=False)
class Shared:
    """The tag of a parameter, or of a value made from parameters alone.

    Attributes:
        param: The parameter that this is, or its cast or transpose.
        recipe: The call that made it, if that can be made again for each example, and its operands'
            versions.
        whole: The stack of matrices that this is one of, with its number. Or, with None, that whose
            matrices this has transposed.
    """

    name: str
    sources: tuple[Source, ...] = ()
    param: Tensor | None = None
    is_transposed: bool = False
    recipe: tuple[Call, list[int]] | None = None
    version: int = 0
    whole: "tuple[Tensor, Shared, int | None] | None" = None

    def parameter_in(self, value: Tensor) -> Tensor | None:
        """``param``, unless a write or a hook has made the value's gradient another than its."""
        if self.param is None or not self.sources:
            return self.param
        return self.param if self.is_intact(value) else None

    def is_intact(self, value: Tensor) -> bool:
        is_same = _torch_compat.version_of(value) == self.version
        return is_same and not _torch_compat.has_hooks(value)


def carry_back(value: Tensor, tag: Shared, grad: Tensor) -> Iterator[tuple[Tensor, Shared, Term]]:
    """From each example's gradient of a shared value, the terms of its sources."""
    if _torch_compat.version_of(value) != tag.version:
        raise RuntimeError(
            f"a value made from {tag.name!r} was changed in place after the batch had used it, so "
            "its gradient cannot be formed; change a clone of it"
        )
    ends, first = [source.edge for source in tag.sources], tag.sources[0]
    found: Sequence[Tensor | None] = [grad]
    if first.tensor is not value or first.version != tag.version or _torch_compat.has_hooks(value):
        options: dict[str, Any] = {"retain_graph": True, "allow_unused": True}
        grad = grad.to(value.dtype)
        try:
            found = torch.autograd.grad(value, ends, grad, is_grads_batched=True, **options)
        except RuntimeError:  # a backward function that cannot be batched
            rows = [torch.autograd.grad(value, ends, row, **options) for row in grad]
            columns = zip(*rows, strict=True)
            found = [None if column[0] is None else torch.stack(column) for column in columns]
    for source, own in zip(tag.sources, found, strict=True):
        if own is not None:
            yield from source.terms(own)
