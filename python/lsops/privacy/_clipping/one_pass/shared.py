"""Values made from parameters alone, such as a normalized weight or a table of positions.

All examples share such a value, so an ordinary backward pass through it would add their gradients
up. It is cut from the graph where it meets the batch. Each example's gradient of it is taken there,
and carried back to the parameters by a batched backward pass.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from .... import _torch_compat
from .call import Call
from .rules.site import Site
from .scattered import Scattered
from .terms import Dense, Outer, Rows, Term

_AT_ONCE = 1 << 21  # elements of the examples' gradients of a value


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

    def terms(self, chunks: Sequence[Tensor]) -> "Iterator[tuple[Tensor, Shared, Any]]":
        """From the examples' gradients of the whole tensor, the terms of what has made it."""
        x = None if self.site is None else self.site.input
        if x is not None and self.before is not None:
            value, tag, weight = self.before
            chunks = [each.reshape(len(each), -1, len(weight)) for each in chunks]
            is_reached = torch.stack([each.any(2).any(0) for each in chunks]).any(0)
            rows = is_reached.nonzero()[:, 0]  # a short text reaches few positions
            chunks, x = (
                [each.index_select(1, rows) for each in chunks],
                x.reshape(-1, x.shape[-1])[rows],
            )
        grad = torch.cat(list(chunks)) if len(chunks) > 1 else chunks[0]
        found: Sequence[Any] = [Dense(grad)]
        if self.before is not None:
            term = Rows(rows.expand(len(grad), -1), grad @ weight.to(grad.dtype))
            yield value, tag, Scattered.of(term)
        if self.site is not None and x is not None:
            x = x.expand(len(grad), *x.shape)
            found = self.site.terms(grad, x, [param is not None for param in self.params])
        for param, term in zip(self.params, found, strict=True):
            if param is not None and grad.numel():
                yield param, Shared(self.name, param=param), term


@dataclass(eq=False)
class Shared:
    """The tag of a parameter, or of a value made from parameters alone.

    Attributes:
        param: The parameter that this is.
        recipe: The call that made it, if that can be made again for each example, and its operands'
            versions.
        origin: For a cast, a view, a transpose or one matrix of a stack: what it was made from,
            with that's tag, and what turns a term into one of that, if it can.
    """

    name: str
    sources: tuple[Source, ...] = ()
    param: Tensor | None = None
    recipe: tuple[Call, list[int]] | None = None
    version: int = 0
    origin: "tuple[Tensor, Shared, Callable[[Any], Any]] | None" = None

    def is_intact(self, value: Tensor) -> bool:
        """Unless a write or a hook has made the value's gradient another than it was made with."""
        is_same = _torch_compat.version_of(value) == self.version
        if is_same and self.origin is not None and self.origin[1].param is None:
            is_same = _torch_compat.version_of(self.origin[0]) == self.origin[1].version
        return is_same and not _torch_compat.has_hooks(value)


def of_cast(term: Any) -> Any:
    return term


def of_view(term: Any) -> Any:
    """For the same elements in another shape."""
    return term if type(term) is Dense or (type(term) is Scattered and term.left is None) else None


def of_transpose(shape: torch.Size, term: Any) -> Any:
    if type(term) is Scattered and term.left is not None and term.form() == shape[-2:]:
        return term._replace(left=term.right, right=term.left)
    return Outer(term.right, term.left) if type(term) is Outer and len(shape) == 2 else None


def of_matrix(shape: torch.Size, number: int, term: Any) -> Any:
    term = Scattered.of(term) if type(term) in (Outer, Dense) else term
    is_whole = type(term) is Scattered and term.form() in (shape, (0, shape.numel()))
    return term._replace(blocks=term.blocks + number) if is_whole else None


def carry_back(
    value: Tensor, tag: Shared, examples: Callable[[slice], Tensor], size: int
) -> Iterator[tuple[Tensor, Shared, Term | Scattered]]:
    """From each example's gradient of a shared value, the terms of its sources."""
    if _torch_compat.version_of(value) != tag.version:
        raise RuntimeError(
            f"a value made from {tag.name!r} was changed in place after the batch had used it, so "
            "its gradient cannot be formed; change a clone of it"
        )
    # The sources may be far smaller, as LoRA's are. Small chunks also need no fresh memory.
    limit = _AT_ONCE if value.is_cpu else 64 * _AT_ONCE
    step = max(limit // max(value.numel(), 1), 1)
    chunks = [
        _at_sources(value, tag, examples(slice(start, start + step)))
        for start in range(0, size, step)
    ]
    for source, own in zip(tag.sources, zip(*chunks, strict=True), strict=True):
        if own[0] is not None:
            yield from source.terms(own)


def _at_sources(value: Tensor, tag: Shared, grad: Tensor) -> Sequence[Any]:
    ends, first = [source.edge for source in tag.sources], tag.sources[0]
    if first.tensor is value and first.version == tag.version and tag.is_intact(value):
        return [grad]
    options: dict[str, Any] = {"retain_graph": True, "allow_unused": True}
    grad = grad.to(value.dtype).reshape(len(grad), *value.shape)
    try:
        return torch.autograd.grad(value, ends, grad, is_grads_batched=True, **options)
    except RuntimeError:  # a backward function that cannot be batched
        rows = [torch.autograd.grad(value, ends, row, **options) for row in grad]
        columns = zip(*rows, strict=True)
        return [None if column[0] is None else torch.stack(column) for column in columns]
