"""The calls in which trainable parameters, or values made from them, take part."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks
from torch.nn import functional

from .... import _torch_compat
from . import indexing, shared
from .axes import MIXES, WHOLE, Axis, Lost, Owned, Owners, by_example, locate
from .call import Call
from .owned import following, segments
from .owned import rows as owned
from .rules import RULES, linear
from .rules.site import Site
from .shared import Shared, Source
from .tags import Tags, memory_of
from .taps import Taps, aliased, refusal
from .tracking import functions, losses, products
from .tracking.table import CASTS, rule_for

_LARGEST_DEAL = 1 << 26  # elements of a batched backward pass that is quadratic in the batch size
_version = _torch_compat.version_or_zero
_BROADCASTS = ("expand", "expand_as", "broadcast_to", "repeat", "tile")
_ALSO_BROADCAST = ("max", "min", "__setitem__", "cosine_similarity", "pairwise_distance")
_FLIPS = ("T", "mT", "t", "transpose", "permute")
_VIEWS = (indexing.view, indexing.get_item)
_MAPPED = ("__getitem__", "index_select", "gather", "cdist")
_ARITHMETIC = """
    add radd sub rsub mul rmul div truediv rdiv neg where masked_fill pow square sqrt reciprocal
    exp log tanh sigmoid
"""
_REPEATABLE = {*CASTS, *_ARITHMETIC.split()}  # pointwise, cheap and not random
_CURES = {
    "embedding": "leave out max_norm and scale_grad_by_freq",
    "batch_norm": "use GroupNorm, or keep the layer in eval mode",
    "setitem": "use torch.where or torch.cat",
}
_IN_PLACE = Lost(
    "writes the batch into a value made from parameters; make a new tensor, as a = a + b and "
    "torch.cat do"
)


class Unsupported(Exception):
    """Carries a ``Lost`` out of the middle of a call, before the function has run."""


def no_rule(call: Call) -> Lost:
    name = call.name.strip("_")
    cure = next((cure for key, cure in _CURES.items() if name.startswith(key)), None)
    return Lost(
        f"has no rule for this use of a parameter; {cure or 'write it with other torch functions'}"
        ", or freeze the parameter"
    )


def _shared(call: Call, tensor: Any) -> Shared | None:
    tag = call.tags.get(id(tensor))
    return tag if type(tag) is Shared else None


def detached(call: Call) -> dict[int, Tensor]:
    return {id(t): t.detach() for t in call.tensors if type(call.tags.get(id(t))) is Shared}


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def _is_copies(source: Tensor, result: Tensor) -> bool:
    pairs = zip(source.shape[::-1], result.shape[::-1], strict=False)
    return all(old in (1, new) for old, new in pairs)


def _is_same(source: Tensor, view: Tensor) -> bool:
    is_plain = source.is_contiguous() and view.is_contiguous() and source.dtype is view.dtype
    return is_plain and source.numel() == view.numel() > 0 and memory_of(source) is memory_of(view)


def _flips_matrices(source: Tensor, result: Tensor) -> bool:
    strides = source.stride()
    is_plain = source.ndim > 1 and len(set(strides)) == source.ndim
    return is_plain and result.stride() == (*strides[:-2], strides[-1], strides[-2])


def _matrix_number(call: Call) -> int | None:
    """For ``stack[number]``, where the stack has several matrices."""
    if call.name != "__getitem__" or call.args[0].ndim != 3 or len(call.args[0]) < 2:
        return None
    stack, index = call.args
    is_one = isinstance(index, Tensor) and not index.ndim and not indexing.is_mask(index)
    return int(index) % len(stack) if is_one or type(index) is int else None


def site_of(call: Call) -> Site | None:
    """A rule's reading of the call, if only its weights are shared."""
    rule = RULES.get(call.func)
    site = rule(*call.args, **call.kwargs) if rule else None
    if site is None or site.input.is_complex():  # the rules leave out the conjugates
        return None
    if site.input.layout is not torch.strided:
        return None
    weights = set(map(id, site.weights))
    for key, tag in call.tags.items():
        if (type(tag) is Shared) != (key in weights):
            return None
    return site


class Meeting:
    """Keeps shared values out of the batch's graph, and taps their gradients instead.

    Args:
        rows: The owned rows that its calls take for the examples.
    """

    def __init__(self, tags: Tags, taps: Taps, rows: Owners | None = None) -> None:
        self._tags, self._taps, self._rows = tags, taps, rows

    def _own(self, axis: Axis) -> Axis | Owned:
        return axis if self._rows is None else Owned(axis, self._rows)

    def _may_pair(self, constant: Tensor, dim: int) -> bool:
        """An owned row's place depends on the other examples, so it may decide nothing."""
        return self._rows is None or owned.is_uniform(constant, dim)

    def with_rows(self, call: Call) -> tuple[Any, Any]:
        """``with_batch``, for a call with owned rows."""
        if any(map(call.axis, call.tensors)) and (plain := owned.regular(call)):
            return self.with_batch(plain)
        if call.name in ("__getitem__", "index_select") and (found := self._by_owner(call)):
            return found
        if any(owned.target_of(call, tensor) is not None for tensor in call.tensors):
            raise Unsupported(owned.PLACES)
        if (found := owned.as_examples(call)) is None:
            raise Unsupported(MIXES)
        each, rows = found
        out, tag = Meeting(self._tags, self._taps, rows).with_batch(each)
        return out, owned.lifted(each, out, tag, rows)

    def _by_owner(self, call: Call) -> tuple[Any, Any] | None:
        """For ``values[batch]``, where a shared value has a row for each graph."""
        values, index = call.tensors[0], call.tensors[-1]
        tag, into = _shared(call, values), owned.target_of(call, index)
        if not tag or into is None or into.inner != 1 or values.shape[:1] != (call.size,):
            return None
        each = call.assuming(values, Axis(0))
        if type(own := following.made(each, call.run(detached(call)), {Axis})) is not Owned:
            return None
        rows = self._with_rows(values, tag, Axis(-values.ndim), call.size, call.name)
        return call.run({id(values): rows}), own

    def grouped(self, call: Call) -> tuple[Any, Any]:
        """A product of each run of rows with its own matrix."""
        experts, (x, weight, *_) = segments.experts_of(call), call.tensors
        tag = _shared(call, weight)
        if experts is None or tag is None:
            raise Unsupported(segments.NOT_SORTED)
        axis = WHOLE if call.size < 2 else Owned(Axis(0), owned.rows_along(call, x, 0))  # type: ignore[arg-type]
        site = linear.stacked(x, weight, experts)
        own = self._own(WHOLE) if axis == WHOLE else axis
        return self._taps.site(call.run(detached(call)), own, site, [tag], call.name), axis

    def with_batch(self, call: Call) -> tuple[Any, Any]:
        """Run a call on both shared values and the batch. Return its result, and that's tag."""
        rule = rule_for(call.func)
        site = site_of(call)
        if site is not None:
            out = call.run(detached(call))
            axis = WHOLE if call.size < 2 else rule(call, out)
            if not isinstance(axis, Axis) or axis != call.axis(site.input):
                return out, axis if isinstance(axis, Lost) else no_rule(call)
            tags = [_shared(call, weight) for weight in site.weights]
            return self._taps.site(out, self._own(axis), site, tags, call.name), axis
        if call.is_in_place and _shared(call, call.tensors[0]):
            raise Unsupported(_IN_PLACE)
        if call.size < 2 and (rule is not functions.unknown or call.name == "__setitem__"):
            return call.run(self._whole(call)), WHOLE
        if rule is products.product:
            return self._product(call)
        if call.name in _MAPPED:
            return self._mapped(call, rule)
        return self._broadcast(call, rule)

    def _broadcast(self, call: Call, rule: functions.Rule) -> tuple[Any, Any]:
        """A function that broadcasts, or joins, its operands along the examples' axis."""
        axis = indexing.written(call)[1] if call.name == "__setitem__" else functions.aligned(call)
        is_broadcast = rule in (functions.pointwise, functions.attention, functions.stack)
        is_joined = rule is functions.cat and not functions.joins_examples(call)
        is_broadcast |= call.name in _ALSO_BROADCAST
        if axis is None or not (is_broadcast or is_joined or rule is losses.pointwise_loss):
            raise Unsupported(no_rule(call))
        batch = [tensor for tensor in call.tensors if call.axis(tensor)]
        length = batch[0].shape[call.axis(batch[0]).dim]  # type: ignore[union-attr]
        swaps = self._for_each_example(call, axis, length)
        for scalar in call.tensors:  # one without axes does not decide the result's type
            if not scalar.ndim and id(scalar) in swaps:
                dtypes = [t.dtype for t in call.tensors if t.ndim and t.is_floating_point()]
                dtype = functools.reduce(torch.promote_types, dtypes or [scalar.dtype])
                swaps[id(scalar)] = swaps[id(scalar)].to(dtype)
        out = call.run(swaps)
        return out, indexing.written(call)[0] if out is None else rule(call, out)

    def _whole(self, call: Call) -> dict[int, Tensor]:
        return {
            id(tensor): self._taps.spread(tensor, tag, tensor.shape, self._own(WHOLE), call.name)
            for tensor in call.tensors
            if (tag := _shared(call, tensor))
        }

    def _for_each_example(self, call: Call, from_end: Axis, length: int) -> dict[int, Tensor]:
        """The shared operands, each with ``length`` rows along an axis counted from the end."""
        return {
            id(tensor): self._with_rows(tensor, tag, from_end, length, call.name)
            for tensor in call.tensors
            if (tag := _shared(call, tensor))
        }

    def _with_rows(
        self, value: Tensor, tag: Shared, from_end: Axis, length: int, function: str
    ) -> Tensor:
        shape = [1] * (-from_end.dim - value.ndim) + list(value.shape)
        axis = Axis(len(shape) + from_end.dim, from_end.inner)
        if shape[axis.dim] == 1:
            shape[axis.dim] = length
            return self._taps.spread(value, tag, shape, self._own(axis), function)
        if (tag.origin[1] if tag.origin else tag).param is not None:
            raise Unsupported(
                Lost(
                    "pairs the rows of a parameter with the examples of the batch; give the "
                    "parameter a size of 1 along that axis"
                )
            )
        # The value has rows already: it was broadcast, or made from constants of the batch's size.
        is_hooked = _torch_compat.has_hooks(value)  # only autograd's own way back runs a hook
        if tag.recipe is not None and not is_hooked:
            recipe, versions = tag.recipe
            is_intact = versions == list(map(_version, [value, *recipe.tensors]))
            if is_intact and (found := self._again(value, recipe, axis, function)) is not None:
                return found
        if not length:
            return value.detach()
        source, *others = tag.sources
        may_skip = not (others or is_hooked or _torch_compat.has_hooks(source.tensor))
        if may_skip and (found := self._in_source(value, axis, source, function)) is not None:
            return found
        if self._rows is not None:
            raise Unsupported(owned.BY_PLACE)
        if value.numel() * self._taps.size > _LARGEST_DEAL:
            raise Unsupported(
                Lost(
                    "is given a large value that is made from parameters once for each example; "
                    "make it once, and expand it over the batch as the last step"
                )
            )
        return self._taps.deal(value, tag, axis, function)

    def _again(self, value: Tensor, recipe: Call, axis: Axis, function: str) -> Tensor | None:
        """Make a value anew, from operands of which each example has its own."""
        first, length = recipe.tensors[0], value.shape[axis.dim]
        from_end, tag = Axis(axis.dim - value.ndim, axis.inner), _shared(recipe, first)
        constants = (t for t in recipe.tensors if t.ndim >= -from_end.dim and not recipe.tag(t))
        if not all(self._may_pair(each, from_end.dim) for each in constants):
            return None
        if recipe.name == "einsum":
            parsed = products.subscripts(recipe)
            is_plain = parsed is not None and self._rows is None
            return self._einsum(recipe, *parsed, axis, length) if parsed and is_plain else None
        if recipe.name in _FLIPS and tag is not None:
            if from_end.dim >= -2:
                return None
            return recipe.run({id(first): self._with_rows(first, tag, from_end, length, function)})  # type: ignore[no-any-return]
        if recipe.name in _BROADCASTS and not _is_copies(first, value):
            shape = list(value.shape)
            shape[axis.dim] = axis.inner
            is_tiled = list(first.shape) == shape and length == axis.inner * self._taps.size
            if is_tiled and tag is not None and self._rows is None:
                return self._taps.tile(value, first, tag, axis, function)
            return None
        swaps = self._for_each_example(recipe, from_end, length)
        if recipe.name in _BROADCASTS:
            return next(iter(swaps.values())).expand(value.shape)
        return recipe.run(swaps)  # type: ignore[no-any-return]

    def _in_source(self, value: Tensor, axis: Axis, source: Source, function: str) -> Tensor | None:
        """A view of a rule's result, whose constant input thus has a row for each example."""
        whole, site = source.tensor, source.site
        is_view = value is whole or _torch_compat.base_of(value) is whole
        if site is None or source.before or not is_view or _version(whole) != source.version:
            return None
        step, size = axis.inner * value.stride(axis.dim), len(self._rows or ()) or self._taps.size
        offset = int(value.storage_offset() - whole.storage_offset())
        own = locate(whole, 0, step, size) if locate(value, offset, step, size) == axis else None
        call = source.call
        if own is None or own.dim >= site.input.ndim or not self._may_pair(site.input, own.dim):
            return None
        original = next(
            tensor for tensor in call.tensors if not any(tensor is w for w in site.weights)
        )
        if rule_for(call.func)(call.assuming(original, own), whole) != own:
            return None
        tags = [
            None if param is None else Shared(source.name, param=param) for param in source.params
        ]
        out = self._taps.site(whole.detach(), self._own(own), site, tags, function)
        if value is whole:
            return out
        return out.as_strided(value.shape, value.stride(), value.storage_offset())

    def _mapped(self, call: Call, rule: functions.Rule) -> tuple[Any, Any]:
        """Under ``vmap``, with a copy of the shared operands for each example."""
        plain = call.run(detached(call))
        axis, size = rule(call, plain), call.size if self._rows is None else len(self._rows)
        if not isinstance(axis, Axis):
            raise Unsupported(axis)
        if not plain.numel():
            return plain, axis
        if call.name == "gather" and (call.argument(1, ("dim",)) - axis.dim) % plain.ndim:
            from_end, length = Axis(axis.dim - plain.ndim, axis.inner), plain.shape[axis.dim]
            if call.tensors[0].shape[axis.dim] != length:  # it pairs the source's rows with them
                raise Unsupported(no_rule(call))
            return call.run(self._for_each_example(call, from_end, length)), axis
        each = {id(t): by_example(t, own, size) for t in call.tensors if (own := call.axis(t))}
        for value in call.tensors:
            if tag := _shared(call, value):
                is_large = value.numel() * size > _LARGEST_DEAL
                if is_large and (tag.param is None or self._rows is not None):
                    raise Unsupported(no_rule(call))
                new_axis = Axis(-1 - value.ndim)
                each[id(value)] = self._with_rows(value, tag, new_axis, size, call.name)
        mapped = torch.vmap(lambda *own: call.run(dict(zip(each, own, strict=True))))
        try:
            out = mapped(*each.values())
        except RuntimeError:
            out = None
        if out is None or out.shape != by_example(plain, axis, size).shape:
            raise Unsupported(no_rule(call))  # a shared operand has rows already
        out = out.unflatten(axis.dim + 1, (-1, axis.inner)).movedim(0, axis.dim + 1)
        return out.flatten(axis.dim, axis.dim + 2), axis

    def _product(self, call: Call) -> tuple[Any, Any]:
        """Any product, as an einsum in which the shared operands get the examples' axis too."""
        axis, parsed = products.product(call, None), products.subscripts(call)
        if not isinstance(axis, Axis) or parsed is None:
            raise Unsupported(axis)
        x, weight = parsed[0][0], parsed[0][-1]
        is_stack = parsed[1] == ["Amk", "Akn"] and len(x) == len(weight) and len(call.tensors) == 2
        if is_stack and axis.dim == 1 and call.axis(x) and (tag := _shared(call, weight)):
            rows = x.shape[1] // (call.size if self._rows is None else max(len(self._rows), 1))
            matrices = torch.arange(len(x), device="cpu").repeat_interleave(rows)
            site, out = linear.stacked(x, weight, matrices), call.run(detached(call))
            return self._taps.site(out, self._own(axis), site, [tag], call.name), axis
        if len(parsed[0]) == len(call.tensors):
            return self._einsum(call, *parsed, axis), axis
        alpha, beta = (call.kwargs.get(name, 1) for name in ("alpha", "beta"))
        if call.is_in_place or not beta or not any(map(call.axis, parsed[0])):
            raise Unsupported(no_rule(call))
        out = self._einsum(call, *parsed, axis) * alpha
        added, from_end = call.tensors[0], Axis(axis.dim - out.ndim, axis.inner)
        if tag := _shared(call, added):
            added = self._with_rows(added, tag, from_end, out.shape[axis.dim], call.name)
        return out.add(added, alpha=beta), axis

    def _einsum(
        self,
        call: Call,
        tensors: Sequence[Tensor],
        letters: Sequence[str],
        result: str,
        axis: Axis,
        length: int = 0,
    ) -> Tensor:
        letter, operands, terms = result[axis.dim], [], []
        length = next((t.shape[own.dim] for t in tensors if (own := call.axis(t))), length)
        for tensor, names in zip(tensors, letters, strict=True):
            if tag := _shared(call, tensor):
                names = names if letter in names else letter + names
                from_end = Axis(names.index(letter) - len(names), axis.inner)
                tensor = self._with_rows(tensor, tag, from_end, length, call.name)
            operands.append(tensor)
            terms.append(names)
        return torch.einsum(f"{','.join(terms)}->{result}", *operands)

    def alone(self, call: Call) -> Any:
        """Run a call on shared values and constants, in a graph of its own."""
        if _torch_compat.saved_tensor_hooks() is None and not self._taps.frees_params:
            return self._alone(call)
        pack = _copy if self._taps.frees_params else Tensor.detach
        with saved_tensors_hooks(pack, lambda tensor: tensor):  # outside any checkpoint
            return self._alone(call)

    def _alone(self, call: Call) -> Any:
        given = {id(t): (t, tag) for t in call.tensors if (tag := _shared(call, t))}
        name = next(iter(given.values()))[1].name
        site, before = self._shared_site(call)
        if call.name == "embedding" and call.argument(5, ("scale_grad_by_freq",)):
            raise refusal(name, dataclasses.replace(no_rule(call), function=call.name))
        if (
            site is not None
            and (before or not site.input.requires_grad)
            and _matrix_number(call) is None
            and all(tag.param is t for t, tag in given.values() if t is not site.input)
        ):
            params = [weight if id(weight) in given else None for weight in site.weights]
            name = next(given[id(param)][1].name for param in params if param is not None)
            kept = site._replace(input=_copy(site.input))
            source = self._source(call.run(detached(call)), params, name, call, kept)
            source.before = before
            self._tags.set(source.tensor, Shared(name, (source,), version=_version(source.tensor)))
            return source.tensor
        sources: list[Source] = []
        swaps = {}
        for key, (tensor, tag) in given.items():
            if not tag.sources:
                sources.append(self._source(tensor.detach(), [tensor], tag.name, call))
                swaps[key] = sources[-1].tensor
            sources += tag.sources
            if tag.sources and _version(tensor) != tag.version:  # others were written to its base
                base = _torch_compat.base_of(tensor)
                sources += getattr(base is not None and self._tags.get(base), "sources", ())
        out = call.run(swaps)
        results = call.tensors[:1] if call.name == "__setitem__" else _torch_compat.tensors_in(out)
        for result in results:
            if any(result is alias for alias in swaps.values()) and result is out:
                return call.tensors[0]  # a cast that had nothing to do
            if result.requires_grad and (call.is_in_place or id(result) not in given):
                tag = Shared(name, tuple(dict.fromkeys(sources)), version=_version(result))
                self._describe(tag, call, result)
                self._tags.overwrite(result, tag) if call.is_in_place else self._tags.set(
                    result, tag
                )
        return out

    def _shared_site(self, call: Call) -> tuple[Site | None, Any]:
        """The call's rule, and ``Source.before`` if it is a linear layer on a shared value."""
        if call.func is not functional.linear:
            return site_of(call), None
        (x, weight, *_), tag = call.tensors, _shared(call, call.tensors[0])
        others = {key: own for key, own in call.tags.items() if key != id(x)}
        if tag is None or tag.param is not None or id(weight) not in others or weight.ndim != 2:
            return site_of(call), None
        kept = _copy(weight) if self._taps.frees_params else weight.detach()
        return site_of(call.retagged(others, call.size)), (x, tag, kept)

    def _source(
        self, value: Tensor, params: Sequence[Any], name: str, call: Call, site: Site | None = None
    ) -> Source:
        if _torch_compat.is_vmapped():
            raise refusal(name, Lost("is called under vmap; call it on the whole batch", call.name))
        tensor = aliased(value)  # so that a write to a parameter's .data reaches the parameter
        reason = (
            "makes a value from parameters alone that reaches the loss without meeting the batch, "
            "as a penalty does; use weight_decay, or add the value to each example's output"
        )
        self._taps.forbid(tensor, refusal(name, Lost(reason, call.name)))
        return Source(tensor, get_gradient_edge(tensor), params, name, call, _version(tensor), site)

    def _describe(self, tag: Shared, call: Call, result: Tensor) -> None:
        """Note how a value was made, where that gives a cheaper way back than autograd's."""
        first = _shared(call, call.tensors[0])
        if call.is_in_place:
            return
        source, number = call.tensors[0], _matrix_number(call)
        is_flip = call.name in _FLIPS and _flips_matrices(source, result)
        moved: Callable[[Any], Any] | None = None
        if call.name in CASTS and source.device == result.device:
            moved = shared.of_cast
        elif is_flip:
            moved = functools.partial(shared.of_transpose, result.shape)
        elif number is not None:
            moved = functools.partial(shared.of_matrix, result.shape, number)
        elif rule_for(call.func) in _VIEWS and _is_same(source, result):
            moved = shared.of_view
        tag.origin = (source, first, moved) if first and moved else None
        if is_flip or call.name in (*_BROADCASTS, "einsum") or call.name.strip("_") in _REPEATABLE:
            tag.recipe = call, list(map(_version, [result, *call.tensors]))
