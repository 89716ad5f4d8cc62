"""The settings of a ``Trainer`` under which the guarantee would not hold."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer

from . import _records

_UNUSED_METHODS = (
    "training_step",
    "get_batch_samples",
    "get_train_dataloader",
    "_get_train_sampler",
)
_SHARDED = "it shards the model in a way that clipping cannot follow; use fsdp, or torchrun alone"
EVALUATED = (
    "eval_dataset is train_dataset or a part of it, and metrics have no noise; evaluate on public "
    "data"
)
_POISSON = "batches are Poisson samples, used in the order drawn; leave it at its default"
_COUNTS = "it logs the sizes of the private batches; leave it at its default"


def check_arguments(args: Any) -> None:
    """Refuse ``TrainingArguments`` by name, before ``Trainer`` acts on any."""
    optim = getattr(args.optim, "value", args.optim)
    settings = {
        "fp16": (args.fp16, "loss scaling skips steps by the raw gradients; use bf16"),
        "deepspeed": (args.deepspeed, _SHARDED),
        "fsdp_config": (
            args.fsdp and str((args.fsdp_config or {}).get("version", 2)) != "2",
            "the first FSDP is not supported; set its version to 2",
        ),
        "parallelism_config": (args.parallelism_config, _SHARDED),
        "auto_find_batch_size": (
            args.auto_find_batch_size,
            "it restarts at a sampling rate that depends on the data; lower "
            "per_device_train_batch_size, and raise gradient_accumulation_steps",
        ),
        "torch_compile": (args.torch_compile, "clipping must see each operation; turn it off"),
        "train_sampling_strategy": (args.train_sampling_strategy != "random", _POISSON),
        "dataloader_in_order": (not args.dataloader_in_order, _POISSON),
        "include_num_input_tokens_seen": (args.include_num_input_tokens_seen != "no", _COUNTS),
        "skip_memory_metrics": (not args.skip_memory_metrics, _COUNTS),
        "debug": (args.debug, "it prints values from the private batches; leave it empty"),
        "optim": (
            any(word in optim for word in ("lomo", "layerwise", "schedule_free")),
            f"{optim} changes the weights outside the private step; use adamw_torch",
        ),
        "packing": (
            getattr(args, "packing", False),
            "a row would hold several people's records; turn it off",
        ),
        "activation_offloading": (
            getattr(args, "activation_offloading", False),
            "clipping keeps the activations that it needs on the device; turn it off",
        ),
    }
    for name, (is_refused, reason) in settings.items():
        if is_refused:
            raise ValueError(f"a private trainer refuses {name}={getattr(args, name)!r}: {reason}")


def check_trainer(trainer: Any) -> None:
    """Refuse what the launcher has set up."""
    args, accelerator = trainer.args, trainer.accelerator
    kind = accelerator.distributed_type.value
    if kind not in ("NO", "MULTI_CPU", "MULTI_GPU") and not accelerator.is_fsdp2:
        raise ValueError(f"a private trainer refuses the distributed type {kind}; use DDP or FSDP2")
    if accelerator.mixed_precision not in ("no", "bf16"):
        raise ValueError(
            f"a private trainer refuses mixed_precision={accelerator.mixed_precision!r}; use bf16"
        )
    if args.n_gpu > 1:
        raise ValueError(
            f"a private trainer refuses DataParallel, which Trainer would use on {args.n_gpu} "
            "GPUs; launch with torchrun, or choose one with CUDA_VISIBLE_DEVICES"
        )
    if int(os.environ.get("WORLD_SIZE", 1)) > args.world_size:
        raise ValueError(
            "the launcher's processes have not joined, so each would spend the whole budget; "
            "without GPUs, set use_cpu=True"
        )


def check_fresh_start(trainer: Any) -> None:
    """For a ``train`` that resumes no checkpoint."""
    folder = trainer.args.output_dir
    if trainer.args.load_best_model_at_end and any(Path(folder).glob("checkpoint-*")):
        raise ValueError(
            f"{folder} holds another run's checkpoints, and load_best_model_at_end could load one "
            "of those under this run's report; choose an empty output_dir, or resume"
        )


def check_wrapped(model: nn.Module, processes: int) -> None:
    if processes > 1 and not isinstance(model, (DistributedDataParallel, FSDPModule)):
        raise ValueError(
            "the model has not been wrapped in DDP, so each process would spend the whole budget; "
            "give the trainer a plain model with trainable parameters"
        )


def check_evaluated(datasets: Iterable[Any], training: Any, column: str | None) -> None:
    private = _records.Training(training, column)
    for dataset in filter(_records.has_records, datasets) if _records.has_records(training) else ():
        if private.contains(dataset):
            raise ValueError(EVALUATED)
        if private.shares_owners_with(dataset):
            raise ValueError(
                f"eval_dataset has records of a {column!r} that is also in train_dataset, and "
                "metrics have no noise; evaluate on public data, or on other people's records"
            )


def check_overrides(trainer: Trainer, base: type[Trainer]) -> None:
    """Refuse a method of the user's that would never run. ``base`` is the private trainer."""
    kinds = type(trainer).__mro__
    known = {kind for own in kinds if _package(own) == "lsops" for kind in own.__mro__}
    for place, owner in enumerate([trainer, *kinds]):
        if place and owner in known:
            continue
        name = getattr(owner, "__name__", "this trainer")
        if place and _package(owner) == "trl":
            raise TypeError(
                f"{name} logs metrics that have no noise; use PrivateSFTTrainer or "
                "PrivateDPOTrainer, from lsops.integrations.trl"
            )
        if "compute_loss" in vars(owner) and place > kinds.index(base):
            raise TypeError(f"{name} overrides compute_loss; list it before the private trainer")
        if method := next((each for each in _UNUSED_METHODS if each in vars(owner)), None):
            raise TypeError(
                f"{name} overrides {method}, but a private trainer draws its own batches and takes "
                "its own steps; pass a data_collator, or override compute_loss"
            )


def _package(kind: Any) -> str:
    return str(kind.__module__).partition(".")[0]
