"""What the private forms of TRL's trainers share."""

import abc
import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..transformers import PrivateTrainer, _records, _refusals

IGNORED = -100


class PrivateTRLTrainer(PrivateTrainer, abc.ABC):
    """Trains on a loss for each row. TRL's own, with its metrics, serves only to evaluate."""

    _metrics: Any
    _raw: Any = None  # the training set, before TRL has tokenized it
    _prepared: Any = None

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        prepare: Any = super()._prepare_dataset  # type: ignore[misc]
        if self._raw is not None:  # the training set comes first
            if dataset is self._raw or dataset is self._prepared:
                raise ValueError(_refusals.EVALUATED)
            return prepare(dataset, *args, **kwargs)
        _records.check_indexed(dataset)
        if self._column is not None:  # while the rows still have the user's numbers
            _records.owners_in(dataset, self._column)
        self._raw = dataset
        if getattr(args[1], "assistant_only_loss", False) and "messages" in dataset.column_names:
            dataset = dataset.filter(_is_answered, input_columns="messages")
        self._prepared = prepare(dataset, *args, **kwargs) if len(dataset) else dataset
        if not len(self._prepared):
            raise ValueError("no record has an answer within max_length; raise it, or add answers")
        return self._prepared

    def _precompute_ref_logps(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        found = super()._precompute_ref_logps(dataset, *args, **kwargs)  # type: ignore[misc]
        self._prepared = found if dataset is self._prepared else self._prepared
        return found

    def _as_given(self, dataset: Any) -> Any:
        """Which records TRL drops depends on their text."""
        return self._raw if dataset is self._prepared else dataset

    def _collator_for_run(self: Any, collator: Any) -> Any:
        own = self.data_collator
        if not type(own).__module__.startswith("trl.") or getattr(own, "pad_to_multiple_of", True):
            return collator
        limit = getattr(self.model.config.get_text_config(), "max_position_embeddings", 0)
        return functools.partial(_in_few_lengths, collator, self._tokenizer.pad_token_id, limit)

    def _send_telemetry(self) -> None:
        """Nothing is sent unasked."""

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        if not self._is_stepping:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        losses, outputs = self._row_losses(model, inputs)
        return (losses, outputs) if return_outputs else losses

    @abc.abstractmethod
    def _row_losses(self, model: nn.Module, inputs: dict[str, Any]) -> tuple[Tensor, Any]:
        """Each row's loss, and the model's outputs."""

    def _forward(self: Any, model: nn.Module, inputs: dict[str, Any]) -> tuple[Any, Any]:
        """The outputs, and the weighted loss that balances a mixture of experts."""
        if not self.aux_loss_enabled:
            return model(**inputs | {"use_cache": False}), 0.0
        outputs = model(**inputs | {"use_cache": False, "output_router_logits": True})
        balance = getattr(outputs, "aux_loss", 0.0)
        mask: Any = inputs.get("attention_mask")
        top_k: Any = getattr(self.model.config.get_text_config(), "num_experts_per_tok", None)
        has_rows = top_k and mask is not None and isinstance(balance, Tensor) and len(mask) > 1
        if has_rows and len(outputs.router_logits[0]) == mask.numel():  # unless a prompt is learned
            balance = _balances(outputs.router_logits, mask, top_k)
        return outputs, self.router_aux_loss_coef * balance

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        self._metrics["train"].clear()  # which a subclass may have filled, without noise
        super().log(logs, start_time)


def _balances(logits: tuple[Tensor, ...], mask: Tensor, top_k: int) -> Tensor:
    """Switch Transformer's loss for each row, over all layers.

    A row alone gets the model's own, so the run's experiment shows whether that is the same.
    """
    chances = torch.stack([each.unflatten(0, mask.shape).softmax(2) for each in logits], 2).float()
    picks = torch.zeros_like(chances).scatter(3, chances.topk(top_k).indices, 1.0)
    weights = (mask / mask.sum(1, keepdim=True).clamp(min=1) / len(logits))[:, :, None, None]
    shares, means = ((each * weights).sum((1, 2)) for each in (picks, chances))
    return (shares * means).sum(1) * chances.shape[3]


def _is_answered(messages: list[Any]) -> bool:
    return any(message.get("role", "assistant") == "assistant" for message in messages)


def _in_few_lengths(collate: Any, token: int, limit: int, records: list[Any]) -> dict[str, Any]:
    """Pad on to one of four lengths between two powers of 2. The run tests each new length."""
    batch: dict[str, Any] = collate(records)
    values = {"input_ids": token, "labels": IGNORED, "attention_mask": 0, "completion_mask": 0}
    length = batch["input_ids"].shape[1]
    more = -length % max(8, 1 << (length - 1).bit_length() >> 3)
    if length + more >= limit or any(
        name not in values and getattr(each, "ndim", 2) > 1 for name, each in batch.items()
    ):
        return batch
    padded = batch.keys() & values.keys()
    return batch | {
        name: functional.pad(batch[name], (0, more), value=values[name]) for name in padded
    }


def token_losses(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """At each position, the cross entropy of the next label, and whether there is one."""
    prompt = logits.shape[1] - labels.shape[1]  # a learned one comes first
    targets = functional.pad(labels, (prompt, 1), value=IGNORED)[:, 1:]
    wide = logits.flatten(0, 1).to(torch.promote_types(logits.dtype, torch.float32))
    losses = functional.cross_entropy(wide, targets.flatten(), reduction="none")
    return losses.view(targets.shape), targets != IGNORED
