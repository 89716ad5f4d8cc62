"""The optimizer of a script's own loop: it clips, counts, and releases a sum at each step."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ... import _checks, _torch_compat
from ..._noise import NoiseStream
from ...optim._base import evaluate
from .. import _optimizer_state, _release
from .._accounting.accountants import mechanism_of
from .._clipping.bounds import Bounds, is_per_layer
from .._clipping.grad_sample import GradSampleClipper
from .._clipping.one_pass.clipper import OnePassClipper
from .._clipping.released import mark_released
from .._distributed.ranks import Ranks
from .._noise_source import MECHANISMS, NoiseSource
from . import guards, refusals
from .forwards import Pass
from .installation import Installation, Wiring
from .marks import Marked
from .open_batch import OpenBatch, Spent
from .pickling import without_raw_gradients

Clipper = OnePassClipper | GradSampleClipper
_SETTINGS = ("expected_batch_size", "loss_reduction", "mechanism", "strategy", "secure_mode")
_UNPICKLED = (
    "this optimizer was pickled apart from its engine's loader and model, so its steps could not "
    "be counted; give it to make_private again, which resumes its budget"
)


def _inner_attribute(name: str) -> Any:
    return property(
        lambda self: getattr(self.original_optimizer, name),
        lambda self, value: setattr(self.original_optimizer, name, value),
    )


class PrivateOptimizer(_torch_compat.SeesGradScaler, Optimizer):
    """Makes any torch optimizer's steps differentially private. It reads ``p.grad_sample``.

    Adding or removing one example moves the clipped sum by at most C = ``max_grad_norm``, and each
    element of the sum gets noise of standard deviation (Gaussian) or scale (Laplace)
    ``noise_multiplier * C``. ``PrivacyEngine`` adds the sampling and the accounting.

    ================================================ ==============================================
    an example whose gradient holds NaN or infinity  contributes zero
    a trainable parameter without ``grad_sample``    gets noise alone; ``.grad`` is never applied
    an empty batch                                   a step of noise alone
    no ``grad_sample`` at all, or one used before    an error
    ================================================ ==============================================

    Args:
        optimizer: Takes the step. ``LSSGD`` does so in the pass that draws the noise, and leaves
            ``.grad`` None; any other optimizer leaves the noisy gradient in ``.grad``.
        noise_multiplier: The noise over the bound; 0 gives no privacy.
        max_grad_norm: The bound on each example's gradient, or a list with one bound for each
            trainable parameter.
        expected_batch_size: What the sum is divided by if ``loss_reduction`` is "mean". It must
            not be the size of the batch that was drawn.
        mechanism: "gaussian" clips in the L2 norm, "laplace" in the L1 norm.
        strategy: "noise_then_smooth" smooths the noisy sum. "smooth_then_noise" smooths each
            example before it is clipped, and "sharpen" sharpens both. Those two need one of
            ``lsops.optim``'s optimizers.
        secure_mode: Refuse a seed, and make each normal draw from four.
        noise: The source of noise; by default, a stream with a key from the operating system.
    """

    state = _inner_attribute("state")
    param_groups = _inner_attribute("param_groups")
    defaults = _inner_attribute("defaults")

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        noise_multiplier: float,
        max_grad_norm: float | Sequence[float],
        expected_batch_size: float | None,
        loss_reduction: str = "mean",
        mechanism: str = "gaussian",
        strategy: str = "noise_then_smooth",
        secure_mode: bool = False,
        noise: NoiseStream | None = None,
        _wiring: Wiring | None = None,
    ) -> None:
        _checks.choice("mechanism", mechanism, MECHANISMS)
        _checks.choice("strategy", strategy, _release.STRATEGIES)
        _checks.choice("loss_reduction", loss_reduction, ("mean", "sum"))
        _release.check_optimizer(optimizer, strategy)
        if expected_batch_size is not None:
            _checks.positive("expected_batch_size", expected_batch_size)
        elif loss_reduction == "mean":
            raise ValueError("loss_reduction='mean' needs an expected_batch_size, got None")
        self.original_optimizer, self.noise_multiplier = optimizer, noise_multiplier
        self.expected_batch_size, self.loss_reduction = expected_batch_size, loss_reduction
        self._wiring, self._ranks = _wiring, _wiring.ranks if _wiring else Ranks()
        self._sum = self._ranks.Sum(optimizer, max_grad_norm, mechanism, strategy)
        device = self._sum.device_of(self._sum.trainable())
        self._source = NoiseSource(noise, mechanism, secure_mode, device)
        self._step_hooks: list[Callable[[Any], None]] = []
        self._is_unpickled = False
        self._assemble()

    def _assemble(self) -> None:
        """Make the parts that no copy shares, and that hold nothing between batches."""
        Optimizer.__setstate__(self, {})  # torch's hook tables
        torch.nn.Parameter.__getstate__ = without_raw_gradients  # type: ignore[assignment]
        wiring = self._wiring
        self._ledger = wiring.ledger if wiring else None
        self._batch = OpenBatch(wiring.sampler if wiring else None)
        self._installation = wiring and Installation(wiring, self._sum, self.loss_reduction)
        self._tracker = self._installation.clipper if self._installation else None
        self._stored = GradSampleClipper(self._sum)
        self._batches = 1

    @property
    def params(self) -> list[Tensor]:
        """The trainable parameters."""
        return self._sum.trainable()

    @property
    def mechanism(self) -> str:
        return self._sum.mechanism

    @property
    def strategy(self) -> str:
        return self._sum.strategy

    @property
    def secure_mode(self) -> bool:
        return self._source.secure_mode

    @property
    def noise_multiplier(self) -> float:
        return self._noise_multiplier

    @noise_multiplier.setter
    def noise_multiplier(self, value: float) -> None:
        self._noise_multiplier = _checks.nonnegative("noise_multiplier", value)

    @property
    def max_grad_norm(self) -> float:
        """The bound on a whole gradient. Assigning a number scales per-layer bounds alike."""
        return self._sum.bounds.sensitivity

    @max_grad_norm.setter
    def max_grad_norm(self, value: float | Sequence[float]) -> None:
        if is_per_layer(value):
            self._sum.bounds = Bounds(value, self.params, self.mechanism)
        else:
            self._sum.bounds = self._sum.bounds.scaled_to(value)

    @property
    def max_grad_norms(self) -> list[float] | None:
        """A copy of the per-layer bounds, if there are any."""
        value = self._sum.bounds.value
        return list(value) if isinstance(value, list) else None

    @max_grad_norms.setter
    def max_grad_norms(self, value: Sequence[float]) -> None:
        self.max_grad_norm = list(value)

    @property
    def accumulated_iterations(self) -> int:
        """How many batches this step holds, for an accountant's hook."""
        return self._stored.count() or self._batches

    def attach_step_hook(self, fn: Callable[[Any], None]) -> None:
        """Also call ``fn(optimizer)`` before each update. Earlier hooks stay."""
        if "get_optimizer_hook_fn" in getattr(fn, "__qualname__", ""):
            accountant: Any = inspect.getclosurevars(fn).nonlocals.get("self")
            if (mechanism_of(accountant), self.mechanism) == MECHANISMS:
                raise ValueError(
                    "a Gaussian accountant cannot count Laplace steps; use PrivacyEngine, which "
                    "picks the accountant"
                )
        self._step_hooks.append(fn)

    def signal_skip_step(self, do_skip: bool = True) -> None:
        """Say whether a coming ``step()`` holds only a part of its batch, and is not the last."""
        self._batch.signal(do_skip)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.original_optimizer.add_param_group(param_group)

    @_torch_compat.as_step
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one private step, and return the closure's loss."""
        try:
            return self._step(evaluate(closure))
        finally:
            if self._wiring:
                self._wiring.sampler.book.rest()

    def _step(self, loss: Any) -> Any:
        total, ledger, clipper = self._sum, self._ledger, self._clipper()
        installation = self._installation
        is_idle = not (total.is_open or clipper.count())
        if is_idle and _optimizer_state.is_being_initialized(self.original_optimizer):
            mark_released(param.grad for param in total.everything())
            self.original_optimizer.step()
            return loss
        self._check_step()
        try:
            if not self._clip(clipper):
                return loss
            if installation and ledger:
                refusals.check_buffers(installation.root)
                installation.earlier.before_step()
                ledger.check_room(installation.earlier.taken)
            spent = self._batch.settle(ledger)
        except BaseException as error:
            self._abandon()
            self._ranks.tell(error)
            raise

        sensitivity, multiplier = total.release(), self._noise_multiplier
        if spent.is_stand_in:
            total.drop_stand_in()
        self._ranks.before_release(multiplier / spent.repeats, sensitivity, ledger)
        if ledger:
            ledger.record(multiplier / spent.repeats, spent.rate, total.elements)
        noise_scale = self._ranks.release(total, self._source, multiplier * sensitivity, ledger)

        hooks = [functools.partial(hook, self) for hook in self._step_hooks]
        gain = self._gain(spent)
        _release.update(total, self._source, noise_scale, gain, clipper.stores_examples, hooks)
        if installation:
            installation.earlier.after_step(total.trainable())
        return loss

    def _clipper(self) -> Clipper:
        """The tracker, unless the script has set ``grad_sample`` in place of a backward pass."""
        tracker = self._tracker
        return (
            tracker if tracker and (tracker.count() or not self._stored.count()) else self._stored
        )

    def _clip(self, clipper: Clipper) -> bool:
        """Add the waiting examples to the sum, and say whether they complete a batch."""
        total, batch = self._sum, self._batch
        if clipper is self._stored:
            passes = list(map(_pass_of, self._stored.batches()))
        else:
            passes = self._installation.forwards.take(clipper.count())  # type: ignore[union-attr]
        held = sum(each.size for each in batch.passes)
        if total.rows < held:  # a zero_grad() has dropped them
            batch.passes = []
        elif batch.is_left_for(passes):
            if total.rows > held:
                raise ValueError("this batch was dropped too, since it was joined with those parts")
            total.discard()
        total.prepare()
        with torch.no_grad(), _torch_compat.without_subclasses():
            clipper.add()
        for param in total.everything():
            param.grad = None
        for param, tensor in total.of.items():
            param.summed_grad = tensor  # type: ignore[attr-defined]
        return batch.add(passes, total.rows, self.loss_reduction == "mean")

    def _abandon(self) -> None:
        if self._tracker:
            self._tracker.discard()
        self._sum.discard()
        self._batch.abandon()

    @_torch_compat.uncompiled  # torch 2.11 cannot trace a change to an optimizer's attribute
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear ``.grad`` and ``grad_sample``, and ``summed_grad`` unless a batch is under way."""
        if not self._batch.passes:
            self._sum.discard()
        for param in self._sum.everything():
            param.grad = None  # zeros would look like a gradient that has no examples
            if not self._batch.passes:
                param.summed_grad = None  # type: ignore[attr-defined]
        self._stored.discard()
        if self._tracker:
            self._tracker.discard()
        if type(self.original_optimizer).zero_grad is not Optimizer.zero_grad:
            self.original_optimizer.zero_grad(set_to_none)

    def _check_step(self) -> None:
        if "found_inf" in vars(self):
            del self.found_inf, self.grad_scale  # type: ignore[attr-defined]
            raise RuntimeError(
                "a private optimizer cannot be used with GradScaler, which would have it clip "
                "scaled gradients and skip steps by the raw data; use bfloat16, which needs none"
            )
        if self._is_unpickled:
            raise RuntimeError(_UNPICKLED)
        if (self._ledger or self._step_hooks) and _is_capturing():
            raise RuntimeError(
                "a step that is accounted, or has step hooks, cannot be captured in a CUDA graph: "
                "its replays would not be counted"
            )
        if self.loss_reduction == "mean":
            _checks.positive("expected_batch_size", self.expected_batch_size)
        _release.check_update(self._sum, self._noise_multiplier)
        if self._ledger is None:
            guards.check_uncounted(self._sum.everything())
        else:
            refusals.check_ranks(self._ranks)

    def _gain(self, spent: Spent) -> float:
        self._batches = spent.batches
        if self.loss_reduction == "sum" or self.expected_batch_size is None:
            return 1.0
        return 1 / (self.expected_batch_size * self._ranks.size * spent.batches)

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's state, with the settings and the spent budget under "privacy"."""
        for pre_hook in _torch_compat.state_hooks(self, "state_dict_pre"):
            pre_hook(self)
        state = _optimizer_state.pack(self._sum, self._source, self._ledger, self._noise_multiplier)
        for post_hook in _torch_compat.state_hooks(self, "state_dict_post"):
            state = post_hook(self, state) or state
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume, or change nothing. The saved budget is added to what has been spent here."""
        state = dict(state_dict)
        for pre_hook in _torch_compat.state_hooks(self, "load_state_dict_pre"):
            state = pre_hook(self, state) or state
        multiplier = _optimizer_state.load(state, self._sum, self._source, self._ledger)
        self._noise_multiplier = self._noise_multiplier if multiplier is None else multiplier
        self._stored.discard()
        self._abandon()
        if self._installation:
            self._installation.earlier.before_step()
            self._installation.earlier.after_step(self.params)
        for post_hook in _torch_compat.state_hooks(self, "load_state_dict_post"):
            post_hook(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PrivateOptimizer":
        """A copy goes with a copy of the model, and spends the same engine's budget."""
        twin = memo[id(self)] = object.__new__(type(self))
        own = _torch_compat.without_hooks(self)
        del own["_installation"], own["_tracker"], own["_batch"], own["_stored"]
        vars(twin).update(copy.deepcopy(own, memo))
        twin._assemble()
        if self._installation and self._installation.is_installed:
            start(twin)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """Public objects only. The budget goes along, for ``make_private`` to resume."""
        settings = {name: getattr(self, name) for name in _SETTINGS}
        settings |= {"noise_multiplier": self.noise_multiplier, "noise": self._source.stream}
        return {
            "optimizer": self.original_optimizer,
            "settings": {**settings, "max_grad_norm": self._sum.bounds.value},
            "hooks": self._step_hooks,
            "budget": _optimizer_state.budget_text(self.original_optimizer),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        PrivateOptimizer.__init__(self, state["optimizer"], **state["settings"])
        self._step_hooks, self._is_unpickled = state["hooks"], state["budget"] is not None
        if self._is_unpickled:
            _optimizer_state.leave_budget(self.original_optimizer, state["budget"])

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.original_optimizer!r}, "
            f"noise_multiplier={self._noise_multiplier}, max_grad_norm={self._sum.bounds.value}, "
            f"mechanism={self.mechanism!r}, strategy={self.strategy!r})"
        )


def start(optimizer: PrivateOptimizer) -> None:
    """Once nothing can fail: go on the model, and have the inner optimizer carry the budget."""
    assert optimizer._installation is not None
    assert optimizer._ledger is not None
    optimizer._installation.install()
    optimizer._installation.earlier.take(_optimizer_state.spent_by(optimizer.original_optimizer))
    _optimizer_state.carry(optimizer.original_optimizer, optimizer._ledger, optimizer._source)


def stream_of(optimizer: PrivateOptimizer) -> NoiseStream:
    return optimizer._source.stream


def _pass_of(samples: Tensor) -> Pass:
    """Per-example gradients have a ticket if the script has made them from the batch in torch."""
    size = len(samples) if samples.ndim else 0
    is_known = type(samples) is Marked and samples.lsops_trace.size == size
    return Pass(size, samples.lsops_trace.rows if is_known else None)  # type: ignore[attr-defined]


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
