"""``Trainer``'s loop, on Poisson batches and with a private optimizer."""

import math
import secrets
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer, TrainingArguments, set_seed
from transformers.integrations.integration_utils import KubeflowCallback
from transformers.trainer_utils import TrainOutput, get_last_checkpoint

from ... import _checks
from ...privacy import PrivacyEngine, PrivacyReport, _planner
from ...privacy._accounting import accountants, budget
from ...privacy._engine import loaders
from ...privacy._engine.optimizer import stream_of
from . import _checkpoints, _independence, _refusals
from ._batches import InParts, Part, rows_in
from ._losses import ExampleLosses


class PrivateTrainer(Trainer):
    """A ``Trainer`` whose weights and optimizer state are (epsilon, delta)-private.

    The unit of privacy is one row of ``train_dataset``. Each step draws one Poisson batch, whose
    expected size is per-device size x accumulation steps x processes. Evaluation has no noise.

    Args:
        target_epsilon: What the planned steps spend, with any that are resumed.
        noise_multiplier: The noise over the bound, in place of ``target_epsilon``.
        target_delta: The delta of the target, the logs and the report.
        max_grad_norm: The bound on each example's gradient. That of ``args`` has no effect.
        privacy_engine: One with another accountant, secure mode or a seed; by default a new one.
        log_loss: Log the training loss, which has no noise and is outside the guarantee.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        args: TrainingArguments | None = None,
        *others: Any,
        target_delta: float,
        max_grad_norm: float,
        target_epsilon: float | None = None,
        noise_multiplier: float | None = None,
        privacy_engine: PrivacyEngine | None = None,
        log_loss: bool = False,
        **options: Any,
    ) -> None:
        if (target_epsilon is None) == (noise_multiplier is None):
            raise TypeError(
                "give exactly one of target_epsilon and noise_multiplier, "
                f"got {target_epsilon!r} and {noise_multiplier!r}"
            )
        if target_epsilon is None:
            noise_multiplier = _checks.nonnegative("noise_multiplier", noise_multiplier)
        else:
            target_epsilon = _checks.positive("target_epsilon", target_epsilon)
        self.privacy_engine = PrivacyEngine() if privacy_engine is None else privacy_engine
        if not isinstance(self.privacy_engine, PrivacyEngine):
            raise TypeError(f"privacy_engine must be lsops's PrivacyEngine, got {privacy_engine!r}")
        mechanism = accountants.mechanism_of(self.privacy_engine.accountant)
        self._delta = budget.check_delta("target_delta", target_delta, mechanism)
        self._bound = _checks.positive("max_grad_norm", max_grad_norm)
        self._target, self._multiplier, self._logs_loss = target_epsilon, noise_multiplier, log_loss
        self._hooks: Any = None
        self._last_report: PrivacyReport | None = None
        if args is not None:
            _refusals.check_arguments(args)
        super().__init__(model, args, *others, **options)
        _refusals.check_trainer(self, PrivateTrainer)
        if "kubeflow" in (self.args.report_to or ()):  # which its environment adds unasked
            self.remove_callback(KubeflowCallback)

    def train(
        self,
        resume_from_checkpoint: str | bool | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> TrainOutput:
        if trial is not None:
            raise ValueError(
                "PrivateTrainer refuses hyperparameter_search, whose every trial would spend the "
                "budget again; tune on public data"
            )
        _refusals.check_arguments(self.args)
        _refusals.check_trainer(self, PrivateTrainer)
        folder: Any = resume_from_checkpoint
        if folder is True:
            folder = get_last_checkpoint(self.args.output_dir)
        if folder:
            _checkpoints.take_budget(Path(folder), self.privacy_engine)
        else:
            _refusals.check_fresh_start(self, bool(self._target and self.privacy_engine.steps))
            _checkpoints.take_earlier_training(self.model, self.train_dataset, self.privacy_engine)
        try:
            output = super().train(resume_from_checkpoint, None, ignore_keys_for_eval)
        finally:
            if self._hooks is not None:
                self._private.zero_grad()  # the last clipped sum has no noise
                self._hooks.cleanup()
                self._hooks = None
                _checkpoints.note_training(self.model, self.train_dataset, self.privacy_engine)
        if self.state.best_model_checkpoint and Path(self.state.best_model_checkpoint).is_dir():
            self._save_report(self.state.best_model_checkpoint)  # every step helped to choose it
        return output if self._logs_loss else output._replace(training_loss=math.nan)

    # Batches

    def get_train_dataloader(self) -> DataLoader[Any]:
        """The loader that ``train`` samples anew. Each of its batches is a list of parts."""
        dataset: Any = self.train_dataset
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise ValueError(
                "train_dataset must have a length and be indexed, for Poisson sampling, got "
                f"{type(dataset).__name__}; load it without streaming"
            )
        if isinstance(dataset, Mapping) and 0 not in dataset:
            raise ValueError(f"train_dataset has the splits {list(dataset)[:8]}; give one of them")
        size = self.get_total_train_batch_size(self.args)
        if size > len(dataset):
            raise ValueError(
                f"per_device_train_batch_size x gradient_accumulation_steps x processes is {size}, "
                f"but train_dataset has {len(dataset)} examples; lower one of them"
            )
        if self._delta * len(dataset) >= 1:
            warnings.warn(
                f"target_delta={self._delta:g} allows the release of whole examples, since there "
                f"are {len(dataset)}; choose one well below {1 / len(dataset):.2g}",
                stacklevel=2,
            )
        collator = self._get_collator_with_removed_columns(self.data_collator, "training")
        names = ["num_workers", "pin_memory", "persistent_workers", "prefetch_factor"]
        names += ["multiprocessing_context"]
        options = {name: getattr(self.args, f"dataloader_{name}") for name in names}
        collate = InParts(collator, self.args.per_device_train_batch_size)
        return DataLoader(dataset, size, collate_fn=collate, **options)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[Any]:
        _refusals.check_evaluated(eval_dataset, self)
        return super().get_eval_dataloader(eval_dataset)

    def set_initial_training_values(self, args: TrainingArguments, dataloader: Any) -> Any:
        size = dataloader.batch_size
        plan = loaders.plan(dataloader, poisson=True, world_size=1, expected_batch_size=size)
        turns: Any = range(plan.steps * args.gradient_accumulation_steps)
        as_long = DataLoader(dataloader.dataset, batch_sampler=turns)  # only its length is read
        return super().set_initial_training_values(args, as_long)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader  # Poisson batches are independent, so there is nothing to skip

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[list[Part]], None]:
        """One Poisson batch, all in the step's last turn, so that no callback can cut it short."""
        if self.state.global_step >= self.state.max_steps:  # Trainer would step on after a resume
            return [], None
        return [*([] for _ in range(num_batches - 1)), next(epoch_iterator)], None

    # The step

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: DataLoader[Any], resume_from_checkpoint: str | None
    ) -> tuple[nn.Module, DataLoader[Any]]:
        if self.model_wrapped is self.model:
            # Accelerate prepares a model once, and evaluate() has it do so without DDP.
            self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)
            vars(self.model).pop("_is_accelerate_prepared", None)
        _refusals.check_model(self.model)
        self._check_loss(train_dataloader)  # before Accelerate adds autocast, which blunts it
        model, _ = super()._prepare_for_training(max_steps, train_dataloader, None)  # type: ignore[no-untyped-call]
        _refusals.check_wrapped(model, self.args.world_size)
        loader = self._make_private(model, train_dataloader, max_steps)
        multiplier = self._private.noise_multiplier
        self._load_optimizer_and_scheduler(resume_from_checkpoint)
        self._private.noise_multiplier, self._private.max_grad_norm = multiplier, self._bound
        self._check_budget(max_steps)
        self._last_report = None
        if not stream_of(self._private)._is_seeded:
            set_seed(secrets.randbits(32))  # under a known one, an example shifts others' dropout
        self.callback_handler.train_dataloader = loader
        return model, loader

    def _check_loss(self, loader: Any) -> None:
        model: Any = self.model
        smoothing = self.args.label_smoothing_factor
        self._losses = ExampleLosses(model, self.compute_loss_func, smoothing)
        is_half = self.accelerator.mixed_precision != "no" and "forward" in vars(model)
        is_half = is_half or any(param.element_size() < 4 for param in model.parameters())
        places = _independence.probes(loader.dataset)
        examples = (self._prepare_inputs(_independence.collated(loader, [p])) for p in places)
        self._losses.check(model.eval(), examples, tolerance=2**-6 if is_half else 1e-4)
        _independence.check(
            loader,
            lambda part: self._losses(model, self._prepare_inputs(part)),
            tolerance=_independence.tolerance_for(model, is_half, self.args.device),
        )

    def _make_private(self, model: nn.Module, loader: DataLoader[Any], steps: int) -> Any:
        wrapper: Any = self.optimizer  # Accelerate's, which the scheduler holds too
        options: dict[str, Any] = {
            "module": model,
            "optimizer": wrapper.optimizer,
            "data_loader": loader,
            "max_grad_norm": self._bound,
            "expected_batch_size": loader.batch_size,
            "wrap_model": False,
        }
        if self._multiplier is not None:
            parts = self.privacy_engine.make_private(noise_multiplier=self._multiplier, **options)
        else:
            options |= {"target_epsilon": self._target, "target_delta": self._delta}
            with warnings.catch_warnings():  # _check_budget holds the total to the target
                warnings.filterwarnings("ignore", "this engine has spent budget")
                parts = self.privacy_engine.make_private_with_epsilon(steps=steps, **options)
        self._hooks, self._private, loader = parts
        wrapper.optimizer = self._private
        marking: Any = loader.collate_fn  # have it mark each part, not the list of them
        in_parts = marking.wrapped
        marking.wrapped, marking.is_proven = in_parts.collator, True  # by _check_loss
        loader.collate_fn = InParts(marking, in_parts.size)
        return loader

    def _check_budget(self, max_steps: int) -> None:
        engine, done = self.privacy_engine, self.state.global_step
        if self._target is None or not engine.steps:
            return
        left = max(max_steps - done, 0)
        total = _planner.epsilon_after(engine, self._private.noise_multiplier, left, self._delta)
        if total > self._target:
            raise ValueError(
                f"{left} steps after the {engine.steps} already counted would bring epsilon to "
                f"{total:.4g}, above target_epsilon={self._target:g}; resume in a new trainer "
                "with the first run's settings, or give noise_multiplier in its place to spend more"
            )

    def training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None
    ) -> Tensor:
        """Run the backward pass of each part of a batch. The result is 0 without ``log_loss``."""
        model.train()
        logged, rows = torch.zeros((), device=self.args.device), sum(map(rows_in, inputs))
        for part in inputs:
            with self.compute_loss_context_manager():
                losses = self._losses(model, self._prepare_inputs(part))
            losses.mean().backward()
            if self._logs_loss:
                logged += losses.detach().sum().to(logged.device) / rows
        return logged

    def compute_loss(
        self,
        model: nn.Module,
        inputs: Part,
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        """For evaluation. Given a count, ``Trainer`` would take each example's loss for a sum's."""
        count = num_items_in_batch if self.compute_loss_func is None else None
        return super().compute_loss(model, inputs, return_outputs, count)

    # What is logged and saved

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        for name in (
            "grad_norm",
            "total_flos",
            *(() if self._logs_loss else ("loss", "train_loss")),
        ):
            logs.pop(name, None)
        # Not with an evaluation's metrics, where it would break the model card's table.
        if self.privacy_engine.steps and logs.keys() & {"learning_rate", "train_runtime"}:
            report = self._report()
            logs["epsilon"] = report.epsilon
            for doubt in report.doubts:
                warnings.warn(f"this epsilon does not hold: {doubt}", stacklevel=2)
        super().log(logs, start_time)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model as ``Trainer`` does, with ``privacy_report.json`` beside it."""
        self._save_report(output_dir)
        super().save_model(output_dir, _internal_call)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        if self.args.should_save:
            folder = Path(self.args.output_dir or ".", f"checkpoint-{self.state.global_step}")
            _checkpoints.clear(folder)
        super()._save_checkpoint(model, trial)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        self._save_report(None)  # Trainer copies the weights to output_dir, and uploads that
        super()._push_from_checkpoint(checkpoint_folder)

    def _save_report(self, folder: str | None) -> None:
        if self.args.should_save and self.privacy_engine.steps:
            self._last_report = None  # a doubt may have come since the last step
            _checkpoints.write_report(self._report(), Path(folder or self.args.output_dir or "."))

    def floating_point_ops(self, inputs: Any) -> int:
        return 0  # the count is saved, and would tell how many tokens were drawn

    def _save_rng_state(self, output_dir: str) -> None:
        """Save nothing: how far dropout has moved a generator tells how many tokens were drawn."""

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """Load nothing: such a file is another run's, and its seed is no secret."""

    def _report(self) -> PrivacyReport:
        """The engine's report, made once for each step, since its epsilon can take a second."""
        if self._last_report is None or self._last_report.steps != self.privacy_engine.steps:
            self._last_report = self.privacy_engine.report(self._delta)
        return self._last_report
