"""Wires a script's model, optimizer and loader to the sampling, the clipping and the ledger."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from ... import _checks
from ..._noise import NoiseStream
from .. import _optimizer_state
from .._accounting import accountants, budget
from .._accounting.account import Account
from .._accounting.ledger import Ledger
from .._distributed.fsdp import refusals as fsdp_refusals
from .._distributed.fsdp.ranks import ranks_of
from .._earlier_steps import Data
from .._noise_source import MECHANISMS, check_noise
from .._plan import Plan
from .._release import STRATEGIES, check_optimizer
from .._report import smoothing_in
from .._run.run import Host, PrivateRun
from . import installation, loaders, refusals
from .budget_keeper import BudgetKeeper
from .collation import plain_dataset
from .optimizer import PrivateOptimizer, start, stream_of
from .tickets import TicketBook

_CHANGING = {"epsilon", "epsilon_without_doubts", "delta", "steps", "history", "doubts"}
_CHANGING |= {"neighbours", "seeded", "parameters", "versions", "date"}  # the rest is settings


class PrivacyEngine(BudgetKeeper):
    """Makes a model, an optimizer and a loader train privately, and counts what that spends.

    The epsilon holds for data sets that differ by one added or removed example. The returned
    loader marks its batches, so a loop in which one example changes another's gradient is refused,
    and a step on anything but a new batch makes epsilon infinite.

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
        _checks.choice("mechanism", mechanism, MECHANISMS)
        _checks.choice("strategy", strategy, STRATEGIES)
        check_noise(noise, secure_mode)
        super().__init__(accountant, mechanism)
        self.secure_mode = secure_mode
        self._book = TicketBook()
        self._strategy, self._noise = strategy, noise

    def __getstate__(self) -> dict[str, Any]:
        """Public objects only: the settings and the budget, without the data set."""
        own = {"secure_mode": self.secure_mode, "strategy": self._strategy, "noise": self._noise}
        return {"engine": own, **self._budget_state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        kind = {"accountant": state["accountant"], "mechanism": state["account"]["mechanism"]}
        PrivacyEngine.__init__(self, **kind, **state["engine"])
        self._resume_budget(state)

    def make_private(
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
        grad_sample_mode: str = "one_pass",
        wrap_model: bool = True,
        rand_on_empty: bool = False,
        mechanism: str | None = None,
        strategy: str | None = None,
        noise: NoiseStream | None = None,
        sample_rate: float | None = None,
        expected_batch_size: float | None = None,
    ) -> tuple[Any, ...]:
        """Return ``(module, optimizer, data_loader)`` for private training, as Opacus does.

        In ghost mode the criterion comes before the loader.
        """
        mode = grad_sample_mode
        mechanism = mechanism or accountants.mechanism_of(self.accountant)
        strategy = strategy or self._strategy
        _checks.choice("grad_sample_mode", mode, installation.MODES)
        refusals.check_subclass(self)
        refusals.check_options(clipping, max_grad_norm, rand_on_empty)
        model = installation.bare(module)
        refusals.check_layers(model)
        if model is module:
            refusals.check_unhooked(model)
        refusals.check_criterion(criterion, loss_reduction)
        fsdp_refusals.check(model, optimizer, mode, mechanism, strategy)
        accountant = self._accountant_for(mechanism)
        secure_mode = self.secure_mode or getattr(optimizer, "secure_mode", False)
        noise = self._stream(noise, noise_generator, optimizer, secure_mode)
        is_seeded = noise is not None and noise._is_seeded
        inner, ranks = _inner(optimizer, model, mechanism, strategy), ranks_of(model)

        sampling = loaders.plan(
            data_loader,
            poisson=poisson_sampling,
            world_size=ranks.size,
            sample_rate=sample_rate,
            expected_batch_size=expected_batch_size,
        )
        dataset = plain_dataset(data_loader.dataset)
        earlier = f" after {len(self._ledgers)}" if self._ledgers else ""
        stream = (noise or NoiseStream())._child(f"batches of rank {ranks.rank}{earlier}")
        shard = range(ranks.rank, len(dataset), ranks.size)
        loader = loaders.private_loader(
            data_loader, sampling, shard, stream, self._book, batch_first
        )
        sampler: Any = loader.batch_sampler
        ledger = Ledger(Account.of(accountant), sampler)
        ledger.accounts[0].check_units(False)
        if saved := _optimizer_state.account_in(inner.param_groups):
            ledger.check(saved)
        elif not (accountant.history or _optimizer_state.spent_by(inner)):
            fsdp_refusals.warn_of_earlier_steps(inner)
        size = sampling.batch_size
        private = PrivateOptimizer(
            inner,
            noise_multiplier=noise_multiplier,
            max_grad_norm=max_grad_norm,
            expected_batch_size=size / ranks.size if ranks.size > 1 else size,
            loss_reduction=loss_reduction,
            mechanism=mechanism,
            strategy=strategy,
            secure_mode=secure_mode,
            noise=ranks.own_stream(noise, earlier),
            _wiring=installation.Wiring(
                model, mode, batch_first, is_seeded, ledger, sampler, ranks, Data.of(dataset)
            ),
        )
        settings = _settings(private, mode, sampling, ranks.size)
        shared: dict[str, Any] = {"batch size": sampling}
        shared["noise_multiplier, max_grad_norm and mode"] = settings
        shared |= loaders.dealing(data_loader, sampling, ranks.rank)
        ledger.run = ranks.agree(dataset, shared, ledger.run)

        if model is not module:
            module.to_standard_module()  # type: ignore[operator]
        ledger.accounts[0].protect(False, not poisson_sampling)
        start(private)
        installation.unwrapped(model).zero_grad()
        self.accountant, self._settings = accountant, settings
        self._ledgers.append(ledger)
        if is_seeded:
            Account.of(accountant).seeded = True
        ledger.note_elements(_count_elements(inner))
        if not poisson_sampling:
            warnings.warn(
                "poisson_sampling=False: each step is accounted without amplification by "
                "sampling, as if it used every example, so epsilon is far larger; its neighbours "
                "replace an example by one with no gradient, and do not add or remove it",
                stacklevel=2,
            )
        elif sample_rate is None and expected_batch_size is None:
            loaders.warn_of_rounding(data_loader, sampling)
        wrapper = (installation.PrivateModule if wrap_model else installation.Handle)(model)
        if mode != "ghost":
            return wrapper, private, loader
        if criterion is None:
            criterion = nn.CrossEntropyLoss(reduction=loss_reduction)
        return wrapper, private, criterion, loader

    def make_private_with_epsilon(
        self,
        *,
        module: nn.Module,
        optimizer: Optimizer,
        data_loader: DataLoader[Any],
        target_epsilon: float,
        target_delta: float,
        max_grad_norm: float | Sequence[float],
        epochs: float | None = None,
        steps: int | None = None,
        epsilon_tolerance: float | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """``make_private`` with the noise at which ``epochs`` or ``steps`` spend the target.

        They spend no more, and at most ``epsilon_tolerance`` less: by default, 0.5% of the target.
        A step past them is an error. Other keywords are ``make_private``'s, or the accountant's
        ``alphas``, ``eps_error`` and ``delta_error``.
        """
        if (epochs is None) == (steps is None):
            raise TypeError(f"give exactly one of epochs and steps, got {epochs!r} and {steps!r}")
        options = {name: kwargs.pop(name) for name in budget.OPTIONS if name in kwargs}
        accountant = self._accountant_for(
            kwargs.get("mechanism") or accountants.mechanism_of(self.accountant)
        )
        plan = loaders.plan(
            data_loader,
            poisson=kwargs.get("poisson_sampling", True),
            world_size=ranks_of(module).size,
            sample_rate=kwargs.get("sample_rate"),
            expected_batch_size=kwargs.get("expected_batch_size"),
        )
        if steps is None:
            steps = math.ceil(_checks.positive("epochs", epochs) * plan.steps * (1 - 1e-12))
        multiplier = budget.calibrate(
            accountant,
            target=target_epsilon,
            tolerance=epsilon_tolerance,
            delta=target_delta,
            rate=plan.rate,
            steps=_checks.count("steps", steps),
            elements=max(Account.of(accountant).elements, _count_elements(optimizer)),
            options=options,
        )
        earlier = self.steps
        result = self.make_private(
            module=module,
            optimizer=optimizer,
            data_loader=data_loader,
            noise_multiplier=multiplier,
            max_grad_norm=max_grad_norm,
            **kwargs,
        )
        self._accountant_options = options
        self._ledgers[-1].plan = earlier + steps, target_epsilon
        self._settings |= {"target_epsilon": target_epsilon, "target_delta": target_delta}
        if self.accountant.history:
            warnings.warn(
                "this engine has spent budget already; target_epsilon covers the new steps alone, "
                "so get_epsilon will report more",
                stacklevel=2,
            )
        return result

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
            if noise is None and isinstance(optimizer, PrivateOptimizer):
                return stream_of(optimizer)
            return noise
        if secure_mode or noise is not None:
            other = "secure_mode" if secure_mode else "noise"
            raise ValueError(f"noise_generator is a seed, and cannot be given with {other}")
        if not isinstance(generator, torch.Generator):
            raise TypeError(f"noise_generator must be a torch.Generator, got {generator!r}")
        octets = torch.randint(256, (32,), generator=generator, device=generator.device)
        return NoiseStream(int.from_bytes(bytes(octets.tolist()), "little"))


def plan_under(engine: PrivacyEngine, strategy: str | None, **settings: Any) -> Plan:
    """A plan with an engine's mechanism, and by default its strategy."""
    mechanism = accountants.mechanism_of(engine.accountant)
    return Plan(mechanism=mechanism, strategy=strategy or engine._strategy, **settings)


def run_under(engine: PrivacyEngine, host: Host, *args: Any, **options: Any) -> PrivateRun:
    """A run that has an engine's noise and counts in its account, so that the engine reports it."""
    options |= {"noise": engine._noise, "secure_mode": engine.secure_mode}
    run = PrivateRun(*args, **options, _host=host._replace(account=Account.of(engine.accountant)))
    report = run.report()
    engine._settings = {name: each for name, each in vars(report).items() if name not in _CHANGING}
    return run


def _inner(optimizer: Optimizer, module: nn.Module, mechanism: str, strategy: str) -> Optimizer:
    if isinstance(optimizer, PrivateOptimizer):
        own = optimizer.mechanism, optimizer.strategy
        if own != (mechanism, strategy):
            raise ValueError(
                f"the optimizer's mechanism and strategy are {own}, but the engine was given "
                f"{(mechanism, strategy)}"
            )
    optimizer = getattr(optimizer, "original_optimizer", optimizer)
    check_optimizer(optimizer, strategy)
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


def _settings(
    optimizer: PrivateOptimizer, mode: str, sampling: loaders.Sampling, processes: int
) -> dict[str, Any]:
    """Those that a report shows."""
    bounds = optimizer.max_grad_norms
    return {
        "sampling": "poisson" if sampling.is_poisson else "fixed",
        "sample_rate": sampling.rate,
        "expected_batch_size": sampling.batch_size,
        "noise_multiplier": optimizer.noise_multiplier,
        "max_grad_norm": optimizer.max_grad_norm if bounds is None else tuple(bounds),
        "clipping": "flat" if bounds is None else "per_layer",
        "strategy": optimizer.strategy,
        "smoothing": smoothing_in(optimizer),
        "grad_sample_mode": mode,
        "processes": processes,
        "secure_mode": optimizer.secure_mode,
    }


def _count_elements(optimizer: Optimizer) -> int:
    return sum(param.numel() for group in optimizer.param_groups for param in group["params"])
