"""Opacus's engine, with this package's optimizer, sampling and accounting."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import opacus
import torch
from opacus.optimizers import DPOptimizer
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from .. import _checks
from .._noise import NoiseStream
from . import _accountants, _budget, _checkpoints, _ghost, _hooks, _loaders, _models, _repairs
from ._bounds import is_per_layer
from ._ledger import Ledger, PoissonLedger
from ._optimizer import PrivateOptimizer
from ._settings import MECHANISMS, STRATEGIES, check_noise

_MODES = ("hooks", "functorch", "ew", "ghost", "no_op")
_ACCOUNTANT_OPTIONS: tuple[str, ...] = ("alphas", "eps_error", "delta_error")
_TOLERANCE = 0.005  # of the target epsilon


class PrivacyEngine(opacus.PrivacyEngine):
    """Makes a model, an optimizer and a loader train privately, and counts what that spends.

    The epsilon holds for data sets that differ by one added or removed example, provided that each
    example's loss depends on that example alone and that each step uses one new batch of the
    returned loader.

    Args:
        accountant: "prv" or "rdp", for Gaussian noise. Laplace noise has its own accountant.
        secure_mode: Refuse a seed, and make each normal draw from four.
        mechanism, strategy, noise: As for ``PrivateOptimizer``; ``make_private`` may override them.
            A seeded ``noise`` also makes the batches repeatable.
    """

    def __init__(
        self,
        *,
        accountant: str = "prv",
        secure_mode: bool = False,
        mechanism: str = "gaussian",
        strategy: str = "noise_then_smooth",
        noise: NoiseStream | None = None,
    ) -> None:
        # Opacus's constructor would ask for torchcsprng, or warn that the noise is not secure.
        _checks.choice("mechanism", mechanism, MECHANISMS)
        _checks.choice("strategy", strategy, STRATEGIES)
        check_noise(noise, secure_mode)
        self.accountant = _accountants.create(accountant, mechanism)
        self.secure_mode = secure_mode
        self.secure_rng = None
        self.dataset: Any = None
        self._accountant_name, self._strategy, self._noise = accountant, strategy, noise
        self._accountant_options: dict[str, Any] = {}
        self._elements = 0  # the most that one step draws
        self._ledgers: list[Ledger] = []

    def make_private(  # type: ignore[override]
        self,
        *,
        module: nn.Module,
        optimizer: Optimizer,
        data_loader: DataLoader[Any],
        noise_multiplier: float,
        max_grad_norm: float | Sequence[float],
        criterion: Any = None,
        batch_first: bool = True,
        loss_reduction: str = "mean",
        poisson_sampling: bool = True,
        clipping: str = "flat",
        noise_generator: torch.Generator | None = None,
        grad_sample_mode: str = "hooks",
        wrap_model: bool = True,
        rand_on_empty: bool = False,
        mechanism: str | None = None,
        strategy: str | None = None,
        noise: NoiseStream | None = None,
    ) -> tuple[Any, ...]:
        """Return ``(module, optimizer, data_loader)`` for private training, as Opacus does.

        In ghost mode the criterion to train with comes before the loader. Give ``criterion`` in
        the other modes too, to have it checked.
        """
        ghost = grad_sample_mode == "ghost"
        mechanism = mechanism or _accountants.mechanism_of(self.accountant)
        strategy = strategy or self._strategy
        _check_modes(grad_sample_mode, clipping, max_grad_norm, rand_on_empty)
        _models.check_layers(module)
        _models.check_criterion(criterion, loss_reduction, ghost)
        if ghost:
            _ghost.check(module, mechanism, strategy, clipping)
        accountant = self._accountant_for(mechanism)
        secure_mode = self.secure_mode or getattr(optimizer, "secure_mode", False)
        noise = self._stream(noise, noise_generator, optimizer, secure_mode)
        inner = _inner(optimizer, module, mechanism, strategy)
        world_size = _models.world_size(module)
        sampling = _loaders.plan(
            data_loader,
            noise or NoiseStream(),
            poisson=poisson_sampling,
            world_size=world_size,
            batch_first=batch_first,
        )
        size = sampling.batch_size
        private = (_ghost.GhostOptimizer if ghost else PrivateOptimizer)(
            inner,
            noise_multiplier=noise_multiplier,
            max_grad_norm=max_grad_norm,
            expected_batch_size=size if world_size == 1 else size / world_size,
            loss_reduction=loss_reduction,
            mechanism=mechanism,
            strategy=strategy,
            secure_mode=secure_mode,
            noise=noise,
        )
        private._ledger = (PoissonLedger if poisson_sampling else Ledger)(accountant, sampling)
        private._world_size = world_size
        hooks = self._prepare_model(
            module,
            batch_first=batch_first,
            max_grad_norm=private.max_grad_norm,
            loss_reduction=loss_reduction,
            grad_sample_mode=grad_sample_mode,
            wrap_model=wrap_model,
        )
        _hooks.guard(inner)
        self.accountant = accountant
        self._elements = max(self._elements, _count_elements(inner))
        self._note_dataset(data_loader.dataset)
        self._ledgers.append(private._ledger)
        if poisson_sampling:
            hooks.forbid_grad_accumulation()
        else:
            warnings.warn(
                "poisson_sampling=False: each step is accounted without amplification by "
                "sampling, as if it used every example, so epsilon is far larger; its neighbours "
                "replace an example by one with no gradient, and do not add or remove it",
                stacklevel=2,
            )
        if not ghost:
            return hooks, private, sampling.loader
        if criterion is None:
            criterion = nn.CrossEntropyLoss(reduction=loss_reduction)
        criterion = _ghost.GhostCriterion(hooks, private, criterion, loss_reduction)
        return hooks, private, criterion, sampling.loader

    def make_private_with_epsilon(
        self,
        *,
        module: nn.Module,
        optimizer: Optimizer,
        data_loader: DataLoader[Any],
        target_epsilon: float,
        target_delta: float,
        epochs: float,
        max_grad_norm: float | Sequence[float],
        epsilon_tolerance: float | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """``make_private`` with the noise at which ``epochs`` passes spend ``target_epsilon``.

        They spend no more, and at most ``epsilon_tolerance`` less: by default, 0.5% of the target.
        Other keywords are ``make_private``'s, or the accountant's ``alphas``, ``eps_error`` and
        ``delta_error``.
        """
        options = {name: kwargs.pop(name) for name in _ACCOUNTANT_OPTIONS if name in kwargs}
        accountant = self._accountant_for(
            kwargs.get("mechanism") or _accountants.mechanism_of(self.accountant)
        )
        target = _checks.positive("target_epsilon", target_epsilon)
        if epsilon_tolerance is None:
            epsilon_tolerance = _TOLERANCE * target
        sampling = _loaders.plan(
            data_loader,
            NoiseStream(),
            poisson=kwargs.get("poisson_sampling", True),
            world_size=_models.world_size(module),
            batch_first=True,
        )
        if accountant.history:
            warnings.warn(
                "this engine has spent budget already; target_epsilon covers the new steps alone, "
                "so get_epsilon will report more",
                stacklevel=2,
            )
        multiplier = _budget.calibrate(
            accountant,
            target=target,
            tolerance=_checks.positive("epsilon_tolerance", epsilon_tolerance),
            delta=_budget.check_delta(
                "target_delta", target_delta, _accountants.mechanism_of(accountant)
            ),
            rate=sampling.rate,
            steps=math.ceil(_checks.positive("epochs", epochs) * sampling.steps * (1 - 1e-12)),
            elements=max(self._elements, _count_elements(optimizer)),
            options=options,
        )
        result = self.make_private(
            module=module,
            optimizer=optimizer,
            data_loader=data_loader,
            noise_multiplier=multiplier,
            max_grad_norm=max_grad_norm,
            **kwargs,
        )
        self._accountant_options = options
        return result

    def get_epsilon(self, delta: float) -> float:
        """An upper bound on the epsilon spent so far. It is infinite where none can be claimed."""
        delta = _budget.check_delta("delta", delta, _accountants.mechanism_of(self.accountant))
        spent = _budget.epsilon(self.accountant, delta, self._elements, self._accountant_options)
        if spent == math.inf and all(entry[0] > 0 for entry in self.accountant.history):
            warnings.warn(
                f"no epsilon is claimed at delta={delta!r}: with so little noise, the ends of the "
                "sampler's tails would use up that delta",
                stacklevel=2,
            )
        for ledger in self._ledgers:
            if doubt := ledger.doubt(self.accountant):
                warnings.warn(f"this epsilon does not hold: {doubt}", stacklevel=2)
        return spent

    save_checkpoint = _checkpoints.save_checkpoint
    load_checkpoint = _checkpoints.load_checkpoint

    def _prepare_model(self, module: nn.Module, **options: Any) -> Any:
        if options["grad_sample_mode"] != "ew" or not options["wrap_model"]:
            hooks = super()._prepare_model(module, **options)
        else:
            if isinstance(module, opacus.grad_sample.GradSampleModuleExpandedWeights):
                module = module.to_standard_module()
            self.validate(module=module, optimizer=None, data_loader=None)
            hooks = _repairs.ExpandedWeights(
                module, batch_first=options["batch_first"], loss_reduction=options["loss_reduction"]
            )
        _repairs.repair(hooks)
        return hooks

    def _accountant_for(self, mechanism: str) -> opacus.accountants.IAccountant:
        _checks.choice("mechanism", mechanism, MECHANISMS)
        current = _accountants.mechanism_of(self.accountant)
        if mechanism == current:
            return self.accountant
        if self.dataset is not None or self.accountant.history:
            raise ValueError(
                f"this engine counts {current} steps, and cannot also count {mechanism} ones; "
                "use a second engine, and add the two epsilons and the two deltas"
            )
        return _accountants.create(self._accountant_name, mechanism)

    def _stream(
        self,
        noise: NoiseStream | None,
        generator: torch.Generator | None,
        optimizer: Optimizer,
        secure_mode: bool,
    ) -> NoiseStream | None:
        noise = self._noise if noise is None else noise
        check_noise(noise, secure_mode)
        if generator is None:
            inherits = noise is None and isinstance(optimizer, PrivateOptimizer)
            return optimizer._noise if inherits else noise  # type: ignore[attr-defined]
        if secure_mode or noise is not None:
            other = "secure_mode" if secure_mode else "noise"
            raise ValueError(f"noise_generator is a seed, and cannot be given with {other}")
        if not isinstance(generator, torch.Generator):
            raise TypeError(f"noise_generator must be a torch.Generator, got {generator!r}")
        octets = torch.randint(256, (32,), generator=generator, device=generator.device)
        return NoiseStream(int.from_bytes(bytes(octets.tolist()), "little"))

    def _note_dataset(self, dataset: Any) -> None:
        if self.dataset is None:
            self.dataset = dataset
        elif self.dataset is not dataset:
            warnings.warn(
                "this engine was given a new dataset, and adds its steps to the same budget; "
                "use one engine for each dataset",
                stacklevel=3,
            )


def _check_modes(mode: str, clipping: str, max_grad_norm: Any, rand_on_empty: bool) -> None:
    if mode in ("ghost_fsdp", "ghost_tp"):
        raise NotImplementedError(
            f"grad_sample_mode={mode!r} is not supported: FSDP and tensor parallelism shard the "
            "parameters; use DDP"
        )
    if clipping == "adaptive":
        raise NotImplementedError("adaptive clipping is not supported; use 'flat' or 'per_layer'")
    _checks.choice("grad_sample_mode", mode, _MODES)
    _checks.choice("clipping", clipping, ("flat", "per_layer"))
    if is_per_layer(max_grad_norm) != (clipping == "per_layer"):
        raise ValueError(
            "max_grad_norm must be a list with clipping='per_layer' and a number with 'flat', "
            f"got {max_grad_norm!r} with {clipping!r}"
        )
    if rand_on_empty:
        raise ValueError(
            "rand_on_empty is refused: a made-up example in place of an empty batch lets one real "
            "example move the sum by twice the bound"
        )


def _inner(optimizer: Optimizer, module: nn.Module, mechanism: str, strategy: str) -> Optimizer:
    if isinstance(optimizer, PrivateOptimizer):
        own = optimizer.mechanism, optimizer.strategy
        if own != (mechanism, strategy):
            raise ValueError(
                f"the optimizer's mechanism and strategy are {own}, but the engine was given "
                f"{(mechanism, strategy)}"
            )
    if isinstance(optimizer, DPOptimizer):
        optimizer = optimizer.original_optimizer
    params = set(module.parameters())
    stepped = {param for group in optimizer.param_groups for param in group["params"]}
    if stepped - params:
        raise ValueError("the optimizer has parameters that are not the module's")
    if any(param.requires_grad for param in params - stepped):
        warnings.warn(
            "the module has trainable parameters that the optimizer lacks; freeze them, since "
            "another optimizer would apply their raw gradients",
            stacklevel=3,
        )
    return optimizer


def _count_elements(optimizer: Optimizer) -> int:
    return sum(param.numel() for group in optimizer.param_groups for param in group["params"])
