"""Supervised fine-tuning."""

from typing import Any

from torch import Tensor, nn
from trl import SFTTrainer

from ._base import PrivateTRLTrainer, token_losses


class PrivateSFTTrainer(PrivateTRLTrainer, SFTTrainer):
    """TRL's ``SFTTrainer``, with the keywords and the guarantee of ``PrivateTrainer``.

    A record's loss is the mean over its own targets.
    """

    def __init__(self: Any, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if self.padding_free:  # it joins a batch into one row, in which records have no loss each
            self.padding_free = self.data_collator.padding_free = False

    def _may_smooth_labels(self: Any) -> bool:
        return self.compute_loss_func is None and self.args.loss_type == "nll"

    def _row_losses(self: Any, model: nn.Module, inputs: dict[str, Any]) -> tuple[Tensor, Any]:
        labels, others = inputs["labels"], {k: v for k, v in inputs.items() if k != "labels"}
        outputs, balance = self._forward(model, others)
        if self.compute_loss_func is not None:
            return self.compute_loss_func(outputs, labels, num_items_in_batch=None), outputs
        losses, is_target = token_losses(outputs.logits, labels)
        if self.args.loss_type == "dft":  # each token counts by its probability
            losses = losses * losses.detach().neg().exp()
        return losses.sum(1) / is_target.sum(1).clamp(min=1) + balance, outputs
