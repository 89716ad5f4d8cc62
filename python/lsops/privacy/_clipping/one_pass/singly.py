"""Calls a model's methods for images and sounds once for each example, where they loop in Python.

Such a loop reads the sizes of all the batch's images, which no tag can follow. Given one example,
it can mix nothing, and all that it makes is that example's. The rest of the model gets the joined
results, and takes the batch as a whole.
"""

import contextlib
import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .... import _torch_compat
from ..batches import Path, leaves, mapped, rebuilt
from .axes import IN_ROWS, MIXES, Lost, Owners, share_of

# Hugging Face's names for methods that treat each example on its own.
_METHODS = re.compile(r"get_(\w+_features|rope_index)")
_FOR_TEXT = re.compile(r"(language_model|text_model|lm_head)\b")  # which those never call
_PLAIN = (Tensor, type(None), bool, int, float, str)
Layout = dict[Path, int | None]  # the axis along which results are joined, or 0 for lists


def _names(kind: Any) -> list[str]:
    methods = ((name, getattr(kind, name)) for name in filter(_METHODS.fullmatch, dir(kind)))
    return [name for name, f in methods if getattr(f, "__module__", "").startswith("transformers")]


def _pads_with_images(layer: nn.Module) -> bool:
    """Whether it drops images of zeros."""
    return type(layer).__name__.startswith(("SmolVLM", "Idefics2", "Idefics3"))


@contextlib.contextmanager
def without_blank_images(layers: Iterable[nn.Module]) -> Iterator[None]:
    """Those models fail on a batch that has only such padding, as one unit's may."""

    def hook(layer: Any, args: Any, kwargs: Any) -> Any:
        images, ids = kwargs.get("pixel_values"), kwargs.get("input_ids")
        with _torch_compat.without_modes():
            if images is None or ids is None or (ids == layer.config.image_token_id).any():
                return None
            return None if images.any() else (args, kwargs | {"pixel_values": None})

    with contextlib.ExitStack() as stack:
        for layer in layers:
            if _pads_with_images(layer) and hasattr(layer, "get_image_features"):
                stack.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        yield


class Singly:
    """Knows which of a model's methods cannot be followed on a batch, and how to join results."""

    def __init__(self, model: nn.Module) -> None:
        layers = _torch_compat.layers_of(model)
        self.methods = [(layer, name) for layer in layers for name in _names(type(layer))]
        self._layouts: dict[Any, Layout] = {}
        inner = (each for layer in dict(self.methods) for each in layer.named_modules())
        units = (name for name, layer in inner if hasattr(layer, "unshard"))
        self._may_gather = any(name and not _FOR_TEXT.search(name) for name in units)

    @contextlib.contextmanager
    def installed(self, recording: Any) -> Iterator[None]:
        """Under FSDP, the ranks must call each sharded layer equally often."""
        with contextlib.ExitStack() as stack, without_blank_images(dict(self.methods)):
            is_wanted = recording.taps.size > 1 and not self._may_gather
            for key, (layer, name) in enumerate(self.methods if is_wanted else ()):
                if name not in vars(layer):
                    method = getattr(layer, name)
                    own = functools.partial(self._call, recording, key, method)
                    setattr(layer, name, functools.update_wrapper(own, method))
                    stack.callback(delattr, layer, name)
            yield

    def _call(self, recording: Any, key: int, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _torch_compat.without_modes():
            tags = _tags_of(recording, (args, kwargs), getattr(method.__self__, "config", None))
        if not tags:
            return method(*args, **kwargs)
        form, whole = (key, *tags, *kwargs), None
        if form not in self._layouts:
            whole, is_followed = recording.attempt(lambda: method(*args, **kwargs))
            if is_followed:
                return whole
        results = []
        for example in range(recording.taps.size):
            results += _for_one(recording, example, method, (args, kwargs), tags)
        if not results or not all(map(_is_tracked, leaves(results).values())):
            return method(*args, **kwargs)
        layout = self._layouts.get(form, {})
        if len(results) > 1:  # only then does the batch's own result show the layout
            self._layouts[form] = layout
        return _join(results, whole, layout, ())


def _is_tracked(result: Any) -> bool:
    """A number that came out would be one example's, and could be used for all."""
    return result is None or isinstance(result, Tensor) or (type(result) is tuple and not result)


def _tags_of(recording: Any, arguments: Any, config: Any) -> dict[Path, Any]:
    """The tensors' tags, unless something else might have an entry for each example."""
    found = leaves(arguments)
    tags = {path: recording.tags.get(v) for path, v in found.items() if isinstance(v, Tensor)}
    settings = {id(()), *map(id, getattr(config, "__dict__", {}).values())}
    is_plain = all(isinstance(value, _PLAIN) or id(value) in settings for value in found.values())
    return tags if is_plain and all(type(tag) in IN_ROWS for tag in tags.values()) else {}


def _for_one(
    recording: Any, example: int, method: Any, arguments: Any, tags: dict[Path, Any]
) -> list[Any]:
    """The method's result on copies of an example's rows, if it has any."""
    only = Owners(torch.tensor([example], device="cpu"))
    tag = Lost(MIXES.reason, "a use of one example's features", only=only)

    def own(path: Path, leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and (path in tags or recording.tags.get(leaf) is None):
            leaf = share_of(leaf, tags[path], recording.taps.size, example) if tags else leaf
            recording.tags.set_result(leaf := leaf.clone(), tag, leaf)
        return leaf

    with _torch_compat.without_modes():
        args, kwargs = mapped(arguments, own)
        given = _torch_compat.tensors_in((args, kwargs))
        is_blank = _pads_with_images(method.__self__) and not given[0].any()
        if is_blank or not any(map(Tensor.numel, given)):
            return []
    with recording.within(only):
        result, tags = method(*args, **kwargs), {}
    with _torch_compat.without_modes():
        return [mapped(result, own)]  # its constants may be made from values that it has read


def _join(parts: Sequence[Any], whole: Any, layout: Layout, path: Path) -> Any:
    """The examples' results in the form of the batch's own, which is given the first time."""
    first = parts[0]
    if isinstance(first, Tensor):
        with _torch_compat.without_modes():
            if whole is not None:
                sizes = map(sum, zip(*(part.shape for part in parts), strict=False))
                fits = [size == total for size, total in zip(sizes, whole.shape, strict=False)]
                layout[path] = fits.index(True) if any(fits) else None
            dim = layout.get(path)
            rests = {part.shape[:dim] + part.shape[(dim or 0) + 1 :] for part in parts}
        return first if dim is None or len(rests) > 1 else torch.cat(list(parts), dim)
    if not isinstance(first, (Mapping, list, tuple)):
        return first
    if whole is not None and not isinstance(first, Mapping):
        with _torch_compat.without_modes():  # an example without images may have an empty item
            count = sum(not isinstance(item, Tensor) or item.numel() > 0 for item in whole)
        layout |= {path: 0} if count == sum(map(len, parts)) else {}
    if path in layout:  # an item for each image
        return type(first)(item for part in parts for item in part)
    new = {
        key: _join([part[key] for part in parts], whole and whole[key], layout, (*path, key))
        for key in (first if isinstance(first, Mapping) else range(len(first)))
    }
    return rebuilt(first, new)
