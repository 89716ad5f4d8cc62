"""``Trainer``'s callbacks, schedules and checkpoints around the steps of a ``PrivateRun``."""

import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments
from transformers.integrations.integration_utils import KubeflowCallback
from transformers.optimization import GreedyLR
from transformers.trainer_utils import TrainOutput, get_last_checkpoint

from ... import _checks
from ...privacy import PrivacyEngine, PrivacyReport, PrivateRun
from ...privacy._accounting import accountants, budget
from ...privacy._accounting.account import Account
from ...privacy._engine.engine import plan_under, run_under
from ...privacy._run.run import Host, progress_of
from . import _checkpoints, _records, _refusals
from ._losses import RowLosses, with_count

_SPENT = 0.99  # of the target, beyond which only a run that was planned for it goes on
_ON_METRICS = (torch.optim.lr_scheduler.ReduceLROnPlateau, GreedyLR)  # which Trainer steps itself


class PrivateTrainer(Trainer):
    """A ``Trainer`` whose weights, optimizer state and logs are (epsilon, delta)-private.

    Each step draws one Poisson batch of units, whose expected size is per-device size x
    accumulation steps x processes. Evaluation has no noise.

    Args:
        target_epsilon: What the planned steps spend, with all that the engine has counted.
        noise_multiplier: The noise over the bound, in place of ``target_epsilon``.
        target_delta: The delta of the target, the logs and the report.
        max_grad_norm: The bound on each unit's gradient; by default, automatic clipping. That of
            ``args`` has no effect.
        privacy_unit: The column that says whose each record is. By default each row is a unit.
        max_records, clipping, quantile, correlation, strategy, monitor: As for a ``Plan``.
        privacy_engine: One with another accountant, secure mode or a seed, or that of an earlier
            trainer on the same people's data; by default a new one.
        log_loss: Log the exact training loss, which has no noise and is outside the guarantee.
    """

    def __init__(
        self,
        *arguments: Any,
        target_delta: float,
        target_epsilon: float | None = None,
        noise_multiplier: float | None = None,
        max_grad_norm: float | None = None,
        privacy_unit: str | None = None,
        max_records: int | None = None,
        clipping: str = "fixed",
        quantile: float = 0.5,
        correlation: int | str = 1,
        strategy: str | None = None,
        monitor: bool = True,
        privacy_engine: PrivacyEngine | None = None,
        log_loss: bool = False,
        **options: Any,
    ) -> None:
        if (target_epsilon is None) == (noise_multiplier is None):
            raise TypeError(
                "give exactly one of target_epsilon and noise_multiplier, "
                f"got {target_epsilon!r} and {noise_multiplier!r}"
            )
        if not isinstance(privacy_unit, str | None):
            raise TypeError(f"privacy_unit must name a column, got {type(privacy_unit).__name__}")
        if max_records is not None and privacy_unit is None:
            raise ValueError("max_records caps one person's records; give privacy_unit too")
        engine = PrivacyEngine() if privacy_engine is None else privacy_engine
        if not isinstance(engine, PrivacyEngine):
            raise TypeError(f"privacy_engine must be lsops's PrivacyEngine, got {engine!r}")
        if target_epsilon is not None:
            _checks.positive("target_epsilon", target_epsilon)
        budget.check_delta(
            "target_delta", target_delta, accountants.mechanism_of(engine.accountant)
        )
        self._plan = plan_under(
            engine,
            strategy,
            epsilon=target_epsilon,
            noise_multiplier=noise_multiplier,
            delta=target_delta,
            max_grad_norm=max_grad_norm,
            max_records=max_records,
            clipping=clipping,
            quantile=quantile,
            correlation=correlation,
            monitor=monitor or log_loss,
            batch_size=1,  # both are known when training starts
            steps=1,
        )
        self.privacy_engine, self._column, self._logs_loss = engine, privacy_unit, log_loss
        self._run: PrivateRun | None = None
        self._is_stepping = False
        self._card: PrivacyReport | None = None  # the last one saved in output_dir
        self._is_blind_stop = False  # one that no result can have decided
        self._apart: dict[tuple[int, int], Any] = {}  # pairs of data sets that share nothing
        for each in (*arguments, *options.values()):
            if isinstance(each, TrainingArguments):
                _refusals.check_arguments(each)
        _refusals.check_overrides(self, PrivateTrainer)
        super().__init__(*arguments, **options)
        _refusals.check_trainer(self)
        self._check_evaluated(self.eval_dataset)
        if self.compute_loss_func is not None:
            first = int(self._loss_shifts_labels)
            self.compute_loss_func = functools.partial(with_count, self.compute_loss_func, first)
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
                "a private trainer refuses hyperparameter_search, whose every trial would spend "
                "the budget again; tune on public data"
            )
        _refusals.check_arguments(self.args)
        _refusals.check_overrides(self, PrivateTrainer)
        _refusals.check_trainer(self)
        self._check_evaluated(self.eval_dataset)
        folder: Any = resume_from_checkpoint
        if folder is True:
            folder = get_last_checkpoint(self.args.output_dir)
        _records.check_indexed(self.train_dataset)
        engine = self.privacy_engine
        self._resumed = _checkpoints.take_progress(Path(folder), engine) if folder else None
        if not folder:
            _refusals.check_fresh_start(self)
            self._account.count_spared()
            _checkpoints.warn_of_origin(self.model, engine)
            self._check_room()  # before model_init replaces the weights
        try:
            with contextlib.ExitStack() as self._cleanup:
                output = super().train(resume_from_checkpoint, None, ignore_keys_for_eval)
        finally:
            self._run = None  # its last clipped sum has no noise
        best = Path(self.state.best_model_checkpoint or "")
        if self.state.best_model_checkpoint and best.is_dir():  # every step helped to choose it
            self._save_report(best, best)
        return output._replace(training_loss=output.metrics.get("train_loss", math.nan))

    def privacy_report(self) -> PrivacyReport:
        """The guarantee so far, at ``target_delta``.

        After a stop that a metric has decided, it is that of all the planned steps: an epsilon
        holds only for a number of steps that was fixed beforehand.
        """
        report = self.privacy_engine.report(self._plan.delta)  # which counts a block as one step
        steps = max(report.steps, self.state.global_step) if report.steps else 0
        return dataclasses.replace(report, steps=steps)

    @property
    def _account(self) -> Account:
        return Account.of(self.privacy_engine.accountant)

    def _note_stop(self) -> None:
        is_informed = self.control.should_training_stop and not self._is_blind_stop
        if (run := self._run) and is_informed and (left := _releases_left(run)):
            self._account.spared = run.noise_multiplier, run.report().sample_rate or 1.0, left

    def _check_room(self) -> None:
        target = self._plan.epsilon
        if (
            target
            and (spent := self.privacy_engine.get_epsilon(self._plan.delta)) > _SPENT * target
        ):
            raise ValueError(
                f"the {self.privacy_report().steps} steps already counted have spent epsilon "
                f"{spent:.4g} of target_epsilon={target:g}, which leaves too little for more; "
                "raise the target to cover them and the new steps"
            )

    # The run

    def get_train_dataloader(self) -> DataLoader[Any]:
        """The records in order, for a look at them. Training draws its own batches."""
        dataset: Any = self.train_dataset
        _records.check_indexed(dataset)
        collator = self._get_collator_with_removed_columns(self.data_collator, "training")
        collate = self._collator_for_run(_records.Collator(collator, self._column))
        return DataLoader(dataset, self.args.per_device_train_batch_size, collate_fn=collate)

    def _collator_for_run(self, collator: _records.Collator) -> Any:
        return collator

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[Any]:
        self._check_evaluated(eval_dataset)
        return super().get_eval_dataloader(eval_dataset)

    def _check_evaluated(self, dataset: Any) -> None:
        training, given = self.train_dataset, dataset if isinstance(dataset, dict) else {0: dataset}
        new = [each for each in given.values() if (id(each), id(training)) not in self._apart]
        _refusals.check_evaluated(new, training, self._column)
        # The data sets are kept, so that the ids stay theirs.
        self._apart |= {(id(each), id(training)): (each, training) for each in new}

    def set_initial_training_values(self, args: TrainingArguments, dataloader: Any) -> Any:
        dataset, column = dataloader.dataset, self._column
        _records.check_unpacked(dataset, self._ends_of_texts() if column is None else ())
        self._owners = None if column is None else _records.owners_in(dataset, column)
        given = self._as_given(dataset)
        owners = self._owners if given is dataset else column and _records.owners_in(given, column)
        self._size = units = len(set(owners)) if owners else len(given)
        if (size := self.get_total_train_batch_size(args)) > units:
            kind = "examples" if column is None else f"values of {column!r}"
            raise ValueError(
                f"per_device_train_batch_size x gradient_accumulation_steps x processes is {size}, "
                f"but train_dataset has {units} {kind}; lower one of them"
            )
        each: Any = range(units)
        turns: Any = range(round(units / size) * args.gradient_accumulation_steps)
        as_long = DataLoader(each, batch_sampler=turns)  # only the two lengths are read
        return super().set_initial_training_values(args, as_long)

    def _as_given(self, dataset: Any) -> Any:
        """The data set whose count of units is public."""
        return dataset

    def _ends_of_texts(self) -> list[int]:
        tokenizer = getattr(self.data_collator, "tokenizer", None)
        sources = self.processing_class, tokenizer, getattr(self.model, "config", None)
        found: Any = next(
            (e for s in sources if (e := getattr(s, "eos_token_id", None)) is not None), []
        )
        return found if isinstance(found, list) else [found]

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: DataLoader[Any], resume_from_checkpoint: str | None
    ) -> tuple[nn.Module, DataLoader[Any]]:
        if self.model_wrapped is self.model and not self.is_fsdp_enabled:
            # Accelerate prepares a model once, and evaluate() has it do so without DDP.
            vars(self.model).pop("_is_accelerate_prepared", None)
        args, loader, engine = self.args, train_dataloader, self.privacy_engine
        model, _ = super()._prepare_for_training(max_steps, loader, resume_from_checkpoint)  # type: ignore[no-untyped-call]
        _refusals.check_wrapped(model, args.world_size)
        size = self.get_total_train_batch_size(args)
        see_losses = self._add_losses if self._logs_loss else None
        run = run_under(
            engine,
            Host(resumed=self._resumed, see_losses=see_losses, column=self._column),
            model,
            self._own_optimizer(),
            loader.dataset,
            self._losses,
            dataclasses.replace(self._plan, batch_size=size, steps=max_steps, size=self._size),
            collate_fn=loader.collate_fn,
            part_size=args.per_device_train_batch_size,
            units=self._owners,
            num_workers=args.dataloader_num_workers,
            multiprocessing_context=args.dataloader_multiprocessing_context,
        )
        self._account.count_spared(but=_releases_left(run))
        earlier = engine.accountant.history[-1][0] if engine.steps else math.inf
        if run.steps < len(run) and run.noise_multiplier > 2 * earlier:
            self._check_room()
        self._run, self._steps = run, self._cleanup.enter_context(contextlib.closing(iter(run)))  # type: ignore[type-var]
        return model, loader

    def _own_optimizer(self) -> Any:
        """Without Accelerate's wrapper, since the run steps it."""
        optimizer = self.optimizer
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        return optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        return super().create_scheduler(num_training_steps, optimizer or self._own_optimizer())

    def _run_epoch(  # type: ignore[override]
        self,
        model: nn.Module,
        epoch: int,
        num_update_steps_per_epoch: int,
        trial: Any,
        ignore_keys_for_eval: list[str] | None,
        start_time: float,
        **unused: Any,
    ) -> None:
        run, state, rate = self._run, self.state, None
        assert run is not None

        def tell(event: str) -> None:
            self.control = getattr(self.callback_handler, event)(self.args, state, self.control)

        def has_results() -> bool:
            keys = (key for logs in state.log_history for key in logs)
            return any(key.startswith("eval_") or key == "loss" for key in keys)

        def log_save_and_evaluate() -> None:
            self._is_blind_stop = self.control.should_training_stop and not has_results()
            self._maybe_log_save_evaluate(
                self._tr_loss, None, model, trial, epoch, ignore_keys_for_eval, start_time, rate
            )
            self._note_stop()

        while run.steps < min((epoch + 1) * num_update_steps_per_epoch, len(run)):
            tell("on_step_begin")
            model.train()
            tell("on_pre_optimizer_step")
            with self._stepping():
                state.global_step = next(self._steps)
            tell("on_optimizer_step")
            rate = self._get_learning_rate()
            if self.lr_scheduler is not None and not isinstance(self.lr_scheduler, _ON_METRICS):
                self.lr_scheduler.step()
            model.zero_grad()
            state.epoch = state.global_step / num_update_steps_per_epoch
            tell("on_step_end")
            log_save_and_evaluate()
            if self.control.should_epoch_stop or self.control.should_training_stop:
                break
        tell("on_epoch_end")
        log_save_and_evaluate()

    # The loss

    @contextlib.contextmanager
    def _stepping(self) -> Iterator[None]:
        """Trainer's own label smoothing gives one number for a batch, so ``RowLosses`` does it."""
        smoother, self.label_smoother = self.label_smoother, None
        is_smooth = smoother is not None and self._may_smooth_labels()
        self._smoothing, self._is_stepping = is_smooth * self.args.label_smoothing_factor, True
        try:
            yield
        finally:
            self.label_smoother, self._is_stepping = smoother, False

    def _may_smooth_labels(self) -> bool:
        return self.compute_loss_func is None

    def _losses(self, model: nn.Module, batch: dict[str, Any]) -> Tensor:
        inputs = self._prepare_inputs(batch)
        with self.compute_loss_context_manager(), RowLosses(inputs, self._smoothing):
            losses: Tensor = self.compute_loss(model, inputs, num_items_in_batch=None)
        return losses

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        """Given a count, ``Trainer`` would take each example's loss for a share of a sum."""
        count = num_items_in_batch if self.compute_loss_func is None else None
        return super().compute_loss(model, inputs, return_outputs, count)

    def _add_losses(self, losses: list[Tensor]) -> None:
        if losses:
            self._tr_loss += torch.cat(losses).mean().to(self._tr_loss)

    # What is logged and saved

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self._is_stepping:
            warnings.warn("what the loss logs has no noise, so it is left out", stacklevel=2)
            return
        logs.pop("total_flos", None)
        # Not with an evaluation's metrics, where they would break the model card's table.
        name = "train_loss" if "train_runtime" in logs else "loss"
        if self._run is not None and logs.keys() & {"learning_rate", "train_runtime"}:
            exact = {name: logs.pop(name)} if name in logs else {}
            others = dict(logs)
            logs.clear()
            logs.update(
                self._statistics(self._run, name) | others | (exact if self._logs_loss else {})
            )
        super().log(logs, start_time)

    def _statistics(self, run: PrivateRun, name: str) -> dict[str, float]:
        found: dict[str, Any] = {}
        if run.plan.monitor and (latest := run.statistics()):
            found = {} if self._logs_loss else {name: latest.loss, "loss_error": latest.loss_error}
            found["median_grad_norm"] = latest.median_grad_norm
            found["clipped_share"] = latest.clipped_share
        found["max_grad_norm"] = run.max_grad_norm if run.plan.clipping == "adaptive" else None
        found["epsilon"] = self.privacy_engine.get_epsilon(run.plan.delta)  # which warns of doubts
        return {key: value for key, value in found.items() if value is not None}

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model as ``Trainer`` does, with the report beside it and in its card."""
        folder = Path(output_dir or self.args.output_dir or ".")
        earlier = _checkpoints.weights_in(folder) if self.args.should_save else {}
        self._save_report(folder, None)  # so that new weights never lie beside an old report
        super().save_model(output_dir, _internal_call=True)
        self._save_report(folder, folder, earlier)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_report(self, folder: Path, weights: Path | None, earlier: Any = None) -> None:
        """With the hashes of the files in ``weights``, but for the ``earlier`` ones that stayed."""
        if not (self.args.should_save and self.privacy_engine.steps):
            return
        report = self.privacy_report()
        if weights is not None:
            files = _checkpoints.weights_in(weights).items() - (earlier or {}).items()
            report = _checkpoints.with_hashes(report, weights, sorted(dict(files)))
        _checkpoints.write_report(report, folder)
        if folder == Path(self.args.output_dir or "."):
            self._card = report

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        super().create_model_card(*args, **kwargs)
        if self.is_world_process_zero() and self.privacy_engine.steps:
            report = self.privacy_report()
            report = self._card if self._card is not None and self._card == report else report
            _checkpoints.write_card(report, Path(self.args.output_dir or "."))

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        self._note_stop()
        if self.args.should_save:
            folder = Path(self.args.output_dir or ".", f"checkpoint-{self.state.global_step}")
            _checkpoints.clear(folder)
        self.accelerator.wait_for_everyone()  # under FSDP, the others write there too
        super()._save_checkpoint(model, trial)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self.args.should_save and self._run is not None:
            progress = {**progress_of(self._run), "spared": self._account.spared}
            _checkpoints.write_progress(progress, Path(output_dir))

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        # Trainer copies the weights to output_dir, and uploads that.
        self._save_report(Path(self.args.output_dir or "."), Path(checkpoint_folder))
        super()._push_from_checkpoint(checkpoint_folder)

    def _save_rng_state(self, output_dir: str) -> None:
        """Save nothing: how far a data set has moved a generator may tell of its records."""


def _releases_left(run: PrivateRun) -> int:
    return math.ceil(len(run) / run.correlation) - math.ceil(run.steps / run.correlation)
