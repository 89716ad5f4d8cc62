"""Direct preference optimization. A row of a batch is a pair of answers."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from accelerate.utils import is_peft_model
from torch import Tensor, nn
from torch.nn.functional import softplus
from trl import DPOTrainer
from trl.trainer.utils import use_adapter

from ._base import IGNORED, PrivateTRLTrainer, token_losses

_SIDES = ("chosen", "rejected")
_PRECOMPUTED = ("ref_chosen_logps", "ref_rejected_logps")


class _Pairs(NamedTuple):
    """For each pair, values of the chosen answer (column 0) and of the rejected one.

    Attributes:
        rewards: Beta times the log of an answer's probability over the reference's.
        scores: The same under the chosen divergence.
        means: The cross entropy of an answer's tokens.
    """

    rewards: Tensor
    scores: Tensor
    lengths: Tensor
    means: Tensor
    args: Any

    @property
    def margin(self) -> Tensor:
        return _lead(self.scores)

    @property
    def margin_by_token(self) -> Tensor:
        return _lead(self.scores / self.lengths)


def _lead(values: Tensor) -> Tensor:
    return values[:, 0] - values[:, 1]


def _exo(p: _Pairs) -> Tensor:
    """The divergence of the model's preference from the smoothed label."""
    logs, flip = -softplus(torch.stack([-p.margin, p.margin], 1)), p.args.label_smoothing
    gaps = torch.stack([logs[:, 0] - math.log1p(-flip), logs[:, 1] - math.log(flip)], 1)
    return (logs.exp() * gaps).sum(1)


def _robust(p: _Pairs) -> Tensor:
    flip: float = p.args.label_smoothing
    return ((1 - flip) * softplus(-p.margin) - flip * softplus(p.margin)) / (1 - 2 * flip)


def _discopop(p: _Pairs) -> Tensor:
    share = (p.margin / p.args.discopop_tau).sigmoid()
    return torch.lerp(softplus(-p.margin), p.margin.neg().exp(), share)


def _udpo(p: _Pairs) -> Tensor:
    odds: float = p.args.label_smoothing / (1 - p.args.label_smoothing)
    logs = -softplus(-p.margin)
    if odds:
        logs = torch.logaddexp(logs, math.log(odds) - softplus(p.margin))
    return -logs * (1 + math.sqrt(odds)) / (1 - math.sqrt(odds))


_LOSSES: dict[str, Callable[[_Pairs], Tensor]] = {
    "sigmoid": lambda p: softplus(-p.margin),
    "sigmoid_norm": lambda p: softplus(-p.margin_by_token),
    "hinge": lambda p: (1 - p.margin).relu(),
    "ipo": lambda p: ((p.margin_by_token - 0.5) / p.args.beta) ** 2,
    "exo_pair": _exo,
    "nca_pair": lambda p: softplus(-p.rewards[:, 0]) + softplus(p.rewards).mean(1),
    "robust": _robust,
    "bco_pair": lambda p: softplus(-p.rewards[:, 0]) + softplus(p.rewards[:, 1]),
    "sppo_hard": lambda p: (p.rewards.square().sum(1) - _lead(p.rewards) + 0.5) / p.args.beta**2,
    "apo_zero": lambda p: 1 - _lead(p.rewards.sigmoid()),
    "apo_down": lambda p: p.rewards[:, 0].sigmoid() + _lead(-p.rewards).sigmoid(),
    "discopop": _discopop,
    "sft": lambda p: p.means[:, 0],
    "udpo": _udpo,
}


def _scores(ratios: Tensor, args: Any) -> Tensor:
    """The slope of the divergence's function at the ratios with these logarithms."""
    if args.f_divergence_type == "js_divergence":
        return math.log(2) - softplus(-ratios)
    powers = {
        "reverse_kl": 0,
        "forward_kl": -1,
        "alpha_divergence": args.f_alpha_divergence_coef - 1,
    }
    power: float = powers[args.f_divergence_type]
    return ratios if abs(power) < 1e-6 else ((power * ratios).clamp(max=80).exp() - 1) / power


def _in_pairs(collate: Callable[[Any], dict[str, Any]], records: list[Any]) -> dict[str, Any]:
    """TRL puts all chosen answers before all rejected ones. Give each side its own rows."""
    batch = collate(records)
    shared = {name: batch.pop(name) for name in _PRECOMPUTED if name in batch}
    halves = zip(*(value.chunk(2) for value in batch.values()), strict=True)
    sides = (dict(zip(batch, half, strict=True)) for half in halves)
    return dict(zip(_SIDES, sides, strict=True)) | shared


class PrivateDPOTrainer(PrivateTRLTrainer, DPOTrainer):
    """TRL's ``DPOTrainer``, with the keywords and the guarantee of ``PrivateTrainer``.

    A record is a prompt with both its answers. The reference model must be public, or counted.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if unknown := [name for name in self.loss_types if name not in _LOSSES]:
            raise ValueError(
                f"PrivateDPOTrainer refuses loss_type={unknown[0]!r}: a pair's loss must not "
                f"depend on other pairs; use one of {', '.join(_LOSSES)}"
            )

    def _collator_for_run(self, collator: Any) -> Any:
        return functools.partial(_in_pairs, super()._collator_for_run(collator))

    def _may_smooth_labels(self) -> bool:
        return False

    def _row_losses(self: Any, model: nn.Module, inputs: dict[str, Any]) -> tuple[Tensor, Any]:
        args, sides = self.args, [inputs[side] for side in _SIDES]
        lengths = torch.stack([side["completion_mask"][:, 1:].sum(1) for side in sides], 1)
        if self.precompute_ref_logps:
            reference = torch.stack([inputs[name] for name in _PRECOMPUTED], 1)
        else:
            with torch.no_grad(), self._reference(model) as frozen:
                found = [self._answer(frozen, side, lengths).total for side in sides]
            reference = torch.stack(found, 1)
        answers = [self._answer(model, side, lengths) for side in sides]
        totals, sums = (torch.stack([each[k] for each in answers], 1) for k in range(2))
        ratios, lengths = totals - reference, lengths.clamp(min=1)
        scores = args.beta * _scores(ratios, args)
        spans = torch.stack([side["completion_mask"].sum(1) for side in sides], 1).clamp(min=1)
        pairs = _Pairs(args.beta * ratios, scores, spans, sums / lengths, args)
        terms = zip(self.loss_types, self.loss_weights, strict=True)
        losses = sum(weight * _LOSSES[name](pairs) for name, weight in terms)
        if args.use_weighting:
            losses = losses * (torch.stack([a.typical for a in answers], 1) / lengths).sum(1).exp()
        return losses + (answers[0].balance + answers[1].balance) / 2, answers[0].outputs

    @contextlib.contextmanager
    def _reference(self: Any, model: nn.Module) -> Any:
        if self.ref_model is not None or not is_peft_model(self.model):
            yield self.ref_model
            return
        with use_adapter(self.model, "ref" if "ref" in self.model.peft_config else None):
            yield model

    def _answer(self: Any, model: nn.Module, side: dict[str, Any], lengths: Tensor) -> "_Answer":
        labels = side["input_ids"].masked_fill(side["completion_mask"] == 0, IGNORED)
        inputs = {name: value for name, value in side.items() if name != "completion_mask"}
        outputs, balance = self._forward(model, inputs)
        losses, is_target = token_losses(outputs.logits, labels)
        counted, typical = losses, None
        if self.args.ld_alpha is not None:  # tokens beyond the shorter answer count for less
            is_beyond = is_target.cumsum(1) > lengths.amin(1, keepdim=True)
            counted = torch.where(is_beyond, self.args.ld_alpha * losses, losses)
        if self.args.use_weighting:
            squares = (2 * outputs.logits.detach().float().log_softmax(2)).logsumexp(2)
            typical = -(losses.detach() + squares * is_target).sum(1)
        return _Answer(-counted.sum(1), losses.sum(1), typical, balance, outputs)


class _Answer(NamedTuple):
    """One side of some pairs, under one model.

    Attributes:
        total: The log of the answer's probability, as the loss counts it.
        typical: The same, over the probability that the model expects of its own tokens.
    """

    total: Tensor
    cross_entropy: Tensor
    typical: Tensor | None
    balance: Any
    outputs: Any
