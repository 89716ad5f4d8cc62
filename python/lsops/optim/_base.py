"""What the smoothing optimizers share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _checks, _sharding, _torch_compat
from .._ops import dispatch
from .._smooth import by_device, with_gradients
from .._smoothing import GEOMETRY, Smoothing, geometry
from ._feed import Feed

Call = Callable[..., None]  # ``dispatch.call``, or its counterpart for shards
_TIED = (
    "to tie weights, use one Parameter in both places, as in F.linear(h, layer.weight.T), or put "
    "the two in different param groups"
)


class SmoothingOptimizer(torch.optim.Optimizer):
    """An optimizer whose param groups hold the fields of a ``Smoothing``."""

    _feed: Feed | None = None  # for the length of step_from

    @property
    def fuses_feed(self) -> bool:
        """Whether ``step_from`` takes clipped sums, and draws their noise in its own pass."""
        return False

    def step_from(self, feed: Feed) -> None:
        """``step()``, hooks and all, on a private optimizer's gradients. Not a public method."""
        self._feed = feed
        try:
            if self.fuses_feed:
                _torch_compat.step(self)
            else:
                self.step()
        finally:
            self._feed = None

    def _check_group(self, group: dict[str, Any]) -> None:
        _checks.nonnegative("lr", group["lr"])
        _checks.nonnegative("weight_decay", group["weight_decay"])
        _checks.nonnegative("sigma", group["sigma"])
        _checks.order(group["order"])

    def check_groups(self) -> None:
        """Check every group, so that no step fails halfway."""
        if not torch.compiler.is_compiling():  # there the operators check, when they run
            for index, group in enumerate(self.param_groups):
                self._check_group(group)
                _check_geometry(group, index)

    def _sigma(self, group: dict[str, Any]) -> Any:
        return 0.0 if self._feed is not None and self._feed.is_smooth else group["sigma"]

    def _launch_all(self) -> None:
        """Check everything, and then call ``_launch`` once for each group and device."""
        sums = None if self._feed is None else self._feed.sums
        if self._feed is None:  # whoever feeds a step has checked already
            self.check_groups()
        calls: list[tuple[Any, ...]] = []  # a group, and its parameters and gradients on one device
        is_sharded = False
        for group in self.param_groups:
            if sums is None:
                params, grads = with_gradients(group["params"])
            else:
                params = [param for param in group["params"] if param in sums]
                grads = [sums[param] for param in params]
            calls += [(group, *lists) for lists in by_device(group["layerwise"], params, grads)]
            is_sharded = is_sharded or _sharding.any_sharded(params)
        with torch.no_grad():
            if is_sharded:
                return self._launch_sharded(calls)
            for call in calls:
                try:
                    self._launch(dispatch.call, *call)
                except ValueError as error:
                    if "overlap in memory" not in str(error):
                        raise
                    raise ValueError(f"{error}; {_TIED}") from None

    @_torch_compat.uncompiled
    def _launch_sharded(self, calls: list[tuple[Any, ...]]) -> None:
        name = namer(self.param_groups)
        works = [_sharding.Work(Smoothing.of(group), p, g, name) for group, p, g in calls]
        sharded = _sharding.ShardedCalls(works)
        for call in calls:
            self._launch(sharded, *call)

    def _launch(
        self, call: Call, group: dict[str, Any], params: list[Tensor], grads: list[Tensor]
    ) -> None:
        raise NotImplementedError

    def _shared_arguments(
        self, group: dict[str, Any], device: torch.device
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The numbers and the other options that every step operator takes."""
        numbers = {
            "lr": group["lr"],
            "sigma": self._sigma(group),
            "weight_decay": group["weight_decay"],
        }
        options: dict[str, Any] = {
            "maximize": bool(group["maximize"]),
            "order": _checks.order(group["order"]),
            "layerwise": bool(group["layerwise"]),
            **geometry(group),
        }
        feed = self._feed
        if feed is not None:
            numbers["grad_scale"] = feed.grad_scale
        if feed is not None and feed.streams is not None:
            numbers["noise_scale"] = feed.noise_scale
            options.update(stream=feed.streams[device], lag=feed.lag)
            options.update(mechanism=feed.mechanism, secure_mode=feed.secure_mode)
        return numbers, options

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            self._check_group({**self.defaults, **param_group})
        super().add_param_group(param_group)
        try:  # only now are the parameters a list
            _check_geometry(self.param_groups[-1], len(self.param_groups) - 1)
        except (TypeError, ValueError, NotImplementedError):
            self.param_groups.pop()
            raise

    def __setstate__(self, state: dict[str, Any]) -> None:
        earlier = vars(self).get("param_groups", ())  # none when unpickling
        super().__setstate__(state)
        # The state of the torch.optim twin loads too, and takes this optimizer's smoothing.
        # One that has a sigma but no geometry is from a release that only flattened.
        self.defaults.update({**GEOMETRY, **self.defaults})
        for index, group in enumerate(self.param_groups):
            own = earlier[index] if index < len(earlier) else self.defaults
            for name, flat in GEOMETRY.items():
                group.setdefault(name, flat if "sigma" in group else own[name])
            for name in ("sigma", "order", "layerwise"):
                group.setdefault(name, own[name])


def _name(group: dict[str, Any], number: int, index: int) -> str:
    label = repr(group["param_names"][index]) if "param_names" in group else index
    return f"parameter {label} of group {number}"


def namer(groups: list[dict[str, Any]], first: int = 0) -> Callable[[Tensor], str]:
    """Names the parameters of these groups, for errors."""
    return lambda param: next(
        _name(group, number, index)
        for number, group in enumerate(groups, first)
        for index, each in enumerate(group["params"])
        if each is param
    )


def _check_geometry(group: dict[str, Any], number: int) -> None:
    if options := geometry(group):
        smoothing, params = Smoothing(**options), group["params"]
        smoothing.check(params, lambda index: _name(group, number, index))
        if _sharding.any_sharded(params):
            _sharding.check_smoothing(smoothing, params, namer([group], number))


def laid_out_as(param: Tensor, state: Tensor) -> Tensor:
    """``state``, or a copy with its parameter's strides, which spares each step one of its own."""
    if state.stride() == param.stride() or state.shape != param.shape:
        return state
    copy = torch.empty_like(param, dtype=state.dtype, device=state.device)
    return state if copy.stride() == state.stride() else copy.copy_(state)


def evaluate(closure: Callable[[], Any] | None) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()
